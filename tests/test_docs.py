"""The code in the docs and the examples runs, and the examples save their plots."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from helpers import Library

pytestmark = pytest.mark.filterwarnings("ignore:The chains may not have converged")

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


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_page(path, source):
    namespace = {"__name__": "__main__"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", source, re.S)), namespace)
    assert "sm" in namespace


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, source, monkeypatch, capsys):
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "argv", [path.name, *SHORTER.get(path.stem, [])])
    runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed and not re.search(r"\bnan\b", printed, re.I)
    assert "save" not in source or list(Path("output").glob(f"{path.stem}*.png"))
