"""A torch function is traced only if its graph is right for every input, and JAX shares only equal programs."""

import numpy as np
import pytest
from helpers import assert_close

from sm_ppl.backends import Unsupported


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    from sm_ppl.backends.torch import Torch

    with Torch().float64():
        yield torch


def test_values_may_not_set_shapes_or_reach_python(torch):
    from sm_ppl.backends.torch_graph import trace

    kept = torch.zeros(3)

    class Outside(torch.autograd.Function):
        forward = staticmethod(lambda x: x * x)
        setup_context = staticmethod(lambda context, inputs, _: context.save_for_backward(*inputs))
        backward = staticmethod(lambda context, seed: seed * 2 * context.saved_tensors[0].tolist()[0])

    def through_a_view(w):
        buffer = torch.zeros(3)
        buffer[1:].copy_(w[1:])
        return w * buffer.tolist()[1]

    def swallowed(w):
        try:
            return w * float(w[0])
        except Exception:
            return w

    refused = {
        "shape": [
            lambda w: w * len(w[w > 1]),
            lambda w: w.nonzero().sum(),
            lambda w: torch.where(w > 0)[0],
            lambda w: w.unique(),
            lambda w: w.masked_select(w > 0),
            lambda w: w.repeat_interleave(w.long()),
            lambda w: w.long().bincount(),
            torch.func.grad(lambda w: w.sum() * len(w[w > 1])),
        ],
        "Python": [
            lambda w: w * w[0].item(),
            lambda w: w if w[0] > 0 else -w,
            lambda w: w * w.tolist()[0],
            lambda w: w * w.numpy().sum(),
            lambda w: w * np.asarray(w.detach()).sum(),
            lambda w: w * np.from_dlpack(w).sum(),
            lambda w: torch.tensor([w[0], w[1]]),
            lambda w: w.new_tensor((w[0], 1.0)),
            lambda w: torch.Tensor([w[0]]),
            lambda w: w[[w.argmax(), 0]],
            lambda w: w[: w.argmax()],
            lambda w: torch.arange(w.argmax()),
            lambda w: w.tensor_split(w.argmax()[None])[0],
            lambda w: w * torch.equal(w, kept),
            lambda w: w * torch.rand(()).item(),
            torch.func.grad(lambda w: w.sum() * w[0].item()),
            through_a_view,
            swallowed,
        ],
        "random": [
            lambda w: w + torch.randn(3),
            lambda w: w + torch.empty(3).uniform_(),
            lambda w: w + torch.empty_like(w).normal_(),
            lambda w: w + torch.empty(3).exponential_(),
            lambda w: torch.nn.functional.dropout(w),
            lambda w: w[torch.randperm(3)],
        ],
        "backward": [torch.func.grad(lambda w: Outside.apply(w).sum())],
        "outlives": [lambda w: kept.add_(w), lambda w: w.mul_(2)],
    }
    for reason, functions in refused.items():
        for function in functions:
            with pytest.raises(Unsupported, match=reason):
                trace(function, (torch.tensor([0.5, 1.5, 2.5]),))
                pytest.fail(f"Line {function.__code__.co_firstlineno} was traced.")


def test_constants_may(torch, rng):
    from sm_ppl.backends.torch_graph import Graph

    data, groups = torch.tensor([1.0, -1.0, 2.0]), torch.tensor([0, 1, 1])
    square = torch.tensor(rng.normal(size=(3, 3)), dtype=data.dtype)

    def function(w):
        torch.randn(3)  # As a param's unused starting value.
        sums = torch.zeros(int(groups.max()) + 1).index_add(0, groups, w)
        clipped = w.clone()
        clipped[w > 0] = 0.0
        chosen = w[data > 0] * len(groups.unique()) + w.masked_select(torch.ones_like(w).cumsum(0) > 1)
        clipped = clipped + (data @ square + torch.vmap(lambda row: row @ square)(square).sum(0)) * (w @ square)
        return sums + chosen, clipped * w.data[w.argsort()] * data.numpy().sum() * data.view(3), torch.zeros(2)

    first, *others = torch.tensor(rng.normal(size=(4, 3)))
    graph = Graph(function, (first,), function(first))
    for w in others:
        found = graph([w])
        torch.testing.assert_close(found, function(w))
        found[2].add_(1)


def test_a_graph_serves_only_its_kind_of_input_and_the_plan_says_why_not(torch):
    from sm_ppl.backends.torch import Torch
    from sm_ppl.backends.torch_graph import EAGER_CALLS

    backend, rng, x = Torch(), np.random.default_rng(0), torch.ones(2, 2)
    compiled = backend.compile(lambda v: v["a"].to(torch.result_type(v["a"], v["b"])).reshape(-1) - v["b"].sum())
    noisy = backend.compile(lambda x: x + rng.normal())
    for _ in range(EAGER_CALLS):
        compiled({"a": x, "b": x}), noisy(x)
    assert (backend.route_of(compiled), backend.route_of(noisy)) == ("trace", "eager")
    assert "proved" in str(backend.plan) and "two results" in str(backend.plan)
    for v in ({"b": x, "a": 3 * x}, {"a": x.long(), "b": x.long()}, {"a": x.cumsum(0).T, "b": x}):
        torch.testing.assert_close(compiled(v), compiled.function(v))


def test_vmap_loops_only_where_it_cannot_batch(torch):
    from sm_ppl.backends.torch import Torch

    backend, x, calls = Torch(), torch.tensor([[1.0, -2.0], [-3.0, 4.0]]), []
    for function in (
        lambda row: row if row[0] > 0 else -row,
        lambda row: row[row > 0].sum(),
        lambda row: row * row.tolist()[0],
        lambda row: row * row.numpy().sum(),
        lambda row: torch.zeros(2).add_(row),
        lambda row: torch.add(row, 1, out=torch.zeros(2)),
        lambda row: row * torch.equal(row, x[0]),
    ):
        assert_close(backend.vmap(function)(x), torch.stack([function(row) for row in x]))
    assert "item by item" in str(backend.plan)
    with pytest.raises(RuntimeError, match="size"):
        backend.vmap(lambda row: calls.append(1) or row + torch.ones(3))(x)
    assert len(calls) == 1


def test_programs_that_differ_share_no_executable():
    jax = pytest.importorskip("jax")
    from sm_ppl.backends.jax_cache import Shared, _executable

    def with_slope(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return function

    def with_key(seed):
        key = jax.random.key(seed)
        return jax.jit(lambda x: x + jax.random.key_data(key)[1])

    x, tables = np.ones((), np.float32), [np.array([1, n], np.float32) for n in (2, 3)]
    for pair in (
        [lambda x, zero=zero: jax.numpy.reciprocal(x * zero) for zero in (0.0, -0.0)],
        [jax.jit(lambda x, table=table: x * table) for table in tables],
        [lambda x, n=n: jax.pure_callback(lambda y: y * n, jax.ShapeDtypeStruct((), x.dtype), x) for n in (2, 3)],
        [with_key(seed) for seed in (0, 1)],
    ):
        for function in pair:
            assert_close(Shared(function)(x), function(x))
    for slope in (2.0, 3.0):
        compiled = Shared(with_slope(slope))
        assert compiled(x) == 1 and jax.grad(compiled)(x) == slope
    Shared(lambda x: x * tables[0])(x)
    before = _executable.cache_info().misses
    assert_close(Shared(lambda x: x * tables[1])(x), tables[1])
    assert _executable.cache_info().misses == before
