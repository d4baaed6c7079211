"""Steps of SVI and of `fit`, after compilation."""

from itertools import pairwise

import numpy as np

from workloads import Measured, median_seconds, timed

BATCH, WIDTH, HIDDEN, SIGMA = 256, 50, 128, 0.5
_WARM_UP, _AVERAGED = 60, 200


def network_step(lib, ours, name):
    """A softplus MLP energy. The peer is torchebm's loss in Pyro's SVI, or the same loss by hand in NumPyro's."""
    rng, sm = np.random.default_rng(0), lib.sm
    x, sizes = lib.xp.asarray(rng.standard_normal((BATCH, WIDTH), np.float32)), [WIDTH, HIDDEN, HIDDEN, 1]
    weights = [(rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32) for shape in pairwise(sizes)]
    objective = {"exact": sm.Exact(None), "sliced": sm.Sliced(weight=None), "denoising": sm.Denoising(SIGMA)}[name]
    energy, theirs = (_torch_energy if lib.is_pyro else _jax_energy)(lib, weights, name)

    def model(x):
        own = energy()
        with lib.plate("rows", len(x)):
            lib.sample("x", sm.Unnormalized(lambda y: -own(y), event_shape=WIDTH), obs=x)

    loss = sm.ScoreMatchingLoss(objective) if ours else lib.host.infer.Trace_ELBO()
    step = _stepper(lib, model if ours else theirs, lambda x: None, loss, 1e-12, x)
    seconds = median_seconds(step, _WARM_UP if ours else 3)
    losses = np.array([step() for _ in range(3 if name == "exact" else _AVERAGED)]) / BATCH
    return Measured(1e3 * seconds, "ms", losses.mean(), 1e-3 * abs(losses.mean()) + 6 * losses.std() / _AVERAGED**0.5)


def guide_step(lib, ours):
    """An autoguide for a location and a scale, on 500 rows."""
    x = lib.xp.asarray(np.random.default_rng(0).normal(1, 2, 500).astype(np.float32))

    def model(x):
        loc, scale = lib.normal("loc", 10.0), lib.sample("scale", lib.dist.LogNormal(0.0, 1.0))
        density = (
            lib.sm.Unnormalized(lambda y: -(((y - loc) / scale) ** 2) / 2) if ours else lib.dist.Normal(loc, scale)
        )
        with lib.plate("rows", len(x)):
            lib.sample("x", density, obs=x)

    guide = lib.host.infer.autoguide.AutoNormal(model)
    step = _stepper(lib, model, guide, lib.sm.ScoreMatchingLoss() if ours else lib.host.infer.Trace_ELBO(), 0.01, x)
    seconds = median_seconds(step, 1500)
    median = guide.median() if lib.is_pyro else guide.median(step.params())
    return Measured(1e3 * seconds, "ms", [float(median[name]) for name in ("loc", "scale")], 0.15)


def training_step(lib, ours, name):
    """`fit` of a network on ten columns, beside torchebm's loss and Adam. Both must find a standard normal's score."""
    import torch

    rng, steps = np.random.default_rng(0), 4000
    x, sizes = rng.standard_normal((20_000, 10), np.float32), [10, HIDDEN, HIDDEN, 1]
    weights = [(rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32) for shape in pairwise(sizes)]
    if ours:
        objective = {"exact": lib.sm.Exact(), "sliced": lib.sm.Sliced(), "denoising": lib.sm.Denoising(SIGMA)}[name]
        network = lib.sm.from_energy(_layers(weights) if lib.is_pyro else _flax_layers(), example=x[0])
        seconds, fit = timed(lambda: lib.sm.fit(network, x, objective=objective, num_steps=steps, progress=False))
        score = np.asarray(fit.score_model.score(x[:2000]))
    else:
        energy = _torchebm_model(_layers(weights))
        loss, optimizer, rows = (
            _torchebm_loss(energy, name),
            torch.optim.Adam(energy.parameters(), 2e-3),
            torch.tensor(x),
        )

        def train():
            for _ in range(steps):
                optimizer.zero_grad()
                loss(rows[torch.randint(len(x), (BATCH,))]).backward()
                optimizer.step()

        seconds, score = timed(train)[0], -energy.gradient(rows[:2000]).detach().numpy()
    return Measured(seconds, "s", (score * x[:2000]).mean(), 0.1)


def _stepper(lib, model, guide, loss, rate, x):
    if lib.is_pyro:
        svi = lib.host.infer.SVI(model, guide, lib.host.optim.Adam({"lr": rate}), loss)
        return lambda: svi.step(x)
    import jax

    svi = lib.host.infer.SVI(model, guide, lib.host.optim.Adam(rate), loss)
    state, update = svi.init(jax.random.key(0), x), jax.jit(lambda state: svi.update(state, x))

    def step():
        nonlocal state
        state, value = update(state)
        return float(value)

    step.params = lambda: svi.get_params(state)
    return step


def _layers(weights):
    import torch

    dense = [torch.nn.Linear(*weight.shape) for weight in weights]
    for layer, weight in zip(dense, weights, strict=True):
        layer.weight.data, layer.bias.data = torch.tensor(weight.T).contiguous(), torch.zeros(weight.shape[1])
    return torch.nn.Sequential(dense[0], torch.nn.Softplus(), dense[1], torch.nn.Softplus(), dense[2])


def _flax_layers():
    import flax.linen as nn

    return nn.Sequential([nn.Dense(HIDDEN), nn.softplus, nn.Dense(HIDDEN), nn.softplus, nn.Dense(1)])


def _torchebm_model(layers):
    from torchebm.core import BaseModel

    class Energy(BaseModel):
        def forward(self, x):
            return self.layers(x).squeeze(-1)

    energy = Energy()
    energy.layers = layers
    return energy


def _torchebm_loss(energy, name):
    from torchebm import losses

    if name == "denoising":
        return losses.DenoisingScoreMatching(energy, SIGMA)
    return losses.ScoreMatching(energy) if name == "exact" else losses.SlicedScoreMatching(energy, 1)


def _torch_energy(lib, weights, name):
    energy = _torchebm_model(_layers(weights))
    loss = _torchebm_loss(energy, name)

    def theirs(x):
        lib.host.module("energy", energy)
        lib.host.factor("loss", -len(x) * loss(x))

    return lambda: lib.host.module("energy", energy), theirs


def _jax_energy(lib, weights, name):
    import jax

    def energy():
        layers = lib.param("energy", [(lib.xp.asarray(weight), lib.xp.zeros(weight.shape[1])) for weight in weights])

        def apply(y):
            for weight, bias in layers[:-1]:
                y = jax.nn.softplus(y @ weight + bias)
            return (y @ layers[-1][0] + layers[-1][1])[..., 0]

        return apply

    def theirs(x):
        own, noise = energy(), jax.random.normal(lib.host.prng_key(), x.shape)
        score = jax.grad(lambda y: -own(y))

        def loss(row, noise):
            if name == "denoising":
                return ((score(row + SIGMA * noise) + noise / SIGMA) ** 2).sum() / 2
            if name == "exact":
                return lib.xp.trace(jax.jacfwd(score)(row)) + (score(row) ** 2).sum() / 2
            value, change = jax.jvp(score, (row,), (lib.xp.sign(noise),))
            return change @ lib.xp.sign(noise) + value @ value / 2

        lib.host.factor("loss", -jax.vmap(loss)(x, noise).sum())

    return energy, theirs
