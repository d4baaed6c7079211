"""Which axes of sites run over a table's columns or over their pairs, by the columns that each entry reads."""

from contextlib import suppress
from itertools import chain

import numpy as np

from sm_ppl.backends import Array, Values
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.tracing.draws import reported
from sm_ppl.tracing.program import Run

_ROWS = 200
"""Enough for each pair of levels to occur."""

Owners = tuple[tuple[int, ...], ...]
"""The column or the two columns of each entry along an axis."""


def find_owners(run: Run, argument: str) -> dict[tuple[str, int], Owners]:
    """By site and axis. Only an axis that has every column once, every pair once, or both, is found."""
    rows, size = run.program.arguments.arrays[argument].shape
    lengths = {size, size * (size - 1) // 2, size * (size + 1) // 2}
    if size < 2 or not any(lengths & set(value.shape) for value in run.values.values()):
        return {}
    for count in dict.fromkeys([min(rows, _ROWS), rows]):  # The model may hold the number of rows itself.
        with suppress(ScoreMatchingError), run.program.explaining("Other rows"):
            reads = _reads(run, argument, count)
            found = _axes(reads)
            read = {name: reads[name] for name, _ in found}
            if not (read and run.of_kind("deterministic")):
                return found
            # A site that orders its entries by their values, as a sort does, has other owners once those are reversed.
            reversed_ = {name: run.program.backend.xp.flip(run.values[name]) for name in read}
            ours, theirs = (_axes(_derived(run, read, {**run.values, **each})) for each in ({}, reversed_))
            return {
                axis: own for axis, own in ours.items() if theirs.get(axis) == own and axis[0] not in run.values
            } | found
    return {}


def _reads(run: Run, argument: str, count: int) -> dict[str, np.ndarray]:
    """For each parameter, whether its entries' gradients change with each column, on the last axis."""
    backend, arrays, rng = run.program.backend, run.program.arguments.arrays, np.random.default_rng(0)
    table = backend.numpy(arrays[argument])
    program = run.program.with_arrays({n: a[:count] for n, a in arrays.items() if a.shape[:1] == table.shape[:1]})

    def total(values: Values, x: Array) -> Array:
        """With random weights, so that no two changes cancel."""
        sites = program.with_arrays({argument: x}).run(values).of_kind("observed", "factor")
        terms, weights = [site.log_prob(backend) for site in sites], np.random.default_rng(0)
        return sum(backend.xp.sum(term * backend.array(weights.uniform(1, 2, term.shape))) for term in terms)

    def gradients(values: Values, x: Array) -> Values:
        return {name: backend.grad(lambda v, n=name: total({**values, n: v}, x))(values[name]) for name in values}

    levels = [np.unique(column[column == column]) for column in table[:10_000].T]
    first, second = (
        np.stack([rng.choice(each, count) if len(each) else np.zeros(count) for each in levels], 1) for _ in "12"
    )
    compiled, values = backend.compile(gradients), dict(run.values)
    tables = chain([first], (np.where(column, second, first) for column in np.eye(len(levels), dtype=bool)))
    return _changes(run, [compiled(values, backend.array(x)) for x in tables])


def _derived(run: Run, reads: dict[str, np.ndarray], values: Values) -> dict[str, np.ndarray]:
    """The same for deterministic sites, through the parameters that read each column."""
    backend, size = run.program.backend, next(iter(reads.values())).shape[-1]
    moved = (
        {name: values[name] * backend.array(1 - each[..., column] / 1e4) for name, each in reads.items()}
        for column in range(size)
    )
    compiled = backend.compile(lambda values: reported(run.program.run(values)))
    return _changes(run, [compiled({**values, **each}) for each in chain([{}], moved)])


def _changes(run: Run, found: list[Values]) -> dict[str, np.ndarray]:
    """Whether each entry of each of the later differs from the first."""
    stacked = {name: np.stack([run.program.backend.numpy(each[name]) for each in found], -1) for name in found[0]}
    return {name: ~np.isclose(each[..., 1:], each[..., :1], 1e-9, 0, True) for name, each in stacked.items()}


def _axes(reads: dict[str, np.ndarray]) -> dict[tuple[str, int], Owners]:
    found: dict[tuple[str, int], Owners] = {}
    for name, flags in reads.items():
        size = flags.shape[-1]
        for axis, length in enumerate(flags.shape[:-1] if flags.size else ()):
            along = np.moveaxis(flags, axis, 0).reshape(length, -1, size)
            # The columns that all entries of a slice share, but for those that read none.
            shared = (along | ~along.any(-1, keepdims=True)).all(1) & along.any(1)
            singles, pairs = ((shared.sum(1) == count).sum() for count in (1, 2))
            if singles in (0, size) and pairs in (0, size * (size - 1) // 2) and 0 < singles + pairs == length:
                owners = tuple(tuple(np.flatnonzero(each).tolist()) for each in shared)
                found |= {(name, axis): owners} if len(set(owners)) == length else {}
    return found
