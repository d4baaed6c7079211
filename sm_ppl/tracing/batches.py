"""Running a model on some of its rows."""

from contextlib import suppress

import numpy as np

from sm_ppl.errors import ScoreMatchingError
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure

Arrays = dict[str, np.ndarray]


def row_arrays(program: Program, structure: Structure) -> Arrays:
    """The arguments that have the rows on their first axis, or none if the model needs all its rows at once."""
    run, backend = program.probe(0), program.backend
    shapes = {block.row_shape(run) for block in structure.blocks}
    count = next(iter(shapes))[0]
    arrays = {name: backend.numpy(a) for name, a in program.arguments.arrays.items() if a.shape[:1] == (count,)}
    if shapes != {(count,)} or count < 8 or any(block.summed for block in structure.blocks):
        return {}

    def outline(run: Run) -> np.ndarray:
        """Each row's data, count and density, and all that does not belong to a row."""
        rows = [(*block.rows(run), block.log_density(run)(block.rows(run).x)) for block in structure.blocks]
        rest = backend.numpy(structure.log_rest(run))
        return np.column_stack([*(backend.numpy(a) for each in rows for a in each), np.full(len(rows[0][0]), rest)])

    # The model may hold its rows or their number itself, standardize over them, or have a latent for each.
    index = np.arange(0, count, max(2, count // 64))
    with suppress(ScoreMatchingError), program.explaining("Some rows"):
        part = outline(program.with_arrays({name: a[index] for name, a in arrays.items()}).run(run.values))
        whole = outline(run)[index]
        if part.shape == whole.shape and np.allclose(part, whole, rtol=1e-9, atol=0, equal_nan=True):
            return arrays
    return {}
