"""The moments of a pairwise family's loss, column by column.

A column's loss reads only its own conditional's few coefficients. So one pass for each of those gives what would
otherwise take a pass for each parameter.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, reduce
from itertools import product
from operator import add

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.densities.pairwise import Pairwise
from sm_ppl.estimation.terms import ModelTerm, Sample
from sm_ppl.objectives import Frozen
from sm_ppl.tracing.densities import Natural


class ByColumn:
    """For a term whose objective reads only conditionals. Each function takes the natural parameters and a sample."""

    def __init__(self, term: ModelTerm, family: Natural, structure: Pairwise) -> None:
        self.term, self.family, self.structure, self.backend = term, family, structure, term.backend

    def gram(self, natural: np.ndarray, flat: np.ndarray, sample: Sample) -> tuple[np.ndarray, float]:
        """As `EstimatingFunction.gram`, in the natural parameters."""
        blocks, squares = self._blocks(natural, flat, sample)
        size, places = self.family.size + 1, self.structure.places.T
        cells = places[:, :, None] * size + places[:, None]
        return np.bincount(cells.ravel(), blocks.ravel(), size**2).reshape(size, size)[:-1, :-1], float(squares)

    def gradients(self, natural: Array, sample: Sample) -> Array:
        """Of each row's loss."""
        xp, take, structure, x = self.backend.xp, self.backend.take, self.structure, sample.x
        coefficients = xp.stack([xp.broadcast_to(a, x.shape) for a in structure.coefficients(xp, natural, x)])
        slopes = self.backend.grad(lambda a: self.term.objective.loss(self._frozen(list(a), sample), x, sample.noise))(
            coefficients
        )
        # Rows go on the last axis, where picking a column copies a run of memory.
        left, paired = (
            xp.concat([each.T for each in slopes]),
            [structure.weight * each.T for each in structure.paired(x)],
        )
        right = xp.concat([*paired, xp.ones_like(sample.count)[None] / (2 * len(paired))])
        gradients: Array = reduce(add, (take(left, a, 0) * take(right, b, 0) for a, b in self._factors(len(right) - 1)))
        return gradients.T

    def _factors(self, paired: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A coupling has a slope times a statistic from each end. Any other parameter has an equal share in each."""
        structure, columns = self.structure, self.structure.places.shape[1]
        (i, j), singles = np.triu_indices(columns, 1), structure.singles * columns
        places = np.r_[structure.places[: structure.singles].ravel(), structure.places[structure.singles + i, j]]
        for first, (a, b) in product(range(0, paired, columns), [(i, j), (j, i)]):
            left, right = np.r_[:singles, singles + first + a], np.r_[np.full(singles, paired), first + b]
            yield left[np.argsort(places)], right[np.argsort(places)]

    def _frozen(self, coefficients: list[Array], sample: Sample) -> Frozen:
        frozen = self.term.frozen(None, sample)
        return replace(frozen, conditionals=lambda _: lambda values: self.structure.conditionals(coefficients, values))

    @cached_property
    def _blocks(self) -> Function:
        term, structure, xp = self.term, self.structure, self.backend.xp

        def blocks(natural: Array, flat: Array, sample: Sample) -> tuple[Array, Array]:
            (rows, columns), coefficients = sample.x.shape, structure.coefficients(xp, natural, sample.x)
            raw = term.objective.features(self._frozen(coefficients, sample), sample.x, sample.noise)

            def whitened(features: Array) -> Array:
                """Of shape (features of a column, columns, rows)."""
                found = xp.sqrt(sample.count)[:, None] * term.whitened(features, sample, (1 - flat) * raw)
                return xp.permute_dims(found.reshape(rows, columns, -1), (2, 1, 0))

            def block(a: int, b: int) -> Array:
                """For each column, that of the parameters behind two coefficients, as one product over the rows."""
                curvature: Array = sum(one * other for one, other in zip(slopes[a], slopes[b], strict=True))
                product = (curvature[:, None] * regressors[a]).reshape(-1, rows) @ regressors[b].T
                return product.reshape(columns, len(regressors[a]), -1)

            units = (self._frozen(unit, sample) for unit in np.eye(len(coefficients)).tolist())
            slopes = [whitened(term.objective.features(unit, sample.x, sample.noise)) for unit in units]
            regressors = [xp.ones_like(sample.count)[None]] * structure.singles
            regressors += [structure.weight * each.T for each in structure.paired(sample.x)]
            # Each single statistic has a parameter to itself, and the paired ones share the couplings.
            groups = [*([a] for a in range(structure.singles)), list(range(structure.singles, len(slopes)))]
            upper = {(a, b): block(a, b) for a in range(len(slopes)) for b in range(a, len(slopes))}
            found = {**{(b, a): each.mT for (a, b), each in upper.items()}, **upper}
            matrix = [[sum(found[a, b] for a in left for b in right) for right in groups] for left in groups]
            return xp.concat([xp.concat(row, axis=2) for row in matrix], axis=1), xp.sum(whitened(raw) ** 2)

        return self.backend.on_numpy(self.backend.compile(blocks))
