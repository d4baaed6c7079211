"""Root mean squared error of the default fit over the Cramer-Rao bound, at 500 rows."""

import argparse
import warnings

import numpy as np
from laws import LAWS

import sm_ppl.pyro as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--repeats", type=int, default=400)
parser.add_argument("--only", default="", help="a part of the models' names")
options = parser.parse_args()
warnings.simplefilter("ignore", sm.ScoreMatchingWarning)

print("| model | mean over parameters | worst parameter |\n|---|---|---|")
for name, law in LAWS.items():
    if options.only in name:
        rng = np.random.default_rng(0)
        fits = [sm.fit(law.model, law.draw(rng, 500), progress=False) for _ in range(options.repeats)]
        errors = np.array([fit.params["t"].numpy() for fit in fits]) - law.truth
        ratios = np.sqrt(np.mean(errors**2, 0)) / law.bound(500)
        print(f"| {name} | {ratios.mean():.2f} | {ratios.max():.2f} |", flush=True)
