"""Each operation that is replayed in JAX gives what eager torch gives, or is refused."""

import numpy as np
import pytest

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten  # noqa: E402

from sm_ppl.backends import Nuts, Unsupported, torch_replay  # noqa: E402
from sm_ppl.backends.torch import Torch  # noqa: E402
from sm_ppl.backends.torch_graph import _BINDINGS, EAGER_CALLS, trace  # noqa: E402
from sm_ppl.backends.torch_loops import replayed_nuts  # noqa: E402
from sm_ppl.backends.torch_rules import RULES  # noqa: E402
from sm_ppl.pyro.host import HOST  # noqa: E402
from sm_ppl.shortcuts import Failed, Shortcut  # noqa: E402

aten, inf, nan = torch.ops.aten, np.inf, np.nan


def make_cases():
    """Calls of ATen's operations, as (overload, args, kwargs)."""
    rng, cases = np.random.default_rng(0), []

    def real(*shape):
        return torch.tensor(rng.normal(0, 2, shape))

    def whole(*shape, low=-4, high=5):
        return torch.tensor(rng.integers(low, high, shape))

    def add(names, *args, **kwargs):
        for name, _, overload in (each.partition(".") for each in names.split()):
            cases.append((getattr(getattr(aten, name), overload or "default"), args, kwargs))

    edges = torch.tensor([0, -0.0, 1, -1, -2, 0.5, 2.5, 30, -30, inf, -inf, nan, *rng.normal(0, 2, 6)])
    column, x, y, cube, number = edges[:, None], real(3, 4), real(3, 4), real(2, 3, 4), real()
    counts, flags, mask = whole(3, 4), whole(3, 4) > 0, whole(4) > 0
    rough = torch.tensor([[1, nan, 2, nan], [-inf, -inf, -inf, -inf], [0, inf, 3, 3], [0, -2, 0, 1.5]]).double()

    smooth = "acos asin asinh atan cos cosh exp expm1 log log1p log2 reciprocal rsqrt sin sinh sqrt tan tanh erf "
    smooth += "erfc i0 "
    smooth += "lgamma digamma sigmoid"
    exact = "abs ceil floor round neg sign sgn relu isnan logical_not"
    add(f"{smooth} {exact} silu softplus log_sigmoid_forward", edges)
    add(f"{smooth} {exact}", counts.int())
    add("softplus", edges, -0.5, 3.0)
    add("softplus_backward", real(18), edges, 2.0, 3.0)
    add("sigmoid_backward tanh_backward silu_backward", column, edges)
    add("log_sigmoid_backward", x, y, (-y.abs()).exp())
    for order in (0, 1, 2):
        add("polygamma", order, torch.cat([x.ravel(), edges[[2, 5, 7, 11]]]))

    binary = "add.Tensor sub.Tensor rsub.Tensor mul.Tensor div.Tensor maximum minimum atan2 xlogy.Tensor "
    binary += "clamp_min.Tensor clamp_max.Tensor logical_and logical_or "
    binary += "eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor"
    add(f"{binary} logaddexp pow.Tensor_Tensor remainder.Tensor", column, edges)
    add(f"{binary} remainder.Tensor", counts, whole(4, low=1).int() * -1)
    add("add.Tensor mul.Tensor maximum bitwise_and.Tensor bitwise_or.Tensor", flags, mask)
    add("mul.Tensor div.Tensor pow.Tensor_Tensor eq.Tensor", counts, x.float())
    add("eq.Tensor gt.Tensor", torch.tensor([0.1, 0.2], dtype=torch.float32), torch.tensor(0.1))
    add("add.Tensor sub.Tensor rsub.Tensor", x, counts, alpha=-1.5)
    add("add.Scalar sub.Scalar rsub.Scalar", counts, 2.5, 3)
    scalar = "add.Tensor mul.Scalar div.Scalar remainder.Scalar xlogy.Scalar_Other clamp_min clamp_max "
    scalar += "eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar"
    add(scalar, edges, 2.5)
    add(scalar, counts, -2)
    add("pow.Scalar remainder.Scalar_Tensor xlogy.Scalar_Self", 2.5, edges)
    for exponent in (0, 1, 2, 3.0, -1, -2.0, 0.5, -0.5, 1.7, 1e10, inf):
        add("pow.Tensor_Scalar", edges, exponent)
    add("pow.Tensor_Scalar", counts, 3)
    add("pow.Tensor_Scalar", counts, -1.0)
    add("bitwise_and.Scalar bitwise_or.Scalar", counts, 6)
    add("bitwise_and.Scalar_Tensor bitwise_or.Scalar_Tensor", 6, counts)
    add("bitwise_not", flags), add("bitwise_not", counts)
    for low, high in [(None, 1), (-0.5, None), (2, 1)]:
        add("clamp", edges, low, high), add("clamp", counts, low, high)
    add("clamp.Tensor", edges, column, real(18))
    add("where.self", mask, counts, x.float())
    add("masked_fill.Scalar", counts, mask, 2.7), add("masked_fill.Tensor", x, mask, number)

    for values in (rough, counts.int(), flags):
        add("sum prod max min any all", values)
        add("sum.dim_IntList amax amin any.dims all.dims", values, [-1], True)
        add("sum.dim_IntList amax any.dims all.dims", values, [])
        add("prod.dim_int max.dim min.dim any.dim all.dim cumsum cumprod", values, -1)
    add("max.dim min.dim argmax", rough, 0, True), add("argmax", cube)
    add("sum.dim_IntList mean.dim amax logsumexp", cube, [0, -1])
    add("sum.dim_IntList mean.dim logsumexp", number, [0])
    add("logsumexp mean.dim", rough, [1], True), add("logsumexp", counts, [0])
    add("sum prod", x, dtype=torch.int64), add("mean", counts, dtype=torch.float64)
    add("cumsum cumprod prod.dim_int", x, 0, dtype=torch.int32)
    add("sum.dim_IntList mean.dim", x.float(), None, dtype=torch.float64)
    for order in (2, 1, 0, inf, -inf, -1, 0.5, 3.5):
        add("linalg_vector_norm", rough, order, [-1], True)
    add("linalg_vector_norm", cube.float(), dtype=torch.float64)
    add("_softmax _log_softmax", rough, -1, False)
    add("_softmax_backward_data _log_softmax_backward_data", x, y, -2, torch.float64)

    square, spread = real(2, 3, 3), real(2, 3, 5)
    for each in (real, whole):
        add("mm", each(3, 4), each(4, 2)), add("bmm", each(2, 3, 4), each(2, 4, 2))
        add("mv", each(3, 4), each(4)), add("dot", each(4), each(4))
    add("addmm", real(3), x, y.T), add("addmm", real(3), x, y.T, beta=0.5, alpha=-2)
    add("addmm", torch.full((3,), nan), x, y.T, beta=0)
    add("linalg_solve_triangular", square, x, upper=True)
    add("linalg_solve_triangular", square[0], cube.mT, upper=False, left=False, unitriangular=True)
    add("linalg_cholesky_ex", spread @ spread.mT + square.triu(1))
    add("linalg_cholesky_ex", spread @ spread.mT + square.tril(-1), upper=True)

    add("view _unsafe_view", cube, [4, -1]), add("unsqueeze", x, -2), add("expand", x[:, None], [2, -1, 5, 4])
    add("squeeze", x[None]), add("squeeze.dim", x[None], -3), add("squeeze.dims", x[None], [0, 1])
    add("clone", x.T, memory_format=torch.contiguous_format)
    for dtype in (torch.int64, torch.bool, torch.float32):
        add("_to_copy", x, dtype=dtype)
    add("copy", counts, real(4)), add("fill.Scalar", counts, 2.5), add("fill.Tensor", x, number)
    add("t", x), add("transpose.int", cube, -1, 0), add("permute", cube, [-1, 0, 1]), add("flip", cube, [0, -1])
    add("roll", cube, [5]), add("roll", cube, [1, -2], [0, -1])
    add("tril triu", rough), add("tril triu", cube, -1), add("diag_embed", rough)
    add("diagonal", rough), add("diagonal", cube, -1, -1, 1)
    add("diagonal_scatter", cube, real(2, 2), 1, -1, 1), add("diagonal_backward", real(3, 2), [2, 3, 4], 1, 0, -1)
    add("constant_pad_nd", cube, [1, -1, 0, 2], 1.5), add("constant_pad_nd", counts, [2, 0])
    add("cat", [x, real(0), counts], -1), add("stack", [x.float(), counts], -2), add("unbind.int", cube, -2)
    add("select.int", cube, -2, -1), add("select_scatter", cube, real(2, 4), -2, -1)
    add("select_backward", real(2, 4), [2, 3, 4], -2, -1)
    add("slice.Tensor", cube), add("slice.Tensor", cube, -1, -3, 2**63 - 1, 2)
    add("slice_scatter", cube, real(2, 3, 2), -1, -3, None, 2)
    add("slice_backward", real(2, 3, 2), [2, 3, 4], -1, 1, 2**63 - 1, 2)
    repeats, distinct = whole(5, low=0, high=2), torch.tensor(rng.permutation(4)[None, :3])
    for indices in ([repeats - 2], [None, repeats[:, None], repeats], [repeats, None, repeats[0]]):
        add("index.Tensor", cube, indices), add("index_put", cube, indices, number, True)
    add("index_put", x, [None, distinct[0]], real(3, 1))
    add("index_select", cube, -1, repeats), add("index_select", cube, 1, repeats[0])
    add("index_add", x, -1, repeats, real(3, 5), alpha=2.5)
    add("gather", x, -1, whole(2, 6, low=0, high=4))
    add("scatter.src", x, -1, distinct, y), add("scatter.value", counts, 1, distinct, 2.5)
    add("scatter_add", x, 0, whole(3, 2, low=0, high=2), y)
    return cases


def make_refusals():
    x, index = torch.ones(2, 2), torch.zeros(1, 1, dtype=torch.int64)
    return [
        (aten.div.Tensor_mode, (x, x), {"rounding_mode": "floor"}),
        (aten.div.Scalar_mode, (x, 2), {"rounding_mode": "trunc"}),
        (aten.round.decimals, (x,), {"decimals": 1}),
        (aten.view.dtype, (x, torch.int64), {}),
        (aten.scatter.reduce, (x, 0, index, x), {"reduce": "add"}),
        (aten.scatter.value_reduce, (x, 0, index, 2.0), {"reduce": "multiply"}),
        (aten.pow.Tensor_Tensor, (index, index), {}),
        (aten.diag_embed.default, (x, 1), {}),
        (aten.mm.default, (x * 1j, x * 1j), {}),
        (aten.abs.default, (x * 1j,), {}),
        (aten.add.Tensor, (x.bfloat16(), 1), {}),
        (aten.index_put.default, (x, [x > 0], x.ravel()), {}),
        (aten.index_copy.default, (x, 0, index[0], x[:1]), {}),
    ]


@pytest.fixture(autouse=True)
def float64():
    with HOST.isolated(), jax.enable_x64():
        yield


def as_graph(op, args, kwargs):
    """The graph of one operation, whose tensors are all inputs, and those tensors."""
    graph, inputs = torch.fx.Graph(), []

    def placeholder(tensor):
        inputs.append(tensor)
        node = graph.placeholder(f"input{len(inputs)}")
        node.meta["val"] = tensor
        return node

    node = graph.call_function(op, tree_map_only(torch.Tensor, placeholder, args), kwargs)
    node.meta["val"] = op(*args, **kwargs)
    graph.output([node])
    return torch.fx.GraphModule({}, graph), inputs


def differs(found, expected):
    found, expected = np.asarray(found), expected.numpy()
    tolerance = 1e-5 if expected.dtype == np.float32 else 1e-8
    alike = found.dtype == expected.dtype and found.shape == expected.shape
    return not (alike and np.allclose(found, expected, tolerance, 1e-12, equal_nan=True))


def test_every_overload_of_every_rule_has_a_case():
    def is_traceable(op):
        known = torch._C._dispatch_has_kernel(op.name())
        decomposed = known and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        on_cpu = "out_dtype" not in str(op._schema)
        return known and on_cpu and not decomposed and not op._schema.is_mutable

    packets = [getattr(aten, name) for name in RULES]
    overloads = {getattr(packet, each) for packet in packets for each in packet.overloads()}
    cases = make_cases()
    assert not set(filter(is_traceable, overloads)) - {case[0] for case in cases + make_refusals()}
    assert set(RULES) == {case[0]._opname for case in cases}


def test_each_rule_gives_what_torch_gives():
    cases = make_cases()
    graphs = [as_graph(*case) for case in cases]
    inputs, layout = tree_flatten([tensors for _, tensors in graphs])

    def everything(*arrays):
        return [
            torch_replay._run(graph, *own)
            for (graph, _), own in zip(graphs, tree_unflatten(arrays, layout), strict=True)
        ]

    # One program, since compiling is nearly all of the cost.
    results = jax.jit(everything, compiler_options={"xla_backend_optimization_level": 0})(*(x.numpy() for x in inputs))
    wrong = [
        (op, args, kwargs, found)
        for (op, args, kwargs), found in zip(cases, results, strict=True)
        if any(map(differs, tree_leaves(found), tree_leaves(op(*args, **kwargs))))
    ]
    assert not wrong


def test_what_has_no_rule_is_refused():
    for case in make_refusals():
        with pytest.raises(Unsupported):
            torch_replay.translate(as_graph(*case)[0])


def test_pythons_bindings_are_their_operations():
    for op, args, kwargs in make_cases() + make_refusals():
        if binding := _BINDINGS.get(op):
            expected = op(*args, **kwargs)
            torch.testing.assert_close(binding(*args, **kwargs), expected, rtol=0, atol=0, equal_nan=True)


def test_common_densities_translate_with_their_gradients(rng):
    dist, index, functional = torch.distributions, torch.tensor([0, 2, 2]), torch.nn.functional
    mask, backend = torch.tensor([True, False, True, True]), Torch()

    def written(z):
        matrix = torch.zeros(2, 2)
        matrix[0], matrix[1, 1] = z[:2], z[3]
        matrix.diagonal().add_(1)
        return matrix

    def normal(z):
        root = z.reshape(2, 2)
        return dist.MultivariateNormal(z[:2], root @ root.T + torch.eye(2)).log_prob(z[2:])

    functions = [
        lambda z: z[index] * z.flip(0)[1:] + z.gather(0, index) + z.roll(1)[:3].cumsum(0) + z[mask],
        lambda z: torch.stack(z.unbind()).reshape(2, 2).T.tril() @ torch.cat([z[:1], z[3:]]),
        lambda z: functional.softplus(z) * z.tanh() + z.sigmoid() + z.clamp(min=0).square() + functional.silu(z),
        lambda z: z.norm() + z.logsumexp(0) + torch.atan2(z[0], z[1]) + torch.linalg.vector_norm(z, inf),
        lambda z: dist.Gamma(z[0].exp(), z[1].exp()).log_prob(z[2:].exp()),
        lambda z: dist.StudentT(z[0].exp(), z[1], z[2].exp()).log_prob(z[3]),
        lambda z: dist.biject_to(dist.constraints.simplex)(z).log(),
        lambda z: z.log_softmax(0) + z.softmax(0) * functional.logsigmoid(z) + torch.diag(z) @ z,
        lambda z: dist.biject_to(dist.constraints.unit_interval).log_abs_det_jacobian(z, z),
        written,
        normal,
    ]
    both = backend.value_and_grad(lambda z: sum(backend.evaluate(each, z).sum() for each in functions))
    first, other = torch.tensor(rng.normal(size=(2, 4)))
    found = torch_replay.on_numpy(torch_replay.translate(trace(both, (first,))))(other.numpy())
    assert not any(map(differs, found, both(other)))


@pytest.fixture
def wrong_far_out(monkeypatch):
    monkeypatch.setitem(RULES, "tanh", lambda x: jax.numpy.tanh(x) * (1 + 0.1 * (abs(x) > 2)))


def test_nuts_is_verified_where_its_chains_went(wrong_far_out):
    backend = Torch()
    both = backend.value_and_grad(lambda z: (z.tanh() - (z - 6) ** 2).sum())
    arguments = backend, both, np.zeros((1, 1)), Nuts(100, 100, 0.8, 0), lambda *_: None
    with pytest.raises(Failed):
        replayed_nuts(*arguments)
    assert backend.plan.run(lambda: replayed_nuts(*arguments)) is None
    assert "differed" in backend.plan.dropped[Shortcut.REPLAY]


def test_a_loop_that_goes_wrong_late_is_run_again(wrong_far_out):
    def step(state, item, fixed):
        return state + item[0], state.tanh()

    backend = Torch("jax")
    backend.plan.note("Earlier work", "kept")
    loop, state, moves = backend.scan(step), torch.zeros(1), torch.full((EAGER_CALLS, 1), 1 / EAGER_CALLS)
    routes = []
    for _ in range(4):
        expected = (state + moves.cumsum(0) - moves).tanh()
        state, outputs = loop(state, (moves,), ())
        torch.testing.assert_close(outputs, expected)
        routes.append(loop.route)
    assert routes == ["trace", "jax", "trace", "trace"]
    assert "dropped" in str(backend.plan) and "kept" in str(backend.plan)
