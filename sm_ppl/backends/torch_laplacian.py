"""The Laplacian of a network, carried forward through its layers beside the values."""

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sm_ppl.backends import Array, Function, Unsupported

_ELEMENTWISE = {
    *("softplus", "silu", "gelu", "elu", "celu", "mish", "sigmoid", "log_sigmoid", "tanh", "softsign"),
    *("exp", "expm1", "log", "log1p", "sin", "cos", "cosh", "sinh", "atan", "erf", "sqrt", "rsqrt", "square"),
    *("pow", "__pow__", "reciprocal", "__rdiv__"),
}
_LINEAR = {
    *("linear", "matmul", "__matmul__", "conv1d", "conv2d", "avg_pool2d", "sum", "mean", "neg", "div"),
    *(
        "reshape",
        "view",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
        "transpose",
        "permute",
        "__getitem__",
    ),
    *("dropout", "contiguous", "clone", "to"),
}
_SIGNS = {"add": (1, 1), "sub": (1, -1), "__rsub__": (-1, 1)}


class Jet(NamedTuple):
    """A tensor's derivatives along each direction, on a first axis, and the sum of its second derivatives.

    They may have one row for all rows. `value` keeps the tensor, and so its id, alive.
    """

    value: Array
    slopes: Array
    curve: Array


def laplacian(function: Function, x: Array, roots: Array) -> tuple[Array, Array]:
    """As `Backend.laplacian`. Raises Unsupported at an operation that has no rule."""
    x = x.clone()
    mode = _Forward(Jet(x, torch.diag(roots)[:, None], torch.zeros_like(x[:1])))
    with mode:
        value = function(x)
    if id(value) not in mode.jets:
        raise Unsupported
    jet = mode.jets[id(value)]
    return jet.slopes.expand(-1, len(x)).T, jet.curve.expand(len(x))


class _Forward(TorchFunctionMode):
    def __init__(self, seed: Jet) -> None:
        super().__init__()
        self.jets = {id(seed.value): seed}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tracked = [leaf for leaf in tree_leaves((args, kwargs)) if id(leaf) in self.jets]
        if tracked and (kwargs.get("inplace") or name == "__setitem__" or (name[-1] == "_" != name[-2])):
            raise Unsupported(name)
        result = function(*args, **kwargs)
        if not tracked or not any(map(torch.is_tensor, tree_leaves(result))) or id(result) in self.jets:
            return result
        if name == "to" and id(args[0]) not in self.jets:
            return result
        first, alone = self.jets.get(id(args[0])), len(tracked) == 1
        if name in ("mul", *_SIGNS) and not kwargs:
            found = self._binary(name, args, result)
        elif first and alone and name in _ELEMENTWISE:
            found = _elementwise(lambda y: function(y, *args[1:], **kwargs), first)
        elif first and alone and name in _LINEAR and "bias" not in kwargs:
            found = _linear(function, name, args[1:], kwargs, first, result)
        else:
            raise Unsupported(name)
        self.jets[id(result)] = Jet(result, *found)
        return result

    def _binary(self, name: str, args: Any, result: Array) -> tuple[Array, Array]:
        factors, slopes, curves, own = _SIGNS.get(name, args[::-1]), [], [], []
        for arg, factor in zip(args, factors, strict=True):
            if jet := self.jets.get(id(arg)):
                own.append(jet.slopes[(slice(None), *[None] * (result.ndim - arg.ndim))])
                plain = isinstance(factor, int) and factor == 1
                slopes.append(own[-1] if plain else own[-1] * factor)
                curves.append(jet.curve * factor)
        if name == "mul" and len(own) == 2:
            curves.append(2 * (own[0] * own[1]).sum(0))
        return sum(slopes[1:], slopes[0]), sum(curves[1:], curves[0])


def _elementwise(function: Function, jet: Jet) -> tuple[Array, Array]:
    slope, pull = torch.func.vjp(torch.func.grad(lambda y: function(y).sum()), jet.value)
    squares = torch.linalg.vecdot(jet.slopes, jet.slopes, dim=0)
    return slope * jet.slopes, slope * jet.curve + pull(torch.ones_like(slope))[0] * squares


def _linear(function: Any, name: str, rest: Any, kwargs: Any, jet: Jet, result: Array) -> tuple[Array, Array]:
    if name in ("reshape", "view", "flatten") and result.shape == jet.value.shape:
        return jet.slopes, jet.curve
    rest = (rest[0], None, *rest[2:]) if name in ("linear", "conv1d", "conv2d") else rest
    # A row that stands for all rows stays one through a dense layer, which makes the first layer cheap.
    shared = name in ("linear", "div") and jet.slopes.shape[2:] == jet.value.shape[1:]
    slopes = jet.slopes if shared else jet.slopes.expand(-1, *jet.value.shape)
    curve = jet.curve if shared else jet.curve.expand(jet.value.shape)
    return torch.vmap(lambda y: function(y, *rest, **kwargs))(slopes), function(curve, *rest, **kwargs)
