"""Random numbers for kernels, made where the chains are."""

from typing import Any

import numpy as np

from sm_ppl.backends import Array, Backend


class DeviceGenerator:
    """What kernels ask of NumPy's generator, from the framework's own. `rng` seeds each array."""

    def __init__(self, backend: Backend, rng: np.random.Generator) -> None:
        self.backend, self.integers = backend, rng.integers

    def random(self, shape: tuple[int, ...]) -> Array:
        return self.backend.noise("uniform", shape, int(self.integers(2**62)))

    def uniform(self, low: float, high: float, shape: tuple[int, ...]) -> Array:
        return low + (high - low) * self.random(shape)

    def standard_normal(self, shape: tuple[int, ...], dtype: Any = None) -> Array:
        return self.backend.noise("normal", shape, int(self.integers(2**62)))


def noise_source(backend: Backend, rng: np.random.Generator) -> Any:
    """On a CPU NumPy's own is the faster, and compiles nothing."""
    return rng if backend.on_cpu else DeviceGenerator(backend, rng)
