"""Checks that the arguments of a step suit a loss that was prepared from earlier ones."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from math import prod

import numpy as np

from sm_ppl.backends import Array, Values
from sm_ppl.data.arguments import Arguments
from sm_ppl.data.snapshot import Snapshot, leaves
from sm_ppl.shortcuts import agree
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure

Guard = Callable[[Arguments], Array]
"""Refuses, or else gives a factor of one, as `Backend.require` does."""

_SINGLE_PRECISION = 1e-4
"""Room for data that the model derives from arguments in another precision."""

_MIN_ROWS_TO_JUDGE = 100
"""With this many rows on each side, two random batches of the same data next to never look unlike."""


def unchanged(program: Program, structure: Structure, remedy: str, batches: bool) -> Guard:
    """Every value must be what it was. With `batches`, what has rows may have only some."""
    backend = program.backend
    rows = {size for block in structure.blocks for size in block.row_shape(program.probe(0))} if batches else ()
    snapshot = Snapshot(backend, program.model, program.arguments, rows)

    def guard(arguments: Arguments) -> Array:
        message = "The arguments differ, in {}, from those that the loss was calibrated on. "
        checks = snapshot.agreement(arguments).items()
        return prod(backend.require(same, message.format(path) + remedy) for path, same in checks)

    return guard


def same_observations(program: Program, structure: Structure) -> Callable[[Values], None]:
    """Data that is no argument, but a global or an attribute of the model, must stay as the first call saw it."""
    backend, first = program.backend, dict[str, np.ndarray]()
    subsampled = any(plate.batch_size < plate.size for plate in program.probe(0).of_kind("plate"))
    parts = [part for block in structure.blocks for part in block.parts if part.argument is None and not subsampled]

    def guard(observed: Values) -> None:
        for name in [part.name for part in parts if not backend.is_traced(observed[part.name])]:
            new = backend.numpy(observed[name]).astype(float)
            old = first.setdefault(name, new)
            backend.require(
                agree(new, old, _SINGLE_PRECISION),
                f"Site '{name}' observes other data than the loss was calibrated on. For other data, make a new loss "
                "or call score_matched again. For batches, pass them as arguments, with full_args=(...).",
            )

    return guard


def alike(program: Program, structure: Structure, remedy: str) -> Guard:
    """The rows may be other ones, but not on another scale or far from the first, whose scales weigh the loss."""
    backend, first = program.backend, program.probe(0)
    values = {name: backend.numpy(value) for name, value in first.values.items()}
    blocks = [block for block in structure.blocks if prod(block.row_shape(first)) >= _MIN_ROWS_TO_JUDGE]
    blocks = [block for block in blocks if not block.support.discrete(block.width).all()]
    quantiles = [np.quantile(backend.numpy(block.rows(first).x), [0, 0.25, 0.75, 1], axis=0) for block in blocks]
    masked = any(block.kept(first) is not None for block in blocks)

    def rows_of(block: Block, arguments: Arguments) -> Array:
        """Concrete wherever the arguments are, so that a refusal need not wait for run time."""
        if not (masked or block.frame) and all(part.argument in arguments.arrays for part in block.parts):
            arrays = {part.name: arguments.arrays[str(part.argument)] for part in block.parts}
            if any(map(backend.is_traced, arrays.values())):
                return block.join(backend.xp, arrays).reshape(-1, block.width)
            return block.join(np, {name: backend.numpy(a) for name, a in arrays.items()}).reshape(-1, block.width)
        traced = any(map(backend.is_traced, leaves(backend, program.model, arguments).values()))
        with nullcontext() if traced else backend.float64(), program.host.unvalidated():
            moved = replace(program, arguments=arguments.converted(backend), held={})
            return block.rows(moved.run({name: backend.array(value) for name, value in values.items()})).x

    def guard(arguments: Arguments) -> Array:
        checked = 1
        for block, (low, lower_quartile, upper_quartile, high) in zip(blocks, quantiles, strict=True):
            x = rows_of(block, arguments)
            if len(x) < _MIN_ROWS_TO_JUDGE:
                continue
            x = x if backend.is_traced(x) else backend.numpy(x)
            far = ((x < 2 * low - high) | (x > 2 * high - low)).mean(0) > 1 / 4
            narrow = x.max(0) - x.min(0) < (upper_quartile - lower_quartile) / 2
            unlike = ((far | narrow) & ~block.support.discrete(block.width)).any()
            message = f"{block.label} has data far from, or on another scale than, the first step's, which set the "
            checked = checked * backend.require(~unlike, f"{message}columns' scales. {remedy}")
        return checked

    return guard


def same_bounds(program: Program, structure: Structure, remedy: str) -> Callable[[Run], Array]:
    """The loss keeps the supports that it found first, though a model may take their bounds as arguments."""
    backend, first = program.backend, program.probe(0)
    sites = [part.name for block in structure.blocks for part in block.parts if part.is_site and not block.frame]
    known = {name: [backend.numpy(bound).astype(float) for bound in first.sites[name].ends(backend)] for name in sites}

    def guard(run: Run) -> Array:
        checked = 1
        for name, bounds in known.items():
            same = len(bounds) == len(ends := run.sites[name].ends(backend))
            for old, new in zip(bounds, ends, strict=False):
                xp, new = (backend.xp, new) if backend.is_traced(new) else (np, backend.numpy(new))
                # Bounds are the same in every row, but may be repeated for each.
                old = old if old.shape == new.shape or not old.ndim else old[:1]
                same = same & xp.allclose(new, old, rtol=1e-6, atol=0)
            message = f"Site '{name}' has a support with other bounds than the loss was prepared for. {remedy}"
            checked = checked * backend.require(same, message)
        return checked

    return guard
