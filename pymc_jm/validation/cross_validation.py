"""Refitting a model without each fold of subjects, to assess it on that fold."""

import operator
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pymc_jm.data.tables import as_frame, subject_ids
from pymc_jm.errors import ConvergenceWarning, DataError, InterruptWarning, ModelError, warn
from pymc_jm.formulas.options import Event
from pymc_jm.model.built import BuiltModel
from pymc_jm.validation.accuracy import Outcomes
from pymc_jm.validation.assessment import Assessment
from pymc_jm.validation.scoring import scored_times

# PyTensor compiles under process-wide settings, so threads must take turns.
_ONE_AT_A_TIME = threading.Lock()


def _subset(arguments: dict[str, Any], subject: str, ids: Any) -> dict[str, Any]:
    def rows(table: Any) -> Any:
        if table is None:
            return None
        if isinstance(table, Mapping):
            return {name: rows(own) for name, own in table.items()}
        frame = as_frame(table, "table", subject)
        return frame[subject_ids(frame, "table", subject).isin(ids)]

    events = {
        name: replace(event, data=rows(event.data)) if isinstance(event, Event) else event
        for name, event in arguments["events"].items()
    }
    return arguments | {
        "visits": rows(arguments["visits"]),
        "subjects": rows(arguments["subjects"]),
        "events": events,
    }


def _assess_fold(
    build: Callable[..., Any],
    training: dict[str, Any],
    held_out: dict[str, Any],
    fit: dict[str, Any],
    **task: Any,
) -> tuple[Assessment, list[Warning]]:
    """Warnings are returned, since those of another process would not be seen."""
    with _ONE_AT_A_TIME, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("error", InterruptWarning)  # a truncated fit must not be scored
        model = build(**training)
        idata = model.fit(**{"cores": 1, "quiet": True, "random_seed": task["random_seed"]} | fit)
        intervals = {name: getattr(event, "data", None) for name, event in held_out["events"].items()}
        tables = {"visits": held_out["visits"], "subjects": held_out["subjects"], "intervals": intervals}
        assessment = model.assess(idata, **tables, **task, progressbar=False)
    return assessment, [w.message for w in caught if issubclass(w.category, ConvergenceWarning)]  # type: ignore[misc]


def cross_validate(
    build: Callable[..., Any],
    built: BuiltModel,
    landmark: float,
    horizon: float,
    folds: int,
    executor: Executor | None,
    random_seed: Any,
    fit: dict[str, Any],
) -> Assessment:
    """`build` makes a `JointModel` from its arguments."""
    spec, arguments = built.spec, built.arguments
    if any(v.name not in built.own_names for v in built.pymc.basic_RVs + built.pymc.potentials):
        raise ModelError("Cross-validation rebuilds the model, so it would lose what you added to it.")
    landmark, *_, horizon = scored_times(spec, landmark, horizon)
    at_risk = (spec.entry <= landmark) & (spec.cohort.end > landmark)
    if not (isinstance(folds, int) and 2 <= folds <= at_risk.sum()):
        raise DataError(
            f"`folds` must be from 2 to the {at_risk.sum()} subjects at risk at the landmark."
        )
    # Only the pooled folds are scored, so one fold may well stop short of the horizon.
    Outcomes(spec.cohort.end[at_risk], spec.cause[at_risk]).require_follow_up(horizon)
    rng = np.random.default_rng(random_seed)
    # Dealing out subjects in order of outcome balances the folds.
    fold = np.empty(len(at_risk), dtype=int)
    fold[np.lexsort((rng.random(len(fold)), spec.cause, at_risk))] = np.arange(len(fold)) % folds
    jobs: list[Any] = [
        partial(
            _assess_fold,
            build,
            _subset(arguments, spec.subject, spec.ids[fold != k]),
            _subset(arguments, spec.subject, spec.ids[fold == k]),
            fit,
            landmark=landmark,
            horizon=horizon,
            random_seed=int(rng.integers(2**32)),
        )
        for k in range(folds)
    ]
    results = list((executor.map if executor else map)(operator.call, jobs))
    for k, (_, problems) in enumerate(results):
        for problem in problems:
            warn(f"Fold {k + 1}: {problem}", ConvergenceWarning)
    return Assessment.pooled([assessment for assessment, _ in results])
