"""The normalized log likelihood of each row under each posterior draw."""

from collections.abc import Mapping
from math import prod

import numpy as np

from sm_ppl.backends import Array, Arrays
from sm_ppl.errors import THIN, ScoreMatchingError, require_room, warn
from sm_ppl.normalizers.seen import Seen
from sm_ppl.tracing.draws import count_of, map_draws, notable_values
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.structure import Structure

MAX_ERROR = 10.0


def log_likelihood(
    program: Program, structure: Structure, draws: Arrays, rng: np.random.Generator
) -> tuple[Arrays, float]:
    """By site, with the standard error that log Z adds to a sum over all rows."""
    backend, count = program.backend, count_of(draws)
    few = notable_values(backend, draws)
    run, found, variance = program.run(few[0]), {}, 0.0
    others = [site.name for site in run.of_kind("observed") if site.name not in structure.replaced]
    size = sum(prod(block.row_shape(run)) for block in structure.blocks)
    remedy = f"{THIN}."
    require_room(count * size, remedy)
    for block in structure.blocks:
        weight, seen = backend.numpy(block.rows(run).count), Seen.find(run, block, few, rng)
        values = map_draws(backend, lambda each, seen=seen: {"": seen.log_likelihood(each)}, draws, seen.cost)[""]
        values = np.where(weight > 0, values, 0)
        if weight.max() > 1 and not (weight % 1).any():  # LOO must leave out one of a row's copies, and not all.
            require_room(count * int(weight.sum()), remedy)
            found[block.parts[0].name] = np.repeat(values, weight.astype(int), axis=1)
        else:
            found[block.parts[0].name] = (values * weight).reshape(count, *block.row_shape(run))
        variance += seen.error**2

    def ordinary(values: Mapping[str, Array]) -> dict[str, Array]:
        sites = program.run(values).sites
        return {name: sites[name].scale * sites[name].log_prob(backend) for name in others}

    found |= map_draws(backend, ordinary, draws, size) if others else {}
    error = float(np.sqrt(variance))
    message = f"The error of log Z, times the number of rows, puts a standard error of {error:.2g} on the total"
    if error > MAX_ERROR:
        raise ScoreMatchingError(f"{message} log likelihood, too much to compare models by. Use sm.compare.")
    if error > 1:
        warn(f"{message} log likelihood. Smaller differences between models mean nothing.")
    return found, error
