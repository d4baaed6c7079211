"""Blocks whose rows are seen only in part: with missing cells, or censored."""

from dataclasses import replace

import numpy as np

from sm_ppl.data.gaps import hot_deck
from sm_ppl.densities.censored import CensoredBase
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.shortcuts import agree
from sm_ppl.supports import Box, Integers, Real
from sm_ppl.supports.box import SINGLE_PRECISION
from sm_ppl.supports.product import pieces_of
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.distributions import tree
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.validation import where

_NEGLIGIBLE = 1e-4
"""The farthest that a censored value lies from its bound, in standard deviations. Dates have many digits."""


def with_gaps(run: Run, block: Block) -> Block:
    """The block, with `filled` rows if their other cells depend on the missing ones."""
    backend, sites = run.program.backend, [run.sites[part.name] for part in block.parts if part.is_site]
    coupled = any(site.cells is not None and not site.separable for site in sites)
    if run.program.gaps is None:
        if coupled and block.is_partly_masked(run):
            raise ScoreMatchingError(
                f"{block.label} has masks on single cells of coupled rows. Pass missing='marginalize' if those cells "
                "are missing at random, or mask whole rows."
            )
        return block
    gaps = block.gaps(run)
    if gaps.any():
        _require_unread(run, block, gaps)
    if not (block.is_partly_masked(run) and (coupled or block.factors)):
        return block
    _require_fixed(block, "missing cells")
    if block.summed:
        raise ScoreMatchingError(f"{block.label} has missing cells, so its factor must give one value for each row.")
    for support, columns in pieces_of(block.support, block.width):
        own = gaps[:, columns]
        partial = own.any(1) & ~(gaps.all(1) if hasattr(support, "inside") else own.all(1))
        if not support.coordinatewise and partial.any():
            raise ScoreMatchingError(
                f"{block.label} lacks some coordinates of a point in {support}, in {where(np.asarray(partial))}. "
                "Those cannot be integrated out alone: mark the whole point as missing."
            )
        if own.all(0).any():
            raise ScoreMatchingError(f"{block.label} has no value in column {columns[own.all(0).argmax()]}. Drop it.")
    return replace(block, filled=hot_deck(backend.numpy(block.rows(run).x), ~gaps))


def with_censoring(run: Run, block: Block) -> Block:
    sites, backend = [run.sites[name] for name in block.terms], run.program.backend
    if not any(isinstance(each, CensoredBase) for site in sites for each in tree(site.distribution)):
        return block
    site = sites[0]
    layers = [each for each in tree(site.distribution) if isinstance(each, CensoredBase)]
    outermost = len(layers) == 1 and site.base in tree(layers[0])
    if not outermost or block.width > 1 or not isinstance(block.support, Real | Box | Integers):
        raise ScoreMatchingError(
            f"{block.label}: Censored takes single real values or counts. Apply it once, outside any mixture or "
            "transform, and use plates in place of to_event."
        )
    if site.inflated and not isinstance(block.support, Integers):
        raise ScoreMatchingError(
            f"{block.label} has an atom at zero, which a censored tail cannot hold. Censor it apart."
        )
    _require_fixed(block, "censored values")
    other = run.program.probe(1).sites[site.name].censored
    ours, theirs = ([backend.numpy(end) for end in (each.low, each.high)] for each in (layers[0], other))  # type: ignore[union-attr]
    if not (ours[0] < ours[1]).all() or not all(map(np.array_equal, ours, theirs)):
        raise ScoreMatchingError(
            f"{block.label} needs censoring bounds that are known numbers, with low below high. Use infinity for a row "
            "that has none."
        )
    x, count = map(backend.numpy, block.rows(run))
    sides = _sides(backend.numpy(block.values(run)[site.name]), *ours).ravel() * (
        site.name not in run.program.placeholders
    )
    if (beyond := (np.abs(sides) > 1) & (count > 0)).any():
        raise ScoreMatchingError(
            f"{block.label} has a value beyond its censoring bound in {where(beyond.reshape(block.row_shape(run)))}. "
            "Record a censored value as the bound itself."
        )
    ends = block.support.limits(1)[(sides > 0).astype(int), 0]
    if not isinstance(block.support, Integers) and (empty := (sides != 0) & (x[:, 0] == ends) & (count > 0)).any():
        raise ScoreMatchingError(
            f"{block.label} is censored at the end of its own support in {where(empty)}, where no mass lies "
            "beyond. Give the density the support that the values had before they were censored."
        )
    return replace(block, sides=sides)


def _sides(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """As `Block.sides`, and twice that past a bound. Either the data or the bound may be in single precision."""
    finite, found = x[np.isfinite(x)], np.zeros(x.shape, int)
    for side, bound in ((-1, low), (1, high)):
        room = np.minimum(SINGLE_PRECISION * np.abs(bound), _NEGLIGIBLE * (finite.std() if finite.size else 0))
        at = (np.abs(x - bound) <= room) | (x == bound.astype(np.float32))
        found += side * np.where(at, 1, 2 * (side * (x - bound) > 0))
    return found


def _require_fixed(block: Block, what: str) -> None:
    if block.moves:
        raise ScoreMatchingError(
            f"{block.label} has both {what} and bounds that depend on parameters, which cannot be combined. Hold the "
            "bounds with params=."
        )


def _require_unread(run: Run, block: Block, gaps: np.ndarray) -> None:
    """No other site may depend on a missing cell, and the block's own may not take one for a covariate."""
    program, backend = run.program, run.program.backend
    x, found = backend.numpy(block.to_data(run, block.rows(run).x)[0]), []
    for table in (x, np.where(gaps, block.support.other(backend, x, np.random.default_rng(0)), x)):
        values = block.split(backend.array(table), block.row_shape(run))
        data = {part.name: values[part.name] for part in block.parts if part.is_site}
        moved = program.run(
            run.values, data, {part.argument: values[part.name] for part in block.parts if part.argument}
        )
        others = [site for site in moved.of_kind("observed", "latent", "factor") if site.name not in block.terms]
        found.append({site.name: backend.numpy(site.log_prob(backend)) for site in others})
    if readers := [name for name, value in found[0].items() if not agree(value, found[1][name])]:
        raise ScoreMatchingError(
            f"Site {listed(readers)} depends on missing cells of {block.label.lower()}. Give them one joint density, "
            "as an Unnormalized with a column for each."
        )
