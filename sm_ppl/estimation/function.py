"""A model's estimating function: the gradient of its terms, summed over the data."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import hessian, over_points, symmetric
from sm_ppl.estimation.dependence import Dependence, Units
from sm_ppl.estimation.linear import LinearTerm, QuadraticTerm
from sm_ppl.estimation.meat import Meat
from sm_ppl.estimation.reading import Reader, Samples
from sm_ppl.estimation.terms import ModelTerm, describe
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.validation import require_finite_loss


class Gram(NamedTuple):
    """The Gauss-Newton matrix F' F, where F is the Jacobian of the features, and the features' squared norm."""

    matrix: np.ndarray
    size: float


class EstimatingFunction:
    """The moments of a model's terms at an unconstrained point. Each is compiled for one batch and folded over all.

    Attributes
    ----------
    pilot : EstimatingFunction
        That of the rows which the program holds. It is this one, unless the data is long.
    absorbed : bool
        Whether every term stands for all its rows, so that totals need no pass over them.
    """

    def __init__(self, terms: Sequence[ModelTerm], reader: Reader, dependence: Dependence) -> None:
        self.terms, self.reader, self.dependence, self.pilot = terms, reader, dependence, self
        self.program, self.backend = reader.run.program, reader.backend
        self.label = ", ".join(term.block.label for term in terms) or "The model"
        self.quadratic = all(term.objective.quadratic for term in terms)
        self.absorbed = all(isinstance(term, QuadraticTerm) for term in terms)
        self.cost = sum(term.cost for term in terms) or 1
        backend, width = self.backend, max((term.block.width for term in terms), default=1)

        def total(point: Array, batch: Samples) -> Array:
            return self.total(terms[0].at(point, batch[0]), batch)

        self._value_and_grad = backend.on_numpy(backend.compile(backend.value_and_grad(total)))
        self._hessian = hessian(backend, total, self.cost * width)
        self._last_gram: tuple[bytes, Gram] | None = None

    def over(self, reader: Reader, dependence: Dependence) -> "EstimatingFunction":
        """The function of all the rows that this is the pilot of."""
        if self.absorbed:
            whole = EstimatingFunction(
                [_absorbing(self.terms, index, reader) for index in range(len(self.terms))], reader, dependence
            )
        else:
            whole = copy(self)
            whole.reader, whole.dependence, whole._last_gram = reader, dependence, None
        whole.pilot = self
        return whole

    @cached_property
    def rows(self) -> list[float]:
        """How many rows each term stands for."""
        return self.reader.fold(lambda batch, _: [self.backend.numpy(sample.count).sum() for sample in batch])

    @cached_property
    def affine(self) -> bool:
        """Whether every term's features are proved to be affine in the unconstrained point."""
        terms = [term for term in self.terms if isinstance(term, LinearTerm)]
        if len(terms) < len(self.terms):
            return False
        point = self.backend.array(self.program.near(self.program.start, 0))
        return all(self.backend.has_degree(term.natural_at, point, 1) for term in terms)

    @cached_property
    def description(self) -> str:
        counted = zip(self.terms, self.reader.counted(), strict=True)
        return "; ".join(describe(term.objective, term.block, rows) for term, rows in counted)

    def total(self, run: Run, batch: Samples) -> Array:
        return sum(term.total(run, sample) for term, sample in zip(self.terms, batch, strict=True))

    def features(self, point: Array, flat: Array, batch: Samples) -> Array:
        run = self.terms[0].at(point, batch[0])
        return self.backend.xp.concat(
            [term.features(run, each, flat) for term, each in zip(self.terms, batch, strict=True)]
        )

    def anchored(self, point: np.ndarray) -> Function:
        """The held rows' features for a run, as a linear function of its log density."""
        parts = [term.anchored(point) for term in self.terms]
        return lambda run: self.backend.xp.concat([features(run) for features in parts])

    @cached_property
    def values(self) -> Function:
        """The loss of the held rows, at each row of a matrix."""
        return over_points(self.backend, lambda point: self.total(self.program.at(point), self.reader.held), self.cost)

    def value_and_grad(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = self._fold(lambda batch: self._value_and_grad(point, batch))
        return value, gradient

    def hessian(self, point: np.ndarray) -> np.ndarray:
        if all(term.objective.canonical for term in self.terms) and self.pilot.affine:
            return self.gram(point).matrix
        return self._fold(lambda batch: [self._hessian(point, batch)])[0]

    def gram(self, point: np.ndarray, flat: bool = False) -> Gram:
        """With `flat`, the objective's curvature is taken at a flat density."""
        key = np.append(point, flat).tobytes()
        if self._last_gram is None or self._last_gram[0] != key:

            def of_batch(batch: Samples) -> list[Any]:
                each = zip(self.terms, batch, strict=True)
                found = [term.gram(point, np.array(float(flat)), sample) for term, sample in each]
                return list(map(sum, zip(*found, strict=True)))

            matrix, size = self._fold(of_batch)
            self._last_gram = key, Gram(symmetric(matrix), float(size))
        return self._last_gram[1]

    def gradients(self, units: Units, point: np.ndarray, step: np.ndarray | None = None) -> np.ndarray:
        """Each unit's gradient, as `ModelTerm.row_gradients` defines it."""
        shift = np.zeros(len(point)) if step is None else step + 0.0

        def per_row(batch: Samples, _: Any) -> list[np.ndarray]:
            return [term.row_gradients(point, shift, sample) for term, sample in zip(self.terms, batch, strict=True)]

        return units.remembered("gradients", np.append(point, shift), lambda: units.total(per_row, 0.5))

    def meat(self, point: np.ndarray, root: np.ndarray, centre: np.ndarray, method: str) -> Meat | None:
        """At ``point + root @ centre``, in the coordinates that `root` maps to the parameters."""

        def gradients(units: Units) -> np.ndarray:
            return self.gradients(units, point, root @ centre) @ root

        def leverages(units: Units) -> np.ndarray:
            """Each unit's own share of the Gauss-Newton curvature along its own gradient."""
            own = gradients(units)
            directions = own / np.maximum(np.linalg.norm(own, axis=1, keepdims=True), 1e-150) @ root.T

            def per_row(batch: Samples, members: list[np.ndarray]) -> list[np.ndarray]:
                each = zip(self.terms, members, batch, strict=True)
                return [term.row_curvatures(point, directions[codes], sample)[:, None] for term, codes, sample in each]

            return units.remembered("leverages", np.append(point, centre), lambda: units.total(per_row, 1)[:, 0])

        found = self.dependence.meat(gradients, leverages, method)
        return found or self.dependence.simulated(self.terms, point, root, method)

    def require_finite(self, point: np.ndarray) -> None:
        """Name the held rows whose loss or gradient is not finite."""
        run = self.program.at(self.backend.array(point))
        for term in self.terms:
            require_finite_loss(run, term.block, ~np.isfinite(term.row_losses(run)))
            gradients = term.row_gradients(point, 0 * point, term.sample)
            require_finite_loss(run, term.block, ~np.isfinite(gradients).all(1))

    def _fold(self, moments: Callable[[Samples], Sequence[Any]]) -> Sequence[Any]:
        return moments(self.reader.held) if self.absorbed else self.reader.fold(lambda batch, _: moments(batch))


def _absorbing(terms: Sequence[Any], index: int, reader: Reader) -> QuadraticTerm:
    term = copy(terms[index])
    if not term.absorb(*reader.fold(lambda batch, _: term.plain.moments(batch[index]))).finite:
        raise Failed(Shortcut.BATCHES, "the loss of some rows is not finite")
    return term
