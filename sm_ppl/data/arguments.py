"""A model's arguments, as arrays that can be named, compared and replaced."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from sm_ppl.backends import Array, Backend
from sm_ppl.errors import ScoreMatchingError


@dataclass(frozen=True)
class _Slot:
    name: str


@dataclass(frozen=True)
class Arguments:
    """Arguments with their arrays taken out.

    Attributes
    ----------
    arrays : dict
        The arrays, under the names that the model's signature gives them.
    tables : dict
        The DataFrames and Series that some of them came from.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arrays: dict[str, Array] = field(default_factory=dict)
    tables: dict[str, Any] = field(default_factory=dict)
    keep_tables: bool = False

    @classmethod
    def read(
        cls, backend: Backend, model: Any, args: Any, kwargs: Any = None, *, keep_tables: bool = False
    ) -> "Arguments":
        arrays, tables = {}, {}

        def take(name: str, value: Any) -> Any:
            is_table = isinstance(value, pd.DataFrame | pd.Series)
            array = None if is_table and keep_tables else as_array(backend, value, name)
            if array is None:
                return _descend(take, name, value)
            arrays[name] = array
            if is_table:
                tables[name] = value
            return _Slot(name)

        names = _positional_names(model, len(args))
        slots = tuple(map(take, names, args))
        return cls(
            slots,
            {name: take(name, value) for name, value in (kwargs or {}).items()},
            arrays,
            tables,
            keep_tables,
        )

    def call(self, model: Callable[..., Any]) -> Any:
        def fill(name: str, value: Any) -> Any:
            return self.arrays[value.name] if isinstance(value, _Slot) else _descend(fill, name, value)

        return model(*fill("", self.args), **fill("", self.kwargs))

    @property
    def constants(self) -> list[Any]:
        """The numbers and strings among the arguments."""
        return [v for v in (*self.args, *self.kwargs.values()) if isinstance(v, int | float | str)]

    def with_arrays(self, arrays: Mapping[str, Array]) -> "Arguments":
        return replace(self, arrays={**self.arrays, **arrays})

    def describe(self) -> str:
        return ", ".join(f"{name} {tuple(array.shape)}" for name, array in self.arrays.items()) or "no arrays"


def as_array(backend: Backend, value: Any, name: str) -> Array:
    """`value` as an array that the model can compute with, or None if it does not hold numbers."""
    if backend.is_array(value):
        return backend.argument(value)
    numbers = _numbers(value)
    if numbers is None:
        return None
    if numbers.dtype.kind == "c":
        raise ScoreMatchingError(f"'{name}' is complex. Pass its real and imaginary parts as two columns.")
    return backend.argument(numbers.astype({"f": float, "b": bool}.get(numbers.dtype.kind, np.int64)))


def _numbers(value: Any) -> np.ndarray | None:
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan) if value.mask.any() else value.data
    if isinstance(value, np.generic) or not (isinstance(value, list | range) or hasattr(value, "__array__")):
        return None
    try:
        array = np.asarray(value)
        if array.dtype == object and not any(isinstance(item, str) for item in array.flat):
            present = np.where(pd.isna(array), np.nan, array)
            array = np.array(present.tolist()).reshape(array.shape)
    except ValueError:  # A ragged list.
        return None
    return array if array.dtype.kind in "biufc" else None


def _descend(visit: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    if type(value) is dict:
        return {key: visit(f"{name}[{key!r}]", item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(visit(f"{name}[{i}]", item) for i, item in enumerate(value))
    return value


def _positional_names(model: Any, count: int) -> list[str]:
    if not callable(model):
        raise ScoreMatchingError(f"The model must be callable, not {type(model).__name__}. Its data comes after it.")
    # The hosts' handlers wrap a model in `fn` or a partial, and torch modules in `forward`.
    inner = getattr(model, "fn", None) or next(filter(callable, getattr(model, "args", ())[1:]), None)
    if inner is not None:
        return _positional_names(inner, count)
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"args[{i}]" for i in range(len(names), count))][:count]
