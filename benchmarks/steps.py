"""Training steps and MALA steps beside torchebm, ebmkit and BlackJAX, after compilation.

Ours are the functions that `fit` and `sample` run, which is why this reaches past the public names.
"""

import time
import warnings

import blackjax
import ebm
import flax.linen as nn
import jax
import numpy as np
import torch
import torchebm.losses
from torchebm.core import BaseModel

import sm_ppl.numpyro
import sm_ppl.pyro
from sm_ppl.planning.networks import network_problem
from sm_ppl.samplers.chains import Chains
from sm_ppl.samplers.space import Space, Target
from sm_ppl.supports import Real

BATCH, SIGMA = 256, 0.5
DOORS = {"torch": sm_ppl.pyro, "JAX": sm_ppl.numpyro}
warnings.simplefilter("ignore")


def seconds(function, warm_up=1, least=1.5):
    """The median time of a call."""
    for _ in range(warm_up):
        function()
    times, end = [], time.perf_counter() + least
    while len(times) < 5 or time.perf_counter() < end:
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return float(np.median(times))


class Energy(BaseModel):
    def __init__(self, width):
        super().__init__()
        sizes = [torch.nn.Linear(width, 128), torch.nn.Linear(128, 128), torch.nn.Linear(128, 1)]
        self.layers = torch.nn.Sequential(sizes[0], torch.nn.Softplus(), sizes[1], torch.nn.Softplus(), sizes[2])

    def forward(self, x):
        return self.layers(x).squeeze(-1)


def ours(framework, energy, x, objective):
    """The back end, the optimizer and the shape of its noise, for the network with `energy`'s weights."""
    sm = DOORS[framework]
    if framework == "torch":
        network = sm.from_energy(energy.layers, example=x[0])
    else:
        layers = nn.Sequential([nn.Dense(128), nn.softplus, nn.Dense(128), nn.softplus, nn.Dense(1)])
        named = {f"layers_{name}".replace("weight", "kernel"): w for name, w in energy.layers.state_dict().items()}
        network = sm.from_energy(layers, example=x[0]).changed(
            {k: jax.numpy.asarray(w.numpy().T) for k, w in named.items()}
        )
    problem = network_problem(network, x.astype(float), objective)
    loss = lambda weights, arrays, noise: problem.losses(weights, arrays, noise).mean() * x.shape[1]  # noqa: E731
    backend = network.host.backend
    return backend, backend.descent(loss, problem.weights, None, problem.pieces(BATCH)), problem.noise_shape(BATCH)


def peers(name, energy):
    """Each maps a batch to the mean loss."""
    kit, other = {
        "exact": (ebm.losses.ExactScoreMatching(), torchebm.losses.ScoreMatching(energy)),
        "sliced": (ebm.losses.SlicedScoreMatching(1), torchebm.losses.SlicedScoreMatching(energy, 1)),
        "denoising": (
            ebm.losses.DenoisingScoreMatching(SIGMA),
            torchebm.losses.DenoisingScoreMatching(energy, SIGMA),
        ),
    }[name]
    return {"ebmkit": lambda x: kit(energy, x).loss, "torchebm": other}


def exact_rows():
    for width in (10, 100):
        energy, x = Energy(width), np.random.default_rng(0).standard_normal((BATCH, width), np.float32)
        theirs, batch = peers("exact", energy), torch.tensor(x)
        times = {name: seconds(lambda f=f, batch=batch: f(batch).backward()) for name, f in theirs.items()}
        for framework in DOORS:
            backend, descent, shape = ours(framework, energy, x, sm_ppl.pyro.Exact(None))
            both, args = descent.both, (descent.weights, {"x": backend.array(x)}, backend.array(np.zeros(shape)))
            np.testing.assert_allclose(float(both(*args)[0]), theirs["ebmkit"](batch).item(), rtol=1e-3, atol=1e-6)
            ours_ = seconds(
                lambda both=both, args=args: jax.block_until_ready(both(*args)),
                45 if framework == "torch" else 1,
            )
            peer = min(times, key=times.get)
            yield (
                f"Exact loss and gradient, d = {width}, {framework}",
                peer,
                1e3 * ours_,
                1e3 * times[peer],
                "ms",
                3,
            )


def training_rows():
    for name, objective in (
        ("sliced", sm_ppl.pyro.Sliced(weight=None)),
        ("denoising", sm_ppl.pyro.Denoising(SIGMA)),
    ):
        energy, rng = Energy(10), np.random.default_rng(0)
        x = rng.standard_normal((BATCH, 10), np.float32)
        theirs, batch, found = peers(name, energy), torch.tensor(x), {}
        expected = [theirs["ebmkit"](batch).item() for _ in range(200)]
        for framework in DOORS:
            _, descent, shape = ours(framework, energy, x, objective)

            def run(rate=1e-3, descent=descent, shape=shape, x=x, rng=rng):
                batches = {"x": np.tile(x, (100, 1, 1))}, rng.standard_normal((100, *shape), np.float32)
                return descent.run(np.full(100, rate), np.full(100, 0.01), batches)

            assert abs(run(0.0).mean() - np.mean(expected)) < 0.6 * np.std(expected)
            found[framework] = seconds(run) / 100
        optimizer = torch.optim.Adam(energy.parameters(), 1e-6)

        def step(function, optimizer=optimizer, batch=batch):
            optimizer.zero_grad()
            function(batch).backward()
            optimizer.step()

        times = {peer: seconds(lambda f=f, step=step: step(f)) for peer, f in theirs.items()}
        peer = min(times, key=times.get)
        for framework, target in (("torch", 1.3), ("JAX", 2)):
            yield (
                f"{name.title()} training step, d = 10, {framework}",
                peer,
                1e3 * found[framework],
                1e3 * times[peer],
                "ms",
                target,
            )


def mala_rows():
    """On a standard normal in float64, keeping every draw. Both sides must find its variance."""

    def check(draws):
        assert abs(np.asarray(draws).var() - 1) < 0.05

    def log_density(x):
        return -(x * x).sum(-1) / 2

    for count, steps in ((4, 5000), (1024, 200)):
        start, found = np.random.default_rng(0).standard_normal((count, 10)), {}
        for framework, sm in DOORS.items():
            backend = sm.Unnormalized.backend
            with backend.float64():
                target = Target(Space(backend, Real(), 10), lambda x, *_: log_density(x))
                chains = Chains(target, np.random.default_rng(0))
                chains.place(start[:, None])
                chains.warm_up(500)

                def run(chains=chains, steps=steps):
                    return chains.run(steps)["position"]

                check(run())
                found[framework] = 1e6 * seconds(run, 3) / steps
        with jax.enable_x64():
            kernel = blackjax.mala(log_density, 0.5)

            def one(states, key, kernel=kernel, count=count):
                states = jax.vmap(kernel.step)(jax.random.split(key, count), states)[0]
                return states, states.position

            loop = jax.jit(lambda x, keys, one=one, kernel=kernel: jax.lax.scan(one, jax.vmap(kernel.init)(x), keys)[1])
            keys = jax.random.split(jax.random.key(0), steps)
            check(loop(start, keys))
            peer = (
                1e6 * seconds(lambda loop=loop, start=start, keys=keys: loop(start, keys).block_until_ready()) / steps
            )
        yield f"MALA step, {count} chains, JAX", "BlackJAX", found["JAX"], peer, "µs", 1

        def theirs(start=start, steps=steps):
            return ebm.samplers.MALA(0.5).sample(
                lambda x: -log_density(x), torch.tensor(start), steps=steps // 4, return_trajectory=True
            )

        check(theirs())
        yield (
            f"MALA step, {count} chains, Pyro",
            "ebmkit",
            found["torch"],
            4e6 * seconds(theirs) / steps,
            "µs",
            10 if count == 4 else 1.5,
        )
