"""A model's terms, once its data and its densities have passed the checks that need no estimate."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import BUDGET
from sm_ppl.data.batches import BATCH_ROWS, Data
from sm_ppl.densities.base import Layout
from sm_ppl.errors import ScoreMatchingError, Unscorable
from sm_ppl.estimation.dependence import Independent
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.reading import Reader, Samples
from sm_ppl.estimation.terms import ModelTerm
from sm_ppl.objectives import Denoising, DiscreteFisher, choose_objective
from sm_ppl.objectives.weights import require_enough_weight
from sm_ppl.planning.edges import require_no_pile
from sm_ppl.planning.options import Options, generator
from sm_ppl.planning.smoothness import Smoothness, require_gradient
from sm_ppl.shortcuts import agree
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.fields import Nodes
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure
from sm_ppl.tracing.validation import require_finite_loss, require_radians, require_valid_rows

_MANY_NODES = 100_000
"""Among so many, one shuffle shows any way in which a field's terms, which are all alike, read other nodes."""


def make_terms(
    run: Run, structure: Structure, options: Options, data: Data, kept: Sequence[np.ndarray] | None = None
) -> tuple[list[ModelTerm], Reader]:
    """A term for each block, whose rows are valid and whose scales come from all of them."""
    backend, blocks = run.program.backend, structure.blocks
    objectives = [choose_objective(options.objective, block) for block in blocks]
    for block, objective in zip(blocks, objectives, strict=True):
        require_valid_rows(run, block)
        if structure.dependent and isinstance(getattr(objective, "smooth", objective), Denoising):
            raise ScoreMatchingError(f"{block.label} is a field, where {objective} is not valid. Use the default.")
        own = [
            getattr(each, name, None)
            for each in (objective, getattr(objective, "smooth", None))
            for name in ("weight", "target_score")
        ]
        if block.frame and (
            any(map(callable, own)) or isinstance(getattr(objective, "stepped", objective), Denoising | DiscreteFisher)
        ):
            raise ScoreMatchingError(
                f"{block.label} has bounds that vary, where {objective} is not valid. Use the default."
            )
    seed = int(generator(None).integers(2**31)) if options.seed is None else options.seed
    reader, terms = Reader(run, blocks, objectives, data, seed, kept), []
    if data.rows:
        reader.fold(partial(_require_valid_batch, reader))
    for index, (block, objective) in enumerate(zip(blocks, objectives, strict=True)):
        x = _typical_rows(run, block)
        # Noise gives even a constant column a density.
        require_variation(block, x, isinstance(objective, Denoising) and x.shape[1] > 1)
        require_radians(block, x)
        atoms = block.censored or any(run.sites[name].inflated for name in block.terms)
        # A weight of the user's own says what is to be made of the edge.
        if objective.uses_scales and not (atoms or block.moves):
            require_no_pile(backend, block, x)
        average = partial(_average, reader, index) if data.rows else lambda function, x=x: function(x).mean(0)
        scales = block.support.scales(backend, x, objective.robust, average)
        terms.append(ModelTerm(run, block, objective.suited(scales), scales, reader.held[index]))
    return terms, reader


def trainable_terms(
    program: Program, structure: Structure, options: Options, data: Data, spread: float = 0.1
) -> tuple[list[ModelTerm], Reader]:
    """`make_terms` for training by stochastic gradients, with the checks made within `spread` of the start."""
    require_scorable(structure)
    backend, point = program.backend, program.near(program.start, 0, spread)
    run = program.at(backend.array(point))
    terms, reader = make_terms(run, structure, options, data)
    for term in terms:
        checks = Checks(term, point)
        checks.require_scorable(point)
        checks.smoothness.check_far(point)
        checks.require_resolved(point)
        require_finite_loss(run, term.block, ~np.isfinite(term.row_losses(run)))
    held = reader.over(Data(backend))
    function = EstimatingFunction(terms, held, Independent(held))
    require_gradient(function.value_and_grad, [point], function.label)
    return terms, reader


def require_scorable(structure: Structure) -> None:
    if structure.needs_likelihood:
        raise ScoreMatchingError(
            f"Score matching does not apply, because {structure.needs_likelihood}. Leave out refine=False, objective= "
            "and calibration=, and use fit or sample_posterior, which take the likelihood."
        )


def require_variation(layout: Layout, x: np.ndarray, smoothed: bool = False) -> None:
    if len(x) < 2:
        raise ScoreMatchingError(
            f"{layout.label} has too few rows: one. Put independent rows on the first axis, inside a plate, and "
            "keep that axis out of to_event and event_shape. For one observation of dependent values, use a "
            "MarkovField, or an Unnormalized whose event_shape holds them all."
        )
    constant = np.flatnonzero((np.ptp(x, axis=0) == 0) & ~layout.support.discrete(layout.width))
    if len(constant) and not smoothed:
        raise ScoreMatchingError(
            f"{layout.label} is constant in column {constant[0]}, so it has no density there. Drop the column."
        )


def _require_valid_batch(reader: Reader, batch: Samples, first: int) -> tuple[()]:
    for block, sample in zip(reader.blocks, batch, strict=True):
        x, count = reader.backend.numpy(sample.x), reader.backend.numpy(sample.count)
        if not (np.isfinite(x).all() and block.support.contains(reader.backend, x)[count > 0].all()):
            try:
                require_valid_rows(reader.rerun(sample.covariates), block)
            except ScoreMatchingError as error:
                raise ScoreMatchingError(f"Counting from row {first}: {error}") from None
    return ()


def _average(reader: Reader, index: int, function: Function) -> np.ndarray:
    """The mean of a function of a block's rows, as `Support.scales` takes it."""

    def sums(batch: Samples, _: int) -> tuple[np.ndarray, float]:
        x, count = reader.backend.numpy(batch[index].x), reader.backend.numpy(batch[index].count)
        return count[count > 0] @ function(x[count > 0]), count.sum()

    total, rows = reader.fold(sums)
    return total / rows


def _typical_rows(run: Run, block: Block) -> np.ndarray:
    """Equally weighted rows with the law of each column of the data, whatever the order of its rows."""
    backend = run.program.backend
    x, count = map(backend.numpy, block.rows(run))
    if block.is_partly_masked(run):
        x = x.copy()
        for column, kept in zip(x.T, backend.numpy(block.kept(run)).T, strict=True):
            if kept.any() and len(gaps := np.flatnonzero(~kept & (count > 0))):
                column[gaps] = np.quantile(column[kept], (np.arange(len(gaps)) + 0.5) / len(gaps), method="nearest")
    x, count = x[count > 0], count[count > 0]
    if getattr(block.support, "rows", ()):  # Each row has its own region, so all must stay in their places.
        return backend.numpy(block.rows(run).x)
    if np.ptp(count) == 0:
        return x
    # Systematic resampling, which repeats whole counts exactly.
    order, total = np.lexsort((count, *x.T)), count.sum()
    size = int(total) if (count % 1 == 0).all() and total * x.shape[1] <= BUDGET else max(len(x), BATCH_ROWS)
    return x[order][np.searchsorted(count[order].cumsum(), (np.arange(size) + 0.5) * total / size)]


class Checks:
    """The checks of a term's density. They run at the start, and `require_local` again at the answer."""

    def __init__(self, term: ModelTerm, point: np.ndarray) -> None:
        self.term, self.smoothness = term, Smoothness(term)
        self.x, self.count = map(term.backend.numpy, term.block.rows(term.run))
        with term.program.explaining(term.block.label):
            self.smoothness.log_densities(point, self.x)
        self.require_local(term.program.near(point, 1, 0.01))

    def is_finite(self, point: np.ndarray) -> bool:
        """Whether every row has a density there."""
        return bool(np.isfinite(self.smoothness.log_densities(point, self.x)).all())

    def require_scorable(self, point: np.ndarray) -> None:
        if self.smoothness.smooth.any():
            require_enough_weight(self.term.block.label, self._weights[self.count > 0], self.term.objective)
        with self.term.program.explaining(self.term.block.label):
            self.smoothness.check(point)

    def require_resolved(self, point: np.ndarray) -> None:
        self.smoothness.check_resolved(point, (self._weights / np.maximum(self._weights.max(0), 1e-300)).min(1))

    def is_kinked(self) -> bool:
        point = self.term.program.near(self.term.program.start, 0)
        try:
            self.smoothness.check(point)
            self.smoothness.check_far(point)
        except Unscorable:
            return True
        return False

    def require_local(self, point: np.ndarray) -> None:
        """Refuse a term of one row that reads anything but fixed data of its own."""
        block, backend, rng = self.term.block, self.term.backend, np.random.default_rng(0)
        run = self.term.program.at(backend.array(point))
        if not all(
            map(
                agree,
                *(
                    (backend.numpy(block.data(each)), backend.numpy(block.rows(each).count))
                    for each in (run, self.term.run)
                ),
            )
        ):
            raise ScoreMatchingError(
                f"{block.label} has data, a mask or a scale that depends on the parameters. Observe the data as it "
                "is, and move the parameters into its density."
            )
        if self.smoothness.has_values and not block.is_partly_masked(run) and self._keeps_rows_apart(point, rng):
            return
        # Rows may still share a term that no score sees, and a sum over them has no value for each.
        with self.term.program.explaining(block.label):
            before, deepest = self._features(point, self.x), np.zeros(len(self.x), bool)
        deepest[self._weights.argmax(0)] = self.smoothness.smooth.any()
        tolerance = 1e-9 * (np.median(np.abs(np.nan_to_num(before)), axis=0) + self.term.objective.discrete)

        def moves(x: np.ndarray, rows: np.ndarray) -> bool:
            return not np.allclose(self._features(point, x)[rows], before[rows], 1e-7, tolerance, equal_nan=True)

        # The gradient of the total is each row's score only if no row's density reads another row.
        for _ in range(3):
            # Entries on an edge are moved towards the deepest rows, so those stay.
            fixed = (rng.random(len(self.x)) < 0.5) | deepest
            if not moves(np.where(fixed[:, None], self.x, rng.permutation(self.x)), fixed):
                continue
            if isinstance(block, Nodes):
                raise ScoreMatchingError(
                    f"{block.label} has a term that reads other nodes than its own, as with a mean over them. Give "
                    "each node and each edge a term of its own values, or write the whole density as an Unnormalized."
                )
            raise ScoreMatchingError(
                f"{block.label} has rows that are not independent: the density of one reads the others, as with a "
                "mean over rows, BatchNorm in training mode or a time series. Pass lagged values as covariates, or "
                "write the series as a MarkovField."
            )
        if block.is_partly_masked(run):
            refilled = np.where(backend.numpy(block.kept(run)), self.x, block.support.other(backend, self.x, rng))
            if moves(refilled, self.count > 0):
                raise ScoreMatchingError(
                    f"{block.label} has rows with some entries masked, whose loss still reads those entries. A "
                    "missing entry of a coupled row has to be integrated out. Mask the whole row, or pass "
                    "missing='marginalize'."
                )

    def _keeps_rows_apart(self, point: np.ndarray, rng: np.random.Generator) -> bool:
        """Whether each row's log density stays as it is when other rows are replaced."""
        log_densities = partial(self.smoothness.log_densities, point)
        before = log_densities(self.x)
        # A product of matrices may round a row differently beside other rows.
        rounding = 1e-13 * np.median(np.abs(np.nan_to_num(before, posinf=0, neginf=0)))
        shuffles = 1 if isinstance(self.term.block, Nodes) and len(self.x) >= _MANY_NODES else 3
        for fixed in rng.random((shuffles, len(self.x))) < 0.5:
            after = log_densities(np.where(fixed[:, None], self.x, self.x[rng.permutation(len(self.x))]))
            if not np.allclose(after[fixed], before[fixed], 1e-13, rounding, equal_nan=True):
                return False
        return bool(np.isfinite(before).any())

    @cached_property
    def _features(self) -> Function:
        term = self.term

        def features(point: Array, x: Array) -> Array:
            return term.raw_features(term.program.at(point), term.sample._replace(x=x))

        return term.backend.on_numpy(term.backend.compile(features))

    @cached_property
    def _weights(self) -> np.ndarray:
        term, sample = self.term, self.term.sample
        if not self.smoothness.smooth.any():
            return np.ones_like(self.x)
        return term.backend.numpy(
            term.backend.compile(lambda: term.objective.weights(term.frozen(None, sample), sample.x))()
        )
