"""Posteriors under learned priors: whether NUTS will do, and if not, which particles."""

from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Arrays
from sm_ppl.densities.learned import LearnedBase
from sm_ppl.errors import ScoreMatchingError, listed, recovering, require_choice, warn
from sm_ppl.planning.planner import Planner
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.densities import MIN_PARTICLES, MIN_PARTICLES_BY_ROW, is_slow
from sm_ppl.samplers.joint import Joint, count_rows
from sm_ppl.samplers.particles import Particles, Population
from sm_ppl.samplers.priors import Prior, can_anneal
from sm_ppl.samplers.run import Sampling
from sm_ppl.samplers.tempering import MAX_LOG_Z_SPREAD
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.tracing.draws import site_values
from sm_ppl.tracing.program import Run

CHAIN_METHODS = ("nuts", "mala")
_CHECKED_PARTICLES = 16


class ParticleRoute(NamedTuple):
    """`reason` follows "because"."""

    priors: dict[str, Prior]
    method: str
    reason: str


def choose_particles(planner: Planner, asked: str | None) -> ParticleRoute | None:
    """None where Markov chains will do, as they do for any model without a learned prior."""
    run = planner.program.probe(0)
    priors = _priors(planner, run)
    scores = [name for name, prior in priors.items() if not prior.model.has_density]
    if scores and asked in CHAIN_METHODS:
        raise ScoreMatchingError(
            f"method='{asked}' accepts or rejects by the density, but the prior of site {listed(scores)} is only a "
            "score. Leave out method=, or train an energy with from_energy."
        )
    methods = _particle_methods(list(priors.values()))
    require_choice("method", asked, (None, *(() if scores else CHAIN_METHODS), *methods))
    if asked in CHAIN_METHODS:
        if arbitrary := [name for name, prior in priors.items() if prior.is_trained and prior.separated]:
            warn(
                f"The prior of site {listed(arbitrary)} has separated modes, to which its network gives arbitrary "
                f"weights, and method='{asked}' goes by those. Leave out method=, and the training rows set them."
            )
        return None
    by_score = [name for name, prior in priors.items() if prior.by_score]
    separated = [] if asked or by_score else [name for name, prior in priors.items() if prior.separated]
    if asked:
        reason = f"method='{asked}' asks for it"
    elif by_score:
        reason = f"the prior of {listed(by_score)} was learned as a score"
    elif separated:
        reason = f"the prior of {listed(separated)} has separated modes"
    else:
        return None
    if obstacle := _obstacle(planner, run, list(priors)):
        # A density that was not trained as a network has the right weights, for the search for modes to find.
        if separated and not any(priors[name].is_trained for name in separated):
            return None
        raise ScoreMatchingError(f"The posterior needs particles, because {reason}. But {obstacle}")
    return ParticleRoute(priors, asked or methods[0], reason)


def after_slow_chains(planner: Planner, draws: Draws) -> ParticleRoute | None:
    """For a valley that is too shallow to count as separating modes, and still too deep for NUTS."""
    run = planner.program.probe(0)
    priors = _priors(planner, run)
    if not priors or not is_slow(draws.positions) or _obstacle(planner, run, list(priors)):
        return None
    return ParticleRoute(priors, "tempered", "NUTS was slow to cross the posterior")


def sample_particles(planner: Planner, route: ParticleRoute, settings: Sampling) -> tuple[Draws, Arrays, str]:
    """The draws, each site's values at them, and the method. Each chain is a group of particles of its own."""
    planner.require_all_rows("particles take all the rows at each step")
    program, plan, rng, method = planner.program, planner.plan, planner.rng, route.method
    rows = count_rows(program.probe(0), list(route.priors)) if plan.allows(Shortcut.ROWS) else 1
    joint = Joint(program, route.priors, rows)
    size = max(settings.num_samples, MIN_PARTICLES // rows, MIN_PARTICLES_BY_ROW)

    def started(method: str) -> tuple[Particles, np.ndarray]:
        annealed = [method == "annealed" and can_anneal(prior.model) for prior in route.priors.values()]
        particles = Particles(joint, annealed, settings.num_chains, size, rng)
        return particles, particles.start()

    particles, start = started(method)
    if method == "annealed" and not particles.is_finite(start):
        # The flow would bring in particles from where the likelihood is undefined, and there are none there.
        plan.note("Annealing", "not taken, because the likelihood is not finite once noise is added to the prior")
        particles, start = started(method := "langevin")
    _verify_rows(joint, start.reshape(len(start), -1))
    with recovering(lambda _: None), progress_bar(settings.progress, method) as bar:
        found = particles.run(start, settings.num_warmup, bar.update)
    _verify_rows(joint, found.positions[0])
    for name, prior in route.priors.items():
        plan.note(f"Site '{name}'", prior.describe(method == "annealed"))
    plan.note(
        "The posterior",
        f"sequential Monte Carlo with {size} particles for each chain, in {found.stages} stages and {found.steps} "
        f"Langevin steps, because {route.reason}",
    )
    _warn_of_weakness(found)
    positions = found.positions[:, np.arange(settings.num_samples) * size // settings.num_samples]
    values = site_values(program, lambda draw: joint.run(draw["flat"]), {"flat": np.concatenate(positions)})
    return Draws.of(positions[:, :, None], found.steps, particles.chains.route), values, method


def _priors(planner: Planner, run: Run) -> dict[str, Prior]:
    return {
        parameter.name: Prior(leaf.score_model, planner.backend)
        for parameter in planner.program.parameters
        for leaf in run.sites[parameter.name].leaves
        if isinstance(leaf, LearnedBase)
    }


def _particle_methods(priors: list[Prior]) -> tuple[str, ...]:
    """Those that apply, the default first."""
    if any(prior.by_score for prior in priors):
        return ("annealed", "langevin") if any(can_anneal(prior.model) for prior in priors) else ("langevin",)
    return ("tempered",) if priors else ()


def _obstacle(planner: Planner, run: Run, names: list[str]) -> str | None:
    """What particles cannot get right, and the remedy, to follow "But"."""
    sites = [run.sites[name] for name in names]
    if altered := [site.name for site in sites if not site.learned]:
        return f"the prior of {listed(altered)} is transformed or in a mixture. Sample it as it is."
    weighted = [s.name for s in sites if s.flat or s.mask is not None or (planner.backend.numpy(s.scale) != 1).any()]
    if weighted:
        return f"the prior of {listed(weighted)} is masked or scaled. Mask or scale the observed sites alone."
    others = [site.name for site in run.of_kind("latent", "observed") if site.unnormalized and site.name not in names]
    if others := others or [part.name for block in planner.structure.blocks for part in block.parts]:
        return (
            f"particles need the normalized density of site {listed(others)}, which is unnormalized or scored. Give it "
            "an ordinary distribution, or use a prior with a density and one mode."
        )
    if planner.options.clusters is not None:
        return "they take the likelihood as it is written. Leave out clusters=, and model the dependence."
    return None


def _verify_rows(joint: Joint, particles: np.ndarray) -> None:
    if joint.rows == 1:
        return
    if not joint.rows_are_independent(particles[:_CHECKED_PARTICLES], particles[-_CHECKED_PARTICLES:]):
        raise Failed(Shortcut.ROWS, "a term of the model depends on several of them")
    joint.backend.plan.note(Shortcut.ROWS, "verified at the first particles and at the last")


def _warn_of_weakness(found: Population) -> None:
    """What R-hat does not show, since the last steps hide it or all groups share it."""
    if len(found.log_evidence) > 1 and found.log_evidence.std(0, ddof=1).mean() > MAX_LOG_Z_SPREAD:
        warn(
            "The chains may not have converged: their estimates of the evidence disagree, so the weights of the "
            "posterior's modes are uncertain. Draw more, or pass fewer rows."
        )
    if not found.settled:
        warn("The chains may not have converged: a latent site was still drifting at the end. Raise num_warmup.")
