"""Building and reading the installed ArviZ's own type of data."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from sm_ppl.backends import Arrays
from sm_ppl.data.columns import Columns
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.tracing.labels import Labels


def stored_name(name: str) -> str:
    """netCDF and DataTree take a slash for a path."""
    return {"chain": "chain_", "draw": "draw_"}.get(name, name.replace("/", "."))


def dataset(values: Arrays, labels: Labels, *, sampled: bool = True, **attrs: Any) -> xr.Dataset:
    """`sampled` values have chains and draws on their first two axes."""
    lead, variables, coords = ("chain", "draw") if sampled else (), {}, {}
    taken = {stored_name(name) for name in labels.dims}
    for name, value in values.items():
        dims = list(lead)
        for axis, size in enumerate(value.shape[len(lead) :]):
            given = labels.dims[name][axis] if name in labels.dims else None
            dim = stored_name(given or f"{name}_dim_{axis}")
            dims.append(f"{dim}_dim" if dim in taken else dim)
            coords[dims[-1]] = labels.coords.get(given or "", np.arange(size))
        coords.update({dim: np.arange(size) for dim, size in zip(lead, value.shape, strict=False)})
        variables[stored_name(name)] = (
            dims,
            np.array(value),
            {"site": name} if stored_name(name) != name else {},
        )
    if labels.columns.names:
        attrs["columns"] = json.dumps(asdict(labels.columns))  # netCDF takes text, but no dict.
    return xr.Dataset(variables, coords, {"inference_library": "sm_ppl", "sm_ppl_version": version("sm_ppl"), **attrs})


def by_site(group: xr.Dataset | None) -> dict[str, np.ndarray]:
    """Undo `dataset`."""
    variables = {} if group is None else group.data_vars
    return {variable.attrs.get("site", name): variable.to_numpy() for name, variable in variables.items()}


def columns_of(group: xr.Dataset) -> Columns:
    """The columns that the draws were fitted to. Without the attribute, dimensions tell of some."""
    if "columns" in group.attrs:
        return Columns(**json.loads(group.attrs["columns"]))
    dims = [str(dim) for dim in group.dims if str(dim).endswith("_column")]
    return Columns({dim.removesuffix("_column"): [str(label) for label in group[dim].to_numpy()] for dim in dims})


def with_group(groups: Mapping[str, xr.Dataset], name: str, values: Arrays, labels: Labels, **attrs: Any) -> Any:
    """Add a group that has a value for each posterior draw, on the first axis of `values`."""
    chain, draw = groups["posterior"].chain, groups["posterior"].draw
    shaped = {site: value.reshape(len(chain), len(draw), *value.shape[1:]) for site, value in values.items()}
    return {**groups, name: dataset(shaped, labels, **attrs).assign_coords(chain=chain, draw=draw)}


def to_arviz(groups: Mapping[str, xr.Dataset]) -> Any:
    import arviz as az  # Slow to import, and not safe in several workers at once.

    tree = xr.DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})
    return az.InferenceData.from_datatree(tree) if az.__version__.startswith("0.") else tree


def groups_of(idata: Any) -> dict[str, xr.Dataset]:
    tree = idata.to_datatree() if hasattr(idata, "to_datatree") else idata
    if not isinstance(tree, xr.DataTree) or "posterior" not in tree:
        raise ScoreMatchingError("Expected ArviZ data with a posterior group, as sample_posterior returns.")
    return {name: node.to_dataset() for name, node in tree.children.items()}
