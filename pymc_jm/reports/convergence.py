"""Whether a fit's chains can be trusted."""

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

MAX_RHAT, MIN_ESS = 1.01, 400  # Vehtari and others (2021)


def convergence_problem(posterior: xr.Dataset) -> str | None:
    """What is wrong and what to do about it, in plain words; None if nothing is."""
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    if chains < 2 or draws < 8:
        return (
            f"Convergence cannot be judged from {chains} chain(s) of {draws} draws. Run 4 longer ones."
        )
    with np.errstate(all="ignore"):
        table: pd.DataFrame = az.summary(posterior, kind="diagnostics", round_to="none")
    r_hat = table["r_hat"].fillna(np.inf)  # a chain that never moved has none
    ess = table[["ess_bulk", "ess_tail"]].min(axis=1).fillna(0)
    faults = []
    if r_hat.max() > MAX_RHAT:
        count, worst = (r_hat > MAX_RHAT).sum(), f"{r_hat.max():.3f} for {r_hat.idxmax()}"
        faults += [f"R-hat exceeds {MAX_RHAT} for {count} parameter(s), up to {worst}"]
    if ess.min() < MIN_ESS:
        faults += [f"{ess.idxmin()} has only {ess.min():.0f} effective draws, of {MIN_ESS} needed"]
    if not faults:
        return None
    remedy = f"Extend the run with `idata = model.fit(draws={2 * draws}, resume=idata)`."
    if r_hat.max() > 1.2:
        remedy += (
            " If R-hat stays this high, the chains have found different answers: remove terms or random "
            "effects that the data cannot support, or give those parameters firmer priors."
        )
    return f"The fit has not converged, so do not use it yet: {'; '.join(faults)}. {remedy}"
