"""How a model's events follow one another, as moves between states.

Competing risks lead from one state to an ending each, and a recurrent event leads back to that state.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pymc_jm.data.cohort import keys
from pymc_jm.data.event_kinds import EventKind, IntervalCensored, Recurrent, Transition
from pymc_jm.data.follow_up import ROUNDING, Spells, joined
from pymc_jm.data.tables import Table
from pymc_jm.formulas.options import Event
from pymc_jm.formulas.syntax import EventFormula

type ByEvent = Mapping[str, Spells]


class EventProcess:
    """The `states`; each event's `moves` (from, to) among them; and the `endings`, with no way out."""

    def __init__(self, kinds: Mapping[str, EventKind]) -> None:
        self.kinds = kinds
        self.recurrent = [name for name, kind in kinds.items() if isinstance(kind, Recurrent)]
        self.transitions = [name for name, kind in kinds.items() if isinstance(kind, Transition)]
        self.interval_censored = [n for n, kind in kinds.items() if isinstance(kind, IntervalCensored)]
        pairs = {name: kind.states for name, kind in kinds.items()}
        self.states = list(dict.fromkeys(state for pair in pairs.values() for state in pair))
        self.moves = {name: tuple(map(self.states.index, pair)) for name, pair in pairs.items()}
        left = {source for source, _ in pairs.values()}
        self.endings = [state for state in self.states if state not in left]
        # Each terminal event, with the position of its ending.
        self.terminal = {n: self.endings.index(to) for n, (_, to) in pairs.items() if to in self.endings}
        self.heading = "Events (competing)" if len(self.terminal) > 1 else "Events"
        self.coords: dict[str, list[str]] = {"event": list(kinds)}  # of predictions

    @property
    def rivals(self) -> list[list[str]]:
        """Sets of events of which the first to happen prevents the rest. A recurrence prevents none."""
        together = [name for name in self.moves if name not in self.recurrent]
        return [names for names in [together, *([name] for name in self.recurrent)] if names]

    def known_at(self, events: ByEvent, subjects: Table, landmark: np.ndarray) -> dict[str, Spells]:
        """Of spells that start by the landmark, what is known of subjects with no ending by then."""
        for own in events.values():
            _refuse_before_entry(own.subject, subjects)
        return {name: self.kinds[name].known_at(own, landmark) for name, own in events.items()}

    def end_of_follow_up(self, events: ByEvent, subjects: Table) -> np.ndarray:
        """Each subject's last time at risk. Any terminal event must come then."""
        end = last_times(events, len(subjects.ids))
        remedy = "Add their intervals, or remove them."
        subjects.refuse(np.isinf(end), "There is no interval at risk", remedy)
        count = np.zeros(len(end), dtype=int)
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
        """A subject is at risk of an event only while in the state that it leaves."""

    def _moves_made(self, events: ByEvent) -> tuple[np.ndarray, np.ndarray]:
        """The keys of all events, in order, and the state that each led to."""
        when = np.concatenate([keys(own.subject, own.stop)[own.happened] for own in events.values()])
        counts = [own.happened.sum() for own in events.values()]
        to = np.repeat([self.moves[name][1] for name in events], counts)
        return np.sort(when), to[np.argsort(when)]

    def state_at(self, events: ByEvent, subject: np.ndarray, time: np.ndarray | float) -> np.ndarray:
        """Where the latest event up to each time led; before any, where the subject entered."""
        if not events:
            return np.zeros(len(subject), dtype=int)
        starts = np.concatenate([keys(own.subject, own.start) for own in events.values()])
        stops = np.concatenate([own.stop for own in events.values()])
        counts = [len(own.stop) for own in events.values()]
        left = np.repeat([self.moves[name][0] for name in events], counts)
        order = np.lexsort((-stops, starts))
        first = left[order[np.searchsorted(starts.real[order], subject)]]
        when, to = self._moves_made(events)
        latest = np.searchsorted(when, keys(subject, np.asarray(time)), "right") - 1
        return np.where(np.append(when.real, -1)[latest] == subject, np.append(to, 0)[latest], first)

    def causes(self, events: ByEvent, subjects: int) -> np.ndarray:
        """The position of each subject's ending, or -1 if it is censored."""
        cause = np.full(subjects, -1)
        for name, ending in self.terminal.items():
            cause[events[name].subject[events[name].happened]] = ending
        return cause


class MultiState(EventProcess):
    """Every event is a transition, and the states have names."""

    def __init__(self, kinds: Mapping[str, EventKind]) -> None:
        super().__init__(kinds)
        self.heading = "Events"
        self.coords["state"] = self.states

    def check_paths(self, events: ByEvent, subjects: Table) -> None:
        moves, _ = self._moves_made(events)
        twice = np.isin(subjects.subject, moves[1:][np.diff(moves) == 0].real)
        subjects.refuse(twice, "Two transitions happen at one time", "Put one slightly earlier.")
        for name, own in events.items():
            own = own[own.stop > own.start]
            start, stop = own.start * (1 + ROUNDING), own.stop * (1 - ROUNDING)
            before, after = np.searchsorted(moves, keys(own.subject, np.array([start, stop])), "right")
            own.rows.refuse(
                (self.state_at(events, own.subject, start) != self.moves[name][0]) | (after > before),
                f"A subject at risk of {name!r} is not in state {self.states[self.moves[name][0]]!r}",
                "Start each row when its state is entered, and stop it when that state is left.",
            )

    def known_at(self, events: ByEvent, subjects: Table, landmark: np.ndarray) -> dict[str, Spells]:
        """With each subject's stay in its last known state continued to the landmark."""
        _refuse_before_entry(np.concatenate([own.subject for own in events.values()]), subjects)
        past = {name: self.kinds[name].known_at(own, landmark) for name, own in events.items()}
        for name in self.terminal:
            past[name] = past[name].between(past[name].start, past[name].stop)
        state = self.state_at(past, subjects.subject, landmark)
        since = last_times(past, len(landmark))
        known = {}
        for name, own in past.items():
            who = np.flatnonzero(state == self.moves[name][0])
            stays = self.kinds[name].steps(own, subjects, who, since[who], landmark[who])
            known[name] = joined([own, stays])
        return known


def event_process(events: Mapping[str, Event], formulas: Mapping[str, EventFormula]) -> EventProcess:
    if any(event.transition is not None for event in events.values()):
        return MultiState({name: Transition(name, e, formulas[name]) for name, e in events.items()})
    kinds = {}
    for name, event in events.items():
        kind = IntervalCensored if formulas[name].earliest else EventKind
        if event.recurrent is not None:
            kind = Recurrent
        kinds[name] = kind(name, event, formulas[name])
    return EventProcess(kinds)


def _refuse_before_entry(entered: np.ndarray, subjects: Table) -> None:
    remedy = "Choose a later one, or leave those subjects out."
    subjects.refuse(~np.isin(subjects.subject, entered), "The landmark is before entry", remedy)


def entry_times(events: ByEvent, subjects: int) -> np.ndarray:
    entry = np.full(subjects, np.inf if events else 0.0)
    for own in events.values():
        np.minimum.at(entry, own.subject, own.start)
    return entry


def last_times(events: ByEvent, subjects: int) -> np.ndarray:
    end = np.full(subjects, -np.inf)
    for own in events.values():
        np.maximum.at(end, own.subject, own.stop)
    return end
