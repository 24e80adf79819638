"""A model in words, for `print(model)`."""

from collections.abc import Iterator

import numpy as np

from pymc_jm.model.course import entry_times
from pymc_jm.model.events import EventModel
from pymc_jm.model.markers import MarkerModel
from pymc_jm.model.priors import Priors
from pymc_jm.model.specification import Specification
from pymc_jm.model.syntax import column_names


def in_words(spec: Specification, priors: Priors) -> str:
    cohort, course = spec.cohort, spec.course
    lines = [f"Joint model of {len(spec.ids)} subjects ({spec.subject}), in time {cohort.time}"]
    lines += ["", "Markers"]
    for marker in spec.markers.values():
        lines += _marker_lines(marker, spec)
    lines += [
        "",
        "Events (competing)" if len(course.terminal) > 1 and not course.is_multistate else "Events",
    ]
    for event in spec.events.values():
        lines += _event_lines(event, spec)
    if varying := [column for column, history in cohort.histories.items() if len(history.changes)]:
        lines += ["", "Time-varying covariates, carried forward from visits"]
        lines += [f"  {c} (missing at {cohort.visits.frame[c].isna().sum()} visits)" for c in varying]
    lines += [f"\n{len(spec.clusters.labels)} clusters, by {column}" for column in spec.clusters.columns]
    lines += ["", *_effect_lines(spec), "", "Priors"]
    lines += [f"  {name} ~ {text}{priors.details.get(name, '')}" for name, text in priors.text.items()]
    return "\n".join(lines)


def _marker_lines(marker: MarkerModel, spec: Specification) -> Iterator[str]:
    late = marker.is_measured(spec.late_visits).sum()
    missing = len(spec.cohort.visit_times) + len(spec.late_visits.subject) - late - len(marker.y)
    facts = [f"{len(marker.y)} rows used, from {len(np.unique(marker.rows.subject))} subjects"]
    if missing:
        facts.append(f"{missing} left out as missing")
    if late:
        facts.append(f"{late} dropped after follow-up")
    facts += [f"{k} is {level!r}" for k, level in enumerate(marker.response_levels) if k]
    yield f"  {marker.name} ({marker.family.name}): {marker.formula.text}"
    yield f"    {'; '.join(facts)}"
    if marker.log_sigma:
        yield f"    log sigma ~ {' + '.join(marker.log_sigma.fixed.labels)}"
    yield from (f"    {option}: {expression}" for option, expression in marker.formula.by_row.items())


def _event_lines(event: EventModel, spec: Specification) -> Iterator[str]:
    spells, options, grouping = event.spells, event.options, spec.grouping
    facts = [f"{spells.happened.sum()} events in {len(spells.stop)} intervals at risk"]
    if event.baseline.takes_knots:
        facts.append(f"{len(event.baseline.knots) - 1} baseline segments")
    if event.formula.strata:
        facts.append(f"{len(event.strata)} strata")
    if options.recurrent:
        facts.append(f"recurrent, on the {options.recurrent} clock")
    if options.transition:
        facts.append("from {!r} to {!r}".format(*options.transition))
    vague = (spells.happened & ~spells.is_exact).sum()
    if event.formula.earliest:
        facts.append(f"{vague} known only to lie in an interval")
    yield f"  {event.name} ({options.baseline} baseline): {event.formula.text}"
    yield f"    {'; '.join(facts)}"
    if event.name in grouping.events:
        dates = f"{len(grouping.dates)} dates" + (" since entry" if grouping.since_entry else "")
        yield (
            f"    grouped: {vague} events are tied on {dates}, so each is taken to lie between its date "
            "and the one before (ties='exact' turns this off)"
        )
    for label, knots in event.associations.knots.items():
        yield f"    {label} at {np.round(knots, 4).tolist()}"
    statuses = spells.rows.frame.loc[~spells.happened, column_names(event.formula.status)]
    for column, labels in statuses.select_dtypes("category").items():
        counts = labels.cat.remove_unused_categories().value_counts().items()
        yield f"    not the event, by {column}: {', '.join(f'{n} {label!r}' for label, n in counts)}"


def _effect_lines(spec: Specification) -> Iterator[str]:
    yield "Random effects (each line is correlated)"
    labels = np.array(spec.effect_labels)
    yield from (f"  {', '.join(labels[spec.blocks == block])}" for block in dict.fromkeys(spec.blocks))
    if spec.from_origin:
        yield "  their distribution is as at time 0, before any subject is lost (effects_at='origin')"
    elif entry_times({name: event.spells for name, event in spec.events.items()}, len(spec.ids)).any():
        yield "  their distribution is that of subjects as they enter (effects_at='entry')"
