"""Every container is read alike, and later tables are aligned by the names of their columns."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from helpers import assert_close, draws, numpy

from sm_ppl import ScoreMatchingError
from sm_ppl.data.columns import Columns
from sm_ppl.data.tables import as_matrix, as_numbers, as_table

CONTAINERS = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "polars": lambda frame: pl.DataFrame(frame.to_dict("list")),
    "dataset": lambda frame: frame.to_xarray(),
    "data array": xr.DataArray,
    "structured": lambda frame: frame.to_records(index=False),
    "dict": lambda frame: {name: frame[name].to_numpy() for name in frame},
}
X = pd.DataFrame(np.random.default_rng(0).normal([1, 10], [1, 3], (120, 2)), columns=["007", "né"])
SWAPPED, RENAMED = X[["né", "007"]], X.rename(columns={"né": "other"})


@pytest.mark.parametrize("kind", CONTAINERS)
def test_each_container_is_read_and_aligned(kind):
    make, columns = CONTAINERS[kind], Columns({"x": list(X)})
    assert as_table(make(X)).names == list(X)
    for frame in (X, SWAPPED, SWAPPED.assign(extra=1.0)):
        np.testing.assert_array_equal(as_numbers(columns.align("x", make(frame))), X)
    with pytest.raises(ScoreMatchingError, match=r"lacks the column 'né'.*'other'"):
        columns.align("x", make(RENAMED))


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": pd.array([None, True], "boolean")}),
        pl.DataFrame({"a": [Decimal(1), None], "b": [None, True]}),
        np.ma.masked_equal([[1, -9], [-9, 1]], -9),
        list(np.ma.masked_equal([[1, -9], [-9, 1]], -9)),
        np.ma.array([(1, 0), (0, 1)], [("a", int), ("b", bool)], mask=[(0, 1), (1, 0)]),
        {"a": [1, None], "b": np.ma.masked_equal([-9, 1], -9)},
    ],
)
def test_missing_cells_become_nan(table):
    np.testing.assert_array_equal(as_numbers(table), [[1, np.nan], [np.nan, 1]])


def test_what_cannot_be_read_or_aligned():
    with pytest.raises(ScoreMatchingError, match="column 'id', 'day'"):
        as_matrix(X.assign(id="12", day=pd.Timestamp(0)), "x")
    with pytest.raises(ScoreMatchingError, match="'007' is repeated"):
        Columns({"x": list(X)}).align("x", pd.concat([SWAPPED, X], axis=1))
    assert list(Columns({"design": list(X)}).align("called_otherwise", SWAPPED)) == list(X)


def centred(lib, x, loc=None):
    loc = lib.param("loc", [0, 0]) if loc is None else loc
    lib.observe(lib.sm.Unnormalized(lambda y: -((y - loc) ** 2).sum(-1) / 2, event_shape=2), x, "site")


@pytest.mark.parametrize("kind", ["polars", "dataset", "structured", "dict"])
def test_a_model_takes_a_table_as_a_matrix_or_by_name(one, kind):
    def by_name(table):
        centred(one, np.stack([np.asarray(table[name]) for name in SWAPPED], 1))

    whole = one.sm.fit(lambda x: centred(one, x[:, :]), CONTAINERS[kind](X))
    assert_close(whole.summary()["estimate"][["loc[007]", "loc[né]"]], X.mean())
    picked = one.sm.fit(by_name, CONTAINERS[kind](X.assign(id="a")))
    assert_close(picked.score_model.score(X), (X.mean() - X)[list(SWAPPED)], atol=1e-7)


def test_later_calls_on_a_fit(lib, tmp_path):
    def model(x):
        centred(lib, x)

    sm, fit = lib.sm, lib.sm.fit(model, X)
    fit.save(tmp_path / "fit")
    loaded, score = sm.load(tmp_path / "fit", model, X.to_numpy()[:5]), (X.mean() - X).to_numpy()
    for density in (fit.score_model, loaded.score_model, sm.from_model(model, SWAPPED, params=fit.params)):
        for table in (SWAPPED, CONTAINERS["dict"](SWAPPED), {"site": SWAPPED}, X.to_numpy()):
            found = density.score(table)
            assert_close(found["site"] if isinstance(found, dict) else found, score, atol=1e-7)
        assert_close(density.score(SWAPPED.iloc[3]), score[3], atol=1e-7)
    as_model = sm.from_model(fit.score_model, SWAPPED)
    assert_close(as_model.score(SWAPPED), score, atol=1e-7)
    pd.testing.assert_frame_equal(sm.compare({0: loaded}, SWAPPED[:50]), sm.compare({0: fit}, X[:50].to_numpy()))
    assert sm.plot_score(fit.score_model, CONTAINERS["polars"](SWAPPED)).get_xlabel() == "007"
    for call in (
        lambda: fit.score_model.log_density(RENAMED),
        lambda: sm.goodness_of_fit(loaded, RENAMED),
        lambda: sm.load(tmp_path / "fit", model, RENAMED),
        lambda: sm.from_model(model, RENAMED, params=fit.params),
        lambda: sm.plot_score(fit.score_model, RENAMED),
    ):
        with pytest.raises(ScoreMatchingError, match="lacks the column 'né'"):
            call()


@pytest.mark.filterwarnings("ignore:The chains may not have converged")
def test_arviz_results_keep_the_columns(one, tmp_path):
    import arviz as az

    def model(design, y):
        mean = design @ one.normal("t", 10, 2)
        with one.plate("rows", len(design)):
            one.sample("y", one.dist.Normal(mean, 0.01), obs=y)

    def guide(design, y):
        one.sample("t", one.dist.Normal(one.array([3, 0]), 1e-4).to_event(1))

    idata = one.sm.sample_guide(model, guide, X, 3 * X["007"], num_samples=5, seed=0)
    idata.to_netcdf(str(tmp_path / "run.nc"))
    idata = az.from_netcdf(str(tmp_path / "run.nc"))
    predicted = one.sm.sample_predictive(model, idata, SWAPPED[:3], None, sites="y")
    assert_close(draws(predicted, "y", "posterior_predictive").mean(0), 3 * X["007"][:3], atol=0.02)
    with pytest.raises(ScoreMatchingError, match="'design' lacks the column 'né'"):
        one.sm.sample_predictive(model, idata, RENAMED, None)


def test_a_network_keeps_its_columns_and_knows_its_rows(one, tmp_path):
    def untrained():
        return one.sm.from_energy(one.sm.EnergyMLP(4, 1), example=X.iloc[0])

    objective = one.sm.Denoising(0.5)
    one.sm.fit(untrained(), X, objective=objective, num_steps=2).save(tmp_path / "fit")
    loaded = one.sm.load(tmp_path / "fit", untrained())
    further = one.sm.fit(loaded.score_model, SWAPPED[:60], objective=objective, num_steps=2)
    np.testing.assert_array_equal(further.score_model.data, X[:60])
    np.testing.assert_array_equal(*(numpy(further.score_model.score(each)) for each in (SWAPPED, X.to_numpy())))
    for seen in (SWAPPED, X[:60]):
        with pytest.raises(ScoreMatchingError, match="not trained on"):
            one.sm.compare({0: further}, seen)


@pytest.mark.parametrize("kind", ["polars", "dataset", "dict"])
def test_a_graph_has_the_names_of_any_table(one, kind):
    assert one.sm.fit_graph(CONTAINERS[kind](X), family="gaussian", penalties=[1.0]).names == list(X)


def slope(lib):
    def model(table, power=1):
        u, y = (lib.array(table[name]) for name in "uy")
        lib.observe(lib.gaussian(lib.param("t", 0) * u**power, 1.0), y)

    return model


def test_another_covariate_in_a_table_makes_its_rows_new(one, rng):
    u = rng.normal(size=200)
    table = pd.DataFrame({"u": u, "y": rng.normal(2 * u), "name": "a"})
    fit = one.sm.fit(slope(one), table)
    assert one.sm.goodness_of_fit(fit, table[["y", "name", "u"]]) == one.sm.goodness_of_fit(fit)
    assert one.sm.goodness_of_fit(fit, table.assign(u=-u)).pvalue < 1e-3


def test_keywords_are_saved_or_asked_for(one, rng, tmp_path):
    def model(y, u=None, power=1):
        one.observe(one.gaussian(one.param("t", 0) * u**power, 1.0), y)

    u, new, path = *rng.normal(size=(2, 200)), tmp_path / "fit"
    y, new_y = rng.normal(2 * u**2), rng.normal(2 * new**2)
    fit = one.sm.fit(model, y, model_kwargs={"u": u, "power": 2})
    fit.save(path)
    with pytest.raises(ScoreMatchingError, match=r"keyword 'u'.*model_kwargs"):
        one.sm.load(path, model, y)
    loaded = one.sm.load(path, model, y, model_kwargs={"u": u})
    with pytest.raises(ScoreMatchingError, match=r"keyword 'u'.*model_kwargs"):
        one.sm.compare({0: loaded}, new_y)
    residuals = new_y - float(fit.params["t"]) * new**2
    for args, keywords in [((new_y,), {"u": new}), ((new_y, new), None)]:
        table = one.sm.compare({0: loaded}, *args, model_kwargs=keywords, objective=one.sm.Exact(None))
        assert_close(table["loss"], np.mean(residuals**2) / 2 - 1)


def test_a_fits_coefficients_are_not_held_beside_other_columns(one, rng):
    def model(design, y):
        one.observe(one.gaussian(design @ one.param("t", [0, 0]), one.param("scale", 1, "positive")), y)

    design = pd.DataFrame(rng.normal(size=(100, 2)), columns=["a", "b"])
    y = rng.normal(design["a"])
    fit = one.sm.fit(model, design, y)
    held = {"t": fit.params["t"]}
    assert_close(one.sm.fit(model, design, y, params=held).params["scale"], fit.params["scale"])
    with pytest.raises(ScoreMatchingError, match="fitted to 'a', 'b'"):
        one.sm.fit(model, design[["b", "a"]], y, params=held)
