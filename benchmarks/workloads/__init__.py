"""What speed.py times. A workload takes a `Library` and whether to run our side, and gives a `Measured`.

Only public names are used. Each side runs in a process of its own, so a first call pays for its compilation.
"""

import time
from importlib import import_module
from typing import NamedTuple

import numpy as np


class Measured(NamedTuple):
    """The two sides agree if their `answer` differs by less than the larger `tolerance` in every entry."""

    value: float
    unit: str
    answer: np.ndarray
    tolerance: np.ndarray


class Library:
    """One host, with the names that its models need."""

    def __init__(self, name):
        self.name, self.is_pyro = name, name == "pyro"
        self.host, self.dist, self.sm = (
            import_module(each.format(name)) for each in ("{}", "{}.distributions", "sm_ppl.{}")
        )
        self.xp = import_module("torch" if self.is_pyro else "jax.numpy")
        self.sample, self.plate, self.param = self.host.sample, self.host.plate, self.host.param

    def normal(self, name, scale, *shape):
        return self.sample(name, self.dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))

    def float64(self):
        self.xp.set_default_dtype(self.xp.float64) if self.is_pyro else self.host.enable_x64()


def timed(function):
    """The seconds of one call, and its result."""
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def median_seconds(function, warm_up=1, least=2.0):
    for _ in range(warm_up):
        function()
    times, end = [], time.perf_counter() + least
    while len(times) < 3 or time.perf_counter() < end:
        times.append(timed(function)[0])
    return float(np.median(times))
