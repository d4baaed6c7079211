"""Replaying a traced torch graph in JAX, which fuses its operations and can compile a loop around it."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.special
import numpy as np
import torch

from sm_ppl.backends import Function
from sm_ppl.backends.jax_cache import Shared
from sm_ppl.backends.jax_nuts import run_nuts


def _reduction(function: Function) -> Function:
    def reduce(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        return function(x, axis=tuple(np.atleast_1d(dim).tolist()) if x.ndim and dim not in (None, []) else None)

    return reduce


def _extreme(value: Function, place: Function) -> Function:
    def extreme(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
        return value(x) if dim is None else (value(x, dim, keepdims=keepdim), place(x, dim, keepdims=keepdim))

    return extreme


def _at(x: Any, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


def _index(indices: Any) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _scatter(like: Any, dim: int, index: Any, values: Any) -> Any:
    return like.at[_at(like, dim, index)].set(values)


def _along(x: Any, dim: int, index: Any) -> Any:
    grid: list[Any] = list(np.indices(index.shape, sparse=True))
    grid[dim] = index
    return x.at[tuple(grid)]


_SAME = "abs acos asin atan atan2 ceil cos cosh exp expm1 floor isnan isinf log log1p log2 logaddexp logical_and "
_SAME += "logical_not logical_or bitwise_and bitwise_not bitwise_or maximum minimum reciprocal remainder round "
_SAME += "sign sin sinh sqrt tan tanh tril triu where dot"
_OPERATORS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "mul")}
_RESHAPES = "view _unsafe_view reshape unsqueeze squeeze clone _to_copy lift_fresh_copy"

# A result is then given the shape and dtype that torch's had, which is all that many operations do.
_RULES: dict[str, Function] = {
    **{name: getattr(jnp, name) for name in _SAME.split()},
    **{name: getattr(jax.scipy.special, name) for name in ("erf", "erfc", "digamma", "i0", "xlogy")},
    **{name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "amax", "amin", "any", "all", "prod")},
    **dict.fromkeys(_RESHAPES.split(), lambda x, *_, **__: x),
    **dict.fromkeys(("mm", "bmm", "mv"), jnp.matmul),
    **dict.fromkeys(("zeros_like", "new_zeros", "empty_like"), lambda *_, **__: 0),
    **dict.fromkeys(("ones_like", "new_ones"), lambda *_, **__: 1),
    **_OPERATORS,
    "full_like": lambda x, value, **_: value,
    "expand": lambda x, *_, **__: x,
    "copy": lambda x, source, *_: source,
    "fill": lambda x, value: value,
    "add": lambda a, b, alpha=1: a + b if alpha == 1 else a + alpha * b,
    "sub": lambda a, b, alpha=1: a - b if alpha == 1 else a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": lambda a, b: a / b,
    "pow": lambda a, b: a ** (int(b) if isinstance(b, float) and b.is_integer() else b),
    "rsqrt": jax.lax.rsqrt,
    "sgn": jnp.sign,
    "lgamma": jax.lax.lgamma,
    "polygamma": jax.scipy.special.polygamma,
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "softplus": lambda x, beta=1, threshold=20: jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta),
    "sigmoid_backward": lambda g, y: g * y * (1 - y),
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "softplus_backward": lambda g, x, beta, threshold: g * jnp.where(x * beta > threshold, 1, jax.nn.sigmoid(x * beta)),
    "clamp": lambda x, low=None, high=None: jnp.clip(x, low, high),
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
    "addmm": lambda bias, a, b: bias + a @ b,
    "logsumexp": _reduction(jax.nn.logsumexp),
    "linalg_vector_norm": lambda x, order=2, *rest: _reduction(jnp.sum)(jnp.abs(x) ** order, *rest) ** (1 / order),
    "cumsum": lambda x, dim, dtype=None: jnp.cumsum(x, dim),
    "cumprod": lambda x, dim, dtype=None: jnp.cumprod(x, dim),
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "clamp_min": jnp.maximum,
    "clamp_max": jnp.minimum,
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "_softmax_backward_data": lambda g, y, dim, _: y * (g - (g * y).sum(dim, keepdims=True)),
    "_log_softmax_backward_data": lambda g, y, dim, _: g - jnp.exp(y) * g.sum(dim, keepdims=True),
    "log_sigmoid_forward": lambda x: (jax.nn.log_sigmoid(x), x),
    "log_sigmoid_backward": lambda g, x, _: g * jax.nn.sigmoid(-x),
    "diag_embed": lambda x: x[..., None] * jnp.eye(x.shape[-1]),
    "diagonal_backward": lambda g, shape, *axes: jax.vjp(lambda x: jnp.diagonal(x, *axes), jnp.zeros(shape))[1](g)[0],
    "linalg_solve_triangular": lambda a, b, *, upper, left=True: jax.lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper
    ),
    "flip": lambda x, dims: jnp.flip(x, dims),
    "roll": lambda x, shifts, dims=(): jnp.roll(x, shifts, dims or None),
    "t": lambda x: x.T,
    "transpose": lambda x, a, b: jnp.swapaxes(x, a, b),
    "permute": jnp.transpose,
    "diagonal": jnp.diagonal,
    "cat": lambda xs, dim=0: jnp.concatenate([x for x in xs if x.size] or xs, dim),
    "stack": lambda xs, dim=0: jnp.stack(xs, dim),
    "unbind": lambda x, dim=0: jnp.unstack(x, axis=dim),
    "select": lambda x, dim, index: x[_at(x, dim, index)],
    "slice": lambda x, dim=0, start=None, end=None, step=1: x[_at(x, dim, slice(start, end, step))],
    "select_backward": lambda g, shape, dim, index: _scatter(jnp.zeros(shape, g.dtype), dim, index, g),
    "slice_backward": lambda g, shape, dim, *ends: _scatter(jnp.zeros(shape, g.dtype), dim, slice(*ends), g),
    "select_scatter": lambda x, source, dim, index: _scatter(x, dim, index, source),
    "slice_scatter": lambda x, source, dim=0, a=None, b=None, step=1: _scatter(x, dim, slice(a, b, step), source),
    "index": lambda x, indices: x[_index(indices)],
    "index_select": lambda x, dim, index: x[_at(x, dim, index)],
    "index_put": lambda x, indices, new, add=False: getattr(x.at[_index(indices)], "add" if add else "set")(new),
    "gather": lambda x, dim, index: _along(x, dim, index).get(),
    "scatter": lambda x, dim, index, source: _along(x, dim, index).set(jnp.asarray(source, x.dtype)),
    "scatter_add": lambda x, dim, index, source: _along(x, dim, index).add(source),
    "constant_pad_nd": lambda x, pad, value=0: jax.lax.pad(
        x,
        jnp.asarray(value, x.dtype),
        [(*ends, 0) for ends in np.reshape([*pad, *[0] * (2 * x.ndim - len(pad))], (-1, 2))[::-1].tolist()],
    ),
}


def translate(module: torch.fx.GraphModule) -> Function:
    """The graph as a JAX function. Calling it raises KeyError or TypeError at an operation that has no rule."""

    def function(*inputs: Any) -> Any:
        remaining, values = iter(inputs), dict[Any, Any]()
        for node in module.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return list(args[0])
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                # As an array, which is passed to the executable, and not as part of its code.
                constant = getattr(module, node.target).numpy(force=True)
                values[node] = jnp.asarray(constant.reshape(-1)).reshape(constant.shape)
            elif node.target is operator.getitem:
                values[node] = args[0][args[1]]
            else:
                name = node.target.overloadpacket.__name__
                rule = _RULES.get(name) or _RULES[name.removesuffix("_copy")]
                values[node] = _like(rule(*args, **kwargs), node.meta["val"])
        return None

    return function


def _like(result: Any, example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return result
    result = jnp.asarray(result).astype(str(example.dtype).removeprefix("torch."))
    same = result.size == example.numel()
    return result.reshape(tuple(example.shape)) if same else jnp.broadcast_to(result, tuple(example.shape))


def single(module: torch.fx.GraphModule) -> Function:
    """One call, from NumPy arrays to NumPy arrays."""
    return _on_numpy(Shared(translate(module)))


def nuts(module: torch.fx.GraphModule, *args: Any) -> dict[str, np.ndarray]:
    """`run_nuts` on a graph that gives a log density and its gradient."""
    both = translate(module)
    log_density = jax.custom_vjp(lambda x: both(x)[0])
    log_density.defvjp(lambda x: tuple(both(x)), lambda gradient, seed: (seed * gradient,))
    with _setting():
        return run_nuts(log_density, *args)


def looped(module: torch.fx.GraphModule, carried: int, scanned: int) -> Function:
    """A loop whose first inputs and outputs are carried, whose next inputs are stacked, and whose last are fixed."""
    function = translate(module)

    def loop(*inputs: Any) -> list[Any]:
        def step(state: Any, item: Any) -> Any:
            found = function(*state, *item, *inputs[carried + scanned :])
            return found[:carried], found[carried:]

        state, outputs = jax.lax.scan(step, list(inputs[:carried]), inputs[carried : carried + scanned])
        return state + outputs

    return _on_numpy(Shared(loop))


def _on_numpy(compiled: Function) -> Function:
    return _setting()(lambda *inputs: list(map(np.array, compiled(*inputs))))


@contextmanager
def _setting() -> Iterator[None]:
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        yield
