"""Friendships in a karate club that split in two, as one draw from an exponential random graph model.

Data: Zachary (1977), as `karate_club_graph` in networkx.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import numpyro
import numpyro.distributions as dist
from figures import save

import sm_ppl.numpyro as sm

DECAY = 0.5
graph = nx.karate_club_graph()
size, club = len(graph), np.array([graph.nodes[node]["club"] for node in graph])
first, second = np.triu_indices(size, 1)
ties, same_club = nx.to_numpy_array(graph, weight=None)[first, second], club[first] == club[second]
slots = np.zeros((size, size), int)
slots[first, second] = slots[second, first] = np.arange(len(ties))


def adjacency(y):
    return y[..., slots] * (1 - np.eye(size))


def shared_partners(y):
    return (adjacency(y) @ adjacency(y))[..., first, second]


def model(ties):
    density, homophily, closure = (numpyro.param(name, 0.0) for name in ("density", "homophily", "closure"))

    def log_density(y):
        # Each further shared partner counts for less. A plain count of triangles is refused as degenerate.
        weighted = np.exp(DECAY) * (1 - jnp.exp(np.log1p(-np.exp(-DECAY)) * shared_partners(y)))
        return (y * (density + homophily * same_club + closure * weighted)).sum(-1)

    numpyro.sample(
        "ties", sm.Unnormalized(log_density, support=dist.constraints.boolean, event_shape=len(ties)), obs=ties
    )


fit = sm.fit(model, ties)
print(fit)
drawn = sm.sample_predictive(model, fit, ties, num_samples=200, seed=0)["posterior_predictive"]["ties"].to_numpy()[0]

_, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.4))
nx.draw(
    graph,
    nx.spring_layout(graph, seed=0),
    left,
    node_size=50,
    node_color=club == club[0],
    cmap="coolwarm",
    edge_color="0.7",
)
left.set_title("the club, by the side that members took")
checks = [
    (middle, "shared partners", "ties", lambda y: shared_partners(y)[y > 0]),
    (right, "degree", "members", lambda y: adjacency(y).sum(1)),
]
for axes, name, unit, values in checks:
    seen, *others = (np.bincount(values(y).astype(int), minlength=size)[:18] for y in (ties, *drawn))
    axes.fill_between(range(18), *np.quantile(others, [0.05, 0.95], axis=0), alpha=0.3, label="90% of draws")
    axes.plot(seen, "k.-", label="observed")
    axes.set(xlabel=name, ylabel=unit, xticks=range(0, 18, 3))
middle.legend(frameon=False)
save("karate_network")
