"""Data in passes, on several workers and through each engine gives the answer of the plain route."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from helpers import Library, assert_close, assert_moments, numpy

from sm_ppl import ScoreMatchingError


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in [
        ("data.streams.MAX_WHOLE_ROWS", 1000),
        ("data.streams.MAX_WHOLE_NUMBERS", 0),
        ("api.base.PILOT_ROWS", 800),
    ]:
        monkeypatch.setattr(f"sm_ppl.{name}", value)


class Batches:
    def __init__(self, *arrays):
        self.arrays, self.rng = arrays, np.random.default_rng(0)

    def __iter__(self):
        for index in np.array_split(self.rng.permutation(len(self.arrays[0])), 7):
            yield [a[index] for a in self.arrays]


def regression(lib):
    def model(design, y):
        lib.observe(lib.gaussian(design @ lib.param("t", [0, 0]), lib.param("scale", 1, "positive")), y)

    return model


def test_batches_give_least_squares_with_its_sandwich(lib, rng, small_chunks):
    design = rng.normal(size=(3001, 2))
    y = rng.normal(design @ [1, -1], np.abs(design[:, 0]))
    fit = lib.sm.fit(regression(lib), Batches(design, y))
    solve = np.linalg.pinv(design)
    assert "3001 rows" in fit.description
    assert_close(fit.params["t"], solve @ y)
    assert_close(fit.stderr["t"], np.linalg.norm(solve * (y - design @ solve @ y), axis=1) * np.sqrt(3001 / 2998))
    with pytest.raises(ScoreMatchingError, match="from_model"):
        _ = fit.score_model


def test_a_memory_mapped_family_equals_the_whole(lib, rng, tmp_path, request):
    np.save(tmp_path / "x.npy", rng.gamma(2, size=3001).astype(np.float32))
    x, statistics = np.load(tmp_path / "x.npy", mmap_mode="r"), lambda y: [lib.xp.log(y), -y]
    model = lib.linear(statistics, [1, 1], lib.constraints.positive, declared=True)
    whole = lib.sm.fit(model, x)
    request.getfixturevalue("small_chunks")
    assert_close(lib.sm.fit(model, x).summary(), whole.summary())
    prior = lib.linear(statistics, [1, 1], lib.constraints.positive, prior=100, declared=True)
    idata = lib.sm.sample_posterior(prior, Batches(x), method="mala", seed=0)
    assert_moments(idata["posterior"]["t"], numpy(whole.params["t"]), numpy(whole.stderr["t"]), 0.02)


def test_what_passes_cannot_do_is_refused_or_done_whole(one, rng, small_chunks):
    def centring(x):
        one.observe(one.gaussian(0, one.param("scale", 1, "positive")), x - x.mean())

    x = rng.normal(5, 1, 3000)
    assert_close(one.sm.fit(centring, x).params["scale"], x.std())
    with pytest.raises(ScoreMatchingError, match="treats each alone"):
        one.sm.fit(centring, Batches(x))
    with pytest.raises(ScoreMatchingError, match="not an iterator"):
        one.sm.fit(one.with_params, iter(Batches(x)))
    x[2345] = np.nan
    with pytest.raises(ScoreMatchingError, match="row 2345"):
        one.sm.fit(one.with_params, x)


@pytest.mark.parametrize("name", ["pyro", "numpyro"])
def test_two_workers_equal_one(name):
    pytest.importorskip(name)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        *(launcher if name == "pyro" else []),
        Path(__file__).with_name("sharded.py"),
        name,
    ]
    done = subprocess.run(
        command, env={**os.environ, "JAX_NUM_CPU_DEVICES": "2"}, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and "equal" in done.stdout, done.stderr


@pytest.mark.filterwarnings("ignore:The chains may not have converged")
@pytest.mark.parametrize("engine", ["trace", "jax"])
@pytest.mark.parametrize("method", ["nuts", "mala"])
def test_each_of_pyros_routes_is_taken_and_right(rng, engine, method):
    pytest.importorskip("pyro"), pytest.importorskip("jax")
    lib = Library("pyro")
    model = lib.potential(lambda z: (z - 2 * z.log()).sum(), [1, 1], support=lib.constraints.positive)
    idata = lib.sm.sample(model, method, engine=engine, num_samples=2000, num_chains=2, seed=0)
    assert idata["posterior"].attrs["engine"] == engine
    assert_moments(idata["posterior"]["x"], 3, 3**0.5)


@pytest.mark.filterwarnings("ignore:The chains may not have converged")
def test_a_prior_built_outside_the_model_is_compiled(rng):
    pytest.importorskip("pyro"), pytest.importorskip("jax")
    lib, x = Library("pyro"), rng.normal(size=100)
    prior = lib.dist.Gamma(1.0, 0.1).expand([1]).to_event(1)

    def model(x):
        lib.observe(lib.gaussian(0, lib.sample("scale", prior)[0]), x)

    idata = lib.sm.sample_posterior(model, x, num_samples=50, num_warmup=50, num_chains=1, seed=0)
    assert idata["posterior"].attrs["engine"] == "jax"
    with pytest.raises(ValueError, match="support"):
        prior.log_prob(lib.array([-1]))


def test_the_translation_to_jax_matches_torch_on_common_operations(rng):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("jax")
    from sm_ppl.backends.torch_loops import replayed_nuts

    dist, index, functional = torch.distributions, torch.tensor([0, 2, 2]), torch.nn.functional
    functions = {
        "indexing": lambda z: z[index] * z.flip(0)[1:] + z.gather(0, index) + z.roll(1)[:3].cumsum(0),
        "shapes": lambda z: torch.stack(z.unbind()).reshape(2, 2).T.tril() @ torch.cat([z[:1], z[3:]]),
        "activations": lambda z: functional.softplus(z) * z.tanh() + z.sigmoid() + z.clamp(min=0).square(),
        "norms": lambda z: z.norm() + z.logsumexp(0) + torch.atan2(z[0], z[1]),
        "gamma": lambda z: dist.Gamma(z[0].exp(), z[1].exp(), validate_args=False).log_prob(z[2:].exp()),
        "student": lambda z: dist.StudentT(z[0].exp(), z[1], z[2].exp(), validate_args=False).log_prob(z[3]),
        "simplex": lambda z: dist.biject_to(dist.constraints.simplex)(z).log(),
        "triangular": lambda z: dist.MultivariateNormal(z[:2], scale_tril=z.reshape(2, 2).tril().exp().tril()).log_prob(
            z[2:]
        ),
        "logits": lambda z: z.log_softmax(0) + z.softmax(0) * functional.logsigmoid(z) + torch.diag(z) @ z,
        "interval": lambda z: dist.biject_to(dist.constraints.unit_interval).log_abs_det_jacobian(z, z),
    }
    host = import_module("sm_ppl.pyro.host").HOST
    backend = host.backend
    with host.isolated():
        failed = [
            name
            for name, f in functions.items()
            if not replayed_nuts(backend.value_and_grad(f), rng.normal(size=(2, 4)), "jax")
        ]
    assert not failed
