"""The handling of arguments that the verbs share."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from sm_ppl.errors import ScoreMatchingError, listed, require_known
from sm_ppl.planning.planner import for_one_call
from sm_ppl.results.training import training_of
from sm_ppl.tracing.binding import Drawn, bind_program
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.score_model import ScoreModel


class Verb:
    def __init__(self, host: Host) -> None:
        self._host = host

    def _require_score_model(self, model: Any) -> ScoreModel:
        if not isinstance(model, ScoreModel) or type(model.host) is not type(self._host):
            raise ScoreMatchingError("Expected a ScoreModel: fit(...).score_model, from_model or from_potential.")
        return model

    def _engine(self, engine: str) -> Host:
        return for_one_call(self._host, engine)


def bind(host: Host, model: Any, args: Any, kwargs: Any, params: Any, init: Any, missing: str) -> Program:
    """A program that estimates every site that `params` does not hold."""
    program = bind_program(host, model, args, kwargs, held=params, init=init, missing=missing)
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
    drawn: Drawn | None = None,
    missing: str = "raise",
    known: bool = False,
) -> Program:
    """A program with each param site held, at `params` or else at the value that the host has stored.

    With `known`, `init` holds values that were found before. It may name other sites, and its params stay free.
    """
    bind = partial(bind_program, host, model, args, kwargs, init=init, drawn=drawn, missing=missing, strict=not known)
    program = bind(held=params)
    _require_fitted_columns(program, host.flatten(params or {}))
    stored, loose = (
        host.stored_params(program.trees),
        [p.name for p in program.parameters if not (p.latent or (known and p.name in init))],
    )
    if untrained := [name for name in loose if name not in stored]:
        raise ScoreMatchingError(
            f"The param site {listed(untrained)} has no value. Pass one in params=, such as fit(...).params or "
            "SVI's result, or give it a prior."
        )
    held = {**program.held, **{name: stored[name] for name in loose}}
    return bind(held=held) if loose else program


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
