"""Root mean squared error of the default fit over the Cramer-Rao bound, at 500 rows.

The bound is measured on the same data sets, as the error of an ideal estimator, which cancels most noise.
"""

import argparse
import warnings

import numpy as np
from laws import LAWS

import sm_ppl.pyro as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--repeats", type=int, default=200)
parser.add_argument("--only", default="", help="a part of the models' names")
parser.add_argument("--alone", action="store_true", help="score matching, in place of the default")
options = parser.parse_args()
warnings.simplefilter("ignore", sm.ScoreMatchingWarning)

print("| model | mean over parameters | worst parameter |\n|---|---|---|")
for name, law in LAWS.items():
    if options.only in name:
        rng = np.random.default_rng(0)
        data = [law.draw(rng, 500) for _ in range(options.repeats)]
        fits = [sm.fit(law.model, x, refine=False if options.alone else "auto", progress=False) for x in data]
        errors = np.array([fit.params["t"].numpy() for fit in fits]) - law.truth
        ratios = np.linalg.norm(errors, axis=0) / np.linalg.norm([*map(law.efficient_error, data)], axis=0)
        print(f"| {name} | {ratios.mean():.2f} | {ratios.max():.2f} |", flush=True)
