"""Models in which a score-matching factor replaces the scored sites, for the hosts' own inference."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function, Values
from sm_ppl.data.arguments import Arguments, align_arguments
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.surrogates.base import Surrogate
from sm_ppl.surrogates.guards import Guard, same_observations, unchanged
from sm_ppl.tracing.coordinates import has_hosts_coordinates
from sm_ppl.tracing.priors import log_priors
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure


class Matched(ABC):
    """The user's model, with an energy in place of the scored sites.

    Attributes
    ----------
    guards : list
        Checks that each call's arguments suit what the energy was prepared from.
    observe : callable
        A check of the scored sites' values in each call.
    """

    def __init__(self, program: Program, structure: Structure) -> None:
        self.program, self.structure = program, structure
        self.guards: list[Guard] = []
        self.observe: Callable[[Values], None] = lambda _: None

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.given(self.read(args, kwargs))

    def given(self, given: Arguments) -> None:
        """Run on arguments that `read` has taken."""
        program, host = self.program, self.program.host
        arguments, checked = given.converted(host.backend), [guard(given) for guard in self.guards]
        held = {name: host.backend.array(host.backend.numpy(value)) for name, value in self.held.items()}
        step = Program(host, program.model, arguments, trees=program.trees, gaps=program.gaps)
        run = step.intercepted(self.structure.replaced, held)
        self.observe({name: run.sites[name].value for name in self.structure.replaced & run.sites.keys()})
        with host.backend.placed(arguments.arrays):
            energy = self.energy(run)
        host.library.factor("score_matching", -prod(checked) * energy)

    @property
    def plan(self) -> str:
        return str(self.program.backend.plan)

    @property
    def held(self) -> Mapping[str, Array]:
        return {}

    def read(self, args: Any, kwargs: Any) -> Arguments:
        """The arguments with their columns aligned, in the precision that they were given in."""
        program = self.program
        try:
            args, kwargs = align_arguments(program.arguments.columns, program.model, args, kwargs)
        except ScoreMatchingError as error:
            remedy = "For other data or other full_args, make a new loss or call score_matched again."
            raise ScoreMatchingError(f"{error} {remedy}") from None
        return Arguments.take(program.backend, program.model, args, kwargs, program.arguments.second_form)

    @abstractmethod
    def energy(self, run: Run) -> Array:
        """The stand-in for the scored sites' negative log likelihood."""


class Calibrated(Matched):
    """The calibrated energy of the data that it was made from.

    Parameters
    ----------
    remedy : str
        What to say to a caller who passes other data.
    batches : bool, optional
        Whether calls may pass a batch of the rows.
    """

    rebuild: Function

    def __init__(
        self, program: Program, structure: Structure, surrogate: Surrogate, remedy: str, batches: bool = False
    ) -> None:
        super().__init__(program, structure)
        self.surrogate = surrogate
        self.guards = [unchanged(program, structure, remedy, batches)]
        if not batches:
            self.observe = same_observations(program, structure)
        self._shapes = {name: tuple(value.shape) for name, value in program.probe(0).values.items()}

    def __reduce__(self) -> Any:
        # Pyro pickles a model for its parallel chains. Compiled functions do not pickle, so start afresh.
        return self.rebuild, ()

    @property
    def held(self) -> Mapping[str, Array]:
        return self.program.held

    def energy(self, run: Run) -> Array:
        values = run.values
        for name, shape in self._shapes.items():
            if tuple(np.shape(values[name])) != shape:
                raise ScoreMatchingError(
                    f"Site '{name}' has shape {tuple(np.shape(values[name]))}, but {shape} on the full data. "
                    "Calibration needs each latent whole: do not vectorize particles or subsample it, or pass a "
                    "number as calibration=."
                )
        backend = self.program.backend
        with self.program.host.unvalidated():
            return self._energy({name: backend.floating(backend.array(values[name])) for name in self._shapes})

    @cached_property
    def _energy(self) -> Function:
        def energy(values: Values) -> Array:
            run = self.surrogate.program.run(values)
            return self.surrogate.energy(run) - log_priors(run)

        return self.program.backend.in_float64(energy)


def require_hosts_coordinates(program: Program) -> None:
    run = program.probe(0)
    for site in [run.sites[each.name] for each in program.parameters if run.sites[each.name].leaves]:
        if not has_hosts_coordinates(program.backend, site):
            raise ScoreMatchingError(
                f"Site '{site.name}' is latent on a support that the host's own inference has no coordinates for. Use "
                "sample_posterior or fit."
            )
    if program.walls:
        raise ScoreMatchingError(
            f"The data rules out some values of {program.names(program.walled)}, "
            "which sets a bound, and the host's own inference would step on to them. Use sample_posterior, or a prior "
            "whose support keeps every row inside the bound."
        )
