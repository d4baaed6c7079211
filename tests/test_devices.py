"""What an accelerator takes in place of the CPU's routes, run on the CPU, and what is kept between processes."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_moments

from sm_ppl import ScoreMatchingError


@pytest.mark.parametrize("method", ["mala", "nuts"])
def test_batched_chains_and_the_frameworks_own_noise(one, monkeypatch, method):
    monkeypatch.setattr(type(one.sm.Unnormalized.backend), "on_cpu", False)
    if not one.is_pyro:
        monkeypatch.setattr("sm_ppl.backends.jax_nuts.on_cpu", lambda: False)
    model = one.potential(lambda z: (z - 3) ** 2 / 8, 0.0)
    first, second = (one.sm.sample(model, method=method, seed=0)["posterior"]["x"] for _ in range(2))
    assert_moments(first, 3, 2)
    np.testing.assert_array_equal(first, second)


def test_mps_is_refused_with_the_remedy():
    torch, sm = pytest.importorskip("torch"), pytest.importorskip("sm_ppl.pyro")
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(10, device="mps")
    with pytest.raises(ScoreMatchingError, match=r"MPS, which has no float64.*\.cpu\(\)"):
        sm.fit(lambda x: None, x)


SCRIPT = """
import jax, numpy as np, sm_ppl.numpyro as sm
before, hits = dict(jax.config.values), []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
print(sm.from_potential(lambda z: z * z / 2, example=0.0).score(1.0), sum(hits) > 0, before == jax.config.values)
jax.jit(lambda x: x + 1, inline=False)(np.zeros(7))
"""


def test_the_disk_cache_serves_a_later_process_and_yields_to_the_users_settings(tmp_path):
    pytest.importorskip("numpyro")

    def run(home, **settings):
        plain = {name: value for name, value in os.environ.items() if "CACHE" not in name}
        places = dict.fromkeys(("XDG_CACHE_HOME", "HOME", "LOCALAPPDATA"), str(tmp_path / home))
        printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=plain | places | settings, text=True)
        return printed.split(), list((tmp_path / home).rglob("*-cache"))

    (first, kept), (second, again) = run("a"), run("a")
    assert (first, second) == (["-1.0", "False", "True"], ["-1.0", "True", "True"])
    assert kept == again != []
    assert not run("b", JAX_ENABLE_COMPILATION_CACHE="false")[1]


def test_a_users_own_cache_is_left_as_it_is(tmp_path):
    jax = pytest.importorskip("jax")
    from sm_ppl.backends.jax_disk import disk_cache

    own = jax.config.jax_compilation_cache_dir
    with disk_cache():
        assert jax.config.jax_compilation_cache_dir == own is not None


def test_one_more_row_finds_the_samplers_loop_compiled(rng):
    pytest.importorskip("numpyro")
    from helpers import Library

    from sm_ppl.backends.jax_cache import _compiled

    lib, x = Library("numpyro"), rng.normal(size=301)
    lib.sm.sample_posterior(lib.with_priors, x[:300], num_samples=300, num_warmup=200, seed=0)
    before = _compiled.cache_info().misses
    found = lib.sm.sample_posterior(lib.with_priors, x, num_samples=300, num_warmup=200, seed=0)["posterior"]
    assert _compiled.cache_info().misses == before
    assert_moments(found["loc"], x.mean(), x.std() / np.sqrt(301), 0.02)
