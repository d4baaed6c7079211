"""torch: functions that are called often are traced into a graph of ATen operations."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from sm_ppl.backends import Array, Backend, Function, Values
from sm_ppl.backends.degree import DegreeRule, degree_of
from sm_ppl.backends.threads import exclusive
from sm_ppl.backends.torch_degree import degree
from sm_ppl.backends.torch_devices import placed
from sm_ppl.backends.torch_dtypes import Promote
from sm_ppl.backends.torch_flow import Foreign
from sm_ppl.backends.torch_graph import Traced, first_sentence, trace
from sm_ppl.backends.torch_laplacian import laplacian
from sm_ppl.backends.torch_loops import Loop, stack
from sm_ppl.backends.torch_steps import Known, Step
from sm_ppl.backends.torch_training import TorchDescent, open_module

_UNMAPPABLE = re.compile("vmap|[Bb]atching rule|BatchedTensor|data pointer|have storage|broadcast shape")
"""How torch says that vmap cannot follow a function, such as one that branches on a mapped value."""


class Torch(Backend):
    xp = xp
    routes = ("trace", "jax")

    @property
    def on_cpu(self) -> bool:
        return torch.get_default_device().type == "cpu"

    def is_array(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def array(self, value: Any, like: Array = None) -> Array:
        tensor = value if self.is_array(value) else torch.as_tensor(np.array(value))
        if not tensor.is_floating_point():
            return tensor if like is None else tensor.to(like.device)
        if like is not None:
            return tensor.to(like)
        default = torch.get_default_dtype()
        return tensor.to(torch.promote_types(tensor.dtype, default) if tensor is value else default)

    def argument(self, value: Any) -> Any:
        return self.array(value)

    def floating(self, value: Array) -> Array:
        return value if value.is_floating_point() else value.to(torch.get_default_dtype())

    def numpy(self, value: Any) -> np.ndarray:
        if not self.is_array(value):
            return np.asarray(value)
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)

    def export(self, value: np.ndarray) -> Array:
        return torch.tensor(value)

    def like_input(self, value: Array, given: Any) -> Array:
        return value.to(given.dtype) if self.is_array(given) and given.is_floating_point() else value

    @contextmanager
    def float64(self) -> Iterator[None]:
        with exclusive():
            before = torch.get_default_dtype()
            torch.set_default_dtype(torch.float64)
            try:
                yield
            finally:
                torch.set_default_dtype(before)

    def in_float64(self, function: Function) -> Function:
        both = self.compile(torch.func.grad_and_value(function))

        def wrapped(x: Any) -> Array:
            leaves, layout = tree_flatten(x)

            def call(inner: Function, values: Any) -> Any:
                with self.float64():
                    return inner(tree_unflatten([value.double() for value in values], layout))

            def again() -> list[Array]:
                return tree_leaves(call(torch.func.grad(function), leaves))

            gradient, value = call(both, [value.detach() for value in leaves])
            return Known.apply(value, tree_leaves(gradient), again, *leaves).to(leaves[0].dtype)

        return wrapped

    def step(self, function: Function) -> Function:
        return super().step(function) if self.engine == "eager" else Step(function, self.plan)

    def constant(self, function: Function, *args: Any) -> Any:
        with torch.no_grad():
            return function(*args)

    def evaluate(self, function: Function, *args: Any) -> Any:
        with Promote():
            return function(*args)

    def vjp(self, function: Function, x: Array) -> tuple[Any, Function]:
        value, pull = torch.func.vjp(function, x)
        return value, lambda cotangent: pull(cotangent)[0]

    def linearize(self, function: Function, x: Array) -> tuple[Any, Function]:
        # Two reverse passes, since torch's forward mode lacks many operations.
        value, pull = self.vjp(function, x)
        return value, self.vjp(pull, tree_map(torch.zeros_like, value))[1]

    def vmap(self, function: Function) -> Function:
        def mapped(*args: Any) -> Any:
            try:
                return torch.vmap(function)(*args)
            except RuntimeError as error:
                if not _UNMAPPABLE.search(str(error)):
                    raise
                self.plan.note("Mapping a function item by item", f"torch could not batch it ({first_sentence(error)})")
            items = range(len(tree_leaves(args)[0]))
            return stack([function(*tree_map(lambda x, i=i: x[i], args)) for i in items])

        return mapped

    def degree(self, function: Function, x: Array, rule: DegreeRule = degree_of) -> float:
        with torch.no_grad():
            return degree(trace(function, (x,)), rule)

    def makes_rows(self, function: Function, arrays: Values, rows: int) -> bool:
        with torch.no_grad(), Foreign(arrays) as foreign:
            function(arrays)
        return rows in foreign.sizes

    def take(self, x: Array, index: np.ndarray, axis: int) -> Array:
        return torch.index_select(x, axis, _indices(index, x))

    def add_at(self, x: Array, index: np.ndarray, values: Array) -> Array:
        return torch.index_add(x, -1, _indices(index, x), values)

    def logsumexp(self, x: Array) -> Array:
        return torch.logsumexp(x, -1)

    def lgamma(self, x: Array) -> Array:
        return torch.lgamma(x)

    def erfc(self, x: Array) -> Array:
        return torch.erfc(x)

    def whiten(self, matrix: Array, vector: Array) -> tuple[Array, Array]:
        factor = self.evaluate(torch.linalg.cholesky, matrix)
        return factor, torch.linalg.solve_triangular(factor, vector[..., None], upper=False)[..., 0]

    def silu(self, x: Array) -> Array:
        return torch.nn.functional.silu(x)

    def dense(self, x: Array, weight: Array, bias: Array) -> Array:
        return torch.nn.functional.linear(x, weight, bias)

    def laplacian(self, function: Function, x: Array, roots: Array) -> tuple[Array, Array]:
        return laplacian(function, x, roots)

    def open_module(self, network: Any, inputs: tuple[Array, ...]) -> Any:
        return open_module(network)

    def descent(self, loss: Function, weights: Any, optimizer: Any, pieces: int) -> Any:
        return TorchDescent(self, loss, weights, optimizer, pieces)

    def gather(self, value: Any) -> list[Any]:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return [value]
        values = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(values, value)
        return values

    def placed(self, args: Any) -> AbstractContextManager[Any]:
        return placed(args)

    def noise(self, law: str, shape: tuple[int, ...], seed: int) -> Array:
        generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
        return (torch.randn if law == "normal" else torch.rand)(shape, generator=generator)

    def fresh(self, x: Array) -> Array:
        return x.clone()

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def compile(self, function: Function) -> Function:
        return function if self.engine == "eager" else Traced(function, self.plan)

    def scan(self, step: Function) -> Function:
        return Loop(self, step)

    def route_of(self, compiled: Function) -> str:
        if isinstance(compiled, Loop):
            return compiled.route
        return "trace" if isinstance(compiled, Traced) and any(compiled.graphs.values()) else "eager"


def _indices(index: np.ndarray, like: Array) -> Array:
    """Narrower integers take a path that is many times slower under vmap."""
    return torch.as_tensor(index, dtype=torch.int64, device=like.device)
