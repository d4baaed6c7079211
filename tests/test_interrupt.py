"""Ctrl-C leaves the host as it was, and the work so far in the exception."""

import signal

import pytest
from helpers import assert_close, draws
from tqdm.auto import tqdm

from sm_ppl import Interrupted


@pytest.fixture
def interrupt(monkeypatch):
    """Send a real SIGINT once the progress bar with the given name has come so far."""

    def arrange(name, steps):
        done = [0]

        def update(bar, count=1):
            before, done[0] = done[0], done[0] + count * (bar.desc == name)
            if before < steps <= done[0]:
                signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(tqdm, "update", update)

    # A shell starts background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arrange
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("method", ["nuts", "mala"])
def test_draws_are_recovered(lib, rng, interrupt, method):
    x = rng.normal(3, 1, 200)
    interrupt(method, 700 * (4 if method == "nuts" else 1))  # The bar of NUTS counts each chain's steps.
    with pytest.raises(Interrupted) as stop:
        lib.sm.sample_posterior(lib.with_priors, x, method=method, num_samples=50_000, progress=True)
    loc = draws(stop.value.partial, "loc")
    assert 100 < len(loc) < 50_000
    assert_close(loc.mean(), x.mean(), atol=0.05)
    assert "32" in str(lib.array([1.0]).dtype)
    assert not lib.is_pyro or not lib.host.poutine.runtime._PYRO_STACK


def test_draws_on_a_support_are_recovered_as_rows_of_data(one, interrupt):
    model = one.potential(lambda z: z - z**0.5, 1.0, support=one.constraints.positive)
    interrupt("mala", 700)
    with pytest.raises(Interrupted) as stop:
        one.sm.sample(model, "mala", num_samples=50_000, progress=True)
    x = draws(stop.value.partial, "x")
    assert 100 < len(x) < 50_000 and x.min() > 0


def test_a_fit_resumes(lib, rng, interrupt):
    x = rng.normal(3, 2, 200)
    interrupt("fit", 2)
    with pytest.raises(Interrupted) as stop:
        lib.sm.fit(lib.with_params, x, progress=True)
    assert "32" in str(lib.array([1.0]).dtype)
    assert float(stop.value.partial["scale"]) != 1
    assert_close(lib.sm.fit(lib.with_params, x, init=stop.value.partial).params["scale"], x.std())
