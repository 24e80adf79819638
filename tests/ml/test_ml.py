"""Maximum likelihood and LOO of built models, against other software and refitting."""

import runpy
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from lifelines import WeibullAFTFitter
from scipy import stats
from scipy.special import logsumexp
from support import LIMIT, SHARED, joint, needs_shared, trial

import pymc_jm as jm

WORKLOADS = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "benchmarks" / "workloads.py"))
VISITS, SUBJECTS = jm.datasets.pbc()
SUBJECTS["died"] = SUBJECTS["status"] == "dead"
MARKER = {"bili": "log(bili) ~ year + (year | id)"}
QUICK = {"random_seed": 1, "quiet": True}


def pbc(terms, **options):
    event = jm.Event(f"Surv(years, died) ~ {terms}", **options)
    return joint(VISITS, SUBJECTS, MARKER, event, time="year")


@pytest.fixture(scope="module")
def separate():
    mixed = smf.mixedlm("np.log(bili) ~ year", VISITS, "~year", groups=VISITS["id"]).fit(
        reml=False, method="powell"
    )
    return mixed, WeibullAFTFitter().fit(SUBJECTS[["years", "died", "age"]], "years", "died")


def test_no_association_is_two_separate_models(separate):
    mixed, weibull = separate
    fit = pbc("age + value(bili)", baseline="weibull").fit_ml(fixed={"death_alpha": 0})
    assert fit.converged
    assert fit.df == 9
    measured = mixed.llf - np.log(VISITS["bili"]).sum()  # the density of bili, from that of its log
    assert fit.log_likelihood == pytest.approx(measured + weibull.log_likelihood_, abs=1e-3)
    shape, sd = np.exp(weibull.params_["rho_", "Intercept"]), np.sqrt(np.diag(mixed.cov_re))
    expected = {
        "bili_beta[Intercept]": mixed.params["Intercept"],
        "bili_beta[year]": mixed.params["year"],
        "bili_sigma": mixed.scale**0.5,
        "random_sd[bili: year]": sd[1],
        "random_corr[bili: Intercept, bili: year]": mixed.cov_re.iloc[0, 1] / sd.prod(),
        "death_shape": shape,
        "death_scale": np.exp(weibull.params_["lambda_", "Intercept"]),
        "death_gamma[age]": -shape * weibull.params_["lambda_", "age"],
    }
    table = fit.estimates.loc[list(expected)]
    assert (np.abs(table["estimate"] - list(expected.values())) < 0.01 * table["se"]).all()
    np.testing.assert_allclose(table["se"][:2], mixed.bse[:2], rtol=0.005)
    limits = np.exp(weibull.confidence_intervals_.loc["rho_", "Intercept"])
    np.testing.assert_allclose(table.loc["death_shape", ["lower", "upper"]], limits, rtol=1e-3)
    np.testing.assert_allclose(fit.random_effects["b"], pd.DataFrame(mixed.random_effects).T, atol=2e-3)


@pytest.mark.slow
def test_pointwise_log_likelihood_without_association(separate):
    mixed, weibull = separate
    model = pbc("age", baseline="weibull")
    values = model.fit_ml().values
    idata = az.from_dict({"posterior": {name: value[None, None] for name, value in values.items()}})
    idata.posterior.attrs["pymc_jm_model"] = model._built.description
    markers = []
    for _, rows in VISITS.groupby("id"):
        design = np.c_[np.ones(len(rows)), rows["year"]]
        covariance = design @ mixed.cov_re.to_numpy() @ design.T + mixed.scale * np.eye(len(rows))
        markers.append(
            stats.multivariate_normal(design @ mixed.fe_params, covariance).logpdf(np.log(rows["bili"]))
            - np.log(rows["bili"]).sum()
        )
    scale = np.exp(
        weibull.params_["lambda_", "Intercept"] + weibull.params_["lambda_", "age"] * SUBJECTS["age"]
    )
    times = stats.weibull_min(np.exp(weibull.params_["rho_", "Intercept"]), scale=scale)
    events = np.where(SUBJECTS["died"], times.logpdf(SUBJECTS["years"]), times.logsf(SUBJECTS["years"]))
    for part, expected in ("joint", markers + events), ("event", events):
        (found,) = model.compute_log_likelihood(idata, part, progressbar=False).log_likelihood.values()
        np.testing.assert_allclose(found[0, 0, :312], expected, atol=0.01)


@pytest.mark.slow
def test_penalised_baseline_counts_its_effective_degrees_of_freedom():
    model = pbc("age + value(bili)", knots=4)
    stiff, usual, loose = (model.fit_ml(fixed={"death_smoothing": tau}) for tau in (1e6, 10, 1e-6))
    assert (stiff.df, loose.df) == pytest.approx((8 + 2, 8 + 6), abs=0.01)
    assert stiff.df + 0.5 < usual.df < loose.df - 0.5
    assert stiff.log_likelihood < usual.log_likelihood < loose.log_likelihood
    assert len(model.simulate(usual, random_seed=1).subjects) == 312


# By JM 1.5-2 (Rizopoulos): log-likelihood; then estimates and standard errors of the fixed effects,
# hazard intercept, gamma, alpha and log shape; then the residual SD, D11, D21 and D22.
JM = {
    "pbc": (
        -1965.388,
        [0.7185, 0.2651, -0.2584, -0.0864, -4.150, -0.1943, 1.2310, 0.0794],
        [0.1706, 0.0372, 0.1814, 0.0395, 0.309, 0.2176, 0.0858, 0.0747],
        [0.3468, 0.9946, 0.0750, 0.03275],
    ),
    "aids": (
        -4327.390,
        [7.2080, -0.1877, 0.0119, -3.064, 0.3424, -0.2802, 0.2204],
        [0.2221, 0.0216, 0.0301, 0.304, 0.1567, 0.0356, 0.0739],
        [1.7387, 21.077, -0.0475, 0.03274],
    ),
    "prothro": (
        -14017.14,
        [76.861, 0.366, -7.117, 0.293, 1.282, -0.1859, -0.03843, -0.0537],
        [1.364, 0.467, 1.948, 0.630, 0.268, 0.1241, 0.00362, 0.0490],
        [17.224, 358.22, 1.408, 15.312],
    ),
}


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("name", JM)
def test_agrees_with_jm(name):
    log_likelihood, estimates, errors, (sigma, d11, d21, d22) = JM[name]
    if name == "pbc":  # JM's is the density of log bilirubin
        log_likelihood -= np.log(pd.read_csv(SHARED / "data" / "pbc_visits.csv")["serBilir"]).sum()
    fit = WORKLOADS["reference_workloads"]()[name].built(baseline="weibull").fit_ml()
    table = fit.estimates[["estimate", "se"]]
    ours = pd.concat(
        table.filter(like=part, axis=0) for part in ("beta", "_intercept", "gamma", "alpha")
    )
    shape, error = table.loc["event_shape"]
    ours.loc["log shape"] = np.log(shape), error / shape
    variances = pd.concat(
        table.filter(like=part, axis=0)[:k] for part, k in [("sigma", 1), ("_sd", 2), ("corr", 1)]
    )
    theirs = [sigma, d11**0.5, d22**0.5, d21 / (d11 * d22) ** 0.5]
    gaps = np.abs(
        np.r_[
            (ours["estimate"] - estimates) / errors, (variances["estimate"] - theirs) / variances["se"]
        ]
    )
    print(name, fit.log_likelihood - log_likelihood, gaps.max(), np.abs(ours["se"] / errors - 1).max())
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=0.3)
    assert gaps.max() < 0.2
    np.testing.assert_allclose(ours["se"], errors, rtol=0.05)


@pytest.mark.slow
def test_em_and_monte_carlo_em_on_pbc():
    model = pbc("age + value(bili)", baseline="weibull")
    direct = model.fit_ml().estimates
    for method, distance in ("em", 0.05), ("mcem", 0.1 * LIMIT / 2):
        fit = model.fit_ml(method, random_seed=1)
        gap = ((fit.estimates["estimate"] - direct["estimate"]) / direct["se"]).abs().max()
        print(method, gap, len(fit.history))
        assert fit.converged
        assert gap < distance


@pytest.mark.slow
def test_loo_prefers_the_true_association_and_matches_refitting():
    def build(tables, terms):
        event = jm.Event(f"Surv(end, status == 'dead') ~ {terms}", baseline="exponential")
        return joint(*tables, "y ~ t + (t | id)", event)

    truth = {"y_beta": [1, 0.1], "y_sigma": 0.3, "random_sd": [0.7, 0.3], "random_corr": np.eye(2)}
    truth |= {"death_alpha": 1.0, "death_rate": 0.03}
    tables = build(trial(), "value(y)").simulate(
        truth, n_subjects=300, visit_times=range(8), random_seed=1
    )
    fits = {}
    for terms in "slope(y)", "shared(y)", "value(y)":
        model = build(tables, terms)
        fits[terms] = model.compute_log_likelihood(model.fit(**QUICK), progressbar=False)
    print(ranking := az.compare(fits))
    assert ranking.index[0] == "value(y)"

    loo = az.loo(fits["value(y)"], pointwise=True).elpd_i
    for left_out in loo["subject"][np.argsort(loo.to_numpy())[[0, 10, 150]]].to_numpy():
        refit = build([table[table["id"] != left_out] for table in tables], "value(y)").fit(**QUICK)
        # The two models centre differently, so the baseline is carried over by its intercept.
        draws = refit.posterior.to_dataset()
        offset = model._spec.events["death"].centre["value(y)"] * draws["death_alpha"].squeeze(drop=True)
        draws["death_log_baseline"] = draws["death_intercept"] + offset
        held_out = model.marginal_likelihood().compute_log_likelihood(
            xr.DataTree.from_dict({"posterior": draws})
        )
        terms = held_out.log_likelihood["joint"].sel(subject=left_out).to_numpy()
        exact = logsumexp(terms) - np.log(terms.size)
        # Each estimate averages over draws a quantity with about this relative error.
        error = az.mcse(np.exp(terms - exact)) * np.sqrt(2)
        print(left_out, exact, float(loo.sel(subject=left_out)), error)
        assert abs(exact - loo.sel(subject=left_out)) < LIMIT * error
