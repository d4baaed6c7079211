import gc
import os
from importlib.util import find_spec

# Workers share the cores, and the arrays are small.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

import arviz  # noqa: F401  Its first import of a day writes a file, which workers would race for.
import numpy as np
import pytest
from helpers import Library

HOSTS = [
    pytest.param(name, marks=pytest.mark.skipif(not find_spec(name), reason=f"needs {name}"))
    for name in ("pyro", "numpyro")
]


def pytest_addoption(parser):
    parser.addoption("--both-hosts", action="store_true", help="run the tests of shared code on each host, not on one")


def pytest_generate_tests(metafunc):
    if "one" in metafunc.fixturenames and metafunc.config.getoption("--both-hosts"):
        metafunc.parametrize("one", HOSTS, indirect=True)


@pytest.fixture(autouse=True)
def lean_heap():
    """JAX keeps what each test traced, and the collector would go through it all again and again."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(params=HOSTS)
def lib(request):
    """Each host, in its default single precision."""
    return Library(request.param)


@pytest.fixture
def one(request):
    """One host, for shared code whose other tests cover both. The choice varies between tests."""
    names = [name for name in ("pyro", "numpyro") if find_spec(name)]
    return Library(getattr(request, "param", names[sum(request.node.name.encode()) % len(names)]))


@pytest.fixture
def rng():
    return np.random.default_rng(0)
