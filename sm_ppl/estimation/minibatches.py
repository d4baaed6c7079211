"""Minibatch training with a schedule, weight averaging and early stopping."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Arrays, Backend
from sm_ppl.backends.training import Weights
from sm_ppl.errors import ScoreMatchingError, require_count

BATCH_SIZE = 256
NUM_STEPS = 4000
CAUTION = 3
"""The standard errors that are added to a held-out loss with no lower bound.

An overfitted energy has sharp spikes, and one that a held-out row happens to lie on makes the plain mean the lowest.
"""

_ROUND = 100
_PATIENCE = 10
_HELD_OUT = 2048
_PIECE = 3000


class Problem(NamedTuple):
    """What is to be trained.

    Attributes
    ----------
    take : callable
        Gives the arrays of some of the `rows`, from their numbers.
    losses : callable
        ``losses(weights, arrays, noise)`` gives a value of order one for each row of `arrays`.
    passes : int
        How many copies of a row's activations the loss carries.
    verify : callable
        Checks the shortcuts in `losses` at the weights that a round has reached.
    """

    weights: Weights
    rows: int
    take: Callable[[np.ndarray], Arrays]
    losses: Callable[[Weights, Any, Array], Array]
    noise_shape: Callable[[int], tuple[int, ...]]
    passes: int = 1
    verify: Callable[[Weights], Any] = lambda _: None

    def pieces(self, rows: int) -> int:
        """The most that divide a batch and leave each some thousand rows of activations."""
        return max(count for count in range(1, max(rows * self.passes // _PIECE, 1) + 1) if not rows % count)


@dataclass(frozen=True)
class Schedule:
    """What the user asked of the optimizer. None leaves the choice to us."""

    optimizer: Any = None
    batch_size: int | None = None
    num_steps: int | None = None
    checkpoint: Any = None

    def __post_init__(self) -> None:
        for name in ("batch_size", "num_steps"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))


@dataclass(frozen=True)
class Progress:
    """Training between two rounds.

    Attributes
    ----------
    history : ndarray
        For each round: the step, the mean training loss and the held-out loss of the averaged weights.
    best : dict
        The averaged weights of the round with the lowest held-out loss.
    """

    history: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))
    best: Arrays = field(default_factory=dict)
    state: Arrays = field(default_factory=dict)

    @property
    def stalled(self) -> bool:
        return len(self.history) > _PATIENCE and len(self.history) - int(self.history[:, 2].argmin()) > _PATIENCE


def train(
    backend: Backend,
    problem: Problem,
    schedule: Schedule,
    seed: int,
    now: Progress,
    report: Callable[[Progress], Any],
) -> Progress:
    """Go on from `now`. Each round has its own random numbers, so a resumed run repeats an unbroken one."""
    rng, like = np.random.default_rng(seed), next(iter(problem.weights.values()))
    order = rng.permutation(problem.rows)
    held, kept = np.split(order, [min(max(len(order) // 10, 1), _HELD_OUT)])
    size, steps = min(schedule.batch_size or BATCH_SIZE, len(kept)), schedule.num_steps or NUM_STEPS

    def batches(index: np.ndarray, rng: np.random.Generator) -> tuple[Arrays, np.ndarray]:
        noise = rng.standard_normal((len(index), *problem.noise_shape(index.shape[1])), dtype=np.float32)
        arrays = problem.take(index.ravel())
        return {name: values.reshape(*index.shape, *values.shape[1:]) for name, values in arrays.items()}, noise

    def mean_loss(weights: Weights, arrays: Any, noise: Array) -> Array:
        return backend.xp.mean(problem.losses(weights, arrays, noise))

    # Under a noisy objective each held-out row gets several draws of noise.
    repeats = -(-2 * _HELD_OUT // len(held)) if np.prod(problem.noise_shape(1)) else 1
    arrays, noise = batches(np.resize(held, (-(-repeats * len(held) // size), size)), rng)
    tests = [
        ({name: backend.array(a[i], like) for name, a in arrays.items()}, backend.array(noise[i], like))
        for i in range(len(noise))
    ]
    evaluate = backend.compile(problem.losses)
    descent = backend.descent(mean_loss, problem.weights, schedule.optimizer, problem.pieces(size))
    if now.state:
        descent.restore(now.state)
    # A round's batches are drawn at once, in pieces that bound their memory.
    piece = max(1, 10_000_000 // (size * sum(a[0, 0].size for a in arrays.values())))
    for first in range(_ROUND * len(now.history), steps, _ROUND):
        if now.stalled and schedule.num_steps is None:
            break
        rng, losses = np.random.default_rng([seed, first + 1]), []
        for step in np.split(np.arange(first, last := min(first + _ROUND, steps)), range(piece, last - first, piece)):
            rates = np.minimum((step + 1) / min(100, 1 + steps / 10), 1) * (1 + np.cos(np.pi * step / steps)) / 2
            index = kept[rng.integers(len(kept), size=(len(step), size))]
            losses.append(descent.run(rates, np.maximum(9 / (10 + step), 0.005), batches(index, rng)))
        problem.verify(descent.average)
        score = _held_out(np.concatenate([backend.numpy(evaluate(descent.average, *t)) for t in tests]), len(held))
        history = np.vstack([now.history, [step[-1] + 1, np.concatenate(losses).mean(), score]])
        if not np.isfinite(history).all():
            raise ScoreMatchingError(
                f"The loss stopped being finite by step {step[-1] + 1}. Lower the learning rate with optimizer=, "
                "or look for a log, root or norm at zero in the network."
            )
        improved = score <= history[:, 2].min()
        best = {name: np.array(backend.numpy(w)) for name, w in descent.average.items()} if improved else now.best
        report(now := Progress(history, best, descent.state()))
    return now


def _held_out(losses: np.ndarray, rows: int) -> float:
    """From the losses of so many rows, repeated in turn."""
    if losses.min() >= 0:
        return losses.mean()
    row = np.arange(losses.size) % rows
    means = np.bincount(row, losses.ravel()) / np.bincount(row)
    return losses.mean() + CAUTION * means.std() / np.sqrt(rows)
