"""One Markov field as the whole data set, against transfer matrices, eigenvalues and closed forms."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from fields import Strip, laplacian, lattice, peak, spins
from helpers import assert_close, assert_mean, assert_moments, assert_peak, draws, grid_moments, no_guide, numpy
from scipy import signal, sparse, special, stats
from sklearn.linear_model import LogisticRegression

from sm_ppl import ScoreMatchingError
from sm_ppl.data.edges import Edges

DRAWN = {"within": 0.25, "errors": 0.13}
"""Five Monte Carlo errors of an estimate from draws, and of its standard error."""

SHORT = {"num_chains": 2, "num_warmup": 300, "seed": 0}
STRIP = Strip(30, 4)

# Two short chains have a noisy R-hat. Their moments are held to the truth.
pytestmark = pytest.mark.filterwarnings("ignore:The chains may not have converged")


def ising(lib, edges, prior=None):
    def model(x):
        t = lib.param("t", [0, 0]) if prior is None else lib.normal("t", prior, 2)
        field = lib.sm.MarkovField(
            edges,
            node=lambda y: t[0] * (2 * y - 1),
            edge=lambda a, b: t[1] * (2 * a - 1) * (2 * b - 1),
            support=lib.constraints.boolean,
        )
        lib.sample("x", field, obs=x)

    return model


def series(lib, size, edge, start, **keywords):
    def model(x):
        t = lib.param("t", start)
        lib.sample("x", lib.sm.MarkovField(lattice(size, 1), edge=lambda a, b: edge(t, a, b), **keywords), obs=x)

    return model


@pytest.mark.parametrize("truth", [(0.1, 0.2), (0.0, 0.5), (0.2, -0.5)])
def test_an_ising_fit_is_the_transfer_matrix_s(one, rng, truth):
    x = STRIP.draw(*spins(truth), rng)
    answer = peak(lambda t: STRIP.log_likelihood(x, *spins(t)), truth)
    assert_peak(one.sm.fit(ising(one, STRIP.edges), x), answer, **DRAWN)


def test_a_posterior_ends_where_the_other_phase_takes_over(one):
    """Nearly all spins are up. A field below zero would turn them down, which no local chain from the data shows."""
    strip = Strip(12, 6)
    x = strip.draw(*spins([0.05, 0.6]), np.random.default_rng(1))
    axes = np.linspace(-0.2, 2.6, 57), np.linspace(-0.3, 1.5, 25)
    moments = grid_moments(lambda *t: strip.log_likelihood(x, *spins(t)) - np.dot(t, t) / 2, *axes)
    assert x.mean() > 0.9
    assert_moments(one.sm.sample_posterior(ising(one, strip.edges, 1), x, **SHORT)["posterior"]["t"], *moments, 0.1)


def test_missing_nodes_are_summed_out_and_imputed(one, rng):
    x = np.where(rng.random(STRIP.size) < 0.25, np.nan, STRIP.draw(*spins([0.1, 0.3]), rng))
    model, gap = ising(one, STRIP.edges), np.isnan(x).argmax()
    with pytest.raises(ScoreMatchingError, match="missing='marginalize'"):
        one.sm.fit(model, x)
    fit = one.sm.fit(model, x, missing="marginalize")
    assert_peak(fit, peak(lambda t: STRIP.log_likelihood(x, *spins(t)), [0, 0.3]), **DRAWN)

    completed = one.sm.impute(model, fit, x, seed=0)["posterior_predictive"]["x"].to_numpy()
    tables, up = spins(numpy(fit.params["t"])), np.where(np.arange(len(x)) == gap, 1, x)
    assert ((completed == x) | np.isnan(x)).all()
    assert_mean(completed[..., gap], np.exp(STRIP.log_likelihood(up, *tables) - STRIP.log_likelihood(x, *tables)))


def test_predictive_fields_have_both_phases_and_the_exact_moments(lib):
    strip, t = Strip(8, 6), np.array([0.01, 0.7])
    fit = lib.sm.fit(ising(lib, strip.edges), strip.draw(*spins([0, 0.2]), np.random.default_rng(0)), refine=False)
    fit.params["t"] = t
    s = (
        2 * lib.sm.sample_predictive(ising(lib, strip.edges), fit, None, seed=0)["posterior_predictive"]["x"].to_numpy()
        - 1
    )
    statistics = np.stack([s.sum(-1), (s[..., strip.edges[:, 0]] * s[..., strip.edges[:, 1]]).sum(-1)], -1)
    slopes = [strip.log_normalizer(*spins(t + h)) - strip.log_normalizer(*spins(t - h)) for h in 1e-5 * np.eye(2)]
    assert_mean(statistics, np.array(slopes) / 2e-5)


def test_a_cold_potts_field_is_drawn_in_each_of_its_phases(one, rng):
    strip, t = Strip(6, 4, 3), np.array([0.03, -0.03, 1.8])

    def model(x):
        t = one.param("t", [0, 0, 0])
        one.sample("x", one.sm.PottsField(strip.edges, t[:2], t[2]), obs=x)

    def log_normalizer(t):
        return strip.log_normalizer(np.r_[0, t[:2]], t[2] * np.eye(3))

    fit = one.sm.fit(model, rng.integers(3, size=24), refine=False)
    fit.params["t"] = t
    x = one.sm.sample_predictive(model, fit, None, seed=0)["posterior_predictive"]["x"].to_numpy()
    counts = np.stack([(x == 1).sum(-1), (x == 2).sum(-1), (np.diff(x[..., strip.edges]) == 0).sum((-2, -1))], -1)
    assert_mean(counts, [(log_normalizer(t + h) - log_normalizer(t - h)) / 2e-5 for h in 1e-5 * np.eye(3)])


def test_a_frustrated_field_whose_chains_do_not_mix_is_refused(one, rng):
    edges = np.array(nx.random_regular_graph(6, 60, seed=0).edges)
    signs, x = one.array(rng.choice([-1, 1], len(edges))), rng.integers(2, size=60)

    def model(x):
        t = one.param("t", 0)
        spin_glass = one.sm.MarkovField(
            edges, edge=lambda a, b: t * signs * (2 * a - 1) * (2 * b - 1), support=one.constraints.boolean
        )
        one.sample("x", spin_glass, obs=x)

    fit = one.sm.fit(model, x, refine=False)
    fit.params["t"] = np.array(8.0)
    with pytest.raises(ScoreMatchingError, match="did not mix"):
        one.sm.sample_predictive(model, fit, x, seed=0)


def test_pseudo_likelihood_is_a_logistic_regression_with_a_neighbour_sandwich(lib, rng):
    strip = Strip(500, 4)
    x, adjacency = strip.draw(*spins([0.05, 0.2]), rng), sparse.csr_array(laplacian(strip.edges, strip.size) < 0)
    design = 2 * np.c_[np.ones(len(x)), adjacency @ (2 * x - 1)]
    t = LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-10).fit(design, x).coef_[0]
    chances = special.expit(design @ t)
    u, bread = design * (x - chances)[:, None], np.linalg.inv(design.T * chances * (1 - chances) @ design)
    model = ising(lib, strip.edges)
    fit = lib.sm.fit(model, x, refine=False)
    assert fit.calibration == "neighbour sandwich"
    assert_peak(fit, (t, np.sqrt(np.diag(bread @ u.T @ (u + adjacency @ u) @ bread))), 0.001, 0.01)
    assert_close(lib.svi(model, no_guide, lib.sm.ScoreMatchingLoss(), lib.array(x), steps=150)["t"], t, atol=0.005)


def test_on_a_complete_graph_the_meat_is_simulated(one, rng):
    """There the sum over neighbours is the square of the total gradient, which is zero."""
    edges, x = np.transpose(np.triu_indices(60, 1)), 1.0 * (rng.random(60) < 0.4)

    def model(x):
        one.sample("x", one.sm.Autologistic(edges, one.param("t", 0), 0.0), obs=x)

    fit = one.sm.fit(model, x, refine=False)
    assert fit.calibration == "simulated sandwich"
    assert_peak(fit, (special.logit(x.mean()), (60 * x.var()) ** -0.5), 0.001, 0.13)


@pytest.mark.numpyro
def test_a_centred_autologistic_with_covariates_on_nodes_and_edges(one, rng):
    u, w = 100 + 20 * rng.normal(size=150), rng.uniform(0.5, 1.5, 149)

    def log_likelihood(t):
        logits, coupling = t[0] + t[1] * u / 100, t[2] * w
        nodes, ends = np.outer(logits, [0, 1]), np.array([0, 1]) - special.expit(logits)[:, None]
        edges, message = coupling[:, None, None] * ends[:-1, :, None] * ends[1:, None], nodes[0]
        for edge, node in zip(edges, nodes[1:], strict=True):
            message = np.logaddexp(*(message[:, None] + edge)) + node
        return logits @ x + edges[np.arange(149), x[:-1], x[1:]].sum() - np.logaddexp(*message)

    def model(u, w, x):
        t = one.param("t", [0, 0, 0])
        one.sample("x", one.sm.Autologistic(lattice(150, 1), t[0] + t[1] * u / 100, t[2] * w, centred=True), obs=x)

    x = (np.convolve(rng.normal(size=151), [1, 1], "valid") + (u - 100) / 20 > 0).astype(int)
    assert_peak(one.sm.fit(model, u, w, x), peak(log_likelihood, [0, 0, 1]), **DRAWN)


def test_a_plate_of_potts_fields(one, rng):
    strip = Strip(5, 3, 3)

    def tables(t):
        return np.r_[0, t[:2]], t[2] * np.eye(3)

    def model(x):
        t = one.param("t", [0, 0, 0])
        one.observe(one.sm.PottsField(strip.edges, t[:2], t[2]), x)

    x = np.array([strip.draw(*tables([0.2, -0.1, 0.8]), rng) for _ in range(8)])
    answer = peak(lambda t: sum(strip.log_likelihood(each, *tables(t)) for each in x), [0, 0, 0.5])
    assert_peak(one.sm.fit(model, x), answer, **DRAWN)


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_a_conditional_autoregression_in_natural_units(one, rng, gaps):
    edges, u = lattice(10, 10), rng.normal(size=100)
    degrees = np.diag(laplacian(edges, 100))
    adjacency = np.diag(degrees) - laplacian(edges, 100)
    x = 500 + 20 * u + 30 * rng.multivariate_normal(0 * u, np.linalg.inv(np.diag(degrees) - 0.8 * adjacency))
    x[rng.random(100) < gaps] = np.nan
    seen = ~np.isnan(x)

    def model(u, degrees, x):
        t = one.param("t", [0, 0, 0, 0])
        mean, precision = t[0] + t[1] * u, one.xp.exp(-2 * t[2])
        field = one.sm.MarkovField(
            edges,
            node=lambda y: -precision * degrees * (y - mean) ** 2 / 2,
            edge=lambda a, b: precision * t[3] * (a - mean[edges[:, 0]]) * (b - mean[edges[:, 1]]),
        )
        one.sample("x", field, obs=x)

    def log_likelihood(t):
        covariance = np.linalg.inv(np.diag(degrees) - np.clip(t[3], -0.999, 0.999) * adjacency) * np.exp(2 * t[2])
        return stats.multivariate_normal.logpdf(x[seen], (t[0] + t[1] * u)[seen], covariance[np.ix_(seen, seen)])

    fit = one.sm.fit(model, u, degrees, x, missing="marginalize")
    assert ("closed form" in fit.plan) == (not gaps)
    assert_peak(fit, peak(log_likelihood, [500, 20, 3.4, 0.7]), **({**DRAWN, "errors": 0.25} if gaps else {}))


@pytest.mark.parametrize(("gaps", "backwards"), [([], False), ([0, 1, 30, 31], False), ([40], True)])
def test_a_series_without_a_term_for_its_first_value_is_given_that(one, rng, gaps, backwards):
    """Its nodes' conditionals are also those of an explosive series, with one over the coefficient."""
    x = signal.lfilter([1], [1, -0.8], rng.normal(size=80))
    x[gaps], edges = np.nan, lattice(80, 1)
    seen = np.flatnonzero(~np.isnan(x))

    def model(x):
        t = one.param("t", [0, 0])

        def step(a, b):
            return -((b - t[0] * a) ** 2) * one.xp.exp(-2 * t[1]) / 2

        field = one.sm.MarkovField(edges[:, ::-1], edge=lambda b, a: step(a, b)) if backwards else None
        one.sample("x", field or one.sm.MarkovField(edges, edge=step), obs=x)

    def log_likelihood(t):
        decay = t[0] ** np.diff(seen)
        scale = np.exp(t[1]) * np.sqrt((1 - decay**2) / (1 - t[0] ** 2))
        return stats.norm.logpdf(x[seen[1:]], decay * x[seen[:-1]], scale).sum()

    assert_peak(one.sm.fit(model, x, missing="marginalize"), peak(log_likelihood, [0.5, 0]), **DRAWN)


def test_a_positive_series_is_given_its_first_value_too(one, rng):
    logs, log = signal.lfilter([1], [1, -0.6], rng.normal(size=80)), one.xp.log
    model = series(
        one, 80, lambda t, a, b: -((log(b) - t * log(a)) ** 2) / 2 - log(b), [0], support=one.constraints.positive
    )
    squares = logs[:-1] @ logs[:-1]
    assert_peak(one.sm.fit(model, np.exp(logs)), (logs[1:] @ logs[:-1] / squares, squares**-0.5), **DRAWN)


def test_angles_are_drawn_without_data(one):
    model = series(one, 30, lambda t, a, b: t * one.xp.cos(a - b), 0, support=one.sm.circular)
    fit = one.sm.fit(model, np.random.default_rng(0).vonmises(0, 1, 30).cumsum() % (2 * np.pi), refine=False)
    x = one.sm.sample_predictive(model, fit, None, num_samples=400, seed=0)["posterior_predictive"]["x"].to_numpy()
    t = float(fit.params["t"])
    assert_mean(
        np.stack([np.cos(x), np.cos(x - np.roll(x, 1, -1))], -1)[:, :, 1:].mean(2), [0, special.i1(t) / special.i0(t)]
    )


@pytest.mark.numpyro
def test_a_centred_hierarchy_on_few_nodes_keeps_its_heavy_tails(one):
    """Without a coupling the field is a logistic regression, whose effects can be integrated out."""
    ones, groups = np.array([5, 5, 3, 2, 1, 4, 0, 4]), np.arange(48) // 6
    z = stats.norm.ppf((np.arange(400) + 0.5) / 400)

    def model(x):
        effects = one.sample("effects", one.dist.Normal(0.0, one.xp.exp(one.normal("t", 1))).expand([8]).to_event(1))
        one.sample("x", one.sm.Autologistic(lattice(6, 8), effects[groups], 0.0), obs=x)

    def log_density(t):
        return (
            special.logsumexp(np.outer(ones, np.exp(t) * z) - 6 * np.logaddexp(0, np.exp(t) * z), 1).sum() - t * t / 2
        )

    idata = one.sm.sample_posterior(model, np.arange(48) % 6 < ones[groups], **SHORT)
    assert_moments(idata["posterior"]["t"], *grid_moments(log_density, np.linspace(-4, 4, 160)), 0.15)


@pytest.mark.numpyro
def test_a_kink_at_the_edges_takes_the_likelihood_and_is_not_score_matched(one, rng):
    x, model = rng.laplace(0, 3, 150).cumsum(), series(one, 150, lambda t, a, b: -abs(b - a) * one.xp.exp(-t), 0)
    assert_peak(one.sm.fit(model, x), (np.log(np.abs(np.diff(x)).mean()), 149**-0.5), **DRAWN)
    with pytest.raises(ScoreMatchingError, match="kink"):
        one.sm.fit(model, x, refine=False)


@pytest.mark.parametrize("width", [1, 3])
def test_a_series_of_angles_or_of_directions(one, rng, width):
    x = [np.eye(max(width, 2))[0]]
    for _ in range(119):
        x.append(stats.vonmises_fisher(x[-1], 3).rvs(1, random_state=rng)[0])
    x, order = np.array(x), max(width, 2) / 2 - 1
    total = (x[1:] * x[:-1]).sum()
    answer = peak(lambda t: t[0] * total - 119 * np.log(special.iv(order, t[0]) / t[0] ** order), [3.0])
    if width == 1:
        x, model = (
            np.arctan2(*x.T),
            series(one, 120, lambda t, a, b: t * one.xp.cos(a - b), [0], support=one.sm.circular),
        )
    else:
        model = series(
            one, 120, lambda t, a, b: t * (a * b).sum(-1), [0], support=one.constraints.sphere, event_shape=3
        )
    assert_peak(one.sm.fit(model, x), answer, **DRAWN)


def test_counts_that_attract_each_other_without_bound_are_refused(one, rng):
    counts = {"node": lambda y: -one.lgamma(y + 1), "support": one.constraints.nonnegative_integer}
    with pytest.raises(ScoreMatchingError, match="cannot be normalized"):
        one.sm.fit(series(one, 100, lambda t, a, b: t * a * b, 0, **counts), np.repeat(rng.poisson(3, 25), 4))


def test_a_threshold_that_no_gradient_shows_is_refused(one, rng):
    def model(u, x):
        logits = one.normal("height", 1) * (u > one.normal("threshold", 1))
        one.sample("x", one.sm.Autologistic(STRIP.edges, logits, 0.1), obs=x)

    u = rng.normal(size=STRIP.size)
    with pytest.raises(ScoreMatchingError, match="'threshold' in a way that its gradient does not show"):
        one.sm.sample_posterior(model, u, rng.logistic(size=STRIP.size) < (u > 0), **SHORT)


def test_a_field_that_is_all_alike_has_no_finite_estimate(one):
    with pytest.raises(ScoreMatchingError, match="infinite"):
        one.sm.fit(ising(one, lattice(5, 5)), np.ones(25))


@pytest.mark.parametrize("kind", ["intrinsic", "proper", "by draws", "jitter"])
def test_a_latent_field_learns_its_precision(one, rng, kind):
    """The graph has an island, and a second component. The prior by draws only hides that it is a Gaussian."""
    edges, ridge = np.r_[lattice(4, 4), 16 + lattice(3, 2)], {"proper": 0.3, "jitter": 1e-8}.get(kind, 0)
    values, vectors = np.linalg.eigh(laplacian(edges, 23))
    y, size = np.sin(np.arange(23) / 3) + 0.3 * rng.normal(size=23), abs if kind == "by draws" else lambda v: v

    def model(y):
        tau = one.xp.exp(one.normal("log_tau", 1))
        field = one.sm.MarkovField(
            edges, size=23, node=lambda v: -ridge * v * v / 2, edge=lambda a, b: -tau * size(a - b) * size(a - b) / 2
        )
        one.observe(one.dist.Normal(one.sample("z", field), 0.3), y)

    def log_density(log_tau):
        precisions = np.exp(log_tau) * values + ridge
        kept = values + ridge > 1e-9
        return stats.norm.logpdf((y @ vectors)[kept], 0, np.sqrt(1 / precisions[kept] + 0.09)).sum() - log_tau**2 / 2

    posterior = one.sm.sample_posterior(model, y, **SHORT)["posterior"]
    assert ("closed form" in posterior.attrs["plan"]) == (kind != "by draws")
    assert_moments(posterior["log_tau"], *grid_moments(log_density, np.linspace(-4, 5, 200)), 0.05)


def test_a_latent_field_far_from_zero_has_the_density_of_a_multivariate_normal(one, rng):
    edges, y = lattice(3, 3), 1e4 + rng.normal(size=9)

    def model(y):
        tau, mean = one.xp.exp(one.normal("t", 1)), one.normal("mean", 1, loc=1e4)
        field = one.sm.MarkovField(
            edges, node=lambda v: -((v - mean) ** 2) / 2, edge=lambda a, b: -tau * (a - b) ** 2 / 2
        )
        one.observe(one.dist.Normal(one.sample("z", field), 1.0), y)

    def log_density(t):
        covariance = np.linalg.inv(np.eye(9) + np.exp(t) * laplacian(edges, 9)) + np.eye(9) + 1
        return stats.multivariate_normal.logpdf(y - 1e4, cov=covariance) - t * t / 2

    idata = one.sm.sample_posterior(model, y, **SHORT)
    assert_moments(idata["posterior"]["t"], *grid_moments(log_density, np.linspace(-5, 5, 100)), 0.05)


def test_small_fields_can_be_rows_whose_likelihoods_are_compared(one, rng):
    strip = Strip(2, 3)
    x = np.array([strip.draw(*spins([0.1, 0.3]), rng) for _ in range(40)])

    def model(x):
        t = one.param("t", [0, 0])
        field = one.sm.Autologistic(strip.edges, t[0], t[1])
        one.observe(
            one.sm.Unnormalized(field.log_density, support=one.constraints.boolean, event_shape=field.event_shape), x
        )

    fit = one.sm.fit(model, x)
    answer = peak(lambda t: sum(strip.log_likelihood(each, np.r_[0, t[0]], np.diag([0, t[1]])) for each in x), [0, 0])
    assert_close(fit.params["t"], answer[0], atol=1e-3)
    assert np.isfinite(one.sm.compare({"only": fit})["loss"]).all()


def test_svi_on_a_field_finds_its_posterior(lib, rng):
    x, model = lib.array(STRIP.draw(*spins([0.1, 0.2]), rng)), ising(lib, STRIP.edges, 1)
    estimate, stderr = peak(lambda t: STRIP.log_likelihood(numpy(x), *spins(t)) - t @ t / 2, [0, 0])
    guide = lib.guides.AutoDelta(model)
    params = lib.svi(model, guide, lib.sm.ScoreMatchingLoss(), x, steps=200)
    assert_close((draws(lib.sm.sample_guide(model, guide, x, params=params), "t")[0] - estimate) / stderr, 0, atol=0.25)


def test_every_form_of_a_graph_and_every_order_of_its_nodes_gives_one_fit(one, rng):
    x, order = STRIP.draw(*spins([0.1, 0.2]), rng), rng.permutation(STRIP.size)
    matrix = sparse.coo_array(laplacian(STRIP.edges, STRIP.size) < 0)
    forms = [
        nx.grid_2d_graph(30, 4),
        matrix,
        sparse.tril(matrix),
        pd.DataFrame(1.0 * STRIP.edges),
        STRIP.edges.tolist(),
    ]
    for graph in forms:
        pairs = Edges.read(one.sm.MarkovField.backend, graph, None).pairs
        assert sorted(map(sorted, pairs.tolist())) == sorted(STRIP.edges.tolist())
    plain = one.sm.fit(ising(one, STRIP.edges), x, refine=False)
    as_argument = one.sm.fit(lambda e, x: ising(one, e)(x), order[STRIP.edges], x[np.argsort(order)] > 0, refine=False)
    assert_close(as_argument.params["t"], plain.params["t"])


def test_no_edge_lies_within_a_colour_class():
    graph = Edges(np.array(nx.gnp_random_graph(200, 0.1, seed=0).edges), 203)
    colours = np.full(203, -1)
    for number, nodes in enumerate(graph.colours):
        colours[nodes] = number
    assert sum(map(len, graph.colours)) == 203 and colours.min() == 0
    assert (colours[graph.first] != colours[graph.second]).all()


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ([(0, 1), (2, 2)], r"self-loop in edge 1, \(2, 2\)"),
        (sparse.eye_array(3), "self-loop"),
        ([(0, 1), (1, 2), (1, 0)], "repeated edge 0"),
        (nx.MultiGraph([(0, 1), (0, 1), (1, 2)]), "repeated"),
        ([(0, 3)], "out of range"),
        ([(0, -1)], "out of range"),
        ([(0, 0.5)], "whole numbers"),
        ([("a", "b")], "whole numbers"),
        (np.ones((3, 3)), "adjacency matrix"),
        (nx.path_graph(4), "4 nodes"),
    ],
)
def test_a_bad_graph_is_refused(one, graph, cause):
    with pytest.raises(ScoreMatchingError, match=cause):
        one.sm.MarkovField(graph, edge=lambda a, b: a * b, size=3)


@pytest.mark.parametrize(
    ("edge", "shape", "cause"),
    [
        (lambda t, a, b: -t * ((a - b) ** 2).sum(), (20,), "one number for each edge"),
        (lambda t, a, b: -t * (a - b - a.mean()) ** 2, (20,), "reads other nodes"),
        (lambda t, a, b: -t * (a - b) ** 2, (4, 5), "Flatten a lattice"),
    ],
)
def test_a_bad_field_is_refused(one, rng, edge, shape, cause):
    with pytest.raises(ScoreMatchingError, match=cause):
        one.sm.fit(series(one, 20, edge, 1), rng.normal(size=shape))


def test_what_needs_independent_rows_refuses_and_a_saved_fit_opens(one, rng, tmp_path):
    strip = Strip(3, 3)
    x, model = np.array([1, 1, 0, 1, 0, 0, 1, 0, 1]), ising(one, strip.edges, 1)
    fit, idata = one.sm.fit(model, x), one.sm.sample_posterior(model, x, **SHORT)
    calls = [
        lambda: one.sm.add_log_likelihood(model, idata, x),
        lambda: one.sm.compare({"only": fit}),
        lambda: one.sm.goodness_of_fit(fit),
        lambda: one.sm.fit(model, x, clusters=np.arange(9)),
    ]
    for call in calls:
        with pytest.raises(ScoreMatchingError, match="needs independent rows"):
            call()
    fit.save(tmp_path / "fit")
    whole = one.sm.load(tmp_path / "fit", model, x).score_model
    assert_close(one.sm.log_normalizer(whole).value, strip.log_normalizer(*spins(numpy(fit.params["t"]))))
