"""Fixtures for the two hosts.

A test takes `lib`, and runs on both, if it is about code that each host has its own version of: handlers, SVI and
guides, a user's optimizer, seeds. A test of shared code takes `one`, and runs on Pyro, which compiles less, or
on NumPyro if it is marked ``numpyro``; each file marks some. The cases of a parametrized test take turns between the
hosts, starting there. ``--both-hosts`` runs it on each.
"""

import gc
import os
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from tempfile import TemporaryDirectory

# Workers share the cores, and the arrays are small.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

# Workers and subprocesses inherit this folder, so a program is compiled once in a run. It goes at exit.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    COMPILED = TemporaryDirectory(prefix="sm_ppl-jax-", ignore_cleanup_errors=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = COMPILED.name
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

# Compiling is most of JAX's time here, and these shorten it. XLA aborts on an unknown flag, so other releases get none.
if find_spec("jaxlib") and version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1")

import arviz  # noqa: F401  Its first import of a day writes a file, which workers would race for.
import numpy as np
import pytest
from helpers import Library

HOSTS = [
    pytest.param(name, marks=pytest.mark.skipif(not find_spec(name), reason=f"needs {name}"))
    for name in ("pyro", "numpyro")
]
CASE = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--both-hosts", action="store_true", help="run the tests of shared code on each host, not on one")
    parser.addoption("--device", default="cpu", help="where both hosts make their arrays, such as cuda")


def pytest_configure(config):
    """JAX takes a GPU wherever it finds one, and torch never does."""
    device = config.getoption("--device")
    os.environ.setdefault("JAX_PLATFORMS", ",".join(dict.fromkeys([device.partition(":")[0], "cpu"])))
    if device != "cpu" and find_spec("torch"):
        import_module("torch").set_default_device(device)


def pytest_generate_tests(metafunc):
    if "one" in metafunc.fixturenames and metafunc.config.getoption("--both-hosts"):
        metafunc.parametrize("one", HOSTS, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Number a test's cases before any are deselected, so that a case has the same host when it runs alone."""
    cases = yield
    for number, case in enumerate(cases if isinstance(cases, list) else ()):
        case.stash[CASE] = number
    return cases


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
    """One host, by the rule above, or the only one that is installed."""
    names = [name for name in ("pyro", "numpyro") if find_spec(name)]
    turn = bool(request.node.get_closest_marker("numpyro")) + request.node.stash[CASE]
    name = getattr(request, "param", names[turn % len(names)])
    request.node.add_report_section("setup", "host", name)
    return Library(name)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
