"""Data in batches and on several workers gives the answer of the same data in memory."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_close, assert_moments, numpy

from sm_ppl import ScoreMatchingError

VERIFIED, DROPPED = "in batches: verified", "in batches: dropped"


@pytest.fixture
def long(monkeypatch):
    """Call it to make 1000 rows long. Without `fits`, they are too many to hold as well."""

    def lower(fits=True):
        limits = {"LONG_ROWS": 1000, "LONG_NUMBERS": 0, "BATCH_ROWS": 800} | ({} if fits else {"MAX_HELD_NUMBERS": 0})
        for name, value in limits.items():
            monkeypatch.setattr(f"sm_ppl.data.batches.{name}", value)

    return lower


class Batches:
    def __init__(self, *arrays, shuffle=True):
        self.arrays, self.order = arrays, np.random.default_rng(0).permutation if shuffle else np.arange

    def __iter__(self):
        for index in np.array_split(self.order(len(self.arrays[0])), 7):
            yield [a[index] for a in self.arrays]


def regression(lib, covariate=lambda u: u):
    def model(u, y):
        t = lib.param("t", [0, 0])
        lib.observe(lib.gaussian(t[0] + t[1] * covariate(u), 1.0), y)

    return model


def least_squares(u, y):
    """The coefficients, and each row's influence on them."""
    design = np.c_[np.ones(len(u)), u]
    solve = np.linalg.pinv(design)
    return solve @ y, solve * (y - design @ solve @ y)


def test_a_loader_gives_least_squares_with_its_sandwich(lib, rng, long):
    u = rng.uniform(-1, 1, 3001)
    y = rng.normal(1 - u, np.abs(u))
    long(fits=False)
    fit, (t, influence) = lib.sm.fit(regression(lib), Batches(u, y)), least_squares(u, y)
    assert "3001 rows" in fit.description and VERIFIED in fit.plan
    assert_close(fit.params["t"], t)
    assert_close(fit.stderr["t"], np.linalg.norm(influence, axis=1) * np.sqrt(3001 / 2999))
    with pytest.raises(ScoreMatchingError, match="from_model"):
        _ = fit.score_model


def test_clusters_that_span_batches(one, rng, long):
    u, labels = rng.uniform(-1, 1, 3001), rng.integers(200, size=3001)
    y = rng.normal(u + rng.uniform(-2, 2, 200)[labels])
    long(fits=False)
    fit = one.sm.fit(regression(one), Batches(u, y, shuffle=False), clusters=labels)
    totals = [np.bincount(labels, each) for each in least_squares(u, y)[1]]
    assert_close(fit.stderr["t"], np.linalg.norm(totals, axis=1) * np.sqrt(200 / 198))
    with pytest.raises(ScoreMatchingError, match="shuffling"):
        one.sm.fit(regression(one), Batches(u, y), clusters=labels)


def test_a_coefficient_of_three_rows_gets_the_small_sample_correction(one, rng, long):
    u = 1.0 * np.isin(np.arange(3001), [5, 1700, 3000])
    y = rng.normal(u)
    long(fits=False)
    fit = one.sm.fit(regression(one), u, y, calibration="sandwich")
    t, influence = least_squares(u, y)
    assert VERIFIED in fit.plan
    assert_close(fit.params["t"], t)
    assert_close(fit.stderr["t"][1], np.linalg.norm(influence[1]) / np.sqrt(1 - 1 / 3), 2e-3)


@pytest.mark.parametrize("objective", ["Sliced", "Denoising", "PseudoLikelihood"])
def test_other_objectives_equal_the_whole(one, rng, long, objective):
    discrete = objective == "PseudoLikelihood"
    support = one.constraints.nonnegative_integer if discrete else None

    def model(x):
        loc, scale = one.param("loc", 0), one.param("scale", 1, "positive")
        one.observe(one.sm.Unnormalized(lambda y: -0.5 * ((y - loc) / scale) ** 2, support=support), x)

    x = rng.poisson(4, 3001) if discrete else rng.normal(1, 2, 3001)
    arguments = {"Sliced": {"noise": "gaussian"}, "Denoising": {"sigma": 1.0}}.get(objective, {})
    objective = getattr(one.sm, objective)(**arguments)
    whole = one.sm.fit(model, x, objective=objective)
    long(fits=False)
    assert_close(one.sm.fit(model, x, objective=objective).summary(), whole.summary())


def test_a_memory_mapped_family_equals_the_whole(lib, rng, tmp_path, long):
    np.save(tmp_path / "x.npy", rng.gamma(2, size=3001).astype(np.float32))
    x, statistics = np.load(tmp_path / "x.npy", mmap_mode="r"), lambda y: [lib.xp.log(y), -y]
    model = lib.linear(statistics, [1, 1], lib.constraints.positive, declared=True)
    whole = lib.sm.fit(model, x)
    long(fits=False)
    assert_close(lib.sm.fit(model, x).summary(), whole.summary())


@pytest.mark.filterwarnings("ignore:The chains may not have converged")
def test_the_posterior_of_a_model_that_is_not_linear(one, rng, long):
    x = rng.normal(3, 2, 4001)
    long(fits=False)
    idata = one.sm.sample_posterior(one.with_priors, x, num_samples=400, num_warmup=100, seed=0)
    assert VERIFIED in idata["posterior"].attrs["plan"]
    assert_moments(idata["posterior"]["loc"], x.mean(), x.std() / np.sqrt(4001), 0.05)
    assert_moments(
        idata["posterior"]["scale"], x.std(), ((x - x.mean()) ** 2).std() / x.std() / np.sqrt(4 * 4001), 0.05
    )


MIXING = {
    "maximum": lambda xp, u: u / u.max(),
    "mean": lambda xp, u: u - u.mean(),
    "lag": lambda xp, u: xp.roll(u, 1),
    "length": lambda xp, u: u * 3001 / len(u),
}


@pytest.mark.parametrize("name", MIXING)
def test_an_operation_that_mixes_rows_is_done_on_all_of_them(one, rng, long, name):
    u = np.sort(rng.integers(1, 6, 3001)).astype(float)
    y = rng.normal(u)
    long()
    fit = one.sm.fit(regression(one, lambda u: MIXING[name](one.xp, u)), u, y)
    assert DROPPED in fit.plan
    assert_close(fit.params["t"], least_squares(MIXING[name](np, u), y)[0], atol=1e-9)


@pytest.mark.parametrize("source", ["numpy", "host", "plate"])
def test_a_row_number_that_no_batch_reaches(lib, rng, long, source):
    def model(y):
        t = lib.param("t", 0)
        with lib.plate("rows", len(y)) as index:
            early = {"numpy": lib.xp.asarray(np.arange(len(y)) < 2000), "host": lib.xp.arange(len(y)) < 2000}
            lib.sample("y", lib.gaussian(t, 1.0).mask(early.get(source, index < 2000)), obs=y)

    y = rng.normal(np.arange(3001) >= 2000)
    long()
    assert_close(lib.sm.fit(model, y).params["t"], y[:2000].mean())
    if source != "plate":
        long(fits=False)
        with pytest.raises(ScoreMatchingError, match="arange"):
            lib.sm.fit(model, y)


def test_plates_indices_and_a_column_of_ones_keep_the_batches(lib, rng, long):
    def model(table):
        with lib.plate("rows", len(table)) as index:
            lib.sample("y", lib.gaussian(lib.param("t", 0) * lib.xp.ones(len(table)), 1.0), obs=table[index, 0])

    y = rng.normal(size=3001)
    long(fits=False)
    assert_close(lib.sm.fit(model, pa.table({"y": y})).params["t"], y.mean())


def test_numpy_code_and_a_number_of_groups_from_the_data(lib, rng, long):
    def model(group, y):
        t = lib.param("t", np.zeros(len(np.unique(group))))
        lib.observe(lib.gaussian(t[group], 1.0), y)

    group = np.r_[rng.integers(3, size=2995), [3] * 6]
    y = rng.normal(group)
    long()
    assert_close(lib.sm.fit(model, group, y).params["t"], np.bincount(group, y) / np.bincount(group))


def test_numpy_code_on_a_covariate_but_not_on_a_parameter(lib, rng, long):
    u = rng.uniform(1, 5, 3001)
    y = rng.normal(np.log(u))
    long()
    fit = lib.sm.fit(regression(lib, lambda u: lib.array(np.log(np.asarray(2 * u)))), u, y)
    assert_close(fit.params["t"], least_squares(np.log(2 * u), y)[0])
    with pytest.raises(ScoreMatchingError, match="not NumPy's"):
        lib.sm.fit(lambda y: lib.observe(lib.gaussian(lib.array(np.asarray(lib.param("t", 0))), 1.0), y), y)


def test_what_is_too_large_to_hold_names_its_cause(one, rng, long):
    u, y = rng.normal(size=(2, 3001))
    long(fits=False)
    with pytest.raises(ScoreMatchingError, match=r"too large.*each row alone"):
        one.sm.fit(regression(one, lambda u: u - u.mean()), u, y)
    with pytest.raises(ScoreMatchingError, match="not an iterator"):
        one.sm.fit(one.with_params, iter(Batches(y)))
    gap = np.arange(3001) == 2345
    for missing in (np.ma.masked_where(gap, y), pd.Series(y, dtype="Float64").mask(gap)):
        with pytest.raises(ScoreMatchingError, match="row 2345"):
            one.sm.fit(regression(one), u, missing)


def test_minibatch_training_reads_rows_as_it_needs_them(one, rng, long):
    u = rng.uniform(-1, 1, 3001)
    y = rng.normal(1 - u)
    long(fits=False)
    fit = one.sm.fit(regression(one), Batches(u, y), num_steps=400)
    assert_close(fit.params["t"], least_squares(u, y)[0], atol=0.1)
    network = one.sm.fit(one.sm.from_energy(one.sm.EnergyMLP(8, 1), example=0.0), Batches(y), num_steps=200)
    assert "3001 rows" in network.description
    assert np.mean((numpy(network.score_model.score(y)) + (y - y.mean()) / y.var()) ** 2) < 0.02


def test_minibatches_refuse_a_model_that_mixes_rows(one, rng):
    u = 1.0 + (np.arange(2000) % 100 == 7)
    with pytest.raises(ScoreMatchingError, match=r"minibatch.*each row alone"):
        one.sm.fit(regression(one, lambda u: u / u.max()), u, rng.normal(u), batch_size=64)


@pytest.mark.parametrize("name", ["pyro", "numpyro"])
def test_two_workers_equal_one(name):
    pytest.importorskip(name)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *(launcher if name == "pyro" else []), Path(__file__).with_name("sharded.py"), name]
    done = subprocess.run(
        command,
        env={**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and "equal" in done.stdout, done.stderr
