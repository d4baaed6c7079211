"""Gibbs updates of one discrete coordinate."""

from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.supports import Support
from sm_ppl.supports.integers import MAX_CATEGORIES

_WINDOW = 8


class Bounds(NamedTuple):
    """Of each discrete column. `few` flags those whose states can all be tried, and `size` is how many are."""

    lower: np.ndarray
    upper: np.ndarray
    few: np.ndarray
    size: int

    @classmethod
    def of(cls, support: Support, width: int) -> "Bounds":
        lower, upper = support.limits(width)
        states = upper - lower + 1
        few = states <= MAX_CATEGORIES
        return cls(np.maximum(lower, -1e18), np.minimum(upper, 1e18), few, int(np.where(few, states, _WINDOW).max()))


def gibbs(
    backend: Backend,
    log_density: Function,
    levels: Array,
    bounds: Bounds,
    chosen: Array,
    uniform: Array,
    reach: Array,
) -> tuple[Array, Array]:
    """Redraw the `chosen` coordinate, and return the new levels and their log densities.

    It is drawn from all of its states if they are few, and otherwise from an evenly spaced window that lies at
    random around its value, with a spacing of up to `reach`. `uniform` holds three values for each row.
    """
    xp = backend.xp
    lower, upper, few = (xp.sum(backend.array(values.astype(float)) * chosen) for values in bounds[:3])
    index, value = (
        backend.array(np.arange(float(bounds.size)))[:, None, None],
        xp.sum(levels * chosen, axis=-1),
    )
    candidates = lower + index + 0 * value
    if not bounds.few.all():
        stride = xp.floor((1 + xp.sum(reach * chosen, axis=-1)) ** uniform[..., 1])
        candidates = xp.where(few > 0, candidates, value + stride * (index - xp.floor(bounds.size * uniform[..., 2])))
    valid = (candidates >= lower) & (candidates <= upper)
    candidates = xp.where(valid, candidates, value)
    logits = backend.vmap(lambda new: log_density(xp.where(chosen > 0, new[..., None], levels)))(candidates)
    logits = xp.where(valid & (logits > -np.inf), logits, -1e300)
    mass = xp.cumulative_sum(xp.exp(logits - xp.max(logits, axis=0)), axis=0)
    picked = index == xp.sum(backend.floating(mass < uniform[..., 0] * mass[-1]), axis=0)
    value, logit = (xp.sum(xp.where(picked, values, 0.0), axis=0) for values in (candidates, logits))
    return xp.where(chosen > 0, value[..., None], levels), logit
