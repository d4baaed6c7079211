"""Fitting an emulator, sampling under it, and fitting it again until its points cover the draws."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sm_ppl.errors import ScoreMatchingError
from sm_ppl.normalizers.fields.bridge import MAX_DIRECTIONS
from sm_ppl.normalizers.fields.charts import by_values, natural
from sm_ppl.normalizers.fields.emulator import MAX_MISFIT, Emulator, Guide, points_for
from sm_ppl.normalizers.fields.phases import Phase
from sm_ppl.normalizers.fields.scores import Simulation
from sm_ppl.planning.peaks import MAX_MONTE_CARLO_ERROR
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.fields.chains import Improper

_INFLATIONS = (1.3, 1.3, 1.3, 2.2), (1.0, 1.0, 1.0, 1.5)
"""How much wider than the posterior the points lie in turn, so that its tails are not extrapolated. With more
coordinates than a bridge takes, a fit holds best where the draws are."""

_MAX_WIDTH, _LEAST_WIDTH = 1.4, 0.3
"""Of the draws: at most, over what their inflation leads one to expect, and for a bridge at least."""

_MAX_IN_TAILS = 0.02
"""The share of the draws that may come close to the emulator's reach, which would cut a heavy tail short."""

_ROUNDS, _MAX_MISFITS = 12, 3
_CHECKED, _EVALUATED = 200, 32
"""The draws that are placed among the points, and those at which the density itself is checked."""

_MAX_IMPROPER = 1
"""Of the draws that are checked for infinite mass."""


class Emulated(NamedTuple):
    """`text` says where Z came from, to follow "Z"."""

    emulator: Emulator
    draws: Draws
    text: str


def emulate(
    simulation: Simulation,
    touched: np.ndarray,
    centre: np.ndarray,
    root: np.ndarray,
    sample: Callable[[Emulator, np.ndarray | None], Draws],
    phases: Sequence[Phase] = (),
    guide: Guide | None = None,
) -> Emulated:
    """The chains are settled at `centre`, and `root` is that of a guess at the posterior's covariance.

    ``sample(emulator, points)`` draws from the posterior, given the last round's draws if there are any.
    """
    rng, program, prior = simulation.rng, simulation.program, simulation.sites[0].is_prior
    plain, count, misfits = by_values(program, touched, free=prior), points_for(int(touched.sum())), 0
    few = touched.sum() <= MAX_DIRECTIONS
    inflation = np.array(_INFLATIONS[not few])[:, None]
    offsets = np.resize(inflation, (count // 2, 1)) * rng.standard_normal((count // 2, root.shape[1])) @ root.T
    offsets, middle, pool, settled = np.r_[offsets, -offsets], centre, None, simulation.saved()
    for _ in range(_ROUNDS):
        points = _usable(simulation, centre if phases or pool is None else middle, middle + offsets, phases)
        simulation.restore(settled)
        emulator = Emulator(simulation, simulation.spread(points), plain, points, phases, guide)
        # Natural parameters cost a sampler some passes over the field at each step.
        if emulator.is_strained and not prior and (chart := natural(simulation, plain, points)):
            emulator = Emulator(simulation, emulator.scores, chart, points, phases, guide)
        draws = sample(emulator, pool)
        pool = rng.permutation(draws.positions.reshape(-1, len(centre)))
        simulation.require_gradients(touched, pool[:_EVALUATED])
        z = emulator.standardized(pool[:_CHECKED])
        (error, misfit), width = emulator.errors(z), np.sqrt(np.square(z).mean(0) * np.square(inflation).mean())
        # The points' own covariance is a noisy one.
        most = _MAX_WIDTH * (1 if few else 1 + (3 + np.sqrt(len(width))) / np.sqrt(len(points)) / 2)
        covered = width.max() < most and not (emulator.fit.bridge and z.std(0).min() < _LEAST_WIDTH)
        covered &= np.mean(np.abs(z).max(1) > emulator.reach - 1) <= _MAX_IN_TAILS
        if covered and error < MAX_MONTE_CARLO_ERROR and misfit < MAX_MISFIT:
            _require_proper(simulation, pool[:_EVALUATED])
            source = f"from {emulator.draws:,} draws at {len(points)} points across the posterior, by {simulation}"
            return Emulated(emulator, draws, f"{source}, and a Monte Carlo error of {error:.2f} standard deviations")
        if (misfits := misfits + (covered and z.std(0).min() > _LEAST_WIDTH)) >= _MAX_MISFITS:
            break
        middle, chosen = pool.mean(0), pool[np.arange(count * (1 + (misfits > 0))) % len(pool)]
        # Draws that press against the emulator's reach are narrower than the posterior.
        pressed = np.abs(z.mean(0)).max() > 3
        widened = np.resize(inflation, (len(chosen), 1)) * (chosen - middle) * (2 if z.std(0).min() > 2 else 1)
        offsets = widened + pressed * np.resize(offsets, chosen.shape)
    raise ScoreMatchingError(
        f"{simulation.label}: draws did not give log Z accurately across the posterior, which may straddle a sharp "
        "phase transition or be far from a Gaussian in many directions. Use priors that keep it narrower, a "
        "hierarchy that is not centred, or fit."
    )


def _usable(simulation: Simulation, centre: np.ndarray, points: np.ndarray, phases: Sequence[Phase]) -> np.ndarray:
    """The points, with `centre` first, and pulled towards it from where the mass is infinite or in another phase."""
    points, doubtful = np.r_[[centre], points[1:]], np.arange(1, len(points))
    for _ in range(12):
        beyond = np.any([simulation.improper(points[doubtful]), *(each.at(points[doubtful]) > 0 for each in phases)], 0)
        if not len(doubtful := doubtful[beyond]):
            return points
        points[doubtful] = centre + 0.6 * (points[doubtful] - centre)
    raise _improper(simulation)


def _require_proper(simulation: Simulation, points: np.ndarray) -> None:
    if simulation.improper(points).sum() > _MAX_IMPROPER:
        raise _improper(simulation)


def _improper(simulation: Simulation) -> Improper:
    return Improper(
        f"{simulation.label} has a density that cannot be normalized over part of the posterior. Give the parameters "
        "that govern its tails priors that keep it proper, or declare a bounded support."
    )
