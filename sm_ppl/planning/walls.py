"""Where a bound of the support is a parameter, the data rules out the values that would leave a row outside.

The posterior often peaks against that wall, and samplers diverge on it. So a coordinate that sets a bound alone is
mapped on to the interval that is left to it.
"""

from dataclasses import replace

import numpy as np
from scipy import optimize

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.supports import Box
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.structure import Structure

_LADDER = np.sinh(np.linspace(-30, 30, 121))
"""Offsets from the start at which a coordinate is tried, up to 5e12."""

_MARGIN = 0.05
"""How far inside the bounds the rows start, in their standard deviations."""


def within_walls(program: Program, structure: Structure) -> Program:
    """The program with its walls, and a start that leaves every row inside its bounds."""
    room, backend = _room(program, structure), program.backend
    gaps, pull = backend.on_numpy(backend.compile(room)), backend.on_numpy(backend.compile(_pull(program, room)))
    start, limits = program.start, dict[int, tuple[float, float]]()
    if backend.plan.allows(Shortcut.WALLS):
        for index, own in _set_by_one(program, gaps, pull).items():
            if found := _interval(
                lambda value, i=index, own=own: gaps(np.where(np.arange(len(start)) == i, value, start))[own],
                start[index],
            ):
                limits[index] = found

    def shortfall(point: np.ndarray) -> tuple[float, np.ndarray]:
        short = np.maximum(_MARGIN - np.nan_to_num(gaps(point), nan=-1e100), 0)
        return float(short @ short), -2 * pull(point, short)

    if not gaps(start).min() > 0:
        start = optimize.minimize(shortfall, start, jac=True, method="L-BFGS-B", options={"gtol": 1e-12}).x
    if not gaps(start).min() > 0:
        raise ScoreMatchingError(
            f"{structure.blocks[0].label} has rows outside bounds that depend on parameters, and no values were found "
            "that put them all inside. Check that the priors allow for the data's extremes, or give a start with init=."
        )
    walls, start = {index: Box(*ends) for index, ends in limits.items() if np.isfinite(ends).any()}, start.copy()
    for index, wall in walls.items():
        start[index] = wall.to_free(start[index : index + 1])[0]
    if walls:
        backend.plan.note(Shortcut.WALLS, "verified at the answer")
    return replace(program, start=start, walls=walls)


def verify_walls(program: Program, structure: Structure, points: np.ndarray) -> None:
    """Just past each wall some row must be outside, wherever the other coordinates are."""
    backend, gaps = program.backend, _room(replace(program, walls={}), structure)
    for point in points[:4] if program.walls else []:
        plain = point.copy()
        for index, wall in program.walls.items():
            plain[index] = backend.numpy(wall.from_free(backend, backend.array(point[index : index + 1]))[0])[0]
        for index, wall in program.walls.items():
            for end in filter(np.isfinite, (wall.lower, wall.upper)):
                past = np.where(
                    np.arange(len(plain)) == index, end + np.sign(end - plain[index]) * 1e-9 * (1 + abs(end)), plain
                )
                if backend.numpy(gaps(backend.array(past))).min() > 0:
                    raise Failed(Shortcut.WALLS, "a bound depends on other parameters too, at the answer")


def _room(program: Program, structure: Structure) -> Function:
    """How far inside each bound each value is, in standard deviations of its column."""
    backend, xp, first = program.backend, program.backend.xp, program.probe(0)
    blocks = [block for block in structure.blocks if block.moves]
    spreads = [np.nanstd(backend.numpy(block.data(first)), axis=0) + 1e-300 for block in blocks]

    def room(point: Array) -> Array:
        run, found = program.at(point), []
        for block, spread in zip(blocks, spreads, strict=True):
            ends, x, seen = block.ends(run), block.data(run), backend.array(~block.gaps(first))
            for end, finite, sign in zip(ends, ends.finite(xp), (1, -1), strict=False):
                gap = sign * (xp.where(seen, x, 0.0) - xp.where(finite, end, 0.0)) / backend.array(spread)
                unbounded = xp.where(sign * end == -np.inf, 1e6, -1e6 + 0 * gap)
                found.append(xp.where(seen, xp.where(finite, gap, unbounded), 1e6).reshape(-1))
        return xp.concat(found)

    return room


def _pull(program: Program, room: Function) -> Function:
    return lambda point, weights: program.backend.vjp(room, point)[1](weights)


def _set_by_one(program: Program, gaps: Function, pull: Function) -> dict[int, np.ndarray]:
    """For each coordinate that alone moves some of the gaps, which those are."""
    point, rng = program.near(program.start, 0), np.random.default_rng(0)
    before = gaps(point)
    moving = np.flatnonzero(pull(point, rng.normal(size=len(before))))
    moved = np.array([gaps(point + 0.1 * (np.arange(len(point)) == index)) != before for index in moving])
    alone = moved & (moved.sum(0) == 1)
    return {int(index): own for index, own in zip(moving, alone, strict=True) if own.any()}


def _interval(gaps: Function, centre: float) -> tuple[float, float] | None:
    """Where all of `gaps` are positive, if each of them is monotone."""
    places = centre + _LADDER
    table = np.array([gaps(place) for place in places])
    places, table = places[np.isfinite(table).all(1)], table[np.isfinite(table).all(1)]
    usable = (np.abs(table) != 1e6).all(1)
    places, table = places[usable], table[usable]
    steps, ends = np.diff(table, axis=0), []
    rising, falling = (steps >= 0).all(0), (steps <= 0).all(0)
    if len(places) < 2 or not (rising | falling).all():
        return None
    for own, sign in ((rising, 1), (falling, -1)):
        allowed = (table[:, own] > 0).all(1)
        if not allowed.any():
            return None
        if allowed.all():
            ends.append(-sign * np.inf)
            continue
        change = np.flatnonzero(np.diff(allowed))[0]
        ends.append(
            optimize.brentq(lambda value, own=own: gaps(value)[own].min(), *places[change : change + 2], xtol=1e-300)
        )
    return (ends[0], ends[1]) if ends[0] < ends[1] else None
