"""The normalized log likelihood of each row under each posterior draw."""

from collections.abc import Mapping
from math import prod

import numpy as np

from sm_ppl.backends import Array, Arrays
from sm_ppl.errors import ScoreMatchingError, require_room, warn
from sm_ppl.normalizers.quadrature import Rule, exact_rule, pointwise, require_shared
from sm_ppl.normalizers.simulation import GROUPS, LEAST_EFFECTIVE_SHARE, by_group, drawn_rule, is_tame, log_normalizer
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import density_of
from sm_ppl.tracing.draws import map_draws, notable
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure

MAX_ERROR = 10.0


def log_likelihood(
    program: Program, structure: Structure, draws: Arrays, rng: np.random.Generator
) -> tuple[Arrays, float]:
    """By site, with the standard error that log Z adds to a sum over all rows."""
    backend, count = program.backend, len(next(iter(draws.values())))
    few = [{name: backend.array(values[i]) for name, values in draws.items()} for i in notable(draws)]
    run, found, variance = program.run(few[0]), {}, 0.0
    others = [site.name for site in run.of_kind("observed") if site.name not in structure.replaced]
    size = sum(prod(block.row_shape(run)) for block in structure.blocks)
    require_room(count * size, "Thin the posterior first, as in idata.isel(draw=slice(None, None, 10)).")
    for block in structure.blocks:
        x, weight = block.rows(run)
        rule, offset, error = _rule(run, block, few, float(weight.sum()), rng)
        values = map_draws(backend, lambda v, rule=rule, x=x: {"": pointwise(rule, x, v)}, draws, rule.size + len(x))[
            ""
        ]
        found[block.parts[0].name] = ((values - offset) * backend.numpy(weight)).reshape(count, *block.row_shape(run))
        variance += error**2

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


def _rule(
    run: Run, block: Block, few: list[dict[str, Array]], rows: float, rng: np.random.Generator
) -> tuple[Rule, float, float]:
    """A rule, the log Z that it is relative to, and the standard error of the total over rows."""
    density, backend = density_of(run, block, few), run.program.backend
    if rule := exact_rule(density, few, rows):
        return rule, 0.0, 0.0
    density = require_shared(density, block)
    base = log_normalizer(density.at(few[0]), rng, 0.3 / rows)
    rule = drawn_rule(density, few[0], int(np.clip(100 * rows, 20_000, 400_000)), rng)
    if not all(is_tame(rule.weights(values), LEAST_EFFECTIVE_SHARE) for values in few):
        raise ScoreMatchingError(
            f"{block.label}: the posterior is too wide for one set of draws to give log Z across it. Use sm.compare."
        )
    spread = max(backend.numpy(by_group(rule, values)).std(ddof=1) for values in few) / np.sqrt(GROUPS)
    return rule, base.value.item(), rows * float(np.hypot(base.stderr.item(), spread))
