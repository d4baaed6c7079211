"""Tracing a torch function into a graph, which runs without the model's Python."""

from collections import Counter, defaultdict
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_structure, tree_unflatten

from sm_ppl.backends import Array, Function, Unsupported
from sm_ppl.backends.threads import exclusive
from sm_ppl.backends.torch_flow import SHAPE_ONLY, Flow, aten
from sm_ppl.shortcuts import Plan, Shortcut, agree

EAGER_CALLS = 40
"""Tracing costs tens of eager calls, so a function first has to show that it is called often."""

# Python's own bindings take a third of the time of `torch.ops`. These take their operations' arguments unchanged.
_FUNCTIONS = """abs add addmm amax atan2 bmm cat clamp cos cumsum digamma div dot eq exp expm1 gather ge gt
index_select le lgamma log log1p logical_and logsumexp lt masked_fill maximum mean minimum mm mul mv ne neg permute pow
reciprocal rsqrt rsub select sigmoid sin sqrt squeeze stack sub sum t tanh transpose unsqueeze where"""
_BINDINGS = {
    getattr(getattr(aten, name), overload): getattr(torch, name)
    for name in _FUNCTIONS.split()
    for overload in getattr(aten, name).overloads()
    if (name, overload) not in (("add", "Scalar"), ("sub", "Scalar"), ("rsub", "Scalar"))
}
_METHODS = {aten.view.default: "view", aten._unsafe_view.default: "view", aten.expand.default: "expand"}
_IDENTITIES = {aten.add.Tensor: 0, aten.mul.Tensor: 1, aten.mul.Scalar: 1}
_SLOPES = {getattr(aten, f"{name}_backward").default for name in ("softplus", "gelu", "silu", "mish")}


class Graph:
    """A traced function of the leaves of its arguments."""

    def __init__(self, function: Function, args: Any, result: Any) -> None:
        self.module = trace(function, args)
        self.args_layout, self.result_layout = tree_structure(args), tree_structure(result)
        self.tolerance = tolerance(self.module)

    def __call__(self, leaves: list[Array]) -> Any:
        with torch.inference_mode():
            results = self._forward(*(leaf.contiguous() for leaf in leaves))
        # Copies, which autograd accepts and which are none of the graph's constants.
        with torch.no_grad():
            return tree_unflatten([result.clone() for result in results], self.result_layout)

    @cached_property
    def _forward(self) -> Function:
        graph = deepcopy(self.module.graph)
        for node in graph.nodes:
            if node.target in _METHODS:
                node.op, node.target = "call_method", _METHODS[node.target]
            else:
                node.target = _BINDINGS.get(node.target, node.target)
        return torch.fx.GraphModule(self.module, graph).forward


class Traced:
    """Calls a pure function, through a graph for each kind of input that it has seen often.

    Attributes
    ----------
    graphs : dict
        By `signature`. None where the function has to run eagerly.
    """

    def __init__(self, function: Function, plan: Plan) -> None:
        self.function, self.plan = function, plan
        self.calls: Counter[Any] = Counter()
        self.graphs: dict[Any, Graph | None] = {}

    def __call__(self, *args: Any) -> Any:
        leaves, layout = tree_flatten(args)
        key = signature(leaves)
        graph = self.graphs.get(key)
        if graph and graph.args_layout == layout:
            return graph(leaves)
        self.calls[key] += 1
        with exclusive(), torch.no_grad():
            result = self.function(*args)
            if self.calls[key] == EAGER_CALLS and self.plan.allows(Shortcut.TRACE):
                self.graphs[key] = self._trace(args, result)
        return result

    def _trace(self, args: Any, result: Any) -> Graph | None:
        try:
            graph = Graph(self.function, args, result)
            # Python's own state, such as NumPy's random numbers, is frozen into a graph unseen.
            if not agree(flat(graph(tree_leaves(args))), flat(result), graph.tolerance):
                raise Unsupported("it gave two results for one input")
        except Unsupported as reason:
            self.plan.note("Running a function eagerly", f"it was not traced, because {reason}")
            return None
        self.plan.note(Shortcut.TRACE, "proved, since no shape or branch depends on the inputs")
        return graph


def signature(leaves: list[Array]) -> tuple[Any, ...]:
    """All that a graph assumes of its inputs and of torch's settings."""
    return torch.get_default_dtype(), *((leaf.shape, leaf.dtype, leaf.device) for leaf in leaves)


def flat(tensors: Any) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(leaf.numpy(force=True).ravel() for leaf in tree_leaves(tensors))])


def tolerance(module: torch.fx.GraphModule) -> float:
    """How far two ways of running a graph may differ through rounding: about the root of its precision."""
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in module.graph.nodes}
    return 1e-3 if torch.float32 in dtypes else 1e-6


@exclusive()
def trace(function: Function, args: Any) -> torch.fx.GraphModule:
    """A graph of ATen operations, from the leaves of `args` to those of the result, for inputs of any value.

    It writes to no tensor, and all that does not depend on the inputs is a constant. Each node's ``meta["val"]``
    has the shape and dtype of its result. Raises `Unsupported` if there is no such graph.
    """
    leaves, layout = tree_flatten(args)
    # Copies, since a tracer would take two inputs that are one tensor for one input.
    inputs = [leaf.detach().clone(memory_format=torch.contiguous_format) for leaf in leaves]
    flow = Flow(inputs)

    def watched(*values: Array) -> list[Array]:
        with flow.watching():
            return tree_leaves(function(*tree_unflatten(values, layout)))

    try:
        # `flow` lets Python read constants, such as a number of groups, which the tracer's own check would not.
        module = make_fx(watched, _error_on_data_dependent_ops=False)(*inputs)
        if flow.varies([getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")]):
            raise Unsupported("it keeps a computed value in a tensor that outlives the call")
        if any(map(_writes, module.graph.nodes)):
            _squeeze_copies(module)
            module = make_fx(torch.func.functionalize(module), _error_on_data_dependent_ops=False)(*inputs)
    except RuntimeError as error:
        raise Unsupported(f"torch could not trace it ({first_sentence(error)})") from error
    if any(map(_writes, module.graph.nodes)):
        raise Unsupported("it writes to an input, or to a tensor that outlives the call")
    _prune(module.graph)
    # Only now, since a param's random starting value is drawn on each run and never used.
    if any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in module.graph.nodes):
        raise Unsupported("it draws random numbers")
    _simplify(module)
    if _share_slopes(module):
        _simplify(module)
    return module


def first_sentence(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0]


def _writes(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _squeeze_copies(module: torch.fx.GraphModule) -> None:
    """``vector @ matrix`` squeezes its own product in place, which functionalization misses if both are constant."""
    copies = {aten.squeeze_.dim: aten.squeeze.dim, aten.squeeze_.dims: aten.squeeze.dims}
    for node in module.graph.nodes:
        if node.target in copies and node.args[0].target in (aten.mm.default, aten._unsafe_view.default):
            node.target = copies[node.target]
    module.recompile()


def _prune(graph: torch.fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users:
            graph.erase_node(node)


def _simplify(module: torch.fx.GraphModule) -> None:
    """Drop idle and repeated operations, and compute once those that do not depend on the inputs."""
    graph = module.graph
    constants: dict[Any, Any] = {}
    seen: dict[str, Any] = {}
    for node in list(graph.nodes):
        packet = getattr(node.target, "overloadpacket", None)
        if node.op == "get_attr":
            constants[node] = getattr(module, node.target)
        elif node.op != "call_function":
            continue
        elif packet in SHAPE_ONLY or all(source in constants for source in node.all_input_nodes):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), constants.get)
            if args and args[0] is None:
                like = node.args[0].meta["val"]
                args = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device), *args[1:]
            constants[node] = node.target(*args, **kwargs)
        elif (source := _unchanged(node, constants)) is not None:
            node.replace_all_uses_with(source)
        elif (first := seen.setdefault(repr((node.target, node.args, node.kwargs)), node)) is not node:
            node.replace_all_uses_with(first)
    for node, value in constants.items():
        if isinstance(value, torch.Tensor) and any(user not in constants for user in node.users):
            name = f"folded_{node.name}"
            module.__dict__[name] = value.detach()
            with graph.inserting_before(node):
                folded = graph.create_node("get_attr", name)
            folded.meta["val"] = value.detach()
            node.replace_all_uses_with(folded)
    _prune(graph)
    module.recompile()


def _unchanged(node: torch.fx.Node, constants: dict[Any, Any]) -> torch.fx.Node | None:
    """The operand that an idle operation gives back, as when it adds zeros."""
    if node.target in (aten.detach.default, aten.alias.default):
        return node.args[0]
    if node.target in (aten.view.default, aten.expand.default):
        return node.args[0] if node.meta["val"].shape == node.args[0].meta["val"].shape else None
    if node.target not in _IDENTITIES or node.kwargs:
        return None
    for source, other in (node.args, node.args[::-1]):
        value = constants.get(other) if isinstance(other, torch.fx.Node) else other
        alike = isinstance(source, torch.fx.Node) and _layout(source) == _layout(node)
        if alike and value is not None and torch.as_tensor(value == _IDENTITIES[node.target]).all():
            return source
    return None


def _layout(node: torch.fx.Node) -> tuple[Any, ...]:
    example = node.meta["val"]
    return example.shape, example.stride(), example.dtype


def _share_slopes(module: torch.fx.GraphModule) -> bool:
    """Higher derivatives ask for an activation's slope again and again. As a factor of its own, it is computed once."""
    graph, users = module.graph, defaultdict(list)
    for node in graph.nodes:
        if node.target in _SLOPES:
            users[repr((node.target, node.args[1:], node.kwargs))].append(node)
    repeated = [nodes for nodes in users.values() if len(nodes) > 1]
    for first, *others in repeated:
        like = first.args[1].meta["val"]
        with graph.inserting_before(first):
            ones = graph.call_function(aten.ones_like.default, (first.args[1],))
            slope = graph.call_function(first.target, (ones, *first.args[1:]), first.kwargs)
        ones.meta["val"] = slope.meta["val"] = like
        for node in (first, *others):
            node.target, node.args, node.kwargs = aten.mul.Tensor, (node.args[0], slope), {}
    return bool(repeated)
