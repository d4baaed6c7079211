"""Tracing a torch function into a graph, which replays without the model's Python."""

import warnings
from collections import Counter
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from sm_ppl.backends import Function, Unsupported

EAGER_CALLS = 40
"""Tracing costs tens of eager calls, so a function first has to show that it is called often."""

_IDENTITIES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class Traced:
    """Calls a pure function, through a graph for each input shape that has been seen often.

    A graph is used only after it has matched the function on a later input than it was traced on.
    """

    def __init__(self, function: Function) -> None:
        self.function = function
        self.calls: Counter[Any] = Counter()
        self.graphs: dict[Any, Function | None] = {}
        self.modules: dict[Any, torch.fx.GraphModule] = {}

    @property
    def traced(self) -> bool:
        return any(self.graphs.values())

    def module(self, *args: Any) -> torch.fx.GraphModule | None:
        """The graph for inputs like these, once it has been checked."""
        key = tuple(leaf.shape for leaf in tree_leaves(args))
        return self.modules[key] if self.graphs.get(key) and self.calls[key] > EAGER_CALLS else None

    def __call__(self, *args: Any) -> Any:
        leaves = tree_leaves(args)
        key = tuple(leaf.shape for leaf in leaves)
        self.calls[key] += 1
        graph = self.graphs.get(key)
        if graph and self.calls[key] > EAGER_CALLS + 1:
            return graph(*leaves)
        with torch.no_grad():
            result = self.function(*args)
            if self.calls[key] == EAGER_CALLS:
                self.graphs[key] = self._script(key, args, tree_flatten(result)[1])
            elif graph and not all(map(close, tree_leaves(graph(*leaves)), tree_leaves(result))):
                self.graphs[key] = None
        return result

    def _script(self, key: Any, args: Any, result_layout: Any) -> Function | None:
        example = tuple(leaf.clone() for leaf in tree_leaves(args))
        try:
            graph = self.modules[key] = trace(self.function, args)
            # TorchScript's interpreter runs small operations three times as fast as Python does.
            with warnings.catch_warnings(action="ignore"):
                script = torch.jit.trace(lambda *values: tuple(graph(*values)), example, check_trace=False)
        except Exception:  # The function has just run eagerly, so the fault is the tracer's.
            return None

        def replay(*values: Any) -> Any:
            with torch.no_grad(), torch.jit.optimized_execution(False):
                return tree_unflatten(script(*values), result_layout)

        return replay


def trace(function: Function, args: Any) -> torch.fx.GraphModule:
    """A graph from the leaves of `args` to those of the result."""
    leaves, layout = tree_flatten(args)

    def flat(*values: Any) -> list[Any]:
        return tree_leaves(function(*tree_unflatten(values, layout)))

    # Copies, since a tracer would take two inputs that are one tensor for one input.
    try:
        return _simplify(make_fx(flat)(*(leaf.clone() for leaf in leaves)))
    except RuntimeError as error:
        raise Unsupported(f"torch could not trace it ({error})") from error


def close(a: torch.Tensor, b: torch.Tensor) -> bool:
    tolerance = 1e-4 if a.dtype == torch.float32 else 1e-8
    size = float(b.double().nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0.0
    return torch.allclose(a.double(), b.double(), rtol=tolerance, atol=tolerance * size + 1e-12, equal_nan=True)


def _simplify(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Drop unused and repeated operations, and compute once those that depend on the data alone."""
    graph = module.graph
    schemas = (getattr(node.target, "_schema", None) for node in graph.nodes)
    if any(schema.is_mutable for schema in schemas if schema):
        inputs = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
        zeros = [torch.zeros(value.shape, dtype=value.dtype, device=value.device) for value in inputs]
        module = make_fx(torch.func.functionalize(module))(*zeros)
        graph = module.graph
    graph.eliminate_dead_code()
    constants: dict[Any, Any] = {}
    seen: dict[str, Any] = {}
    for node in list(graph.nodes):
        if node.op == "get_attr":
            constants[node] = getattr(module, node.target)
        elif node.target in _IDENTITIES:
            node.replace_all_uses_with(node.args[0])
        elif node.op == "call_function" and all(source in constants for source in node.all_input_nodes):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), constants.get)
            constants[node] = node.target(*args, **kwargs)
        elif node.op == "call_function":
            first = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
    for node, value in constants.items():
        if isinstance(value, torch.Tensor) and any(user not in constants for user in node.users):
            name = f"folded_{node.name}"
            module.__dict__[name] = value.detach()
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.create_node("get_attr", name))
    graph.eliminate_dead_code()
    module.recompile()
    return module
