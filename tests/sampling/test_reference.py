"""The nine plain and six hard models against their posteriors from long NUTS runs."""

import runpy

import pandas as pd
import pytest
from support import SHARED, assert_agree, needs_shared, sample

import pymc_jm as jm

pytestmark = [pytest.mark.slow, needs_shared]
NAMES = [
    *["pbc", "aids", "prothro", "pbc_slope", "pbc_competing", "pbc_three"],
    *["boundary", "small", "sim5000"],
]


def assert_agrees_with_reference(summary, name):
    assert_agree(summary, pd.read_csv(SHARED / "workloads" / "reference" / f"{name}.csv", index_col=0))
    assert summary["r_hat"].max() <= 1.01


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_plain_model(name, centred):
    plain = runpy.run_path(str(SHARED / "workloads" / "plain_models.py"))
    with plain["build"](plain["load"](name), centred) as model:
        stored = [v.name for v in model.free_RVs + model.deterministics if v.name != "b"]
        summary = plain["reported"](sample(jm.steps(model["b"]), 1000, chains=4, var_names=stored))
    assert_agrees_with_reference(summary, name)


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("name", ["tumour", "wheeze", "binary", "heavy_tails", "mixture", "sparse"])
def test_hard_model(name, centred, monkeypatch):
    monkeypatch.syspath_prepend(SHARED / "workloads")
    hard = runpy.run_path(str(SHARED / "workloads" / "hard_models.py"))
    model, effects = hard["build"](name, centred)
    with model:
        idata = sample(jm.steps(effects), 1000, chains=4, var_names=hard["population"](model))
    assert_agrees_with_reference(hard["reported"](idata, model), name)
