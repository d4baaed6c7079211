"""The part of a fitted density or score, as a distribution, that both hosts share."""

from inspect import currentframe
from math import prod
from traceback import walk_stack
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.densities.unnormalized import _KNOWN, UnnormalizedBase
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

    def __init__(self, score_model: Any, log_density: Function) -> None:
        block = score_model.conditional.block
        shape = block.parts[0].event_shape if len(block.parts) == 1 else (block.width,)
        self.score_model, self.has_values = score_model, score_model.has_density
        self.examples = score_model.conditional.points
        super().__init__(log_density, support=block.support, event_shape=shape)

    def log_prob(self, value: Array, *rest: Any) -> Array:
        """The log density without its constant, which has no parameters and so does not matter to a posterior."""
        if not self.has_values:
            raise ScoreMatchingError(
                "A prior that was learned as a score has no density. Use it as it is at a latent site, under "
                "sm.sample_posterior with its default method, or train an energy with from_energy."
            )
        if _KNOWN.get() is not None:
            return super().log_prob(value, *rest)
        if _is_in_mixture():
            raise ScoreMatchingError(
                "A learned distribution is known only up to a constant, and in a mixture that constant would change "
                "the weights. Use sm.sample_posterior, or fit one density to the rows of all the components."
            )
        if self.host_constraint() is None:
            raise ScoreMatchingError(
                f"A learned distribution on {self.declared_support} has no constraint that the host's own inference "
                "could sample in. Use sm.sample_posterior."
            )
        return self.log_density(value)

    def sample(self, *args: Any, **kwargs: Any) -> Array:
        """Rows at random: a network's training rows, or else those of a pool of draws that is made once."""
        known = (_KNOWN.get() or {}).get(self.identity)
        return super().sample(*args, **kwargs) if known and known.drawn is not None else self._pick(*args, **kwargs)

    def _pick(self, *args: Any, **kwargs: Any) -> Array:
        raise NotImplementedError

    def host_constraint(self) -> Any:
        """The host's name for the support of one row, or None if it has none."""
        constraints, shape = self.score_model.host.library.distributions.constraints, tuple(self.event_shape)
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
        # Plain numbers where the columns agree, which suit any precision and device.
        lower, upper = (
            float(ends[0]) if (ends == ends[0]).all() else self.backend.array(ends.reshape(shape)) for ends in limits
        )
        if bounded.all():
            return constraints.interval(lower, upper)
        if (bounded[0] & ~bounded[1]).all():
            return constraints.greater_than(lower)
        return constraints.less_than(upper) if (bounded[1] & ~bounded[0]).all() else None

    @property
    def support(self) -> Any:
        constraints = self.score_model.host.library.distributions.constraints
        declared = self.host_constraint() or constraints.real
        return constraints.independent(declared, len(self.event_shape) - declared.event_dim)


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
