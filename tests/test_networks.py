"""Networks learn known scores, are sampled, and are refused where they cannot work."""

import sys
from importlib import import_module

import numpy as np
import pytest
from helpers import Library, assert_close, assert_mean, assert_moments, draws, no_guide, numpy

from sm_ppl import Interrupted, ScoreMatchingError
from sm_ppl.planning.networks import network_problem

pytestmark = pytest.mark.filterwarnings("ignore:.*fitted density that cannot be normalized")

MEAN, SD = np.array([100.0, -2.0]), np.array([0.01, 20.0])
KINDS = ["torch", "linen", "nnx", "equinox"]


def mlp(kind, outputs=1, activation="tanh"):
    """A network of each library, with its host."""
    if kind == "torch":
        nn = pytest.importorskip("torch").nn
        lib, middle = Library("pyro"), nn.Tanh() if activation == "tanh" else nn.ReLU()
        return lib, nn.Sequential(nn.Linear(2, 32), middle, nn.Dropout(), nn.Linear(32, outputs))
    jax = pytest.importorskip("jax")
    lib, function = Library("numpyro"), getattr(jax.nn, activation)
    if kind == "linen":
        nn = import_module("flax.linen")
        return lib, nn.Sequential([nn.Dense(32), function, nn.Dense(outputs)])
    if kind == "equinox":
        return lib, import_module("equinox").nn.MLP(2, outputs, 32, 1, function, key=lib.key())
    if sys.version_info >= (3, 12):
        pytest.skip("flax.nnx does not import beside the JAX that this Python gets")
    nnx = import_module("flax.nnx")
    return lib, nnx.Sequential(nnx.Linear(2, 32, rngs=nnx.Rngs(0)), function, nnx.Linear(32, outputs, rngs=nnx.Rngs(1)))


def assert_learned(score_model, x, mean=MEAN, sd=SD):
    assert np.mean((numpy(score_model.score(x)) * sd + (x - mean) / sd) ** 2) < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_an_energy_learns_the_score_in_any_units(kind, rng):
    (lib, network), x = mlp(kind), rng.normal(MEAN, SD, (3000, 2))
    model = lib.sm.from_energy(network, example=x[0])
    before = numpy(model.score(x[:5] / 100))
    fit = lib.sm.fit(model, x, num_steps=700)
    assert_learned(fit.score_model, x)
    assert_close(model.score(x[:5] / 100), before)
    assert fit.history.index[-1] == 700 and "Exact" in str(fit)


@pytest.mark.parametrize("kind", ["torch", "equinox"])
def test_a_score_has_no_density_but_is_sampled_by_langevin(kind, rng):
    (lib, network), x = mlp(kind, 2), rng.normal(MEAN, SD, (3000, 2))
    fit = lib.sm.fit(lib.sm.from_score(network, example=x[0]), x, objective=lib.sm.Sliced(), num_steps=500)
    assert_learned(fit.score_model, x)
    assert_moments(
        lib.sm.sample(fit.score_model, num_samples=400, num_warmup=20, seed=0)["posterior"]["x"],
        MEAN,
        SD,
        0.1,
    )
    with pytest.raises(ScoreMatchingError, match="only a score"):
        lib.sm.sample(fit.score_model, method="mala")
    with pytest.raises(ScoreMatchingError, match="no density"):
        fit.score_model.log_density(x)


@pytest.mark.parametrize("kind", KINDS)
def test_a_network_inside_a_model_is_trained_by_fit_and_by_svi(kind, rng):
    (lib, network), x = mlp(kind), rng.normal(1, 0.7, (5000, 2))

    def model(x):
        if kind == "torch":
            energy = lib.host.module("net", network.eval())
        else:
            helpers = import_module("numpyro.contrib.module")
            energy = {
                "linen": lambda: helpers.flax_module("net", network, input_shape=(1, 2)),
                "nnx": lambda: helpers.nnx_module("net", network),
                "equinox": lambda: import_module("jax").vmap(helpers.eqx_module("net", network)),
            }[kind]()
        lib.observe(lib.sm.Unnormalized(lambda y: -energy(y)[..., 0] - (y * y).sum(-1) / 2, event_shape=2), x)

    fit = lib.sm.fit(model, x, num_steps=500, batch_size=128)
    assert_learned(fit.score_model, x, 1, 0.7)
    if kind == "torch":
        for name in ("0.weight", "0.bias", "3.weight"):
            assert (fit.params[f"net$$${name}"] - network.state_dict()[name]).abs().max() > 0.01
    params = lib.svi(model, no_guide, lib.sm.ScoreMatchingLoss(), lib.array(x), steps=120)
    assert_learned(lib.sm.from_model(model, x, params=params), x, 1, 0.7)


def test_an_energy_is_not_chosen_for_a_spike_under_a_held_out_row(one):
    """By the plain held-out mean, these rows gave a score whose squared error was 67 times the true one's square."""
    rng, centres = np.random.default_rng(4), np.array([[1.2], [-1.2]])
    x, new = (centres[rng.choice(2, n, p=[0.7, 0.3])] + 0.7 * rng.normal(size=(n, 2)) for n in (1000, 4000))
    fit = one.sm.fit(one.sm.from_energy(one.sm.EnergyMLP(), example=x[0]), x)
    score = (1.2 * np.tanh(1.2 * new.sum(1, keepdims=True) / 0.49 + np.log(7 / 3) / 2) - new) / 0.49
    assert np.square(numpy(fit.score_model.score(new)) - score).mean() < 0.5 * np.square(score).mean()


def test_a_pyro_module(rng):
    (lib, network), x = mlp("torch"), rng.normal(1, 0.7, (2000, 2))

    class Model(lib.host.nn.PyroModule):
        def forward(self, x):
            lib.observe(lib.sm.Unnormalized(lambda y: -self.net(y)[..., 0] - (y * y).sum(-1) / 2, event_shape=2), x)

    model = Model()
    lib.host.nn.module.to_pyro_module_(network.eval())
    model.net = network
    assert_learned(lib.sm.fit(model, x, num_steps=400).score_model, x, 1, 0.7)
    assert not lib.host.get_param_store().keys()
    lib.svi(model, no_guide, lib.sm.ScoreMatchingLoss(), lib.array(x), steps=120)
    assert_learned(lib.sm.from_model(model, x), x, 1, 0.7)


@pytest.mark.parametrize("kind", ["torch", "linen"])
def test_a_score_network_is_a_model_for_svi(kind, rng):
    (lib, network), x = mlp(kind, 2), rng.normal(1, 0.7, (2000, 2))
    model = lib.sm.from_score(network, example=x[0])
    params = lib.svi(model, no_guide, lib.sm.ScoreMatchingLoss(), lib.array(x), steps=100)
    assert_learned(lib.sm.from_model(model, x, params=params), x, 1, 0.7)


@pytest.mark.parametrize("kind", ["torch", "linen"])
def test_kinks_are_pointed_to_denoising(kind, rng):
    (lib, network), x = mlp(kind, activation="relu"), rng.normal(size=(200, 2))
    model = lib.sm.from_energy(network, example=x[0])
    with pytest.raises(ScoreMatchingError, match=r"kink.*Denoising"):
        lib.sm.fit(model, x)
    with pytest.raises(ScoreMatchingError, match="noise_conditional"):
        lib.sm.fit(model, x, objective=lib.sm.Denoising([1, 0.1]))
    assert "smoothed" in lib.sm.fit(model, x, objective=lib.sm.Denoising(0.3), num_steps=5).summary().to_string()


def test_annealing_gets_the_weights_of_distant_modes_of_images(lib, rng):
    x = rng.normal(np.where(rng.random((6000, 1, 1)) < 0.8, 5, -5), 1, (6000, 2, 1))
    fit = lib.sm.fit(lib.sm.from_score(lib.sm.ScoreMLP(48, 2), example=x[0]), x, num_steps=2000)
    z = draws(lib.sm.sample(fit.score_model, seed=0), "x")
    upper = z.sum((1, 2)) > 0
    assert z.shape == (4000, 2, 1)
    assert upper.mean() == pytest.approx(0.8, abs=0.05)
    assert_close(z[upper].std(0), 1, 0.15)


@pytest.mark.numpyro
def test_the_ready_made_energy_is_sampled_by_mala(one, rng):
    x = rng.gamma(8, size=3000)
    fit = one.sm.fit(one.sm.from_energy(one.sm.EnergyMLP(16, 2), example=x[0]), x, num_steps=400)
    z = one.sm.sample(fit.score_model, method="mala", seed=0)["posterior"]["x"]
    assert fit.flaw is None
    assert_mean(z < np.quantile(x, 0.9), 0.9, 0.03)


def test_training_resumes_to_the_same_result(lib, rng, tmp_path, monkeypatch):
    x = rng.normal(size=(300, 2))
    model, options = (
        lib.sm.from_energy(lib.sm.EnergyMLP(8, 1), example=x[0]),
        {"num_steps": 300, "batch_size": 32},
    )
    whole = lib.sm.fit(model, x, objective=lib.sm.Sliced(), **options)
    with monkeypatch.context() as patch, pytest.raises(Interrupted) as stop:
        patch.setattr("tqdm.auto.tqdm.set_postfix", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        lib.sm.fit(model, x, objective=lib.sm.Sliced(), checkpoint=tmp_path / "run", **options)
    assert list(stop.value.partial.history.index) == [100]
    resumed = lib.sm.fit(model, x, objective=lib.sm.Sliced(), checkpoint=tmp_path / "run", **options)
    assert_close(resumed.history, whole.history, 1e-6)
    assert_close(resumed.score_model.score(x), whole.score_model.score(x), 1e-5, 1e-6)
    with pytest.raises(ScoreMatchingError, match="other data"):
        lib.sm.fit(model, x + 1, objective=lib.sm.Sliced(), checkpoint=tmp_path / "run", **options)


def test_early_stopping_keeps_the_best_weights_of_a_chosen_optimizer(lib, rng):
    optimizer = (lambda w: lib.xp.optim.AdamW(w, 0.02)) if lib.is_pyro else import_module("optax").adamw(0.02)
    x = rng.normal(size=(60, 1))
    fit = lib.sm.fit(lib.sm.from_energy(lib.sm.EnergyMLP(32, 2), example=x[0]), x, optimizer=optimizer)
    assert fit.history.index[-1] < 4000
    assert fit.history["held_out"].idxmin() == fit.history.index[-11]
    axes = lib.sm.plot_loss(fit)
    assert_close(axes.lines[1].get_ydata(), fit.history["held_out"])


@pytest.mark.parametrize("kind", ["torch", "linen"])
def test_common_layers_take_the_forward_laplacian(kind, rng):
    (lib, network), x = mlp(kind), rng.normal(size=(50, 2))
    for each in (network, lib.sm.EnergyMLP(4, 2)):
        assert network_problem(lib.sm.from_energy(each, example=x[0]), x, lib.sm.Exact()).passes == 2


def test_plots_show_the_score_and_keep_labels_as_text(one, rng):
    data = pytest.importorskip("pandas").DataFrame(rng.normal(size=(50, 2)), columns=["$ in $", "_b"])
    model = one.potential(lambda z: z @ z / 2, [0, 0])
    axes = one.sm.plot_score(model, data)
    [arrows] = [each for each in axes.collections if hasattr(each, "U")]
    assert np.all(arrows.U * arrows.X <= 0) and not axes.xaxis.label.get_parse_math()
    axes = one.sm.plot_samples(one.sm.sample(model, "mala", seed=0), data)
    assert_close(axes.collections[0].get_offsets(), data)
    assert axes.get_ylabel() == "_b"
