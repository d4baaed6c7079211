"""Each engine gives the answer of the plain route."""

import pytest
from helpers import Library, assert_moments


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
