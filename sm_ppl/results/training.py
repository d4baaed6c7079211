"""What a fit knows of its training data, once the rows are gone."""

import hashlib
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from sm_ppl.data.columns import Columns
from sm_ppl.data.tables import as_numbers, as_table
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.score_model import site_columns
from sm_ppl.tracing.structure import Structure

_SINGLE_PRECISION_SPREAD = 1e-4
"""Values that spread over less than this share of their size are told apart by double precision alone."""

_PIECE = 50_000


@dataclass(frozen=True)
class Training:
    """Its fields are fit for JSON.

    Attributes
    ----------
    columns : Columns
        Those of the model's arguments.
    site_columns : dict
        Those of each scored site.
    digests : sequence of str
        One for each data set that was fitted. There are none where the fit never held all its rows, or was
        saved in format 1.
    lost : sequence of str
        The options of `fit` that a saved file could not keep.
    """

    columns: Columns = field(default_factory=Columns)
    site_columns: dict[str, list[str]] = field(default_factory=dict)
    digests: Sequence[str] = ()
    lost: Sequence[str] = ()

    @classmethod
    def of(cls, run: Run, structure: Structure, has_data: bool) -> "Training":
        sites = {site: names for block in structure.blocks for site, names in site_columns(run, block).items()}
        columns = run.program.arguments.columns
        return cls(columns, sites, [data_digest(run, structure, columns)] if has_data else [])


def data_digest(run: Run, structure: Structure, columns: Columns) -> str:
    """A digest of a model's arguments, with these `columns` of its tables, and of any other scored data."""
    arguments = run.program.arguments
    arrays = [array for _, array in sorted(arguments.arrays.items())]
    for name, given in sorted(arguments.tables.items()):
        # The arrays of a dict of columns are among the others already.
        if name not in arguments.arrays and type(given) is not dict:
            table = as_table(given)
            found = dict(zip(table.names, table.columns, strict=True)) if table else {}
            chosen = [found[each] for each in columns.names.get(name, found) if each in found] if table else [given]
            arrays += map(_as_codes, chosen)
    for block in structure.blocks:
        arrays += [run.sites[part.name].value for part in block.parts if part.argument is None]
    return rows_digest(map(run.program.backend.numpy, arrays))


def _as_codes(column: Any) -> np.ndarray:
    numbers = as_numbers(column)
    return pd.factorize(np.asarray(column).ravel())[0] if numbers is None else numbers


def rows_digest(arrays: Iterable[np.ndarray]) -> str:
    """A digest of numbers that is the same in any container, dtype or, as a rule, precision."""
    state = hashlib.sha256()
    for array in arrays:
        with np.errstate(all="ignore"):
            flat = array.reshape(-1)
            pieces = np.array_split(flat if flat.dtype.kind == "f" else flat.astype(float), 1 + flat.size // _PIECE)
            low = np.float32(np.fmin.reduce([np.fmin.reduce(each, initial=np.inf) for each in pieces]))
            high = np.float32(np.fmax.reduce([np.fmax.reduce(each, initial=-np.inf) for each in pieces]))
            enough = high - low > _SINGLE_PRECISION_SPREAD * max(abs(low), abs(high))
            state.update(str(array.shape).encode())
            for piece in pieces:
                # Zero and NaN each have several patterns of bits.
                values = piece.astype("<f4" if enough else "<f8") + 0
                values[np.isnan(values)] = np.nan
                state.update(values)
    return state.hexdigest()


def shown(network: Network, given: Any, rows: np.ndarray) -> Network:
    """A network that is about to be trained on `rows`, read from `given`, and will know them again."""
    table = as_table(given) if network.block.parts[0].event_shape else None
    columns = Columns({"x": table.names}) if table and not network.columns.names else network.columns
    return network.changed(columns=columns, digests=(*network.digests, rows_digest([rows])))


# A fit's params must stay a plain dict of plain arrays for the hosts, so the arrays are known by their identity.
_BY_ESTIMATE: dict[int, Training] = {}


def remember(params: Mapping[str, Any], training: Training) -> None:
    """Let `training_of` know these estimates for as long as they live."""
    for value in params.values():
        if training.columns.names and not np.isscalar(value):
            _BY_ESTIMATE[id(value)] = training
            weakref.finalize(value, _BY_ESTIMATE.pop, id(value), None)


def training_of(params: Mapping[str, Any]) -> Training:
    """That of the fit that `params` came from, or an empty one."""
    return next((_BY_ESTIMATE[id(value)] for value in params.values() if id(value) in _BY_ESTIMATE), Training())
