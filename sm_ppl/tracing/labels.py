"""Names for the axes of sites, from plates and tables."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from sm_ppl.data.columns import Columns
from sm_ppl.data.tables import as_table
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.tracing.draws import reported
from sm_ppl.tracing.pairs import find_owners
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.site import Site

_MOST_NAMED = 4


@dataclass
class Labels:
    """For each site a name or None for each axis, and for some of those names the coordinates.

    Attributes
    ----------
    columns : Columns
        Those of the model's tables, which results keep for later calls.
    """

    dims: dict[str, list[str | None]] = field(default_factory=dict)
    coords: dict[str, Any] = field(default_factory=dict)
    columns: Columns = field(default_factory=Columns)

    def entries(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """A label for each entry of a site, such as ``beta[age]``."""
        axes = [self.coords.get(dim or "", range(size)) for dim, size in zip(self.dims[name], shape, strict=True)]
        inside = (", ".join(str(axis[i]) for axis, i in zip(axes, index, strict=True)) for index in np.ndindex(shape))
        return [f"{name}[{each}]" if shape else name for each in inside]


def find_labels(run: Run) -> Labels:
    """`run` should be at generic parameters, since it serves to tell which axes follow a table's columns."""
    backend, arguments = run.program.backend, run.program.arguments
    sites = run.of_kind("param", "latent", "observed", "deterministic")
    dims = {site.name: _plate_dims(site) for site in sites if hasattr(site.value, "shape")}
    labels = Labels(dims, columns=arguments.columns)
    for name, array in arguments.arrays.items():
        labels.dims.setdefault(name, [None] * array.ndim)
    for argument in [name for name in arguments.tables if name in arguments.arrays]:
        given, array = arguments.tables[argument], backend.numpy(arguments.arrays[argument])
        same = [site.name for site in run.of_kind("observed") if _equal(backend.numpy(site.value), array)]
        holders = same if argument in run.sites else [*same, argument]
        index = getattr(given, "index", None)
        if isinstance(index, pd.Index) and index.is_unique and not index.equals(pd.RangeIndex(len(index))):
            _name_axes(labels, [(name, 0) for name in holders], f"{argument}_row", index)
        if (table := as_table(given)) and (columns := pd.Index(table.labels)).is_unique:
            _name_axes(labels, [(name, 1) for name in holders], f"{argument}_column", columns)
            # Three pairs can follow three columns through a shuffle, so what reads the columns comes first.
            read = _name_readers(labels, run, argument, columns)
            axes = [axis for axis in _following(run, argument, len(columns)) if axis not in read]
            _name_axes(labels, axes, f"{argument}_column", columns)
    return labels


def name_entries(program: Program, flags: np.ndarray) -> str:
    """For a message: the sites that own the flagged coordinates, and which of their entries those are."""
    run, found = program.probe(0), []
    labels = find_labels(run)
    for argument, array in program.arguments.arrays.items():
        if array.ndim == 2 and argument not in program.arguments.tables:
            _name_readers(labels, run, argument, pd.Index([f"column {i}" for i in range(array.shape[1])]))
    for parameter in program.parameters:
        shape = tuple(run.values[parameter.name].shape)
        # Only then is a coordinate an entry.
        if shape and shape == parameter.free_shape and parameter.name in labels.dims and not parameter.layer:
            found += np.array(labels.entries(parameter.name, shape))[flags[parameter.place]].tolist()
    more = f" and {len(found) - _MOST_NAMED} more" * (len(found) > _MOST_NAMED)
    return program.names(flags) + f" (at {', '.join(found[:_MOST_NAMED])}{more})" * bool(found)


def _name_readers(labels: Labels, run: Run, argument: str, columns: pd.Index) -> list[tuple[str, int]]:
    """Name and list the axes that have an entry for each column, for each pair or for both."""
    singles, found = tuple((i,) for i in range(len(columns))), find_owners(run, argument)
    dims: dict[Any, str] = {singles: f"{argument}_column"}
    for axis, owners in found.items():
        index = pd.Index([", ".join(str(columns[i]) for i in each) for each in owners])
        if axis[0] in labels.dims and index.is_unique:
            dim = dims.setdefault(owners, f"{argument}_pair" + f"_{len(dims)}" * (len(dims) > 1))
            _name_axes(labels, [axis], dim, columns if owners == singles else index)
    return list(found)


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-10, atol=0, equal_nan=True)


def _plate_dims(site: Site) -> list[str | None]:
    shape, dims = tuple(site.value.shape), list[str | None]([None] * site.value.ndim)
    depth = max((-plate.dim for plate in site.plates), default=0)
    end = len(shape) - len(site.event_shape) if site.kind in ("latent", "observed") else depth
    for plate in site.plates:
        if 0 <= end + plate.dim < len(shape) and shape[end + plate.dim] == plate.size:
            dims[end + plate.dim] = plate.name
    return dims


def _name_axes(labels: Labels, axes: list[tuple[str, int]], default: str, index: pd.Index) -> None:
    plain = index.dtype.kind in "if" or (index.dtype.kind == "M" and index.tz is None)
    for name, axis in axes:
        # A square matrix cannot have one dimension twice.
        free = next(dim for dim in (default, f"{default}_2", f"{default}_{axis}_") if dim not in labels.dims[name])
        dim = labels.dims[name][axis] = labels.dims[name][axis] or free
        labels.coords.setdefault(dim, index.to_numpy() if plain else np.array([str(each) for each in index]))


def _following(run: Run, argument: str, size: int) -> list[tuple[str, int]]:
    """The axes of sites that must be shuffled with a table's columns for the density to stay the same."""
    program, backend, order = run.program, run.program.backend, np.roll(np.arange(size), 1)
    values = {name: backend.numpy(value) for name, value in run.values.items()}
    candidates = [name for name, value in values.items() if size in value.shape][:6]

    def shuffled(value: np.ndarray) -> np.ndarray:
        return value[np.ix_(*(order if length == size else np.arange(length) for length in value.shape))]

    def total(run: Run) -> np.ndarray:
        terms = [backend.numpy(site.log_prob(backend)) for site in run.of_kind("observed", "factor")]
        return np.sum([np.nansum(term) for term in terms])

    before, arrays = total(run), {argument: program.arguments.arrays[argument][:, order]}
    for chosen in (each for count in range(len(candidates) + 1) for each in combinations(candidates, count)):
        with suppress(ScoreMatchingError), program.explaining("Shuffled columns"):
            other = program.run({**run.values, **{n: backend.array(shuffled(values[n])) for n in chosen}}, None, arrays)
            if size > 1 and _equal(total(other), before):
                old, new = ({name: backend.numpy(v) for name, v in reported(each).items()} for each in (run, other))
                moved = [n for n in old if not _equal(old[n], new[n]) and _equal(shuffled(old[n]), new[n])]
                return [(name, axis) for name in moved for axis, length in enumerate(old[name].shape) if length == size]
    return []
