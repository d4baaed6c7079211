"""A block's support: fixed, or with bounds that differ by row or depend on the parameters."""

from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from sm_ppl.densities.base import Part
from sm_ppl.errors import ModelError, ScoreMatchingError
from sm_ppl.supports import Product, Region, Support, parse_support
from sm_ppl.supports.frames import Ends, Frame
from sm_ppl.supports.parse import is_interval
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.program import Run


def with_supports(run: Run, block: Block, support: Any) -> Block:
    """`support` is the user's ``support=``."""
    given = {part.name: support.get(part.name) if isinstance(support, dict) else support for part in block.parts}
    block = replace(block, overrides={name: each for name, each in given.items() if each is not None})
    backend, widths, other = run.program.backend, [prod(part.event_shape) for part in block.parts], run.program.probe(1)
    with run.program.explaining(block.label):
        hulls = [_hull(run, block, part, other) for part in block.parts]
        discrete = Product.of(hulls, widths).discrete(block.width)
        frame = Frame.find(backend, block.ends(run), _moved(run, other, block), discrete)
        places = [slice(end - width, end) for end, width in zip(np.cumsum(widths), widths, strict=True)]
        supports = [frame.support(hull, place) if frame else hull for hull, place in zip(hulls, places, strict=True)]
    by_row = bool(frame and frame.by_row) or any(getattr(hull, "rows", ()) for hull in hulls)
    parts = tuple(part._replace(support=each) for part, each in zip(block.parts, supports, strict=True))
    block = replace(block, parts=parts, support=Product.of(supports, widths), frame=frame, pinned=by_row)
    _require_same_regions(other, block)
    return block


def require_same_bounds(run: Run, block: Block) -> None:
    """Refuse a dependence on the parameters that the start hid."""
    _require_same_regions(run, block)
    moved = _moved(run, run.program.probe(0), block)
    if (
        moved & ~(block.frame.below | block.frame.above | block.frame.free) if block.moves and block.frame else moved
    ).any():
        raise ScoreMatchingError(
            f"{block.label}: the bounds of its support depend on parameters at the answer, but not at the start. Start "
            "where they do with init=."
        )


def _moved(run: Run, other: Run, block: Block) -> np.ndarray:
    """The columns whose bounds differ between two runs."""
    ours, theirs = (np.stack(list(map(run.program.backend.numpy, block.ends(each)[:2]))) for each in (run, other))
    return (ours != theirs).any((0, 1))


def _hull(run: Run, block: Block, part: Part, other: Run) -> Support:
    backend, rows = run.program.backend, block.row_shape(run)
    declared, elsewhere = block.declared(run, part), block.declared(other, part)
    if is_interval(declared):
        ours, theirs = (list(map(backend.numpy, Ends.of(backend, each)[:2])) for each in (declared, elsewhere))
        # Two bounds that move may cross until a start is found. The frame maps them to zero and one.
        crossed = (ours[0] >= ours[1]) & ((ours[0] != theirs[0]) | (ours[1] != theirs[1]))
        if crossed.any():
            ends = np.where(crossed, 0.0, ours[0]), np.where(crossed, 1.0, ours[1])
            declared = Ends(*ends, Ends.of(backend, declared).is_discrete)
    support = parse_support(backend, declared, part.event_shape)
    if not isinstance(support, Region) or prod(rows) == 1:
        return support
    # Covariates of all the rows either fail to broadcast against one row, or widen its result.
    one = backend.array(np.nan_to_num(backend.numpy(block.values(run)[part.name])).reshape(-1, *part.event_shape)[:1])
    with suppress(ModelError), run.program.explaining("One row"):
        if tuple(support.evaluate(backend, one).shape) == (1,):
            return support
    return replace(support, rows=rows)


def _require_same_regions(run: Run, block: Block) -> None:
    backend = run.program.backend
    for part in [part for part in block.parts if isinstance(part.support, Region)]:
        x = np.nan_to_num(backend.numpy(block.values(run)[part.name])).reshape(-1, prod(part.event_shape))
        with run.program.explaining(block.label):
            if part.support and part.support.outline(backend, x) != _hull(run, block, part, run).outline(backend, x):
                raise ScoreMatchingError(
                    "the edge of its region depends on parameters, which neither the score nor a gradient of the "
                    "likelihood can see. Fix the region, or give the bounds as constraints, which may move."
                )
