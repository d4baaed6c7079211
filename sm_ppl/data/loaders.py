"""A loader's batches as arrays on disk, so that every pass sees the same rows in the same order."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd

from sm_ppl.backends import Backend
from sm_ppl.data.arguments import as_array
from sm_ppl.errors import ScoreMatchingError


class Spool:
    """One argument of a loader, in a nameless temporary file. Indexing it reads those rows."""

    def __init__(self, backend: Backend, loader: Iterable[Any], place: int, example: Any) -> None:
        self.backend, self.loader, self.place = backend, loader, place
        self.shape, self.dtype = (0, *example.shape[1:]), np.dtype(bool)
        self.names = example.columns if isinstance(example, pd.DataFrame) else None
        self.file = TemporaryFile(buffering=0)  # noqa: SIM115  It lives as long as this object.
        weakref.finalize(self, self.file.close)

    def __getitem__(self, index: slice | np.ndarray) -> Any:
        values = np.array(np.memmap(self.file, float, "r", shape=self.shape)[index], self.dtype)
        return values if self.names is None else pd.DataFrame(values, columns=self.names)

    def append(self, batch: Any) -> None:
        values = self._values(batch)
        self.file.seek(0, 2)
        values.astype(float).tofile(self.file)
        self.shape, self.dtype = (self.shape[0] + len(values), *self.shape[1:]), np.result_type(self.dtype, values)

    def require_fixed_order(self) -> None:
        first = 0
        for values in map(self._values, self.loader):
            if not np.array_equal(self[first : first + len(values)], values, equal_nan=True):
                raise ScoreMatchingError(
                    "clusters= labels the rows by position, but the batches come in another order each time. Turn "
                    "off the loader's shuffling."
                )
            first += len(values)

    def _values(self, batch: Any) -> np.ndarray:
        part = _parts(batch)[self.place]
        if self.names is not None and set(self.names) == set(part.columns):
            part = part[self.names]
        values = as_array(self.backend, part, "batch")
        if values is None or tuple(values.shape[1:]) != self.shape[1:] or not values.ndim:
            raise ScoreMatchingError(f"Each batch must hold numeric rows of shape {self.shape[1:]}, as the first does.")
        if self.names is not None and not self.names.equals(part.columns):
            raise ScoreMatchingError(f"A batch has the columns {list(part.columns)}, not {list(self.names)}.")
        return self.backend.numpy(values)


def spool(backend: Backend, loader: Iterable[Any]) -> list[Spool]:
    """Read a loader once. A batch that is a tuple fills several arguments."""
    spools: list[Spool] = []
    for batch in loader:
        spools = spools or [Spool(backend, loader, place, part) for place, part in enumerate(_parts(batch))]
        for each in spools:
            each.append(batch)
    if not spools or not spools[0].shape[0]:
        raise ScoreMatchingError("The batches have no rows. Pass the data to fit.")
    return spools


def is_loader(value: Any) -> bool:
    """Whether `value` is no array or plain container, and yields arrays or tuples of them."""
    container = isinstance(value, Mapping | Sequence | Set) or callable(value) or hasattr(value, "shape")
    if container or not isinstance(value, Iterable):
        return False
    if isinstance(value, Iterator):
        raise ScoreMatchingError("Pass batches that can be read again, such as a DataLoader, and not an iterator.")
    first = next(iter(value), ())
    if isinstance(first, Mapping):
        raise ScoreMatchingError("Each batch must be an array, or a tuple with an array for each argument.")
    return all(hasattr(part, "shape") for part in _parts(first))


def _parts(batch: Any) -> Sequence[Any]:
    return batch if isinstance(batch, tuple | list) else [batch]
