"""The Laplacian of a network, carried forward through its layers beside the values.

Each tensor that depends on the input must keep the rows apart on its first axis. A rule applies only where its
operation's arguments prove that.
"""

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sm_ppl.backends import Array, Function, Unsupported
from sm_ppl.backends.torch_flow import Flow

ELEMENTWISE = {
    *("softplus", "silu", "gelu", "elu", "celu", "mish", "sigmoid", "log_sigmoid", "tanh"),
    *("exp", "expm1", "log", "log1p", "sin", "cos", "cosh", "sinh", "atan", "erf", "sqrt", "rsqrt", "square"),
    *("pow", "reciprocal", "__rdiv__"),
}
RESHAPES = {"reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone", "to"}
_PIECE = 6000
"""The least rows times directions in one pass."""

SIGNS = {"add": (1, 1), "sub": (1, -1), "__rsub__": (-1, 1)}


def _spares_rows(x: Array, dim: Any = None, *_: Any, axis: Any = None, **__: Any) -> bool:
    axes = [each for each in tree_leaves((dim, axis)) if each is not None]
    return bool(axes) and all(each % x.ndim for each in axes)


def _picks_columns(x: Array, index: Any) -> bool:
    first, *rest = index if isinstance(index, tuple) and index else [index]
    # Several arrays, or one beside an integer, may move their axis to the front.
    plain = all(each is None or each is ... or type(each) in (int, slice) for each in rest[:-1])
    plain = plain and (not rest or type(rest[-1]) in (int, slice, type(None), type(...)) or int not in map(type, rest))
    if first is ...:
        return plain and sum(max(getattr(each, "ndim", 1), 1) for each in rest if each is not None) < x.ndim
    return plain and isinstance(first, slice) and first == slice(None)


LINEAR: dict[str, Function] = {
    "linear": lambda x, weight, bias=None: x.ndim > 1,
    "matmul": lambda x, other: x.ndim > 1 and other.ndim <= 2,
    "conv1d": lambda x, *_, **__: x.ndim == 3,
    "conv2d": lambda x, *_, **__: x.ndim == 4,
    "avg_pool2d": lambda x, *_, **__: True,
    "sum": _spares_rows,
    "mean": _spares_rows,
    "neg": lambda x: True,
    "div": lambda x, other: getattr(other, "ndim", 0) <= x.ndim,
    "transpose": lambda x, dim0, dim1: _spares_rows(x, [dim0, dim1]),
    "permute": lambda x, *order, dims=(): not tree_leaves((order, dims))[0] % x.ndim,
    "dropout": lambda x, p, training, inplace=False: not training,
    "__getitem__": _picks_columns,
}
"""Operations that are linear in their first argument, each with a test that its arguments keep the rows apart."""


class Jet(NamedTuple):
    """A tensor's derivatives along each direction, on a first axis, and the sum of its second derivatives.

    They broadcast to its shape, so one row may stand for all. `value` keeps the tensor, and so its id, alive.
    """

    value: Array
    slopes: Array
    curve: Array


def laplacian(function: Function, x: Array, roots: Array) -> tuple[Array, Array]:
    """As `Backend.laplacian`. On a CPU it takes some directions at a time, whose arrays are cheaper to allocate."""
    pieces = torch.diag(roots).chunk(max(x.numel() // _PIECE * x.is_cpu, 1))
    scores, traces = zip(*(_along(function, x, directions) for directions in pieces), strict=True)
    return torch.cat(scores, 1), sum(traces[1:], traces[0])


def _along(function: Function, x: Array, directions: Array) -> tuple[Array, Array]:
    x = x.clone()
    mode = _Forward(Jet(x, directions[:, None], torch.zeros_like(x[:1])))
    with torch.enable_grad(), mode.flow.watching(), mode:
        value = function(x)
    if id(value) not in mode.jets:
        raise Unsupported("the result was not seen to come from the rows")
    jet = mode.jets[id(value)]
    return jet.slopes.expand(-1, len(x)).T, jet.curve.expand(len(x))


class _Forward(TorchFunctionMode):
    def __init__(self, seed: Jet) -> None:
        super().__init__()
        self.jets, self.rows, self.flow = {id(seed.value): seed}, len(seed.value), Flow(seed.value)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        result = function(*args, **kwargs)
        if not self.flow.varies(args[0] if name in ("__setitem__", "__set__") else result):
            return result
        varying = [leaf for leaf in tree_leaves((args, kwargs)) if self.flow.varies(leaf)]
        # A varying tensor has no jet if it was made out of sight, as under vmap or in TorchScript.
        known = all(id(leaf) in self.jets for leaf in varying) and torch.is_grad_enabled()
        plain = isinstance(result, torch.Tensor) and result.is_floating_point() and result.shape[:1] == (self.rows,)
        found = None
        if known and plain and not kwargs.get("inplace") and "out" not in kwargs:
            if name == "mul" or name in SIGNS:
                found = None if kwargs else self._binary(name, args, result)
            elif len(varying) == 1 and args and varying[0] is args[0]:
                found = _unary(function, name, self.jets[id(args[0])], args[1:], kwargs, result)
        if found is None:
            self.flow.refuse(f"no rule covers this use of {name}")
        else:
            self.jets[id(result)] = Jet(result, *found)
        return result

    def _binary(self, name: str, args: Any, result: Array) -> tuple[Array, Array] | None:
        jets = [self.jets.get(id(arg)) for arg in args]
        if len(args) != 2 or any(jet and jet.value.ndim != result.ndim for jet in jets):
            return None
        terms = [(jet, factor) for jet, factor in zip(jets, SIGNS.get(name, args[::-1]), strict=True) if jet]
        slopes = [
            jet.slopes if isinstance(factor, int) and factor == 1 else jet.slopes * factor for jet, factor in terms
        ]
        curves = [jet.curve * factor for jet, factor in terms]
        if name == "mul" and len(terms) == 2:
            curves.append(2 * (terms[0][0].slopes * terms[1][0].slopes).sum(0))
        return sum(slopes[1:], slopes[0]).to(result.dtype), sum(curves[1:], curves[0]).to(result.dtype)


def _unary(function: Any, name: str, jet: Jet, rest: Any, kwargs: Any, result: Array) -> tuple[Array, Array] | None:
    """The rule for an operation whose first argument alone varies."""
    if name in ELEMENTWISE and result.shape == jet.value.shape:
        gradient = torch.func.grad(lambda y: function(y, *rest, **kwargs).sum())
        slope, pull = torch.func.vjp(gradient, jet.value)
        squares = torch.linalg.vecdot(jet.slopes, jet.slopes, dim=0)
        return slope * jet.slopes, slope * jet.curve + pull(torch.ones_like(slope))[0] * squares
    # A row that stands for all rows stays one through a dense layer, which makes the first layer cheap.
    shared = name in ("linear", "div") and jet.slopes.shape[2:] == jet.curve.shape[1:] == jet.value.shape[1:]
    slopes = jet.slopes if shared else jet.slopes.expand(-1, *jet.value.shape)
    curve = jet.curve if shared else jet.curve.expand(jet.value.shape)
    # With as many rows as before, each holds its own numbers in their order.
    if name in ("broadcast_to", "expand") and result.shape == jet.value.shape:
        return jet.slopes, jet.curve
    if name in RESHAPES and (name != "view" or result.dtype == jet.value.dtype):
        if result.shape == jet.value.shape:
            return jet.slopes.to(result), jet.curve.to(result)
        return slopes.reshape(-1, *result.shape), curve.reshape(result.shape)
    try:
        if name not in LINEAR or not LINEAR[name](jet.value, *rest, **kwargs):
            return None
    except TypeError:  # A keyword that the test does not know, such as a rounding mode.
        return None
    if name in ("linear", "conv1d", "conv2d"):
        kwargs = {key: value for key, value in kwargs.items() if key != "bias"}
        rest = (rest[0], None, *rest[2:]) if len(rest) > 1 else rest
    return torch.vmap(lambda y: function(y, *rest, **kwargs))(slopes), function(curve, *rest, **kwargs)
