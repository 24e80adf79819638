"""Each fault that the report names, provoked by a mistuned run."""

import html.parser

import arviz as az
import matplotlib
import numpy as np
import pymc as pm
import pytest
from pymc.backends.zarr import ZarrTrace
from scipy import stats
from support import PYTHON_MODE, sample

import pymc_jm as jm
from pymc_jm.proposals import Independence, RandomWalk

matplotlib.use("agg")
LABEL = "<script>alert(1)</script> $\\x$ &amp;"


def run(proposal, prior=pm.Normal, draws=3000, **options):
    with pm.Model(coords={"term": [LABEL]}):
        step = jm.AssociationMetropolis([prior("x", dims="term")], proposal=proposal, **PYTHON_MODE)
        return sample(step, draws, **{"chains": 4} | options)


def two_modes(name, dims):
    return pm.NormalMixture(name, [0.5, 0.5], [-20, 20], 1, dims=dims)


FAULTS = {
    "tiny moves": lambda: run(RandomWalk(0.01, adapt=False)),
    "sticking": lambda: run(RandomWalk(80, adapt=False)),
    "never moved": lambda: run(Independence(stats.norm(50, 1))),
    "non-finite proposals": lambda: run(RandomWalk(), pm.HalfNormal),
    "chains disagree": lambda: run(
        RandomWalk(2, adapt=False), two_modes, chains=2, initvals=[{"x": [-20]}, {"x": [20]}]
    ),
    "few effective draws": lambda: run(RandomWalk(), draws=100),
    "too short": lambda: run(RandomWalk(), chains=1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_named(fault, tmp_path):
    report = jm.report(FAULTS[fault]())
    assert not report.ok
    assert fault in [finding.fault for finding in report.findings]
    assert fault in repr(report).splitlines()[0]
    report.save(tmp_path / "report.html")


@pytest.mark.parametrize("trace", [lambda: None, ZarrTrace])
def test_divergences_are_named(trace):
    with pm.Model():
        pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, 3)))
        idata = sample(
            pm.NUTS(step_scale=5, adapt_step_size=False, **PYTHON_MODE), 100, tune=0, trace=trace()
        )
    assert "divergences" in jm.report(idata).verdict


def test_steps_in_a_zarr_trace_keep_their_names():
    assert list(jm.report(run(RandomWalk(), draws=20, chains=2, trace=ZarrTrace())).steps.index) == ["x"]


def test_sampler_that_records_no_step_size():
    """As BlackJAX."""
    rng = np.random.default_rng(0)
    statistics = {"diverging": rng.random((4, 500)) < 0.1, "acceptance_rate": rng.random((4, 500))}
    idata = az.from_dict({"posterior": {"x": rng.normal(size=(4, 500))}, "sample_stats": statistics})
    assert [finding.fault for finding in jm.report(idata).findings] == ["divergences"]


def test_correlations_of_independent_effects_are_no_fault():
    draws = {"sd": np.random.default_rng(0).normal(size=(4, 500)), "corr": np.ones((4, 500, 1, 1))}
    assert jm.report(az.from_dict({"posterior": draws})).ok


def test_healthy_run_and_its_page(tmp_path):
    report = jm.report(run(RandomWalk()))
    assert report.ok
    assert report.steps.loc["x", "acceptance"] == pytest.approx(0.44, abs=0.15)
    assert np.isfinite(report.parameters.loc[f"x[{LABEL}]"]).all()

    report.save(tmp_path / "report.html")
    tags, text = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed((tmp_path / "report.html").read_text("utf-8"))
    assert f"x[{LABEL}]" in text
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:14] for tag, attributes in tags if tag == "img"] == ["data:image/png"] * 3
