"""The loss of a host's own optimizer, whose gradient comes from a graph in place of autograd's tape."""

from collections import Counter
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from sm_ppl.backends import Array, Function, Unsupported, Values
from sm_ppl.backends.torch_graph import Graph, signature
from sm_ppl.shortcuts import Plan, Shortcut

EAGER_STEPS = 10
"""After so many steps of one shape, a graph is likely to repay its making."""


class Known(torch.autograd.Function):
    """A value whose gradient in its inputs is at hand. `again` gives it with its own graph, for second derivatives."""

    @staticmethod
    def forward(context: Any, value: Array, gradient: list[Array], again: Function, *inputs: Array) -> Array:
        context.gradient, context.again = gradient, again
        return value

    @staticmethod
    def backward(context: Any, seed: Array) -> tuple[Array, ...]:
        gradient = context.again() if torch.is_grad_enabled() else context.gradient
        return None, None, None, *torch._foreach_mul(gradient, seed)


class Step:
    """As `Backend.step`."""

    def __init__(self, function: Function, plan: Plan) -> None:
        self.function, self.plan = function, plan
        self.calls: Counter[Any] = Counter()
        self.graphs: dict[Any, Graph | None] = {}

    def __call__(self, values: Values, *rest: Any) -> tuple[Array, Any] | None:
        trained = {name: value for name, value in values.items() if getattr(value, "requires_grad", False)}
        args = trained, {name: value for name, value in values.items() if name not in trained}, *rest
        leaves, layout = tree_flatten(args)
        # A gradient would not reach an argument that has one, such as an encoder's output.
        if not all(isinstance(leaf, torch.Tensor) and not leaf.requires_grad for leaf in leaves[len(trained) :]):
            return None
        key, leaves = (layout, signature(leaves)), [leaf.detach() for leaf in leaves]
        self.calls[key] += bool(trained)
        if self.calls[key] == EAGER_STEPS:
            self.graphs[key] = self._trace(tree_unflatten(leaves, layout))
        if not (graph := self.graphs.get(key)):
            return None
        gradient, (value, extra) = graph(leaves)

        def again() -> list[Array]:
            return list(self._both(*args)[0].values())

        return Known.apply(value, list(gradient.values()), again, *trained.values()), extra

    def _both(self, trained: Values, others: Values, *rest: Any) -> Any:
        def function(own: Values) -> Any:
            return self.function({**own, **others}, *rest)

        return torch.func.grad_and_value(function, has_aux=True)(trained)

    def _trace(self, args: Any) -> Graph | None:
        try:
            with torch.no_grad():
                return Graph(self._both, args, self._both(*args))
        except Unsupported as reason:
            self.plan.note(Shortcut.TRACE, f"not taken, because {reason}")
            return None
