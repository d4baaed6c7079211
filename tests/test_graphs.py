"""Sparse graphs: the unpenalized end equals `fit`, the path is optimal, and known graphs are recovered."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, numpy

from sm_ppl import ScoreMatchingError

POWERS = {"gaussian": (1, 1), "truncated_gaussian": (1, 1), "square_root": (0.5, 0.5), "gamma": (0.5, 0)}


def chain_data(family, rng, rows, size):
    """Rows whose graph is a chain, by Gibbs sampling on a grid."""
    grid, own, statistic, coupling = {
        "gaussian": (g := np.linspace(-7, 7, 300), -g * g / 2, g, 0.4),
        "truncated_gaussian": (g := np.linspace(0.01, 9, 300), -g * g / 2, g, 0.42),
        "square_root": (g := np.linspace(0.02, 45, 900), 2 * np.sqrt(g) - g, np.sqrt(g), -0.8),
        "gamma": (g := np.linspace(0.02, 25, 600), 3 * np.log(g) - g, np.sqrt(g), -0.8),
        "torus": (g := np.linspace(-np.pi, np.pi, 200), 0.5 * np.cos(g), np.sin(g), 1.2),
        "ordinal": (g := np.arange(4.0), -0.2 * g * g, g - 1.5, 0.5),
        "ising": (g := np.array([0.0, 1.0]), -1.5 * g, g, 1.5),
    }[family]
    index = np.zeros((rows, size), int) + len(grid) // 8
    for j in np.tile(np.arange(size), 15):
        field = sum(statistic[index[:, k]] for k in (j - 1, j + 1) if 0 <= k < size)
        logits = own + coupling * np.outer(field, statistic)
        mass = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
        index[:, j] = (mass < rng.random((rows, 1)) * mass[:, -1:]).sum(1)
    return grid[index]


@pytest.mark.filterwarnings("ignore:.*cannot be normalized")
@pytest.mark.parametrize("family", [*POWERS, "torus", "ising"])
def test_each_family_recovers_a_chain_and_ends_at_the_plain_fit(one, rng, family):
    def model(x):
        if family in POWERS:
            support = None if family == "gaussian" else one.constraints.positive
            density = one.sm.PairwisePower(
                one.param("a", np.zeros(6)), one.param("k", np.zeros(21)), *POWERS[family], support=support
            )
        elif family == "torus":
            density = one.sm.TorusGraph(one.param("a", np.zeros((6, 2))), one.param("k", np.zeros((15, 4))))
        else:
            density = one.sm.Ising(one.param("a", np.zeros(6)), one.param("k", np.zeros(15)))
        one.observe(density, x)

    x = chain_data(family, rng, 2500, 6)
    edges, chain = set(one.sm.fit_graph(x, family=family).edges), {(j, j + 1) for j in range(5)}
    assert chain <= edges and len(edges) <= 6
    k = numpy(one.sm.fit(model, x, refine=False).params["k"])
    found = one.sm.fit_graph(x, family=family, penalties=[0], standardize=False).interactions[0]
    assert_close(
        found[np.triu_indices(6, family not in POWERS)],
        k if k.ndim == 1 else np.linalg.norm(k, axis=1),
        atol=1e-3,
    )


@pytest.mark.parametrize("rows", [15, 200])
def test_the_path_meets_the_lassos_conditions(one, rng, rows):
    x = rng.normal(size=(rows, 5)) @ rng.normal(size=(5, 5)) if rows > 20 else rng.normal(size=(rows, 5))
    x = np.c_[x, rng.normal(size=(rows, 7))]
    graph = one.sm.fit_graph(x, family="gaussian", objective=one.sm.Exact(None), standardize=False, ridge=0)
    covariance, off = np.cov(x.T, ddof=0), ~np.eye(12, dtype=bool)
    for penalty, k in zip(graph.penalties, graph.interactions, strict=True):
        gradient = (covariance @ k + k @ covariance) / 2 - np.eye(12)
        assert_close((gradient + penalty * np.sign(k) * off)[k != 0], 0, atol=1e-4)
        assert np.all(np.abs(gradient) <= penalty + 1e-4)


@pytest.mark.numpyro
def test_more_columns_than_rows(one, rng):
    x = rng.normal(size=(80, 100))
    x[:, 1:10:2] += 2 * x[:, 0:10:2]
    edges = one.sm.fit_graph(x, family="gaussian").edges
    assert {(j, j + 1) for j in range(0, 10, 2)} <= set(edges) and len(edges) <= 8
    with pytest.raises(ScoreMatchingError, match="ridge="):
        one.sm.fit_graph(x[:20], family="gaussian", ridge=0, penalties=[1e-3])


def test_names_units_cross_validation_and_outputs(lib, rng):
    x, units = chain_data("gaussian", rng, 600, 4), np.array([1e-3, 1, 1e3, 5])
    plain = lib.sm.fit_graph(x, family="gaussian", select="cv")
    graph = lib.sm.fit_graph(pd.DataFrame(x * units, columns=["$a$", "007", "_c", "d"]), family="gaussian", select="cv")
    assert {(0, 1), (1, 2), (2, 3)} <= set(graph.edges) == set(plain.edges)
    assert_close(graph.interactions * np.outer(units, units), plain.interactions, atol=1e-4)
    assert graph.to_networkx()["$a$"]["007"]["strength"] == pytest.approx(0.4, abs=0.12)
    assert len(graph.edge_table()) == len(graph.plot_graph().lines) == len(graph.edges)
    assert len(graph.plot_path().lines) == 7
    kinds = set(np.where(graph.edge_table()["strength"] > 0, "attraction", "repulsion"))
    assert {text.get_text() for text in graph.plot_graph().get_legend().texts} == kinds


def test_bad_tables(one, rng):
    x = pd.DataFrame(rng.normal(size=(30, 2)), columns=["a", "b"])
    for table, family, cause in [
        (x.assign(c=1), "gaussian", "constant in column 'c'"),
        (x.assign(c="text"), "gaussian", "table of numbers"),
        (x.mask(x.index.to_series() == 7, axis=0), "gaussian", "row 7"),
        (x, "gamma", "support"),
        (x, "poisson", "choose from"),
    ]:
        with pytest.raises(ScoreMatchingError, match=cause):
            one.sm.fit_graph(table, family=family)
