"""EM's steps, the integrator, and the three optimisers, on hand-written models."""

from unittest import mock

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.integrate import quad
from support import LIMIT

import pymc_jm as jm


def test_worked_iteration():
    with pm.Model():
        beta, variance = (
            pm.Normal("beta", 3, 0.1),
            pm.Exponential("variance", 9),
        )  # priors must not count
        b = pm.Normal("b", 0, pm.Exponential("D", 9) ** 0.5, shape=2)
        pm.Normal("y", beta + b, variance**0.5, observed=[0, 0])
        hazard = pm.Exponential("rate", 9) * pm.math.exp(pm.Normal("alpha") * b)
        survival = pm.Potential("survival", np.array([1, 0]) * pm.math.log(hazard) - hazard * [2, 1.45])
        likelihood = jm.MarginalLikelihood(b, likelihood=[survival])
    start = {"beta": 0, "variance": 1, "D": 1, "rate": 0.2, "alpha": 0.5}
    step = likelihood.e_step(start, jm.Quadrature("prior", nodes=3))
    for found, expected in [
        (step.nodes[..., 0], [[-(3**0.5), 0, 3**0.5]] * 2),
        (step.weights, [[0.0267, 0.9041, 0.0691], [0.0598, 0.9063, 0.0339]]),
        (step.expect(lambda b: b[:, 0]), [0.0734, -0.0449]),
        (step.expect(lambda b: b[:, 0] ** 2), [0.2876, 0.2811]),
        (step.expect(lambda b: np.exp(0.5 * b)), [[1.0797], [1.0121]]),
    ]:
        np.testing.assert_allclose(found, expected, atol=1e-4)
    expected = {"beta": -0.01426, "variance": 0.28415, "D": 0.28436, "rate": 0.27572, "alpha": 0.5}
    values = likelihood.m_step(step, fixed={"alpha": 0.5})
    assert {name: float(value) for name, value in values.items()} == pytest.approx(expected, abs=1e-4)


N = 150
WHO, TIME = np.repeat(np.arange(N), 3), np.tile([0.0, 1, 2], N)
TRUTH = {"beta": [1.0, 0.3], "sd": 0.8, "sigma": 0.6, "log_rate": -1.5, "alpha": 0.7}


def simulate(seed, sd=0.8):
    rng = np.random.default_rng(seed)
    b = sd * rng.normal(size=N)
    death = rng.exponential(np.exp(1.5 - 0.7 * b))
    y = 1 + 0.3 * TIME + b[WHO] + 0.6 * rng.normal(size=3 * N)
    return {"y": y, "end": np.minimum(death, 6), "died": (death < 6) * 1.0}


@pytest.fixture(scope="module")
def compiled():
    with pm.Model():
        data = {name: pm.Data(name, value) for name, value in simulate(0).items()}
        beta = pm.Normal("beta", shape=2)
        b = pm.HalfNormal("sd") * pm.Normal("z", shape=N)
        pm.Normal(
            "marker", beta[0] + beta[1] * TIME + b[WHO], pm.HalfNormal("sigma"), observed=data["y"]
        )
        log_hazard = pm.Normal("log_rate") + pm.Normal("alpha") * b
        pm.Potential(
            "survival", (data["died"] * log_hazard - pm.math.exp(log_hazard) * data["end"]).sum()
        )
        pm.Potential("belief", -100 * beta**2)
        return jm.MarginalLikelihood("z", likelihood="survival", priors="belief")


@pytest.fixture
def likelihood(compiled):
    pm.set_data(simulate(0), model=compiled.model)
    return compiled


def by_quad(values, i, power=0, event=True):
    data = simulate(0)
    residuals = data["y"][i == WHO] - values["beta"][0] - values["beta"][1] * TIME[:3]

    def integrand(z):
        b = values["sd"] * z
        hazard = np.exp(values["log_rate"] + values["alpha"] * b)
        survival = hazard ** data["died"][i] * np.exp(-hazard * data["end"][i])
        squares = z**2 + ((residuals - b) ** 2).sum() / values["sigma"] ** 2
        return (
            z**power * np.exp(-squares / 2) / (2 * np.pi) ** 2 / values["sigma"] ** 3 * survival**event
        )

    return quad(integrand, -8, 8, epsabs=1e-14, points=[-2, 0, 2])[0]


@pytest.mark.parametrize(
    ("quadrature", "tolerance"),
    [
        (jm.Quadrature(), 0.005 * N**0.5),
        (jm.Quadrature(nodes=15), 1e-6),
        (jm.Quadrature(tolerance=1e-7), 1e-5),
        (jm.Quadrature("prior", nodes=100), 1e-6),
        (jm.Quadrature("qmc", nodes=2048), 0.01),
    ],
)
def test_integral_with_all_constants(likelihood, quadrature, tolerance):
    exact = np.log([by_quad(TRUTH, i) for i in range(N)]).sum()
    assert likelihood.e_step(TRUTH, quadrature).log_likelihood == pytest.approx(exact, abs=tolerance)


def test_empirical_bayes(likelihood):
    fit = likelihood.fit(quadrature=jm.Quadrature(nodes=15))
    mass, first, second = (by_quad(fit.values, 4, power) for power in range(3))
    assert fit.random_effects["z"][4] == pytest.approx(first / mass)
    assert fit.random_effects["z_sd"][4] == pytest.approx(np.sqrt(second / mass - (first / mass) ** 2))


def test_methods_reach_the_same_optimum(likelihood):
    direct = likelihood.fit()
    assert direct.converged
    assert (direct.df, direct.aic) == pytest.approx((6, 12 - 2 * direct.log_likelihood))
    for method, distance in ("em", 0.02), ("mcem", 0.1 * LIMIT / 2):
        other = likelihood.fit(method, random_seed=1)
        assert other.converged
        gap = (other.estimates["estimate"] - direct.estimates["estimate"]) / direct.estimates["se"]
        assert gap.abs().max() < distance


@pytest.mark.filterwarnings("ignore::pymc_jm.ConvergenceWarning")
@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize("quadrature", [jm.Quadrature("prior", nodes=3), jm.Quadrature(nodes=15)])
def test_log_likelihood_never_falls(likelihood, quadrature, accelerate):
    history = likelihood.fit("em", quadrature=quadrature, accelerate=accelerate).history
    assert history[-1] > history[0] + 10
    assert np.diff(history).min() > -1e-8


def test_acceleration_saves_iterations(likelihood):
    slow, fast = (len(likelihood.fit("em", accelerate=flag).history) for flag in (False, True))
    assert 2 * fast < slow


def test_fixing_and_the_likelihood_ratio(likelihood):
    full, null = likelihood.fit(), likelihood.fit(fixed={"beta[1]": 0.25})
    assert null.estimates.loc["beta[1]", "estimate"] == 0.25
    assert np.isnan(null.estimates.loc["beta[1]", "se"])
    test, row = full.likelihood_ratio_test(null), full.estimates.loc["beta[1]"]
    wald = (row["estimate"] - 0.25) / row["se"]
    assert (test.statistic, test.df) == pytest.approx((wald**2, 1), rel=0.02)
    assert test.p_value == pytest.approx(2 * stats.norm.sf(abs(wald)), rel=0.05)
    with pytest.raises(jm.ResultError, match="special case"):
        null.likelihood_ratio_test(full)


@pytest.mark.slow
def test_intervals_for_alpha_cover(likelihood):
    covered = 0
    for seed in range(200):
        pm.set_data(simulate(seed), model=likelihood.model)
        fit = likelihood.fit()
        assert fit.converged
        covered += fit.estimates.loc["alpha", "lower"] < 0.7 < fit.estimates.loc["alpha", "upper"]
    print("covered", covered)
    assert stats.binomtest(int(covered), 200, 0.95).pvalue > 0.01


def test_stopping_early_is_reported(likelihood):
    with pytest.warns(jm.ConvergenceWarning, match="standard errors from the maximum"):
        assert not likelihood.fit("em", accelerate=False, max_iterations=2).converged


def test_the_rule_is_checked_at_the_estimates(likelihood):
    integral = likelihood._integral
    with mock.patch.object(integral, "refine", wraps=integral.refine) as refine:
        fit = likelihood.fit()
    np.testing.assert_allclose(refine.call_args.args[0], likelihood._parameters.locate(fit.values))


def test_coarse_rule_is_reported(likelihood):
    with pytest.warns(jm.ConvergenceWarning, match="not accurate"):
        assert not likelihood.fit(quadrature=jm.Quadrature("prior", nodes=3)).converged


@pytest.mark.parametrize("method", ["direct", "em"])
def test_variance_at_the_boundary_is_reported(likelihood, method):
    data = simulate(0, sd=0)
    by_subject = data["y"].reshape(N, 3)
    data["y"] = (by_subject - 0.5 * by_subject.mean(1, keepdims=True)).ravel()  # less than chance
    pm.set_data(data, model=likelihood.model)
    with pytest.warns(jm.ConvergenceWarning, match=r"boundary for \['sd'\]"):
        fit = likelihood.fit(method, fixed={"alpha": 0})
    assert not fit.converged
    assert fit.estimates.loc["sd", "estimate"] < 0.01
    assert fit.estimates["se"].notna().tolist() == [True, True, False, True, True, False]


def test_singular_information_is_reported():
    with pm.Model():
        b = pm.Normal("b", pm.Normal("one") + pm.Normal("other"), pm.HalfNormal("sd"), shape=N)
        pm.Normal("y", b[WHO], 0.6, observed=simulate(0)["y"])
        with pytest.warns(jm.ConvergenceWarning, match=r"singular.*\['one', 'other'\]"):
            fit = jm.fit_ml(random_effects=b)
    assert fit.estimates["se"].isna().tolist() == [True, True, False]


def test_gamma_frailty_has_its_closed_form():
    counts = np.random.default_rng(0).negative_binomial(3, 0.4, N)
    with pm.Model():
        shape = pm.HalfNormal("shape")
        frailty = pm.Gamma("frailty", shape, shape, shape=N)
        pm.Poisson("y", pm.HalfNormal("mean") * frailty, observed=counts)
        fit = jm.fit_ml(frailty, quadrature=jm.Quadrature(nodes=40))
    shape, mean = fit.values["shape"], fit.values["mean"]
    assert mean == pytest.approx(counts.mean(), rel=1e-4)
    assert fit.log_likelihood == pytest.approx(
        stats.nbinom.logpmf(counts, shape, shape / (shape + mean)).sum()
    )
    np.testing.assert_allclose(
        fit.random_effects["frailty"], (shape + counts) / (shape + mean), rtol=1e-4
    )


def draws_of(*values):
    posterior = {name: np.array([[v[name] for v in values]], float) for name in TRUTH}
    return az.from_dict({"posterior": posterior})


@pytest.mark.parametrize("given", [(), "marker"])
def test_pointwise_log_likelihood(likelihood, given):
    draws = TRUTH, TRUTH | {"sd": 0.7, "alpha": 1.0}, TRUTH | {"beta": [0.8, 0.35], "sigma": 0.65}
    idata = likelihood.compute_log_likelihood(draws_of(*draws), given=given, progressbar=False)
    (found,) = idata.log_likelihood.values()
    for k, values in enumerate(draws):
        exact = [
            by_quad(values, i) / (by_quad(values, i, event=False) if given else 1) for i in range(20)
        ]
        np.testing.assert_allclose(found[0, k, :20], np.log(exact), atol=0.005)


def test_terms_without_effects_need_a_subject():
    y = simulate(0)["y"]
    with pm.Model():
        b = pm.Normal("b", 0, pm.HalfNormal("sd"), shape=N)
        pm.Normal("y", b[WHO] * TIME, observed=y)  # no effect changes the rows at time 0
        idata = az.from_dict({"posterior": {"sd": np.full((1, 1), 0.5)}})
        with pytest.raises(jm.ModelError, match="'y' depend on no random effect"):
            jm.compute_log_likelihood(idata, b)
        jm.compute_log_likelihood(idata, b, subject_index={"y": WHO})
    exact = stats.multivariate_normal(cov=np.eye(3) + 0.25 * np.outer(TIME[:3], TIME[:3]))
    np.testing.assert_allclose(idata.log_likelihood["joint"][0, 0], exact.logpdf(y.reshape(N, 3)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda m: jm.fit_ml("z", model=m.model, likelihood="survival"),
            r"\['belief'\] are not classified",
        ),
        (lambda m: jm.fit_ml("z", model=m.model, likelihood="death"), "'death' is not one of"),
        (lambda m: m.fit("newton"), "`method` must be"),
        (lambda m: m.fit(fixed={"gamma": 0}), "not a parameter"),
        (lambda m: m.fit(start={"beta": [1, 2, 3]}), "shape"),
        (lambda m: m.fit(start={"sd": -1}), "ranges"),
        (lambda m: m.fit(fixed=TRUTH), "Every parameter"),
        (lambda m: m.fit(quadrature=jm.Quadrature(nodes=5000)), "too large"),
        (lambda m: jm.Quadrature("laplace"), "Unknown quadrature"),
    ],
)
def test_refusals(likelihood, call, message):
    with pytest.raises(jm.ModelError, match=message):
        call(likelihood)
