"""Watching torch code run, to prove that its course and its shapes do not depend on its inputs' values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sm_ppl.backends import Unsupported

aten = torch.ops.aten

SHAPE_ONLY = {
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.new_empty_strided),
}
"""Operations that read the shape of their first argument and none of its values."""

# These reach a tensor's memory without an operation: its own, or that of the tensors in a later argument.
_READERS = {"numpy", "__array__", "__dlpack__", "tolist", "data_ptr", "__repr__", "apply_", "map_", "map2_"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_NUMBERS = {"item", "__bool__", "__int__", "__index__", "__float__", "__complex__"}


class Flow(TorchDispatchMode):
    """Which tensors vary: those computed from the inputs or from random numbers, and all that share their memory."""

    def __init__(self, inputs: Any) -> None:
        super().__init__()
        self.varying = set(_storages(inputs))
        self.refusal: Unsupported | None = None

    def varies(self, tensors: Any) -> bool:
        return not self.varying.isdisjoint(_storages(tensors))

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or Unsupported(reason)
        raise self.refusal

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Raise `Unsupported` if a varying value sets a shape or reaches Python, where no graph can follow it."""
        try:
            with self, _Escapes(self):
                yield
        finally:
            # The code in between may have swallowed it, or turned it into another error.
            if self.refusal:
                raise self.refusal

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        packet, kwargs = op.overloadpacket, kwargs or {}
        varies = self.varies((args[packet in SHAPE_ONLY :], kwargs))
        if varies and torch.Tag.data_dependent_output in op.tags:
            self.refuse("it hands a computed value to Python, as item() or an if statement does")
        if torch.Tag.dynamic_output_shape in op.tags and self.varies(_sizing(packet, args)):
            self.refuse(f"the shape that {packet.__name__} gives depends on computed values")
        # torch hides a backward pass from `_Escapes`.
        if isinstance(torch._C._current_autograd_node(), torch.autograd.function.BackwardCFunction):
            self.refuse("it has a hand-written backward pass")
        result = op(*args, **kwargs)
        if varies or torch.Tag.nondeterministic_seeded in op.tags:
            written = [arg for arg, spec in zip(args, op._schema.arguments, strict=False) if _is_written(spec)]
            self.varying.update(_storages((result, written)))
        return result


class Foreign(TorchDispatchMode):
    """Notes the axes' `sizes` of the tensors in use that are ranges, or are neither inputs nor operations' results."""

    def __init__(self, inputs: Any) -> None:
        super().__init__()
        self.known, self.sizes = set(_storages(inputs)), set[int]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tree_leaves((args, kwargs)):
            if not self.known.issuperset(_storages(tensor)):
                self.sizes.update(tensor.shape)
        result = op(*args, **kwargs or {})
        if op.overloadpacket is not aten.arange:
            self.known.update(_storages(result))
        return result


class _Escapes(TorchFunctionMode):
    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self.flow = flow

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        read: Any = ()
        if name in _READERS or name in _NUMBERS:
            read = args
        elif name == "tensor_split":
            read = args[1:], kwargs
        elif name in _CONSTRUCTORS or name in ("__getitem__", "__setitem__"):
            read = _listed([*args, *kwargs.values()], in_tuples=name in _CONSTRUCTORS)
        elif name == "__set__" and function.__self__ is torch.Tensor.data:
            read = args
        if self.flow.varies(read):
            self.flow.refuse(f"it hands a computed value to Python, through {name}")
        return function(*args, **kwargs)


def _listed(args: list[Any], in_tuples: bool) -> list[Any]:
    """The sequences among `args` that torch turns into a tensor number by number. An index's tuple is not one."""
    items = [item for arg in args for item in (arg if isinstance(arg, tuple) and not in_tuples else [arg])]
    return [item for item in items if isinstance(item, list | tuple)]


def _sizing(packet: Any, args: Any) -> Any:
    """The arguments whose values set the shape of the result."""
    if packet is aten.index:
        return [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
    return args[1:] if packet is aten.masked_select else args


def _is_written(spec: Any) -> bool:
    return spec.alias_info is not None and spec.alias_info.is_write


def _storages(tensors: Any) -> Iterator[StorageWeakRef]:
    for tensor in tree_leaves(tensors):
        if isinstance(tensor, torch.Tensor):
            while is_functorch_wrapped_tensor(tensor):
                tensor = get_unwrapped(tensor)
            with torch._C.DisableTorchFunction():
                # A sparse tensor has no single block of memory, so it stands for itself.
                storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
            yield StorageWeakRef(storage) if storage is not None else id(tensor)
