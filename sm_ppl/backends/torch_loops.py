"""Functions that a sampler calls thousands of times, replayed in JAX where that pays and is verified."""

from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from sm_ppl.backends import Array, Backend, Function, Nuts, Unsupported
from sm_ppl.backends.torch_graph import Graph, Traced, flat, signature, tolerance, trace
from sm_ppl.shortcuts import Shortcut

_WORTH_COMPILING = 100_000
"""Operations of a graph that take about as long to run as JAX needs to compile them."""

_VERIFIED_DRAWS = 12


def _replay(backend: Backend) -> Any:
    """The module that replays graphs, or None where it is not to be used. It is imported late, as it needs JAX."""
    wanted = backend.engine in ("auto", "jax") and all(map(backend.plan.allows, (Shortcut.TRACE, Shortcut.REPLAY)))
    if wanted and not find_spec("numpyro"):
        backend.plan.note(Shortcut.REPLAY, "not taken, because NumPyro is not installed")
        return None
    if not wanted:
        return None
    state = np.random.get_state()  # noqa: NPY002  Importing JAX draws from NumPy's global generator.
    replay = import_module("sm_ppl.backends.torch_replay")
    np.random.set_state(state)  # noqa: NPY002
    return replay


def replayed_nuts(
    backend: Backend, both: Function, start: np.ndarray, settings: Nuts, record: Function
) -> dict[str, np.ndarray] | None:
    """As `Host.nuts`, in JAX, or None if `both`, a log density with its gradient, cannot be replayed."""
    if not (replay := _replay(backend)):
        return None
    try:
        with torch.no_grad():
            module = trace(both, (torch.tensor(start[0]),))
        function = replay.translate(module)
    except Unsupported as reason:
        backend.plan.note(Shortcut.REPLAY, f"not taken, because {reason}")
        return None
    block_ends = []

    def keep(chain: int, positions: np.ndarray) -> None:
        block_ends.append(positions[-1].copy())
        record(chain, positions)

    stats = replay.nuts(function, start, settings, keep)
    points = np.array(block_ends)[np.unique(np.linspace(len(block_ends) - 1, 0, _VERIFIED_DRAWS).astype(int))]
    replayed = zip(*map(replay.on_numpy(function), points), strict=True)
    with torch.no_grad():
        eager = zip(*(both(torch.tensor(point)) for point in points), strict=True)
    # The caller has had the draws, so only its own `plan.run` can start again.
    for fast, plain in zip(replayed, eager, strict=True):
        backend.plan.verify(Shortcut.REPLAY, np.ravel(fast), flat(plain), tolerance(module))
    return stats


class Loop:
    """As `Backend.scan`. A loop moves from eager steps to a traced graph and on to JAX as it proves long."""

    def __init__(self, backend: Backend, step: Function) -> None:
        self.backend, self.step = backend, backend.compile(step)
        self.operations: Counter[Graph] = Counter()
        self.replays: dict[Graph, Function | None] = {}

    @property
    def route(self) -> str:
        replayed = any(self.replays.values()) and self.backend.plan.allows(Shortcut.REPLAY)
        return "jax" if replayed else self.backend.route_of(self.step)

    def __call__(self, state: Any, items: tuple[Array, ...], fixed: Any) -> Any:
        return self.backend.plan.run(lambda: self._run(state, items, fixed))

    def _run(self, state: Any, items: tuple[Array, ...], fixed: Any) -> Any:
        leaves, layout = tree_flatten((state, tuple(item[0] for item in items), fixed))
        graph = self.step.graphs.get(signature(leaves)) if isinstance(self.step, Traced) else None
        if graph and graph.args_layout == layout and self.backend.plan.allows(Shortcut.REPLAY):
            self.operations[graph] += len(items[0]) * len(graph.module.graph.nodes)
            worthwhile = self.operations[graph] > _WORTH_COMPILING or self.backend.engine == "jax"
            if worthwhile and graph not in self.replays:
                self.replays[graph] = self._translate(graph, len(tree_leaves(state)), len(items))
            if replay := self.replays.get(graph):
                return self._verified(graph, replay, state, items, fixed)
        outputs = []
        for item in zip(*items, strict=True):
            state, output = self.step(state, item, fixed)
            outputs.append(output)
        return state, stack(outputs)

    def _translate(self, graph: Graph, carried: int, scanned: int) -> Function | None:
        try:
            return (replay := _replay(self.backend)) and replay.looped(graph.module, carried, scanned)
        except Unsupported as reason:
            self.backend.plan.note(Shortcut.REPLAY, f"not taken, because {reason}")
            return None

    def _verified(self, graph: Graph, replay: Function, state: Any, items: tuple[Array, ...], fixed: Any) -> Any:
        """Replay the steps, and take the last again in torch. So each call's result is verified before it is used."""
        found = replay(*(leaf.numpy(force=True) for leaf in tree_leaves((state, items, fixed))))
        before, after, outputs = ([torch.from_numpy(array) for array in part] for part in found)
        plain = graph([*before, *(item[-1] for item in items), *tree_leaves(fixed)])
        last = flat([*after, *(output[-1] for output in outputs)])
        self.backend.plan.verify(Shortcut.REPLAY, last, flat(plain), graph.tolerance)
        return tree_unflatten([*after, *outputs], graph.result_layout)


def stack(trees: list[Any]) -> Any:
    return tree_map(lambda *leaves: torch.stack(leaves), *trees)
