"""Terms of discrete data that is held in memory: stored log-ratios, and repeated rows that are taken once."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import bucket
from sm_ppl.estimation.linear import LinearTerm
from sm_ppl.estimation.terms import ModelTerm, Sample
from sm_ppl.tracing.program import Run


class TabulatedTerm(LinearTerm):
    """Its log-ratios are a stored matrix times the natural parameters. `table` is as `LinearTerm.table` gives it."""

    def __init__(self, term: LinearTerm, table: np.ndarray) -> None:
        super().__init__(term, term.family)
        table = table.reshape(-1, self.family.size + 1)
        self.slopes = self.backend.array(np.ascontiguousarray(table[:, :-1]))
        self.base, self.cost = self.backend.array(table[:, -1].copy()), len(table)

    @classmethod
    def of(cls, term: LinearTerm) -> "TabulatedTerm":
        """For a family that stands alone."""
        tabulate = term.backend.on_numpy(term.backend.compile(term.table))
        return cls(term, np.concatenate(list(map(tabulate, term.chunks(term.sample))))[: len(term.sample.x)])

    def raw_features(self, run: Run, sample: Sample) -> Array:
        return self.raw(self.family.natural(run), sample)

    def losses(self, params: Run, sample: Sample) -> Array:
        return self.objective.outer(self.frozen(None, sample), sample.x, self.raw_features(params, sample))

    def raw(self, natural: Array, sample: Sample) -> Array:
        return (self.slopes @ natural + self.base).reshape(len(sample.x), -1)


class Repeats(NamedTuple):
    """The number of each row's kind, and a row of each kind. `examples` is padded to a `bucket`."""

    owners: np.ndarray
    examples: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray) -> "Repeats":
        owners, distinct = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(keys, copy=False), index=False))
        examples = np.zeros(bucket(len(distinct)), int)
        examples[owners] = np.arange(len(keys))
        if np.array_equal(keys.take(examples[owners], 0), keys, equal_nan=True):
            return cls(owners, examples)
        return cls(*[np.arange(len(keys))] * 2)  # Two kinds had one hash.

    def distinct(self, term: ModelTerm) -> ModelTerm:
        """The term on the examples, each of which counts for its kind."""
        x, count, noise = map(term.backend.numpy, term.sample[:3])
        count = np.bincount(self.owners, count, len(self.examples))
        x, count, noise = map(term.backend.array, (x[self.examples], count, noise[self.examples]))
        return ModelTerm(term.run, term.block, term.objective, term.scales, Sample(x, count, noise, {}))


class MergedTerm(LinearTerm):
    """`term`, whose sums over the rows are those of `inner` over the distinct ones."""

    def __init__(self, term: LinearTerm, inner: LinearTerm, repeats: Repeats) -> None:
        super().__init__(term, term.family)
        self.term, self.inner, self.owners, self.cost = term, inner, repeats.owners, inner.cost

    @classmethod
    def of_nodes(cls, term: LinearTerm) -> "MergedTerm":
        """A field's nodes are alike if they have the same value and the same log-ratios."""
        backend, size = term.backend, term.family.size
        raw = backend.on_numpy(backend.compile(term.raw))
        base = raw(np.zeros(size), term.sample)
        columns = [*(raw(unit, term.sample) - base for unit in np.eye(size)), base]
        repeats = Repeats.of(np.concatenate([*columns, backend.numpy(term.sample.x)], 1))
        table = np.stack([each[repeats.examples] for each in columns], -1)
        return cls(term, TabulatedTerm(LinearTerm(repeats.distinct(term), term.family), table), repeats)

    def total(self, params: Run, sample: Sample) -> Array:
        return self.inner.total(params, self.inner.sample)

    def features(self, run: Run, sample: Sample, flat: Array = 0.0) -> Array:
        return self.inner.features(run, self.inner.sample, flat)

    def gram(self, point: np.ndarray, flat: np.ndarray, sample: Sample) -> tuple[np.ndarray, float]:
        return self.inner.gram(point, flat, self.inner.sample)

    def anchored(self, point: np.ndarray) -> Function:
        return self.inner.anchored(point)

    def row_losses(self, run: Run) -> np.ndarray:
        return self.inner.row_losses(run)[self.owners]

    def row_gradients(self, point: np.ndarray, step: np.ndarray, sample: Sample) -> np.ndarray:
        return self.inner.row_gradients(point, step, self.inner.sample).take(self.owners, 0)

    def row_curvatures(self, point: np.ndarray, directions: np.ndarray, sample: Sample) -> np.ndarray:
        return self.term.row_curvatures(point, directions, sample)
