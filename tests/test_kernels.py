"""The kernels, the driver and the tuning, on arrays: known laws stay as they are, and closed forms are met."""

import numpy as np
import pytest
from helpers import assert_close, assert_mean, assert_moments
from scipy import special, stats

from sm_ppl import Interrupted
from sm_ppl.samplers.adaptation import adapt_root
from sm_ppl.samplers.chains import MALA_ACCEPTANCE, Chains
from sm_ppl.samplers.kernels import GIBBS, JUMP, MALA, UNADJUSTED
from sm_ppl.samplers.reference import Reference
from sm_ppl.samplers.space import Space, Target
from sm_ppl.samplers.tempering import MIN_RELATIVE_ESS, effective_size, next_rise, resample
from sm_ppl.supports import Real

N = 20_000
STEPS = 10


@pytest.fixture
def backend(lib):
    backend = lib.sm.Unnormalized.backend
    with backend.float64():
        yield backend


def space_of(lib, support, width):
    """The space of a support as a user would give it."""
    model = lib.potential(lambda z: z.sum(), np.eye(width)[0], support=support)
    return Space(lib.sm.Unnormalized.backend, model.conditional.block.support, width)


def chains_at(x, space, log_density, rng, *kernels):
    """Independent chains from the rows `x`, of shape (chains, rows, width)."""
    chains = Chains(Target(space, space.lift(lambda rows, _: log_density(rows))), rng, STEPS)
    chains.kernels = kernels or chains.kernels
    chains.place(space.position(x))
    return chains


def after_steps(chains):
    return chains.space.rows(chains.run(1, STEPS)["position"][0])


def assert_independent_mean(values, expected):
    assert_mean(values[None], expected)


def assert_law(x, cdf):
    assert stats.kstest(x, cdf).pvalue > 1e-5


@pytest.mark.parametrize("rows, dense", [(1, True), (2, True), (2, False)])
def test_mala_leaves_a_skewed_law_unchanged_at_a_long_step(backend, rng, rows, dense):
    shapes = np.array([[2.0, 0.7], [5.0, 1.0]])[:rows]
    start = np.log(rng.gamma(shapes, size=(N, rows, 2)))
    space, weights = Space(backend, Real(), 2), backend.array(shapes)
    chains = chains_at(start, space, lambda x: (weights * x - backend.xp.exp(x)).sum(-1), rng, MALA)
    chains.precondition(np.tile([[0.7, 0.0], [0.6, 1.1]] if dense else [0.7, 1.1], (rows, 1, 1)[: 2 + dense]), 1.0)
    record = chains.run(STEPS)
    x = record["position"][-1]
    assert 0.2 < record["acceptance_rate"].mean() < 0.8 and chains.moved.mean() > 0.9
    assert_close(record["lp"][-1], (shapes * x - np.exp(x)).sum(-1), 1e-9, 1e-9)
    assert np.array_equal(chains.moved, (x != start).any(-1))
    for index in np.ndindex(shapes.shape):
        assert_law(x[:, *index], stats.loggamma(shapes[index]).cdf)


def test_mala_accepts_a_normal_as_often_as_theory_says_and_rejects_what_is_not_finite(backend, rng):
    xp, space = backend.xp, Space(backend, Real(), 1)
    chains = chains_at(rng.normal(size=(N, 1, 1)), space, lambda x: -(x * x).sum(-1) / 2, rng, MALA)
    chains.precondition(np.ones((1, 1)), 1.5)
    record = chains.run(1)
    # One leapfrog step of size h has a mean energy error of h^6 / 32.
    expected = 1 - 2 / np.pi * np.arctan(record["step_size"] ** 3 / 8)
    assert_independent_mean((record["acceptance_rate"] - expected).ravel(), 0)
    chains = chains_at(rng.gamma(2, size=(N, 1, 1)), space, lambda x: (xp.log(x) - x).sum(-1), rng, MALA)
    assert_law(after_steps(chains).ravel(), stats.gamma(2).cdf)


def test_unadjusted_steps_on_a_score_alone_are_exact_on_a_normal_in_its_own_precision(lib, rng):
    backend, like = lib.sm.Unnormalized.backend, lib.array([0.0])
    chains = Chains(Target(Space(backend, Real(), 1), score=lambda x, _, sd: -x / sd**2, like=like), rng, STEPS)
    chains.kernels = (UNADJUSTED,)
    for sd in (1.0, 3.0):
        chains.place(np.zeros((N, 1, 1)), chains.array([sd]))
        # Euler's scheme would give 4/3 of the variance at this step.
        chains.precondition(np.full((1, 1), sd), 1.0)
        record = chains.run(1, 2 * STEPS)
        assert list(record) == ["position"] and record["position"].dtype == np.float32
        assert_law(record["position"].ravel(), stats.norm(0, sd).cdf)


def test_gibbs_draws_each_of_few_states_from_its_conditional_law(lib, backend, rng):
    space = space_of(lib, [lib.constraints.boolean, lib.constraints.integer_interval(-1, 2)], 2)

    def log_density(x):
        return x[..., 0] * (0.5 + x[..., 1]) - 0.4 * x[..., 1] ** 2

    chains = chains_at(np.tile([0.0, -1.0], (N, 1, 1)), space, log_density, rng, GIBBS)
    path = chains.run(2 * STEPS)["position"][:, :, 0]
    assert (path[0, :, 1] == -1).all()
    assert_independent_mean(path[0, :, 0], special.expit(-0.5))
    states = np.array([[a, b] for a in (0, 1) for b in range(-1, 3)])
    assert_independent_mean((path[-1][:, None] == states).all(-1), special.softmax(log_density(states)))


def test_gibbs_windows_and_mala_leave_counts_beside_a_real_value_unchanged(lib, backend, rng):
    """The first count presses on its bound, and the second needs wide windows."""
    rates, counts = np.array([1.5, 400.0]), lib.constraints.nonnegative_integer
    log_rates, k = backend.array(np.log(rates)), rng.poisson(rates, (N, 1, 2))

    def log_density(x):
        return (x[..., 1:] * log_rates - backend.lgamma(x[..., 1:] + 1)).sum(-1) - (x[..., 0] - x[..., 1]) ** 2 / 2

    start = np.concatenate([rng.normal(k[..., :1]), k], -1)
    chains = chains_at(start, space_of(lib, [lib.constraints.real, counts, counts], 3), log_density, rng)
    chains.spacing = np.array([[3.0, 40.0]])
    x = after_steps(chains)[:, 0]
    assert np.corrcoef(x[:, 2], k[:, 0, 1])[0, 1] < 0.5
    assert_moments(x[None, :, 1:], rates, np.sqrt(rates))
    assert_independent_mean(x[:, 1] == 0, np.exp(-1.5))
    assert_law(x[:, 0] - x[:, 1], "norm")
    assert_close(backend.numpy(chains.state.score)[:, 0, 0], x[:, 1] - x[:, 0], 1e-9, 1e-9)


def test_jumps_weigh_opposite_poles_and_keep_a_law_of_angles(lib, backend, rng):
    pole = np.tile([1.0, 0.0, 0.0], (N, 1, 1))
    chains = chains_at(pole, space_of(lib, lib.constraints.sphere, 3), lambda x: 0.5 * x[..., 0], rng, JUMP)
    assert_independent_mean(after_steps(chains)[:, 0, 0] > 0, special.expit(1))
    start, space = rng.vonmises(0, 2, (N, 1, 2)), space_of(lib, lib.sm.circular, 2)
    x = after_steps(chains_at(start, space, lambda x: 2 * backend.xp.cos(x).sum(-1), rng, JUMP))
    assert np.mean(np.abs(x - start) > 1e-6) > 0.7
    for angles in x[:, 0].T:
        assert_law(angles, stats.vonmises(2).cdf)


def test_warm_up_finds_each_rows_scale_and_step(backend, rng):
    sd = np.array([[0.01, 1.0], [30.0, 0.2]])
    scales = backend.array(sd)
    chains = chains_at(np.zeros((40, 2, 2)), Space(backend, Real(), 2), lambda x: -((x / scales) ** 2).sum(-1) / 2, rng)
    window = chains.warm_up(200)
    assert_close(np.linalg.norm(chains.root, axis=-1), sd, 0.01)
    assert_close(window["acceptance_rate"].mean((0, 1)), MALA_ACCEPTANCE, atol=0.05)
    assert chains.choose_thinning(window) <= 3


def test_thinning_keeps_every_nth_step_and_ctrl_c_keeps_the_draws_so_far(backend):
    def fresh():
        space = Space(backend, Real(), 1)
        return chains_at(np.zeros((3, 1, 1)), space, lambda x: -(x * x).sum(-1), np.random.default_rng(0))

    def interrupt(count):
        raise KeyboardInterrupt

    every, ticks = fresh().run(39)["position"].swapaxes(0, 1), []
    draws = fresh().sample(3, 13, ticks.append)
    assert np.array_equal(draws.positions, every[:, 12::13])
    assert sum(ticks) == 3 and (draws.stats["n_steps"] == 13).all()
    with pytest.raises(Interrupted) as stop:
        fresh().sample(100, 4, interrupt)
    assert np.array_equal(stop.value.partial.positions, every[:, 3:STEPS:4])


def test_the_preconditioner_is_a_normals_covariance_from_chains_that_have_hardly_moved(rng):
    covariance = np.array([[4.0, 1.9], [1.9, 1.0]])
    x = 5 + 1e-3 * rng.normal(size=(100, 20, 1, 2))
    root = adapt_root(np.eye(2)[None], x, -x @ np.linalg.inv(covariance))[0]
    assert_close(root @ root.T, covariance, 0.01)
    assert_close(adapt_root(np.ones((1, 2)), x, -x / [4.0, 0.01]), [[2.0, 0.1]])
    for stuck in (np.full((1, 2), 3.0), 3 * np.eye(2)[None]):
        assert_close(adapt_root(stuck, np.ones_like(x), np.ones_like(x)), stuck)


def test_systematic_resampling_is_unbiased_and_off_by_less_than_one_copy(rng):
    weights = rng.dirichlet(np.ones(5), 3).T * [[1], [0], [1], [1], [1]]
    expected = 12 * weights / weights.sum(0)
    index = resample(np.tile(weights, (4000, 1, 1)), 12, rng)
    copies = (index[:, :, None] == np.arange(5)[:, None]).sum(1)
    assert np.all(np.abs(copies - expected) < 1) and not copies[:, 1].any()
    assert_mean(copies[None], expected, 1e-3)
    assert_independent_mean(index[:, 0] == 0, expected[0] / 12)


def test_the_next_temperature_keeps_its_share_of_the_particles():
    # Weights exp(r z) for a standard normal z keep a share exp(-r^2).
    log_weights = 1e6 * stats.norm.ppf((np.arange(N) + 0.5) / N)[:, None]
    assert_close(effective_size(5e-7 * log_weights) / N, np.exp(-0.25), 1e-3)
    impossible = np.full((N, 1), -np.inf)
    assert_close(1e6 * next_rise(np.r_[log_weights, impossible], 1.0), np.sqrt(-np.log(MIN_RELATIVE_ESS)), 0.03)
    assert next_rise(log_weights, 1e-8) == 1e-8


def test_the_reference_is_normalized_and_is_the_law_of_its_draws(lib, backend, rng):
    c = lib.constraints
    space = space_of(lib, [c.real, c.boolean, c.nonnegative_integer], 3)
    window = np.stack([rng.normal(0, 0.1, 400), rng.integers(2, size=400), rng.poisson(2, 400)], -1)
    reference = Reference.covering(space, window.reshape(20, 20, 1, 3))
    drawn = reference.draw(space, 10 * N, rng)
    arrays = Reference(*map(backend.array, reference))
    log_density = backend.numpy(arrays.log_density(space, *map(backend.array, space.split(drawn))))[:, 0]
    real, flag, count = drawn[:, 0].T
    other = stats.norm.pdf(real) * stats.bernoulli(0.3).pmf(flag) * stats.poisson(3).pmf(count)
    assert_independent_mean(other / np.exp(log_density), 1)
