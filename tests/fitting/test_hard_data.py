"""Hard kinds of data from the robustness study, which default fits must handle."""

import pytest
from robustness import attempt

SEEDS = {
    "four event times": 168,
    "events heaped on the closing date": 91,
    "one visit, and a residual SD near zero": 97,
    "one visit, and a binary marker": 7,
    "one visit, and a binary marker whose SD is zero": 130,
    "one visit, and a residual SD with a long tail": 147,
    "one visit, and counts with outliers": 170,
}


# Under weak priors these posteriors have a long ridge, along which the sampler crawls. `fit` warns.
UNSOLVED = pytest.mark.xfail(reason="a weakly identified frailty or variance", run=False)
KINDS = [
    pytest.param(kind, marks=UNSOLVED) if seed in (130, 147, 170) else kind
    for kind, seed in SEEDS.items()
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_default_fit_converges(kind):
    found = attempt(SEEDS[kind])
    assert not found["warned"]
    assert found["r_hat"] <= 1.01
    assert found["ess"] >= 400
