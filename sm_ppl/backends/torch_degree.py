"""The degree of a traced torch graph."""

from math import inf

import torch
from torch.utils._pytree import tree_leaves

from sm_ppl.backends.degree import DegreeRule


def degree(module: torch.fx.GraphModule, rule: DegreeRule) -> float:
    """The largest degree of any output, in all the inputs together."""
    known: dict[torch.fx.Node, float] = {}
    for node in module.graph.nodes:
        arguments = tree_leaves((node.args, node.kwargs))
        given = [known[each] if isinstance(each, torch.fx.Node) else 0 for each in arguments]
        if node.op != "call_function":
            known[node] = 1 if node.op == "placeholder" else max(given, default=0)
            continue
        name = getattr(node.target, "overloadpacket", node.target).__name__.removesuffix("_copy")
        found = rule(name, given, arguments[-1] if arguments else None)
        results = [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]
        inexact = all(each.is_floating_point() or each.is_complex() for each in results)
        known[node] = inf if found and (not inexact or node.kwargs.get("rounding_mode")) else found
    return known[node]
