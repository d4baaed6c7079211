"""Arguments with too many rows to hold at once: long arrays, re-iterable batches, and other workers' shards."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from sm_ppl.backends import Backend, Function
from sm_ppl.errors import ScoreMatchingError

PILOT_ROWS = 20_000
MAX_WHOLE_ROWS = 50_000
MAX_WHOLE_NUMBERS = 500_000
_READ = 100_000

Columns = list[np.ndarray]


class Stream:
    """The positional arguments that hold rows, piece by piece.

    Attributes
    ----------
    rows, numbers : int
        Over all workers.
    in_memory : bool
        Whether `args` are arrays that hold all the rows.
    """

    def __init__(self, backend: Backend, args: Sequence[Any]) -> None:
        self.backend, self.args = backend, [backend.local(arg) for arg in args]
        self.loader = next((i for i, arg in enumerate(args) if _is_loader(arg)), None)
        lengths = [arg.shape[0] if getattr(arg, "shape", ()) else -1 for arg in self.args]
        self.places = [i for i, length in enumerate(lengths) if length == max(lengths) >= 0]
        sizes = (
            [(len(piece[0]), sum(a.size for a in piece)) for piece in self._pieces()]
            if self.loader is not None
            else [(max(lengths, default=0), sum(int(np.prod(self.args[i].shape)) for i in self.places))]
        )
        self.own, numbers = np.sum([(0, 0), *sizes], axis=0).tolist()
        workers = len(backend.gather(None))
        if workers > 1 and self.loader is None and not self.places:
            raise ScoreMatchingError("With several workers, pass each one's rows as positional arrays or batches.")
        head = next(self._pieces(100), []) if workers > 1 else []
        shards = backend.gather((self.own, numbers, [a.tobytes() for a in head]))
        # Workers that all hold the same rows have copies, not shards.
        self.shared = any(shard != shards[0] for shard in shards)
        self.rows, self.numbers = np.sum(
            [shard[:2] for shard in (shards if self.shared else shards[:1])], axis=0
        ).tolist()
        self.in_memory = self.loader is None and not self.shared
        self.like = args[self.places[0]] if self.places else None

    @property
    def is_long(self) -> bool:
        return self.rows > MAX_WHOLE_ROWS and self.numbers > MAX_WHOLE_NUMBERS

    @property
    def columns(self) -> int:
        return len(next(self._pieces(1), self.places))

    def sample(self, most: int | None = None) -> tuple[Any, ...]:
        """Arguments with all the rows, or with a random choice of about `most`."""
        if most is None and self.in_memory:
            return tuple(self.args)
        rng, kept = np.random.default_rng(0), []
        for piece in self._pieces():
            chosen = rng.random(len(piece[0])) < (most or self.rows) / self.rows
            kept.append([a[chosen] for a in piece])
        kept = [piece for each in self._gather(kept) for piece in each]
        if not kept:
            raise ScoreMatchingError("The batches have no rows. Pass the data to fit.")
        return self.fill([np.concatenate(parts) for parts in zip(*kept, strict=True)], tables=True)

    def fill(self, columns: Sequence[Any], tables: bool = False) -> tuple[Any, ...]:
        """The arguments, with other rows. With `tables`, DataFrames keep their columns' names."""
        args = list(self.args)
        if self.loader is not None:
            return (*args[: self.loader], *columns, *args[self.loader + 1 :])
        for place, values in zip(self.places, columns, strict=True):
            named = tables and isinstance(args[place], pd.DataFrame)
            args[place] = pd.DataFrame(values, columns=args[place].columns) if named else values
        return tuple(args)

    def total(self, function: Function, size: int) -> list[np.ndarray]:
        """Add up the arrays of ``function(columns, counts, first_row)`` over chunks of one size, and over workers.

        The rows that fill the last chunk count zero.
        """
        total, done = list[np.ndarray](), 0
        try:
            for columns in self._chunks(size):
                index = np.arange(size)
                found = function([a[index % len(a)] for a in columns], 1.0 * (index < len(columns[0])), done)
                total, done = [*map(np.add, found, total)] if total else list(found), done + len(columns[0])
            if done != self.own:
                raise ScoreMatchingError(f"The batches gave {self.own} rows and then {done}. They must repeat.")
            error = None
        except ScoreMatchingError as refusal:
            error = refusal
        # A worker that raised alone would leave the others waiting.
        totals, errors = zip(*self._gather((total, error)), strict=True)
        if error := next(filter(None, errors), None):
            raise error
        return [np.sum(parts, axis=0) for parts in zip(*filter(None, totals), strict=True)]

    def _gather(self, value: Any) -> list[Any]:
        return self.backend.gather(value) if self.shared else [value]

    def _chunks(self, size: int) -> Iterator[Columns]:
        waiting: list[Columns] = []
        for piece in self._pieces():
            waiting.append(piece)
            if sum(len(each[0]) for each in waiting) >= size:
                joined = [np.concatenate(parts) for parts in zip(*waiting, strict=True)]
                whole = len(joined[0]) // size * size
                yield from ([a[first : first + size] for a in joined] for first in range(0, whole, size))
                waiting = [[a[whole:] for a in joined]]
        if sum(len(each[0]) for each in waiting):
            yield [np.concatenate(parts) for parts in zip(*waiting, strict=True)]

    def _pieces(self, size: int = _READ) -> Iterator[Columns]:
        if self.loader is not None:
            for batch in self.args[self.loader]:
                yield [self.backend.numpy(a) for a in (batch if isinstance(batch, tuple | list) else [batch])]
            return
        arrays = [getattr(self.args[i], "iloc", self.args[i]) for i in self.places]
        for first in range(0, len(self.args[self.places[0]]) if self.places else 0, size):
            yield [self.backend.numpy(a[first : first + size]) for a in arrays]


def _is_loader(value: Any) -> bool:
    """Whether `value` is no array or plain container, and yields arrays or tuples of them."""
    if (
        not isinstance(value, Iterable)
        or isinstance(value, Mapping | Sequence)
        or callable(value)
        or hasattr(value, "shape")
    ):
        return False
    if isinstance(value, Iterator):
        raise ScoreMatchingError("The batches are read several times, so pass a DataLoader, not an iterator.")
    first = next(iter(value), None)
    if isinstance(first, Mapping):
        raise ScoreMatchingError("Each batch must be an array, or a tuple with an array for each argument.")
    return all(hasattr(part, "shape") for part in (first if isinstance(first, tuple | list) else [first]))
