"""The kinds of event. Each reads its own outcome, and says how its time at risk goes on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_jm.data.cohort import Cohort, keys
from pymc_jm.data.follow_up import ROUNDING, Spells, joined
from pymc_jm.data.tables import Table
from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.expressions import evaluate
from pymc_jm.formulas.options import Event, check_choice
from pymc_jm.formulas.syntax import EventFormula

type Array = np.ndarray


class EventKind:
    """A move between two `states`. As it stands, one that ends follow-up: several such compete."""

    has_history = False  # whether its rows before a landmark hold outcomes that a prediction needs

    def __init__(self, name: str, options: Event, formula: EventFormula) -> None:
        self.name, self.options, self.formula = name, options, formula
        self.may_be_grouped = options.ties == "auto" and not formula.earliest
        self.states = self.checked_states()
        if self.has_history and (options.data is None or formula.start is None):
            raise FormulaError(f"{name!r} needs its rows at risk: Surv(start, stop, event) and `data=`.")
        if formula.earliest and options.data is not None:
            raise FormulaError(f"{name!r} is interval-censored: give one row a subject, not `data=`.")
        check_choice("`ties`", options.ties, ["auto", "exact"])

    def checked_states(self) -> Sequence[str]:
        return "", self.name

    def read(self, rows: Table) -> Spells:
        name, formula = self.name, self.formula
        remedy = "Correct the times."
        rows.require(column for column in formula.outcome if column not in formula.may_be_missing)
        spells = self.read_outcome(rows, _times(rows, formula.start or "0"))
        start, stop = spells.start, spells.stop
        rows.refuse(start > stop, f"`{formula.start}` is later than `{formula.stop}`", remedy)
        rows.refuse(
            spells.happened & (start == stop),
            f"Event {name!r} happens at `{formula.stop}` = {formula.start or 0}, with no time at risk,",
            "Give the event a later time, such as half a day on, or remove those subjects.",
        )
        spells = spells.in_order()
        overlaps = ~spells.is_last & (spells.stop * (1 - ROUNDING) > np.roll(spells.start, -1))
        if formula.start is None:
            remedy = "With several rows a subject, use Surv(start, stop, event)."
        spells.rows.refuse(overlaps, f"The intervals of {name!r} overlap", remedy)
        return spells

    def read_outcome(self, rows: Table, start: Array) -> Spells:
        return Spells(rows, start, _times(rows, self.formula.stop), self.read_status(rows))

    def read_status(self, rows: Table) -> Array:
        status = self.formula.status
        values = evaluate(status, rows.frame)
        remedy = "If that outcome is unknown, censor those subjects when they were last event-free."
        rows.refuse(values.isna(), f"The status `{status}` is missing", remedy)
        codes = sorted(values.unique().tolist())
        if not set(codes) <= {0, 1}:
            example = f"{codes[-1]:g}" if isinstance(codes[-1], float) else repr(codes[-1])
            raise DataError(
                f"The status `{status}` of {self.name!r} takes the values {codes[:8]}, so it is unclear "
                f"which is the event. Say so in the formula, as in `Surv(time, {status} == {example})`."
            )
        return values.astype(bool).to_numpy()

    def outcomes(self, spells: Spells) -> dict[str, Array | None]:
        """What its table records."""
        return {"entry": spells.start, "exit": spells.stop, "event": spells.happened}

    def facts(self, spells: Spells) -> list[str]:
        return []

    def with_clock(self, spells: Spells) -> Spells:
        return spells

    def known_at(self, spells: Spells, landmark: Array) -> Spells:
        """Of spells that start by each subject's landmark, what is known then."""
        # The last spell runs to the landmark whatever its recorded end, which is an outcome.
        stop = np.where(spells.is_last, landmark[spells.subject], spells.stop)
        return spells.between(spells.start, stop)

    def steps(self, spells: Spells, subjects: Table, who: Array, start: Array, stop: Array) -> Spells:
        """Event-free intervals, each with the covariates and clock of the spell in force."""
        problem = f"There is no interval at risk of {self.name!r}"
        subjects.refuse(~np.isin(subjects.subject, spells.subject), problem, "Leave those subjects out.")
        latest = np.searchsorted(keys(spells.subject, spells.start), keys(who, start), "right") - 1
        steps = spells[np.maximum(latest, np.searchsorted(spells.subject, who))].between(start, stop)
        return steps if steps.origin is None else replace(steps, origin=np.minimum(steps.origin, start))

    def open_ended(self, spells: Spells, cohort: Cohort, entry: Array) -> Spells:
        """When the subjects would be at risk, if they had no events and were never censored."""
        goes_on = spells.stop == cohort.end[spells.subject]
        return spells.between(spells.start, np.where(goes_on, np.inf, spells.stop))


class IntervalCensored(EventKind):
    def read_outcome(self, rows: Table, start: Array) -> Spells:
        ends = str(self.formula.earliest), self.formula.stop
        left, right = (_times(rows, end, may_be_missing=True) for end in ends)
        both = "`{}` and `{}`".format(*ends)
        rows.refuse(np.isnan(left) & np.isnan(right), f"Both {both} are missing", "Give one at least.")
        is_disordered = (left > right) | (left < start)
        rows.refuse(is_disordered, f"The entry, {both} are out of order", "Correct them.")
        return Spells(rows, start, np.fmax(left, right), ~np.isnan(right), np.fmax(left, start))

    def outcomes(self, spells: Spells) -> dict[str, Array | None]:
        return super().outcomes(spells) | {"earliest": spells.earliest}

    def facts(self, spells: Spells) -> list[str]:
        return [f"{spells.is_vague.sum()} known only to lie in an interval"]


class Recurrent(EventKind):
    """It leads back to the state that it leaves."""

    has_history = True

    def checked_states(self) -> Sequence[str]:
        check_choice("`recurrent`", self.options.recurrent, ["gap", "calendar"])
        return "", ""

    def facts(self, spells: Spells) -> list[str]:
        return [f"recurrent, on the {self.options.recurrent} clock"]

    def with_clock(self, spells: Spells) -> Spells:
        return spells.restarting() if self.options.recurrent == "gap" else spells

    def known_at(self, spells: Spells, landmark: Array) -> Spells:
        past = spells.censored_at(landmark)
        last = past[past.is_last]
        return self.with_clock(joined([past, last.between(last.stop, landmark)]))

    def open_ended(self, spells: Spells, cohort: Cohort, entry: Array) -> Spells:
        # The recorded gaps followed the recorded events, so they close.
        return spells.between(spells.start, np.where(spells.is_last, np.inf, np.roll(spells.start, -1)))


class Transition(EventKind):
    has_history = True

    def checked_states(self) -> Sequence[str]:
        name = self.name
        if self.options.recurrent is not None:
            raise FormulaError(f"{name!r} cannot be both. A transition repeats if another leads back.")
        match self.options.transition:
            case (str(source), str(target)) if source != target:
                return source, target
        raise FormulaError(f"In a multi-state model, {name!r} too needs `transition=('from', 'to')`.")

    def facts(self, spells: Spells) -> list[str]:
        return ["from {!r} to {!r}".format(*self.states)]

    def known_at(self, spells: Spells, landmark: Array) -> Spells:
        return spells.censored_at(landmark)

    def steps(self, spells: Spells, subjects: Table, who: Array, start: Array, stop: Array) -> Spells:
        """With any covariates of each subject's last row."""
        rows = subjects[who]
        frame = rows.frame[[]]
        if columns := [column for column in self.formula.predictors if column in spells.rows.frame]:
            subjects.refuse(
                np.isin(subjects.subject, np.setdiff1d(who, spells.subject)),
                f"{columns} of transition {self.name!r} will only be known once its state is entered,",
                "Leave those subjects out, or use covariates that are known of everyone.",
            )
            frame = spells.rows[np.searchsorted(spells.subject, who, "right") - 1].frame[columns]
        return Spells(rows.with_frame(frame), start, stop, np.zeros(len(stop), dtype=bool))

    def open_ended(self, spells: Spells, cohort: Cohort, entry: Array) -> Spells:
        return self.steps(spells, cohort.subjects, cohort.subjects.subject, entry, entry + np.inf)


def _times(rows: Table, expression: str, may_be_missing: bool = False) -> Array:
    values = evaluate(expression, rows.frame)
    is_missing = values.isna().to_numpy() & may_be_missing
    numbers = rows.numbers(values.fillna(0) if is_missing.any() else values, expression)
    rows.refuse(numbers < 0, f"`{expression}` is negative", "Count time from each subject's origin.")
    return np.where(is_missing, np.nan, numbers)
