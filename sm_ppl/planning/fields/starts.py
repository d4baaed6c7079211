"""Where the likelihood of a field or a single observation is first tried."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy import special

from sm_ppl.backends import Array
from sm_ppl.backends.linalg import gram_columns, hessian, symmetric
from sm_ppl.estimation.minimum import rough_starts
from sm_ppl.estimation.newton import Tick, minimize
from sm_ppl.normalizers.fields.scores import Simulation
from sm_ppl.planning.planner import Planner
from sm_ppl.samplers.fields.chains import FieldChains
from sm_ppl.samplers.fields.target import FieldTarget
from sm_ppl.tracing.fields import Nodes
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.validation import require_radians, require_valid_rows


def find_starts(planner: Planner, simulation: Simulation, tick: Tick) -> Iterator[np.ndarray]:
    """The most promising first: score matching's estimate, then points towards one that is surely proper."""
    program, blocks = planner.program, planner.structure.blocks
    if all(isinstance(block, Nodes) for block in blocks):
        # Score matching misses a kink, and cannot tell a series from its explosive mirror image.
        series = any(site.free.anchors.later is not None for site in simulation.sites)
        unfit = series or any(checks.is_kinked() for checks in planner.checked())
        best = _by_contrasts(simulation, tick) if unfit else rough_starts(planner.reduced, tick)[0]
        for checks in planner.checked():
            checks.smoothness.check_period(best)
    else:
        best = None
        for block, site in zip(blocks, simulation.sites, strict=True):
            require_valid_rows(site.target.run, block)
            require_radians(block, site.target.data)
    if best is not None and not simulation.improper(best[None])[0]:
        yield best
        shares: tuple[float, ...] = 0.5, 1
    else:
        shares = 0.02, 0.1, 0.5, 1
    safe = _like_independent(simulation, tick)
    yield from [safe, program.start] if best is None else [best + share * (safe - best) for share in shares]


def _by_contrasts(simulation: Simulation, tick: Tick) -> np.ndarray:
    """Where each node is best told from a nearby value (Ceylan and Gutmann, 2018), which needs no derivative in it."""
    program, backend = simulation.program, simulation.program.backend
    losses = [_contrast(site.free, sign) for site in simulation.sites for sign in (1, -1)]

    def loss(point: Array) -> Array:
        run = program.at(point)
        return sum(each(run) for each in losses)

    size = sum(site.target.size for site in simulation.sites)
    both, curvature = backend.on_numpy(backend.compile(backend.value_and_grad(loss))), hessian(backend, loss, 16 * size)
    constrained = program.flags("constrained")
    return minimize(both, lambda at, _: (curvature(at), size), program.start, constrained, tick, 1e-6, 60).point


def _contrast(chains: FieldChains, sign: int) -> Callable[[Run], Array]:
    """A node of a series is judged given the one before, and any other given all its neighbours."""
    target, later, rng = chains.target, chains.anchors.later, np.random.default_rng(0)
    backend, xp, space, graph = target.backend, target.backend.xp, target.space, target.graph
    assert graph is not None
    # Steps as long as those between neighbours.
    pairs = rng.choice(graph.pairs, graph.size) if graph.count else rng.integers(graph.size, size=(graph.size, 2))
    free, discrete = space.split(chains.start + sign * np.diff(chains.start[pairs], axis=1)[:, 0])
    x, before = space.row(*map(backend.array, space.split(chains.start)))
    y, after = space.row(backend.array(free), backend.array(np.clip(discrete, space.lower, space.upper)))
    seen = np.asarray(~target.gaps.any(1))
    counted = seen & ((discrete >= space.lower) & (discrete <= space.upper)).all(1)
    if later is not None:
        counted = counted[graph.pairs[:, later]] & seen[graph.pairs[:, 1 - later]]
    jacobian, weights = after - before + 0 * x[:, 0], backend.array(1.0 * counted)

    def loss(run: Run) -> Array:
        site, a, b = run.sites[target.name], x.reshape(target.shape), y.reshape(target.shape)
        if later is None:
            gains = target.differences(site, x, y)[0] + jacobian
        else:
            terms = partial(site.permitting, site.base.edge_terms)
            gains = (terms(*((b, a), (a, b))[later]) - terms(a, a)).reshape(-1) + jacobian[graph.pairs[:, later]]
        gains = xp.where(gains > -np.inf, gains, -1e4)
        return weights @ backend.logsumexp(xp.stack([xp.zeros_like(gains), gains], axis=-1))

    return loss


def _like_independent(simulation: Simulation, tick: Tick) -> np.ndarray:
    """Where the slope in the data is about that of independent values, which is proper and has a single phase."""
    program, backend = simulation.program, simulation.program.backend
    slopes = {site.target: slope for site in simulation.sites if (slope := _independent(site.target)) is not None}
    if not (targets := list(slopes)):
        return program.start

    def gaps(point: Array) -> Array:
        run, found = program.at(point), []
        for target, slope in slopes.items():
            own = backend.grad(partial(target.log_density, run))(backend.array(target.data))
            found.append(((own - backend.array(slope)) * backend.array(target.spread)).reshape(-1))
        return backend.xp.concat(found)

    size = sum(target.data.size for target in targets)
    both = backend.on_numpy(backend.compile(backend.value_and_grad(lambda point: backend.xp.sum(gaps(point) ** 2) / 2)))
    gram, constrained = gram_columns(backend, gaps, size), program.flags("constrained")
    found = minimize(both, lambda at, _: (symmetric(gram(at)[0]), size), program.start, constrained, tick, 1e-3, 40)
    return found.point


def _independent(target: FieldTarget) -> np.ndarray | None:
    """That of Bernoulli values or of Gaussians, or None on a support where any start is proper."""
    (lower, upper), x = target.support.limits(target.width), target.data
    mean = x.mean(0 if target.graph else None)
    if not target.space.free and (upper - lower == 1).all():
        return special.logit(np.clip(mean - lower, 0.5 / x.size, 1 - 0.5 / x.size)) + 0 * x
    return (mean - x) / target.spread**2 if np.isinf(upper - lower).all() else None
