"""Latent fields, whose normalizers depend on their hyperparameters."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function, Unsupported
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.normalizers.fields.emulator import Emulator
from sm_ppl.normalizers.fields.gaussian import GaussianMass
from sm_ppl.normalizers.fields.scores import Simulation
from sm_ppl.planning.fields.emulation import emulate
from sm_ppl.planning.fields.likelihood import MAX_TOUCHED
from sm_ppl.planning.planner import Planner
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.fields.chains import FieldChains
from sm_ppl.samplers.fields.target import POINT, FieldTarget
from sm_ppl.samplers.run import Sampling
from sm_ppl.shortcuts import Shortcut
from sm_ppl.surrogates.posterior import OVERDISPERSION, Posterior
from sm_ppl.surrogates.stand_ins import Flat
from sm_ppl.tracing.fields import is_field
from sm_ppl.tracing.program import Run

MAX_DENSE_PRECONDITIONER = 600
"""The most coordinates for which a dense one saves NUTS more steps than it costs."""

_MAX_BEYOND = 0.01
"""The share of the draws that may lie past an emulator's reach."""


class FieldPriors(NamedTuple):
    """`planner` has a program whose latent fields are normalized. `verify` confirms that at some points."""

    planner: Planner
    verify: Function


def with_field_priors(planner: Planner, pilot: Callable[[Planner], Draws]) -> FieldPriors:
    """`pilot` draws roughly from a planner's posterior, to show where a normalizer from draws is needed."""
    program, rng, run = planner.program, planner.rng, planner.program.probe(0)
    if not (names := [name for name in planner.structure.priors if is_field(run.sites[name])]):
        return FieldPriors(planner, lambda *_: None)
    planner.require_all_rows("the model has a latent field")
    exact = {name: mass for name in names if (mass := _closed_form(planner, name))}
    masses = {name: _per_entry(run, name, mass.log_normalizer) for name, mass in exact.items()}

    def normalized(masses: Mapping[str, Function]) -> Planner:
        return planner.with_program(replace(program, masses=masses))

    emulator = None
    if others := [name for name in names if name not in exact]:
        label, simulation = f"The prior of site {listed(others)}", Simulation(program, others, rng)
        touched = simulation.touched()
        if not 0 < touched.sum() <= MAX_TOUCHED:
            raise ScoreMatchingError(
                f"{label} depends on {touched.sum():,} parameters, and draws can give Z for 1 to {MAX_TOUCHED}. Give "
                "the field mean zero, and add the mean to its value."
            )

        def including(emulator: Emulator) -> dict[str, Function]:
            return {**masses, others[0]: _per_entry(run, others[0], emulator)}

        simulation.settle(program.start, scatter=True)
        root = (np.arange(len(touched))[:, None] == np.flatnonzero(touched)) / 2
        emulator, _, text = emulate(
            simulation, touched, program.start, root, lambda e, _: pilot(normalized(including(e)))
        )
        masses = including(emulator)
        planner.plan.note(label, f"mass {text}")

    def verify(points: np.ndarray, at_answer: bool = True) -> None:
        few = points[np.linspace(0, len(points) - 1, min(len(points), 200)).astype(int)]
        for mass in exact.values():
            mass.verify(few[:: 1 + len(few) // 8])
        if at_answer and emulator and (np.abs(emulator.standardized(few)) > emulator.reach).any(1).mean() > _MAX_BEYOND:
            raise ScoreMatchingError(
                f"{label}: the answer lies beyond the pilot run that its normalizer was found for. Use "
                "sample_posterior, with priors that keep the field's hyperparameters from the edge."
            )

    return FieldPriors(normalized(masses), verify)


def is_ordinary(planner: Planner) -> bool:
    """Whether every site is now normalized, so that no likelihood has to be planned."""
    structure, run = planner.structure, planner.program.probe(0)
    latent = [site for site in run.of_kind("latent") if site.leaves and site.name in run.values]
    return not structure.blocks and bool(latent) and all(map(is_field, latent))


def sample_ordinary(planner: Planner, settings: Sampling) -> Draws:
    posterior, rng = Posterior(planner.structure, Flat(planner.program), jacobian=True), planner.rng
    [start] = posterior.finite([planner.program.start])
    if len(start) > MAX_DENSE_PRECONDITIONER:
        starts = np.array(
            [planner.program.near(start, int(seed)) for seed in rng.integers(2**31, size=settings.num_chains)]
        )
        return posterior.sample(starts, None, settings, rng)
    laplace = posterior.laplace(rng)
    return posterior.sample(
        posterior.spread(laplace, settings.num_chains, OVERDISPERSION, rng), laplace.root, settings, rng
    )


def _closed_form(planner: Planner, name: str) -> GaussianMass | None:
    program, plan = planner.program, planner.plan
    target = FieldTarget.of_points(program, name)
    target.data = 0 * target.data if target.support.unbounded and not target.space.discrete else target.data
    chains = FieldChains(target, planner.rng)
    if not (chains.gaussian and plan.allows(Shortcut.SPAN)):
        return None
    if chains.improper({POINT: program.start[None]})[0]:
        raise ScoreMatchingError(
            f"The prior of site '{name}' cannot be normalized at the start, nor is it flat as an intrinsic field is. "
            "Give its hyperparameters priors that keep it proper, or start elsewhere with init=."
        )
    try:
        mass = GaussianMass(chains, program.start, planner.rng)
    except Unsupported as reason:
        plan.note(Shortcut.SPAN, f"not taken, because {reason}")
        return None
    flat = ", across its flat directions" * bool(len(chains.anchors.nodes))
    plan.note(f"The prior of site '{name}'", f"mass in closed form, {mass.source}{flat}, and no Monte Carlo error")
    return mass


def _per_entry(run: Run, name: str, total: Callable[[Run], Array]) -> Function:
    """Each field in a plate subtracts the mass."""
    site = run.sites[name]
    fields = prod(site.value.shape) // prod(site.base.event_shape)
    return lambda run: total(run) / fields
