"""The handling of arguments that the verbs share."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from sm_ppl.data.arguments import align_arguments
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.planning.planner import for_one_call
from sm_ppl.results.arviz import by_site, columns_of
from sm_ppl.results.training import training_of
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.program import Program, require_known
from sm_ppl.tracing.score_model import ScoreModel
from sm_ppl.tracing.structure import Structure, find_structure


class Verb:
    def __init__(self, host: Host) -> None:
        self._host = host

    def _require_score_model(self, model: Any) -> ScoreModel:
        if not isinstance(model, ScoreModel) or type(model.host) is not type(self._host):
            raise ScoreMatchingError("Expected a ScoreModel: fit(...).score_model, from_model or from_potential.")
        return model

    def _engine(self, engine: str) -> Host:
        return for_one_call(self._host, engine)


def bind(host: Host, model: Any, args: Any, kwargs: Any, params: Any, init: Any) -> Program:
    """A program that estimates every site that `params` does not hold."""
    program = Program.bind(host, model, args, kwargs, held=params, init=init)
    held = host.flatten(params or {})
    require_known("params", held, [*program.held, *(parameter.name for parameter in program.parameters)])
    _require_fitted_columns(program, held)
    return program


def bind_trained(
    host: Host,
    model: Any,
    args: Any,
    kwargs: Any,
    params: Mapping[str, Any] | None,
    *,
    init: Any = None,
    drawn: Collection[str] | None = None,
) -> Program:
    """A program with each param site held, at `params` or else at the value that the host has stored."""
    program = Program.bind(host, model, args, kwargs, held=params, init=init, drawn=drawn)
    _require_fitted_columns(program, host.flatten(params or {}))
    stored, loose = host.stored_params(program.trees), [p.name for p in program.parameters if not p.latent]
    if untrained := [name for name in loose if name not in stored]:
        raise ScoreMatchingError(
            f"The param site {listed(untrained)} has no value. Pass one in params=, such as fit(...).params or "
            "SVI's result, or give it a prior."
        )
    held = {**program.held, **{name: stored[name] for name in loose}}
    return Program.bind(host, model, args, kwargs, held=held, init=init, drawn=drawn) if loose else program


def bind_posterior(
    host: Host, model: Any, groups: Any, args: Any, kwargs: Any, params: Any, selection: tuple[Any, Any, Any]
) -> tuple[Program, Structure, dict[str, np.ndarray]]:
    """A program held at a posterior's first draw, its structure, and all draws of its latent sites."""
    posterior, params = groups["posterior"].transpose("chain", "draw", ...), params or {}
    held = {**by_site(groups.get("constant_data")), **by_site(posterior.isel(chain=0, draw=0)), **params}
    args, kwargs = align_arguments(columns_of(posterior), model, args, kwargs)
    program = bind_trained(host, model, args, kwargs, held, drawn=by_site(groups.get("observed_data")))
    if program.parameters:
        raise ScoreMatchingError(
            f"The posterior has no draws of the latent site {program.names()}. Is it this model's?"
        )
    structure = find_structure(program, *selection)
    if posterior.attrs.get("support", structure.describe()) != structure.describe():
        raise ScoreMatchingError(
            f"The posterior was drawn for {posterior.attrs['support']}, but this call has {structure.describe()}. "
            "Pass the same sites=, data= and support= as before."
        )
    sampled = {name: values for name, values in by_site(posterior).items() if name not in params}
    draws = {name: values.reshape(-1, *values.shape[2:]) for name, values in sampled.items() if name in program.held}
    if not draws:
        raise ScoreMatchingError("The posterior holds no latent site of this model. For fixed parameters use sample.")
    return program, structure, draws


def _require_fitted_columns(program: Program, held: Mapping[str, Any]) -> None:
    """Coefficients that a fit gave belong to its columns. The rest of the model may follow the new ones."""
    given = program.arguments.columns
    fitted = training_of({name: value for name, value in held.items() if np.ndim(value)}).columns
    for argument, names in given.names.items():
        known = fitted.names.get(argument, names)
        if known != names and len(known) == len(names) and argument not in given.by_name:
            raise ScoreMatchingError(
                f"'{argument}' has the columns {listed(names)}, but params= holds estimates that were fitted to "
                f"{listed(known)}. Pass those columns in that order, or a plain array to have it read by position."
            )
