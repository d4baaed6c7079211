import arviz as az
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The chains may not have converged")


def test_labels_statistics_and_a_round_trip(lib, rng, tmp_path):
    def model(table):
        loc = lib.normal("a/loc", 10, 2)
        with lib.plate("pair", 2):
            other = lib.normal("other", 1)
        density = lib.sm.Unnormalized(lambda y: -((y - loc) ** 2).sum(-1) / 2, event_shape=(2,))
        lib.host.deterministic("twice", 2 * other)
        with lib.plate("people", len(table)):
            lib.sample("x", density, obs=table)

    table = pd.DataFrame(rng.normal(size=(30, 2)), [f"p{i}" for i in range(30)], ["=height/m", "007"])
    idata = lib.sm.sample_posterior(model, table, num_samples=40, num_warmup=40, num_chains=2, seed=0)
    idata = lib.sm.sample_predictive(model, idata, table, seed=0)
    idata.to_netcdf(str(tmp_path / "run.nc"))
    for data in (idata, az.from_netcdf(str(tmp_path / "run.nc"))):
        assert "log_likelihood" not in data
        assert data["posterior"]["a.loc"].dims == ("chain", "draw", "table_column")
        assert data["posterior"]["other"].dims == ("chain", "draw", "pair")
        assert data["posterior_predictive"]["x"].dims == ("chain", "draw", "people", "table_column")
        assert_close(data["observed_data"]["x"].sel(people="p3", table_column="007"), table.loc["p3", "007"])
        names = {"diverging", "energy", "lp", "tree_depth", "n_steps", "step_size", "acceptance_rate"}
        assert set(data["sample_stats"].data_vars) == names
    assert "a.loc[=height/m]" in az.summary(idata).index
    assert np.all(idata["sample_stats"]["energy"] >= -idata["sample_stats"]["lp"])


def test_progress_bars(one, capsys):
    model = one.potential(lambda z: z * z, 0.0)
    one.sm.sample(model, "mala", 20, 25, progress=False)
    assert not capsys.readouterr().err
    one.sm.sample(model, "mala", 20, 25, progress=True)
    assert "45/45" in capsys.readouterr().err
