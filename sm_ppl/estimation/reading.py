"""From batches of a model's arguments to the rows of its blocks."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.data.arguments import Arguments
from sm_ppl.data.batches import Batch, Data
from sm_ppl.estimation.terms import Sample
from sm_ppl.objectives import Objective
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.tracing.blocks import Block, Rows
from sm_ppl.tracing.program import Run

Samples = tuple[Sample, ...]
"""One batch, with an entry for each block."""


class Reader:
    """The rows of each block, batch by batch, with noise that is the same in every pass.

    Parameters
    ----------
    run : Run
        Of a program that is bound to all the rows or, where `data` has several batches, to its pilot sample.
    kept : list of ndarray, optional
        For each block of a single batch, which rows to use.

    Attributes
    ----------
    held : Samples
        The rows that the program is bound to.
    """

    def __init__(
        self,
        run: Run,
        blocks: Sequence[Block],
        objectives: Sequence[Objective],
        data: Data,
        seed: int,
        kept: Sequence[np.ndarray] | None = None,
    ) -> None:
        self.run, self.blocks, self.objectives, self.data, self.seed = run, blocks, objectives, data, seed
        self.backend = backend = run.program.backend
        self.names = row_arguments(run, blocks, data) if data.rows else []
        covariates = {name: backend.feed(run.program.arguments.arrays[name]) for name in self.names}
        weights = [1.0] * len(blocks) if kept is None else list(map(backend.array, kept))
        self.held = self._samples([block.rows(run) for block in blocks], weights, covariates, self._generators())
        self._rows = backend.compile(lambda arrays: [block.rows(self.rerun(arrays)) for block in blocks])

    def over(self, data: Data) -> "Reader":
        """A reader of other batches, or with ``Data(backend)`` of the held rows alone."""
        other = copy(self)
        other.data = data
        return other

    def rerun(self, arrays: Mapping[str, Array]) -> Run:
        return self.run.program.with_arrays(arrays).run(self.run.values)

    def arrays(self, call: Any) -> dict[str, Array]:
        """The arguments of a `Call` that hold rows, by name."""
        program = self.run.program
        arrays = Arguments.read(self.backend, program.model, *call, second_form=program.arguments.second_form).arrays
        return {name: arrays[name] for name in self.names}

    def fold(self, function: Callable[[Samples, int], Sequence[Any]]) -> list[Any]:
        """As `Data.fold`. `function` takes a batch and the number of its first row."""
        backend, generators = self.backend, self._generators()

        def read(batch: Batch) -> Samples:
            if batch.call is None:
                return self.held
            arrays = {name: backend.spread(array, self.data.like) for name, array in self.arrays(batch.call).items()}
            with self.run.program.explaining("On a batch of its rows the model"):
                rows = self._rows(arrays)
            return self._samples(rows, [backend.array(batch.weights)] * len(rows), arrays, generators)

        return self.data.fold(lambda batch: function(read(batch), batch.first))

    def counted(self) -> list[int]:
        """How many rows of each block are not masked."""
        return self.fold(lambda batch, _: [np.count_nonzero(self.backend.numpy(sample.count)) for sample in batch])

    def _generators(self) -> list[np.random.Generator]:
        return [np.random.default_rng([self.seed, block, self.data.own.start]) for block in range(len(self.blocks))]

    def _samples(self, rows: list[Rows], weights: list[Any], covariates: Any, generators: list[Any]) -> Samples:
        return tuple(
            Sample(
                x, count * weight, self.backend.array(rng.standard_normal(objective.noise_shape(*x.shape))), covariates
            )
            for (x, count), weight, objective, rng in zip(rows, weights, self.objectives, generators, strict=True)
        )


def row_arguments(run: Run, blocks: Sequence[Block], data: Data) -> list[str]:
    """The arguments that the data's batches fill, if the shapes of the model allow for batches."""
    shapes = {block.row_shape(run) for block in blocks}
    names = [name for name, array in run.program.arguments.arrays.items() if {tuple(array.shape[:1])} == shapes]
    if len(names) != len(data.columns) or not names:
        reason = "the model does not take the rows of each scored site as the first axis of numeric arrays"
    elif any(block.summed for block in blocks):
        reason = "a factor is summed over the rows"
    elif any(block.is_partly_masked(run) for block in blocks):
        reason = "some rows are partly masked"
    elif any(block.pinned for block in blocks):
        reason = "each row has a support or a mixture of its own"
    else:
        return names
    raise Failed(Shortcut.BATCHES, reason)
