"""Langevin steps that need a score but no density."""

from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError, recovering, require_room
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.langevin import Noise, State, Tuning, unadjusted
from sm_ppl.samplers.run import Draws, Sampling
from sm_ppl.tracing.network import Network

_STEP = 0.5
"""The step, as a share of the narrowest standard deviation that the target can have."""

_BLOCK = 10
_CHUNK = 1_000_000


class Walker:
    """Unadjusted Langevin steps under a network's score, in the network's own precision."""

    def __init__(self, network: Network, backend: Any, rng: np.random.Generator) -> None:
        self.network, self.backend, self.rng = network, backend, rng
        self.loop, self._score = backend.scan(self._step), backend.compile(self._score_at)

    def score(self, x: np.ndarray, sigma: float) -> np.ndarray:
        return self.backend.numpy(self._score(self._array(x), self._array([sigma])))

    def walk(self, x: np.ndarray, sigma: float, root: np.ndarray, blocks: int, keep: Function) -> np.ndarray:
        """Hand `keep` the position after each block of steps, and return the last."""
        zeros = self._array(np.zeros(len(x)))
        score = self._score(self._array(x), self._array([sigma]))
        state = State(self._array(x), zeros, score, self._array(self.rng.standard_normal(x.shape)))
        for _ in range(blocks):
            noise = self._array(self.rng.standard_normal((_BLOCK, *x.shape), dtype=np.float32))
            state, _ = self.loop(state, (noise,), (self._array([sigma]), self._array(root[None])))
            keep(x := self.backend.numpy(state.position))
        if not np.isfinite(x).all() or np.abs((x - self.network.shift) / self.network.scale).max() > 1e6:
            raise ScoreMatchingError(
                "Site 'x' gave draws that ran off or are not finite: the learned score does not point back to the "
                "data. Train for longer, or with larger sigmas, or use sm.EnergyMLP or sm.ScoreMLP."
            )
        return x

    def _array(self, value: Any) -> Array:
        return self.backend.array(value, self.network.like)

    def _score_at(self, x: Array, sigma: Array) -> Array:
        return self.network.score_at(self.network.weights, x, self.backend.xp.broadcast_to(sigma, x.shape[:1]))

    def _step(self, state: State, item: tuple[Array], fixed: tuple[Array, Array]) -> tuple[State, Array]:
        (sigma, root), xp = fixed, self.backend.xp
        tuning = Tuning(xp.full_like(sigma, _STEP), root)
        new, _ = unadjusted(
            xp, lambda x: (state.log_density, self._score_at(x, sigma)), state, Noise(*item, None), tuning
        )
        return new, sigma


def anneal(walker: Walker, plan: Sampling) -> Draws:
    """Bring independent particles down through the noise levels, then remove the last noise."""
    network, rng, count = walker.network, walker.rng, plan.num_chains * plan.num_samples
    sigmas, width = network.sigmas, network.block.width
    require_room(count * width, "Ask for fewer draws.")
    blocks, size = -(-plan.num_warmup // (_BLOCK * len(sigmas))), -(-count // -(-count * width // _CHUNK))
    found: list[np.ndarray] = []

    def so_far(_: None) -> Draws | None:
        return Draws(np.concatenate(found)[None, :, None], {}, "interrupted") if found else None

    with (
        recovering(so_far),
        progress_bar(plan.progress, "annealed", -(-count // size) * len(sigmas) * blocks) as bar,
    ):
        for _ in range(0, count, size):
            x = network.shift + np.hypot(network.scale, sigmas[0]) * rng.standard_normal((size, width))
            for sigma, lower in zip(sigmas, [*sigmas[1:], 0.0], strict=True):
                x = walker.walk(x, sigma, np.full(width, sigma), blocks, lambda _: bar.update())
                # A step of the reverse diffusion, which at the last level is Tweedie's denoising.
                fall = sigma**2 - lower**2
                x = x + fall * walker.score(x, sigma) + np.sqrt(fall) * lower / sigma * rng.standard_normal(x.shape)
            found.append(x)
    return _draws(np.concatenate(found)[:count].reshape(plan.num_chains, -1, width), walker, blocks * len(sigmas))


def wander(walker: Walker, plan: Sampling) -> Draws:
    """Chains at the last noise level, with a step set by the steepest change of the score near the data."""
    network, rng, points = walker.network, walker.rng, walker.network.conditional.points
    require_room(plan.num_chains * plan.num_samples * points.shape[1], "Ask for fewer draws.")
    sigma, scale = network.sigmas[-1] if len(network.sigmas) else 1.0, network.scale
    x = points[rng.integers(len(points), size=max(256, plan.num_chains))]
    direction, score = rng.standard_normal(x.shape), walker.score(x, sigma)
    for _ in range(8):
        direction /= np.linalg.norm(direction, axis=1, keepdims=True) + 1e-30
        direction = (walker.score(x + 0.01 * scale * direction, sigma) - score) * scale / 0.01
    steepness = np.quantile(np.linalg.norm(direction, axis=1), 0.95)
    root, blocks = scale / np.sqrt(steepness), int(np.clip(steepness, 1, 10))
    found: list[np.ndarray] = []

    def so_far(_: None) -> Draws | None:
        kept = found[plan.num_warmup * blocks :][blocks - 1 :: blocks]
        return _draws(np.stack(kept, 1), walker, blocks) if kept else None

    def keep(x: np.ndarray) -> None:
        found.append(x)
        bar.update()

    total = (plan.num_warmup + plan.num_samples) * blocks
    with recovering(so_far), progress_bar(plan.progress, "langevin", total) as bar:
        walker.walk(x[: plan.num_chains], sigma, root, total, keep)
    return so_far(None)  # type: ignore[return-value]


def _draws(positions: np.ndarray, walker: Walker, blocks: int) -> Draws:
    shape = positions.shape[:2]
    stats = {"diverging": np.zeros(shape, bool), "n_steps": np.full(shape, blocks * _BLOCK)}
    return Draws(positions[:, :, None].astype(float), stats, walker.backend.route_of(walker.loop))
