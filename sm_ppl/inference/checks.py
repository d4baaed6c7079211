"""Refusing models and data on which score matching would be quietly wrong."""

import numpy as np

from sm_ppl.errors import ScoreMatchingError
from sm_ppl.inference.terms import Term
from sm_ppl.models.blocks import Block
from sm_ppl.models.program import Run


def require_variation(block: Block, x: np.ndarray) -> None:
    if len(x) < 2:
        raise ScoreMatchingError(
            f"{block.label} has too few rows: one. Put independent rows on the first axis, inside a plate, and "
            "keep that axis out of to_event and event_shape."
        )
    constant = np.flatnonzero(np.ptp(x, axis=0) == 0)
    if len(constant):
        raise ScoreMatchingError(
            f"{block.label} is constant in column {constant[0]}, so it has no density there. Drop the column."
        )


def require_independent_rows(term: Term, run: Run) -> None:
    """The gradient of the total is each row's score only if no row's density reads another row."""
    backend, x = term.backend, term.backend.numpy(term.x)
    score = backend.on_numpy(backend.compile(term.density(term.block.log_density(run)).score))
    with run.program.explaining(term.block.label):
        before = score(x)
    rng = np.random.default_rng(0)
    for _ in range(3):
        fixed = rng.random(len(x)) < 0.5
        after = score(np.where(fixed[:, None], x, rng.permutation(x)))
        if not np.allclose(
            after[fixed], before[fixed], rtol=1e-7, atol=1e-9 / backend.numpy(term.scale), equal_nan=True
        ):
            raise ScoreMatchingError(
                f"{term.block.label} has rows that are not independent: the density of one reads the others, as "
                "with a mean over rows, BatchNorm in training mode or a time series. Pass lagged values as "
                "covariates, or make each whole series one row."
            )
