"""The local terms of an objective: a loss for each row, and its derivatives in the parameters."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Columns, gram_columns
from sm_ppl.densities.base import Context, Density, Layout
from sm_ppl.errors import listed
from sm_ppl.objectives import Denoising, Frozen, Objective
from sm_ppl.supports import Scales
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.densities import ModelDensity
from sm_ppl.tracing.program import Run


class Sample(NamedTuple):
    """One batch of a density's rows.

    Attributes
    ----------
    count : array
        How many times each row counts: zero if it is masked or is padding.
    noise : array
        Standard normal, for an objective that needs it.
    """

    x: Array
    count: Array
    noise: Array
    covariates: dict[str, Array]


def describe(objective: Objective | str, layout: Layout, rows: int) -> str:
    smoothed = ", targeting their density smoothed by that noise" if isinstance(objective, Denoising) else ""
    return f"{objective} on {rows} rows of {listed([part.name for part in layout.parts])}{smoothed}"


class Term:
    """An objective applied to a density."""

    def __init__(self, density: Density, objective: Objective, scales: Scales) -> None:
        self.density, self.objective, self.scales, self.backend = density, objective, scales, density.backend

    def frozen(self, params: Any, sample: Sample, density: Density | None = None) -> Frozen:
        scales = self.scales.map(lambda values: self.backend.array(values, sample.x))
        return Frozen.of(density or self.density, params, Context(sample.covariates), scales)

    def losses(self, params: Any, sample: Sample) -> Array:
        return self.objective.loss(self.frozen(params, sample), sample.x, sample.noise)

    def total(self, params: Any, sample: Sample) -> Array:
        return self.backend.xp.sum(sample.count * self.losses(params, sample))


class ModelTerm(Term):
    """The term of a model's block, whose parameters are a `Run`.

    Attributes
    ----------
    sample : Sample
        The rows that the program holds: all of them, or the pilot sample of long data.
    cost : int
        About how many numbers one evaluation holds.
    """

    def __init__(self, run: Run, block: Block, objective: Objective, scales: Scales, sample: Sample) -> None:
        super().__init__(ModelDensity(run, block), objective, scales)
        self.run, self.program, self.block, self.sample = run, run.program, block, sample
        self.cost = len(sample.x) * block.width * (1 if objective.quadratic else block.width)

    @property
    def rows(self) -> float:
        """How many rows `sample` stands for."""
        return float(self.backend.numpy(self.sample.count).sum())

    def at(self, point: Array, sample: Sample) -> Run:
        return self.program.with_arrays(sample.covariates).at(point)

    def raw_features(self, run: Run, sample: Sample) -> Array:
        return self.objective.features(self.frozen(run, sample), sample.x, sample.noise)

    def whitened(self, raw: Array, sample: Sample, at: Array) -> Array:
        """Raw features, times a root of the objective's curvature at the raw features `at`."""
        return self.objective.whiten(self.frozen(None, sample), sample.x, raw, self.backend.stop_gradient(at))

    def weighted(self, features: Array, sample: Sample) -> Array:
        return (self.backend.xp.sqrt(sample.count)[:, None] * features).reshape(-1)

    def features(self, run: Run, sample: Sample, flat: Array = 0.0) -> Array:
        """A vector whose Jacobian F gives the total's Gauss-Newton matrix, F' F.

        With `flat` one, the objective's curvature is that at a flat density, and not at this one.
        """
        raw = self.raw_features(run, sample)
        return self.weighted(self.whitened(raw, sample, (1 - flat) * raw), sample)

    def gram(self, point: np.ndarray, flat: np.ndarray, sample: Sample) -> tuple[np.ndarray, float]:
        """F' F, and the squared norm of `features`."""
        return self._gram_columns(point, flat, sample)

    def anchored(self, point: np.ndarray) -> Function:
        """`features` of a run with the curvature at `point`, which makes them linear in the log density."""
        backend, sample = self.backend, self.sample
        if self.objective.quadratic:
            return lambda run: self.features(run, sample)
        at = backend.compile(lambda point: self.raw_features(self.program.at(point), sample))(backend.array(point))
        return lambda run: self.weighted(self.whitened(self.raw_features(run, sample), sample, at), sample)

    def gaussian_features(self) -> Array:
        """`features` for independent Gaussians where the data lies, or None if they are no guide."""
        if not (self.objective.quadratic and self.block.support.unbounded):
            return None
        sample, (centre, spread, _) = self.sample, self.scales.map(self.backend.array)
        gaussian = replace(self.frozen(None, sample), log_density=lambda x: -(((x - centre) / spread) ** 2) / 2)
        return self.backend.compile(
            lambda: self.weighted(self.objective.features(gaussian, sample.x, sample.noise), sample)
        )()

    def row_losses(self, run: Run) -> np.ndarray:
        return self.backend.numpy(self.backend.compile(lambda: self.losses(run, self.sample))())

    def row_gradients(self, point: np.ndarray, step: np.ndarray, sample: Sample) -> np.ndarray:
        """Each row's gradient at ``point + step``, had the log density been linear in the parameters."""
        return self._row_gradients(point, step, sample)[0].T

    def row_curvatures(self, point: np.ndarray, directions: np.ndarray, sample: Sample) -> np.ndarray:
        """Each row's own Gauss-Newton curvature, along that row's own direction."""
        change = 0.0
        for place, columns, _ in self.feature_jacobian.batches(point, sample):
            change = change + np.einsum("prk,rp->rk", columns, directions[:, place])
        return np.square(change).sum(1)

    @cached_property
    def feature_jacobian(self) -> Columns:
        def linearized(point: Array, sample: Sample) -> tuple[Function, Array]:
            return self.backend.linearize(lambda p: self._row_features(self.at(p, sample), sample), point)[::-1]

        return Columns(self.backend, linearized, len(self.sample.x) * self.block.width**2)

    @cached_property
    def _gram_columns(self) -> Columns:
        return gram_columns(
            self.backend, lambda point, flat, sample: self.features(self.at(point, sample), sample, flat), self.cost
        )

    def _row_features(self, run: Run, sample: Sample) -> Array:
        raw = self.raw_features(run, sample)
        return self.whitened(raw, sample, raw)

    @cached_property
    def _row_gradients(self) -> Columns:
        backend = self.backend

        def linearized(point: Array, step: Array, sample: Sample) -> tuple[Function, Array]:
            shift = backend.linearize(lambda p: self._row_features(self.at(p, sample), sample), point)[1](step)

            def shifted(point: Array) -> Array:
                run = self.at(point, sample)
                return self.losses(run, sample) + backend.xp.sum(self._row_features(run, sample) * shift, axis=-1)

            return backend.linearize(shifted, point)[::-1]

        return Columns(backend, linearized, len(self.sample.x) * self.block.width**2)
