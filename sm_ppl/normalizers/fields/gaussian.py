"""The mass of a Gaussian field whose precision and slope are combinations of a few fixed ones."""

import numpy as np
from scipy import linalg, sparse

from sm_ppl.backends import Array, Unsupported
from sm_ppl.backends.linalg import square_root
from sm_ppl.samplers.fields.chains import FieldChains
from sm_ppl.samplers.fields.gaussian import LONG_STEP, MAX_FACTORED, Quadratic, factorize, precision
from sm_ppl.samplers.fields.target import POINT
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.tracing.program import Run

MAX_PENCIL, MAX_DENSE = 2500, 150
"""The most nodes with two matrices, which are diagonalized together, and with more, which are factorized each time."""

MAX_RANK = 40
"""Of the precisions and the slopes together. Each costs an evaluation of the density."""

_TOLERANCES = 1e-7, 1e-9
"""The share of a slope, and of a precision, that is taken for rounding."""

_MAX_ERROR = 0.02
"""In the log mass."""


class GaussianMass:
    """log Z less the log density at the chains' data, up to a constant. Their anchors stay at that data.

    The spans are found from random points around `point`, where the field is proper, and `verify` confirms them. It
    raises `Unsupported` where they are too large.
    """

    def __init__(self, chains: FieldChains, point: np.ndarray, rng: np.random.Generator) -> None:
        self.target, self.backend, graph = chains.target, chains.target.backend, chains.target.graph
        assert graph is not None
        self.free = free = np.flatnonzero(~chains.frozen[:, 0])
        self._used = np.r_[~chains.frozen[:, 0], ~(chains.frozen[graph.first, 0] | chains.frozen[graph.second, 0])]
        self._point, (self.slopes, self.entries) = point, self._spans(point, rng)
        matrices = [precision(graph, each)[free][:, free] for each in self._embedded(self.entries)]
        own = self._coefficients(point[None])[1][0] @ self.entries.T
        proper, count = sum(a * matrix for a, matrix in zip(own, matrices, strict=True)), len(matrices)
        array, self.multiplicity, self.matrices = self.backend.array, 1.0, None
        if count == 1:
            factor = factorize(proper, np.arange(len(free)))
            loadings = (
                square_root(self.slopes @ factor.solve(self.slopes.T)).T if len(self.slopes) else np.zeros((0, 1))
            )
            eigenvalues, self.multiplicity = np.full((1, loadings.shape[1]), 1 / own[0]), len(free) / loadings.shape[1]
            self.source = "as a multiple of one precision matrix"
        elif count == 2 and len(free) <= MAX_PENCIL:
            eigenvalues, loadings = _pencil(matrices, own, proper, self.slopes)
            self.source = "from the eigenvalues of two precision matrices"
        elif len(free) <= MAX_DENSE:
            eigenvalues, loadings = np.zeros((0, 0)), self.slopes
            self.matrices = array(np.array([matrix.toarray().ravel() for matrix in matrices]))
            self.source = "by a dense factorization"
        else:
            raise Unsupported(f"its precision combines {count} matrices of {len(free):,} nodes")
        self.eigenvalues, self.loadings = array(eigenvalues), array(loadings)
        # The log densities of as many states give the coordinates of both.
        steps, design = self._probes(matrices, point, rng)
        states = np.repeat(self.target.data[None], len(steps) + 1, 0)
        states[1:, free, 0] += steps
        self._states, self._solve = array(states), array(np.linalg.inv(design))

    def __call__(self, run: Run) -> tuple[Array, Array]:
        """The mass, and the log density at the data."""
        backend, xp, size = self.backend, self.backend.xp, len(self.slopes)
        values = backend.vmap(lambda x: self.target.log_density(run, x))(self._states)
        coordinates = self._solve @ (values[1:] - values[0])
        slope = coordinates[:size] @ self.loadings if size else 0 * coordinates[0]
        if self.matrices is None:
            precisions = coordinates[size:] @ self.eigenvalues
            return xp.sum(slope * slope / precisions - self.multiplicity * xp.log(precisions)) / 2, values[0]
        matrix = (coordinates[size:] @ self.matrices).reshape((len(self.free),) * 2)
        factor, whitened = backend.whiten(matrix, slope + 0 * matrix[0])
        diagonal = xp.sum(factor * backend.array(np.eye(len(self.free))), axis=-1)
        return xp.sum(whitened * whitened / 2 - xp.log(diagonal)), values[0]

    def log_normalizer(self, run: Run) -> Array:
        return sum(self(run))

    def verify(self, points: np.ndarray) -> None:
        """Against a factorization of the precision itself, at those of the points where it is positive."""
        target, graph, gaps = self.target, self.target.graph, []
        assert graph is not None
        points = np.r_[[self._point], points[:: 1 + len(points) * len(self.free) // MAX_FACTORED]]
        found = target.mapped(lambda context: self(target.run_of(context))[0])({POINT: points})
        for ours, (slope, entries) in zip(found, Quadratic.at(target, {POINT: points}), strict=True):
            if factor := factorize(precision(graph, entries), self.free):
                plain = (slope[self.free] @ factor.solve(slope[self.free]) - np.log(factor.U.diagonal()).sum()) / 2
                gaps.append((ours - plain, 1e-7 * abs(plain)))
        if not all(abs(gap - gaps[0][0]) < _MAX_ERROR + rounding + gaps[0][1] for gap, rounding in gaps):
            raise Failed(Shortcut.SPAN, "it differed from the plain model at the answer")
        self.backend.plan.note(Shortcut.SPAN, "verified against the plain model at the answer")

    def _coefficients(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The free nodes' slopes and entries at each point."""
        slopes, entries = map(np.array, zip(*Quadratic.at(self.target, {POINT: points}), strict=True))
        slopes, entries = slopes[:, self.free], entries[:, self._used]
        size = np.linalg.norm(entries, axis=1, keepdims=True)
        # A slope far below the precision times the data's spread is rounding.
        least = 1e-3 * size * self.target.spread
        return slopes / np.maximum(np.linalg.norm(slopes, axis=1, keepdims=True), least), entries / size

    def _spans(self, point: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Orthonormal rows."""
        for count in (8, MAX_RANK + 4):
            tables = self._coefficients(point + rng.standard_normal((count, len(point))))
            finite = np.isfinite(np.concatenate(tables, 1)).all(1)
            found = [np.linalg.svd(table[finite], full_matrices=False)[1:] for table in tables]
            spans = [vectors[values > least] for (values, vectors), least in zip(found, _TOLERANCES, strict=True)]
            if max(map(len, spans)) <= finite.sum() - 3 and sum(map(len, spans)) <= MAX_RANK:
                return spans
        raise Unsupported(f"its precision and its mean have more than {MAX_RANK} free parts")

    def _probes(
        self, matrices: list[sparse.csc_array], point: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Steps from the data that tell the coordinates apart, and what each coordinate adds to their log densities."""
        unit = Quadratic.at(self.target, {POINT: point[None]})[0].entries[self.free] ** -0.5
        noise = rng.standard_normal((2 * len(matrices) + 2, len(self.free)))
        along = self.slopes * np.sqrt(len(self.free))
        steps = LONG_STEP * unit * np.r_[noise, 1 + noise / 4, along, -along]
        design = np.c_[steps @ self.slopes.T, np.array([-(steps @ each * steps).sum(1) / 2 for each in matrices]).T]
        chosen = linalg.qr((design / np.linalg.norm(design, axis=0)).T, mode="r", pivoting=True)[1][: design.shape[1]]
        return steps[chosen], design[chosen]

    def _embedded(self, entries: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(entries), len(self._used)))
        whole[:, self._used] = entries
        return whole


def _pencil(
    matrices: list[sparse.csc_array], own: np.ndarray, proper: sparse.csc_array, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each matrix's diagonal and the slopes, in a basis that makes `proper`, their combination `own`, the identity."""
    across = np.array([-own[1], own[0]])
    other = (across[0] * matrices[0] + across[1] * matrices[1]).toarray()
    if len(slopes):
        values, vectors = linalg.eigh(other, proper.toarray())
    else:
        values, vectors = linalg.eigvalsh(other, proper.toarray()), np.zeros((len(other), 0))
    return np.linalg.solve([own, across], [np.ones(len(values)), values]), slopes @ vectors
