"""The checks of a block's data and density that need no estimate."""

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError, warn
from sm_ppl.estimation.terms import Term
from sm_ppl.objectives import Denoising, Objective, choose_objective
from sm_ppl.planning.smoothness import Smoothness, require_gradient
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.linear import InValues
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure
from sm_ppl.tracing.validation import require_valid_rows


def make_term(
    run: Run,
    block: Block,
    objective: Objective | None,
    rng: np.random.Generator,
    average: Function | None = None,
) -> Term:
    """The term of a block whose data is valid. `average` is as for `Support.scales`, if there are more rows."""
    backend, objective = run.program.backend, choose_objective(objective, block)
    require_valid_rows(run, block)
    x, count = map(backend.numpy, block.rows(run))
    noise, x = backend.array(rng.standard_normal(objective.noise_shape(*x.shape))), x[count > 0]
    # Noise gives even a constant column a density.
    require_variation(block, x, isinstance(objective, Denoising) and x.shape[1] > 1)
    scales = block.support.scales(backend, x, objective.robust, average or (lambda function: function(x).mean(0)))
    return Term(run, block, objective, scales, noise)


def checked_terms(
    program: Program,
    structure: Structure,
    objective: Objective | None,
    rng: np.random.Generator,
    spread: float = 0.1,
) -> list[Term]:
    """The terms of a model that is to be trained, after all the checks that need no estimate."""
    backend, point = program.backend, program.near(program.start, 0, spread)
    run = program.at(backend.array(point))
    terms = [make_term(run, block, objective, rng) for block in structure.blocks]
    for term in terms:
        for smoothness in check_density(term, run, point)[1]:
            smoothness.check_far(point)
        term.require_finite(run)
    both = backend.value_and_grad(lambda p: sum(term.total(program.at(p)) for term in terms))
    require_gradient(terms[0].block.label, backend.on_numpy(backend.compile(both)), point)
    return terms


def require_variation(block: Block, x: np.ndarray, smoothed: bool = False) -> None:
    if len(x) < 2:
        raise ScoreMatchingError(
            f"{block.label} has too few rows: one. Put independent rows on the first axis, inside a plate, and "
            "keep that axis out of to_event and event_shape."
        )
    constant = np.flatnonzero((np.ptp(x, axis=0) == 0) & ~block.support.discrete(block.width))
    if len(constant) and not smoothed:
        raise ScoreMatchingError(
            f"{block.label} is constant in column {constant[0]}, so it has no density there. Drop the column."
        )


def check_density(term: Term, run: Run, point: np.ndarray) -> tuple[Function, list[Smoothness]]:
    """Check a term's density at a run and its unconstrained point.

    Returns its raw features as a function of flat values and data, and the checks to repeat at an estimate.
    """
    backend, view = term.backend, InValues(run, term.block)

    def raw(values: Array, x: Array) -> Array:
        return term.objective.features(term.density(view.log_density(values)), x, term.noise)

    features, values = backend.on_numpy(backend.compile(raw)), backend.numpy(view.natural(run))
    with run.program.explaining(term.block.label):
        before = features(values, backend.numpy(term.x))
    _require_independent_rows(term, lambda x: features(values, x), before)
    if term.block.support.discrete(term.block.width).all():
        return features, []
    _require_weight(term)
    smoothness = Smoothness(term)
    smoothness.check(point)
    return features, [smoothness]


def _require_weight(term: Term) -> None:
    backend = term.backend
    weights = backend.compile(lambda: term.objective.weights(term.density(lambda x: x), term.x))()
    require_enough_weight(term.block.label, backend.numpy(weights)[backend.numpy(term.count) > 0], term.objective)


def require_enough_weight(label: str, weights: np.ndarray, objective: Objective) -> None:
    if not (weights >= 0).all():
        raise ScoreMatchingError(f"{label} has a weight that is negative or NaN. Return values of at least 0.")
    lost = (weights <= 1e-30 * weights.max(0)).mean(0)
    message = f"{label} has weight zero in {lost.max():.0%} of the rows of column {lost.argmax()}"
    if lost.max() > 0.5 and objective.uses_scales:
        raise ScoreMatchingError(
            f"{message}, which lie on the edge of its support, so the fit would discard most of the data. Model "
            "those values separately and mask them, or choose a weight with Exact(weight=...)."
        )
    if lost.max() > 0.5:
        warn(f"{message}, so the fit rests on the others.")


def _require_independent_rows(term: Term, features: Function, before: np.ndarray) -> None:
    """The gradient of the total is each row's score only if no row's density reads another row."""
    x, rng = term.backend.numpy(term.x), np.random.default_rng(0)
    size = np.median(np.abs(np.nan_to_num(before)), axis=0)
    for _ in range(3):
        fixed = rng.random(len(x)) < 0.5
        after = features(np.where(fixed[:, None], x, rng.permutation(x)))
        if not np.allclose(
            after[fixed],
            before[fixed],
            rtol=1e-7,
            atol=1e-9 * (size + term.objective.discrete),
            equal_nan=True,
        ):
            raise ScoreMatchingError(
                f"{term.block.label} has rows that are not independent: the density of one reads the others, as "
                "with a mean over rows, BatchNorm in training mode or a time series. Pass lagged values as "
                "covariates, or make each whole series one row."
            )
