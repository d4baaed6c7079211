"""Where the likelihood of a field or a single observation is first tried."""

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.backends.linalg import gram_columns, symmetric
from sm_ppl.estimation.minimum import rough_starts
from sm_ppl.estimation.newton import Tick, minimize
from sm_ppl.normalizers.fields.scores import Simulation
from sm_ppl.planning.planner import Planner
from sm_ppl.tracing.fields import Nodes
from sm_ppl.tracing.validation import require_radians, require_valid_rows


def find_starts(planner: Planner, simulation: Simulation, tick: Tick) -> list[np.ndarray]:
    """The most promising first: score matching's estimate, then points towards one that is surely proper."""
    program, blocks = planner.program, planner.structure.blocks
    if all(isinstance(block, Nodes) for block in blocks):
        best = rough_starts(planner.reduced, tick)[0]
        for checks in planner.checks:
            checks.smoothness.check_period(best)
    else:
        best = None
        for block, site in zip(blocks, simulation.sites, strict=True):
            require_valid_rows(site.target.run, block)
            require_radians(block, site.target.data)
    safe = _like_a_gaussian(simulation, tick)
    if best is None:
        return [safe, program.start]
    if not simulation.improper(best[None])[0]:
        return [best, (best + safe) / 2, safe]
    return [best + share * (safe - best) for share in (0.02, 0.1, 0.5, 1)]


def _like_a_gaussian(simulation: Simulation, tick: Tick) -> np.ndarray:
    """Where unbounded values have about the score of independent Gaussians. Without any, the model's own start."""
    program, backend = simulation.program, simulation.program.backend
    targets = [s.target for s in simulation.sites if s.target.support.unbounded and not s.target.space.discrete]
    if not targets:
        return program.start

    def gaps(point: Array) -> Array:
        run, found = program.at(point), []
        for target in targets:
            score = backend.grad(lambda x, target=target: target.log_density(run, x))(backend.array(target.data))
            spread = target.spread
            centre = target.data.mean(0 if target.graph else None)
            found.append((score * backend.array(spread) + backend.array((target.data - centre) / spread)).reshape(-1))
        return backend.xp.concat(found)

    size = sum(target.data.size for target in targets)
    both = backend.on_numpy(backend.compile(backend.value_and_grad(lambda point: backend.xp.sum(gaps(point) ** 2) / 2)))
    gram, constrained = gram_columns(backend, gaps, size), program.flags("constrained")
    found = minimize(both, lambda at, _: (symmetric(gram(at)[0]), size), program.start, constrained, tick, 1e-3, 40)
    return found.point
