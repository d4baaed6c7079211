"""Unnormalized priors."""

from functools import partial
from math import prod

from sm_ppl.backends import Array
from sm_ppl.densities.unnormalized import permitted
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports import Region
from sm_ppl.supports.frames import Ends
from sm_ppl.tracing.program import Run


def varying_priors(run: Run) -> tuple[str, ...]:
    """The unnormalized latent sites, but for those whose normalizers are proved to be constants."""
    program, backend, found = run.program, run.program.backend, []
    for site in [site for site in run.of_kind("latent") if site.leaves and site.name not in program.held]:
        if site.learned:
            continue
        with program.explaining(f"Site '{site.name}'"):
            site.log_prob(backend)
            _require_fixed_region(run, site.name)
            given = backend.stop_gradient(site.of_leaf(0).inputs[-1])
            if site.mixes or not backend.has_degree(partial(_outline, run, site.name, given), run.point, 0):
                found.append(site.name)
    return tuple(found)


def log_priors(run: Run) -> Array:
    """The log density of the unnormalized latent sites that are not held."""
    backend, sites = (
        run.program.backend,
        [site for site in run.of_kind("latent") if site.leaves and site.name in run.values],
    )
    return sum(backend.xp.sum(site.scale * site.log_prob(backend)) for site in sites)


def _outline(run: Run, name: str, given: Array, point: Array) -> Array:
    """The leaf's log density at fixed values, and its bounds."""
    backend, site = run.program.backend, run.program.at(point).sites[name]
    ends = Ends.listed(backend, site.leaves[0].declared_support)
    with permitted({}):
        parts = [site.evaluate(site.leaves[0].log_prob, given), *ends]
    return backend.xp.concat([each.reshape(-1) for each in parts])


def _require_fixed_region(run: Run, name: str) -> None:
    backend, site = run.program.backend, run.sites[name]
    if isinstance(ours := site.support(backend, site.event_shape), Region):
        x = backend.numpy(site.value).reshape(-1, prod(site.event_shape))
        theirs = run.program.probe(1).sites[name].support(backend, site.event_shape)
        if ours.outline(backend, x) != theirs.outline(backend, x):
            raise ScoreMatchingError("the edge of its region depends on parameters. Give such bounds as constraints.")
