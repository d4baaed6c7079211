"""One block's share of the loss, row by row."""

from functools import cached_property

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Columns
from sm_ppl.errors import listed
from sm_ppl.objectives import Denoising, Density, Objective
from sm_ppl.supports import Scales
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.validation import require_finite_loss


def describe(objective: Objective, rows: int, names: list[str]) -> str:
    smoothed = ", targeting their density smoothed by that noise" if isinstance(objective, Denoising) else ""
    return f"{objective} on {rows} rows of {listed(names)}{smoothed}"


class Term:
    """The loss of a block on fixed data and noise.

    Attributes
    ----------
    cost : int
        About how many numbers one evaluation holds.
    """

    def __init__(self, run: Run, block: Block, objective: Objective, scales: Scales, noise: Array) -> None:
        self.program, self.block, self.objective, self.backend = (
            run.program,
            block,
            objective,
            run.program.backend,
        )
        self.x, self.count = block.rows(run)
        self.scales, self.noise = scales, noise
        self.cost = len(self.x) * block.width * (1 if objective.quadratic else block.width)

    @property
    def rows(self) -> float:
        """How many rows the data stands for."""
        return float(self.backend.numpy(self.count).sum())

    def describe(self, rows: int | None = None) -> str:
        rows = rows or int(np.count_nonzero(self.backend.numpy(self.count)))
        return describe(self.objective, rows, [part.name for part in self.block.parts])

    def density(self, log_density: Function) -> Density:
        scales = self.scales.map(lambda values: self.backend.array(values, self.x))
        return Density(self.backend, self.block, self.block.support, log_density, scales)

    def losses(self, run: Run) -> Array:
        return self.objective.loss(self.density(self.block.log_density(run)), self.x, self.noise)

    def total(self, run: Run) -> Array:
        return self.backend.xp.sum(self.count * self.losses(run))

    def raw_features(self, run: Run) -> Array:
        return self.objective.features(self.density(self.block.log_density(run)), self.x, self.noise)

    def whiten(self, raw: Array, at: Array) -> Array:
        return self.objective.whiten(self.density(lambda x: x), self.x, raw, at)

    def weigh(self, features: Array) -> Array:
        return (self.backend.xp.sqrt(self.count)[:, None] * features).reshape(-1)

    def features(self, run: Run, heed: Array = 1.0) -> Array:
        """A vector whose Jacobian F gives the total's Gauss-Newton matrix, F' F.

        With `heed` zero the objective's curvature is that at a flat density, and not at this one.
        """
        raw = self.raw_features(run)
        return self.weigh(self.whiten(raw, heed * self.backend.stop_gradient(raw)))

    def anchored(self, point: np.ndarray) -> Function:
        """`features` with the curvature at `point`, which makes them linear in the log density."""
        if self.objective.quadratic:
            return self.features
        at = self.backend.compile(lambda point: self.raw_features(self.program.at(point)))(self.backend.array(point))
        return lambda run: self.weigh(self.whiten(self.raw_features(run), at))

    def gaussian_features(self) -> Array:
        """`features` for independent Gaussians where the data lies, or None if they are no guide."""
        if not (self.objective.quadratic and self.block.support.unbounded):
            return None
        centre, spread, _ = self.scales.map(self.backend.array)
        density = self.density(lambda x: -(((x - centre) / spread) ** 2) / 2)
        return self.backend.compile(lambda: self.weigh(self.objective.features(density, self.x, self.noise)))()

    def row_losses(self, run: Run) -> np.ndarray:
        return self.backend.numpy(self.backend.compile(lambda: self.losses(run))())

    def require_finite(self, run: Run) -> None:
        require_finite_loss(run, self.block, ~np.isfinite(self.row_losses(run)))

    def row_gradients(self, point: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Each row's gradient at ``point + step``, had the log density been linear in the parameters."""
        return self._row_gradients(point, step)[0].T

    def responses(self, point: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The squared change of each row's features along that row's own direction."""
        total = 0.0
        for place, columns, _ in self._feature_columns.batches(point):
            total = total + np.einsum("prk,rp->rk", columns, directions[:, place])
        return self.backend.numpy(self.count) * np.square(total).sum(1)

    def reach(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each parameter, about how many rows' scores it moves, and how many rows' densities."""
        count, backend = self.backend.numpy(self.count), self.backend
        others = backend.array(np.random.default_rng(0).permutation(backend.numpy(self.x)))

        def contrast(point: Array) -> Array:
            log_density = self.block.log_density(self.program.at(point))
            return log_density(self.x) - log_density(others)

        def rows(sizes: np.ndarray) -> np.ndarray:
            shares = count * sizes / np.maximum((count * sizes).max(1, keepdims=True), 1e-300)
            return shares.sum(1) ** 2 / np.maximum(np.square(shares).sum(1), 1)

        scores, totals = [], []
        for _, columns, features in self._feature_columns.batches(point):
            scores.append(rows(np.square(columns).sum(2)))
            totals.append(np.square(columns).sum((1, 2)) / max(np.square(features).sum(), 1e-300))
        levels = Columns(backend, lambda p: backend.linearize(contrast, p)[::-1], self.cost)(point)[0]
        # Rounding is all that is left of a change that cancels.
        levels = np.square(np.nan_to_num(levels) * (np.abs(levels) > 1e-12))
        return np.concatenate(scores) * (np.concatenate(totals) > 1e-20 * levels.mean(1)), rows(levels)

    def _row_features(self, point: Array) -> Array:
        raw = self.raw_features(self.program.at(point))
        return self.whiten(raw, self.backend.stop_gradient(raw))

    @cached_property
    def _feature_columns(self) -> Columns:
        cost = len(self.x) * self.block.width**2
        return Columns(self.backend, lambda point: self.backend.linearize(self._row_features, point)[::-1], cost)

    @cached_property
    def _row_gradients(self) -> Columns:
        backend, program, features = self.backend, self.program, self._row_features

        def linearized(point: Array, step: Array) -> tuple[Function, Array]:
            shift = backend.linearize(features, point)[1](step)
            return backend.linearize(
                lambda p: self.losses(program.at(p)) + backend.xp.sum(features(p) * shift, axis=-1), point
            )[::-1]

        return Columns(backend, linearized, len(self.x) * self.block.width**2)
