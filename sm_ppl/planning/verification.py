"""Comparing the shortcuts that no structure proves with the plain model, at the answer."""

from dataclasses import replace
from functools import partial

import numpy as np

from sm_ppl.backends import Array, Values
from sm_ppl.data.batches import Batch
from sm_ppl.densities.base import Context
from sm_ppl.estimation.linear import LinearTerm
from sm_ppl.estimation.reading import Reader
from sm_ppl.shortcuts import Failed, Shortcut, agree
from sm_ppl.tracing.draws import reported
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure


def verify_family(term: LinearTerm, points: np.ndarray) -> None:
    """A family that stands alone was taken from one row. It must give each row the model's own log density."""
    backend, x = term.backend, term.sample.x

    def both(point: Array) -> tuple[Array, Array]:
        run = term.program.at(point)
        return term.family.log_density(term.family.natural(run), x, Context()), term.block.log_density(run)(x)

    compiled, counted = backend.on_numpy(backend.compile(both)), backend.numpy(term.sample.count) > 0
    for point in points:
        fast, plain = compiled(point)
        backend.plan.verify(Shortcut.REDUCTION, fast[counted], plain[counted])


def verify_batches(reader: Reader, structure: Structure, points: np.ndarray, whole: Program | None) -> None:
    """Each row must have the same data, count and density among any other rows, and the priors be the same too.

    Every row is evaluated in its own batch and again beside rows of the pilot, and those once more alone. A mean,
    a maximum, a lag or the number of rows cannot be the same all three times unless it is the same for all rows.
    `whole` is the program on all the rows, unless they are too many.
    """
    backend, xp, program = reader.backend, reader.backend.xp, reader.run.program
    size = reader.data.batch_rows
    half = -(-size // 2)
    visitors = {name: backend.numpy(program.arguments.arrays[name])[::-1][: size - half] for name in reader.names}
    alone = program.with_arrays(visitors)
    with program.explaining("On some of its rows the model"):
        fewer = reported(alone.run(reader.run.values))
    shared = [name for name, value in reported(reader.run).items() if value.shape == fewer[name].shape]

    def outline(point: Array, arrays: Values) -> tuple[Array, Array]:
        run = program.with_arrays(arrays).at(point)
        rest = [backend.array(structure.log_rest(run) + run.log_jacobian + 0.0)]
        rest += [reported(run)[name] for name in shared]
        return _row_table(run, structure), xp.concat([backend.floating(each).reshape(-1) for each in rest])

    compiled = backend.compile(outline)

    def evaluate(point: np.ndarray, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        with program.explaining("On a batch of its rows the model"):
            found = compiled(backend.feed(point), {name: backend.feed(rows) for name, rows in arrays.items()})
        return list(map(backend.numpy, found))

    expected = [evaluate(point, visitors) for point in points]

    def check(batch: Batch) -> tuple[()]:
        own = {name: backend.numpy(rows) for name, rows in reader.arrays(batch.call).items()}
        for point, (visiting, rest) in zip(points, expected, strict=True):
            table, own_rest = evaluate(point, own)
            same = agree(own_rest, rest)
            for part in (slice(half), slice(size - half, size)):
                mixed = evaluate(point, {name: np.concatenate([visitors[name], own[name][part]]) for name in own})[0]
                own_values = np.concatenate([visiting, table[part]])
                same = same and (np.array_equal(mixed, own_values) or all(map(agree, mixed.T, own_values.T)))
            if not same:
                raise Failed(
                    Shortcut.BATCHES,
                    "the model does not treat each row alone: it has another likelihood, or reads something of all "
                    "the rows, such as their mean, maximum or number, that could be computed beforehand",
                )
        return ()

    reader.data.fold(check)
    _verify_positions(reader, structure, points, whole)
    backend.plan.note(Shortcut.BATCHES, "verified at the answer, where no row's density changes with the other rows")


def _verify_positions(reader: Reader, structure: Structure, points: np.ndarray, whole: Program | None) -> None:
    """No batch shows what a model does from some later row number on, as with ``arange(len(x)) < 200_000``."""
    backend, program = reader.backend, reader.run.program
    arrays = {name: backend.array(program.arguments.arrays[name]) for name in reader.names}
    rows = len(arrays[reader.names[0]])
    # Where there is no plain model to compare with, a plate's indices are taken to be used only as indices.
    plates = {} if whole else {site.name: site.value for site in reader.run.of_kind("plate")}

    def table(given: Values, point: Array) -> Array:
        moved = replace(program, held={**program.held, **{name: given[name] for name in plates}})
        return _row_table(moved.with_arrays({name: given[name] for name in reader.names}).at(point), structure)

    if not backend.makes_rows(partial(table, point=backend.array(points[0])), arrays | plates, rows):
        return
    if whole is None:
        raise Failed(
            Shortcut.BATCHES,
            "the model makes an array with an entry for each row, as arange(len(x)) does, which could be an argument",
        )
    arrays = {name: backend.numpy(whole.arguments.arrays[name]) for name in reader.names}
    compiled, total = backend.compile(table), len(arrays[reader.names[0]])
    size = min(rows, -(-total // 2))
    for point in map(backend.array, points):
        plain = backend.numpy(_row_table(whole.at(point), structure))
        for first in [*range(0, total - size, size), total - size]:
            batch = {name: backend.feed(each[first : first + size]) for name, each in arrays.items()}
            if not all(map(agree, backend.numpy(compiled(batch, point)).T, plain[first : first + size].T)):
                raise Failed(Shortcut.BATCHES, "the model reads each row's number, which could be an argument")


def _row_table(run: Run, structure: Structure) -> Array:
    """Each row's data, log density and count, in all blocks."""
    xp, columns = run.program.backend.xp, []
    for block in structure.blocks:
        x, count = block.rows(run)
        columns += [xp.where(count[:, None] > 0, each, 0.0) for each in (x, block.log_density(run)(x)[:, None])]
        columns.append(count[:, None])
    return xp.concat(columns, axis=1)
