"""A model bound to its arguments, as a function of one unconstrained vector."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Backend, Values
from sm_ppl.data.arguments import Arguments, as_array
from sm_ppl.data.tables import not_numeric
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.supports import Box
from sm_ppl.tracing.coordinates import Coordinates, has_hosts_coordinates
from sm_ppl.tracing.failures import explaining
from sm_ppl.tracing.host import Choose, Host
from sm_ppl.tracing.site import Site

_SEPARATOR = "\0"


def leaf_key(site: str, index: int, fact: str) -> str:
    """The name under which a run's values give one of `Known`'s facts about a leaf of a site."""
    return _SEPARATOR.join([site, str(index), fact])


class Parameter(NamedTuple):
    """A param or latent site, and its place in the unconstrained vector. `layer` flags a module's matrix."""

    name: str
    latent: bool
    place: slice
    free_shape: tuple[int, ...]
    constrained: bool
    layer: bool


class Run(NamedTuple):
    """One run of a program. `values` holds the params and latents, constrained, and `point` is None or gave them.

    `log_gauge` is the part of `log_jacobian` that a mode in constrained coordinates needs too.
    """

    program: "Program"
    values: Mapping[str, Array]
    sites: dict[str, Site]
    log_jacobian: Any = 0.0
    point: Array = None
    log_gauge: Any = 0.0

    def of_kind(self, *kinds: str) -> list[Site]:
        return [site for site in self.sites.values() if site.kind in kinds]


@dataclass(frozen=True)
class Program:
    """A model with its arguments.

    Attributes
    ----------
    held : dict
        Values of the param, latent and plate sites that are not estimated.
    placeholders : dict
        Stand-in data for sites that were given none and are to be drawn.
    parameters : tuple of Parameter
        The sites that are estimated.
    start : ndarray
        Their unconstrained starting values.
    trees : dict
        The host's notes on the model's networks.
    gaps : frozenset of str or None
        The observed sites that hold NaN, if missing cells are to be marginalized.
    walls : dict
        For some coordinates, the interval that the data confines them to. A point's own are free on that.
    normalize : callable or None
        Adds to the values of a run the normalizers of a mixture's components, where a caller does not.
    masses : dict
        For each latent field that is normalized, its log normalizer as a function of a run.
    """

    host: Host
    model: Any
    arguments: Arguments
    held: Mapping[str, Array] = field(default_factory=dict)
    placeholders: Mapping[str, Array] = field(default_factory=dict)
    parameters: tuple[Parameter, ...] = ()
    start: np.ndarray = field(default_factory=lambda: np.zeros(0))
    trees: dict[str, Any] = field(default_factory=dict)
    gaps: frozenset[str] | None = None
    walls: Mapping[int, Box] = field(default_factory=dict)
    normalize: Callable[[Mapping[str, Array]], Mapping[str, Array]] | None = None
    masses: Mapping[str, Callable[["Run"], Array]] = field(default_factory=dict)

    @property
    def backend(self) -> Backend:
        return self.host.backend

    def with_arrays(self, arrays: Mapping[str, Array]) -> "Program":
        """The same program on other arguments."""
        converted = {name: self.backend.argument(array) for name, array in arrays.items()}
        return replace(self, arguments=self.arguments.with_arrays(converted))

    def run(self, values: Mapping[str, Array], data: Any = None, arrays: Any = None, seed: Any = 0) -> Run:
        """Run at constrained `values`, with other `data` at observed sites or other argument `arrays`."""
        known = {**self.held, **(self.normalize(values) if self.normalize else values), **(data or {})}
        sites = self.sites(lambda site: self.value_of(site, known), arrays, seed)
        for key in [key for key in known if _SEPARATOR in key]:
            name, index, fact = key.split(_SEPARATOR)
            setattr(sites[name].of_leaf(int(index)), fact, known[key])
        return Run(self, values, sites)

    def intercepted(self, hide: Collection[str], held: Values) -> Run:
        """Run under the caller's own handlers, which choose the values. They do not see `hide` or `held`."""
        values, sites = self.host.intercept(lambda: self.arguments.call(self.model), hide, held, self.trees)
        values = {name: value for name, value in values.items() if name not in hide}
        for site in sites.values():
            site.value = self.value_of(site, {}) if site.kind == "observed" else site.value
        return Run(self, values, sites)

    def holding(self, values: Mapping[str, Array]) -> "Program":
        """The same program with nothing to estimate."""
        return replace(self, held={**self.held, **values}, parameters=(), start=np.zeros(0), walls={}, masses={})

    def at(self, point: Array) -> Run:
        """Run at an unconstrained point. A site's support may depend on the sites before it."""
        xp, values, terms, gauges, given = self.backend.xp, {}, [], [], point
        for index, interval in self.walls.items():
            value, log_jacobian = interval.from_free(self.backend, given[index : index + 1])
            point = xp.concat([point[:index], value, point[index + 1 :]])
            terms.append(log_jacobian)
        parameters = {parameter.name: parameter for parameter in self.parameters}

        def choose(site: Site) -> Array:
            if site.name in parameters and site.name not in values:
                parameter, transform = parameters[site.name], self.transform(site)
                free = xp.reshape(point[parameter.place], parameter.free_shape)
                values[site.name] = transform(free)
                if parameter.latent and parameter.constrained:
                    terms.append(xp.sum(transform.log_abs_det_jacobian(free, values[site.name])))
                if isinstance(transform, Coordinates):
                    gauges.append(transform.log_gauge(free))
            return self.value_of(site, values if site.name in values else self.held)

        sites = self.sites(choose)
        reached = {name for name, site in sites.items() if site.kind in ("param", "latent")} - self.held.keys()
        if uneven := reached ^ parameters.keys():
            raise ScoreMatchingError(
                f"The model reached {listed(sorted(uneven))} on one run but not on another. Declare every param and "
                "latent site on every run, outside any branch."
            )
        sites = self.run(values).sites if self.normalize else sites
        return Run(self, values, sites, sum(terms), given, sum(gauges))

    def point_of(self, run: Run) -> Array:
        """Undo `at`."""
        if run.point is not None:
            return run.point
        free = [self.transform(run.sites[p.name]).inv(run.values[p.name]) for p in self.parameters]
        return self.backend.xp.concat([each.reshape(-1) for each in free])

    def probe(self, seed: int) -> Run:
        """Run near the start, away from any zeros and symmetries that hide a dependence."""
        return self.at(self.backend.array(self.near(self.start, seed)))

    def density_sites(self) -> list[Site]:
        """Those that add to the log density."""
        return self.probe(0).of_kind("latent", "observed", "factor")

    def near(self, point: np.ndarray, seed: int, spread: float = 0.1) -> np.ndarray:
        return point + spread * np.random.default_rng(seed).uniform(-1, 1, point.shape)

    def names(self, coordinates: np.ndarray | None = None) -> str:
        """The estimated sites, or those that own the flagged coordinates."""
        return listed([p.name for p in self.parameters if coordinates is None or coordinates[p.place].any()])

    def flags(self, field: str) -> np.ndarray:
        """A flag of the parameters, for each coordinate."""
        sizes = [prod(p.free_shape) for p in self.parameters]
        flags = np.repeat([getattr(p, field) for p in self.parameters], sizes).astype(bool)
        return flags | self.walled if field == "constrained" else flags

    @property
    def walled(self) -> np.ndarray:
        """Flags the coordinates that have `walls`."""
        return np.isin(np.arange(len(self.start)), list(self.walls))

    def explaining(self, what: str | None) -> AbstractContextManager[None]:
        """Raise a failure of the user's code as a `ModelError`. The library's own bugs pass as they are."""
        return explaining(what, self.arguments)

    def sites(self, choose: Choose, arrays: Any = None, seed: Any = 0) -> dict[str, Site]:
        """Run with the values that `choose` gives."""
        given: dict[str, Array] = {}

        def observe(site: Site) -> Array:
            if site.name in self.placeholders:
                site.kind, site.value = "observed", self.placeholders[site.name]
            if site.kind == "missing" and self.gaps is not None:  # So that obs_mask merges a row's completion.
                return given[site.name.removesuffix("_unobserved") + "_observed"]
            value = given[site.name] = choose(site)
            if site.name in (self.gaps or ()):
                site.cells = value == value if site.cells is None else site.cells & (value == value)
            return value

        arguments = self.arguments.with_arrays(arrays or {})
        sites = self.host.run(lambda: arguments.call(self.model), observe, self.trees, seed)
        for name, mass in self.masses.items():
            sites[name].of_leaf(0).log_mass = mass(Run(self, {}, sites))
        return sites

    def value_of(self, site: Site, known: Mapping[str, Array]) -> Array:
        """A site's known value or its data, or None for the host to choose."""
        if site.name in known:
            return known[site.name]
        if site.kind == "missing":
            return self.backend.array(np.full(site.shape, 0.5))
        if site.kind != "observed":
            return None
        value = as_array(self.backend, site.value, site.name)
        if value is None and (np.isscalar(site.value) or isinstance(site.value, tuple)):
            value = as_array(self.backend, np.array(site.value, object), site.name)
        if value is None:
            raise ScoreMatchingError(f"{not_numeric(f'site {site.name!r}', site.value)}. Convert or drop any text.")
        # Integers stay so where the model may index with them.
        discrete = not site.unnormalized and site.distribution.support.is_discrete
        return self.backend.array(value) if discrete else self.backend.floating(self.backend.array(value))

    def transform(self, site: Site) -> Any:
        """From a site's unconstrained coordinates to its value."""
        if site.kind == "latent" and site.constraint.is_discrete:
            raise ScoreMatchingError(_discrete_latent(site))
        if site.kind == "latent" and site.leaves and not has_hosts_coordinates(self.backend, site):
            return Coordinates(self.backend, site)
        try:
            return self.host.transform(site)
        except NotImplementedError:
            raise ScoreMatchingError(
                f"site '{site.name}' has the support {site.constraint}, which has no unconstrained coordinates. "
                "Give a direction an unnormalized prior, such as sm.VonMisesFisher."
            ) from None


def _discrete_latent(site: Site) -> str:
    return (
        f"site '{site.name}' is a discrete latent, which is neither sampled nor enumerated. Sum it out by observing "
        "the host's mixture: MixtureSameFamily(Categorical(weights), Unnormalized(log_density, batch_shape=(k,))), "
        "where log_density gives a value for each of the k components, or a family with k rows of parameters."
    )
