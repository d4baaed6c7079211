"""Each rule of the forward Laplacians gives what automatic differentiation gives, or is refused."""

from importlib import import_module

import numpy as np
import pytest
from helpers import assert_close

from sm_ppl.backends import Unsupported

ROWS = WIDTH = 4
"""Equal, so that no rule can tell rows from columns by their number."""


def squashed(xp, function):
    """One value for each row, with curvature before and after the operation."""

    def energy(x):
        result = xp.sin(function(xp.exp(xp.sin(x)) / 2))
        return result.reshape(ROWS, -1).sum(1)

    return energy


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with import_module("sm_ppl.backends.torch").Torch().float64():
        yield torch


def test_torchs_rules(torch, rng, monkeypatch):
    rules, nn = import_module("sm_ppl.backends.torch_laplacian"), torch.nn.functional

    def real(*shape):
        return torch.tensor(rng.normal(size=shape))

    x, roots, matrix, vector, kernel = real(ROWS, WIDTH), real(WIDTH), real(4, 4), real(4), real(4, 1, 2, 2)
    methods = "sigmoid tanh exp expm1 log log1p sin cos cosh sinh atan erf sqrt rsqrt square reciprocal neg clone"
    cases = [
        *(getattr(torch, name) for name in methods.split()),
        *(getattr(nn, name) for name in ("softplus", "silu", "gelu", "elu", "celu", "mish", "logsigmoid")),
        lambda y: nn.softplus(y, beta=2, threshold=1) + nn.gelu(y, approximate="tanh") - nn.elu(y - 1, alpha=0.3),
        lambda y: y**3 + y.pow(vector) + torch.pow(y, exponent=1) + 2 / y,
        lambda y: (2 - y) * y[:, :1] - matrix * y + y[:, :1] * vector,
        lambda y: nn.linear(y, matrix, vector) + nn.linear(y, weight=matrix, bias=vector) + y @ matrix,
        lambda y: nn.linear(y[:, :1] + vector, matrix) + nn.linear(y[:, None] / matrix[None], matrix).sum(1),
        lambda y: y.reshape(4, 2, 2) @ vector[:2] + (y @ vector)[:, None],
        lambda y: nn.conv1d(y[:, None], kernel[:, :, 0], vector, 2, 1),
        lambda y: nn.avg_pool2d(nn.conv2d(y.view(-1, 1, 2, 2), kernel, bias=vector, padding=1), 2, ceil_mode=True),
        lambda y: y.unflatten(1, (2, 2)).transpose(-1, 1).contiguous().permute(0, 2, 1).flatten(1),
        lambda y: (
            y.unsqueeze(-1).mean(dim=(1, -1), keepdim=True).squeeze(1) + y.sum(-1, True) * y.sum(axis=1, keepdims=True)
        ),
        lambda y: y[:, 1:3] + y[..., ::2] + y[:, [3, 3]] + y[:, None, 0] + y[:, vector.argsort()[:2]],
        lambda y: nn.dropout(y, training=False).to(torch.float64) + torch.ones_like(y) + vector.to(y),
    ]
    used, unary = set(), rules._unary
    monkeypatch.setattr(rules, "_unary", lambda f, name, *rest: used.add(name) or unary(f, name, *rest))
    energies = [squashed(torch, case) for case in cases] + [lambda y: nn.linear(y / 2 - 1, matrix).tanh().sum(1)]
    for energy in energies:
        gradient, laplacian = rules.laplacian(energy, x, roots)
        y = x.clone().requires_grad_()
        [score] = torch.autograd.grad(energy(y).sum(), y, create_graph=True)
        bends = [torch.autograd.grad(score[:, j].sum(), y, retain_graph=True)[0][:, j] for j in range(WIDTH)]
        assert_close(gradient, score * roots, 1e-9, 1e-12)
        assert_close(laplacian, torch.stack(bends, 1) @ roots**2, 1e-9, 1e-12)
    assert used == {*rules.ELEMENTWISE, *rules.RESHAPES, *rules.LINEAR}


def test_what_torchs_rules_refuse(torch, rng):
    laplacian, nn = import_module("sm_ppl.backends.torch_laplacian").laplacian, torch.nn.functional
    x, matrix = torch.tensor(rng.normal(size=(2, ROWS, WIDTH)))
    order = torch.tensor([1, 0, 3, 2])

    def written(y):
        buffer = torch.zeros(4, 4)
        buffer[:, 0] = y[:, 0]
        return y + buffer

    for case in [
        lambda y: y[:, :1] ** matrix[0],
        lambda y: y**y,
        lambda y: 2**y,
        lambda y: y / y.exp(),
        lambda y: y / matrix[:, :, None],
        lambda y: y - y.mean(0),
        lambda y: y.sum(-2),
        lambda y: y - y.sum(),
        lambda y: y + y[:, 0],
        lambda y: y.transpose(0, 1),
        lambda y: y.permute(1, 0),
        lambda y: y.T,
        lambda y: y[order],
        lambda y: y[0],
        lambda y: y[:, 0][..., order],
        lambda y: y[:, None, :, None][:, order * 0, :, 0],
        lambda y: y.reshape(2, 8).reshape(4, 4),
        lambda y: matrix @ y,
        lambda y: y[:, 0] @ matrix,
        lambda y: y @ matrix.expand(4, 4, 4),
        lambda y: nn.linear(y[:, 0], matrix),
        lambda y: nn.linear(y, y),
        lambda y: nn.conv1d(y, matrix[:, :, None]),
        lambda y: nn.dropout(y, training=True),
        lambda y: torch.dropout(y, 0.5, True),
        lambda y: y.div(0.3, rounding_mode="floor"),
        lambda y: torch.add(y, y, alpha=2),
        lambda y: y.to(torch.int64) * y,
        lambda y: y.sum(1, dtype=torch.int64) * 1.0,
        lambda y: (y * 1j).exp().real,
        lambda y: nn.silu(y, inplace=True),
        lambda y: y.mul_(2),
        lambda y: torch.exp(y.detach(), out=torch.empty(4, 4)),
        lambda y: y + torch.no_grad()(torch.exp)(y),
        lambda y: y + torch.vmap(torch.exp)(y),
        written,
    ]:
        with pytest.raises(Unsupported):
            laplacian(squashed(torch, case), x, matrix[0])


def test_jaxs_rules(rng, monkeypatch):
    jax, rules = pytest.importorskip("jax"), import_module("sm_ppl.backends.jax_laplacian")
    lax, jnp = jax.lax, jax.numpy
    x, matrix, cube = rng.normal(size=(ROWS, WIDTH)), rng.normal(size=(4, 4)), rng.normal(size=(4, 2, 2))
    roots, vector = rng.normal(size=(2, WIDTH))
    doubled = jax.custom_jvp(lambda y: y)
    doubled.defjvp(lambda y, dy: (doubled(y[0]), 2 * dy[0]))
    unary = "exp expm1 log log1p logistic tanh sin cos sinh cosh atan erf erfc sqrt rsqrt square abs neg stop_gradient"
    cases = [
        lambda y: sum(getattr(lax, name)(y) * (n + 1) / 20 for n, name in enumerate(unary.split())),
        lambda y: y**3 + y[:, :1] ** vector + y**y + 2 / y - y / vector + (1 - y) * y[:, :1] + jnp.array(y),
        lambda y: jnp.where(y > 0.5, jnp.maximum(y, 0.7), jnp.minimum(y, y**2)) * y.astype(int),
        lambda y: jax.nn.softplus(y) + jax.nn.silu(y) + jax.nn.softmax(y) + doubled(y),
        lambda y: jax.vjp(lambda z: z * z, y)[1](y)[0] + jax.jit(lambda z: z - z.mean(1, keepdims=True))(y),
        lambda y: lax.dot_general(y, cube, (((1,), (0,)), ((), ()))) + (y @ vector)[:, None, None],
        lambda y: jnp.einsum("nab,ac->nbc", y.reshape(4, 2, 2), cube[0]) + jnp.einsum("ni,ni->n", y, y)[:, None, None],
        lambda y: jnp.concatenate([y[:, ::-1], y[:, 1:3], lax.dynamic_slice(y, (0, 1), (4, 2))], 1),
        lambda y: lax.conv(y[:, None], cube[:, :1], (1,), "SAME").transpose(0, 2, 1)[:, 0],
        lambda y: lax.reduce_window(y, 0.0, lax.add, (1, 2), (1, 1), "SAME"),
        lambda y: y + jnp.ones(4, "float32") * (y * 0).astype("float32"),
    ]
    energies = [squashed(jnp, case) for case in cases] + [lambda y: jnp.tanh((y / 2 - 1) @ matrix).sum(1)]
    used, check = set(), rules._is_elementwise
    monkeypatch.setattr(rules, "_is_elementwise", lambda step, at: used.add(step.primitive.name) or check(step, at))

    def both(energy, x):
        def along(direction):
            return jax.jvp(lambda y: jax.jvp(energy, (y,), (direction,))[1], (x,), (direction,))

        first, second = jax.vmap(along)(jnp.broadcast_to(jnp.diag(roots)[:, None], (WIDTH, ROWS, WIDTH)))
        return rules.laplacian(energy, x, roots), (first.T, second.sum(0))

    with jax.enable_x64():
        options = {"xla_backend_optimization_level": 0}
        results = jax.jit(lambda x: [both(energy, x) for energy in energies], compiler_options=options)(x)
    for found, expected in results:
        assert_close(found[0], expected[0], 1e-9, 1e-12)
        assert_close(found[1], expected[1], 1e-9, 1e-12)
    assert used == {*rules.ELEMENTWISE, *rules.CALLS, *rules.ROWWISE}


def test_what_jaxs_rules_refuse(rng):
    jax, laplacian = pytest.importorskip("jax"), import_module("sm_ppl.backends.jax_laplacian").laplacian
    jnp, (x, matrix) = jax.numpy, rng.normal(size=(2, ROWS, WIDTH))
    centred = jax.custom_jvp(lambda y: y)
    centred.defjvp(lambda y, dy: (y[0], dy[0] - dy[0].mean(0)))
    backward = jax.custom_vjp(lambda y: y)
    backward.defvjp(lambda y: (y, ()), lambda _, seed: (seed,))
    for case in [
        lambda y: y - y.mean(0),
        lambda y: y + y[:, 0],
        lambda y: y.T,
        lambda y: y[::-1],
        lambda y: y[0],
        lambda y: y[np.array([1, 0, 3, 2])],
        lambda y: jnp.cumsum(y, 0),
        lambda y: jnp.roll(y, 1, 0),
        lambda y: jax.lax.reshape(y, (4, 4), (1, 0)),
        lambda y: matrix @ y,
        lambda y: y @ y,
        lambda y: jnp.einsum("ni,nj->ij", y, matrix),
        lambda y: jax.lax.reduce_window(y, 0.0, jax.lax.add, (2, 1), (1, 1), "SAME"),
        lambda y: y + jnp.exp(1j * y).real,
        lambda y: y + jax.jit(lambda z: (z > 0, z * z))(y)[1],
        jax.jit(lambda y: y.T),
        centred,
        backward,
    ]:
        with pytest.raises(Unsupported):
            jax.eval_shape(lambda y, case=case: laplacian(squashed(jnp, case), y, matrix[0]), x)
