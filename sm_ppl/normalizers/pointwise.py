"""The normalized log likelihood of each row under each posterior draw."""

from collections.abc import Mapping
from math import prod

import numpy as np

from sm_ppl.backends import Array, Arrays
from sm_ppl.errors import ScoreMatchingError, require_room, warn
from sm_ppl.normalizers.routes import drawn_route, find_route, require_density
from sm_ppl.normalizers.rules import Random, Rule, monte_carlo_error
from sm_ppl.normalizers.simulation import log_normalizer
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
    remedy = "Thin the posterior first, as in idata.isel(draw=slice(None, None, 10))."
    require_room(count * size, remedy)
    for block in structure.blocks:
        x, weight = map(backend.numpy, block.rows(run))
        rule, offset, error = _rule(run, block, few, weight, rng)
        values = _over_draws(rule, backend.array(block.support.project(np, x)), draws)
        if weight.max() > 1 and not (weight % 1).any():  # LOO must leave out one of a row's copies, and not all.
            require_room(count * int(weight.sum()), remedy)
            found[block.parts[0].name] = np.repeat(values - offset, weight.astype(int), axis=1)
        else:
            found[block.parts[0].name] = ((values - offset) * weight).reshape(count, *block.row_shape(run))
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


def _over_draws(rule: Rule, x: Array, draws: Arrays) -> np.ndarray:
    return map_draws(rule.backend, lambda values: {"": rule.pointwise(x, values)}, draws, rule.size + len(x))[""]


def _rule(
    run: Run, block: Block, few: list[dict[str, Array]], count: np.ndarray, rng: np.random.Generator
) -> tuple[Rule, float, float]:
    """A rule, the log Z that it is relative to, and the standard error of the total over rows."""
    density, rows = require_density(density_of(run, block, few), block), float(count.sum())
    route = find_route(density, rows)
    if route.kind in ("closed form", "grid") and (exact := route.first_rule(few[0], rng).suited(few, rows)):
        return exact, 0.0, 0.0
    rule = drawn_route(density, rows).first_rule(few[0], rng)
    assert isinstance(rule, Random)
    # Errors add up over rows that share a normalizer, and so take more draws than a posterior does.
    for growth in (1, 1 if density.batch_shape else 8):
        rule = rule.renewed(few, growth) or rule
    if not all(map(rule.is_tame, few)):
        raise ScoreMatchingError(
            f"{block.label}: the posterior is too wide for one set of draws to give log Z across it. Use sm.compare."
        )
    error = max(np.hypot(*monte_carlo_error(rule.by_group(rule.weights(values), count))) for values in few)
    if not rule.relative:
        return rule, 0.0, float(error)
    base = log_normalizer(density.at(few[0]), rng, 0.3 / rows)
    return rule, base.value.item(), float(np.hypot(rows * base.stderr.item(), error))
