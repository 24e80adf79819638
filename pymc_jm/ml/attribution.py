"""Giving a subject to the likelihood terms that no random effect changes."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from pymc_jm.density.graphs import point_function
from pymc_jm.density.structure.subjects import NOBODY
from pymc_jm.density.target import Target
from pymc_jm.errors import ModelError


def attribute(target: Target, subject_index: Mapping[str, ArrayLike]) -> None:
    """Use the user's index of a factor's rows, or their position if there is one per subject."""
    factors, subjects = target.subject_factors, target.shape[1]
    if not any((subject == NOBODY).any() for subject in target.subject_indices):
        return
    shapes = point_function(target.model, [factor.terms.shape for factor in factors])(target.origin)
    indices = target.subject_indices
    for factor, subject, shape in zip(factors, indices, shapes, strict=True):
        if (subject != NOBODY).all():
            continue
        name = factor.source.name
        rows = np.asarray(subject_index.get(name, np.arange(subjects)))
        is_index = rows.dtype.kind in "iu" and ((rows >= 0) & (rows < subjects)).all()
        if is_index and len(shape) and rows.shape == (shape[0],):
            index = np.repeat(rows, len(subject) // shape[0])
            if ((subject == index) | (subject == NOBODY)).all():
                subject[:] = index
                continue
        raise ModelError(
            f"Some terms of {name!r} depend on no random effect, so their subject is unknown. Pass "
            f"`subject_index={{{name!r}: index}}`, with the subject's position for each row, and "
            "write a Potential as an array of terms."
        )
    target.subject_indices = indices
