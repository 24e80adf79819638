"""A model in words, for `print(model)`."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pymc_jm.formulas.functions import as_text
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.longitudinal.nonlinear import Curve
from pymc_jm.model.priors import Priors
from pymc_jm.model.specification import Specification

MAX_STATUSES = 12


def in_words(spec: Specification, priors: Priors) -> str:
    cohort, entry = spec.cohort, spec.entry
    kind = "Joint" if spec.markers and spec.events else "Mixed" if spec.markers else "Survival"
    lines = [f"{kind} model of {len(spec.ids)} subjects ({spec.subject}), in time {cohort.time}"]
    lines += [f"  visits {_range(cohort.visit_times)}; entry {_range(entry)}; exit {_range(cohort.end)}"]
    lines += ["", "Markers"] if spec.markers else []
    for marker in spec.markers.values():
        lines += _marker_lines(marker, spec)
    lines += ["", spec.process.heading] if spec.events else []
    for event in spec.events.values():
        lines += _event_lines(event, spec)
    lines += _covariate_lines(spec)
    lines += [f"\n{len(spec.clusters.labels)} clusters, by {column}" for column in spec.clusters.columns]
    lines += ["", *_effect_lines(spec)] if spec.effect_labels else []
    lines += ["", "Priors"]
    lines += [f"  {name} ~ {text}{priors.details.get(name, '')}" for name, text in priors.text.items()]
    return "\n".join(lines)


def _range(times: np.ndarray) -> str:
    if not len(times):
        return "none"
    return f"from {times.min():.4g} to {times.max():.4g}" if np.ptp(times) else f"at {times[0]:.4g}"


def _covariate_lines(spec: Specification) -> Iterator[str]:
    cohort, carried_back = spec.cohort, spec.carried_back
    followed = spec.followed_covariates
    varying = [c for c in followed if len(cohort.history(c).changes) or c in carried_back]
    if varying:
        yield "\nTime-varying covariates, carried forward from visits"
    for column in varying:
        facts = f"missing at {cohort.visits.frame[column].isna().sum()} visits"
        if column in carried_back:
            subjects, share = carried_back[column]
            facts += f"; carried back to entry for {subjects} subjects, over {share:.1%} of the time"
        yield f"  {column} ({facts})"


def _marker_lines(marker: MarkerModel, spec: Specification) -> Iterator[str]:
    late = marker.is_measured(spec.late_visits).sum()
    rows = sum(marker.is_own(table).sum() for table in (spec.cohort.visits, spec.late_visits))
    missing = rows - late - len(marker.y)
    facts = [f"{len(marker.y)} rows used, from {len(np.unique(marker.rows.subject))} subjects"]
    if missing:
        facts.append(f"{missing} left out as missing")
    if late:
        facts.append(f"{late} dropped after follow-up")
    facts += [f"{k} is {level!r}" for k, level in enumerate(marker.response_levels) if k]
    yield f"  {marker.name} ({marker.family.name}): {marker.formula.text}"
    yield f"    {'; '.join(facts)}"
    if isinstance(marker.mean, Curve):
        for name, parameter in marker.mean.by_name.items():
            yield f"    {name} ~ {' + '.join(parameter.fixed.labels)}"
    for own in marker.predictors:
        yield from (f"    the SDs of {own.name} differ by {t.by}" for t in own.terms.random if t.by)
    if marker.log_sigma:
        yield f"    log sigma ~ {' + '.join(marker.log_sigma.fixed.labels)}"
    yield from (f"    {option}: {expression}" for option, expression in marker.formula.by_row.items())


def _event_lines(event: EventModel, spec: Specification) -> Iterator[str]:
    spells, options, grouping = event.spells, event.options, spec.grouping
    facts = [f"{spells.happened.sum()} events in {len(spells.stop)} intervals at risk"]
    facts.append(f"times {_range(spells.stop[spells.happened])}")
    facts += event.baseline.facts()
    if event.formula.strata:
        facts.append(f"{len(event.strata)} strata")
    facts += event.kind.facts(spells)
    yield f"  {event.name} ({options.baseline} baseline): {event.formula.text}"
    yield f"    {'; '.join(facts)}"
    if event.name in grouping.events:
        dates = f"{len(grouping.dates)} dates" + (" since entry" if grouping.since_entry else "")
        if grouping.jitter:
            dates += f", give or take {grouping.jitter:.2g}"
        yield (
            f"    grouped: {spells.is_vague.sum()} events are tied on {dates}, so each is taken to lie "
            "in the interval that ends there (ties='exact' turns this off)"
        )
    for label, knots in event.associations.knots.items():
        yield f"    {label} at {np.round(knots, 4).tolist()}"
    for column in event.status_columns:
        if (values := spells.rows.frame[column]).nunique() <= MAX_STATUSES:
            yield f"    the event, by {column}: {_counted(values[spells.happened])}"
            yield f"    not the event, by {column}: {_counted(values[~spells.happened]) or 'none'}"


def _counted(values: pd.Series) -> str:
    counts = values.value_counts().items()
    return ", ".join(f"{n} {repr(x) if isinstance(x, str) else as_text(x)}" for x, n in counts if n)


def _effect_lines(spec: Specification) -> Iterator[str]:
    yield "Random effects (each line is correlated)"
    labels = np.array(spec.effect_labels)
    yield from (f"  {', '.join(labels[spec.blocks == block])}" for block in dict.fromkeys(spec.blocks))
    if spec.from_origin:
        yield "  their distribution is as at time 0, before any subject is lost (effects_at='origin')"
    elif spec.entry.any():
        yield "  their distribution is that of subjects as they enter (effects_at='entry')"
