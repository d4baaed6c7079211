"""From the hosts' constraints to supports. The two hosts' classes have the same names and attributes."""

from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Backend
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports.base import Support
from sm_ppl.supports.box import Box
from sm_ppl.supports.circular import Circular
from sm_ppl.supports.integers import Integers
from sm_ppl.supports.kinds import elementary, is_constraint
from sm_ppl.supports.product import Product
from sm_ppl.supports.real import Real
from sm_ppl.supports.simplex import Simplex
from sm_ppl.supports.sphere import Sphere

_WITHOUT_BOUNDS = {
    "real": Real(),
    "circular": Circular(),
    "sphere": Sphere(),
    "simplex": Simplex(),
    "boolean": Integers(0, 1),
    "integer": Integers(-np.inf),
}


def parse_support(backend: Backend, constraint: Any, event_shape: tuple[int, ...]) -> Support:
    """The support of a flattened row. Where bounds differ between rows, it holds every row's: see `frames`."""
    width = prod(event_shape)
    constraint = Real() if constraint is None else elementary(constraint)
    if type(constraint) in (list, tuple):
        if len(constraint) != width:
            raise ScoreMatchingError(
                f"support= lists {len(constraint)} constraints for {width} columns. Give one each."
            )
        return Product.of([parse_support(backend, each, ()) for each in constraint], [1] * width)
    kinds = (support for name, support in _WITHOUT_BOUNDS.items() if is_constraint(constraint, name))
    support = constraint if isinstance(constraint, Support) else next(kinds, None)
    if isinstance(support, Sphere | Simplex):
        if not event_shape or event_shape[-1] < 2:
            raise ScoreMatchingError(f"{support} needs an event_shape of two or more coordinates, not {event_shape}.")
        count = width // event_shape[-1]
        return Product.of([support] * count, [event_shape[-1]] * count)
    if support is not None:
        return support.shaped(event_shape)
    if getattr(constraint, "is_discrete", False) and constraint.event_dim:
        raise ScoreMatchingError(
            f"the support {constraint} fixes the sum of a row, so no entry can change alone and the site cannot be "
            "scored. Observe each category's index with Categorical, or leave the site out of sites=."
        )
    if not (hasattr(constraint, "lower_bound") or hasattr(constraint, "upper_bound")) or constraint.event_dim:
        raise ScoreMatchingError(
            f"the support {constraint} is not handled. Use a real, bounded, circular, spherical, simplex or integer "
            "constraint, a list of them, or region(inside)."
        )
    lower = _bound(backend, getattr(constraint, "lower_bound", -np.inf), event_shape).min(0)
    upper = _bound(backend, getattr(constraint, "upper_bound", np.inf), event_shape).max(0)
    if not (lower < upper).all():
        raise ScoreMatchingError(
            f"the support {constraint} holds no more than one value. Widen it, or drop the column."
        )
    if (lower == lower[0]).all() and (upper == upper[0]).all():
        return between(lower[0], upper[0], constraint.is_discrete)
    return Product.of([between(a, b, constraint.is_discrete) for a, b in zip(lower, upper, strict=True)], [1] * width)


def between(lower: float, upper: float, discrete: bool = False) -> Support:
    if discrete:
        return Integers(float(lower), float(upper))
    return Real() if np.isinf([lower, upper]).all() else Box(float(lower), float(upper))


def _bound(backend: Backend, bound: Any, event_shape: tuple[int, ...]) -> np.ndarray:
    values = backend.numpy(bound).astype(float)
    if np.isnan(values).any():
        raise ScoreMatchingError("its support has a bound that is missing. Use infinity for a row without one.")
    tail = values.shape[::-1][: len(event_shape)]
    if any(size not in (1, own) for size, own in zip(tail, event_shape[::-1], strict=False)):
        raise ScoreMatchingError(
            f"the support has bounds of shape {values.shape}, which do not broadcast to rows of shape {event_shape}. "
            "Give the bounds of each row an axis for its columns, as in low[:, None]."
        )
    return np.broadcast_to(values, np.broadcast_shapes(values.shape, event_shape)).reshape(-1, prod(event_shape))


def is_interval(constraint: Any, bounded: bool = True) -> bool:
    """Whether it is the real line or, if `bounded` allows, only has bounds for each value."""
    own = elementary(constraint)
    if own is None or isinstance(own, Real) or is_constraint(own, "real"):
        return True
    has_ends = isinstance(own, Box | Integers) or hasattr(own, "lower_bound") or hasattr(own, "upper_bound")
    return bounded and has_ends and not is_constraint(own, "circular") and not getattr(own, "event_dim", 0)


def as_constraint(constraints: Any, support: Any) -> Any:
    """The nearest among a host's `constraints`, which its wrappers and its own inference look at."""
    if isinstance(support, constraints.Constraint):
        return support
    for name, known in _WITHOUT_BOUNDS.items():
        if support == known and hasattr(constraints, name):
            return getattr(constraints, name)
    if isinstance(support, Integers):
        negative = -np.inf < support.lower < 0
        return (
            constraints.integer_interval(support.lower, support.upper) if negative else constraints.nonnegative_integer
        )
    if not isinstance(support, Box):
        return constraints.real
    if np.isinf(support.upper):
        return constraints.greater_than(support.lower) if support.lower else constraints.positive
    return constraints.interval(support.lower, support.upper)
