"""A learned prior as particles see it: draws to start from, and a density or else a score at each noise level."""

from dataclasses import replace
from functools import cached_property
from math import prod
from weakref import WeakKeyDictionary

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.samplers.annealed import annealed_langevin
from sm_ppl.samplers.run import Sampling
from sm_ppl.samplers.space import Space
from sm_ppl.samplers.tempering import TemperedChains
from sm_ppl.shortcuts import Plan
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.score_model import ScoreModel
from sm_ppl.tracing.tails import require_normalizable

POOL_SIZE = 4000  # The draws that stand for a prior in the host's own `sample`.
MAX_LEVEL_RATIO = 2.0  # Across a wider gap between its noise levels a network has learned nothing to anneal by.
_JUDGING_ROWS = 2000
_POOLS: WeakKeyDictionary[ScoreModel, np.ndarray] = WeakKeyDictionary()


def can_anneal(model: ScoreModel) -> bool:
    sigmas = model.sigmas if isinstance(model, Network) else np.zeros(0)
    return len(sigmas) > 1 and bool((sigmas[:-1] <= MAX_LEVEL_RATIO * sigmas[1:]).all())


class Prior:
    """One score model, in the free coordinates of its support.

    Attributes
    ----------
    by_score : bool
        Whether it is followed by its score alone, as a noise-conditional energy is too.
    """

    def __init__(self, model: ScoreModel, backend: Backend) -> None:
        self.model, self.density, self.backend = model, model.conditional, backend
        self.space = Space(self.backend, self.density.block.support, self.density.block.width)
        self.network = model if isinstance(model, Network) else None
        self.by_score = not model.has_density or bool(self.network and len(self.network.sigmas) > 1)

    @property
    def is_trained(self) -> bool:
        return bool(self.network and self.network.trained)

    def describe(self, annealed: bool) -> str:
        """For the plan."""
        network, level = self.network, f"{self.sigma:.3g}, where it is best"
        if annealed and network and can_anneal(network):
            return f"a learned score, annealed from sigma {network.sigmas[0]:.3g} to {level}"
        kind = f"score at sigma {level}" if self.sigma else "score" if self.by_score else "density"
        source = "training rows" if network and network.data is not None else "own draws"
        return f"a learned {kind}, whose modes have the weights of its {source}"

    @cached_property
    def separated(self) -> bool:
        """Whether a density has modes that NUTS does not pass between."""
        return self._tempered.separated or self._tempered.needs_jumps()

    @cached_property
    def sigma(self) -> float:
        """The noise level whose score is closest to the training rows' own, by Hyvärinen's (2005) loss.

        Denoising weighs a level's error by sigma squared, so the score at the least level is mostly error. At a large
        one it is that of a blurred density.
        """
        network = self.network
        if not network or len(network.sigmas) < 2:
            return 0.0
        rng, step = np.random.default_rng(0), network.sigmas[-1] / 2
        x = rng.permutation(pool_of(network))[:_JUDGING_ROWS]
        signs = rng.choice([-1.0, 1.0], x.shape)
        points, score = np.stack([x, x + step * signs, x - step * signs]), self.backend.compile(self.score)

        def loss(sigma: float) -> float:
            here, ahead, behind = self.backend.on_numpy(score)(points, np.array([sigma]))
            return np.sum(here * here / 2 + signs * (ahead - behind) / (2 * step))

        return float(min(network.sigmas, key=loss))

    def score(self, x: Array, sigma: Array) -> Array:
        """Of rows with any batch shape, computed in the network's own precision."""
        assert self.network
        backend, like = self.backend, self.network.like
        rows = backend.array(backend.xp.reshape(x, (-1, x.shape[-1])), like)
        sigmas = backend.xp.broadcast_to(backend.array(sigma, like), rows.shape[:1])
        return backend.xp.reshape(backend.array(self.network.score_at(self.network.weights, rows, sigmas), x), x.shape)

    def draw(self, shape: tuple[int, int, int], sigma: float, rng: np.random.Generator) -> np.ndarray:
        """Free coordinates for (groups, particles, rows), with noise of the level `sigma`."""
        network = self.network
        if not network or not self._has_pool_of_its_own:
            self._tempered.rng = self._tempered.chains.rng = rng
            found = self._tempered.draw(shape[0], min(prod(shape[1:]), POOL_SIZE))[:, :, 0]
            return np.stack([_deal(each, shape[1:], rng) for each in found])
        x = np.stack([_deal(pool_of(network), shape[1:], rng) for _ in range(shape[0])])
        return x + sigma * rng.standard_normal(x.shape)

    def rows(self) -> np.ndarray:
        """Many rows from the prior, whose shares are its modes' weights."""
        network, rng = self.network, np.random.default_rng(0)
        if not network or not self._has_pool_of_its_own:
            return self.space.rows(self._tempered.draw(1, POOL_SIZE)[0])[:, 0]
        if network.data is not None:
            return network.data
        if len(network.sigmas) > 1:
            settings = Sampling("annealed", POOL_SIZE, 500, 1, False)
            return annealed_langevin(network, self.backend, settings, rng).positions[0, :, 0]
        raise ScoreMatchingError(
            "This network's training rows are not known, and without them neither are the weights of its modes. Train "
            "it with fit, or pass its data to load, or train a noise-conditional network."
        )

    @property
    def _has_pool_of_its_own(self) -> bool:
        """Training at one noise level leaves the weights of separated modes arbitrary, so its rows set them."""
        if self.by_score or not (self.network and self.is_trained):
            return self.by_score
        return self.network.data is not None or self.separated

    @cached_property
    def _tempered(self) -> TemperedChains:
        require_normalizable(self.density)
        # With a seed of its own, so that one prior always takes one route.
        return TemperedChains(self.density, self.backend, np.random.default_rng(0))


def pool_of(model: ScoreModel) -> np.ndarray:
    """`Prior.rows`, found once."""
    if model not in _POOLS:
        with model.host.isolated():
            _POOLS[model] = Prior(model, replace(model.host.backend, plan=Plan())).rows()
    return _POOLS[model]


def _deal(rows: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """For (particles, sets): each set takes every row about equally often, which adds less noise than free draws."""
    count, sets = shape
    rounds = -(-count // len(rows))
    index = [np.concatenate([rng.permutation(len(rows)) for _ in range(rounds)])[:count] for _ in range(sets)]
    return rows[np.transpose(index)]
