"""The code in the docs gives known answers, and the examples run and save their plots. Select with ``-m docs``."""

import re
import runpy
import sys
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import Library, assert_close, assert_recovers, draws, numpy
from scipy import special

pytestmark = [pytest.mark.docs, pytest.mark.filterwarnings("ignore:The chains may not have converged")]

ROOT = Path(__file__).parents[1]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if "import sm_ppl" in path.read_text()]
SHORTER = {"digits": ["--steps", "300"]}


@pytest.fixture
def source(path, tmp_path, monkeypatch):
    text = path.read_text()
    host = re.search(r"import sm_ppl\.(\w+)", text)[1]
    pytest.importorskip(host)
    Library(host)
    monkeypatch.chdir(tmp_path)
    yield text
    plt.close("all")


def assert_finite(printed):
    """ArviZ labels a range of Pareto k with "Inf", which is not how NumPy prints a number."""
    assert re.search(r"\d", printed) and not re.search(r"\b(nan|NaN|inf)\b", printed), printed


def table_row(printed, label):
    """The first two numbers of the first printed row with this label: an estimate and its spread."""
    return np.array(re.search(rf"^{re.escape(label)} +(\S+) +(\S+)", printed, re.M).groups(), float)


def assert_printed(printed, label, truth, largest_stderr):
    estimate, stderr = table_row(printed, label)
    assert abs(estimate - truth) < 4 * stderr < 4 * largest_stderr


def geyser(page, printed):
    """36% of Old Faithful's eruptions last under three minutes."""
    t, z = [table_row(printed, label)[0] for label in ("t[0]", "t[1]", "t[2]", "tail")], np.linspace(-4, 4, 800)
    assert_close(special.softmax(np.c_[z, z**2, z**3, -(z**4)] @ t)[z < -0.5].sum(), 0.36, atol=0.03)


def getting_started(page, printed):
    """The data is symmetric, and the score is that of the guide's median."""
    assert_printed(printed, "tilt", 0, 0.5)
    for result in (page.idata, page.approximate):
        assert abs(draws(result, "tilt").mean()) < 4 * draws(result, "tilt").std()
    predicted = draws(page.idata, "x", "posterior_predictive")
    assert predicted.shape == (200, 300) and predicted.std() == pytest.approx(numpy(page.x).std(), rel=0.3)
    tilt, tail = (np.median(draws(page.approximate, name)) for name in ("tilt", "tail"))
    assert_close(page.density.score(page.x[:3]), tilt - 4 * tail * numpy(page.x[:3]) ** 3, 0.1, 0.1)


def likelihood(page, printed):
    """The counts are Poisson with mean 4."""
    assert_recovers(page.fit, [np.log(4), 1], 0.3)
    (log_rate, dispersion), counts = numpy(page.fit.params["t"]), np.arange(100)
    log_z = special.logsumexp(log_rate * counts - dispersion * special.gammaln(counts + 1))
    assert_close(float(re.search(r"LogNormalizer\(value=.*?(\d+\.\d+)", printed)[1]), log_z, 1e-5)
    assert float(printed.split()[-1]) > 0.001


def supports(page, printed):
    """The wind's speed is standard exponential in every direction, and the axes gather round the first."""
    assert_printed(printed, "t[0]", 1, 0.15)
    assert_printed(printed, "t[1]", 0, 0.15)
    assert abs(np.linalg.eigh(numpy(page.sm.Bingham.unpack(page.fit.params["quadratic"])))[1][0, -1]) > 0.98


def networks(page, printed):
    """The first cluster has 0.8 of the rows, and a reading of -1 is exp(-8 / 17) times as likely under it."""
    assert_close(np.mean(draws(page.idata, "x").sum(1) > 0), 0.8, atol=0.1)
    assert_close(np.mean(draws(page.posterior, "z").sum(1) > 0), special.expit(np.log(4) - 8 / 17), atol=0.1)


def analyses(page, printed):
    """The data was drawn with these values."""
    assert_close(np.sort(numpy(page.mixed.params["shares"])), [0.3, 0.7], atol=0.08)
    assert (np.isnan(page.votes) | (page.completed.to_numpy() == page.votes)).all()
    assert_recovers(page.truncated, 1, 0.1, "loc")
    assert_recovers(page.censored, 2, 0.2, "rate")
    assert abs(np.log(draws(page.idata, "tau") / 4).mean()) < 4 * np.log(draws(page.idata, "tau")).std()


def fields(page, printed):
    """The nodes were drawn independently, with a slope of one."""
    t = draws(page.idata, "t")
    assert (np.abs(t.mean(0) - [0, 1, 0]) < 4 * t.std(0)).all()
    assert (np.isnan(page.x) | (draws(page.completed, "x", "posterior_predictive") == page.x)).all()
    assert_close(draws(page.new, "x", "posterior_predictive").mean(), np.nanmean(page.x), atol=0.03)
    assert_close(draws(page.smoothed, "effect").mean(0), np.log(page.rates), atol=0.6)


def graphs(page, printed):
    assert sorted(page.graph.edges) == [(0, 1), (1, 2), (2, 3)]
    assert page.survey.to_networkx().has_edge("Sex", "Height")


def recipes(page, printed):
    means = page.looms.groupby("wool")["breaks"].mean()
    assert_close(page.breaks.summary()["estimate"]["beta[wool B]"], np.log(means["B"] / means["A"]), atol=1e-3)
    assert_close(draws(page.directions, "angle").mean(), np.pi / 2, atol=0.2)  # The wide axis points east.
    assert (page.mode.inv() * page.rotations.mean()).magnitude() < 1e-2
    assert_close(page.decode(page.encode(page.orders)), page.orders)
    every, own = (np.square(each - np.arange(5)).sum(1) for each in (list(permutations(np.arange(5))), page.orders))
    assert_close(special.softmax(-page.rankings.params["agreement"] * every) @ every, own.mean(), 1e-4)
    assert_printed(printed, "coupling[N1, N2]", 0.49, 0.03)


CHECKS = {
    "recipes": recipes,
    "fields": fields,
    "analyses": analyses,
    "README": geyser,
    "architecture": lambda page, _: assert_recovers(page.fit, 0, 0.1),
    "checks": lambda page, _: assert_close(page.laplace.score(np.array([-2.0, 3.0])), [1, -1]),
    "choosing": lambda page, _: assert_close(np.quantile(draws(page.draws, "x"), [0.16, 0.84]), [-1, 1], atol=0.3),
    "graphs": graphs,
    "likelihood": likelihood,
    "models": lambda page, _: assert_recovers(page.fit, 2, 0.2, "rate"),
    "networks": networks,
    "numpyro": getting_started,
    "pyro": getting_started,
    "saving": lambda _, printed: assert_printed(printed, "t", 1, 0.25),
    "scale": lambda _, printed: assert_printed(printed, "t", 1, 0.005),
    "supports": supports,
}
"""What each page with code must give, from its variables and its printed output."""


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_page(path, source, capsys):
    code, variables = "\n".join(re.findall(r"```python\n(.*?)```", source, re.S)), {"__name__": "__main__"}
    exec(code, variables)
    printed = capsys.readouterr().out
    if "print(" in code:
        assert_finite(printed)
    CHECKS[path.stem](SimpleNamespace(**variables), printed)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, source, monkeypatch, capsys):
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "argv", [path.name, *SHORTER.get(path.stem, [])])
    runpy.run_path(str(path), run_name="__main__")
    assert_finite(printed := capsys.readouterr().out)
    if path.stem.startswith("geyser"):
        alone, default = map(float, re.findall(r"under 3 minutes.*: (\S+)", printed))
        assert alone > 0.8 and abs(default - 0.36) < 0.03 and "away from the rows" in printed
    if path.stem == "restored_digits":
        learned, gaussian = np.array(re.findall(r"RMS error (\S+) .* hold (\d+)%", printed), float)
        assert learned[0] < gaussian[0] and learned[1] > 80
    if path.stem == "bramble_map":
        seen, low, high = map(int, re.search(r"canes: (\d+), predicted (\d+) to (\d+)", printed).groups())
        assert low < seen < high
    assert "save" not in source or list(Path("output").glob(f"{path.stem}*.png"))
