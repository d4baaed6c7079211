"""Reading the hosts' distributions: what they wrap or mix, and their true supports."""

from functools import reduce
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.densities.censored import CensoredBase
from sm_ppl.densities.unnormalized import UnnormalizedBase
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports import Circular, Spins
from sm_ppl.supports.frames import Ends
from sm_ppl.supports.kinds import is_distribution
from sm_ppl.supports.parse import is_interval


def is_wrapper(distribution: Any) -> bool:
    """Whether it leaves the density of each value as it is."""
    names = "ExpandedDistribution", "Independent", "MaskedDistribution"
    return is_distribution(distribution, *names, keeping="log_prob") or isinstance(distribution, CensoredBase)


def is_hosts(distribution: Any) -> bool:
    return distribution.log_prob.__module__.startswith(("torch.", "pyro.", "numpyro."))


def is_inflated(distribution: Any) -> bool:
    return is_distribution(distribution, "ZeroInflatedDistribution") or hasattr(distribution, "gate")


def inner(distribution: Any) -> list[Any]:
    """The distributions that it wraps or mixes."""
    found = [getattr(distribution, name, None) for name in ("base_dist", "component_distribution")]
    return [each for each in [*found, *getattr(distribution, "_component_distributions", [])] if each is not None]


def tree(distribution: Any) -> list[Any]:
    """The distribution, and all that it is made of."""
    return [distribution, *(each for part in inner(distribution) for each in tree(part))]


def leaves(distribution: Any) -> list[UnnormalizedBase]:
    return [each for each in tree(distribution) if isinstance(each, UnnormalizedBase)]


def mixes(distribution: Any) -> bool:
    """Whether its density is more than a multiple of an unnormalized one, and so needs that one's constant."""
    if is_wrapper(distribution) or is_distribution(distribution, "TransformedDistribution", keeping="log_prob"):
        return mixes(distribution.base_dist)
    return not isinstance(distribution, UnnormalizedBase) and bool(leaves(distribution))


def is_normalized(distribution: Any) -> bool:
    """Whether it is once its unnormalized parts are.

    A user's own class may leave its constant out, and the sine model's is wrong where it is bimodal.
    """
    return all(
        isinstance(each, UnnormalizedBase | CensoredBase)
        or (is_hosts(each) and not is_distribution(each, "SineBivariateVonMises"))
        for each in tree(distribution)
    )


def is_categorical(distribution: Any) -> bool:
    """Whether it is categorical, or a wrapper or mixture of what is."""
    return any(
        is_distribution(each, "Categorical", "CategoricalProbs", "CategoricalLogits") for each in tree(distribution)
    )


def declared(backend: Backend, distribution: Any) -> Any:
    """The true support, where the hosts' own is wrong, in any form that `parse_support` takes."""
    if is_wrapper(distribution):
        return declared(backend, distribution.base_dist)
    if isinstance(distribution, UnnormalizedBase):
        return distribution.declared_support
    if is_distribution(distribution, "VonMises", "SineBivariateVonMises", "SineSkewed", keeping="support"):
        return Circular()
    if is_distribution(distribution, "TransformedDistribution", keeping="support"):
        return _transformed(backend, distribution)
    if not leaves(distribution) or hasattr(distribution, "transforms"):
        return distribution.support
    parts = [declared(backend, each) for each in inner(distribution)]
    if any(isinstance(each, Spins) for each in parts):
        if is_inflated(distribution) or not all(isinstance(each, Spins) for each in parts):
            raise ScoreMatchingError("spins mix only with other spins. Code the data as zeros and ones.")
        return parts[0]
    if not all(map(is_interval, parts)) or all(is_interval(each, bounded=False) for each in parts):
        return parts[0]
    ends = [Ends.of(backend, each) for each in parts]
    if is_inflated(distribution):
        ends.append(Ends(*[backend.array(0.0)] * 2))
    elif hasattr(distribution, "component_distribution"):
        if max(end.ndim for end in ends[0][:2]) <= len(distribution.event_shape):
            return parts[0]
        ends = [_over_components(backend, ends[0], len(distribution.event_shape))]
    elif not hasattr(distribution, "component_distributions"):
        return distribution.support
    lower, upper, *_ = zip(*ends, strict=True)
    return Ends(reduce(backend.xp.minimum, lower), reduce(backend.xp.maximum, upper), ends[0].is_discrete)


def _over_components(backend: Backend, ends: Ends, event_dim: int) -> Ends:
    lower, upper = (
        widest(end, axis=-1 - event_dim) if end.ndim > event_dim else end
        for end, widest in ((ends.lower_bound, backend.xp.min), (ends.upper_bound, backend.xp.max))
    )
    return Ends(lower, upper, ends.is_discrete)


def _transformed(backend: Backend, distribution: Any) -> Any:
    """The hosts report the range of the last transform, whatever comes before."""
    xp, base = backend.xp, declared(backend, distribution.base_dist)
    steps = [step for each in distribution.transforms for step in getattr(each, "parts", [each])]
    if not is_interval(base) or Ends.of(backend, base).is_discrete or any(step.domain.event_dim for step in steps):
        if leaves(distribution) and not is_interval(base, bounded=False):
            raise ScoreMatchingError(
                "the support of this TransformedDistribution is not known. Transform real values, or bounded ones "
                "one by one. Otherwise write the density of the transformed values as an Unnormalized."
            )
        return distribution.support

    inputs = [base, *(step.codomain for step in steps[:-1]), *(step.domain for step in steps)]
    if all(is_interval(each, bounded=False) for each in inputs):
        return distribution.support

    def moved(step: Any, end: Array) -> Array:
        # The derivative of an infinite end would be NaN.
        finite = xp.abs(end) < np.inf
        return xp.where(finite, step(xp.where(finite, end, 0.5)), backend.stop_gradient(step(end)))

    a, b = Ends.of(backend, base)[:2]
    for step in steps:
        a, b = moved(step, a), moved(step, b)
    known, own = (a == a) & (b == b), Ends.of(backend, distribution.support)
    lower, upper = xp.where(a < b, a, b), xp.where(a < b, b, a)
    return Ends(xp.where(known, lower, own.lower_bound), xp.where(known, upper, own.upper_bound))
