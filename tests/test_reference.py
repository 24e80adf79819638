"""The nine plain models against their posteriors from long NUTS runs."""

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


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_plain_model(name, centred):
    plain = runpy.run_path(str(SHARED / "workloads" / "plain_models.py"))
    with plain["build"](plain["load"](name), centred) as model:
        stored = [v.name for v in model.free_RVs + model.deterministics if v.name != "b"]
        summary = plain["reported"](sample(jm.steps(model["b"]), 1000, chains=4, var_names=stored))
    print(name, centred, summary["r_hat"].max(), summary["ess_bulk"].min())
    assert_agree(summary, pd.read_csv(SHARED / "workloads" / "reference" / f"{name}.csv", index_col=0))
    assert summary["r_hat"].max() <= 1.01
