"""Columns and their pairs name the entries of parameters, in summaries, ArviZ and errors."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close

from sm_ppl import ScoreMatchingError

pytestmark = pytest.mark.filterwarnings("ignore:The chains may not have converged")
PAIRS = ["a, b", "a, $c$", "b, $c$"]


def table(values):
    return pd.DataFrame(values, columns=["a", "b", "$c$"])


def test_three_columns_are_told_from_their_three_pairs(lib, rng):
    def model(x):
        field, coupling = lib.normal("field", 1, 3), lib.normal("scale", 0.1, loc=1) * lib.normal("unit", 1, 3)
        lib.host.deterministic("coupling", coupling)
        lib.host.deterministic("matrix", lib.sm.Ising.unpack(coupling))
        lib.host.deterministic("sorted", coupling[coupling.argsort()])
        lib.normal("other", 1, 3)
        lib.observe(lib.sm.Ising(field, coupling), x)

    x = table(rng.integers(2, size=(60, 3)))
    posterior = lib.sm.sample_posterior(model, x, num_samples=10, num_warmup=20, seed=0)["posterior"]
    assert [list(posterior[name].x_pair) for name in ("unit", "coupling")] == [PAIRS, PAIRS]
    assert list(posterior["field"].x_column) == list(x) and posterior["other"].dims[-1] == "other_dim_0"
    assert posterior["sorted"].dims[-1] == "sorted_dim_0"
    assert_close(posterior["matrix"].sel(x_column="a", x_column_2="$c$"), posterior["coupling"].sel(x_pair="a, $c$"))


@pytest.mark.parametrize("family", ["torus", "gaussian", "backwards"])
def test_entries_are_named_in_the_order_that_the_model_reads_them(one, rng, family):
    def model(x):
        if family == "torus":
            density = one.sm.TorusGraph(one.array(np.zeros((3, 2))), one.param("t", np.zeros((3, 4))))
        elif family == "gaussian":
            density = one.sm.PairwisePower(one.array(np.zeros(3)), one.param("t", [1, 0, 0, 1, 0, 1]))
        else:
            t = one.param("t", np.zeros(3))
            density = one.sm.Unnormalized(
                lambda y: (y[..., [1, 0, 0]] * y[..., [2, 2, 1]]) @ t - (y * y).sum(-1) / 2, event_shape=3
            )
        one.observe(density, x)

    entries = one.sm.fit(model, table(rng.normal(size=(200, 3))), refine=False).summary().index
    expected = {
        "torus": [f"{pair}, {index}" for pair in PAIRS for index in range(4)],
        "gaussian": ["a", "a, b", "a, $c$", "b", "b, $c$", "$c$"],
        "backwards": PAIRS[::-1],
    }
    assert list(entries) == [f"t[{each}]" for each in expected[family]]


@pytest.mark.parametrize("refine", ["auto", False])
def test_an_infinite_coupling_is_named(one, rng, refine):
    def model(x):
        one.observe(one.sm.Ising(one.param("field", np.zeros(3)), one.param("coupling", np.zeros(3))), x)

    x = rng.integers(2, size=(200, 3))
    x[:, 2] *= 1 - x[:, 0]
    for given, pair in ((table(x), r"a, \$c\$"), (x, "column 0, column 2")):
        with pytest.raises(ScoreMatchingError, match=rf"\(at coupling\[{pair}\]\) is infinite"):
            one.sm.fit(model, given, refine=refine)
