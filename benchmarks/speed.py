"""Each workload beside its peer, in one run. Needs the `benchmarks` extra."""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from steps import exact_rows, mala_rows, training_rows

HERE = Path(__file__).parent


def posterior(*arguments):
    done = subprocess.run([sys.executable, HERE / "posteriors.py", *arguments], capture_output=True, check=True)
    found = json.loads(done.stdout)
    return found | {"rate": found["ess"] / found["seconds"]}


def posterior_rows():
    rates = {}
    for title, name, host, target in [
        ("Geyser posterior", "geyser", "Pyro", None),
        ("Geyser posterior", "geyser", "NumPyro", None),
        ("Torus graph posterior", "torus", "Pyro", 40),
        ("77-parameter graph posterior", "graph", "NumPyro", 30),
        ("Student-t regression posterior", "student", "Pyro", 10),
        ("Student-t regression posterior", "student", "NumPyro", 1),
    ]:
        ours, theirs = (posterior(name, host.lower(), side) for side in ("ours", "theirs"))
        # The hand-written factor is not calibrated, so only the centres can agree.
        assert np.all(np.abs(np.subtract(ours["mean"], theirs["mean"])) < np.maximum(ours["sd"], theirs["sd"]))
        rates[host] = ours["rate"]
        yield f"{title}, {host}", "hand-written factor", ours["rate"], theirs["rate"], "ESS/s", target
        if ours["again"]:
            yield f"The same on new data, {host}", "our first call", ours["again"], ours["seconds"], "s", 5
    yield (
        "Student-t regression posterior, Pyro",
        "our NumPyro",
        rates["Pyro"],
        rates["NumPyro"],
        "ESS/s",
        0.33,
    )


SECTIONS = {"posteriors": posterior_rows, "exact": exact_rows, "training": training_rows, "mala": mala_rows}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
parser.add_argument("--write", action="store_true", help="replace the table in docs/benchmarks.md")
options = parser.parse_args()

lines = ["| work | peer | ours | peer's | speed-up | target |", "|---|---|---|---|---|---|"]
for section in options.only:
    for work, peer, ours, theirs, unit, target in SECTIONS[section]():
        ratio = ours / theirs if unit == "ESS/s" else theirs / ours
        verdict = f"{target}x{'' if ratio >= target else ', missed'}" if target else ""
        lines.append(f"| {work} | {peer} | {ours:.3g} {unit} | {theirs:.3g} {unit} | {ratio:.3g}x | {verdict} |")
        print(lines[-1], flush=True)
if options.write:
    page = HERE.parent / "docs" / "benchmarks.md"
    page.write_text(re.sub(r"\| work \| peer .*?\n\n", "\n".join(lines) + "\n\n", page.read_text(), flags=re.S))
