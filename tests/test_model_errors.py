"""Errors name the real cause, and the kinds of distributions come from their classes."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers import Library, assert_close, assert_recovers
from scipy import special, stats

from sm_ppl import ScoreMatchingError
from sm_ppl.errors import ModelError
from sm_ppl.tracing.binding import bind_program
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.site import Site

X = np.random.default_rng(0).normal(size=60)


@pytest.mark.parametrize(
    "log_density, cause",
    [
        (lambda y, t: {}["rate"], r"raised KeyError: 'rate'\n  File .*test_model_errors.py.*\{\}\["),
        (lambda y, t: 1 / 0, r"raised ZeroDivisionError: division by zero\n  File [^\n]*$"),
        (lambda y, t: y[:7] + y * t, r"y\[:7\].*\nThe arguments have the shapes x \(60,\)"),
    ],
)
def test_a_failure_of_the_model_leads_with_its_exception_and_line(lib, log_density, cause):
    def model(x):
        t = lib.param("t", 1)
        lib.observe(lib.sm.Unnormalized(lambda y: log_density(y, t)), x)

    with pytest.raises(ModelError, match=cause) as caught:
        lib.sm.fit(model, X)
    assert caught.value.__cause__ is not None


def test_failures_of_tables_networks_and_the_hosts_own_densities(lib):
    with pytest.raises(ModelError, match="KeyError: 'z'"):
        lib.sm.fit(lambda table: lib.with_params(table["z"]), pd.DataFrame({"y": X}))
    with pytest.raises(ScoreMatchingError, match="not numeric in column 'name'"):
        lib.sm.fit(lib.with_params, pd.DataFrame({"y": X, "name": "a"}))
    with pytest.raises(ModelError, match=r"shapes x \(60,\)"):
        lib.sm.fit(lambda x: lib.observe(lib.dist.Normal(lib.param("t", [0, 0]), 1.0), x), X)
    with pytest.raises(ModelError, match="AttributeError"):
        lib.sm.fit(lib.with_params, X, objective=lib.sm.Exact(lambda y: y.no_such_thing))
    with pytest.raises(ModelError, match="ZeroDivisionError"):
        lib.potential(lambda z: 1 / 0, 0.0).score(1.0)
    network = lib.xp.nn.Linear(3, 1) if lib.is_pyro else pytest.importorskip("equinox").nn.Linear(5, 1, key=lib.key())
    with pytest.raises(ModelError, match="The network raised"):
        lib.sm.from_energy(network, example=np.zeros(2))


@pytest.mark.parametrize("owner, name", [(Program, "transform"), (Site, "declared")])
def test_a_bug_of_the_library_is_not_blamed_on_the_model(lib, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *args: [][0])
    with pytest.raises(IndexError):
        lib.sm.fit(lib.with_params, X)


@pytest.mark.parametrize("sites", ["y", "x"])
def test_ordered_logistic_scored_or_beside_a_scored_site(lib, rng, sites):
    def model(x, y):
        t = lib.param("t", 0)
        with lib.plate("answers", len(y)):
            lib.sample("y", lib.dist.OrderedLogistic(t, lib.array([-1, 1])), obs=y)
        if sites == "x":
            lib.observe(lib.gaussian(lib.param("loc", 0), 1.0), x)

    y = np.digitize(rng.logistic(0.7, 1, 500), [-1, 1])
    assert_recovers(lib.sm.fit(model, X, y, sites=sites), 0.7, 0.1)


def test_one_hot_and_relaxed_rows(rng):
    pytest.importorskip("pyro")
    lib, logits = Library("pyro"), np.array([0, 1.0, -0.5])

    def model(make, y, x=None):
        lib.observe(make(logits=lib.xp.cat([lib.array([0]), lib.param("t", [0, 0])])), y, "y")
        if x is not None:
            with lib.plate("others", len(x)):
                lib.sample("x", lib.gaussian(lib.param("loc", 0), 1.0), obs=x)

    def relaxed(logits):
        return lib.dist.RelaxedOneHotCategorical(lib.array(2.0), logits=logits)

    soft = special.softmax((logits + rng.gumbel(size=(500, 3))) / 2, 1)
    hard = np.eye(3)[soft.argmax(1)]
    for make, *args in [(relaxed, soft), (relaxed, soft, X), (lib.dist.OneHotCategorical, hard, X)]:
        assert_recovers(lib.sm.fit(partial(model, make), *args), logits[1:], 0.2)
    with pytest.raises(ScoreMatchingError, match="fixes the sum of a row"):
        lib.sm.fit(partial(model, lib.dist.OneHotCategorical), hard)


def test_subclasses_are_known_by_what_they_are_and_not_by_their_names(lib, rng):
    class Direction(lib.dist.VonMises):
        pass

    class NotCategorical(lib.dist.Normal):
        pass

    class Shifted(lib.dist.TransformedDistribution):
        def __init__(self, rate):
            super().__init__(lib.dist.Exponential(rate), lib.dist.transforms.AffineTransform(2.0, 1.0))

    def fit(make, x):
        return lib.sm.fit(lambda x: lib.sample("x", make(lib.param("t", 1, "positive")), obs=x), x)

    assert_close(fit(lambda t: NotCategorical(t, 1.0), X + 3).params["t"], X.mean() + 3)
    assert_recovers(fit(lambda t: Direction(lib.array(3.0), t), stats.vonmises(0.5, 3).rvs(900, rng)), 0.5, 0.1)
    assert_recovers(fit(Shifted, 2 + rng.exponential(0.5, 900)), 2, 0.15)


def test_densities_that_index_with_their_data(lib, rng):
    class Tabulated(lib.dist.Poisson):
        def log_prob(self, value):
            return (self.rate * lib.array([0, 1, 2]))[value]

    def model(y):
        mixing, logits = lib.dist.Categorical(lib.array([0.5, 0.5])), lib.param("t", [[0, 1, 2], [2, 1, 0]])
        if lib.is_pyro:
            mixture = lib.dist.MixtureSameFamily(mixing, lib.dist.Categorical(logits=logits))
        else:
            components = [lib.dist.Categorical(logits=row) for row in logits]
            mixture = lib.dist.MixtureGeneral(mixing, components, support=components[0].support)
        lib.sample("mixed", mixture, obs=y)
        lib.sample("own", Tabulated(lib.array(1.0)), obs=y)

    host, y = lib.sm.fit.__self__._host, np.arange(3)
    with host.isolated():
        program = bind_program(host, model, (y,))
        sites = program.at(host.backend.array(program.start)).sites
        assert_close(sites["own"].log_prob(host.backend), y)
        assert_close(sites["mixed"].log_prob(host.backend), np.log(special.softmax([y, -y], 1).mean(0)))
