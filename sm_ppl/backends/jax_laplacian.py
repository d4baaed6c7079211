"""The Laplacian of a network, carried forward through its jaxpr beside the values.

folx does the same for one row at a time, and so cannot share the first layer's derivatives between rows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from sm_ppl.backends import Array, Function, Unsupported

_ELEMENTWISE = {
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos", "erf", "erfc", "sqrt", "rsqrt", "square"),
    *("integer_pow", "pow", "abs", "neg", "add", "sub", "mul", "div", "max", "min", "select_n", "ne", "gt", "lt"),
    *("convert_element_type", "jit", "custom_jvp_call"),
}


class Jet(NamedTuple):
    """Derivatives along each direction, on the second axis, and the sum of the second derivatives.

    They may have one row for all rows.
    """

    slopes: Array
    curve: Array


def laplacian(function: Function, x: Array, roots: Array) -> tuple[Array, Array]:
    """As `Backend.laplacian`. Raises Unsupported at an operation that moves the rows."""
    closed = jax.make_jaxpr(function)(x)
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, x], strict=True))
    jets = {jaxpr.invars[0]: Jet(jnp.diag(roots)[None], jnp.zeros_like(x[:1]))}
    for step in jaxpr.eqns:
        args = [var.val if isinstance(var, Literal) else values[var] for var in step.invars]
        tracked = {i: jets[var] for i, var in enumerate(step.invars) if not isinstance(var, Literal) and var in jets}
        results = _run(step, args)
        values.update(zip(step.outvars, results, strict=True))
        if tracked and jnp.issubdtype(results[0].dtype, jnp.floating):
            if len(results) > 1 or results[0].shape[:1] != x.shape[:1]:
                raise Unsupported(step.primitive.name)
            jets[step.outvars[0]] = _carry(step, args, tracked, results[0])
    if jaxpr.outvars[0] not in jets:
        raise Unsupported
    slopes, curve = jets[jaxpr.outvars[0]]
    return jnp.broadcast_to(slopes, x.shape), jnp.broadcast_to(curve, x.shape[:1])


def _run(step: Any, args: list[Array]) -> list[Array]:
    found = step.primitive.bind(*args, **step.primitive.get_bind_params(step.params))
    return found if step.primitive.multiple_results else [found]


def _carry(step: Any, args: list[Array], tracked: dict[int, Jet], result: Array) -> Jet:
    def apply(*new: Array) -> Array:
        return _run(step, [dict(zip(tracked, new, strict=True)).get(i, arg) for i, arg in enumerate(args)])[0]

    name, inputs = step.primitive.name, [args[i] for i in tracked]
    (place, jet), alone = next(iter(tracked.items())), len(tracked) == 1
    if alone and name == "dot_general" and not place and step.params["dimension_numbers"] == (((1,), (0,)), ((), ())):
        return Jet(jet.slopes @ args[1], jet.curve @ args[1])
    if alone and inputs[0].shape == result.shape and _is_elementwise(step):
        if name == "add" or (name == "sub" and not place):
            return jet
        if name in ("mul", "div") and not place:
            factor = jnp.asarray(args[1]) ** (1 if name == "mul" else -1)
            return Jet(jet.slopes * (factor[:, None] if factor.ndim else factor), jet.curve * factor)
        ones = (jnp.ones_like(result),)
        slope, bend = jax.jvp(lambda y: jax.jvp(apply, (y,), ones)[1], tuple(inputs), ones)
        return Jet(slope[:, None] * jet.slopes, slope * jet.curve + bend * jnp.sum(jet.slopes**2, 1))

    # Any other operation, by second derivatives along every direction. They vanish where it is linear.
    def along(*direction: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda *y: jax.jvp(apply, y, direction)[1], tuple(inputs), direction)

    slopes, curves = zip(
        *(_widened(jet, value) for jet, value in zip(tracked.values(), inputs, strict=True)), strict=True
    )
    first, second = jax.vmap(along, 1, 1)(*slopes)
    return Jet(first, jax.jvp(apply, tuple(inputs), curves)[1] + second.sum(1))


def _widened(jet: Jet, value: Array) -> Jet:
    shape = (len(value), jet.slopes.shape[1], *value.shape[1:])
    return Jet(jnp.broadcast_to(jet.slopes, shape), jnp.broadcast_to(jet.curve, value.shape))


def _is_elementwise(step: Any) -> bool:
    inner = (each for jaxpr in jaxprs_in_params(step.params) for each in jaxpr.eqns)
    return step.primitive.name in _ELEMENTWISE and all(map(_is_elementwise, inner))
