"""The rows of a model's arguments as batches, whether they are in memory, on disk or on other workers."""

import hashlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from math import prod
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pandas as pd

from sm_ppl.backends import Backend, Function
from sm_ppl.data.arguments import as_array
from sm_ppl.data.loaders import Spool, is_loader, spool
from sm_ppl.data.tables import take_rows
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.shortcuts import Failed

BATCH_ROWS = 19_200
"""The rows of a batch, and of the pilot sample, which share their compiled programs. It divides among devices."""

LONG_ROWS = 50_000
LONG_NUMBERS = 500_000
"""Data is long past both of these, where batches start to be faster than all the rows at once."""

MAX_HELD_NUMBERS = 20_000_000
"""The most that is taken all at once where batches will not do, and that a result keeps."""

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""A model's positional and keyword arguments."""


class Batch(NamedTuple):
    """Some of the rows, padded to a fixed number.

    Attributes
    ----------
    call : Call or None
        The model's arguments, or None for the single batch of data that the model already holds.
    weights : ndarray or float
        Zero for padding.
    first : int
        The number of its first row, counting over all workers.
    """

    call: Call | None = None
    weights: Any = 1.0
    first: int = 0


@dataclass(frozen=True, eq=False)
class Data:
    """A model's arguments, of which the longest arrays hold its rows. ``Data(backend)`` is a single batch.

    Attributes
    ----------
    rows, numbers : int
        Over all workers.
    own : range
        This worker's rows.
    like : array or None
        An argument as the user placed it on devices.
    """

    backend: Backend
    call: Call = field(default_factory=lambda: ((), {}))
    rows: int = 0
    numbers: int = 0
    own: range = range(0)
    batch_rows: int = 0
    like: Any = None

    @classmethod
    def of(cls, backend: Backend, call: Call, batch_rows: int | None = None) -> "Data":
        """Arguments that this worker has to itself."""
        rows = max((array.shape[0] for array in _arrays(call)), default=0)
        numbers = sum(prod(array.shape) for array in _arrays(call) if array.shape[0] == rows)
        return cls(backend, call, rows, numbers, range(rows), min(batch_rows or BATCH_ROWS, rows))

    @classmethod
    def open(cls, backend: Backend, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> "Data":
        """Every worker of a distributed run must call this. Workers that hold the same rows have copies."""
        args = tuple(each for arg in args for each in (spool(backend, arg) if is_loader(arg) else [arg]))
        given = _arrays((args, dict(kwargs or {})))
        like = max(given, key=lambda array: array.shape[0], default=None)
        data = replace(cls.of(backend, _mapped(backend.local, (args, dict(kwargs or {})))), like=like)
        rows, numbers = data.rows, data.numbers
        if len(backend.gather(None)) == 1:
            return data
        if not given:
            raise ScoreMatchingError("With several workers, pass each one's rows as arrays or batches.")
        worker = uuid4()
        workers, counts, sizes, digests = zip(*backend.gather((worker, rows, numbers, data.digest())), strict=True)
        if len(set(digests)) == 1:
            return data
        first = sum(counts[: workers.index(worker)])
        return replace(
            data,
            rows=sum(counts),
            numbers=sum(sizes),
            own=range(first, first + rows),
            batch_rows=min(BATCH_ROWS, sum(counts)),
        )

    @property
    def is_long(self) -> bool:
        return self.rows > LONG_ROWS and self.numbers > LONG_NUMBERS

    @property
    def fits_in_memory(self) -> bool:
        return self.numbers <= MAX_HELD_NUMBERS or not self.is_long

    @property
    def columns(self) -> list[Any]:
        """The arguments that hold this worker's rows."""
        return [array for array in _arrays(self.call) if array.shape[0] == len(self.own)]

    def take(self, index: slice | np.ndarray) -> Call:
        """The arguments with some of this worker's rows, in the containers that they came in."""
        return self._with_columns(self._rows(index))

    def whole(self) -> Call:
        """The arguments with the rows of all workers."""
        if len(self.own) < self.rows:
            return self._gathered(slice(None))
        return _mapped(lambda array: array[:] if isinstance(array, Spool) else array, self.call)

    def unsharded(self) -> "Data":
        """The rows of all workers, for each."""
        return Data.of(self.backend, self.whole()) if len(self.own) < self.rows else self

    def pilot(self) -> Call:
        """The arguments with a batch of rows chosen at random, or all of them if they are fewer."""
        if self.rows <= BATCH_ROWS:
            return self.whole()
        chosen = np.sort(np.random.default_rng(0).choice(self.rows, BATCH_ROWS, replace=False))
        return self._gathered(chosen[(chosen >= self.own.start) & (chosen < self.own.stop)] - self.own.start)

    def labels(self, clusters: Any) -> np.ndarray:
        """The rows' `clusters` from all workers."""
        for column in self.columns:
            if isinstance(column, Spool):
                column.require_fixed_order()
        return np.concatenate(self._gather(np.atleast_1d(self.backend.numpy(clusters))))

    def batches(self) -> Iterator[Batch]:
        """This worker's rows."""
        if not self.rows:
            yield Batch()
        size = self.batch_rows
        for first in range(0, len(self.own), size or 1):
            real = min(size, len(self.own) - first)
            index = slice(first, first + size) if real == size else first + np.arange(size) % real
            yield Batch(self.take(index), 1.0 * (np.arange(size) < real), self.own.start + first)

    def fold(self, function: Callable[[Batch], Sequence[Any]]) -> list[Any]:
        """Add up what `function` gives for each batch of each worker. Arrays are summed, and lists joined."""
        total, error = None, None
        try:
            for batch in self.batches():
                found = function(batch)
                total = list(found) if total is None else list(map(operator.add, total, found))
        except (ScoreMatchingError, Failed) as failure:
            error = failure
        # A worker that raised alone would leave the others waiting.
        totals, errors = zip(*self._gather((total, error)), strict=True)
        if error := next(filter(None, errors), None):
            raise error
        return [reduce(operator.add, parts) for parts in zip(*filter(None, totals), strict=True)]

    def over_workers(self, total: np.ndarray) -> np.ndarray:
        return reduce(operator.add, self._gather(total))

    def digest(self) -> str:
        """Of this worker's rows."""
        state = hashlib.sha256()
        for first in range(0, len(self.own), BATCH_ROWS):
            for values in map(self._numeric, self._rows(slice(first, first + BATCH_ROWS))):
                state.update((values.astype(str) if values.dtype == object else values).tobytes())
        return state.hexdigest()

    def first_missing(self) -> int | None:
        """The first row with a value that is missing or infinite."""

        def search(batch: Batch) -> tuple[list[int]]:
            arrays = [self._numeric(array) for array in _arrays(batch.call) if array.shape[0] == len(batch.weights)]
            bad = [~np.isfinite(array).reshape(len(array), -1).all(1) for array in arrays if array.dtype != object]
            return ((batch.first + np.flatnonzero(np.any(bad, axis=0))[:1]).tolist(),)

        return min(self.fold(search)[0], default=None)

    def _rows(self, index: slice | np.ndarray) -> list[Any]:
        return [take_rows(column, index) for column in self.columns]

    def _gather(self, value: Any) -> list[Any]:
        return self.backend.gather(value) if len(self.own) < self.rows else [value]

    def _gathered(self, index: slice | np.ndarray) -> Call:
        def joined(parts: Sequence[Any]) -> Any:
            if len(parts) == 1:
                return parts[0]
            if isinstance(parts[0], pd.DataFrame | pd.Series):
                return pd.concat(parts)
            return np.concatenate(list(map(self._numeric, parts)))

        return self._with_columns([joined(parts) for parts in zip(*self._gather(self._rows(index)), strict=True)])

    def _numeric(self, array: Any) -> np.ndarray:
        numbers = as_array(self.backend, array, "data")
        return np.asarray(array, object) if numbers is None else self.backend.numpy(numbers)

    def _with_columns(self, columns: list[Any]) -> Call:
        remaining = iter(columns)
        return _mapped(lambda array: next(remaining) if array.shape[0] == len(self.own) else array, self.call)


def _mapped(function: Function, value: Any) -> Any:
    """Apply `function` to each array or table inside plain tuples and dicts."""
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(_mapped(function, item) for item in value)
    return function(value) if isinstance(getattr(value, "shape", None), tuple) and value.shape else value


def _arrays(value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, value)
    return found
