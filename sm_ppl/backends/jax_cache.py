"""Sharing executables between functions that differ only in the data that they close over."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from sm_ppl.backends import Function

_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")
"""Derivative rules, which are new objects in each trace and which no executable uses."""


class Shared:
    """Like ``jax.jit``, with constants passed as arguments, so that new data needs no new compilation."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.known: dict[Hashable, tuple[Function, list[Any], Any]] = {}

    def __call__(self, *args: Any) -> Any:
        leaves, layout = jax.tree.flatten(args)
        key = layout, jax.enable_x64.value, jax.sharding.get_abstract_mesh(), *map(jax.typeof, leaves)
        # An outer derivative would use the rules that an outline leaves out.
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jax.jit(self.function)(*args)
        if key not in self.known:
            closed, result = jax.make_jaxpr(self.function, return_shape=True)(*args)
            if any(isinstance(constant, jax.core.Tracer) for constant in closed.consts):
                return self.function(*args)
            self.known[key] = (
                _executable(_Program(_outline(closed.jaxpr, False), closed.jaxpr)),
                jax.device_put(list(closed.consts)),
                jax.tree.structure(result),
            )
        executable, constants, result = self.known[key]
        return jax.tree.unflatten(result, executable(constants, *leaves))


@dataclass(frozen=True)
class _Program:
    outline: Hashable
    jaxpr: Any = field(compare=False)


@lru_cache(maxsize=256)
def _executable(program: _Program) -> Function:
    return jax.jit(lambda constants, *args: jax.core.eval_jaxpr(program.jaxpr, constants, *args))


def _outline(value: Any, with_constants: bool = True) -> Hashable:
    """Something that is equal for two programs only if they compute the same."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        jaxpr, numbers = getattr(value, "jaxpr", value), dict[Any, int]()

        def name(var: Any) -> Hashable:
            if isinstance(var, Literal):
                return _outline(var.val), var.aval
            return numbers.setdefault(var, len(numbers)), var.aval

        inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
        # A step's context, which JAX interns, has the settings that change its result, as for random bits.
        steps = tuple(
            (step.primitive, *map(name, (*step.invars, *step.outvars)), _outline(step.params), step.ctx)
            for step in jaxpr.eqns
        )
        constants = list(getattr(value, "consts", ())) if with_constants else ()
        return inputs, steps, tuple(map(name, jaxpr.outvars)), _outline(constants)
    if isinstance(value, dict):
        return tuple((name, _outline(item)) for name, item in value.items() if name not in _RULES)
    if isinstance(value, tuple | list):
        return type(value), *map(_outline, value)
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _outline(jax.random.key_data(value))
    # By their bytes, since 1 equals True and 0.0 equals -0.0.
    if isinstance(value, np.ndarray | np.generic | jax.Array | float | complex):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return (type(value), value) if isinstance(value, Hashable) else object()
