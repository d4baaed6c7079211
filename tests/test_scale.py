"""Each engine gives the answer of the plain route."""

from importlib import import_module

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
