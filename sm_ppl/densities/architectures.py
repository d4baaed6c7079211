"""Small ready-made networks, which `from_energy` and `from_score` size to their example."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.backends.training import Module, Weights
from sm_ppl.errors import require_count

_FREQUENCIES = np.array([0.25, 0.5, 1.0, 2.0])


@dataclass(frozen=True)
class Architecture(ABC):
    hidden: int = 128
    depth: int = 3
    seed: int = 0
    gives_score: ClassVar[bool]

    def __post_init__(self) -> None:
        require_count("hidden", self.hidden)
        require_count("depth", self.depth)

    def module(self, backend: Backend, width: int) -> Module:
        inputs = width + 2 * len(_FREQUENCIES) * self.gives_score
        sizes = [inputs, *[self.hidden] * self.depth, width if self.gives_score else 1]
        rng, weights = np.random.default_rng(self.seed), {"tail": np.zeros(width)}
        for layer in range(self.depth + 1):
            # The last layer starts at zero, which makes the first density a Gaussian.
            gain = (layer < self.depth) / np.sqrt(sizes[layer])
            weights[f"weight{layer}"] = gain * rng.standard_normal((sizes[layer + 1], sizes[layer]))
            weights[f"bias{layer}"] = (layer == 0) * rng.standard_normal(sizes[layer + 1])
        return Module({name: backend.array(w) for name, w in weights.items()}, partial(self._call, backend))

    def _call(self, backend: Backend, weights: Weights, x: Array, *sigma: Array) -> Array:
        weights = {name: backend.array(value, x) for name, value in weights.items()}
        return self._apply(backend, weights, x.reshape(len(x), -1), *sigma)

    def _layers(self, backend: Backend, weights: Weights, x: Array) -> Array:
        for layer in range(self.depth + 1):
            y = backend.dense(x, weights[f"weight{layer}"], weights[f"bias{layer}"])
            x = y if layer == self.depth else x + backend.silu(y) if layer else backend.silu(y)
        return x

    @abstractmethod
    def _apply(self, backend: Backend, weights: Weights, x: Array, *sigma: Array) -> Array: ...


class EnergyMLP(Architecture):
    """A smooth energy for `from_energy`. Its tail is quadratic, so it can always be normalized.

    Parameters
    ----------
    hidden, depth : int, optional
        The width and the number of its hidden layers.
    seed : int, optional
        For the starting weights.
    """

    gives_score = False

    def _apply(self, backend: Backend, weights: Weights, x: Array, *sigma: Array) -> Array:
        # The layers grow at most linearly.
        tail = backend.xp.sum(x * x * backend.xp.exp(weights["tail"]), axis=-1) / 2
        return tail + self._layers(backend, weights, x)[:, 0]


class ScoreMLP(Architecture):
    """A noise-conditional score for `from_score`: a Gaussian's, plus a correction that is learned.

    Parameters
    ----------
    hidden, depth, seed : int, optional
        As for `EnergyMLP`.
    """

    gives_score = True

    def _apply(self, backend: Backend, weights: Weights, x: Array, *sigma: Array) -> Array:
        xp, noise = backend.xp, sigma[0][:, None]
        variance, phase = 1 + noise * noise, xp.log(noise) * backend.array(_FREQUENCIES, x)
        inputs = xp.concat([x / xp.sqrt(variance), xp.sin(phase), xp.cos(phase)], axis=-1)
        gaussian = -x / (xp.exp(weights["tail"]) + noise * noise)
        return gaussian + self._layers(backend, weights, inputs) / (noise * xp.sqrt(variance))
