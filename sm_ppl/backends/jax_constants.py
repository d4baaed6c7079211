"""Letting one NumPy array serve JAX in both precisions.

JAX remembers an array's conversion by the array alone. So a constant that the user's own inference has met in float32
has the wrong size in our float64 programs, and the reverse. There is no public way to clear that memory.
"""

import jax
import numpy as np
from jax._src import dtypes, lib, literals


def mend() -> None:
    """Remember a conversion for each precision, unless this JAX already does."""
    probe = np.zeros(1)
    with jax.enable_x64(False):
        narrow = dtypes.canonicalize_value(probe)
    with jax.enable_x64():
        if dtypes.canonicalize_value(probe) is not narrow:
            return
    remembered = [lib.weakref_lru_cache.weak_key_weak_value_cache(_convert) for _ in range(2)]
    dtypes.register_canonicalize_value_handler(np.ndarray, lambda array: remembered[jax.enable_x64.value](array))


def _convert(array: np.ndarray) -> np.ndarray:
    return literals.TypedNdArray(np.asarray(array, dtypes.canonicalize_dtype(array.dtype)))
