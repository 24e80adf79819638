"""Population means and treatment effects at known parameters, against simulation and closed forms."""

import numpy as np
import pandas as pd
import pytest
import trials
from scipy import integrate, stats
from support import LIMIT, as_result, joint, trial

import pymc_jm as jm
from pymc_jm.prediction.marginal import treatment

V, S = trial(40)
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)
WEIGHTS /= WEIGHTS.sum()
DRAWS = 30


def at_zero(model, **log_baselines):
    """The parameters `log_baseline`, from those with every term at 0."""

    def shifted(values):
        events = model._spec.events
        return {f"{n}_log_baseline": x + events[n].centring(values) for n, x in log_baselines.items()}

    return lambda values: as_result(model, [values | shifted(values)] * DRAWS)


def exponential(formula, **options):
    return jm.Event(formula, baseline="exponential", **options)


@pytest.fixture(scope="module")
def four_arms():
    model = trials.build(*trials.simulate(80, np.random.default_rng(0)), "exponential")
    return model, as_result(model, [trials.true_values(model)] * DRAWS)


@pytest.fixture(scope="module")
def table(four_arms):
    model, idata = four_arms
    return model.treatment_effect(idata, "arm", trials.TIMES, random_seed=1)


@pytest.fixture(scope="module")
def simulated():
    rng = np.random.default_rng(1)
    return pd.concat([trials.brute_force(np.arange(10_000) % 2, rng) for _ in range(30)], axis=1)


def distances(table, simulated):
    """In Monte Carlo standard errors."""
    error = np.hypot(simulated.sem(axis=1), table["sd"] / np.sqrt(DRAWS))
    return ((table["mean"] - simulated.mean(axis=1)) / (error + 1e-9)).abs()


def test_every_estimand_equals_brute_force(table, simulated):
    assert set(table.index) == set(simulated.index)
    assert distances(table, simulated).max() < LIMIT
    assert table.loc["risk_difference", "sd"].max() < 0.002  # the integral's own noise


def test_brute_force_catches_a_treatment_that_never_reaches_the_hazard(
    four_arms, simulated, monkeypatch
):
    monkeypatch.delattr(treatment.Crossed, "steps")
    model, idata = four_arms
    wrong = model.treatment_effect(idata, {"arm": ["control", "both"]}, trials.TIMES, random_seed=1)
    assert distances(wrong, simulated)["direct_risk_difference"].min() > LIMIT


def test_parts_add_up_and_are_zero_when_the_truth_is(table):
    mean = table["mean"]
    for quantity in "risk_difference", "restricted_mean_difference":
        np.testing.assert_allclose(
            mean[f"direct_{quantity}"] + mean[f"indirect_{quantity}"], mean[quantity]
        )
        np.testing.assert_allclose(
            mean[quantity, "death"] + mean[quantity, "drop_out"], mean[quantity, "(any)"]
        )
    for quantity in "risk_ratio", "hazard_ratio", "cumulative_hazard_ratio":
        np.testing.assert_allclose(
            mean[f"direct_{quantity}"] * mean[f"indirect_{quantity}"], mean[quantity]
        )
    for part, level in ("direct", "indirect"), ("indirect", "direct"):
        assert np.abs(table.loc[f"{part}_risk_difference", "death", level]).max(axis=None) < 1e-12
        assert mean[f"{level}_risk_difference", "death", level].max() < -0.02
    assert "every common cause" in " ".join(repr(table.loc["risk_ratio"]).split())


def test_subgroups_are_their_own_subjects(four_arms):
    model, idata = four_arms
    arms = {"arm": ["control", "both"]}
    found = model.treatment_effect(idata, arms, trials.TIMES, subgroups="old", random_seed=1)
    rng = np.random.default_rng(2)
    old = pd.concat([trials.brute_force(np.ones(3000), rng) for _ in range(30)], axis=1)
    assert distances(found.xs(1, level="subgroup"), old).max() < LIMIT
    assert distances(found.xs(0, level="subgroup"), old).max() > 2 * LIMIT


@pytest.fixture(scope="module")
def counts():
    marker = jm.Marker("count ~ t + arm + age + (1 | id)", "poisson")
    model = joint(V, S, marker, exponential("Surv(end, status == 'dead') ~ value(y)"))
    values = {"y_beta": [0.2, 0.1, -0.5, 0.01], "random_sd": [0.7], "random_corr": [[1.0]]}
    return model, at_zero(model, death=-2.5)(values | {"death_alpha": [1.0]})


def assert_draws(draws, expected):
    error = draws.std(("chain", "draw")) / np.sqrt(DRAWS)
    assert (np.abs(draws.mean(("chain", "draw")) - expected) < LIMIT * error + 1e-9).all()


def test_marginal_means_on_both_scales_and_among_survivors(counts):
    model, idata = counts
    times = np.array([0.0, 6.0])
    means = model.marginal_means(idata, "y", times, by="arm", random_seed=1)
    assert means["mean"].dims == ("chain", "draw", "arm", "time")
    assert "had nobody died" in means.attrs["meaning"]
    # (arm, time, subject, node)
    start = (0.2 + np.array([0, -0.5])[:, None, None] + 0.01 * S["age"].to_numpy())[..., None]
    m = start + 0.1 * times[:, None, None] + 0.7 * NODES
    assert_draws(means["value"], (m @ WEIGHTS).mean(axis=-1))
    assert means["value"].std("draw").max() < 1e-12
    assert_draws(means["mean"], (np.exp(m) @ WEIGHTS).mean(axis=-1))
    middle = np.log(means["median"].mean(("chain", "draw")).to_numpy())
    below = stats.norm.cdf(middle[..., None], m @ WEIGHTS, 0.7).mean(axis=-1)
    np.testing.assert_allclose(below, 0.5, atol=0.005)

    alive = np.exp(-np.exp(-2.5) * (np.exp(m) - np.exp(m[:, :1])) / 0.1)
    survivors = model.marginal_means(idata, "y", times, by="arm", among="survivors", random_seed=1)
    expected = (alive * np.exp(m) @ WEIGHTS).sum(axis=-1) / (alive @ WEIGHTS).sum(axis=-1)
    assert_draws(survivors["mean"], expected)
    assert (expected[:, 1] < 0.8 * means["mean"][0, 0, :, 1]).all()

    own = model.marginal_means(idata, "y", [0], subgroups="status")["value"][0, 0, :, 0].to_series()
    by_subject = 0.2 - 0.5 * (S["arm"] == "b") + 0.01 * S["age"]
    np.testing.assert_allclose(own, by_subject.groupby(S["status"]).mean())


def test_a_tumour_has_a_median_where_it_has_no_mean():
    curve = jm.Marker(
        "size ~ exp(first + exp(grow) * t)", parameters={"first": "1", "grow": "0 + arm + (1 | id)"}
    )
    event = exponential("Surv(end, status == 'dead') ~ parameter(y, grow)")
    model = joint(V.assign(size=np.exp(V["y"])), S, curve, event)
    values = {"y_first_beta": [0.0], "y_grow_beta": [-1.0, -1.5], "y_sigma": 1.0, "death_alpha": [1.0]}
    idata = at_zero(model, death=-1.0)(values | {"random_sd": [1.0], "random_corr": [[1.0]]})
    with pytest.warns(UserWarning, match="NaN at 1 of the times, from 4.*Use the median"):
        found = model.treatment_effect(idata, "arm", [0, 4], random_seed=1).xs("b", level="level")[
            "mean"
        ]
    assert found["marker_difference", "y"].isna().tolist() == [False, True]
    median = np.diff(np.exp(4 * np.exp([-1.0, -1.5])))
    np.testing.assert_allclose(found["marker_median_difference", "y", 4], median, rtol=0.02)
    survival = np.exp(-4 * np.exp(np.array([[-2.0], [-2.5]]) + NODES)) @ WEIGHTS
    np.testing.assert_allclose(
        found["indirect_risk_difference", "death", 4], -np.diff(survival), atol=5e-4
    )


def test_transitions_whose_rows_lack_the_treatment():
    """Illness, then death. With no random effect in the hazards, the occupations have closed forms."""
    ill = S.assign(start=0.0, stop=S["end"] / np.where(S["id"] % 2, 2, 1), fell=S["id"] % 2 == 1)
    later = ill[ill["fell"]].assign(start=ill["stop"], stop=ill["end"], died=ill["id"] % 4 == 1)
    events = {
        "illness": exponential(
            "Surv(start, stop, fell) ~ arm + value(y)",
            data=ill.drop(columns="arm"),
            transition=("well", "ill"),
        ),
        "death": exponential(
            "Surv(start, stop, died) ~ arm", data=later.drop(columns="arm"), transition=("ill", "dead")
        ),
    }
    model = joint(V, S, "y ~ arm + (1 | id)", events)
    values = {"y_beta": [0.0, -0.6], "y_sigma": 1.0, "random_sd": [1e-9], "random_corr": [[1.0]]}
    values |= {"illness_gamma": [-0.2], "illness_alpha": [1.0], "death_gamma": [-0.4]}
    idata = at_zero(model, illness=-1.0, death=-1.5)(values)
    found = model.treatment_effect(idata, "arm", [5], draws=2).droplevel(["level", "time"])["mean"]

    def dead(t, first, second):
        a, b = np.exp([first, second])
        return 1 - (b * np.exp(-a * t) - a * np.exp(-b * t)) / (b - a)

    control, crossed, treated = (-1.0, -1.5), (-1.2, -1.9), (-1.8, -1.9)
    assert found["direct_risk_difference", "death"] == pytest.approx(
        dead(5, *crossed) - dead(5, *control)
    )
    assert found["risk_ratio", "death"] == pytest.approx(dead(5, *treated) / dead(5, *control))
    gained = integrate.quad(lambda t: dead(t, *control) - dead(t, *treated), 0, 5)[0]
    assert found["restricted_mean_difference", "death"] == pytest.approx(gained, rel=1e-3)
    np.testing.assert_allclose(found["hazard_ratio"], np.exp([-0.8, -0.4]), rtol=1e-4)
    assert found["indirect_hazard_ratio", "illness"] == pytest.approx(np.exp(-0.6), rel=1e-4)


def test_under_delayed_entry_the_hazard_is_of_those_who_have_entered():
    event = exponential("Surv(entry, end, status == 'dead') ~ arm + shared(y)")
    model = joint(V, S, "y ~ 1 + (1 | id)", event)
    values = {"y_beta": [0.0], "y_sigma": 1.0, "random_sd": [1.2], "random_corr": [[1.0]]}
    idata = at_zero(model, death=-0.5)(values | {"death_gamma": [-1.0], "death_alpha": [1.0]})
    found = model.treatment_effect(idata, "arm", [1.0], random_seed=1).loc["hazard_ratio"].iloc[0]
    rates = np.exp(np.array([-0.5, -1.5])[:, None, None] + 1.2 * NODES)
    alive = np.exp(-rates * (1 - S["entry"][S["entry"] < 1].to_numpy()[:, None]))
    control, treated = (rates * alive @ WEIGHTS).sum(axis=1) / (alive @ WEIGHTS).sum(axis=1)
    assert abs(found["mean"] - treated / control) < LIMIT * found["sd"] / np.sqrt(DRAWS)
    assert found["mean"] > np.exp(-1) + 0.05


def test_covariates_that_change_after_baseline_are_refused():
    model = joint(
        V, S, "y ~ arm + dose + (1 | id)", exponential("Surv(end, status == 'dead') ~ value(y)")
    )
    values = {"y_beta": [0.0, 0.5, 2.0], "y_sigma": 1.0, "random_sd": [1.0], "random_corr": [[1.0]]}
    idata = at_zero(model, death=-3.0)(values | {"death_alpha": [1.0]}).isel(draw=[0])
    with pytest.raises(jm.DataError, match=r"'dose' changes after baseline.*assigned at baseline"):
        model.treatment_effect(idata, {"dose": [0, 1]}, [2])
    with pytest.raises(jm.DataError, match=r"'dose' changes after baseline.*scenario"):
        model.treatment_effect(idata, "arm", [2])
    with pytest.raises(jm.DataError, match=r"'dose' changes after baseline.*cannot divide"):
        model.treatment_effect(idata, "arm", [2], scenario={"dose": 0}, subgroups="dose")
    fixed = model.treatment_effect(idata, "arm", [2], scenario={"dose": 0})
    assert fixed.loc["marker_difference", "mean"].item() == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"treatment": {"arm": ["a", "c"]}}, r"cannot be 'c': its levels are \['a', 'b'\]"),
        ({"treatment": {"arm": ["a"]}}, "two values or more"),
        ({"treatment": {"arm": ["a", "a"]}}, "different values"),
        ({"treatment": {"arm": "ab"}}, "needs a list"),
        ({"treatment": {"age": [50, "old"]}}, "finite number"),
        ({"treatment": "age"}, "at most 20"),
        ({"treatment": "status"}, "Unknown covariate"),
        ({"treatment": ["a", "b"]}, "must name one column"),
        ({"subgroups": "sex"}, "Unknown column 'sex'"),
        ({"times": [50]}, "past the last follow-up"),
        ({"ci_prob": 95}, "between 0 and 1"),
    ],
)
def test_bad_arguments(counts, arguments, message):
    model, idata = counts
    with pytest.raises((jm.DataError, jm.FormulaError), match=message):
        model.treatment_effect(idata, **{"treatment": "arm", "times": [2], "draws": 1} | arguments)
