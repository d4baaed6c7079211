"""Models in which a score-matching factor replaces the scored sites, for the hosts' own inference."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.data.arguments import Arguments
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.terms import Term
from sm_ppl.surrogates.adjusted import Calibration
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.structure import Structure
from sm_ppl.tracing.validation import require_finite_loss, require_valid_rows


class Matched(ABC):
    """The user's model, with an energy in place of the scored sites."""

    def __init__(self, program: Program, structure: Structure) -> None:
        self.program, self.structure = program, structure

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        program, host = self.program, self.program.host
        arguments = self.read(args, kwargs)
        held = {name: host.backend.array(host.backend.numpy(value)) for name, value in self.held.items()}
        values = host.intercept(lambda: arguments.call(program.model), self.structure.replaced, held, program.trees)
        host.library.factor("score_matching", -self.energy(arguments, {**values, **held}))

    @property
    def held(self) -> Mapping[str, Array]:
        return {}

    def read(self, args: Any, kwargs: Any) -> Arguments:
        program = self.program
        return Arguments.read(program.backend, program.model, args, kwargs, keep_tables=program.arguments.keep_tables)

    @abstractmethod
    def energy(self, arguments: Arguments, values: Mapping[str, Array]) -> Array:
        """The stand-in for the scored sites' negative log likelihood."""


class Calibrated(Matched):
    """The calibrated energy of the data that it was made from.

    Parameters
    ----------
    remedy : str or None
        What to say to a caller who passes other data, or None where that is a batch of the same data.
    """

    rebuild: Function

    def __init__(self, program: Program, structure: Structure, calibration: Calibration, remedy: str | None) -> None:
        super().__init__(program, structure)
        self.calibration, self.remedy = calibration, remedy
        self._shapes = {name: tuple(value.shape) for name, value in program.probe(0).values.items()}
        self._data = {name: program.backend.numpy(array).copy() for name, array in program.arguments.arrays.items()}

    def __reduce__(self) -> Any:
        # Pyro pickles a model for its parallel chains. Compiled functions do not pickle, so start afresh.
        return self.rebuild, ()

    @property
    def held(self) -> Mapping[str, Array]:
        return self.program.held

    def read(self, args: Any, kwargs: Any) -> Arguments:
        arguments, backend = super().read(args, kwargs), self.program.backend
        if self.remedy is None:
            return arguments
        given = arguments.arrays
        same = arguments.constants == self.program.arguments.constants and given.keys() == self._data.keys()
        for name, data in self._data.items():
            same = same and data.shape == np.shape(given[name])
            # Single precision is allowed for, and the comparison of long data costs no more than a step.
            if same and not backend.is_traced(given[name]):
                step = max(1, data.size // 10_000) | 1
                ours, theirs = (a.ravel()[::step].astype(float) for a in (data, backend.numpy(given[name])))
                same = np.allclose(ours, theirs, rtol=1e-6, atol=0, equal_nan=True)
        if not same:
            raise ScoreMatchingError(f"The arguments differ from those that the loss was calibrated on. {self.remedy}")
        return arguments

    def energy(self, arguments: Arguments, values: Mapping[str, Array]) -> Array:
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
        return self.program.backend.in_float64(
            lambda values: self.calibration.energy(self.calibration.loss.program.run(values))
        )


class Direct(Matched):
    """A multiple of the loss on each step's own rows, with fresh noise."""

    def __init__(self, program: Program, structure: Structure, terms: list[Term], weight: float) -> None:
        super().__init__(program, structure)
        self.weight = weight
        self._settings = [(term.block, term.objective, term.scales) for term in terms]

    def energy(self, arguments: Arguments, values: Mapping[str, Array]) -> Array:
        host, backend = self.program.host, self.program.backend
        program, total = Program(host, self.program.model, arguments, trees=self.program.trees), 0.0
        with host.unvalidated():
            run = program.run(values)
            for block, objective, scales in self._settings:
                x = block.rows(run).x
                noise = backend.array(host.normal(objective.noise_shape(*x.shape)), x)
                term = Term(run, block, objective, scales, noise)
                if not (backend.is_traced(x) or backend.is_traced(term.count)):
                    require_valid_rows(run, block)
                losses = term.losses(run)
                if not backend.is_traced(losses):
                    require_finite_loss(run, block, ~np.isfinite(backend.numpy(losses)))
                total = total + backend.xp.sum(term.count * losses)
        return self.weight * total
