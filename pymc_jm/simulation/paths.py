"""Following subjects from one event to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pymc_jm.data.follow_up import Spells, joined
from pymc_jm.data.process import last_times
from pymc_jm.errors import FormulaError
from pymc_jm.prediction.histories import Histories

type Array = np.ndarray
# When each subject first has the named event within the spells; infinity if it does not.
type NextTimes = Callable[[str, Spells], Array]

MAX_EVENTS = 500  # of one subject


def until(spells: Spells, end: Array) -> Spells:
    """Spells cut at each subject's `end`, with no events."""
    cut = spells.between(spells.start, np.minimum(spells.stop, end[spells.subject]))
    return cut[(cut.stop > cut.start) | (cut.is_first & (cut.stop == cut.start))]


@dataclass(frozen=True)
class AtRisk:
    """Subjects as they stand at the times `since`.

    Their `spells` say when they would be at risk from there, with no events and no censoring.
    """

    histories: Histories
    since: Array
    state: Array
    spells: dict[str, Spells]

    @classmethod
    def from_entry(cls, histories: Histories) -> Self:
        """New subjects with these ones' covariates and entry times."""
        entry, spells = histories.entry, {}
        for name, own in histories.spells.items():
            own = histories.process.kinds[name].open_ended(own, histories.cohort, entry)
            spells[name] = own if own.origin is None else replace(own, origin=entry[own.subject])
        return cls(histories, entry, histories.state(entry), spells)

    @classmethod
    def from_end(cls, histories: Histories) -> Self:
        """Subjects who go on from the end of their follow-up, with the covariates and clocks of then."""
        end, subjects = histories.cohort.end, histories.cohort.subjects
        known = histories.at(end)
        spells = {
            name: kind.steps(known.spells[name], subjects, subjects.subject, end, end + np.inf)
            for name, kind in histories.process.kinds.items()
        }
        return cls(histories, end, known.state(end), spells)

    def followed(self, end: Array, next_times: NextTimes) -> tuple[dict[str, Spells], Array]:
        """Each event's spells, and the ends of follow-up, for subjects who are censored at `end`."""
        process = self.histories.process
        spells: dict[str, Spells] = {}
        # Given the effects, recurrences change no other hazard, so each is drawn after the rest.
        for names in process.rivals:
            spells |= self._paths(names, end, next_times)
            terminal = {
                name: own[own.happened] for name, own in spells.items() if name in process.terminal
            }
            ended = last_times(terminal, len(end))
            end = np.where(np.isfinite(ended), ended, end)
        return {name: spells[name] for name in self.spells}, end

    def _paths(self, names: Sequence[str], end: Array, next_times: NextTimes) -> dict[str, Spells]:
        """Some rivals' spells, one event after another, until an ending or the `end`."""
        sources, targets = np.array([self.histories.process.moves[name] for name in names]).T
        last_event = np.zeros(len(end))
        state = self.state
        pieces = []
        for _ in range(MAX_EVENTS):
            rows = {}
            for name, source in zip(names, sources, strict=True):
                own = _after(self.spells[name], last_event)
                rows[name] = until(own[(state[own.subject] == source) & (own.start <= own.stop)], end)
            times = [next_times(name, own) for name, own in rows.items()]
            last_event, first = np.min(times, axis=0), np.argmin(times, axis=0)
            pieces.append([_ended(own, last_event, first == k) for k, own in enumerate(rows.values())])
            state = np.where(np.isfinite(last_event), targets[first], -1)
            if not np.isin(state, sources).any():
                return dict(zip(names, map(joined, zip(*pieces, strict=True)), strict=True))
        raise FormulaError(
            f"At these values, a subject has over {MAX_EVENTS} events. Lower the hazard, or shorten the "
            "follow-up."
        )


def _after(spells: Spells, last_event: Array) -> Spells:
    """From each subject's last event on, where any clock restarts."""
    time = last_event[spells.subject]
    origin = None if spells.origin is None else np.maximum(spells.origin, time)
    return replace(spells, start=np.maximum(spells.start, time), origin=origin)


def _ended(spells: Spells, time: Array, is_own: Array) -> Spells:
    """Cut at each subject's next event, which for some is theirs."""
    cut = until(spells, time)
    return replace(cut, happened=is_own[cut.subject] & (cut.stop == time[cut.subject]))
