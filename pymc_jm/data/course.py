"""How a model's events follow one another, as moves between states.

Competing risks lead from one state to an ending each, and a recurrent event leads back to that state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pymc_jm.data.cohort import keys
from pymc_jm.data.follow_up import ROUNDING, Spells
from pymc_jm.data.tables import Table
from pymc_jm.errors import FormulaError
from pymc_jm.formulas.options import Event, check_choice
from pymc_jm.formulas.syntax import EventFormula

type ByEvent = Mapping[str, Spells]


class Course:
    """The `states`; each event's `moves` (from, to) among them; and the `endings`, with no way out."""

    def __init__(self, events: Mapping[str, Event], formulas: Mapping[str, EventFormula]) -> None:
        self.is_multistate = any(event.transition is not None for event in events.values())
        self.recurrent = [name for name, event in events.items() if event.recurrent is not None]
        self.is_interval_censored = any(formula.earliest for formula in formulas.values())
        self.predictors = {name: formula.predictors for name, formula in formulas.items()}
        for name, event in events.items():
            self._check(name, event, formulas[name])
        pairs = {name: e.transition or ("", "" if e.recurrent else name) for name, e in events.items()}
        self.states = list(dict.fromkeys(state for pair in pairs.values() for state in pair))
        self.moves = {name: tuple(map(self.states.index, pair)) for name, pair in pairs.items()}
        self.endings = [
            state for state in self.states if all(state != pair[0] for pair in pairs.values())
        ]
        # Each terminal event, with the position of its ending.
        self.terminal = {
            name: self.endings.index(to) for name, (_, to) in pairs.items() if to in self.endings
        }

    def _check(self, name: str, event: Event, formula: EventFormula) -> None:
        if event.recurrent is not None:
            check_choice("`recurrent`", event.recurrent, ["gap", "calendar"])
        pair = event.transition
        is_pair = isinstance(pair, Sequence) and not isinstance(pair, str) and len(pair) == 2
        if self.is_multistate and not (
            pair and is_pair and all(isinstance(s, str) for s in pair) and pair[0] != pair[1]
        ):
            raise FormulaError(
                f"In a multi-state model, {name!r} too needs `transition=('from', 'to')`."
            )
        if self.is_multistate and event.recurrent:
            raise FormulaError(f"{name!r} cannot be both. A transition repeats if another leads back.")
        if (self.is_multistate or event.recurrent) and (event.data is None or formula.start is None):
            raise FormulaError(
                f"{name!r} needs its rows at risk: `Surv(start, stop, event)` and `data=`."
            )
        if formula.earliest and event.data is not None:
            raise FormulaError(
                f"{name!r} is interval-censored, so it takes one row a subject, not `data=`."
            )
        check_choice("`ties`", event.ties, ["auto", "exact"])

    @property
    def rivals(self) -> list[list[str]]:
        """Sets of events of which the first to happen prevents the rest. A recurrence prevents none."""
        together = [name for name in self.moves if name not in self.recurrent]
        return [names for names in [together, *([name] for name in self.recurrent)] if names]

    def has_history(self, name: str) -> bool:
        """Whether the event's rows before a landmark hold outcomes that a prediction needs."""
        return self.is_multistate or name in self.recurrent

    def end_of_follow_up(self, events: ByEvent, subjects: Table) -> np.ndarray:
        """Each subject's last time at risk. Any terminal event must come then."""
        end, count = last_times(events, len(subjects.ids)), np.zeros(len(subjects.ids), dtype=int)
        subjects.refuse(
            np.isinf(end), "There is no interval at risk", "Add their intervals, or remove them."
        )
        for name in self.terminal:
            spells = events[name]
            np.add.at(count, spells.subject, spells.happened)
            spells.rows.refuse(
                spells.happened & (spells.stop < end[spells.subject] * (1 - ROUNDING)),
                f"Follow-up goes on after event {name!r}",
                "Events compete: end follow-up at the first, and mark it only on the last interval. For "
                "an event that does not end follow-up, see `recurrent` and `transition`.",
            )
        remedy = "Events compete: make their conditions exclusive."
        subjects.refuse(count > 1, f"More than one of {list(self.terminal)} happens", remedy)
        self.check_paths(events, subjects)
        return end

    def competing_throughout(self, events: ByEvent, subjects: int) -> dict[str, Spells]:
        """The spells, with each ending at risk until the end of an interval that holds another.

        A table may censor the rivals of an interval-censored event at either end of its interval.
        """
        opens, closes = np.full((2, subjects), np.inf)
        for own in events.values():
            if own.earliest is not None:
                who = own.subject[own.happened]
                opens[who], closes[who] = own.earliest[own.happened], own.stop[own.happened]
        extended = dict(events)
        for name in self.terminal:
            own = events[name]
            is_inside = own.is_last & (own.stop * (1 + ROUNDING) >= opens[own.subject])
            extended[name] = replace(own, stop=np.where(is_inside, closes[own.subject], own.stop))
        return extended

    def check_paths(self, events: ByEvent, subjects: Table) -> None:
        """A subject is at risk of a transition only while in the state that it leaves."""
        if not self.is_multistate:
            return
        moves, _ = self._moves_made(events)
        twice = np.isin(subjects.subject, moves[1:][np.diff(moves) == 0].real)
        subjects.refuse(twice, "Two transitions happen at one time", "Put one slightly earlier.")
        for name, own in events.items():
            own = own[own.stop > own.start]
            start, stop = own.start * (1 + ROUNDING), own.stop * (1 - ROUNDING)
            before, after = (
                np.searchsorted(moves, keys(own.subject, t), "right") for t in (start, stop)
            )
            own.rows.refuse(
                (self.state_at(events, own.subject, start) != self.moves[name][0]) | (after > before),
                f"A subject at risk of {name!r} is not in state {self.states[self.moves[name][0]]!r}",
                "Start each row when its state is entered, and stop it when that state is left.",
            )

    def _moves_made(self, events: ByEvent) -> tuple[np.ndarray, np.ndarray]:
        """The keys of all events, in order, and the state that each led to."""
        when = np.concatenate([keys(own.subject, own.stop)[own.happened] for own in events.values()])
        to = np.concatenate(
            [np.full(own.happened.sum(), self.moves[name][1]) for name, own in events.items()]
        )
        return np.sort(when), to[np.argsort(when)]

    def state_at(self, events: ByEvent, subject: np.ndarray, time: np.ndarray | float) -> np.ndarray:
        """Where the latest event up to each time led; before any, where the subject entered."""
        owner, start, stop = (
            np.concatenate([getattr(own, field) for own in events.values()])
            for field in ("subject", "start", "stop")
        )
        left = np.concatenate(
            [np.full(len(own.stop), self.moves[name][0]) for name, own in events.items()]
        )
        order = np.lexsort((-stop, start, owner))
        first = left[order[np.searchsorted(owner[order], subject)]]
        when, to = self._moves_made(events)
        latest = np.searchsorted(when, keys(subject, np.asarray(time)), "right") - 1
        return np.where(np.append(when.real, -1)[latest] == subject, np.append(to, 0)[latest], first)

    def causes(self, events: ByEvent, subjects: int) -> np.ndarray:
        """The position of each subject's ending, or -1 if it is censored."""
        cause = np.full(subjects, -1)
        for name, ending in self.terminal.items():
            cause[events[name].subject[events[name].happened]] = ending
        return cause


def entry_times(events: ByEvent, subjects: int) -> np.ndarray:
    entry = np.full(subjects, np.inf)
    for own in events.values():
        np.minimum.at(entry, own.subject, own.start)
    return entry


def last_times(events: ByEvent, subjects: int) -> np.ndarray:
    end = np.full(subjects, -np.inf)
    for own in events.values():
        np.maximum.at(end, own.subject, own.stop)
    return end
