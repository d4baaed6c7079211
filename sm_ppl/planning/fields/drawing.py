"""A whole field, or its missing nodes, for each draw of the parameters."""

from typing import Any

import numpy as np

from sm_ppl.backends import Array, Arrays, Values
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.fields.chains import WINDOW, FieldChains
from sm_ppl.samplers.fields.target import FieldTarget
from sm_ppl.tracing.draws import count_of, notable
from sm_ppl.tracing.program import Program

_TUNED = 3
"""The draws at which the chains must show that they mix: the most central, and those that lie farthest out."""


def draw_fields(
    program: Program, name: str, draws: Arrays, rng: np.random.Generator, progress: Any, gaps_only: bool = False
) -> np.ndarray:
    """The site's values, with the draws on the first axis."""
    backend, count = program.backend, count_of(draws)
    few = [{key: values[i] for key, values in draws.items()} for i in dict.fromkeys(notable(draws))]
    few = few[: 1 if all(np.ptp(values, axis=0).max(initial=0) == 0 for values in draws.values()) else _TUNED]
    target = FieldTarget(program.run({key: backend.array(v) for key, v in few[0].items()}), name, program.run)
    chains = FieldChains(target, rng, gaps_only, few[0])
    if len(chains.anchors.nodes) and (target.run.sites[name].kind == "latent" or name in program.placeholders):
        raise ScoreMatchingError(
            f"Site '{name}' is flat in some direction, as an intrinsic field is, and so cannot be drawn. Give it a "
            "node= term that confines it or, if it is observed, pass its data."
        )
    if gaps_only and target.gaps[chains.anchors.nodes].any():
        raise ScoreMatchingError(
            f"Site '{name}' is flat without the first node of each component, so nothing says what that is where it is "
            "missing. Drop the values before the first that was seen, or give them a density with node=."
        )
    observe, found = target.mapped(lambda context, x: _summaries(target, context, x)), []
    with progress_bar(progress, "predictive", count) as bar:
        for context in few[::-1]:
            chains.place_all(context)
            chains.equilibrate(observe, scatter=True)
        size = min(chains.count, target.chunk * -(-count // target.chunk))
        for first in range(0, count, size):
            if len(few) > 1:
                chains.place({key: values[(first + np.arange(size)) % count] for key, values in draws.items()})
            chains.burn(WINDOW)
            found.append(chains.states[:size].astype(int if target.space.free == 0 else float))
            bar.update(min(size, count - first))
    backend.plan.note(target.label, f"drawn by {chains}")
    states = np.concatenate(found)[:count]
    if gaps_only:  # Seen values come back as they were given, and not as the chains' coordinates round them.
        states = np.where(target.gaps, states, target.data.astype(states.dtype))
    return states.reshape(count, *target.shape)


def _summaries(target: FieldTarget, context: Values, x: Array) -> Array:
    """The log density, and the slowest features of a field: its mean, and its likeness to the data."""
    xp, data = target.backend.xp, target.backend.array(target.data)
    if target.periodic:
        features = [xp.cos(x), xp.sin(x), xp.cos(x - data)]
    elif target.space.enumerable.any():
        features = [x, target.backend.floating(x == data)]
    else:  # Bounded, for the sake of heavy tails.
        own, theirs = ((each - xp.mean(data)) / target.backend.array(target.spread) for each in (x, data))
        features = [xp.tanh(own / 4), xp.tanh(own) * xp.tanh(theirs)]
    return xp.stack([target.log_density(target.run_of(context), x), *map(xp.mean, features)])
