"""Refusing data that cannot be scored, with the site and the row."""

from collections.abc import Sequence
from math import prod

import numpy as np

from sm_ppl.errors import ScoreMatchingError
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.site import Site

_MAX_ANGLE = 5 * np.pi
"""Room for two turns past the usual range."""


def where(bad: np.ndarray) -> str:
    """The first flagged row, and how many others there are."""
    index = np.argwhere(np.atleast_1d(bad))
    first = index[0, 0] if index.shape[1] == 1 else tuple(index[0].tolist())
    return f"row {first}" + (f" and {len(index) - 1} more" if len(index) > 1 else "")


def require_finite(label: str, bad: np.ndarray, remedy: str = "Drop such rows, or mask them.") -> None:
    if bad.any():
        raise ScoreMatchingError(f"{label} has a missing or infinite value in {where(bad)}. {remedy}")


_MISSING = "Drop such rows, mask them, or pass missing='marginalize' if they are missing at random."


def require_finite_sites(run: Run, arguments: list[str]) -> None:
    """Check all observed data. Where a factor has a mask, `require_valid_rows` judges instead."""
    backend = run.program.backend
    if any(site.mask is not None for site in run.of_kind("factor")):
        return
    for site in run.of_kind("observed"):
        bad = ~np.isfinite(backend.numpy(site.value)) & (site.mask is None or backend.numpy(site.mask))
        require_finite(
            f"Site '{site.name}'", bad.any(tuple(range(bad.ndim - len(site.event_shape), bad.ndim))), _MISSING
        )
    for name in arguments if run.program.gaps is None else []:
        require_finite(f"The argument '{name}'", _bad_rows(backend.numpy(run.program.arguments.arrays[name])), _MISSING)


def require_possible(run: Run, site: Site) -> None:
    """Check an ordinary likelihood's data, which the host's own validation is switched off for."""
    backend, x = run.program.backend, run.program.backend.numpy(site.value).astype(float)
    try:
        support = site.support(backend, site.event_shape)
    except ScoreMatchingError:  # An ordinary site may have a support that could not be scored.
        return
    x = x if site.cells is None else np.where(np.isnan(x), np.nanmax(x, initial=support.typical(backend, 1)[0]), x)
    inside = support.contains(backend, x.reshape(-1, prod(site.event_shape)))
    outside = ~inside.reshape(x.shape[: x.ndim - len(site.event_shape)] + (1,) * len(site.event_shape))
    outside = outside & (site.mask is None or backend.numpy(site.mask))
    # A density that is zero there speaks for itself, and its bounds may move with the parameters.
    if outside.any() and np.isfinite(backend.numpy(site.log_prob(backend))).all():
        raise ScoreMatchingError(
            f"Site '{site.name}' has data outside its support, {support}, in {where(outside)}. Correct "
            "the data or the distribution."
        )


def require_valid_rows(run: Run, block: Block) -> None:
    x, count = map(run.program.backend.numpy, block.rows(run))
    shape = block.row_shape(run)
    if not count.any():
        raise ScoreMatchingError(f"{block.label} has no rows that are not masked.")
    require_finite(block.label, ~np.isfinite(x).all(-1).reshape(shape), _MISSING)
    if block.frame and not block.moves and (outside := run.program.backend.numpy(block.outside(run))).any():
        raise ScoreMatchingError(
            f"{block.label} has data outside its support, the bounds of its own row, in "
            f"{where(outside.reshape(shape))}. Correct the data or the bounds."
        )
    outside = ~block.support.contains(run.program.backend, x) & (count > 0)
    if outside.any():
        raise ScoreMatchingError(
            f"{block.label} has data outside its support, {block.support}, in {where(outside.reshape(shape))}: "
            f"{x[outside][0][:8]}. Correct the data or the declared support."
        )


def require_radians(block: Block, x: np.ndarray) -> None:
    """Refuse angles that spread past a turn, unless they cluster at the same place on each turn."""
    for column in np.flatnonzero(block.support.period(block.width)):
        angles = np.unique(x[:, column])
        # Sums of angles spread too, but to both sides of zero.
        spread = angles[0] >= 0 and np.ptp(angles) > 2.05 * np.pi and np.mean(angles > 2.05 * np.pi) > 0.01
        if (spread or np.abs(angles).max() > _MAX_ANGLE) and not _repeats_each_turn(angles):
            raise ScoreMatchingError(
                f"{block.label} is circular, but column {column} runs from {angles[0]:.4g} to {angles[-1]:.4g}, like "
                "degrees or hours. Convert it to radians, as with np.radians. If it is in radians, take it modulo 2 pi."
            )


def _repeats_each_turn(angles: np.ndarray) -> bool:
    """Whether distinct angles look like radians to which whole turns were added, with up to four modes."""
    waves = np.exp(1j * np.outer(angles, [1, 2, 3, 4]))
    wave = waves[:, np.abs(waves.sum(0)).argmax()]
    turns = np.unique(np.round((angles - np.angle(waves[:, 0].sum())) / (2 * np.pi)), return_inverse=True)[1]
    each_turn = np.hypot(np.bincount(turns, wave.real), np.bincount(turns, wave.imag)).sum()
    # Rayleigh's statistic is standard exponential for uniform angles. One hump on the line clusters too, if narrow.
    clustered = abs(wave.sum()) ** 2 / len(angles) > 12 and angles.std() > 2
    return bool(clustered and abs(wave.sum()) > 0.7 * each_turn and (angles % 1).any())


def require_finite_loss(run: Run, block: Block, bad: np.ndarray) -> None:
    """Explain rows whose loss is not finite."""
    if not bad.any():
        return
    require_valid_rows(run, block)
    require_finite_arguments(run.program, f"{block.label} cannot be scored", [part.argument for part in block.parts])
    raise ScoreMatchingError(
        f"{block.label} has a log density whose derivatives are not finite in "
        f"{where(bad.reshape(block.row_shape(run)))}. Look for a log, root or norm at zero or a where() with an "
        "invalid branch, declare the support, or start elsewhere with init=."
    )


def require_finite_arguments(program: Program, symptom: str, checked: Sequence[str | None] = ()) -> None:
    remedy = "Drop such rows. If they are masked, fill the covariate in: NaN would still reach the gradient."
    for name, array in program.arguments.arrays.items():
        if name not in checked:
            require_finite(f"{symptom}: the argument '{name}'", _bad_rows(program.backend.numpy(array)), remedy)


def _bad_rows(array: np.ndarray) -> np.ndarray:
    return ~np.isfinite(array).all(tuple(range(1, array.ndim)))


def require_all_rows(run: Run) -> None:
    for plate in run.of_kind("plate"):
        if plate.name not in run.program.held and len(plate.value) < plate.size:
            raise ScoreMatchingError(
                f"The plate '{plate.name}' is given {len(plate.value)} of its {plate.size} rows. Pass all of them."
            )
