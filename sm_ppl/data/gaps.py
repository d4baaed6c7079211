"""Provisional values for missing cells. Estimates do not depend on them: they only start searches and chains."""

import numpy as np

_DONORS = 1000
_CHUNK = 2000


def hot_deck(x: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Fill each gap from the row that has that cell, and is nearest in the cells that both have."""
    rng, filled, incomplete = np.random.default_rng(0), np.where(seen, x, 0.0), np.flatnonzero(~seen.all(1))
    counts = np.maximum(seen.sum(0), 1)
    z = (filled - filled.sum(0) / counts) * seen
    z /= np.sqrt(np.square(z).sum(0) / counts) + 1e-300
    # Some rows for all columns, and the first that has each, however rare that is.
    donors = np.union1d(rng.permutation(len(x))[:_DONORS], seen.argmax(0))
    theirs, their_seen = z[donors], 1.0 * seen[donors]
    for rows in np.array_split(incomplete, 1 + len(incomplete) // _CHUNK):
        ours, our_seen = z[rows], 1.0 * seen[rows]
        squares = ours**2 @ their_seen.T - 2 * ours @ theirs.T + our_seen @ (theirs**2).T
        # The noise breaks ties, and the added cell puts a row that shares none at a typical distance.
        distances = (squares + 1 + rng.random(squares.shape) / 10) / (our_seen @ their_seen.T + 0.5)
        for column in range(x.shape[1]):
            lacking = ~seen[rows, column]
            nearest = np.where(seen[donors, column], distances[lacking], np.inf).argmin(1)
            filled[rows[lacking], column] = filled[donors[nearest], column]
    return filled
