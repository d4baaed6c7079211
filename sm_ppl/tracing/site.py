"""One statement of a model, in terms common to both hosts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import and_
from typing import Any, Literal, NamedTuple

from sm_ppl.backends import Array, Backend
from sm_ppl.densities.censored import CensoredBase
from sm_ppl.densities.learned import LearnedBase
from sm_ppl.densities.unnormalized import Known, UnnormalizedBase, permitted
from sm_ppl.supports import Support, parse_support
from sm_ppl.supports.frames import Ends
from sm_ppl.supports.kinds import is_constraint, is_distribution
from sm_ppl.tracing import distributions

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
    cells : array or None
        A mask for single entries of the value, which the distribution does not apply.
    known : dict
        What has been found of each of its `leaves`, by their number.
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
    cells: Array = None
    known: dict[int, Known] = field(default_factory=dict)
    evaluate: Callable[..., Any] = lambda function, *args: function(*args)

    def __post_init__(self) -> None:
        if self.kind == "latent":
            self.constraint = self.distribution.support
        if self.kind == "latent" and self.name.endswith("_unobserved") and self.mask is not None:
            self.kind = "missing"
        if self.kind == "observed":
            self.cells, mask = getattr(self.base, "cells", None), self.handler_mask
            if mask is not None and self.event_shape and tuple(mask.shape) == self.shape:
                self.cells, self.handler_mask = mask if self.cells is None else mask & self.cells, None

    def layers(self) -> Iterator[Any]:
        """The distribution and those that it wraps or transforms, outermost first."""
        layer = self.distribution
        while layer is not None:
            yield layer
            layer = getattr(layer, "base_dist", None)

    @property
    def base(self) -> Any:
        """The distribution under any masks, expansions, censoring and ``to_event``."""
        return next(layer for layer in self.layers() if not distributions.is_wrapper(layer))

    @cached_property
    def leaves(self) -> list[UnnormalizedBase]:
        """The unnormalized distributions that it is made of."""
        return [] if self.distribution is None else distributions.leaves(self.distribution)

    @property
    def censored(self) -> CensoredBase | None:
        return next((layer for layer in self.layers() if isinstance(layer, CensoredBase)), None)

    @property
    def unnormalized(self) -> bool:
        """Whether the host cannot give its log probability."""
        return bool(self.leaves) or any(
            isinstance(each, CensoredBase) for each in distributions.tree(self.distribution)
        )

    @property
    def learned(self) -> bool:
        """Whether it is latent with a learned prior, which depends on no parameter and may have no density."""
        return self.kind == "latent" and isinstance(self.base, LearnedBase)

    @property
    def mixes(self) -> bool:
        """Whether its density is known, even up to a constant, only given the normalizers of its `leaves`."""
        return distributions.mixes(self.distribution)

    @property
    def inflated(self) -> bool:
        return any(map(distributions.is_inflated, distributions.tree(self.distribution)))

    @property
    def normalized(self) -> bool:
        """Whether the host vouches for the density's constant, given those of any `leaves`."""
        return not self.flat and distributions.is_normalized(self.distribution)

    @property
    def separable(self) -> bool:
        """Whether the entries of its value are independent."""
        return not self.base.event_shape and not self.flat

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
        masks += [] if self.cells is None else [self.cells]
        return reduce(and_, masks) if masks else None

    def log_prob(self, backend: Backend, value: Array = None, masked: bool = True) -> Array:
        """The log density of `value`, or else of the site's own, without its scale."""
        xp, by_cell = backend.xp, self.cells is not None and self.separable
        distribution = self.distribution if (masked and not by_cell) or self.mask is None else self.base
        if value is None and by_cell:
            first = self.value.reshape(-1)[xp.argmax(backend.floating(self.value == self.value).reshape(-1))]
            value = xp.where(self.value == self.value, self.value, xp.where(first == first, first, 1.0))
        value = self.value if value is None else value
        value = xp.astype(value, xp.int32) if self._takes_indices(backend) else backend.floating(value)
        result = self.permitting(distribution.log_prob, value)
        if masked and by_cell:
            rows = result.shape[: result.ndim - len(self.event_shape)]
            return xp.sum(xp.where(self.mask, result, 0.0).reshape((*rows, -1)), axis=-1)
        return xp.where(self.handler_mask, result, 0.0) if masked and self.handler_mask is not None else result

    def permitting(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a method of the distribution, which may call those of its `leaves`."""
        known = {leaf.identity: self.of_leaf(index) for index, leaf in enumerate(self.leaves)}
        with permitted(known if self.unnormalized else None):
            return self.evaluate(function, *args)

    def of_leaf(self, index: int) -> Known:
        return self.known.setdefault(index, Known(inflated=self.inflated))

    def declared(self, backend: Backend) -> Any:
        """Its true support, with any bounds as the model computed them."""
        return self.evaluate(distributions.declared, backend, self.base)

    def ends(self, backend: Backend) -> list[Array]:
        """The bounds that the support declares."""
        return Ends.listed(backend, self.declared(backend))

    def support(self, backend: Backend, event_shape: tuple[int, ...]) -> Support:
        return parse_support(backend, self.declared(backend), event_shape)

    def _takes_indices(self, backend: Backend) -> bool:
        """Whether the density may index with its value. The hosts' others take floats, even those of counts."""
        if self.kind == "factor" or self.leaves:
            return False
        if distributions.is_categorical(self.distribution):
            return True
        # A user's own density gets integers where the user's data are integers, as it would from the host.
        whole = not distributions.is_hosts(self.base) and backend.xp.isdtype(self.value.dtype, "integral")
        return whole and not is_constraint(self.base.support, "boolean") and not self.base.event_shape
