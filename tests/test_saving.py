"""Saved fits open whole, in this version and from the files of released ones."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, numpy

from sm_ppl import ScoreMatchingError

RELEASED = Path(__file__).parent / "saved"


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
        (whole.replace(b'version\\": 1', b'version\\": 9'), "Upgrade"),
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
