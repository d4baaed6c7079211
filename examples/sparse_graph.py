"""How the constituents of wine depend on each other: a lasso path, then a horseshoe prior on six of them.

Data: Forina and others (1991), as `load_wine` in scikit-learn.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from figures import save
from sklearn.datasets import load_wine

import sm_ppl.numpyro as sm

wine = load_wine(as_frame=True).data.rename(columns={"od280/od315_of_diluted_wines": "od_ratio"})
graph = sm.fit_graph(wine, family="truncated_gaussian")
print(graph)

few = wine[["alcohol", "malic_acid", "total_phenols", "flavanoids", "color_intensity", "hue"]]
rows, columns = np.triu_indices(6, 1)


def model(x):
    spread = numpyro.sample("spread", dist.HalfCauchy(0.3))
    with numpyro.plate("pairs", 15):
        local, z = numpyro.sample("local", dist.HalfCauchy(1.0)), numpyro.sample("z", dist.Normal(0.0, 1.0))
        # Piironen and Vehtari's regularized horseshoe, with a slab of width 3.
        interaction = numpyro.deterministic("interaction", z / jnp.hypot(1 / (spread * local), 1 / 3))
    with numpyro.plate("columns", 6):
        own = numpyro.sample("own", dist.HalfNormal(10.0))
    precision = jnp.diag(own).at[rows, columns].set(interaction).at[columns, rows].set(interaction)
    with numpyro.plate("wines", len(x)):
        numpyro.sample("x", sm.PairwisePower(jnp.zeros(6), sm.PairwisePower.pack(precision)), obs=x)


# For a Gaussian the score loses nothing, and spares each of a horseshoe's many steps a sum over draws.
standardized = (few - few.mean()) / few.std()
idata = sm.sample_posterior(model, standardized, refine=False, num_samples=750, target_accept=0.99, seed=0)
low, middle, high = np.quantile(-idata["posterior"]["interaction"], [0.05, 0.5, 0.95], axis=(0, 1))

_, axes = plt.subplots(1, 3, figsize=(15, 4.8), width_ratios=[1, 1.5, 0.7])
graph.plot_path(axes[0]).set_title("Lasso path")
graph.plot_graph(axes[1]).set_title("Selected by extended BIC")
pairs = [f"{few.columns[i]}, {few.columns[j]}" for i, j in zip(rows, columns, strict=True)]
axes[2].errorbar(middle, pairs, xerr=[middle - low, high - middle], fmt="o")
axes[2].axvline(0, color="0.7")
axes[2].set(title="Horseshoe posterior", xlabel="attraction, with 90% interval")
save("sparse_graph")
