"""A model on the arguments of a later call, with the draws of a posterior or the estimates of a fit."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sm_ppl.api.base import bind_trained
from sm_ppl.backends import Arrays
from sm_ppl.data.arguments import align_arguments
from sm_ppl.errors import ScoreMatchingError, require_known
from sm_ppl.results.arviz import by_site, columns_of, dataset, groups_of
from sm_ppl.results.fit import Fit
from sm_ppl.results.origin import Origin
from sm_ppl.tracing.draws import count_of
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.labels import find_labels
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.site import Site
from sm_ppl.tracing.structure import Selection, Structure, find_structure

_COUNTER = "(draw)"
"""Keeps the number of draws where every latent site is resampled."""


class Bound(NamedTuple):
    """`program` holds every site at a first draw. `absent` names the latent sites that `draws` lacks."""

    program: Program
    structure: Structure
    draws: Arrays
    absent: list[str]
    groups: dict[str, xr.Dataset]


def bind_draws(
    host: Host,
    model: Any,
    source: Any,
    args: Any,
    kwargs: Any,
    params: Any,
    selection: Selection,
    missing: str | None,
    resample: Collection[str] = (),
    count: int = 1,
) -> Bound:
    """`source` is ArviZ data, or a `Fit` whose estimates are repeated `count` times."""
    if isinstance(source, Fit):
        return _bind_fit(host, model, source, args, kwargs, params, selection, missing, resample, count)
    groups = groups_of(source)
    posterior, observed = groups["posterior"].transpose("chain", "draw", ...), by_site(groups.get("observed_data"))
    draws = {name: values.reshape(-1, *values.shape[2:]) for name, values in by_site(posterior).items()}
    call = align_arguments(columns_of(posterior), model, args, kwargs)
    held = {**by_site(groups.get("constant_data")), **(params or {})}
    missing = missing or posterior.attrs.get("missing", "raise")
    bound = _bind(host, model, call, held, draws, observed, selection, missing, resample)
    if not bound.structure.matches(posterior.attrs.get("support", bound.structure.describe())):
        raise ScoreMatchingError(
            f"The posterior was drawn for {posterior.attrs['support']}, but this call has "
            f"{bound.structure.describe()}. Pass the same sites=, data= and support= as before."
        )
    return bound._replace(groups=groups)


def observed_data(run: Run, structure: Structure) -> Arrays:
    """The values of the sites that were given data."""
    values = {site.name: site.value for site in run.of_kind("observed")}
    values |= {name: value for block in structure.blocks for name, value in block.values(run).items()}
    return {name: run.program.backend.numpy(v) for name, v in values.items() if name not in run.program.placeholders}


def _bind_fit(
    host: Host,
    model: Any,
    fit: Fit,
    args: Any,
    kwargs: Any,
    params: Any,
    selection: Selection,
    missing: str | None,
    resample: Collection[str],
    count: int,
) -> Bound:
    origin, numpy = fit._origin, host.backend.numpy
    if not isinstance(origin, Origin):
        raise ScoreMatchingError("A network has no model to predict with. Draw from it with sample(fit.score_model).")
    options, kwargs = origin.options, origin.options.keywords(model, args, kwargs)
    draws = {name: np.broadcast_to(numpy(value), (count, *value.shape)) for name, value in fit.params.items()}
    call, held = (
        align_arguments(origin.training.columns, model, args, kwargs),
        {**origin.program.held, **(params or {})},
    )
    observed = [site.name for site in origin.run.of_kind("observed")]
    selection = Selection(
        *(ours if given is None else given for given, ours in zip(selection, options.selection, strict=True))
    )
    bound = _bind(host, model, call, held, draws, observed, selection, missing or options.missing, resample)
    run = bound.program.run({})
    labels, estimates = find_labels(run), {name: values[0] for name, values in bound.draws.items() if name != _COUNTER}
    groups = {"observed_data": observed_data(run, bound.structure), "constant_data": estimates}
    return bound._replace(groups={name: dataset(each, labels, sampled=False) for name, each in groups.items()})


def _bind(
    host: Host,
    model: Any,
    call: tuple[Any, Any],
    held: dict[str, Any],
    draws: Arrays,
    observed: Collection[str],
    selection: Selection,
    missing: str,
    resample: Collection[str],
) -> Bound:
    def is_data(site: Site) -> bool:
        latent = site.name in draws or site.name in resample
        return site.name in observed or (site.unnormalized and not observed and not latent)

    # The parameters stay free at first, so that the structure shows what depends on them.
    held = {name: value for name, value in held.items() if name not in resample}
    first = {name: values[0] for name, values in draws.items() if name not in resample and name not in held}
    program = bind_trained(host, model, *call, held, init=first, drawn=is_data, missing=missing, known=True)
    names = [parameter.name for parameter in program.parameters]
    require_known("resample", resample, [parameter.name for parameter in program.parameters if parameter.latent])
    kept = {name: draws[name] for name in names if name in first}
    if not (kept or draws.keys() & set(resample)):
        raise ScoreMatchingError("The posterior holds no latent site of this model. For fixed parameters use sample.")
    structure = find_structure(program, *selection)
    values = program.at(host.backend.array(program.start)).values
    absent, count = [name for name in names if name not in kept], count_of(draws)
    return Bound(program.holding(values), structure, kept or {_COUNTER: np.zeros(count)}, absent, {})
