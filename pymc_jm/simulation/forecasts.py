"""A trial's forecast: its events by any date, the date of any event, and its completed tables."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pymc_jm.errors import DataError, FormulaError
from pymc_jm.formulas.options import check_choice
from pymc_jm.prediction.predictor import Predictor
from pymc_jm.simulation.completion import completed
from pymc_jm.simulation.futures import draw_futures
from pymc_jm.simulation.new_tables import Simulation, is_finite
from pymc_jm.simulation.trial_plan import AS_NUMBERS, TrialPlan

type Events = str | Sequence[str] | None


class Forecast:
    """One future of a trial for each posterior draw, as `JointModel.forecast` returns it.

    Every method reads the same futures, and counts the observed events with the new ones.

    Attributes
    ----------
    today
        The last date in the data.
    until
        The last date of the forecast.
    extrapolated_from
        The date after which some subject is followed for longer than any fitted one was; or infinity.
    """

    def __init__(self, predictor: Predictor, plan: TrialPlan) -> None:
        spec = predictor.spec
        self._predictor, self._plan = predictor, plan
        self.today, self.until = plan.today, plan.until
        self._futures = draw_futures(predictor, plan)
        self._seeds = predictor.rng.integers(2**63, size=len(self._futures))
        self._observed = {
            name: (plan.origin[own.subject] + own.stop)[own.happened]
            for name, own in spec.spells.items()
        }
        every = (future for futures in self._futures for future in futures)
        origins = (f.origin[spec.is_extrapolated(f.censoring)].min(initial=np.inf) for f in every)
        self.extrapolated_from = float(min(origins, default=np.inf) + spec.cohort.last)

    def __repr__(self) -> str:
        plan = self._plan
        return (
            f"Forecast from date {self.today:g} to {self.until:g}, in {len(self._futures)} draws: "
            f"{len(plan.continued)} subjects go on, and {len(plan.recruits.ids)} are recruited.\n"
            f"{self.summary().round(1)}"
        )

    def _dates(self, draw: int, names: Sequence[str]) -> np.ndarray:
        """Of all those events, in order."""
        new = [future.dates(name) for future in self._futures[draw] for name in names]
        return np.sort(np.concatenate([*(self._observed[name] for name in names), *new]))

    def _by_draw(self, name: str, values: ArrayLike, **coords: ArrayLike) -> xr.DataArray:
        sizes = self._predictor.posterior.sizes
        array = np.reshape(values, (sizes["chain"], sizes["draw"], *np.shape(values)[1:]))
        return self._predictor.dataset({name: (tuple(coords), array)}, **coords)[name]

    def _checked(self, dates: ArrayLike | None) -> np.ndarray:
        dates = np.atleast_1d(self.until if dates is None else dates)
        if not (is_finite(dates, ndim=1) and len(dates)):
            raise DataError(f"Dates must be numbers {AS_NUMBERS}.")
        if dates.max() > self.until:
            raise DataError(
                f"The forecast ends at {self.until:g}, before {dates.max():g}. Raise `until`."
            )
        return dates.astype(float)

    def events(self, dates: ArrayLike | None = None) -> xr.DataArray:
        """Draws of the number of events by each date.

        Parameters
        ----------
        dates
            Up to `until`, which is the default.

        Returns
        -------
        xarray.DataArray
            Over chain, draw, event and date. The coordinate `extrapolated` marks the dates after
            `extrapolated_from`.

        Raises
        ------
        DataError
            If a date is not a number, or is after `until`.
        """
        dates, names = self._checked(dates), list(self._observed)
        counts = [
            [np.searchsorted(self._dates(draw, [name]), dates, "right") for name in names]
            for draw in range(len(self._futures))
        ]
        found = self._by_draw("events", counts, event=names, date=dates)
        return found.assign_coords(extrapolated=("date", dates > self.extrapolated_from))

    def date_of(self, n: int, event: Events = None) -> xr.DataArray:
        """Draws of the date of the n-th event.

        Parameters
        ----------
        n
            Counted from the trial's first event.
        event
            The events that count. It is needed if the model has several.

        Returns
        -------
        xarray.DataArray
            Over chain and draw. It is infinite in a draw with fewer events by `until`, so take
            quantiles with `method="inverted_cdf"`. The coordinate `extrapolated` marks the draws
            after `extrapolated_from`.

        Raises
        ------
        FormulaError
            If `n` is not a positive whole number, or `event` is unknown or missing.
        """
        if not (isinstance(n, int | np.integer) and n > 0):
            raise FormulaError(f"The number of events must be a positive whole number, not {n!r}.")
        names = self._counted(event)
        nth = [
            self._dates(draw, names)[n - 1 :].min(initial=np.inf) for draw in range(len(self._futures))
        ]
        found = self._by_draw("date", nth)
        return found.assign_coords(extrapolated=(found.dims, found.to_numpy() > self.extrapolated_from))

    def _counted(self, event: Events) -> list[str]:
        names = list(self._observed)
        if event is None and len(names) == 1:
            return names
        chosen = list(event) if isinstance(event, list | tuple) else [event]
        if event is None or not chosen:
            raise FormulaError(f"Say which of {names} count, with `event=` a name or a list of them.")
        for name in chosen:
            check_choice("event", name, names)
        return [name for name in names if name in chosen]

    def summary(self, dates: ArrayLike | None = None, ci_prob: float = 0.95) -> pd.DataFrame:
        """The number of events expected by each date, with a prediction interval.

        Parameters
        ----------
        dates
            Up to `until`, which is the default.
        ci_prob
            The least probability of the equal-tailed interval.

        Returns
        -------
        pandas.DataFrame
            Indexed by event and date. The columns are `observed`, the events already in the data; the
            `mean`, `sd`, `lower` and `upper` of the total; and `extrapolated`, the expected number
            that come later in a subject's follow-up than the data reach.

        Raises
        ------
        DataError
            If a date is not a number, or is after `until`.
        FormulaError
            If `ci_prob` is not between 0 and 1.
        """
        if not (is_finite(ci_prob) and 0 < ci_prob < 1):
            raise FormulaError(f"`ci_prob` must be between 0 and 1, not {ci_prob!r}.")
        dates = self._checked(dates)
        counts = self.events(dates).to_numpy().reshape(len(self._futures), -1)
        lower, upper = np.quantile(
            counts, [0.5 - ci_prob / 2, 0.5 + ci_prob / 2], 0, method="inverted_cdf"
        )
        observed = [np.searchsorted(np.sort(own), dates, "right") for own in self._observed.values()]
        columns = {"observed": np.ravel(observed), "mean": counts.mean(0), "sd": counts.std(0)}
        columns |= {"lower": lower, "upper": upper}
        columns["extrapolated"] = np.ravel([self._extrapolated(name, dates) for name in self._observed])
        index = pd.MultiIndex.from_product([list(self._observed), dates], names=["event", "date"])
        return pd.DataFrame(columns, index)

    def _extrapolated(self, name: str, dates: np.ndarray) -> np.ndarray:
        is_late = self._predictor.spec.is_extrapolated
        late = [f.dates(name)[is_late(f.events[name].imag)] for own in self._futures for f in own]
        return np.searchsorted(np.sort(np.concatenate([[], *late])), dates, "right") / len(self._futures)

    def completed(
        self, date: float | None = None, *, events: int | None = None, event: Events = None
    ) -> Iterator[Simulation]:
        """The trial's tables at a later analysis, one set for each draw.

        The observed rows are kept. Two analyses of one draw agree up to the earlier one.

        Parameters
        ----------
        date
            Of the analysis, from `today` to `until`, which is the default.
        events
            Hold the analysis as soon as there are this many events, if that is before `date`.
        event
            The events that count towards `events`. It is needed if the model has several.

        Returns
        -------
        iterator of Simulation
            Chain after chain, each made when it is asked for. The subjects' table also has their
            entry dates, as `enrolled`.

        Raises
        ------
        DataError
            If `date` is before `today` or after `until`.
        FormulaError
            If `events` is not a positive whole number, or `event` is unknown or missing.

        Examples
        --------
        >>> all_visits, all_subjects = next(forecast.completed(events=200))
        """
        spec, plan = self._predictor.spec, self._plan
        last = self._checked(plan.checked_date(self.until if date is None else date, "`date`"))
        dates = np.repeat(last, len(self._futures))
        if events is not None:
            dates = np.minimum(dates, self.date_of(events, event).to_numpy().ravel().clip(self.today))
        return (
            completed(spec, plan, futures, values, date, np.random.default_rng(seed))
            for futures, values, date, seed in zip(
                self._futures, self._predictor.draws, dates, self._seeds, strict=True
            )
        )
