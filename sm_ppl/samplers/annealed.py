"""Samplers for a network that gives a score but no density. They work in the network's own precision."""

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.errors import ScoreMatchingError, recovering, require_room
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.chains import Chains, Draws
from sm_ppl.samplers.kernels import UNADJUSTED
from sm_ppl.samplers.run import Sampling
from sm_ppl.samplers.space import Space, Target
from sm_ppl.supports import Real
from sm_ppl.tracing.network import Network

STEP_SIZE = 0.5  # As a share of the narrowest standard deviation that the target can have.
CURVATURE_QUANTILE = 0.95  # Over the data: a network's few steepest spots should not set every step.
MAX_DISTANCE = 1e6  # In the data's standard deviations. A chain beyond it has run off.
_BLOCK = 10


def annealed_langevin(network: Network, backend: Backend, settings: Sampling, rng: np.random.Generator) -> Draws:
    """Bring independent particles down through the noise levels (Song and Ermon, 2019), and remove the last noise."""
    sigmas, width, count = network.sigmas, network.block.width, settings.num_chains * settings.num_samples
    require_room(count * width, "Ask for fewer draws.")
    chains, pieces = _chains(network, backend, rng), -(-count * width // (2 * backend.chunk))
    blocks, size = -(-settings.num_warmup // (_BLOCK * len(sigmas))), -(-count // pieces)
    found: list[np.ndarray] = []
    with (
        recovering(lambda _: Draws(np.concatenate(found)[None], {}, "interrupted") if found else None),
        progress_bar(settings.progress, "annealed", -(-count // size) * len(sigmas)) as bar,
    ):
        for _ in range(0, count, size):
            x = network.shift + np.hypot(network.scale, sigmas[0]) * rng.standard_normal((size, 1, width))
            for sigma, lower in zip(sigmas, [*sigmas[1:], 0.0], strict=True):
                chains.place(x, chains.array([sigma]))
                chains.precondition(np.full((1, width), sigma), STEP_SIZE)
                chains.run(1, blocks * _BLOCK, tick=bar.update)
                _require_near(network, x := chains.position)
                # A step of the reverse diffusion, which at the last noise level is Tweedie's formula.
                fall, score = sigma**2 - lower**2, backend.numpy(chains.state.score)
                x = x + fall * score + np.sqrt(fall) * lower / sigma * rng.standard_normal(x.shape)
            found.append(x)
    positions = np.concatenate(found)[:count].reshape(settings.num_chains, -1, 1, width)
    return Draws.of(positions, len(sigmas) * blocks * _BLOCK, chains.route)


def plain_langevin(network: Network, backend: Backend, settings: Sampling, rng: np.random.Generator) -> Draws:
    """Unadjusted chains at the last noise level, with a step set by the curvature near the data."""
    chains, points, scale = _chains(network, backend, rng), network.conditional.points, network.scale
    require_room(settings.num_chains * settings.num_samples * points.shape[1], "Ask for fewer draws.")
    sigma = chains.array(network.sigmas[-1:] if len(network.sigmas) else [1.0])

    def score(x: np.ndarray) -> np.ndarray:
        chains.place(x, sigma)
        return backend.numpy(chains.state.score)

    # The power method, on finite differences of the score in the data's standard units.
    x = points[rng.integers(len(points), size=(max(256, settings.num_chains), 1))]
    direction, here = rng.standard_normal(x.shape), score(x)
    for _ in range(8):
        direction /= np.linalg.norm(direction, axis=-1, keepdims=True) + 1e-30
        direction = (score(x + 0.01 * scale * direction) - here) * scale / 0.01
    curvature = np.quantile(np.linalg.norm(direction, axis=-1), CURVATURE_QUANTILE)
    chains.place(x[: settings.num_chains], sigma)
    chains.precondition(scale[None] / np.sqrt(curvature + 1e-30), STEP_SIZE)
    thinning = _BLOCK * int(np.clip(curvature, 1, 10))
    with progress_bar(settings.progress, "langevin", settings.num_warmup + settings.num_samples) as bar:
        chains.run(settings.num_warmup, thinning, tick=bar.update)
        draws = chains.sample(settings.num_samples, thinning, bar.update)
    _require_near(network, draws.positions)
    return draws


def _chains(network: Network, backend: Backend, rng: np.random.Generator) -> Chains:
    def score(x: Array, _: Array, sigma: Array) -> Array:
        return network.score_at(network.weights, x[:, 0], backend.xp.broadcast_to(sigma, x.shape[:1]))[:, None]

    chains = Chains(Target(Space(backend, Real(), network.block.width), score=score, like=network.like), rng, _BLOCK)
    chains.kernels = (UNADJUSTED,)
    return chains


def _require_near(network: Network, x: np.ndarray) -> None:
    if not (np.abs(x - network.shift) <= MAX_DISTANCE * network.scale).all():
        raise ScoreMatchingError(
            "Site 'x' gave draws that ran off or are not finite: the learned score does not point back to the "
            "data. Train for longer, or with larger sigmas, or use sm.EnergyMLP or sm.ScoreMLP."
        )
