"""Each workload beside its peer, in one run, once their answers agree. Needs the `benchmarks` extra."""

import argparse
import json
import os
import re
import subprocess
import sys
import warnings
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from workloads import Library

HOSTS = {"pyro": "Pyro", "numpyro": "NumPyro"}


class Row(NamedTuple):
    """`workload` is a module, a function and its arguments. The last of `runs` counts, and they share a disk cache."""

    workload: str
    work: str
    peer: str
    target: float
    hosts: tuple[str, ...] = tuple(HOSTS)
    runs: int = 1
    peer_host: str | None = None


SVI, NUTS = "torchebm, or by hand in JAX", "NumPyro's NUTS, Z by hand"
ROWS = [
    Row("steps network_step exact", "SVI step, MLP energy, exact", SVI, 4),
    Row("steps network_step sliced", "SVI step, MLP energy, sliced", SVI, 1.3),
    Row("steps network_step denoising", "SVI step, MLP energy, denoising", SVI, 0.8),
    Row("steps guide_step", "SVI step with an autoguide", "`Trace_ELBO`, normal model", 1),
    Row("steps training_step exact", "`fit` of an MLP energy, exact", "torchebm", 2, peer_host="pyro"),
    Row("steps training_step sliced", "`fit` of an MLP energy, sliced", "torchebm", 1.3, peer_host="pyro"),
    Row("posteriors count_regression", "Posterior, count regression", NUTS, 4, peer_host="numpyro"),
    Row("posteriors count_hierarchy", "The same with 60 intercepts", NUTS, 2, peer_host="numpyro"),
    Row(
        "posteriors small_posterior",
        "Small posterior, second process",
        "NumPyro's NUTS",
        1.5,
        runs=2,
        peer_host="numpyro",
    ),
    Row("posteriors torus", "Posterior, torus graph", "hand-written factor", 40, ("pyro",)),
    Row("posteriors graph", "Posterior, 77-parameter graph", "hand-written factor", 30, ("numpyro",)),
    Row("fits ising_fit", "Second `fit`, 25-node Ising model", "25 logistic regressions", 0.2),
    Row("fits ising_predictive", "20 data sets from it", "200 NumPy Gibbs sweeps each", 1),
    Row("fits gaussian_fit", "Second `fit`, Gaussian graph, 1e6 rows", "closed form in NumPy", 0.5),
]


def run_side(side, host, module, function, *args):
    warnings.simplefilter("ignore")
    found = getattr(import_module(f"workloads.{module}"), function)(Library(host), side == "ours", *args)
    print(json.dumps({name: np.asarray(value).tolist() for name, value in found._asdict().items()}))


def measure(row, side, host):
    command = [sys.executable, __file__, "--side", side, host, *row.workload.split()]
    with TemporaryDirectory() as cache:
        for _ in range(row.runs):
            output = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": cache})
    return json.loads(output.splitlines()[-1])


def significant(value):
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def lines_of(row, hosts):
    peers = {}
    for host in [host for host in row.hosts if host in hosts]:
        if (peer := row.peer_host or host) not in peers:
            peers[peer] = measure(row, "theirs", peer)
        ours, theirs = measure(row, "ours", host), peers[peer]
        gap = np.abs(np.subtract(ours["answer"], theirs["answer"])) / np.maximum(ours["tolerance"], theirs["tolerance"])
        assert gap.max() < 1, f"{row.work}: the answers differ by {gap.max():.3g} tolerances"
        unit = ours["unit"]
        ratio = (ours["value"] / theirs["value"]) ** (1 if unit == "ESS/s" else -1)
        figures = [f"{significant(each['value'])} {unit}" for each in (ours, theirs)]
        # The targets for networks in SVI are against torchebm, which NumPyro's users cannot pick.
        targeted = row.peer != SVI or host == "pyro"
        verdict = f"{row.target}x{', missed' * (ratio < row.target)}" * targeted
        yield f"| {' | '.join([row.work, HOSTS[host], row.peer, *figures, f'{ratio:.3g}x', verdict])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=HOSTS)
    parser.add_argument("--write", action="store_true", help="replace the table in docs/benchmarks.md")
    parser.add_argument("--side", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        return run_side(*options.side)
    lines = ["| work | host | peer | ours | peer's | speed-up | target |", "|---|---|---|---|---|---|---|"]
    for row in ROWS:
        for line in lines_of(row, options.hosts) if re.search(options.only, row.workload) else ():
            lines.append(line)
            print(line, flush=True)
    if options.write:
        page = Path(__file__).parents[1] / "docs" / "benchmarks.md"
        page.write_text(re.sub(r"\| work \| host .*?\n\n", "\n".join(lines) + "\n\n", page.read_text(), flags=re.S))


if __name__ == "__main__":
    main()
