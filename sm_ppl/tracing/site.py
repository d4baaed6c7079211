"""One statement of a model, in terms common to both hosts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import and_
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.densities.unnormalized import UnnormalizedBase, permitted
from sm_ppl.supports import Box, Circular, Real, Support, parse_support
from sm_ppl.supports.kinds import elementary, is_constraint, is_distribution

Kind = Literal["param", "latent", "missing", "observed", "factor", "deterministic", "plate"]


class Plate(NamedTuple):
    name: str
    dim: int
    size: int


@dataclass
class Site:
    """A site of one run of a model.

    Attributes
    ----------
    kind : str
        ``"missing"`` is the latent half of a site with ``obs_mask``.
    evaluate : callable
        Calls a function in the setting that the model's own code needs.
    handler_mask : array or None
        A mask that the distribution does not apply itself.
    size, batch_size : int
        A plate's full size, and the size of its subsamples.
    in_module : bool
        Whether a param is one of a neural network's.
    """

    name: str
    kind: Kind
    value: Array
    distribution: Any = None
    constraint: Any = None
    plates: tuple[Plate, ...] = ()
    scale: Any = 1.0
    handler_mask: Array = None
    size: int = 0
    batch_size: int = 0
    in_module: bool = False
    evaluate: Callable[..., Any] = lambda function, *args: function(*args)

    def __post_init__(self) -> None:
        if self.kind == "latent":
            self.constraint = self.distribution.support
        if self.kind == "latent" and self.name.endswith("_unobserved") and self.mask is not None:
            self.kind = "missing"

    def layers(self) -> Iterator[Any]:
        """The distribution and those that it wraps or transforms, outermost first."""
        layer = self.distribution
        while layer is not None:
            yield layer
            layer = getattr(layer, "base_dist", None)

    @property
    def base(self) -> Any:
        """The distribution under any masks, expansions and ``to_event``."""
        return next(layer for layer in self.layers() if not _is_wrapper(layer))

    @property
    def unnormalized(self) -> bool:
        return any(isinstance(layer, UnnormalizedBase) for layer in self.layers())

    @property
    def normalized(self) -> bool:
        """Whether the host vouches for the density's constant."""
        return not self.unnormalized and not self.flat and _is_normalized(self.distribution)

    @property
    def improper(self) -> bool:
        return is_distribution(self.base, "ImproperUniform", keeping="log_prob")

    @property
    def flat(self) -> bool:
        """Whether the site only declares a variable, leaving its density to a factor."""
        switched_off = any(getattr(layer, "_mask", None) is False for layer in self.layers())
        return switched_off or self.improper

    @property
    def event_shape(self) -> tuple[int, ...]:
        return () if self.kind == "factor" else tuple(self.distribution.event_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a value that fills the site's plates."""
        return (*self.distribution.batch_shape, *self.event_shape)

    @property
    def mask(self) -> Array:
        """Which entries count, broadcastable to `shape`, or None if all do."""
        found = [(self.handler_mask, self.distribution)]
        found += [(getattr(layer, "_mask", None), layer) for layer in self.layers()]
        masks = [
            mask.reshape((*mask.shape, *[1] * (len(layer.event_shape) - (self.kind == "factor"))))
            for mask, layer in found
            if hasattr(mask, "shape")
        ]
        return reduce(and_, masks) if masks else None

    @property
    def bounds(self) -> list[Array]:
        """The bounds that the support declares."""
        declared = self.base.declared_support if isinstance(self.base, UnnormalizedBase) else self.base.support
        constraints = map(elementary, declared if isinstance(declared, list | tuple) else [declared])
        ends = [getattr(each, end, None) for each in constraints for end in ("lower_bound", "upper_bound")]
        return [end for end in ends if end is not None]

    def log_prob(self, backend: Backend, value: Array = None, masked: bool = True) -> Array:
        """The log density of `value`, or else of the site's own, without its scale."""
        xp, distribution = backend.xp, self.distribution if masked or self.mask is None else self.base
        value = self.value if value is None else value
        value = xp.astype(value, xp.int32) if self._takes_indices(backend) else backend.floating(value)
        with permitted(self.unnormalized):
            result = self.evaluate(distribution.log_prob, value)
        return xp.where(self.handler_mask, result, 0.0) if masked and self.handler_mask is not None else result

    def support(self, backend: Backend, event_shape: tuple[int, ...]) -> Support:
        return _support(backend, self.base, event_shape)

    def _takes_indices(self, backend: Backend) -> bool:
        """Whether the density may index with its value. The hosts' others take floats, even those of counts."""
        if self.kind == "factor" or self.unnormalized:
            return False
        if _is_categorical(self.distribution):
            return True
        # A user's own density gets integers where the user's data are integers, as it would from the host.
        whole = not _is_hosts(self.base) and backend.xp.isdtype(self.value.dtype, "integral")
        return whole and not is_constraint(self.base.support, "boolean") and not self.base.event_shape


def _is_wrapper(distribution: Any) -> bool:
    names = "ExpandedDistribution", "Independent", "MaskedDistribution"
    return is_distribution(distribution, *names, keeping="log_prob")


def _is_hosts(distribution: Any) -> bool:
    return distribution.log_prob.__module__.startswith(("torch.", "pyro.", "numpyro."))


def _inner(distribution: Any) -> list[Any]:
    """The distributions that it wraps or mixes."""
    inner = [getattr(distribution, name, None) for name in ("base_dist", "component_distribution")]
    return [each for each in [*inner, *getattr(distribution, "_component_distributions", [])] if each is not None]


def _is_normalized(distribution: Any) -> bool:
    """A user's own class may leave its constant out, and the sine model's is wrong where it is bimodal."""
    own = _is_hosts(distribution) and not is_distribution(distribution, "SineBivariateVonMises")
    return own and all(map(_is_normalized, _inner(distribution)))


def _is_categorical(distribution: Any) -> bool:
    """Whether it is categorical, or a wrapper or mixture of what is."""
    own = is_distribution(distribution, "Categorical", "CategoricalProbs", "CategoricalLogits")
    return own or any(map(_is_categorical, _inner(distribution)))


def _support(backend: Backend, distribution: Any, event_shape: tuple[int, ...]) -> Support:
    """The true support, where the hosts' own is wrong."""
    if _is_wrapper(distribution):
        return _support(backend, distribution.base_dist, event_shape)
    if isinstance(distribution, UnnormalizedBase):
        return parse_support(backend, distribution.declared_support, event_shape)
    if is_distribution(distribution, "VonMises", "SineBivariateVonMises", "SineSkewed", keeping="support"):
        return Circular()
    declared = parse_support(backend, distribution.support, event_shape)
    if not is_distribution(distribution, "TransformedDistribution", keeping="support"):
        return declared
    # It reports the range of its last transform, whatever comes before.
    inner = _support(backend, distribution.base_dist, event_shape)
    if not isinstance(inner, Real | Box) or any(each.domain.event_dim for each in distribution.transforms):
        return declared
    ends = [backend.array(getattr(inner, "lower", -np.inf)), backend.array(getattr(inner, "upper", np.inf))]
    for transform in distribution.transforms:
        ends = [transform(end) for end in ends]
    lower, upper = np.sort(np.broadcast_arrays(*map(backend.numpy, ends)), axis=0)
    bounds = SimpleNamespace(lower_bound=lower, upper_bound=upper, event_dim=0, is_discrete=False)
    return declared if np.isnan(upper).any() else parse_support(backend, bounds, event_shape)
