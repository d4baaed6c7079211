"""The degree of a jaxpr."""

from collections.abc import Sequence
from math import inf
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from sm_ppl.backends.degree import DegreeRule


def degrees(jaxpr: Any, inputs: Sequence[float], rule: DegreeRule) -> list[float]:
    """The degree of each output, from that of each input."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Any) -> list[float]:
        return [0 if isinstance(each, Literal) else known.get(each, 0) for each in variables]

    for step in jaxpr.eqns:
        given = read(step.invars)
        if not any(given):
            continue
        if step.primitive.name in ("jit", "custom_jvp_call"):
            found = degrees(next(jaxprs_in_params(step.params)), given, rule)
        elif step.primitive.name == "custom_linear_solve":
            # The constants of the matrix and of its solvers come before the right-hand side.
            found = [inf if any(given[: sum(step.params["const_lengths"])]) else max(given)] * len(step.outvars)
        else:
            degree = rule(step.primitive.name, given, step.params.get("y"))
            found = [degree if jnp.issubdtype(each.aval.dtype, jnp.inexact) else inf for each in step.outvars]
        known.update(zip(step.outvars, found, strict=True))
    return read(jaxpr.outvars)
