"""A potential function as a model."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.densities.base import Part
from sm_ppl.errors import ScoreMatchingError, listed, require_known
from sm_ppl.tracing.binding import bind_program
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.score_model import ScoreModel
from sm_ppl.tracing.structure import find_structure
from sm_ppl.tracing.validation import require_valid_rows


class Potential(ScoreModel):
    """The density ``exp(-potential_fn(z))``."""

    def __init__(self, host: Host, potential_fn: Function, example: Any, params: Any, support: Any) -> None:
        super().__init__(host)
        self._potential, self._by_name = potential_fn, isinstance(example, Mapping)
        if params is not None and not isinstance(params, Mapping):
            raise ScoreMatchingError("params must be a dict of starting values, (value, constraint) pairs or priors.")
        self._params = params and {name: self._read_entry(name, entry) for name, entry in params.items()}
        self.example = {}
        for name, value in (example if self._by_name else {"x": example}).items():
            self.example[name] = host.backend.numpy(value).astype(float)[None]
        if isinstance(support, Mapping):
            require_known("support", support, list(self.example))
        self._parts = tuple(Part(name, value.shape[1:]) for name, value in self.example.items())
        self._supports = [support.get(name) if isinstance(support, Mapping) else support for name in self.example]

    def __call__(self, x: Any) -> None:
        params = {name: self._declare(name, entry) for name, entry in (self._params or {}).items()}

        def log_density(point: dict[str, Array]) -> Array:
            z = point if self._by_name else point["x"]
            # A potential from initialize_model runs a model of its own.
            with self.host.hidden():
                energy = self._potential(z) if self._params is None else self._potential(z, params)
            if np.prod(getattr(energy, "shape", 0)) != 1:
                raise ScoreMatchingError("potential_fn must return a single value, as an array, for a single point.")
            return -energy.reshape(())

        self._observe(x, self._parts, self._supports, self.host.backend.vmap(log_density))

    @cached_property
    def conditional(self) -> Conditional:
        if priors := [name for name, entry in (self._params or {}).items() if hasattr(entry, "log_prob")]:
            raise ScoreMatchingError(
                f"The parameter {listed(priors)} has a prior but no value. Use fit(...).score_model, or "
                "from_model(score_model, x, params=...)."
            )
        with self.host.isolated():
            program = bind_program(self.host, self, (self.example,))
            blocks = find_structure(program).blocks
            run = program.at(self.host.backend.array(program.start))
            require_valid_rows(run, blocks[0])
            return Conditional(run, blocks[0])

    def _read_entry(self, name: str, entry: Any) -> Any:
        """A prior, or else a starting value and its constraint."""
        if hasattr(entry, "log_prob"):
            return entry.to_event(len(entry.batch_shape))
        constrained = isinstance(entry, tuple) and hasattr(entry[-1], "check")
        value, constraint = entry if constrained else (entry, self.host.library.distributions.constraints.real)
        value = self.host.backend.numpy(value)
        if value.dtype.kind not in "biuf":
            raise ScoreMatchingError(f"params['{name}'] must be an array, a (value, constraint) pair or a prior.")
        return value.astype(float), constraint

    def _declare(self, name: str, entry: Any) -> Array:
        if hasattr(entry, "log_prob"):
            return self.host.library.sample(name, entry)
        return self.host.library.param(name, self.host.backend.array(entry[0]), constraint=entry[1])
