"""Does a patient's current bilirubin predict death or transplant in the PBC trial?"""

import pymc_jm as jm

if __name__ == "__main__":
    visits, subjects = jm.datasets.pbc()
    model = jm.JointModel(
        markers={"bili": "log(bili) ~ year * sex + (year | id)"},
        events={"failure": "Surv(years, status != 'alive') ~ sex + value(bili)"},
        visits=visits,
        subjects=subjects,
        time="year",
    )
    print(model)
    idata = model.fit(random_seed=1)
    print(model.summary(idata).round(3).to_string(na_rep=""))
