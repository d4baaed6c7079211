"""The summed loss of a model, and its derivatives in the unconstrained parameters."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Columns, gram_columns, hessian, symmetric
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.reduction import reduce_term
from sm_ppl.estimation.streaming import Passes
from sm_ppl.estimation.terms import Term
from sm_ppl.planning.checks import check_density, make_term
from sm_ppl.planning.smoothness import Smoothness, require_gradient
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import Conditional, density_of
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure
from sm_ppl.tracing.validation import require_finite_loss

MAX_PARAMETERS = 2000
MAX_GRADIENTS = 500_000_000


def require_all_rows(run: Run) -> None:
    for plate in run.of_kind("plate"):
        if plate.name not in run.program.held and len(plate.value) < plate.size:
            raise ScoreMatchingError(
                f"The plate '{plate.name}' is given {len(plate.value)} of its {plate.size} rows. Pass all of them."
            )


class Loss:
    """The sum over all scored rows, on fixed noise.

    Parameters
    ----------
    kept : list of ndarray, optional
        For each block, which of its rows to use.
    passes : Passes, optional
        All the rows, where the program is bound to a sample of them. Only the sandwich is taken over those.

    Attributes
    ----------
    units : list of ndarray
        For each term, the independent unit that each of its rows belongs to.
    plain : bool
        Whether the user chose no objective and no clusters, and all rows are at hand.
    """

    def __init__(
        self,
        program: Program,
        structure: Structure,
        objective: Any,
        clusters: Any,
        rng: np.random.Generator,
        kept: list[np.ndarray] | None = None,
        passes: Passes | None = None,
    ) -> None:
        self.program, self.structure, self.backend = program, structure, program.backend
        run, size = program.probe(0), len(program.start)
        if not size:
            raise ScoreMatchingError("The model has nothing to estimate. Give it a param site or a latent site.")
        require_all_rows(run)
        self.units = find_units(run, structure.blocks, clusters)
        if size > MAX_PARAMETERS or size * sum(map(len, self.units)) > MAX_GRADIENTS:
            raise ScoreMatchingError(
                f"The model has {size:,} parameters and {sum(map(len, self.units)):,} rows. Standard errors and "
                f"calibration take at most {MAX_PARAMETERS:,} parameters, and {MAX_GRADIENTS:,} rows times "
                "parameters. Train it with SVI and ScoreMatchingLoss."
            )
        self.clustered, self.plain = (
            clusters is not None,
            objective is None and clusters is None and not passes,
        )
        self.label = ", ".join(block.label for block in structure.blocks)
        self.terms: list[Term] = []
        self.smoothness: list[Smoothness] = []
        for index, block in enumerate(structure.blocks):
            term = make_term(run, block, objective, rng, passes.average(block) if passes else None)
            if kept is not None:
                term.count = term.count * self.backend.array(kept[index])
            features, smoothness = check_density(term, run, program.near(program.start, 0))
            self.terms.append(reduce_term(term, run, features))
            self.smoothness += smoothness
        self.passes = passes
        if passes:
            passes.terms = self.terms
        self.quadratic = all(term.objective.quadratic for term in self.terms)
        self._last_gram: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self._gradients: dict[bytes, np.ndarray] = {}
        self.cost = sum(term.cost for term in self.terms)
        both = self.backend.value_and_grad(lambda point: self.total(program.at(point)))
        self.value_and_grad = self.backend.on_numpy(self.backend.compile(both))
        require_gradient(self.label, self.value_and_grad, program.near(program.start, 0))

    @cached_property
    def densities(self) -> list[Conditional | None]:
        run = self.program.probe(0)
        return [density_of(run, block) for block in self.structure.blocks]

    def describe(self) -> str:
        return "; ".join(term.describe(self.passes.stream.rows if self.passes else None) for term in self.terms)

    def total(self, run: Run) -> Array:
        return sum(term.total(run) for term in self.terms)

    def features_at(self, point: Array, heed: Array = 1.0) -> Array:
        run = self.program.at(point)
        return self.backend.xp.concat([term.features(run, heed) for term in self.terms])

    def anchored(self, point: np.ndarray) -> Function:
        """The features of a run, as a linear function of its log density."""
        parts = [term.anchored(point) for term in self.terms]
        return lambda run: self.backend.xp.concat([features(run) for features in parts])

    def flat_gram(self, point: np.ndarray) -> np.ndarray:
        """`gram`, with the objective's curvature taken at a flat density."""
        return symmetric(self._gram(point, np.zeros(()))[0])

    def gram(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Gauss-Newton matrix F' F, where F is the Jacobian of the features, and the features."""
        if self._last_gram is None or not np.array_equal(self._last_gram[0], point):
            matrix, features = self._gram(point, np.ones(()))
            self._last_gram = point, symmetric(matrix), features
        return self._last_gram[1:]

    @cached_property
    def hessian(self) -> Function:
        width = max(term.x.shape[1] for term in self.terms)
        return hessian(self.backend, lambda point: self.total(self.program.at(point)), self.cost * width)

    def unit_gradients(self, point: np.ndarray, step: np.ndarray) -> np.ndarray:
        """The gradients of the independent units. As in the hosts, a row with scale 2 stands for two rows."""
        key = point.tobytes() + step.tobytes()
        if key not in self._gradients:
            found = {index: term.row_gradients(point, step) for index, term in enumerate(self.terms)}
            self._gradients = {key: self.by_unit(found)}
        return self._gradients[key]

    def by_unit(self, tables: dict[int, np.ndarray]) -> np.ndarray:
        """Add up some terms' tables, each with a row for each of the term's."""
        total = np.zeros((len(self._counted), next(iter(tables.values())).shape[1]))
        for index, table in tables.items():
            np.add.at(
                total,
                self.units[index],
                np.sqrt(self.backend.numpy(self.terms[index].count))[:, None] * table,
            )
        return total[self._counted]

    def leverage(self, point: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Each unit's own part of the Gauss-Newton curvature along its own direction."""
        total, position = np.zeros(len(self._counted)), np.cumsum(self._counted) - 1
        for term, units in zip(self.terms, self.units, strict=True):
            np.add.at(total, units, term.responses(point, directions[position[units]]))
        return total[self._counted]

    @cached_property
    def _counted(self) -> np.ndarray:
        counts = np.concatenate([self.backend.numpy(term.count) for term in self.terms])
        return np.bincount(np.concatenate(self.units), counts) > 0

    def explain_not_finite(self, point: np.ndarray) -> None:
        run = self.program.at(self.backend.array(point))
        for term in self.terms:
            term.require_finite(run)
            require_finite_loss(run, term.block, ~np.isfinite(term.row_gradients(point, 0 * point)).all(1))

    @cached_property
    def _gram(self) -> Columns:
        return gram_columns(self.backend, self.features_at, self.cost)


def find_units(run: Run, blocks: tuple[Block, ...], clusters: Any) -> list[np.ndarray]:
    """Blocks with the same rows are taken to describe the same units, which costs little if they do not."""
    shapes = [block.row_shape(run) for block in blocks]
    if clusters is None:
        sizes = {shape: int(np.prod(shape)) for shape in shapes}
        firsts = dict(zip(sizes, np.cumsum([0, *sizes.values()]), strict=False))
        return [firsts[shape] + np.arange(sizes[shape]) for shape in shapes]
    labels = run.program.backend.numpy(clusters)
    codes = pd.factorize(labels.ravel())[0].reshape(labels.shape)
    if (codes < 0).any() or any(shape[: max(codes.ndim, 1)] != codes.shape for shape in shapes):
        raise ScoreMatchingError(f"clusters= needs a label, not missing, for each row: shape {shapes[0]}.")
    return [np.repeat(codes.ravel(), int(np.prod(shape[codes.ndim :]))) for shape in shapes]
