"""ATen's operations in JAX. A rule takes its operation's arguments, and has no parameter for one that it ignores."""

import operator
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from sm_ppl.backends import Array, Function


def _reduction(function: Function) -> Function:
    """No dimensions stand for all of them."""

    def reduce(x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
        return function(x, axis=dim if x.ndim and dim != [] else None)

    return reduce


def _logical(function: Function) -> Function:
    """Here no dimensions stand for none."""
    return lambda x, dim=None, keepdim=False: function(x, axis=dim if x.ndim else None)


def _extreme(value: Function, place: Function) -> Function:
    return lambda x, dim=None, keepdim=False: value(x) if dim is None else (value(x, dim), place(x, dim))


def _norm(x: Array, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    if np.isinf(order):
        return _reduction(jnp.max if order > 0 else jnp.min)(jnp.abs(x), dim)
    total = _reduction(jnp.sum)(x != 0 if order == 0 else _power(jnp.abs(x), order), dim)
    return total if order == 0 else _power(total, 1 / order)


def _power(base: Any, exponent: Any) -> Array:
    if isinstance(exponent, int | float) and abs(exponent) == 0.5:
        return jnp.sqrt(base) if exponent > 0 else jax.lax.rsqrt(base)
    if isinstance(exponent, int | float) and abs(exponent) < 100 and exponent == int(exponent):
        return base ** int(exponent)
    if not jnp.issubdtype(jnp.result_type(base, exponent), jnp.floating):
        raise NotImplementedError("JAX does not define negative powers of integers")
    return jnp.power(base, exponent)


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, -1 / x, special.digamma(x))


def _sign(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), 0, jnp.sign(x))


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else factor * x


def _silu_backward(g: Array, x: Array) -> Array:
    gate = jax.nn.sigmoid(x)
    return g * gate * (1 + x * (1 - gate))


def _solve_triangular(a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(each, (*batch, *each.shape[-2:])) for each in (a, b))
    return jax.lax.linalg.triangular_solve(a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular)


def _cholesky(a: Array, *, upper: bool = False) -> tuple[Array, Array]:
    """Where it fails, torch's factor is arbitrary and its flag is some positive number."""
    lower = jax.lax.linalg.cholesky(a.mT if upper else a, symmetrize_input=False)
    return lower.mT if upper else lower, jnp.isnan(lower).any((-2, -1))


def _at(x: Array, dim: int, index: Any) -> Any:
    return x.at[(*[slice(None)] * (dim % x.ndim), index)]


def _indexed(x: Array, indices: Any) -> Any:
    return x.at[tuple(slice(None) if index is None else index for index in indices)]


def _along(x: Array, dim: int, index: Array) -> Any:
    grid: list[Any] = list(np.indices(index.shape, sparse=True))
    grid[dim] = index
    return x.at[tuple(grid)]


def _corner(source: Any, index: Array) -> Any:
    """A scatter's source may be larger than its index."""
    return source[tuple(map(slice, index.shape))] if jnp.ndim(source) else source


def _with_diagonal(x: Array, values: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    places = np.arange(prod(x.shape)).reshape(x.shape).diagonal(offset, dim1, dim2)
    return x.ravel().at[places].set(values)


def _pad(x: Array, pad: list[int], value: float = 0) -> Array:
    ends = np.reshape([*pad, *[0] * (2 * x.ndim - len(pad))], (-1, 2))[::-1].tolist()
    return jax.lax.pad(x, jnp.asarray(value, x.dtype), [(*each, 0) for each in ends])


def _unchanged(x: Array, *shape: Any, **layout: Any) -> Array:
    return x


_SAME = """abs acos asin asinh atan atan2 bitwise_and bitwise_not bitwise_or ceil cos cosh dot exp expm1 floor log log1p
log2 logaddexp maximum minimum reciprocal remainder sin sinh sqrt tan tanh"""

ARITHMETIC: dict[str, Function] = {
    **{name: getattr(jnp, name) for name in _SAME.split()},
    **{name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "prod", "amax", "amin")},
    **dict.fromkeys(("mm", "bmm", "mv"), jnp.matmul),
    **dict.fromkeys(("sign", "sgn"), _sign),
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "mul": operator.mul,
    "div": lambda a, b: a / b,
    "neg": operator.neg,
    "pow": _power,
    "rsqrt": jax.lax.rsqrt,
    "round": lambda x: jnp.round(x),
    "clamp": lambda x, low=None, high=None: jnp.clip(x, low, high),
    "clamp_min": jnp.maximum,
    "clamp_max": jnp.minimum,
    "erf": special.erf,
    "erfc": special.erfc,
    "i0": special.i0,
    "xlogy": lambda x, y: jnp.where((x == 0) & ~jnp.isnan(y), 0, x * jnp.log(y)),
    "lgamma": jax.lax.lgamma,
    "digamma": _digamma,
    "polygamma": lambda n, x: special.polygamma(n, x) if n else _digamma(x),
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "sigmoid_backward": lambda g, y: g * y * (1 - y),
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "silu": jax.nn.silu,
    "silu_backward": _silu_backward,
    "softplus": lambda x, beta=1, threshold=20: jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta),
    "softplus_backward": lambda g, x, beta, threshold: g * jnp.where(x * beta > threshold, 1, jax.nn.sigmoid(x * beta)),
    "log_sigmoid_forward": lambda x: (jax.nn.log_sigmoid(x), jnp.exp(-jnp.abs(x))),
    "log_sigmoid_backward": lambda g, x, _: g * jax.nn.sigmoid(-x),
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "_softmax_backward_data": lambda g, y, dim, _: y * (g - (g * y).sum(dim, keepdims=True)),
    "_log_softmax_backward_data": lambda g, y, dim, _: g - jnp.exp(y) * g.sum(dim, keepdims=True),
    "logsumexp": _reduction(jax.nn.logsumexp),
    "linalg_vector_norm": _norm,
    "cumsum": lambda x, dim, dtype=None: jnp.cumsum(x, dim),
    "cumprod": lambda x, dim, dtype=None: jnp.cumprod(x, dim),
    "addmm": lambda bias, a, b, beta=1, alpha=1: (_scaled(bias, beta) if beta else 0) + _scaled(a @ b, alpha),
    "linalg_solve_triangular": _solve_triangular,
    "linalg_cholesky_ex": _cholesky,
    "cat": lambda xs, dim=0: jnp.concatenate([x for x in xs if x.size] or xs, dim),
    "stack": lambda xs, dim=0: jnp.stack(xs, dim),
}
"""As in torch, their arrays are first given the dtype of the result."""

COMPARISONS: dict[str, Function] = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
"""Their arrays are first given the dtype that torch compares in."""

SELECTIONS: dict[str, Function] = {
    **{name: getattr(jnp, name) for name in ("isnan", "logical_and", "logical_not", "logical_or", "where")},
    **{name: getattr(jnp, name) for name in ("tril", "triu", "flip", "diagonal")},
    **dict.fromkeys(("view", "_unsafe_view", "unsqueeze", "squeeze", "expand", "clone", "_to_copy"), _unchanged),
    "any": _logical(jnp.any),
    "all": _logical(jnp.all),
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "argmax": lambda x, dim=None, keepdim=False: jnp.argmax(x, dim),
    "copy": lambda x, source, non_blocking=False: source,
    "fill": lambda x, value: value,
    "masked_fill": lambda x, mask, value: jnp.where(mask, jnp.asarray(value).astype(x.dtype), x),
    "t": lambda x: x.T,
    "transpose": jnp.swapaxes,
    "permute": jnp.transpose,
    "roll": lambda x, shifts, dims=(): jnp.roll(x, shifts, dims or None),
    "constant_pad_nd": _pad,
    "unbind": lambda x, dim=0: jnp.unstack(x, axis=dim),
    "select": lambda x, dim, index: _at(x, dim, index).get(),
    "select_scatter": lambda x, source, dim, index: _at(x, dim, index).set(source),
    "select_backward": lambda g, shape, dim, index: _at(jnp.zeros(shape, g.dtype), dim, index).set(g),
    "slice": lambda x, dim=0, start=None, end=None, step=1: _at(x, dim, slice(start, end, step)).get(),
    "slice_scatter": lambda x, source, dim=0, a=None, b=None, step=1: _at(x, dim, slice(a, b, step)).set(source),
    "slice_backward": lambda g, shape, dim, *ends: _at(jnp.zeros(shape, g.dtype), dim, slice(*ends)).set(g),
    "diag_embed": lambda x: jnp.where(np.eye(x.shape[-1], dtype=bool), x[..., None], 0),
    "diagonal_scatter": _with_diagonal,
    "diagonal_backward": lambda g, shape, *axes: _with_diagonal(jnp.zeros(shape, g.dtype), g, *axes),
    "index": lambda x, indices: _indexed(x, indices).get(),
    "index_put": lambda x, indices, new, add=False: getattr(_indexed(x, indices), "add" if add else "set")(new),
    "index_select": lambda x, dim, index: _at(x, dim, index).get(),
    "index_add": lambda x, dim, index, source, alpha=1: _at(x, dim, index.ravel()).add(_scaled(source, alpha)),
    "gather": lambda x, dim, index, sparse_grad=False: _along(x, dim, index).get(),
    "scatter": lambda x, dim, index, new: _along(x, dim, index).set(jnp.asarray(_corner(new, index)).astype(x.dtype)),
    "scatter_add": lambda x, dim, index, source: _along(x, dim, index).add(_corner(source, index)),
}
"""Their arrays are left as they are."""

RULES = ARITHMETIC | COMPARISONS | SELECTIONS
"""Each result is then given the shape and dtype of torch's, which is all that many operations do."""
