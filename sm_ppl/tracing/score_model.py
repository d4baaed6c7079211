"""Densities that can be evaluated, sampled and used as models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.data.arguments import as_array
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.tracing.blocks import Block, Part
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.program import Run


class ScoreModel(ABC):
    """An unnormalized density and its score, made by an adapter such as `from_potential`, or by `fit`.

    It is also a model: ``score_model(x)`` observes the rows of `x`.

    Attributes
    ----------
    has_density : bool
        False for a network that outputs the score itself.
    """

    has_density = True

    def __init__(self, host: Host) -> None:
        self.host = host

    @property
    @abstractmethod
    def conditional(self) -> Conditional:
        """The density that samplers work on."""

    @abstractmethod
    def __call__(self, x: Any) -> None:
        """Observe the rows of `x`."""

    def log_density(self, x: Any) -> Array:
        """The unnormalized log density.

        Parameters
        ----------
        x : array or dict of arrays
            Points, with any batch shape before the shape of one.

        Returns
        -------
        array
            One value for each point.
        """
        with self._setting(x):
            return self._export(self.conditional.log_density(self._read(x)), x)

    def score(self, x: Any) -> Any:
        """The gradient of the log density.

        Parameters
        ----------
        x : array or dict of arrays
            Points, with any batch shape before the shape of one.

        Returns
        -------
        array or dict of arrays
            Shaped like `x`.
        """
        with self._setting(x):
            flat = self._read(x)
            score = self.conditional.score(flat)
            parts = self.conditional.block.split(score, tuple(flat.shape[:-1]))
            scores = {name: self._export(value, x) for name, value in parts.items()}
        return scores if isinstance(x, Mapping) or len(scores) > 1 else next(iter(scores.values()))

    def _setting(self, x: Any) -> AbstractContextManager[Any]:
        traced = any(map(self.host.backend.is_traced, x.values() if isinstance(x, Mapping) else [x]))
        return self.host.unvalidated() if traced else self.host.isolated()

    def _export(self, value: Array, x: Any) -> Array:
        return self.host.backend.like_input(value, next(iter(x.values())) if isinstance(x, Mapping) else x)

    def _read(self, x: Any) -> Array:
        conditional, xp = self.conditional, self.host.backend.xp
        flat = conditional.block.join(xp, self._points(x, conditional.block.parts))
        batch = tuple(flat.shape[:-1])
        try:
            batch = np.broadcast_shapes(batch, conditional.batch_shape)
        except ValueError:
            raise ScoreMatchingError(
                f"{conditional.block.label} has a density for each of its rows, of shape {conditional.batch_shape}, "
                f"but got points of shape {batch}. For other rows, pass their covariates to from_model."
            ) from None
        return xp.broadcast_to(flat, (*batch, flat.shape[-1]))

    def _points(self, x: Any, parts: tuple[Part, ...]) -> dict[str, Array]:
        backend, names = self.host.backend, [part.name for part in parts]
        by_name = isinstance(x, Mapping) or len(parts) > 1
        if by_name and not (hasattr(x, "keys") and all(name in x for name in names)):
            raise ScoreMatchingError(f"Pass a dict with the entries {listed(names)}.")
        values = {}
        for part in parts:
            given = x[part.name] if by_name else x
            value = as_array(backend, given if hasattr(given, "ndim") and given.ndim else np.asarray(given), part.name)
            if value is None or tuple(value.shape[max(value.ndim - len(part.event_shape), 0) :]) != part.event_shape:
                raise ScoreMatchingError(
                    f"Site '{part.name}' takes numeric rows of shape {part.event_shape}, but got {np.shape(given)}."
                )
            values[part.name] = backend.floating(backend.array(value))
        return values

    def _observe(self, x: Any, parts: tuple[Part, ...], supports: list[Any], log_density: Function) -> None:
        """Declare each part, then give them their joint density, a function of a dict of rows."""
        library, xp, values = self.host.library, self.host.backend.xp, self._points(x, parts)
        if any(values[part.name].ndim != len(part.event_shape) + 1 for part in parts):
            shapes = {name: tuple(value.shape) for name, value in values.items()}
            raise ScoreMatchingError(
                f"The data must have its rows on exactly one leading axis, but has shape {shapes}."
            )
        with library.plate("rows", len(values[parts[0].name])):
            for part, support in zip(parts, supports, strict=True):
                flat = self.host.unnormalized(
                    lambda y: xp.zeros_like(y.reshape(len(y), -1)[:, 0]),
                    support=support,
                    event_shape=part.event_shape,
                )
                values[part.name] = library.sample(part.name, flat, obs=values[part.name])
            library.factor("log_density", log_density(values))


class Fitted(ScoreModel):
    """One block of a model, at given values of the parameters."""

    def __init__(self, run: Run, block: Block) -> None:
        super().__init__(run.program.host)
        self._run, self._block = run, block

    @cached_property
    def conditional(self) -> Conditional:
        with self.host.isolated():
            return Conditional(self._run, self._block)

    def __call__(self, x: Any) -> None:
        parts = self._block.parts
        self._observe(x, parts, [part.support for part in parts], self.log_density)
