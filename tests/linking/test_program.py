"""A linked program against PyTensor's own Python for the same graph."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba.core.runtime import _nrt_python, rtsys
from pytensor.compile.mode import Mode

from pymc_jm.linking import program, single_nodes
from pymc_jm.linking.arithmetic import Arithmetic
from pymc_jm.linking.program import Program
from pymc_jm.ops.correlations import TriangularFactor

MODEL = pm.Model()
UNCHANGED = Mode(linker="py", optimizer=None)
SPECIAL = np.array([0.0, -1.5, 2.0, np.inf, -np.inf, np.nan, 800.0, -800.0, 1e-20, 1.0])
ROWS = np.array([2, 0, 0, -1, 1])


@pytest.fixture
def no_compiling():
    with (
        mock.patch.object(program, "compiled_exactly", side_effect=AssertionError),
        mock.patch.object(single_nodes, "compiled_exactly", side_effect=AssertionError),
    ):
        yield


def assert_agrees(inputs, outputs, *arrays):
    with np.errstate(all="ignore"):
        expected = pytensor.function(inputs, outputs, mode=UNCHANGED, on_unused_input="ignore")(*arrays)
    found = Program(MODEL, inputs, outputs)(*arrays)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-13, strict=True)


def every_scalar_operation(x, y):
    unary = [pt.exp, pt.expm1, pt.log, pt.log1p, pt.sqrt, pt.tanh, pt.sinh, pt.cosh, pt.abs, pt.sqr]
    unary += [pt.neg, pt.reciprocal, pt.sigmoid, pt.softplus, pt.isnan, pt.isinf, pt.gammaln, pt.erfc]
    binary = [pt.add, pt.sub, pt.mul, pt.true_div, pt.maximum, pt.minimum, pt.pow]
    binary += [pt.lt, pt.le, pt.gt, pt.ge, pt.eq, pt.neq]
    logic = [(x > 0) & (y > 0), (x > 0) | (y > 0), ~(x > 0), pt.switch(x > y, x, -y)]
    logic.append(pt.switch(abs(x) < 100, x, 0).astype("int64"))
    logic.append(pt.clip(x, -1.0, 1.5))
    powers = [x**k for k in (1.0, 2.0, 3.0, 4.0, -1.0, -2.0, 1.5)]
    return [f(x) for f in unary] + [f(x, y) for f in binary] + logic + powers


@pytest.mark.parametrize("repeats", [1, 60])  # the longer is past a chunk, and partly left to NumPy
def test_scalar_operations_keep_the_meaning_of_infinity_and_nan(repeats, no_compiling):
    x, y = pt.dmatrices("x", "y")
    left, right = np.meshgrid(np.tile(SPECIAL, repeats), SPECIAL)
    assert_agrees([x, y], every_scalar_operation(x, y), left, right)


def test_a_wrong_rule_would_show():
    x, y = pt.dmatrices("x", "y")
    naive = lambda self, x: self._rules[pytensor.scalar.Log1p](self._rules[pytensor.scalar.Exp](x))  # noqa: E731
    with mock.patch.object(Arithmetic, "_softplus", naive), pytest.raises(AssertionError):
        assert_agrees([x, y], every_scalar_operation(x, y), *np.meshgrid(SPECIAL, SPECIAL))


# Each takes a matrix with at least three rows and columns to another.
STEPS = [
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x[ROWS],
    lambda x: x[:, ROWS] * np.arange(5.0),
    lambda x: x[ROWS[:, None], ROWS[:3]],
    lambda x: x.reshape((x.shape[1], -1)),
    lambda x: x[1:].inc(x[:-1] ** 2),
    lambda x: x[ROWS].inc(x[0]),
    lambda x: x[:, [2, 0]].set(x[:, :2] / 2),
    lambda x: x[0, 1].set(x.mean()),
    lambda x: pt.concatenate([x, pt.ones((2, x.shape[1])), x[:1]]),
    lambda x: pt.concatenate([x[:, :0], x, x[:, -1:]], axis=1),
    lambda x: x - x.mean(0) + x.mean(1, keepdims=True),
    lambda x: pt.tanh(x @ x[:3].T),
    lambda x: pt.tanh(x[:12].T @ x[:12] / 10)[:20, :20],
    lambda x: (x[:, :, None, None] * x[:3, :3]).mean((2, 3)),
    lambda x: x + pt.stack([x[0, 0], 1.0, x[2, 2]]).sum() + pt.diagonal(x).sum(),
    lambda x: pt.switch((x > 0).all(0) | (x > 2).any(), x, -x),
    lambda x: pt.broadcast_to(x[1], x.shape) * pt.ones_like(x) + x,
    lambda x: pt.logaddexp(x, pt.special.softmax(x, axis=0)) - pt.logsumexp(x, axis=1, keepdims=True),
    lambda x: pt.cumsum(x, 0) / 10 - x.max(0),
    lambda x: x + TriangularFactor().apply(x[:3, :3].T / 100 + np.eye(3)).sum(),
]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    st.sampled_from([(3, 3), (4, 700), (30, 11)]),
)
def test_any_graph_of_array_operations_and_its_gradient(steps, shape):
    y = x = pt.dmatrix("x")
    for step in steps:
        y = step(y)
    gradient = pt.grad(pt.tanh(y).sum(), x)
    assert_agrees([x], [y, gradient], np.random.default_rng(0).normal(size=shape) / 4)


def test_it_follows_new_shapes_new_data_and_changes_in_place(no_compiling):
    x, index = pt.dvector("x"), pytensor.shared(np.array([0, 0, 1]))
    linked = Program(MODEL, [x], [2 * x[index]])
    values = np.array([1.0, 2.0])
    (first,) = linked(values)
    values[0] = 5
    assert linked(values)[0].tolist() == [10, 10, 4]
    assert first.tolist() == [2, 2, 4]
    index.set_value(np.array([2, 1]))
    assert linked(np.arange(6.0)[::2])[0].tolist() == [8, 4]
    assert pickle.loads(pickle.dumps(linked))(np.arange(3))[0].tolist() == [4, 2]
    with pytest.raises(IndexError):
        linked(values)


@pytest.mark.parametrize(
    "graph",
    [
        lambda x, y: x + y,
        lambda x, y: x[:1] + y[:, :2],
        lambda x, y: x @ y,
        lambda x, y: pt.concatenate([x, y]),
        lambda x, y: x[:1].inc(y[:, :2]),
        lambda x, y: pt.broadcast_to(x, y.shape),
        lambda x, y: pt.specify_shape(x, y.shape),
    ],
)
def test_shapes_that_do_not_fit_are_refused_before_any_memory_is_read(graph):
    x, y = pt.dmatrices("x", "y")
    with pytest.raises((ValueError, AssertionError)):
        Program(MODEL, [x, y], [graph(x, y)])(np.ones((2, 2)), np.ones((3, 3)))


def test_new_numbers_need_no_linking_and_a_mask_of_them_no_compiling(no_compiling):
    x, y = pt.dvector("x"), pytensor.shared(np.ones((2, 3)))
    density, masked = (
        Program(MODEL, [x], [(x * pt.gammaln(y + 1)).sum(0)]),
        Program(MODEL, [x], [x[y[0] > 2]]),
    )
    values = np.array([1.0, 2.0, 3.0])
    assert density(values)[0].tolist() == [0, 0, 0]
    assert masked(values)[0].tolist() == []
    y.set_value(np.array([[2.0, 3, 4], [1, 1, 2]]))
    with mock.patch.object(program, "Tape", side_effect=AssertionError):
        for _ in range(2):
            np.testing.assert_allclose(density(values)[0], values * np.log([2, 6, 48]))
    assert masked(values)[0].tolist() == [2, 3]


def test_a_failed_check_gives_no_density_and_a_failed_assertion_raises(no_compiling):
    sd = pt.dscalar("sd")
    density = Program(MODEL, [sd], [pm.logp(pm.Normal.dist(0, sd), 0.0)])
    assert density(np.array(-1.0))[0] == -np.inf
    assert density(np.array(1.0))[0] == pytest.approx(-np.log(2 * np.pi) / 2)
    asserted = Program(MODEL, [sd], [pytensor.raise_op.Assert("negative")(sd, sd > 0)])
    assert asserted(np.array(1.0))[0] == 1
    with pytest.raises(AssertionError, match="negative"):
        asserted(np.array(-1.0))


def test_an_index_may_vary_and_so_may_a_shape():
    x, k = pt.dvector("x"), pt.lscalar("k")
    chosen, masked = Program(MODEL, [x, k], [x[k], k + 1]), Program(MODEL, [x], [x[x > 1]])
    for place in 0, 2:
        assert chosen(np.arange(3.0), np.array(place)) == [place, place + 1]
        assert masked(np.arange(3.0) + place)[0].tolist() == [
            v for v in range(place, place + 3) if v > 1
        ]


def test_threads_may_share_a_program():
    x = pt.dmatrix("x")
    linked = Program(MODEL, [x], [TriangularFactor().apply(x).sum()])
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda k: float(linked(k * np.eye(60))[0]), range(1, 400))
    assert list(sums) == [60 * k for k in range(1, 400)]


def test_a_kernels_results_are_freed():
    x = pt.dmatrix("x")
    linked = Program(MODEL, [x], [TriangularFactor().apply(x)])
    linked(np.eye(3))
    _nrt_python.memsys_enable_stats()
    try:
        before = rtsys.get_allocation_stats()
        linked(np.eye(3))
        after = rtsys.get_allocation_stats()
    finally:
        _nrt_python.memsys_disable_stats()
    assert after.mi_alloc - before.mi_alloc == after.mi_free - before.mi_free > 0
