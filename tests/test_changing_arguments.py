"""A loss that was prepared on some data never answers for other data."""

from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import Library, assert_close, no_guide

from sm_ppl import ScoreMatchingError
from sm_ppl.data.arguments import Arguments
from sm_ppl.data.snapshot import Snapshot

X = np.random.default_rng(0).normal(size=200)


@dataclass(slots=True)
class Slotted:
    x: object


class Pair(NamedTuple):
    x: object
    name: str


class Lazy:
    def __init__(self, x):
        self.x, self.itself = x, self

    @cached_property
    def mean(self):
        return self.x.mean()


HOLDERS = [
    lambda x: x,
    lambda x: pd.DataFrame({"x": x, "name": "a"}, copy=False),
    lambda x: pl.DataFrame({"x": x, "name": "a"}),
    lambda x: pd.DataFrame({"x": x}).to_xarray(),
    lambda x: {"deep": [{"x": x}, None]},
    lambda x: {"setting": (1, float(x[-2]))},
    lambda x: SimpleNamespace(inner=Slotted(x)),
    lambda x: Pair(x, "a"),
    lambda x: lambda: x,
    lambda x: partial(np.add, x),
    lambda x: ["a" if x[-2] < 5 else "b"],
    Lazy,
]


def comparison(lib, first, rows=()):
    def read(*args, **kwargs):
        return Arguments.take(backend, no_guide, args, kwargs, ())

    backend = lib.sm.Unnormalized.backend
    snapshot = Snapshot(backend, no_guide, read(*first[0], **first[1]), rows)
    return lambda *args, **kwargs: all(snapshot.agreement(read(*args, **kwargs)).values())


@pytest.mark.parametrize("hold", HOLDERS)
def test_one_changed_value_is_noticed_wherever_it_lies(lib, hold):
    x = np.r_[np.nan, np.linspace(0, 1, 50_000)]
    first = hold(x)
    same = comparison(lib, ((), {"data": first}))
    getattr(first, "mean", None)
    assert same(data=first) and same(data=hold(x.copy()))
    x[-2] = 7
    assert not same(data=hold(x))


def test_rounding_is_no_change_but_a_small_change_is(lib):
    assert comparison(lib, ((X,), {}))(lib.array(X)) and comparison(lib, ((lib.array(X),), {}))(X)
    assert not comparison(lib, ((1e9 + X,), {}))(1e9 - X)


def test_with_batches_only_the_rows_may_change(lib):
    same = comparison(lib, ((X, 200, 1.0, None), {"knots": X[:3]}), {200})
    assert same(X[:50], 50, 4.0, np.arange(50), knots=X[:3]) and same(X[::-1], 200, 1.0, None, knots=X[:3])
    assert not same(X[:50], 200, 3.0, None, knots=X[:3])
    assert not same(X[:50], 200, 1.0, None, knots=X[1:4])
    assert not same(X[:50] + 1, 200, 1.0, None, knots=X[:3])
    assert not same(X + 1, 200, 1.0, None, knots=X[:3])


@pytest.mark.parametrize("form", ["plain", "traced"])
def test_a_batch_is_made_of_whole_rows(rng, form):
    jax, lib = pytest.importorskip("jax"), Library("numpyro")
    design, counts, index = rng.normal(size=(200, 2)), rng.poisson(2, 200), rng.permutation(200)
    read = partial(Arguments.take, lib.sm.Unnormalized.backend, no_guide, kwargs={}, second_form=())
    snapshot = Snapshot(lib.sm.Unnormalized.backend, no_guide, read((design, counts)), {200})

    def same(*args):
        return prod(snapshot.agreement(read(args)).values())

    same = jax.jit(same) if form == "traced" else same
    for rows in (index, index[:50]):
        assert same(design[rows], counts[rows]) and same(design[rows].astype("f4"), 1.0 * counts[rows])
        assert not same(design[rows], counts[rows] + 25)
        assert not same(design[rows], counts[rows[::-1]])
        assert not same(design[rows, ::-1], counts[rows])
    assert not comparison(lib, ((1.7e9 + X / 10,), {}), {200})(1.7e9 + X[:50] / 10 + 50)


def evaluator(lib, model, guide, loss):
    if lib.is_pyro:
        return partial(loss.loss, model, guide)
    return lambda *args, **kwargs: loss.loss(lib.key(), {}, model, guide, *args, **kwargs)


def located(lib):
    def model(x, shift=0.0):
        lib.observe(lib.gaussian(lib.normal("loc", 10) + shift, 1.0), x)

    def guide(*args, **kwargs):
        lib.sample("loc", lib.dist.Delta(lib.array(0.5)))

    return model, guide


@pytest.mark.parametrize("options", [{}, {"calibration": "temperature"}, {"full_args": (X,)}])
def test_svi_refuses_other_rows_and_keywords(one, options):
    evaluate, x = evaluator(one, *located(one), one.sm.ScoreMatchingLoss(**options)), X.copy()
    assert evaluate(x, shift=1.0) == evaluate(X, shift=1.0)
    with pytest.raises(ScoreMatchingError, match=r"in shift.*full_args"):
        evaluate(x, shift=2.0)
    x[7] += 1
    with pytest.raises(ScoreMatchingError, match=r"in x.*full_args"):
        evaluate(x, shift=1.0)


def test_params_alone_take_like_batches_with_their_columns_aligned(lib, rng):
    def model(x, upper=50.0):
        loc, support = lib.param("loc", [0, 3]), lib.constraints.interval(-50.0, upper)
        lib.observe(lib.sm.Unnormalized(lambda y: -((y - loc) ** 2).sum(-1), support=support, event_shape=2), x)

    evaluate = evaluator(lib, model, no_guide, lib.sm.ScoreMatchingLoss())
    first, second = (pd.DataFrame(rng.normal([0, 3], 1, (100, 2)), columns=["a", "b"]) for _ in range(2))
    assert evaluate(first) != evaluate(second) == evaluate(second[["b", "a"]])
    for args in [(second * [1, 0.01],), (second + 20,), (second, 9.0)]:
        with pytest.raises(ScoreMatchingError, match="full_args"):
            evaluate(*args)


def test_traced_arguments_are_checked_at_run_time():
    jax = pytest.importorskip("jax")
    lib = Library("numpyro")
    model, _ = located(lib)
    matched = lib.sm.score_matched(lambda data: model(data["x"], data["shift"][0]), {"x": X, "shift": (1.0, 2.0)})

    def energy(loc, data):
        return lib.infer.util.potential_energy(matched, (data,), {}, {"loc": loc})

    slope, data = jax.jit(jax.grad(energy)), {"x": X, "shift": (1.0, 2.0)}
    assert_close(slope(0.5, data), 0.5 / 100 + 200 * (1.5 - X.mean()), rtol=1e-3)
    for other in ({**data, "x": np.r_[X[:-1], 9]}, {**data, "shift": (3.0, 2.0)}):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="score_matched again"):
            slope(0.5, other).block_until_ready()


def test_traced_batches_are_checked_against_full_args():
    jax = pytest.importorskip("jax")
    lib = Library("numpyro")
    evaluate = jax.jit(evaluator(lib, *located(lib), lib.sm.ScoreMatchingLoss(full_args=(X,))))
    assert evaluate(X[:50]) == evaluate(X[::-1])
    for other in (X[:50] + 1, X + 1):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="full_args"):
            evaluate(other).block_until_ready()


def test_observations_that_are_no_argument_may_not_change(lib, rng):
    held = {"x": lib.array(rng.normal(size=100))}

    def model():
        lib.observe(lib.gaussian(lib.normal("t", 1), 1.0), held["x"])

    guide, loss = lib.guides.AutoDelta(model), lib.sm.ScoreMatchingLoss()
    assert_close(*lib.svi(model, guide, loss, steps=100).values(), held["x"].mean(), atol=0.01)
    held["x"] = held["x"] + 1
    with pytest.raises(ScoreMatchingError, match="observes other data"):
        lib.svi(model, guide, loss, steps=1)
