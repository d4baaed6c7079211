"""Densities that can be evaluated, sampled and used as models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
from scipy.stats import rankdata

from sm_ppl.backends import Array, Function
from sm_ppl.data.arguments import Arguments, as_array
from sm_ppl.data.columns import Columns
from sm_ppl.data.tables import as_numbers, as_table, not_numeric
from sm_ppl.densities.base import Part
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.fields import Dependent
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.program import Run

_MATCHED_ROWS = 2000
"""How many rows serve to recognize a table's column in a site's data."""


class ScoreModel(ABC):
    """An unnormalized density and its score, made by an adapter such as `from_potential`, or by `fit`.

    It is also a model: ``score_model(x)`` observes the rows of `x`.

    Attributes
    ----------
    has_density : bool
        False for a network that outputs the score itself.
    columns : Columns
        The names of the columns that it was fitted to, by which it aligns a table.
    """

    has_density = True
    columns = Columns()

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
        x : array, table or dict of arrays
            Points, with any batch shape before the shape of one.

        Returns
        -------
        array
            One value for each point.
        """
        with self._setting(x):
            return self._export(self.conditional.of_data(self._read(x)), x)

    def score(self, x: Any) -> Any:
        """The gradient of the log density.

        Parameters
        ----------
        x : array, table or dict of arrays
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
        return scores if _by_site(x, self.conditional.block.parts) else next(iter(scores.values()))

    def distribution(self) -> Any:
        """This density or score as a distribution of the host, to use as a prior.

        Its parameters stay as they are. A value has the shape of one row, and is flat if the row spans several sites.

        Returns
        -------
        Distribution
            `sample_posterior` takes any. With a density, so does the host's own inference.
        """
        density = self.conditional
        if density.batch_shape:
            raise ScoreMatchingError(
                f"{density.block.label} has a density for each of its rows, but a prior needs one. Pass the covariates "
                "of a single row to from_model."
            )
        if density.block.frame:
            raise ScoreMatchingError(
                f"{density.block.label} has bounds that depend on its parameters or rows, but a prior needs fixed "
                "ones. Write it with from_potential, and give the fitted bounds as support=."
            )
        if density.block.support.discrete(density.block.width).any():
            raise ScoreMatchingError(
                f"{density.block.label} is discrete, but a learned prior is sampled by its gradient. Sum over its "
                "states in a factor, with log_density."
            )
        return self.host.learned(self, self._prior_log_density)

    def _prior_log_density(self, x: Array) -> Array:
        """`log_density` of values of `distribution`."""
        backend, block = self.host.backend, self.conditional.block
        batch = x.shape[: x.ndim - (len(block.parts[0].event_shape) if len(block.parts) == 1 else 1)]

        def of_rows(rows: Array) -> Array:
            parts = block.split(rows, tuple(rows.shape[:-1]))
            return self.log_density(parts if len(parts) > 1 else parts[block.parts[0].name])

        rows = x.reshape((-1, block.width))
        # A caller's float32 trace would narrow the fitted parameters.
        narrow = backend.is_traced(x) and x.dtype.itemsize < 8
        return (backend.vmap(backend.in_float64(of_rows)) if narrow else of_rows)(rows).reshape(batch)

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
        backend, names, table = self.host.backend, [part.name for part in parts], as_table(x)
        by_site, entries = _by_site(x, parts), table.labels if table else x if isinstance(x, Mapping) else ()
        if by_site and not all(name in entries for name in names):
            raise ScoreMatchingError(f"Pass a dict or table with the entries {listed(names)}.")
        values = {}
        for part in parts:
            given = self.columns.align(f"x[{part.name!r}]", x[part.name]) if by_site else self.columns.align("x", x)
            plain = np.isscalar(given) or isinstance(given, tuple)
            value = as_array(backend, np.asarray(given) if plain else given, part.name)
            if value is None:
                raise ScoreMatchingError(f"{not_numeric(f'Site {part.name!r}', given)}. Convert or drop any text.")
            if tuple(value.shape[max(value.ndim - len(part.event_shape), 0) :]) != part.event_shape:
                raise ScoreMatchingError(
                    f"Site '{part.name}' takes rows of shape {part.event_shape}, but got {tuple(value.shape)}."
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

    def __init__(self, run: Run, block: Block, columns: Mapping[str, list[str]], unchecked: bool = False) -> None:
        """`columns` names each site's columns, where known. With `unchecked`, no fit has compared it with its rows."""
        super().__init__(run.program.host)
        block = block.as_rows(run) if isinstance(block, Dependent) else block
        self._run, self._block, self.unchecked = run, block, unchecked
        known = {part.name: columns[part.name] for part in block.parts if part.name in columns}
        names = {f"x[{site!r}]": each for site, each in known.items()}
        self.columns = Columns({"x": known[block.parts[0].name], **names} if known and len(block.parts) == 1 else names)

    @cached_property
    def conditional(self) -> Conditional:
        sites = [self._run.sites[part.name] for part in self._block.parts if part.is_site]
        if any(site.inflated for site in sites) and not self._block.support.discrete(self._block.width).all():
            raise ScoreMatchingError(
                f"{self._block.label} has an atom at zero, and so no density. Use sample_predictive."
            )
        with self.host.backend.placed(dict(self._run.values)), self.host.isolated():
            return Conditional(self._run, self._block)

    def __call__(self, x: Any) -> None:
        parts = self._block.parts
        if self._block.frame:
            raise ScoreMatchingError(f"{self._block.label} has bounds for each of its own rows. Use the model itself.")
        self._observe(x, parts, [part.support for part in parts], self.log_density)


def site_columns(run: Run, block: Block) -> dict[str, list[str]]:
    """The names of the columns of each part that is a matrix, where the model took them from a table."""
    arguments, found = run.program.arguments, {}
    for part, value in zip(block.parts, block.values(run).values(), strict=True):
        if part.argument is not None:
            found[part.name] = arguments.columns.names.get(part.argument)
        elif value.ndim == 2 and arguments.columns.names:
            found[part.name] = _recognized(run.program.backend.numpy(value), arguments)
    return {site: names for site, names in found.items() if names}


def _recognized(x: np.ndarray, arguments: Arguments) -> list[str] | None:
    """The columns that equal those of `x` or, as after a change of units, have their ranks."""
    tables = [table for table in map(as_table, arguments.tables.values()) if table]
    columns = {name: as_numbers(column) for t in tables for name, column in zip(t.names, t.columns, strict=True)}
    rows = slice(None, None, 1 + len(x) // _MATCHED_ROWS)
    candidates = {name: a[rows] for name, a in columns.items() if a is not None and a.shape == x.shape[:1]}
    for view in (np.float64, rankdata):
        known = {view(column).tobytes(): name for name, column in candidates.items()}
        names = [known.get(view(column).tobytes(), "") for column in x[rows].T]
        if all(names) and len(set(names)) == len(names):
            return names
    # The model has mixed the columns, as in dividing each row by its norm.
    same_shape = [
        name for name, a in arguments.arrays.items() if name in arguments.columns.names and a.shape == x.shape
    ]
    return arguments.columns.names[same_shape[0]] if len(same_shape) == 1 else None


def _by_site(x: Any, parts: tuple[Part, ...]) -> bool:
    """Whether `x` has an entry for each site, as against being the rows or the columns of the only one."""
    if len(parts) > 1 or not isinstance(x, Mapping):
        return len(parts) > 1
    return not (parts[0].event_shape and len(x) > 1 and as_table(x))
