"""Saved fits open whole, in this version and from the files of released ones."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from shutil import copy

import numpy as np
import pandas as pd
import pytest
from helpers import Library, assert_close, numpy

from sm_ppl import ScoreMatchingError
from sm_ppl.api.rebinding import rebind
from sm_ppl.objectives import Denoising, Exact, RatioMatching, Sliced
from sm_ppl.planning.options import Options
from sm_ppl.results.saved_options import pack_options, unpack_options
from sm_ppl.results.storage import read, write

RELEASED = Path(__file__).parent / "saved"


def rebound(fit, args):
    with fit._host.isolated():
        return rebind(fit._host, fit, args)


def test_a_round_trip_keeps_names_and_held_values(lib, rng, tmp_path):
    def model(x):
        loc, scale = lib.param("a/b", [0, 0]), lib.param("scale", 1, "positive")
        lib.observe(lib.sm.Unnormalized(lambda y: -(((y - loc) / scale) ** 2).sum(-1) / 2, event_shape=2), x)

    x = pd.DataFrame(rng.normal(size=(100, 2)), columns=["007", "=né"])
    fit = lib.sm.fit(model, x, params={"scale": 2})
    fit.save(tmp_path / "fit")
    loaded = lib.sm.load(tmp_path / "fit", model, x.to_numpy()[:5])
    assert str(loaded) == str(fit) and "a/b[007]" in str(loaded)
    assert_close(loaded.score_model.score(x), (x.mean() - x) / 4)
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]


@pytest.mark.numpyro
def test_a_potential_needs_no_data(one, rng, tmp_path):
    model, x = one.potential(lambda z, p: p["t"] * z * z / 2, 0, params={"t": 1.0}), rng.normal(size=100)
    one.sm.fit(model, x).save(tmp_path / "fit")
    assert_close(one.sm.load(tmp_path / "fit", model).score_model.score(x), -x / np.mean(x * x))


def test_damaged_files_and_other_models_are_refused(one, rng, tmp_path):
    x, path, model = rng.normal(size=100), tmp_path / "fit", one.linear(lambda y: [y, -y * y], [0, 1])
    one.sm.fit(model, x).save(path)
    for other in (one.with_params, one.linear(lambda y: [y, -(y**4)], [0, 1])):
        with pytest.raises(ScoreMatchingError, match="different model"):
            one.sm.load(path, other, x)
    whole = path.read_bytes()
    for damaged, cause in [
        (whole[:-9], "truncated"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged"),
        (b"", "truncated"),
        (whole.replace(b'version\\": 2', b'version\\": 9'), "Upgrade"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ScoreMatchingError, match=cause):
            one.sm.load(path, model, x)


def test_a_network_round_trip(lib, rng, tmp_path):
    x = rng.normal(5, 3, (100, 2))
    fit = lib.sm.fit(lib.sm.from_score(lib.sm.ScoreMLP(8, 1), example=x[0]), x, num_steps=20)
    fit.save(tmp_path / "fit")
    loaded = lib.sm.load(tmp_path / "fit", lib.sm.from_score(lib.sm.ScoreMLP(8, 1, seed=1), example=x[0]))
    assert str(loaded) == str(fit)
    np.testing.assert_array_equal(numpy(loaded.score_model.score(x)), numpy(fit.score_model.score(x)))
    with pytest.raises(ScoreMatchingError, match="different model"):
        lib.sm.load(tmp_path / "fit", lib.sm.from_score(lib.sm.ScoreMLP(9, 1), example=x[0]))


def test_files_of_format_1(lib):
    """Both were fitted to the 101 points below, and must never be written again."""
    x = np.linspace(-1, 3, 101)
    fit = lib.sm.load(RELEASED / "fit_1.safetensors", lib.with_params, x)
    assert_close(fit.summary()["estimate"], [x.mean(), x.std()])
    assert_close(fit.stderr["loc"], x.std() / np.sqrt(99))
    for name, model in [
        ("energy", lib.sm.from_energy(lib.sm.EnergyMLP(4, 2), example=0.0)),
        ("score", lib.sm.from_score(lib.sm.ScoreMLP(4, 2), example=0.0)),
    ]:
        network = lib.sm.load(RELEASED / f"{name}_1.safetensors", model)
        assert list(network.history.index) == [100, 200]
        assert np.array_equal(np.sign(numpy(network.score_model.score([-3.0, 5.0]))), [1, -1])


def test_a_loaded_fit_is_compared_as_the_original(one, rng, tmp_path):
    labels, path = np.repeat([f"school {i}" for i in range(40)], 3), tmp_path / "fit"
    x, new = np.repeat(rng.normal(size=40), 3) + rng.normal(0, 0.1, 120), rng.normal(5, 1, 120)
    fit = one.sm.fit(one.with_params, x, clusters=labels, objective=one.sm.Exact("robust"), calibration="sandwich")
    fit = replace(fit, plan="A route.", _origin=replace(fit._origin, covariance=np.eye(2)))
    fit.save(path)
    assert b"school" not in path.read_bytes()
    on_training, on_new = (one.sm.load(path, one.with_params, rows) for rows in (x.astype(np.float32), new))
    assert on_new.plan == "A route." and np.array_equal(on_new._origin.covariance, np.eye(2))
    crossed, held_out = one.sm.compare({0: fit}, folds=2), one.sm.compare({0: fit}, new)
    pd.testing.assert_frame_equal(one.sm.compare({0: on_new}, x, folds=2), crossed)
    pd.testing.assert_frame_equal(one.sm.compare({0: on_training}, new), held_out)
    pd.testing.assert_frame_equal(one.sm.compare({0: on_new}), held_out)
    assert not rebound(on_training, ()).fresh


def test_an_objective_that_holds_a_function_is_not_replaced_by_another(one, rng, tmp_path):
    x = rng.normal(size=100)
    one.sm.fit(one.with_params, x, objective=one.sm.Exact(lambda y: 1 + y * y)).save(tmp_path / "fit")
    one.sm.load(tmp_path / "fit", one.with_params, x).save(tmp_path / "again")
    with pytest.raises(ScoreMatchingError, match="could not keep its objective"):
        one.sm.compare({0: one.sm.load(tmp_path / "again", one.with_params, x)})


@pytest.mark.parametrize(
    "objective", [Exact(None), Sliced(3, weight="robust", noise="gaussian"), Denoising([1 / 3, 2]), RatioMatching()]
)
def test_objectives_are_saved_whole(objective):
    header, arrays, lost = pack_options(Options(objective), np.asarray)
    again = unpack_options(json.loads(json.dumps(header)), arrays, None, None).objective
    assert not lost and type(again) is type(objective)
    np.testing.assert_equal(vars(again), vars(objective))


def test_no_byte_can_change_unnoticed(tmp_path):
    path, saved = tmp_path / "file", ({"kind": "fit", "flaw": None}, {"params": {"t": np.eye(2)[:1]}})
    write(path, *saved)
    whole, content = path.read_bytes(), read(path, "fit")
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with suppress(ScoreMatchingError):
            np.testing.assert_equal(read(path, "fit"), content)


def test_format_1_knows_its_training_rows_by_fitting_them_again(one):
    """The clustered fit had ``clusters=np.arange(101) // 2``, and the table's had the columns a and b."""
    x = np.linspace(-1, 3, 101)
    plain, clustered = (one.sm.load(RELEASED / f"{n}_1.safetensors", one.with_params, x) for n in ("fit", "clustered"))
    assert plain.plan == "" and plain._origin.covariance is None
    assert [rebound(plain, args).fresh for args in [(), (x + 0.1,), (x[:50],)]] == [False, True, True]
    with pytest.raises(ScoreMatchingError, match="clusters="):
        one.sm.goodness_of_fit(clustered)

    def model(x):
        loc = one.param("loc", [0, 0])
        one.observe(one.sm.Unnormalized(lambda y: -((y - loc) ** 2).sum(-1) / 2, event_shape=2), x)

    table, path = pd.DataFrame({"a": x, "b": x * x}), RELEASED / "table_1.safetensors"
    assert_close(one.sm.load(path, model, table).score_model.score(table[["b", "a"]]), table.mean() - table, atol=1e-7)
    with pytest.raises(ScoreMatchingError, match=r"loc\[a\] where these columns give loc\[b\]"):
        one.sm.load(path, model, table[["b", "a"]])


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_checkpoint_is_resumed(tmp_path, version):
    pytest.importorskip("pyro")
    sm, path = Library("pyro").sm, copy(RELEASED / f"checkpoint_{version}.safetensors", tmp_path)
    history = read(path, "checkpoint")[1]["training"]["history"]
    network = sm.from_energy(sm.EnergyMLP(4, 2), example=0.0)
    fit = sm.fit(network, np.linspace(-1, 3, 101), num_steps=100, checkpoint=path)
    np.testing.assert_array_equal(fit.history.reset_index(), history)


def test_files_of_format_2(lib):
    """Both were fitted to the table below, the first with pairs as clusters, and must never be written again."""

    def model(x):
        loc = lib.param("loc", [0, 0])
        lib.observe(lib.sm.Unnormalized(lambda y: -((y - loc) ** 2).sum(-1) / 2, event_shape=2), x)

    x = np.linspace(-1, 3, 101)
    swapped = pd.DataFrame({"b": x * x, "007": x})
    fit = lib.sm.load(RELEASED / "fit_2.safetensors", model, swapped)
    assert_close(fit.summary()["estimate"][["loc[b]", "loc[007]"]], swapped.mean())
    assert_close(np.diag(fit._origin.covariance), numpy(fit.stderr["loc"]) ** 2)
    _, _, options, fresh = rebound(fit, ())
    assert fit.plan and not fresh and options.objective.weight is None
    np.testing.assert_array_equal(options.clusters, np.arange(101) // 2)
    network = lib.sm.load(RELEASED / "score_2.safetensors", lib.sm.from_score(lib.sm.ScoreMLP(4, 2), example=x[:2]))
    with pytest.raises(ScoreMatchingError, match="not trained on"):
        lib.sm.compare({0: network}, swapped)
