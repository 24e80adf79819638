"""Names for the elements of a variable."""

import itertools
from collections.abc import Iterable, Sequence


def element_labels(name: str, axes: Sequence[Iterable]) -> list[str]:
    """In C order and as ArviZ writes them, given the coordinates along each axis."""
    cells = itertools.product(*axes)
    return [f"{name}[{', '.join(map(str, cell))}]" for cell in cells] if axes else [name]
