"""Time and memory of a 65-parameter Gaussian graph on memory-mapped rows of 10 columns."""

import argparse
import re
import threading
import time
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--host", default="numpyro")
parser.add_argument("--rows", type=float, nargs="+", default=[1e5, 1e6, 1e7])
options = parser.parse_args()
host, sm = import_module(options.host), import_module(f"sm_ppl.{options.host}")
start = sm.Unnormalized.backend.array(np.zeros(65))


def model(x):
    t = host.param("t", start)
    with host.plate("rows", len(x)):
        host.sample("x", sm.PairwisePower(t[:10], t[10:]), obs=x)


def watch():
    """Linux's count of the memory that is not a mapped file, so that the data is left out."""
    while True:
        peak[0] = max(peak[0], int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]))
        time.sleep(0.02)


peak, truth = [0], np.r_[np.zeros(10), np.eye(10)[np.triu_indices(10)]]
threading.Thread(target=watch, daemon=True).start()
print("| rows | seconds | peak memory of the process, GB | largest error, in standard errors |\n|---|---|---|---|")
for rows in map(int, options.rows):
    with TemporaryDirectory() as folder:
        x = np.lib.format.open_memmap(Path(folder, "x.npy"), "w+", np.float32, (rows, 10))
        np.random.default_rng(0).standard_normal(dtype=np.float32, out=x)
        peak[0], began = 0, time.perf_counter()
        table = sm.fit(model, x, progress=False).summary()
        error = np.abs((table["estimate"] - truth) / table["stderr"]).max()
        print(
            f"| {rows:,} | {time.perf_counter() - began:.0f} | {peak[0] / 1e6:.2f} | {error:.1f} |",
            flush=True,
        )
