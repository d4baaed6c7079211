"""Running a user's torch code in one precision, with mended versions of operations that fail."""

from typing import Any

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor, is_gradtrackingtensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sm_ppl.backends.torch_linalg import without_raising

_NEED_ONE_DTYPE = {
    *("matmul", "__matmul__", "__rmatmul__", "mm", "mv", "bmm", "dot", "vdot", "inner", "einsum", "tensordot"),
    *("linear", "bilinear", "addmm", "linalg_matmul", "linalg_vecdot", "linalg_solve", "cdist"),
}
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16, "cfloat": torch.complex64}


class Promote(TorchFunctionMode):
    """Widens narrow floats, such as a model's float32 constants, weights and casts, as operations meet them.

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
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("__get__", "__len__", "dim", "size") and not self.replacements:
            return function(*args, **kwargs)
        # pyro.module asks each weight whether it requires a gradient, and a widened copy would say no.
        if name == "__hash__" or getattr(function, "__self__", None) is torch.Tensor.requires_grad:
            return function(*args, **kwargs)
        if name == "__set__":
            # `Module.to` sets its weights' data, which would leave the user's module widened.
            owner, value = args
            return function(owner, value.to(owner.dtype) if function.__self__ is torch.Tensor.data else value)
        if name in ("numpy", "__array__", "tolist") and (constant := self._constant(args[0])) is not None:
            # Inside a derivative torch hides the memory of every tensor, even of a covariate.
            with torch._C._DisableFuncTorch():
                return function(constant, *args[1:], **kwargs)
        if name in _CASTS:
            function, args = torch.Tensor.to, (args[0], _CASTS[name])
        elif name == "type" and args[1:] in ((torch.FloatTensor,), ("torch.FloatTensor",)):
            args = args[0], torch.float32
        elif name == "view" and any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
            return function(*args, **kwargs)
        elif "out" not in kwargs:
            function = _MENDED.get(name) or without_raising(name, function)
        precision = self.dtype or torch.get_default_dtype()

        def widen(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(widen, value))
            if isinstance(value, torch.dtype):
                return _widened(value, precision)
            if not isinstance(value, torch.Tensor):
                return value
            value = self.replacements.get(id(value), value)
            dtype = common or _widened(value.dtype, precision)
            return value if dtype == value.dtype else value.to(dtype)

        common = _common_dtype((args, kwargs), precision) if name in _NEED_ONE_DTYPE else None
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        args = (*args[:writes], *widen(tuple(args[writes:])))
        return function(*args, **{key: widen(value) for key, value in kwargs.items()})

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The plain tensor, unless a derivative or a vmap runs through it."""
        tensor = self.replacements.get(id(tensor), tensor)
        while is_gradtrackingtensor(tensor) and not tensor.requires_grad:
            tensor = get_unwrapped(tensor)
        return None if is_functorch_wrapped_tensor(tensor) else tensor


def _widened(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.promote_types(dtype, precision)
    return precision if dtype.is_floating_point and dtype.itemsize < precision.itemsize else dtype


def _common_dtype(operands: Any, precision: torch.dtype) -> torch.dtype:
    """A product of integers of one kind stays so, as it may be an index. Any other mixture becomes inexact."""
    dtypes = {leaf.dtype for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)}
    if dtypes in ({torch.int64}, {torch.int32}):
        return dtypes.pop()
    for dtype in dtypes:
        precision = torch.promote_types(precision, dtype)
    return precision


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


def _view(x: Any, *shape: Any, size: Any = None) -> Any:
    """torch's own needs a layout in memory, which rows lose as we cut and batch them."""
    return x.reshape(*shape) if size is None else x.reshape(size)


def _cross_entropy(input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """That of a Bernoulli's ``log_prob``, where torch's own has a derivative that cannot be traced."""
    options = {name: value for name, value in kwargs.items() if value is not None}
    if args or options != {"reduction": "none"}:
        return torch.nn.functional.binary_cross_entropy_with_logits(input, target, *args, **kwargs)
    return _logaddexp(input, torch.zeros_like(input)) - input * target


_MENDED = {
    "binary_cross_entropy_with_logits": _cross_entropy,
    "layer_norm": _layer_norm,
    "logaddexp": _logaddexp,
    "view": _view,
    "view_as": torch.Tensor.reshape_as,
}
