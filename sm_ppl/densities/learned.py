"""The part of a fitted density or score, as a distribution, that both hosts share."""

from inspect import currentframe
from math import prod
from traceback import walk_stack
from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.densities.unnormalized import _PERMITTED, UnnormalizedBase
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports import Box, Circular, Real, Support
from sm_ppl.supports.kinds import is_distribution
from sm_ppl.supports.product import pieces_of
from sm_ppl.supports.simplex import Simplex

_KEEP_CONSTANTS = "ExpandedDistribution", "Independent", "MaskedDistribution", "TransformedDistribution"
"""The hosts' wrappers under which an unknown constant stays a constant."""


class LearnedBase(UnnormalizedBase):
    """A `ScoreModel` with its parameters fixed, made by its ``distribution()``.

    Attributes
    ----------
    score_model : ScoreModel
    """

    def __init__(self, score_model: Any) -> None:
        block = score_model.conditional.block
        shape = block.parts[0].event_shape if len(block.parts) == 1 else (block.width,)
        self.score_model = score_model
        super().__init__(score_model.prior_log_density, support=block.support, event_shape=shape)

    @property
    def has_values(self) -> bool:  # type: ignore[override]
        return self.score_model.has_density

    @property
    def examples(self) -> np.ndarray:
        """Flat rows from where it has its mass."""
        return self.score_model.conditional.points

    def log_prob(self, value: Array, *rest: Any) -> Array:
        """The log density without its constant, which has no parameters and so does not matter to a posterior."""
        if not self.has_values:
            raise ScoreMatchingError(
                "A prior that was learned as a score has no density. Use it as it is at a latent site, under "
                "sm.sample_posterior with its default method, or train an energy with from_energy."
            )
        if _PERMITTED.get():
            return super().log_prob(value, *rest)
        if _is_in_mixture():
            raise ScoreMatchingError(
                "A learned distribution is known only up to a constant, and in a mixture that constant would change "
                "the weights. Fit one density to the rows of all the components, in their shares."
            )
        if self.host_constraint() is None:
            raise ScoreMatchingError(
                f"A learned distribution on {self.declared_support} has no constraint that the host's own inference "
                "could sample in. Use sm.sample_posterior."
            )
        return self.log_density(value)

    def host_constraint(self) -> Any:
        """The host's name for the support of one row, or None if it has none."""
        constraints, shape = self.score_model.host.library.distributions.constraints, self._row_shape
        support: Support = self.declared_support
        pieces = pieces_of(support, prod(shape))
        if isinstance(support, Real):
            return constraints.real
        if all(isinstance(piece, Simplex) and len(columns) == shape[-1] for piece, columns in pieces):
            return constraints.simplex
        if not all(isinstance(piece, Box | Circular) for piece, _ in pieces):
            return None
        limits = support.limits(prod(shape))
        bounded = np.isfinite(limits)
        lower, upper = (float(each[0]) if np.ptp(np.nan_to_num(each)) == 0 else None for each in limits)
        lower = self.backend.array(limits[0].reshape(shape)) if lower is None else lower
        upper = self.backend.array(limits[1].reshape(shape)) if upper is None else upper
        if bounded.all():
            return constraints.interval(lower, upper)
        if (bounded[0] & ~bounded[1]).all():
            return constraints.greater_than(lower)
        return constraints.less_than(upper) if (bounded[1] & ~bounded[0]).all() else None

    @property
    def support(self) -> Any:
        constraints = self.score_model.host.library.distributions.constraints
        declared = self.host_constraint() or constraints.real
        return constraints.independent(declared, len(self._row_shape) - declared.event_dim)

    @property
    def _row_shape(self) -> tuple[int, ...]:
        return tuple(self.event_shape)  # type: ignore[attr-defined]


def _is_in_mixture() -> bool:
    """Whether the caller is a distribution that adds densities up. The hosts' mixtures leave no other sign."""
    callers = (
        frame.f_locals.get("self") for frame, _ in walk_stack(currentframe()) if "log_prob" in frame.f_code.co_name
    )
    return any(
        is_distribution(caller, "Distribution")
        and not isinstance(caller, LearnedBase)
        and not is_distribution(caller, *_KEEP_CONSTANTS)
        for caller in callers
    )
