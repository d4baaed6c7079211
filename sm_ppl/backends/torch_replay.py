"""Replaying a traced torch graph in JAX, which fuses its operations and can compile a loop around it."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import jaxpr_as_fun

from sm_ppl.backends import Array, Function, Unsupported
from sm_ppl.backends.jax_cache import Shared
from sm_ppl.backends.jax_nuts import run_nuts
from sm_ppl.backends.torch_rules import ARITHMETIC, COMPARISONS, RULES

_DTYPES = {getattr(torch, name): np.dtype(name) for name in ("bool", "int32", "int64", "float32", "float64")}


@contextmanager
def _setting() -> Iterator[None]:
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        yield


@_setting()
def translate(module: torch.fx.GraphModule) -> Function:
    """The graph as a JAX function that gives a list. Raises `Unsupported` at an operation that has no rule."""
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    shapes = [jax.ShapeDtypeStruct(tuple(each.shape), _dtype(each)) for each in examples]
    closed = jax.make_jaxpr(partial(_run, module))(*shapes)
    return jaxpr_as_fun(closed)


def _run(module: torch.fx.GraphModule, *inputs: Array) -> list[Array]:
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    *steps, output = (node for node in module.graph.nodes if node not in values)
    for node in steps:
        values[node] = _constant(getattr(module, node.target)) if node.op == "get_attr" else _apply(node, values)
    return [values[node] for node in output.args[0]]


def _dtype(example: torch.Tensor) -> np.dtype:
    if example.dtype not in _DTYPES or example.device.type != "cpu" or example.layout != torch.strided:
        raise Unsupported(f"it has a {example.dtype} tensor on {example.device} with the layout {example.layout}")
    return _DTYPES[example.dtype]


def _constant(tensor: torch.Tensor) -> Array:
    dtype = _dtype(tensor)
    array = tensor.numpy(force=True)
    # A mask stays concrete, so that it can index. Any other is an argument of the executable, not part of its code.
    return array if dtype.kind == "b" else jnp.asarray(array.reshape(-1)).reshape(array.shape)


def _apply(node: torch.fx.Node, values: dict[Any, Any]) -> Any:
    if node.target is operator.getitem:
        return values[node.args[0]][node.args[1]]
    name, example = getattr(node.target, "_opname", None), node.meta.get("val")
    if name not in RULES or node.target.namespace != "aten" or node.target is torch.ops.aten.view.dtype:
        raise Unsupported(f"there is no rule for {node.target}")
    dtype = None
    if name in ARITHMETIC:
        dtype = _dtype(example if isinstance(example, torch.Tensor) else example[0])
    elif name in COMPARISONS:
        dtype = _DTYPES.get(torch.result_type(*torch.fx.map_arg(node.args, lambda source: source.meta["val"])))

    def operand(source: torch.fx.Node) -> Array:
        return values[source] if dtype is None else jnp.asarray(values[source]).astype(dtype)

    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), operand)
    args = (jnp.asarray(args[0]), *args[1:]) if isinstance(args[0], np.ndarray) else args
    try:
        result = RULES[name](*args, **kwargs)
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        raise Unsupported(f"the rule for {node.target} does not cover its arguments") from error
    return _like(result, example) if isinstance(example, torch.Tensor) else list(map(_like, result, example))


def _like(result: Any, example: torch.Tensor) -> Array:
    result, shape = jnp.asarray(result).astype(_dtype(example)), tuple(example.shape)
    return result.reshape(shape) if result.size == example.numel() else jnp.broadcast_to(result, shape)


@_setting()
def nuts(both: Function, *args: Any) -> dict[str, np.ndarray]:
    """`run_nuts` on a translation that gives a log density and its gradient."""
    return run_nuts(both, *args)


def looped(module: torch.fx.GraphModule, carried: int, scanned: int) -> Function:
    """A loop whose first inputs and outputs are carried, whose next inputs are stacked, and whose last are fixed.

    It gives the states before and after its last step, and the stacked outputs.
    """
    function = translate(module)
    inputs, outputs = module.graph.find_nodes(op="placeholder"), module.graph.find_nodes(op="output")[0].args[0]
    for before, after in zip(inputs[:carried], outputs, strict=False):
        if any(getattr(before.meta["val"], each) != getattr(after.meta["val"], each) for each in ("shape", "dtype")):
            raise Unsupported("a step changes the shape or dtype of its state")

    def loop(*inputs: Array) -> Any:
        def step(states: Any, item: Any) -> Any:
            found = function(*states[1], *item, *inputs[carried + scanned :])
            return (states[1], found[:carried]), found[carried:]

        first = list(inputs[:carried])
        states, outputs = jax.lax.scan(step, (first, first), inputs[carried : carried + scanned])
        return *states, outputs

    return on_numpy(loop)


def on_numpy(function: Function) -> Function:
    """Compile a function of a translation, from NumPy arrays to NumPy arrays."""
    compiled = Shared(function)
    return _setting()(lambda *inputs: jax.tree.map(np.array, compiled(*inputs)))
