"""Each kernel's value and gradient against the plain PyTensor expression."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.interpolate import BSpline

import pymc_jm as jm
from pymc_jm.model.hazard.windows import WindowTerms
from pymc_jm.ops.correlations import CholeskyFactor, TriangularFactor
from pymc_jm.ops.whitened import Coloured, ContrastDensity

RNG = np.random.default_rng(0)
N = 700  # more panels than one chunk
STOP, DIED = RNG.uniform(1, 6, N), RNG.integers(0, 2, N)


def assert_same(kernel, plain, *values, rtol=1e-9):
    inputs = [pt.tensor(shape=np.shape(value)) for value in values]
    results = []
    for expression in kernel, plain:
        output = expression(*inputs)
        weighted = (output.ravel() * pt.cos(pt.arange(output.size))).sum()
        outputs = [output, *pt.grad(weighted, inputs, disconnected_inputs="ignore")]
        results.append(
            pytensor.function(inputs, outputs, "FAST_COMPILE", on_unused_input="ignore")(*values)
        )
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol * np.abs(theirs).max())


def test_gaussian_marker():
    who, y, x = RNG.integers(1, 8, 40), RNG.normal(size=40), RNG.normal(size=(40, 3))
    marker = jm.kernels.GaussianMarker(y, x, x[:, :2], who, subjects=9)

    def plain(beta, b, sigma):
        mean = x @ beta + (x[:, :2] * b[who]).sum(1)
        return pt.zeros(9)[who].inc(pm.logp(pm.Normal.dist(mean, sigma), y))

    assert_same(marker.log_likelihood, plain, RNG.normal(size=3), RNG.normal(size=(9, 2)), 0.7)


@pytest.mark.parametrize("baseline", ["spline", "weibull"])
def test_relative_risk(baseline):
    start, knots = STOP * RNG.uniform(0.2, 0.5, N), [0, 2, 4, 6] if baseline == "spline" else None
    risk = jm.kernels.RelativeRisk(STOP, DIED, start, baseline=baseline, knots=knots, nodes=15)
    nodes, weights = np.polynomial.legendre.leggauss(100)
    half = (STOP - start) / 2

    def kernel(coefficients, level, slope, wave, shape):
        curve = wave[risk.subject] * np.sin(risk.times)
        shape = None if knots else shape
        return risk.log_likelihood(coefficients, level=level, slope=slope, curve=curve, shape=shape)

    def plain(coefficients, level, slope, wave, shape):
        def log_hazard(t):
            log_baseline = coefficients[0] + pt.log(shape) + (shape - 1) * np.log(t)
            if knots:
                log_baseline = (BSpline([0, 0, *knots, 6, 6], np.eye(5), 2)(t) * coefficients).sum(-1)
            return log_baseline + level + slope * t + wave * np.sin(t)

        hazards = pt.exp(log_hazard(start + half * (nodes[:, None] + 1)))
        return DIED * log_hazard(STOP) - half * (weights[:, None] * hazards).sum(0)

    assert_same(kernel, plain, RNG.normal(size=risk.size), *RNG.normal(0, 0.2, (3, N)), 0.8, rtol=2e-5)


@pytest.mark.parametrize(
    ("baseline", "coefficients", "shape", "cumulative"),
    [
        ("piecewise", [-1.0, -2.0], None, lambda t: np.minimum(t, 2) / np.e + (t - 2).clip(0) / np.e**2),
        ("weibull", -1.0, 0.5, lambda t: np.sqrt(t) / np.e),
        ("gompertz", -1.0, -0.3, lambda t: np.expm1(-0.3 * t) / -0.3 / np.e),
    ],
)
def test_new_subjects_keep_the_fitted_baseline(baseline, coefficients, shape, cumulative):
    knots = [2] if shape is None else None
    fitted = jm.kernels.RelativeRisk(STOP, DIED, baseline=baseline, knots=knots)
    start, stop = np.array([0, 1, 0.0]), np.array([1, 3, 0.0])
    new = jm.kernels.RelativeRisk(stop, [0, 0, 0], start, baseline=fitted)
    found = new.log_likelihood(np.array(coefficients), shape=shape).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(found, cumulative(start) - cumulative(stop), rtol=1e-6)
    with pytest.raises(jm.DataError, match="keeps its knots, up to"):
        jm.kernels.RelativeRisk([2 * STOP.max()], [0], baseline=fitted)
    with pytest.raises(jm.DataError, match="give the fitted `baseline`"):
        jm.kernels.RelativeRisk([1], [0], baseline=baseline)


def test_whitening_kernels():
    matrix, vectors = RNG.normal(size=(3, 3)), RNG.uniform(1, 2, (3, 3))
    assert_same(
        lambda *args: Coloured()(*args, matrix),
        lambda v, mean, unit: mean + matrix @ (unit * v),
        *vectors,
    )
    assert_same(
        lambda *args: ContrastDensity()(*args, matrix)[0],
        lambda x, mean, sd: pm.logp(pm.Normal.dist(0, sd), matrix @ (x - mean)),
        *vectors,
    )


def test_cholesky_factor():
    def plain(sd, shifted):
        a, b, c = 2 * shifted - 1
        last = pt.stack([b, c * pt.sqrt(1 - b**2), pt.sqrt((1 - b**2) * (1 - c**2))])
        return sd[:, None] * pt.stack([np.eye(3)[0], pt.stack([a, pt.sqrt(1 - a**2), 0]), last])

    pairs = np.array([[1, 0], [2, 0], [2, 1]])
    assert_same(lambda *args: CholeskyFactor()(*args, pairs)[0], plain, *RNG.uniform(0.1, 0.9, (2, 3)))


def test_triangular_factor():
    root = RNG.normal(size=(3, 3))
    assert_same(lambda a: TriangularFactor()(a)[0], lambda a: pt.linalg.cholesky(a @ a.T), root)


def test_window_terms():
    cause, subject = np.array([1, 0, 1]), np.array([0, 0, 3])

    def plain(sums):
        exposures = -sums[:, 4:].reshape((2, 3, 5))
        total = exposures.sum(0)
        parts = pt.exp(total - total.cumsum(1)) * -pt.expm1(-total) * exposures[cause, range(3)] / total
        return pt.zeros(4)[subject].inc(pt.log(parts.sum(1)))

    assert_same(
        lambda sums: WindowTerms()(sums, cause, subject, np.array([4]))[0],
        plain,
        -RNG.exponential(0.3, (2, 19)),
    )


def test_relative_risk_groups_tied_times():
    stop = np.ceil(STOP)
    risk = jm.kernels.RelativeRisk(stop, DIED, baseline="exponential")
    earliest = np.where(DIED, np.where(stop == 2, 0, stop - 1), stop)

    def plain(level):
        return -earliest * pt.exp(level) + DIED * pt.log1mexp(
            (earliest - stop + DIED - 1) * pt.exp(level)
        )

    assert_same(lambda x: risk.log_likelihood(np.zeros(1), level=x), plain, RNG.normal(-1, 0.3, N))


def test_bad_input_is_refused():
    with pytest.raises(jm.DataError, match="positions from 0 to 1"):
        jm.kernels.GaussianMarker([1.0], [[1.0]], [[1.0]], [2], subjects=2)
    with pytest.raises(jm.DataError, match="missing or infinite"):
        jm.kernels.RelativeRisk([1.0, np.nan], [1, 0])
    with pytest.raises(ValueError, match="shape"):
        jm.kernels.RelativeRisk(STOP, DIED).log_likelihood(np.zeros(3))
