"""What the shared code needs from Pyro or NumPyro."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Backend, Function, Nuts
from sm_ppl.tracing.site import Site

Choose = Callable[[Site], Array]
"""Gives the value of a param, sample or plate site, or None to leave it to the host."""


@dataclass(frozen=True)
class Host(ABC):
    """A probabilistic programming library and its array framework."""

    backend: Backend

    @property
    @abstractmethod
    def library(self) -> Any:
        """The ``pyro`` or ``numpyro`` module."""

    @property
    @abstractmethod
    def unnormalized(self) -> Any:
        """The host's ``Unnormalized`` class."""

    @property
    @abstractmethod
    def learned(self) -> Any:
        """The host's class for a score model as a distribution."""

    @abstractmethod
    def unvalidated(self) -> AbstractContextManager[Any]:
        """Switch off the host's validation, which cannot be traced, and keep other threads' calls waiting."""

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Work alone, in float64 and without validation, then put back all of the host's global state.

        NumPy does not warn of overflow or NaN in here: trial steps cause both, and results are checked for them.
        """
        with self.unvalidated(), self.backend.float64(), np.errstate(all="ignore"):
            yield

    @abstractmethod
    def run(self, call: Callable[[], Any], choose: Choose, trees: dict[str, Any], seed: Any = 0) -> dict[str, Site]:
        """Run a model unseen by outer handlers. Plates that `choose` leaves alone are not subsampled.

        A param that is a pytree becomes a site for each leaf. `trees` keeps what later runs need to know of
        the model's networks.
        """

    def flatten(self, values: Mapping[str, Any]) -> dict[str, Array]:
        """Values by site, with a pytree's leaves under the names that `run` gives them."""
        return dict(values)

    @abstractmethod
    def hidden(self) -> AbstractContextManager[Any]:
        """Keep the sites inside from all outer handlers."""

    @abstractmethod
    def intercept(
        self, call: Callable[[], Any], hide: Collection[str], held: Mapping[str, Array], trees: dict[str, Any]
    ) -> tuple[dict[str, Array], dict[str, Site]]:
        """Run a model under the outer handlers, which do not see `hide` or `held`.

        They see no density for an unnormalized latent site. Returns the values of all sites, and the
        sites that are hidden or unnormalized.
        """

    @abstractmethod
    def normal(self, shape: tuple[int, ...]) -> Array:
        """Standard normal noise from the random stream of the inference that is running."""

    @abstractmethod
    def transform(self, site: Site) -> Any:
        """The host's transform from unconstrained coordinates to a param's or latent's constraint."""

    @abstractmethod
    def stored_params(self, trees: dict[str, Any]) -> Mapping[str, Array]:
        """The values that the host keeps for param sites, given what `run` has noted of a model in `trees`."""

    @abstractmethod
    def draw(self, site: Site, seed: Any) -> Array:
        """A new value for a site with an ordinary distribution, given a seed from `map_random`."""

    @abstractmethod
    def map_random(self, function: Function, count: int, seed: int, *args: Any) -> Any:
        """Stack ``function(seed, *items)`` over `count` independent seeds, mapping over `args` too."""

    @abstractmethod
    def nuts(
        self, log_density: Function, start: np.ndarray, settings: Nuts, record: Function
    ) -> tuple[dict[str, np.ndarray], str]:
        """Run NUTS from each row of `start`, and return ArviZ's statistics and the route taken.

        ``record(chain, positions)`` receives all positions, those of warm-up included, as they come. If they came
        by a shortcut that then fails, `Failed` is raised for the caller's ``plan.run``.
        """
