"""Functions that a sampler calls thousands of times, by the fastest route that matches eager torch."""

from collections import Counter
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from sm_ppl.backends import Array, Function
from sm_ppl.backends.torch_graph import Traced, close, trace

_WORTH_COMPILING = 150_000
"""Operations run by the tracer's interpreter that take about as long as JAX needs to compile them."""


def _replay() -> Any:
    return import_module("sm_ppl.backends.torch_replay")


def _may_replay(engine: str) -> bool:
    return engine in ("auto", "jax") and bool(find_spec("numpyro")) and torch.get_default_device().type == "cpu"


def replayed_nuts(both: Function, points: np.ndarray, engine: str) -> Function | None:
    """NUTS in JAX, if `both`, a log density with its gradient, translates and then matches at `points`."""
    if not _may_replay(engine):
        return None
    with torch.no_grad():
        expected = [both(torch.tensor(point)) for point in points]
        try:
            graph = trace(both, (torch.tensor(points[0]),))
            call = _replay().single(graph)
            found = [torch.tensor(each) for point in points for each in call(point)]
        except Exception:  # The function has just run eagerly, so the fault is the translation's.
            return None
    return partial(_replay().nuts, graph) if all(map(close, found, tree_leaves(expected))) else None


class Loop:
    """As `Backend.scan`. A loop moves from eager steps to a traced graph and on to JAX as it proves long."""

    def __init__(self, step: Function, engine: str) -> None:
        self.eager, self.engine = step, engine
        self.step = step if engine == "eager" else Traced(step)
        self.steps: Counter[Any] = Counter()
        self.replays: dict[Any, Any] = {}

    @property
    def route(self) -> str:
        return "jax" if any(self.replays.values()) else "trace" if getattr(self.step, "traced", False) else "eager"

    def __call__(self, state: Any, items: tuple[Array, ...], fixed: Any) -> Any:
        leaves = tree_leaves((state, items, fixed))
        key, first = tuple(leaf.shape for leaf in leaves), (state, tuple(item[0] for item in items), fixed)
        if key not in self.replays and isinstance(self.step, Traced) and (graph := self.step.module(*first)):
            self.steps[key] += len(items[0]) * len(graph.graph.nodes)
            if (self.steps[key] > _WORTH_COMPILING or self.engine == "jax") and _may_replay(self.engine):
                self.replays[key] = self._translate(graph, leaves, first)
        if self.replays.get(key):
            return self.replays[key](leaves)
        outputs = []
        for item in zip(*items, strict=True):
            state, output = self.step(state, item, fixed)
            outputs.append(output)
        return state, stack(outputs)

    def _translate(self, graph: Any, leaves: list[Array], first: Any) -> Function | None:
        with torch.no_grad():
            expected = self.eager(*first)
        call, layout = (
            _replay().looped(graph, len(tree_leaves(first[0])), len(first[1])),
            tree_flatten(expected)[1],
        )

        def replay(leaves: list[Array]) -> Any:
            return tree_unflatten(list(map(torch.from_numpy, call(*(x.numpy(force=True) for x in leaves)))), layout)

        try:
            found = [output[0] for output in tree_leaves(replay(leaves)[1])]
        except Exception:  # As in `replayed_nuts`.
            return None
        return replay if all(map(close, found, tree_leaves(expected[1]))) else None


def stack(trees: list[Any]) -> Any:
    return tree_map(lambda *leaves: torch.stack(leaves), *trees)
