"""A table's columns one by one, with the kind of values that each one's dtype declares."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from sm_ppl.data.tables import as_matrix, as_numbers, as_table
from sm_ppl.errors import ScoreMatchingError


@dataclass(frozen=True)
class Column:
    """`values` are NaN where missing. They are the positions of categories, unless those are unordered numbers."""

    label: Any
    values: np.ndarray
    kind: Literal["number", "ordered", "unordered"] = "number"
    is_numeric: bool = True

    @cached_property
    def codes(self) -> np.ndarray:
        """The rank of each value among those that occur, from zero."""
        return np.where(np.isnan(self.values), np.nan, np.unique(self.values, return_inverse=True)[1])

    @property
    def distinct(self) -> int:
        return int(np.nanmax(self.codes, initial=-1)) + 1


def read_columns(value: Any, label: str, categories: bool) -> list[Column]:
    """Only with `categories` may columns hold anything but numbers."""
    table = as_table(value)
    if table and categories:
        return [_read(name, column) for name, column in zip(table.labels, table.columns, strict=True)]
    matrix = as_matrix(value, label)
    if table is None and np.ndim(value) != 2:
        raise ScoreMatchingError(f"{label} must be a table of numbers, with rows and columns.")
    return [Column(*each) for each in zip(table.labels if table else range(matrix.shape[1]), matrix.T, strict=True)]


def _read(label: Any, column: Any) -> Column:
    if isinstance(getattr(column, "dtype", None), pd.ArrowDtype):
        column = column.array.__arrow_array__()
    series = None if isinstance(column, pd.Series) else nw.from_native(column, series_only=True, pass_through=True)
    if isinstance(series, nw.Series) and series.dtype in (nw.Categorical, nw.Enum):
        levels = series.cat.get_categories().to_list()
        column = pd.Categorical(series.to_list(), levels, nw.is_ordered_categorical(series))
    declared, numbers = isinstance(getattr(column, "dtype", None), pd.CategoricalDtype), as_numbers(column)
    ordered = declared and column.dtype.ordered
    if numbers is not None and numbers.dtype.kind != "c" and not ordered:
        return Column(label, numbers.astype(float), "unordered" if declared else "number")
    column = column if declared else pd.Series(np.asarray(column, object))
    if not declared and pd.api.types.infer_dtype(column.dropna()) != "string":
        raise ScoreMatchingError(f"Column {label!r} holds neither numbers, text nor categories. Convert it or drop it.")
    if not declared and pd.to_numeric(column.dropna(), errors="coerce").notna().mean() > 0.5:
        raise ScoreMatchingError(
            f"Column {label!r} is text that holds mostly numbers. Convert it, as with pd.to_numeric(errors='coerce'), "
            "or declare it categorical."
        )
    codes = pd.Categorical(column).codes
    return Column(label, np.where(codes < 0, np.nan, codes), "ordered" if ordered else "unordered", False)
