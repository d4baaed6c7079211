"""Binding a model to its arguments, and finding its parameters and their starts."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.data.arguments import Arguments
from sm_ppl.errors import ModelError, ScoreMatchingError, require_known, require_missing
from sm_ppl.supports.kinds import is_constraint
from sm_ppl.tracing.coordinates import Coordinates, typical_value
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.program import Parameter, Program
from sm_ppl.tracing.site import Site

Drawn = Callable[[Site], bool]
"""Whether a site without data is an observation that is to be drawn, and no parameter."""


def bind_program(
    host: Host,
    model: Any,
    args: Any,
    kwargs: Any = None,
    *,
    held: Any = None,
    init: Any = None,
    drawn: Drawn | None = None,
    subsample: bool = False,
    missing: str = "raise",
    strict: bool = True,
) -> Program:
    """Find the model's parameters.

    `held` may name sites that the model lacks, such as a guide's, and so may `init` unless `strict`. With
    `subsample`, plates keep their batch size.
    """
    require_missing(missing)
    init, gaps = host.flatten(init or {}), frozenset[str]() if missing == "marginalize" else None
    held, first = host.flatten(held or {}), Arguments.read(host.backend, model, args, kwargs)
    errors: list[ScoreMatchingError] = []
    for form in _forms(first):
        arguments = Arguments.read(host.backend, model, args, kwargs, second_form=form) if form else first
        try:
            with warnings.catch_warnings():
                # torch says this of a name used as an index, before it fails and the table is tried whole.
                warnings.filterwarnings("ignore", "Using a non-tuple sequence")
                program = _discover(Program(host, model, arguments, held, gaps=gaps), init, drawn, subsample)
        except ScoreMatchingError as error:
            errors.append(error)
        else:
            require_known("init", init if strict else (), [parameter.name for parameter in program.parameters])
            return program
    raise _likeliest(errors[0], errors[-1])


def _discover(program: Program, init: Mapping[str, Array], drawn: Drawn | None, subsample: bool) -> Program:
    backend, values = program.backend, dict[str, Array]()
    parameters: list[Parameter] = []
    starts = [np.zeros(0)]
    held, unobserved = dict(program.held), []
    for name, array in program.arguments.arrays.items():
        if array.ndim and not len(array):
            raise ScoreMatchingError(f"The argument '{name}' has no rows. Pass the data to fit.")

    def choose(site: Site) -> Array:
        if site.kind == "plate" and subsample and site.value is None:
            held[site.name] = backend.array(np.arange(site.batch_size))
        if site.kind not in ("param", "latent") or site.name in values:
            return program.value_of(site, {**held, **values})
        if site.name in held:
            held[site.name] = _given(backend, site, held[site.name])
            return held[site.name]
        if site.kind == "latent" and drawn and drawn(site):
            unobserved.append(site.name)
            return typical_value(backend, site) if site.unnormalized or site.flat else None
        if site.censored or (
            site.leaves and site.support(backend, site.event_shape).discrete(prod(site.event_shape)).any()
        ):
            raise ScoreMatchingError(f"site '{site.name}' is unnormalized but has no data. Pass it with obs=.")
        transform, given = program.transform(site), init.get(site.name, site.value)
        given = typical_value(backend, site) if given is None and site.leaves else given
        free = _central(backend, site, transform) if given is None else transform.inv(_given(backend, site, given))
        starts.append(backend.numpy(free).ravel())
        if not np.isfinite(starts[-1]).all():
            raise ScoreMatchingError(f"site '{site.name}' starts on or past the edge of its constraint. Set init=.")
        end = sum(map(len, starts))
        place = slice(end - len(starts[-1]), end)
        parameters.append(
            Parameter(
                site.name,
                site.kind == "latent",
                place,
                tuple(free.shape),
                isinstance(transform, Coordinates) or not is_constraint(site.constraint, "real"),
                site.in_module and free.ndim > 1,
            )
        )
        values[site.name] = transform(backend.array(backend.numpy(free)))
        return values[site.name]

    with program.explaining("The model"):
        sites = program.sites(choose)
    held = {name: value for name, value in held.items() if name in sites}
    placeholders = {name: sites[name].value for name in unobserved}
    observed = [site for site in sites.values() if site.kind == "observed"]
    gaps = frozenset(site.name for site in observed if np.isnan(backend.numpy(site.value)).any())
    return replace(
        program,
        held=held,
        placeholders=placeholders,
        parameters=tuple(parameters),
        start=np.concatenate(starts),
        gaps=None if program.gaps is None else gaps,
    )


def _given(backend: Backend, site: Site, value: Any) -> Array:
    """A user's value for a site, checked against its shape and constraint."""
    array = backend.numpy(value)
    shape = site.shape if site.kind == "latent" else np.shape(array if site.value is None else site.value)
    if array.ndim and array.shape != tuple(shape):
        raise ScoreMatchingError(
            f"site '{site.name}' has shape {tuple(shape)}, but was given {array.shape}."
            + " To predict for new groups, name it in resample=." * bool(site.kind == "latent" and site.plates)
        )
    given = backend.array(np.broadcast_to(array, shape).astype(float))
    if not (np.isfinite(array).all() and backend.numpy(site.constraint.check(given)).all()):
        raise ScoreMatchingError(
            f"site '{site.name}' was given a value that is not finite or not in {site.constraint}."
        )
    return given


def _central(backend: Backend, site: Site, transform: Any) -> Array:
    """The prior's mean where that is a usable start, or else the origin, in unconstrained coordinates."""
    origin = np.zeros(tuple(transform.inverse_shape(site.shape)))
    try:
        mean = backend.xp.broadcast_to(backend.floating(backend.array(site.base.mean)), site.shape)
    except (NotImplementedError, AttributeError):
        return origin
    free = backend.numpy(transform.inv(mean))
    # A vague log-normal has a mean that is astronomically far from any of its mass.
    usable = np.isfinite(free) & (np.abs(backend.numpy(mean)).max() < 1e12)
    return np.where(usable, free, origin)


def _forms(arguments: Arguments) -> list[tuple[str, ...]]:
    """Which tables to hand over in their second form: none, then each alone, all frames, and all arrays."""
    tables, frames = tuple(arguments.tables), tuple(arguments.columns.names)
    not_dicts = tuple(name for name in tables if name in arguments.arrays)
    return list(dict.fromkeys([(), *((name,) for name in tables), frames, not_dicts]))


def _likeliest(first: ScoreMatchingError, last: ScoreMatchingError) -> ScoreMatchingError:
    """What to report where the model took its tables in no form: both forms' failures, unless one is plain."""
    for error in (last, first):
        cause = error.__cause__
        by_name = isinstance(cause, KeyError) and any(isinstance(key, str) for key in cause.args)
        # Polars has an error of its own for a column that is not there.
        if by_name or "ColumnNotFound" in str(type(cause)):
            return error
    if isinstance(first, ModelError) and str(last.__cause__) != str(first.__cause__):
        first.args = (f"{first}\nA table is tried both as an array and as it is. In the other form: {last}",)
    return first
