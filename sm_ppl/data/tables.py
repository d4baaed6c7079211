"""The one reader of users' containers."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import xarray as xr

from sm_ppl.errors import ScoreMatchingError, listed


class Table(NamedTuple):
    """Any container with named columns.

    Attributes
    ----------
    labels : list
        The columns' labels, which need not be text.
    column : callable
        Gives the column at a position.
    select : callable
        Gives a container of the same kind, with the columns at some positions.
    """

    labels: list[Any]
    column: Callable[[int], Any]
    select: Callable[[Sequence[int]], Any]

    @property
    def names(self) -> list[str]:
        return [str(label) for label in self.labels]

    @property
    def columns(self) -> list[Any]:
        return [self.column(i) for i in range(len(self.labels))]


def as_table(value: Any) -> Table | None:
    """None unless `value` is a data frame, a labelled xarray, a structured array or a dict of columns."""

    def keyed(source: Any, labels: list[Any], select: Callable[[list[Any]], Any]) -> Table:
        return Table(labels, lambda i: source[labels[i]], lambda chosen: select([labels[i] for i in chosen]))

    if isinstance(value, pd.DataFrame):
        return Table(list(value.columns), lambda i: value.iloc[:, i], lambda chosen: value.iloc[:, chosen])
    if isinstance(value, xr.DataArray):
        labels = value.indexes.get(value.dims[-1]) if value.ndim == 2 else None
        # A numeric coordinate, such as time, is a measurement and no name.
        named = labels is not None and labels.inferred_type == "string"
        return Table(list(labels), lambda i: value[:, i], lambda chosen: value[:, chosen]) if named else None  # type: ignore[arg-type]
    if isinstance(value, xr.Dataset):
        return keyed(value, list(value), value.__getitem__)
    if isinstance(value, np.ndarray):
        return keyed(value, list(value.dtype.names), value.__getitem__) if value.dtype.names else None
    if isinstance(value, Mapping):
        shapes = {(len(a),) if isinstance(a, list | range) else getattr(a, "shape", ()) for a in value.values()}
        is_table = len(shapes) == 1 and len(shapes.pop()) == 1
        return keyed(value, list(value), lambda keys: {key: value[key] for key in keys}) if is_table else None
    if nw.dependencies.is_into_dataframe(value):
        frame = nw.from_native(value, eager_only=True)
        return keyed(value, frame.columns, lambda names: frame.select(names).to_native())
    return None


def length_of(value: Any) -> int | None:
    """The number of rows of an array, a list or a table."""
    table = as_table(value)
    value = table.column(0) if table and table.labels else value
    return len(value) if isinstance(value, list) or len(getattr(value, "shape", ())) else None


def take_rows(value: Any, index: slice | np.ndarray) -> Any:
    """Some rows of an array or a table, by position, in the same kind of container."""
    if nw.dependencies.is_pyarrow_table(value):
        return nw.from_native(value)[index].to_native()
    return getattr(value, "iloc", value)[index]


def as_numbers(value: Any) -> np.ndarray | None:
    """`value` as an array, or None if it does not hold numbers. Cells that are missing or masked become NaN."""
    if (table := as_table(value)) is not None:
        columns = [as_numbers(column) for column in table.columns]
        shapes = {np.shape(column) for column in columns}  # type: ignore[arg-type]
        return np.stack(columns, 1) if len(shapes) == 1 and len(shapes.pop()) == 1 else None  # type: ignore[arg-type]
    if isinstance(value, np.generic) or not (isinstance(value, list | range) or hasattr(value, "__array__")):
        return None
    masked_items = isinstance(value, list) and any(map(np.ma.isMaskedArray, value))
    try:
        array = np.ma.stack(value) if masked_items else np.asanyarray(value)
    except ValueError:  # A ragged list.
        return None
    missing, array = np.ma.getmask(array), np.asarray(array)
    if array.dtype == object:
        missing = missing | pd.isna(array)
        if not all(isinstance(item, Number | np.bool_) for item in array[~missing]):
            return None
        array = np.array(np.where(missing, np.nan, array).tolist()).reshape(array.shape)
        array = array.astype(float) if array.dtype == object else array  # Decimals and fractions.
    if array.dtype.kind not in "biufc":
        return None
    return np.where(missing, np.nan, array) if missing.any() else array


def not_numeric(label: str, value: Any) -> str:
    """Say what keeps `value` from being an array of numbers."""
    table = as_table(value)
    pairs = zip(table.names, table.columns, strict=True) if table else ()
    if text := [name for name, column in pairs if as_numbers(column) is None]:
        return f"{label} is not numeric in column {listed(text)}"
    return f"{label} is not numeric, or not rectangular"


def as_matrix(value: Any, label: str) -> np.ndarray:
    """Floats with the rows on the first axis, and all else on the second."""
    array = as_numbers(value.tolist() if hasattr(value, "detach") else list(value) if type(value) is tuple else value)
    if array is None or array.dtype.kind == "c":
        raise ScoreMatchingError(f"{not_numeric(label, value)}. Pass a table of numbers: convert or drop any text.")
    if not array.ndim or not array.size:
        raise ScoreMatchingError(f"{label} has no rows. Pass a table of numbers.")
    return array.reshape(len(array), -1).astype(float)
