"""A model's arguments, as arrays that can be named, compared and replaced."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr

from sm_ppl.backends import Array, Backend
from sm_ppl.data.columns import Columns
from sm_ppl.data.tables import as_numbers, as_table
from sm_ppl.errors import ScoreMatchingError


@dataclass(frozen=True)
class _Slot:
    name: str


@dataclass(frozen=True)
class Arguments:
    """Arguments with their arrays taken out.

    A table reaches the model in one of two forms: as a matrix, or as it is. A dict of columns is first tried as it
    is, and any other table or series as an array.

    Attributes
    ----------
    arrays : dict
        The arrays, under the names that the model's signature gives them.
    tables : dict
        The tables and series among the arguments, as the user gave them.
    columns : Columns
        The names of their columns.
    second_form : collection of str
        Those of them that take the other form.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    arrays: dict[str, Array] = field(default_factory=dict)
    tables: dict[str, Any] = field(default_factory=dict)
    columns: Columns = field(default_factory=Columns)
    second_form: Collection[str] = ()

    @classmethod
    def read(
        cls, backend: Backend, model: Any, args: Any, kwargs: Any = None, *, second_form: Collection[str] = ()
    ) -> "Arguments":
        """Take the arrays out, in the form that the back end's models take."""
        return cls.take(backend, model, args, kwargs, second_form).converted(backend)

    @classmethod
    def take(cls, backend: Backend, model: Any, args: Any, kwargs: Any, second_form: Collection[str]) -> "Arguments":
        """Take the arrays out, in the precision that they were given in."""
        arrays, tables, names = {}, {}, {}

        def take(name: str, value: Any) -> Any:
            table = as_table(value)
            if table or (hasattr(value, "to_numpy") and hasattr(value, "__array__")):
                tables[name] = value
            if table:
                names[name] = table.names
            is_dict = isinstance(value, Mapping) and not isinstance(value, xr.Dataset)
            whole = name in tables and is_dict != (name in second_form)
            # A list of tables is no array, since each has names of its own.
            whole = whole or (type(value) is list and any(map(as_table, value[:1])))
            array = None if whole else _given_array(backend, value, name)
            if array is None:
                return _descend(take, name, value)
            arrays[name] = array
            return _Slot(name)

        if isinstance(known := getattr(_unwrapped(model), "columns", None), Columns):
            args, kwargs = align_arguments(known, model, args, kwargs)
        args, kwargs = _map_arguments(take, model, args, kwargs)
        columns = Columns(names, [name for name in names if name not in arrays])
        return cls(args, kwargs, arrays, tables, columns, second_form)

    def converted(self, backend: Backend) -> "Arguments":
        return replace(self, arrays={name: _converted(backend, array) for name, array in self.arrays.items()})

    def filled(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword arguments, as the model gets them."""

        def fill(name: str, value: Any) -> Any:
            return self.arrays[value.name] if isinstance(value, _Slot) else _descend(fill, name, value)

        return fill("", self.args), fill("", self.kwargs)

    def call(self, model: Callable[..., Any]) -> Any:
        args, kwargs = self.filled()
        return model(*args, **kwargs)

    def with_arrays(self, arrays: Mapping[str, Array]) -> "Arguments":
        return replace(self, arrays={**self.arrays, **arrays})


def as_array(backend: Backend, value: Any, name: str) -> Array:
    """`value` as an array that the model can compute with, or None if it does not hold numbers."""
    array = _given_array(backend, value, name)
    return None if array is None else _converted(backend, array)


def align_arguments(columns: Columns, model: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments, with the columns of their tables in the known order."""
    present = [*positional_names(model, len(args)), *(kwargs or ())]

    def align(name: str, value: Any) -> Any:
        return _descend(align, name, columns.align(name, value, present))

    return _map_arguments(align if columns.names else lambda _, value: value, model, args, kwargs)


def positional_names(model: Any, count: int) -> list[str]:
    model = _unwrapped(model)
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"args[{i}]" for i in range(len(names), count))][:count]


def _given_array(backend: Backend, value: Any, name: str) -> Array:
    if backend.is_array(value):
        return value
    # jit makes a tracer of each item of a list or dict.
    if type(value) is list and _starts_with_tracer(backend, value):
        items = [_given_array(backend, item, name) for item in value]
        shapes = {getattr(item, "shape", None) for item in items}
        return backend.xp.stack(items) if len(shapes) == 1 and None not in shapes else None
    if type(value) is dict and as_table(value) and any(map(backend.is_traced, value.values())):
        return backend.xp.stack(list(value.values()), 1)
    numbers = as_numbers(value)
    if numbers is not None and numbers.dtype.kind == "c":
        raise ScoreMatchingError(f"'{name}' is complex. Pass its real and imaginary parts as two columns.")
    return numbers


def _starts_with_tracer(backend: Backend, value: Any) -> bool:
    return _starts_with_tracer(backend, value[0]) if type(value) is list and value else backend.is_traced(value)


def _converted(backend: Backend, array: Array) -> Array:
    if not backend.is_array(array):
        array = array.astype({"f": float, "b": bool}.get(array.dtype.kind, np.int64))
    return backend.argument(array)


def _map_arguments(
    visit: Callable[[str, Any], Any], model: Any, args: Any, kwargs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = tuple(map(visit, positional_names(model, len(args)), args))
    return positional, {name: visit(name, value) for name, value in (kwargs or {}).items()}


def _descend(visit: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    if type(value) is dict:
        return {key: visit(f"{name}[{key!r}]", item) for key, item in value.items()}
    if type(value) in (tuple, list) and not all(map(np.isscalar, value)):
        return type(value)(visit(f"{name}[{i}]", item) for i, item in enumerate(value))
    return value


def _unwrapped(model: Any) -> Any:
    """The hosts' handlers wrap a model in `fn` or a partial."""
    if not callable(model):
        raise ScoreMatchingError(f"The model must be callable, not {type(model).__name__}. Its data comes after it.")
    inner = getattr(model, "fn", None) or next(filter(callable, getattr(model, "args", ())[1:]), None)
    return model if inner is None else _unwrapped(inner)
