"""The Laplacian of a network, carried forward through its jaxpr beside the values.

folx does the same for one row at a time, and so cannot share the first layer's derivatives between rows. Here each
array that depends on the input must keep the rows apart on its first axis, which each step's parameters prove.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from sm_ppl.backends import Array, Function, Unsupported

ELEMENTWISE = {
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos", "sinh", "cosh", "atan", "erf", "erfc"),
    *("sqrt", "rsqrt", "square", "integer_pow", "pow", "abs", "neg", "add", "add_any", "sub", "mul", "div"),
    *("max", "min", "select_n", "convert_element_type", "copy", "stop_gradient"),
}
CALLS = {"jit", "custom_jvp_call"}


def _product_keeps_rows(places: Any, dimension_numbers: Any, **_: Any) -> bool:
    contracted, batched = dimension_numbers
    if batched[0]:
        return all(batched[place][0] == 0 for place in places)
    return places == [0] and 0 not in contracted[0]


def _convolution_keeps_rows(places: Any, dimension_numbers: Any, batch_group_count: int, **_: Any) -> bool:
    batch_axes = dimension_numbers.lhs_spec[0], dimension_numbers.out_spec[0]
    return places == [0] and batch_axes == (0, 0) and batch_group_count == 1


ROWWISE: dict[str, Function] = {
    **dict.fromkeys(("reduce_sum", "reduce_max"), lambda _, axes, **__: 0 not in axes),
    **dict.fromkeys(("squeeze", "rev"), lambda _, dimensions: 0 not in dimensions),
    **dict.fromkeys(("slice", "dynamic_slice"), lambda *_, **__: True),
    "reshape": lambda _, dimensions, **__: dimensions is None,
    "transpose": lambda _, permutation: permutation[0] == 0,
    "broadcast_in_dim": lambda _, broadcast_dimensions, **__: broadcast_dimensions[0] == 0,
    "concatenate": lambda _, dimension: dimension != 0,
    "reduce_window_sum": lambda _, window_dimensions, padding, **__: (window_dimensions[0], *padding[0]) == (1, 0, 0),
    "dot_general": _product_keeps_rows,
    "conv_general_dilated": _convolution_keeps_rows,
}
"""Whether a step that gives as many rows as it takes keeps them apart, from which operands vary and its parameters."""


class Jet(NamedTuple):
    """Derivatives along each direction, on the second axis, and the sum of the second derivatives.

    They may have one row for all rows.
    """

    slopes: Array
    curve: Array


def laplacian(function: Function, x: Array, roots: Array) -> tuple[Array, Array]:
    """As `Backend.laplacian`."""
    closed = jax.make_jaxpr(function)(x)
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, x], strict=True))
    jets = {jaxpr.invars[0]: Jet(jnp.diag(roots)[None], jnp.zeros_like(x[:1]))}
    for step in jaxpr.eqns:
        args = [var.val if isinstance(var, Literal) else values[var] for var in step.invars]
        results = _run(step, args)
        values.update(zip(step.outvars, results, strict=True))
        if places := _places(step, jets):
            if len(results) > 1:
                raise Unsupported(f"no rule covers this use of {step.primitive.name}")
            jets[step.outvars[0]] = _carry(step, args, {i: jets[step.invars[i]] for i in places}, results[0])
    if isinstance(jaxpr.outvars[0], Literal) or jaxpr.outvars[0] not in jets:
        raise Unsupported("the result was not seen to come from the rows")
    slopes, curve = jets[jaxpr.outvars[0]]
    return jnp.broadcast_to(slopes, x.shape), jnp.broadcast_to(curve, x.shape[:1])


def _places(step: Any, varying: Any) -> list[int]:
    """The operands that pass derivatives on. Integers and booleans have none."""
    if not any(jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in step.outvars):
        return []
    return [i for i, var in enumerate(step.invars) if not isinstance(var, Literal) and var in varying]


def _is_elementwise(step: Any, places: list[int]) -> bool:
    """Whether a step is elementwise, or else only keeps the rows apart. Raises `Unsupported` if it does neither."""
    name, result, first = step.primitive.name, step.outvars[0].aval, step.invars[places[0]].aval
    if name in CALLS:
        [body] = jaxprs_in_params(step.params)
        return _all_elementwise(body, [body.invars[place] for place in places])
    apart = name in ELEMENTWISE or (name in ROWWISE and ROWWISE[name](places, **step.params))
    if not (apart and result.shape[:1] == first.shape[:1] and jnp.issubdtype(result.dtype, jnp.floating)):
        raise Unsupported(f"no rule covers this use of {name}")
    return name in ELEMENTWISE and all(step.invars[place].aval.shape == result.shape for place in places)


def _all_elementwise(jaxpr: Any, inputs: list[Any]) -> bool:
    varying, elementwise = set(inputs), True
    for step in jaxpr.eqns:
        if places := _places(step, varying):
            elementwise &= _is_elementwise(step, places)
            varying.update(var for var in step.outvars if jnp.issubdtype(var.aval.dtype, jnp.inexact))
    return elementwise


def _run(step: Any, args: list[Array]) -> list[Array]:
    found = step.primitive.bind(*args, **step.primitive.get_bind_params(step.params))
    return found if step.primitive.multiple_results else [found]


def _carry(step: Any, args: list[Array], tracked: dict[int, Jet], result: Array) -> Jet:
    def apply(*new: Array) -> Array:
        return _run(step, [dict(zip(tracked, new, strict=True)).get(i, arg) for i, arg in enumerate(args)])[0]

    def along(point: tuple[Array, ...], direction: tuple[Array, ...]) -> tuple[Array, Array]:
        """The first and second derivatives. The second vanish where the step is linear."""
        return jax.jvp(lambda *y: jax.jvp(apply, y, direction)[1], point, direction)

    name, inputs = step.primitive.name, tuple(args[i] for i in tracked)
    elementwise = _is_elementwise(step, list(tracked))
    if name in CALLS:
        # A custom derivative is code of its own, which has to pass too.
        derivatives = jax.make_jaxpr(along)(inputs, inputs).jaxpr
        elementwise &= _all_elementwise(derivatives, derivatives.invars)
    if result.shape[:1] != inputs[0].shape[:1]:
        raise Unsupported(f"no rule covers this use of {name}")
    (place, jet), alone = next(iter(tracked.items())), len(tracked) == 1
    if name == "dot_general" and not step.params["dimension_numbers"][1][0]:
        # A row that stands for all rows stays one, which makes the first layer cheap.
        return Jet(jax.vmap(apply, 1, 1)(jet.slopes), apply(jet.curve))
    if alone and elementwise and inputs[0].shape == result.shape:
        if name == "add" or (name == "sub" and not place):
            return jet
        if name in ("mul", "div") and not place:
            factor = jnp.asarray(args[1]) ** (1 if name == "mul" else -1)
            return Jet(jet.slopes * (factor[:, None] if factor.ndim else factor), jet.curve * factor)
        slope, bend = along(inputs, (jnp.ones_like(inputs[0]),))
        slopes, curve = (part.astype(result.dtype) for part in jet)
        return Jet(slope[:, None] * slopes, slope * curve + bend * jnp.sum(slopes**2, 1))
    slopes, curves = zip(*map(_widened, tracked.values(), inputs), strict=True)
    first, second = jax.vmap(lambda *direction: along(inputs, direction), 1, 1)(*slopes)
    return Jet(first, jax.jvp(apply, inputs, curves)[1] + second.sum(1))


def _widened(jet: Jet, value: Array) -> Jet:
    slopes = jnp.broadcast_to(jet.slopes, (len(value), jet.slopes.shape[1], *value.shape[1:]))
    return Jet(slopes.astype(value.dtype), jnp.broadcast_to(jet.curve, value.shape).astype(value.dtype))
