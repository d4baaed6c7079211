"""Running a user's torch code in one dtype, with mended versions of operations whose derivatives fail."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_NEED_ONE_DTYPE = {
    *("matmul", "__matmul__", "__rmatmul__", "mm", "mv", "bmm", "dot", "inner", "einsum", "tensordot"),
    *("linear", "bilinear", "addmm", "linalg_matmul", "linalg_vecdot", "linalg_solve", "cdist"),
}


class Promote(TorchFunctionMode):
    """Widens narrow floats, such as a model's float32 constants and weights, as operations meet them.

    Parameters
    ----------
    replacements : dict
        Tensors to use in place of others, by ``id``. A module reads its weights from itself, whatever
        their param sites return.
    dtype : torch.dtype, optional
        What to widen to, in place of the default dtype.
    """

    def __init__(self, replacements: dict[int, torch.Tensor] | None = None, dtype: Any = None) -> None:
        super().__init__()
        self.dtype = dtype
        self.replacements = {} if replacements is None else replacements

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, dtype, kwargs = (
            getattr(function, "__name__", ""),
            self.dtype or torch.get_default_dtype(),
            kwargs or {},
        )
        if name in ("__get__", "__set__", "__hash__", "__len__", "dim", "size") and not self.replacements:
            return function(*args, **kwargs)
        # pyro.module asks this of each weight, and a widened copy would say no.
        if getattr(function, "__self__", None) is torch.Tensor.requires_grad:
            return function(*args, **kwargs)
        if name == "float":
            function = lambda tensor: tensor.to(dtype)  # noqa: E731
        function = _MENDED.get(name, function) if "out" not in kwargs else function
        if kwargs.get("dtype") is torch.float32:
            kwargs = {**kwargs, "dtype": dtype}
        strict = name in _NEED_ONE_DTYPE
        if strict and any(getattr(arg, "dtype", None) is torch.float64 for arg in args):
            dtype = torch.float64

        def widen(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(widen, value))
            if not isinstance(value, torch.Tensor):
                return value
            value = self.replacements.get(id(value), value)
            narrow = value.is_floating_point() and value.element_size() < dtype.itemsize
            return value.to(dtype) if narrow or (strict and not value.is_floating_point()) else value

        writes = name in ("__setitem__", "__set__", "__hash__") or (name.endswith("_") and not name.endswith("__"))
        args = (*args[:writes], *widen(tuple(args[writes:])))
        return function(*args, **{key: widen(value) for key, value in kwargs.items()})


def _layer_norm(x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """torch's own has wrong third derivatives."""
    axes = tuple(range(-len(shape), 0))
    x = x - x.mean(axes, keepdim=True)
    x = x * (x.square().mean(axes, keepdim=True) + eps).rsqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _logaddexp(input: Any, other: Any) -> Any:
    """torch's own has second derivatives that are NaN where its arguments are far apart."""
    return torch.logsumexp(torch.stack(torch.broadcast_tensors(input, other)), 0)


_MENDED = {"layer_norm": _layer_norm, "logaddexp": _logaddexp}
