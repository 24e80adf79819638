"""The few of PyTensor's rewrites that linking needs."""

from collections.abc import Sequence

from pymc.logprob.utils import local_check_parameter_to_ninf_switch, local_remove_check_parameter
from pytensor.compile import optdb
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter, MergeOptimizer, dfs_rewriter, node_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.tensor.rewriting.blockwise import local_useless_unbatched_blockwise


def _tagged(*tags: str) -> GraphRewriter:
    return optdb.query(RewriteDatabaseQuery(tags))


def simplified(graphs: Sequence[Variable]) -> list[Variable]:
    """In stable forms, such as softplus for log(1 + exp), and with no NaN from a switch's other side."""
    copy = FunctionGraph(outputs=list(graphs), copy_inputs=False)
    _tagged("lower_xtensor", "canonicalize", "stabilize").rewrite(copy)
    return copy.outputs


@node_rewriter([OpFromGraph])
def _inlined(_: FunctionGraph, node: Apply) -> list[Variable]:
    """PyTensor would compile a node that stands for a graph, such as a softmax."""
    return inline_ofg_node(node)


def prepare(graph: FunctionGraph, checks_bounds: bool) -> None:
    """Make PyMC's checks what its own functions make them, and leave only plain tensor operations."""
    check = local_check_parameter_to_ninf_switch if checks_bounds else local_remove_check_parameter
    _tagged("lower_xtensor").rewrite(graph)
    dfs_rewriter(check, _inlined, local_useless_unbatched_blockwise).rewrite(graph)
    MergeOptimizer().rewrite(graph)
