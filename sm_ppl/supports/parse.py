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
    """The support of a flattened row."""
    width = prod(event_shape)
    constraint = Real() if constraint is None else elementary(constraint)
    if isinstance(constraint, list | tuple):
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
    lower = _bound(backend, getattr(constraint, "lower_bound", -np.inf), event_shape)
    upper = _bound(backend, getattr(constraint, "upper_bound", np.inf), event_shape)
    if not (lower < upper).all():
        raise ScoreMatchingError(
            f"the support {constraint} holds no more than one value. Widen it, or drop the column."
        )
    return Product.of([between(a, b, constraint.is_discrete) for a, b in zip(lower, upper, strict=True)], [1] * width)


def between(lower: float, upper: float, discrete: bool = False) -> Support:
    if discrete:
        return Integers(float(lower), float(upper))
    return Real() if np.isinf([lower, upper]).all() else Box(float(lower), float(upper))


def _bound(backend: Backend, bound: Any, event_shape: tuple[int, ...]) -> np.ndarray:
    values = backend.numpy(bound).astype(float)
    values = np.broadcast_to(values, np.broadcast_shapes(values.shape, event_shape)).reshape(-1, prod(event_shape))
    if (values != values[0]).any():
        raise ScoreMatchingError(
            "the support's bounds differ between rows. Shift or scale the data so that they are equal."
        )
    return values[0]
