"""One block's share of the loss: row by row, or reduced to a quadratic form."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.inference.linalg import BUDGET, Columns, square_root
from sm_ppl.models.blocks import Block
from sm_ppl.models.program import Program, Run
from sm_ppl.models.unnormalized import ExponentialFamilyBase
from sm_ppl.models.validation import require_finite_loss
from sm_ppl.objectives import Density, Objective


class Term:
    """The loss of a block on fixed data and noise.

    Attributes
    ----------
    cost : int
        About how many numbers one evaluation holds.
    """

    def __init__(self, run: Run, block: Block, objective: Objective, scale: Array, noise: Array) -> None:
        self.program, self.block, self.objective = run.program, block, objective
        self.backend, self.scale, self.noise = run.program.backend, scale, noise
        self.x, self.count = block.rows(run)
        self.cost = self.x.shape[0] * self.x.shape[1]

    def density(self, log_density: Function) -> Density:
        return Density(self.backend, self.block, log_density, self.scale)

    def losses(self, run: Run) -> Array:
        return self.objective.loss(self.density(self.block.log_density(run)), self.x, self.noise)

    def row_losses(self, run: Run) -> np.ndarray:
        return self.backend.numpy(self.backend.compile(lambda: self.losses(run))())

    def require_finite(self, run: Run) -> None:
        require_finite_loss(run, self.block, ~np.isfinite(self.row_losses(run)))

    def total(self, run: Run) -> Array:
        return self.backend.xp.sum(self.count * self.losses(run))

    def features(self, run: Run) -> Array:
        """A vector f, linear in the log density, such that the total is |f|^2 / 2 + linear terms."""
        return self.weigh(self._features(self.block.log_density(run)))

    def gaussian_features(self) -> Array:
        """`features` for independent Gaussians with the columns' means and scales."""
        xp = self.backend.xp
        return self.weigh(
            self._features(lambda x: -xp.square((x - xp.mean(self.x, axis=0)) / self.scale) / 2)
        )

    def weigh(self, features: Array) -> Array:
        xp = self.backend.xp
        return xp.reshape(xp.sqrt(self.count)[:, None] * features, (-1,))

    def row_gradients(self, point: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Each row's gradient at ``point + step``, had the log density been linear in the parameters."""
        return self._row_gradients(point, step)[0].T

    def _features(self, log_density: Function) -> Array:
        return self.objective.features(self.density(log_density), self.x, self.noise)

    @cached_property
    def _row_gradients(self) -> Columns:
        backend, program = self.backend, self.program

        def features(point: Array) -> Array:
            return self._features(self.block.log_density(program.at(point)))

        def linearized(point: Array, step: Array) -> tuple[Function, Array]:
            shift = backend.linearize(features, point)[1](step)
            losses, push = backend.linearize(
                lambda p: self.losses(program.at(p)) + backend.xp.sum(features(p) * shift, axis=-1), point
            )
            return push, losses

        return Columns(backend, linearized, self.cost * self.x.shape[1])


class FamilyTerm(Term):
    """An exponential family whose rows share their natural parameters. The data is reduced once."""

    def __init__(self, run: Run, block: Block, objective: Objective, scale: Array, noise: Array) -> None:
        super().__init__(run, block, objective, scale, noise)
        self.family = run.sites[block.parts[0].name].base
        size = self.cost = self.family.natural.shape[-1]
        gram, linear = np.zeros((size + 1, size + 1)), np.zeros(size + 1)
        features = self.backend.on_numpy(self.backend.compile(self._feature_matrix))
        for x, noise, count in self._chunks():
            matrix = (features(x, noise) * np.sqrt(count)[:, None]).reshape(size + 1, -1)
            losses, gradients = self._by_row(np.zeros(size), x, noise)
            gram += matrix @ matrix.T
            linear += count @ np.column_stack([gradients, losses])
        # With e = (natural, 1), the total is |root e|^2 / 2 + linear . e.
        linear -= np.append(gram[-1, :-1], gram[-1, -1] / 2)
        self.finite = bool(np.isfinite(gram).all() and np.isfinite(linear).all())
        self.root, self.linear = (
            self.backend.array(square_root(np.nan_to_num(gram))),
            self.backend.array(linear),
        )

    @staticmethod
    def applies(program: Program, block: Block, run: Run) -> bool:
        site = run.sites.get(block.parts[0].name)
        if block.factors or site is None or not isinstance(site.base, ExponentialFamilyBase):
            return False
        if (
            np.prod(site.base.natural.shape[:-1]) != 1
            or tuple(site.base.event_shape) != block.parts[0].event_shape
        ):
            return False
        backend, families = program.backend, (site.base, program.probe(1).sites[site.name].base)
        x = block.split(block.rows(run).x, (-1,))[site.name]
        natural = backend.array(np.random.default_rng(0).normal(size=site.base.natural.shape[-1]))
        # The statistics and the base measure may close over latents or covariates.
        with suppress(ScoreMatchingError), program.explaining("A few rows"):
            ours, theirs = (
                backend.numpy(backend.evaluate(f.log_density_at, x[-16:], natural)) for f in families
            )
            alone = backend.numpy(backend.evaluate(site.base.log_density_at, x[-1:], natural))
            return alone.shape == (1,) and np.array_equal(ours, theirs, equal_nan=True)
        return False

    def natural(self, run: Run) -> Array:
        return self.backend.array(run.sites[self.block.parts[0].name].base.natural).reshape(-1)

    def features(self, run: Run) -> Array:
        return self.root[:, :-1] @ self.natural(run) + self.root[:, -1]

    def gaussian_features(self) -> Array:
        return None

    def total(self, run: Run) -> Array:
        features = self.features(run)
        return features @ features / 2 + self.linear[:-1] @ self.natural(run) + self.linear[-1]

    def row_gradients(self, point: np.ndarray, step: np.ndarray) -> np.ndarray:
        jacobian, natural = self._natural_jacobian(point)
        at = natural + step @ jacobian
        return np.concatenate([self._by_row(at, x, noise)[1] @ jacobian.T for x, noise, _ in self._chunks()])[
            : len(self.x)
        ]

    @cached_property
    def _natural_jacobian(self) -> Columns:
        def linearized(point: Array) -> tuple[Function, Array]:
            return self.backend.linearize(lambda p: self.natural(self.program.at(p)), point)[::-1]

        return Columns(self.backend, linearized, self.cost)

    @cached_property
    def _by_row(self) -> Function:
        """The rows' losses and gradients. Giving each row its own copy of the parameters takes one pass."""

        def both(natural: Array, x: Array, noise: Array) -> tuple[Array, Array]:
            copies = self.backend.xp.broadcast_to(natural, (len(x), len(natural)))
            return self.backend.value_and_grad(lambda e: self.objective.loss(self._at(e), x, noise))(copies)

        return self.backend.on_numpy(self.backend.compile(both))

    def _feature_matrix(self, x: Array, noise: Array) -> Array:
        backend, xp = self.backend, self.backend.xp
        base, push = backend.linearize(
            lambda natural: self.objective.features(self._at(natural), x, noise),
            backend.array(np.zeros(self.cost)),
        )
        return xp.concat([backend.vmap(push)(backend.array(np.eye(self.cost))), base[None]])

    def _at(self, natural: Array) -> Density:
        name = self.block.parts[0].name
        return self.density(
            lambda x: self.backend.evaluate(
                self.family.log_density_at, self.block.split(x, (len(x),))[name], natural
            )
        )

    def _chunks(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Chunks of one size, so that they share a compilation. The rows that fill the last count zero."""
        x, noise, count = map(self.backend.numpy, (self.x, self.noise, self.count))
        pieces = -(-len(x) * max(self.cost, x.shape[1]) ** 2 // BUDGET)
        size = -(-len(x) // pieces)
        for first in range(0, len(x), size):
            index = np.arange(first, first + size)
            yield x[index % len(x)], noise[index % len(x)], count[index % len(x)] * (index < len(x))
