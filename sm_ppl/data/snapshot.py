"""Whether a model's arguments are still those that something was computed from."""

from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from functools import partial
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from sm_ppl.backends import Array, Backend
from sm_ppl.data.arguments import Arguments, positional_names
from sm_ppl.data.tables import as_numbers, as_table

_ABSENT = object()


class Snapshot:
    """A copy of every value in a model's arguments, however deep it lies.

    Parameters
    ----------
    rows : collection of int
        The sizes of the axes that hold rows, if later arguments are batches of these. Else empty.
    """

    def __init__(self, backend: Backend, model: Any, arguments: Arguments, rows: Collection[int] = ()) -> None:
        self.backend, self.model, self.rows = backend, model, rows
        self._hashes: dict[Any, np.ndarray] = {}
        found = leaves(backend, model, arguments).items()
        self.values = {path: leaf.copy() if isinstance(leaf, np.ndarray) else leaf for path, leaf in found}

    def agreement(self, arguments: Arguments) -> dict[str, Array]:
        """For the path to each value, whether it is unchanged. The answer is traced if the value is."""
        given = leaves(self.backend, self.model, arguments)
        pairs = {path: (self.values.get(path, _ABSENT), given.get(path, _ABSENT)) for path in self.values | given}
        if not self.rows:
            return {path: self._equal(*pair) for path, pair in pairs.items()}
        axes = {path: self._row_axes(*pair) for path, pair in pairs.items()}
        # Arrays that were cut alike are the columns of one table.
        tables: dict[tuple[int, int], dict[str, int]] = {}
        for path, (old, new) in pairs.items():
            for axis in axes[path]:
                columns = tables.setdefault((old.shape[axis], new.shape[axis]), {})
                if len(axes[path]) == 1 and object not in (old.dtype, new.dtype) and not path.endswith(".index"):
                    columns[path] = axis
        shares = {some / all_rows for all_rows, some in tables}
        found = {path: self._suits_batch(*pair, shares) for path, pair in pairs.items() if not axes[path]}
        return found | {" and ".join(each): self._has_rows(each, given) for each in tables.values() if each}

    def _row_axes(self, old: Any, new: Any) -> list[int]:
        """The axes along which `new` is shaped like a batch of `old`, or like all its rows."""
        if not (isinstance(old, np.ndarray) and hasattr(new, "ndim")) or old.ndim != new.ndim or not old.ndim:
            return []
        cut = [axis for axis in range(old.ndim) if old.shape[axis] != new.shape[axis]] or [0]
        return cut if all(old.shape[axis] in self.rows for axis in cut) else []

    def _has_rows(self, axes: dict[str, int], given: Mapping[str, Array]) -> Array:
        """Whether each row of a batch, across all its arrays, is a row of the whole."""
        xp = self.backend.xp if any(self.backend.is_traced(given[path]) for path in axes) else np
        # The host may have rounded either side to single precision.
        widths = [min(given[path].dtype.itemsize, self.values[path].dtype.itemsize) for path in axes]
        columns = tuple((*item, "f8" if width == 8 else "f4") for item, width in zip(axes.items(), widths, strict=True))
        if columns not in self._hashes:
            self._hashes[columns] = np.sort(_row_hashes(np, self.values, columns))
        known, batch = xp.asarray(self._hashes[columns]), _row_hashes(xp, given, columns)
        if len(batch) == len(known):
            return batch.sum(dtype=np.uint32) == known.sum(dtype=np.uint32)
        return (known[xp.searchsorted(known, batch) % len(known)] == batch).all()

    def _suits_batch(self, old: Any, new: Any, shares: set[float]) -> Array:
        """Whether a value that is no batch is unchanged, or only says which rows the batch has or how many."""
        if not hasattr(new, "ndim") or not isinstance(old, np.ndarray):
            is_index = (old is None or old is _ABSENT) and hasattr(new, "ndim") and new.ndim and new.dtype.kind in "iu"
            return bool(is_index) or self._equal(old, new)
        if old.dtype == object or new.dtype == object or old.shape != new.shape:
            return self._equal(old, new)
        xp = self.backend.xp if self.backend.is_traced(new) else np
        same = self._equal(old, new)
        for share in shares if not old.ndim and old.dtype.kind != "b" else ():
            same = same | xp.isclose(new, old * share) | xp.isclose(new, old / share)
        return same

    def _equal(self, old: Any, new: Any) -> Array:
        traced = self.backend.is_traced(new)
        if not (isinstance(old, np.ndarray) and (traced or isinstance(new, np.ndarray))):
            return old is new or (type(old) is type(new) and (old == new) is True)
        if old.shape != new.shape or (old.dtype == object) != (new.dtype == object):
            return False
        if old.dtype == object:
            return pd.Series(old.ravel()).equals(pd.Series(new.ravel()))
        if not traced and np.array_equal(old, new):
            return True
        # The host may have rounded either one to single precision.
        with np.errstate(over="ignore"):
            same = (new == old) | (new == old.astype(np.float32)) | (new.astype(np.float32) == old)
        return (same | (np.isnan(old) & (new != new))).all()


@np.errstate(all="ignore")
def _row_hashes(xp: Any, arrays: Mapping[str, Array], columns: Sequence[tuple[str, int, str]]) -> Array:
    """32 bits for each row, from the path, the axis of rows and the precision of each array. It can be traced."""
    parts = []
    for path, axis, dtype in columns:
        rows = xp.moveaxis(arrays[path].astype(dtype), axis, 0)
        # Zero and NaN each have several patterns of bits, and JAX flushes the tiniest numbers to zero.
        values = xp.where(xp.abs(rows) > np.finfo(np.float32).tiny, rows, 0).astype(dtype)
        parts.append(values.ravel().view(np.uint32).reshape(len(rows), -1))
    # Mixed again after the sum, or the total over rows would not show which cells go together.
    return _mixed(_mixed(xp.concat(parts, axis=1)).sum(1, dtype=np.uint32, keepdims=True))[:, 0]


def _mixed(bits: Array) -> Array:
    """Shifts fold the high bits into the low ones, and odd multipliers, which differ by column, do the reverse."""
    for factors in np.random.default_rng(0).integers(2**32, size=(2, bits.shape[1]), dtype=np.uint32) | 1:
        bits = (bits ^ (bits >> 16)) * factors
    return bits


def leaves(backend: Backend, model: Any, arguments: Arguments) -> dict[str, Any]:
    """By path, the arrays, which are NumPy's unless they are traced, and whatever else has no parts."""

    seen: dict[int, Any] = {}

    def walk(path: str, value: Any, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        # Weights that are being trained are sites of the model, and no data.
        is_weight = above and backend.is_array(value) and getattr(value, "requires_grad", False)
        if is_weight or id(value) in above or id(value) in seen:
            return
        if backend.is_array(value):
            yield path, value if backend.is_traced(value) else backend.numpy(value)
        elif type(value) in (list, tuple) and value and all(backend.is_traced(v) and not v.ndim for v in value):
            yield path, backend.xp.stack(value)
        elif (array := _as_leaf(value)) is not None:
            yield path, array
        elif (parts := _parts(value)) is None:
            yield path, value
        else:
            if ".__class__" in parts:  # Objects may refer to each other by any number of paths.
                seen[id(value)] = value
            for step, part in parts.items():
                yield from walk(path + step, part, (*above, id(value)))

    args, kwargs = arguments.filled()
    named = dict(zip(positional_names(model, len(args)), args, strict=True)) | kwargs
    return {path: leaf for name, value in named.items() for path, leaf in walk(name, value, ())}


def _as_leaf(value: Any) -> np.ndarray | None:
    flat = type(value) in (list, tuple, range) and all(map(np.isscalar, value))
    if flat or isinstance(value, Number | np.generic):
        value = np.asarray(value)
    if isinstance(value, type) or not hasattr(value, "__array__") or as_table(value):
        return None
    numbers = as_numbers(value)
    return np.asarray(value).astype(object) if numbers is None else numbers


def _parts(value: Any) -> dict[str, Any] | None:
    """What a value is made of, by the step that leads to each part."""
    if isinstance(value, str | bytes | Set | type | ModuleType):
        return {"": frozenset(value)} if isinstance(value, set) else None
    if table := as_table(value):
        index = {".index": value.index} if isinstance(value, pd.DataFrame) else {}
        return {f"[{name!r}]": column for name, column in zip(table.names, table.columns, strict=True)} | index
    if isinstance(value, Mapping | Sequence):
        return {f"[{key!r}]": item for key, item in (value.items() if isinstance(value, Mapping) else enumerate(value))}
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return {".__code__": value.__code__, ".__closure__": cells, ".__defaults__": value.__defaults__}
    if isinstance(value, MethodType | partial):
        return {"()": (value.__func__, value.__self__) if isinstance(value, MethodType) else value.__reduce__()[2]}
    state = object.__getstate__(value)
    if state is None:
        return None
    plain, slots = state if isinstance(state, tuple) else (state, {})
    attributes = {**(plain or {}), **slots}
    # What a cached property holds follows from the rest, and appears only once it is used.
    kept = {f".{name}": item for name, item in attributes.items() if not _is_cached(type(value), name)}
    return {".__class__": type(value), **kept}


def _is_cached(kind: type, name: str) -> bool:
    attribute = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    return hasattr(attribute, "__get__") and not hasattr(attribute, "__set__") and not callable(attribute)
