import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest

from sm_ppl import ScoreMatchingError


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_the_top_level_imports_no_framework():
    assert python("import sys, sm_ppl; print({'torch', 'jax'} & set(sys.modules))").stdout == "set()\n"


@pytest.mark.parametrize("name", ["pyro", "numpyro"])
def test_a_missing_extra_says_what_to_install(name):
    error = python(f"import sys; sys.modules['{name}'] = None; import sm_ppl.{name}").stderr
    assert error.splitlines()[-1].endswith(f"pip install 'sm_ppl[{name}]'")


def test_both_front_doors_have_the_same_documented_names():
    pytest.importorskip("pyro"), pytest.importorskip("numpyro")
    doors = [import_module(f"sm_ppl.{name}") for name in ("pyro", "numpyro")]
    assert doors[0].__all__ == doors[1].__all__
    assert all(getattr(door, name).__doc__ for door in doors for name in door.__all__)


def host_state(lib):
    state = [np.random.get_state()[1].tobytes()]  # noqa: NPY002
    if not lib.is_pyro:
        validation = lib.dist.distribution._VALIDATION_ENABLED
        return [*state, lib.xp.zeros(1).dtype, validation, len(lib.host.primitives._PYRO_STACK)]
    store = {name: value.tolist() for name, value in lib.host.get_param_store().items()}
    validation = lib.dist.is_validation_enabled(), lib.xp.distributions.Distribution._validate_args
    stack = len(lib.handlers.runtime._PYRO_STACK)
    return [*state, lib.xp.get_default_dtype(), lib.xp.get_rng_state().tolist(), store, validation, stack]


@pytest.mark.filterwarnings("ignore:The chains may not have converged")
def test_no_trace_is_left_in_the_host(lib, rng):
    lib.param("loc", [5, 5, 5])
    x, before = rng.normal(size=50), host_state(lib)
    fit = lib.sm.fit(lib.with_params, x)
    lib.sm.sample(fit.score_model, "mala", 10, 25)
    idata = lib.sm.sample_posterior(lib.with_priors, x, num_samples=10, num_warmup=10, num_chains=1)
    lib.sm.sample_predictive(lib.with_priors, idata, x)
    with pytest.raises(ScoreMatchingError):
        lib.sm.fit(lib.with_params, x[:, None])
    assert host_state(lib) == before
