"""Ordinary framework code works inside a model, from any thread, and the hosts are left as they were."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
from helpers import Library, assert_close, assert_moments, no_guide, numpy

from sm_ppl import ScoreMatchingError
from sm_ppl.backends import Nuts

pytestmark = pytest.mark.filterwarnings("ignore:.*fitted density that cannot be normalized")


@pytest.fixture
def pyro():
    pytest.importorskip("pyro")
    return Library("pyro")


@pytest.fixture
def numpyro():
    pytest.importorskip("numpyro")
    return Library("numpyro")


def host_of(lib):
    return import_module(f"sm_ppl.{lib.name}.host").HOST


def test_casts_and_products_keep_their_digits_and_their_kind(pyro, rng):
    torch, host, x = pyro.xp, host_of(pyro), rng.normal(size=(3, 2))
    bits, narrow, layer = torch.tensor([[0, 1], [1, 0]]), torch.ones(2), torch.nn.Linear(2, 2)
    phases = torch.tensor([1j, 1])
    with host.isolated():
        for function, expected in [
            (lambda y: y.to(torch.float32).to("cpu", torch.bfloat16).to(narrow.dtype).half(), x),
            (lambda y: y.type(torch.float32).type(torch.FloatTensor).type_as(narrow), x),
            (lambda y: y[bits @ torch.tensor([1, 2])], x[[2, 1]]),
            (lambda y: y @ bits + (bits > 0) @ narrow, x[:, ::-1] + 1),
            (lambda y: torch.einsum("ij,j", [y, phases]) + (1j * y) @ narrow, x @ [2j, 1 + 1j]),
            (lambda y: y.T.view(-1), x.T.ravel()),
            (lambda y: y + 0 * layer.to(torch.float32)(y).detach(), x),
        ]:
            assert_close(host.backend.evaluate(function, torch.tensor(x)), expected, 1e-14)
    assert layer.weight.dtype == torch.float32


def test_a_failed_factorization_is_nan_on_every_route(pyro):
    torch, host = pyro.xp, host_of(pyro)
    backend, linalg, graphs = host.backend, torch.linalg, import_module("sm_ppl.backends.torch_graph")
    with host.isolated():
        eye, good = torch.eye(2), torch.tensor(0.5)
        for bad, function in [
            (2, linalg.cholesky),
            (2, lambda m: pyro.dist.MultivariateNormal(eye[0], precision_matrix=m).log_prob(eye)),
            (1, lambda m: linalg.solve(m, eye[0])),
            (1, lambda m: linalg.solve(A=m[None], B=eye.expand(3, 2, 2))),
            (1, lambda m: m.inverse() + linalg.inv(m) + m.logdet() + linalg.slogdet(m).logabsdet),
            (1, lambda m: torch.cholesky_inverse(m.tril() - m[0, 1] * eye)),
            (np.nan, lambda m: linalg.eigh(m).eigenvalues + linalg.svdvals(m) + linalg.pinv(m)),
        ]:

            def plain(t, function=function):
                return function(eye + t * (1 - eye)).sum()

            both, bad = backend.value_and_grad(lambda t, f=plain: backend.evaluate(f, t)), torch.tensor(float(bad))
            graph, mapped = graphs.Graph(both, (good,), both(good)), backend.vmap(both)(torch.stack([good, bad]))
            for found in (both(good), graph([good]), [part[0] for part in mapped]):
                torch.testing.assert_close(list(found), list(backend.value_and_grad(plain)(good)))
            assert both(bad)[0].isnan() and graph([bad])[0].isnan() and mapped[0][1].isnan()


def nutpie(lib, log_density, record=lambda *_: None, draws=20):
    host = host_of(lib)
    host = type(host)(type(host.backend)("trace"))
    with host.isolated():
        return host.nuts(log_density, np.zeros((1, 1)), Nuts(100, draws, 0.8, 0), record)


def test_nutpie_rejects_steps_past_a_failed_cholesky(pyro):
    torch, backend, found = pyro.xp, host_of(pyro).backend, []

    def log_density(t):
        return 4 * torch.linalg.cholesky(torch.eye(2) + t * (1 - torch.eye(2)))[1, 1].log()

    nutpie(pyro, lambda t: backend.evaluate(log_density, t), lambda _, z: found.append(z), 2000)
    assert_moments(np.concatenate(found)[None, 100:], 0, 7**-0.5)


@pytest.mark.parametrize("calls", [0, 20])
def test_an_error_in_nutpies_thread_reaches_the_caller(pyro, calls, capfd):
    remaining = iter(range(calls))

    def log_density(z):
        # As a ScoreModel inside a model does.
        with host_of(pyro).isolated():
            return -(z * z).sum() + {True: 0}[next(remaining, None) is not None]

    with pytest.raises(KeyError):
        nutpie(pyro, log_density)
    with pytest.raises(ZeroDivisionError):
        nutpie(pyro, lambda z: -(z * z).sum(), lambda *_: 1 / 0)
    with pytest.raises(ScoreMatchingError, match="finite"):
        nutpie(pyro, lambda z: z.sum() * np.nan)
    assert "panic" not in capfd.readouterr().err


def test_live_params_keep_their_unconstrained(pyro, rng):
    live = [pyro.param("other", 1.0), pyro.param("positive", 1.0, "positive")]

    def model(x):
        pyro.observe(pyro.gaussian(pyro.param("loc", 0), pyro.host.param("positive")), x)

    pyro.sm.fit(model, rng.normal(size=50), objective=pyro.sm.Exact())
    assert all(each.unconstrained().requires_grad for each in live)
    assert set(pyro.host.get_param_store().keys()) == {"other", "positive"}


@pytest.mark.parametrize("late", [False, True])
def test_module_local_params(pyro, rng, late):
    torch, nn, x = pyro.xp, pyro.host.nn, rng.normal(1, 2, 200)

    class Model(nn.PyroModule):
        def __init__(self):
            super().__init__()
            self.loc = torch.nn.Parameter(torch.zeros(()))
            self.scale = nn.PyroParam(torch.ones(()), pyro.constraints.positive)

        @nn.pyro_method
        def log_density(self, y):
            return -(((y - self.loc) / self.scale) ** 2) / 2

        def forward(self, x):
            pyro.observe(pyro.sm.Unnormalized(self.log_density) if late else pyro.gaussian(self.loc, self.scale), x)

    with pyro.host.settings.context(module_local_params=True):
        model = Model()
        fit = pyro.sm.fit(model, x, objective=pyro.sm.Exact())
        assert_close([fit.params["loc"], fit.params["scale"]], [x.mean(), x.std()])
        assert model.loc == 0 and model.scale == 1
        assert_close(pyro.sm.from_model(model, x).score(x), -x)
        loss = pyro.sm.ScoreMatchingLoss(pyro.sm.Exact(weight=None))(model, no_guide)
        loss(pyro.array(x)).backward()
        assert_close([model.loc.grad, model.scale_unconstrained.grad], [-x.sum(), 2 * (1 - x * x).sum()], 1e-4)
    assert not pyro.host.get_param_store().keys()


def test_a_numpy_constant_serves_both_precisions(numpyro, rng):
    jax, x = import_module("jax"), rng.normal(size=(50, 2))
    early, late = np.array([0.1, 0.2]), np.array([0.3, 0.4])

    def model(x):
        loc = numpyro.param("t", 0) * early * late
        numpyro.observe(numpyro.sm.Unnormalized(lambda y: -((y - loc) ** 2).sum(-1), event_shape=2), x)

    users = jax.jit(lambda t: t * early)
    users(1.0)
    fit = numpyro.sm.fit(model, x, objective=numpyro.sm.Exact(weight=None))
    assert_close(fit.params["t"], x.mean(0) @ (early * late) / np.sum((early * late) ** 2))
    assert_close(jax.jit(lambda t: t * late)(1.0), late)


def test_a_typed_key_inside_an_inner_jit(numpyro, rng):
    jax, x = import_module("jax"), rng.normal(size=50)
    key = jax.random.key(1)
    shifted = jax.jit(lambda t: t + jax.random.normal(key, dtype="float32"))
    fit = numpyro.sm.fit(lambda x: numpyro.observe(numpyro.gaussian(shifted(numpyro.param("t", 0)), 1), x), x)
    assert_close(fit.params["t"], x.mean() - shifted(0.0), 1e-5)


def test_a_users_mesh_is_set_aside_and_put_back(numpyro, rng):
    jax, x = import_module("jax"), rng.normal(size=100).astype("float32")
    with jax.set_mesh(mesh := jax.make_mesh((1,), ("rows",))):
        with host_of(numpyro).isolated():
            assert jax.sharding.get_abstract_mesh().empty
        fit = numpyro.sm.fit(numpyro.with_params, jax.device_put(x, jax.P("rows")), objective=numpyro.sm.Exact())
        assert jax.sharding.get_mesh() == mesh
    assert_close(fit.params["loc"], x.astype(float).mean())


def test_a_bfloat16_network_with_views(pyro, rng):
    torch, x = pyro.xp, np.asfortranarray(rng.normal(size=(2000, 2, 2)))

    class Quadratic(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4, dtype=torch.bfloat16)

        def forward(self, x):
            return self.layer(x.view(-1, 4).bfloat16()).view(-1, 2, 2).square().view(len(x), -1).sum(1)

    fit = pyro.sm.fit(pyro.sm.from_energy(Quadratic(), example=x[0]), x, num_steps=300)
    assert np.mean((numpy(fit.score_model.score(x)) + x) ** 2) < 0.05


def test_flaxs_dense_general_in_bfloat16(numpyro, rng):
    nn, x = pytest.importorskip("flax.linen"), rng.normal(size=(2000, 2))
    layer = nn.DenseGeneral((2, 2), dtype="bfloat16", param_dtype="bfloat16")
    network = nn.Sequential([layer, lambda h: (h * h).sum((1, 2))])
    fit = numpyro.sm.fit(numpyro.sm.from_energy(network, example=x[0]), x, num_steps=300)
    assert np.mean((numpy(fit.score_model.score(x)) + x) ** 2) < 0.05
    assert layer.dtype == "bfloat16"


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="flax.nnx does not import beside the JAX that this Python gets")
def test_an_nnx_layer_in_bfloat16_computes_in_the_precision_of_its_input(numpyro, rng):
    nnx, x = pytest.importorskip("flax.nnx"), rng.normal(size=(3, 2))
    layer = nnx.Linear(2, 1, dtype="bfloat16", param_dtype="bfloat16", rngs=nnx.Rngs(0))
    energy = numpyro.sm.from_energy(layer, example=x[0])
    assert_close(energy.log_density(x), -x @ np.asarray(layer.kernel[...], float)[:, 0], 1e-12)


def test_calls_from_several_threads(lib, rng):
    x = rng.normal(size=100)
    network = lib.sm.from_energy(lib.sm.EnergyMLP(2, 1), example=0.0)

    def train():
        return lib.sm.fit(network, x, num_steps=60, seed=0).history

    def fit(shift):
        return float(lib.sm.fit(lib.with_params, x + shift, objective=lib.sm.Exact()).params["loc"])

    with ThreadPoolExecutor(4) as pool:
        trained, fits = pool.submit(train), [pool.submit(fit, shift) for shift in range(3)]
    assert_close([each.result() for each in fits], x.mean() + np.arange(3))
    assert_close(trained.result(), train())
    assert "32" in str(lib.array([1.0]).dtype)
    with pytest.raises(ValueError):
        lib.dist.Normal(0.0, -1.0)


def test_numpy_does_not_warn_while_isolated(lib):
    with warnings.catch_warnings(action="error"):
        with host_of(lib).isolated():
            np.log(np.zeros(1))
        with pytest.raises(RuntimeWarning):
            np.log(np.zeros(1))


def test_a_solve_for_each_row(pyro, rng):
    torch, x = pyro.xp, rng.normal(size=(50, 3))

    def model(x):
        covariance = pyro.param("t", 1, "positive") * torch.eye(3)
        density = lambda y: -(y * torch.linalg.solve(covariance, y[..., None])[..., 0]).sum(-1) / 2  # noqa: E731
        pyro.observe(pyro.sm.Unnormalized(density, event_shape=3), x)

    assert_close(pyro.sm.fit(model, x, objective=pyro.sm.Exact(None)).params["t"], np.mean(x * x))
