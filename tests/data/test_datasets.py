import numpy as np
import pandas as pd
from support import SHARED, needs_shared

import pymc_jm as jm


def test_pbc_is_tidy():
    visits, subjects = jm.datasets.pbc()
    assert (len(visits), len(subjects)) == (1945, 312)
    assert subjects["status"].value_counts().to_dict() == {"alive": 143, "dead": 140, "transplanted": 29}
    assert (visits["year"] <= visits["id"].map(subjects.set_index("id")["years"])).all()


@needs_shared
def test_pbc_matches_the_copy_in_jmbayes2():
    visits, subjects = jm.datasets.pbc()
    theirs = pd.read_csv(SHARED / "data" / "pbc_subjects.csv")
    np.testing.assert_allclose(subjects["years"], theirs["years"], rtol=1e-4)
    for column in "sex", "status", "drug":
        assert (subjects[column].str[:5] == theirs[column].str[:5]).all()
    np.testing.assert_array_equal(
        visits["bili"], pd.read_csv(SHARED / "data" / "pbc_visits.csv")["serBilir"]
    )
