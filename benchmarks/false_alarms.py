"""How often `goodness_of_fit` rejects a true model at the 5% level, at 200 rows."""

import argparse
import warnings

import numpy as np
from laws import LAWS

import sm_ppl.pyro as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--repeats", type=int, default=300)
repeats = parser.parse_args().repeats
warnings.simplefilter("ignore", sm.ScoreMatchingWarning)

print("| model | false alarms |\n|---|---|")
for name in ("Gaussian, scales 0.1 to 10", "gamma, shape 3", "von Mises-Fisher", "Conway-Maxwell-Poisson"):
    law, rng = LAWS[name], np.random.default_rng(0)
    fits = (sm.fit(law.model, law.draw(rng, 200), refine=False, progress=False) for _ in range(repeats))
    rate = np.mean([sm.goodness_of_fit(fit, seed=seed).pvalue < 0.05 for seed, fit in enumerate(fits)])
    print(f"| {name} | {rate:.1%} |", flush=True)
