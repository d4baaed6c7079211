"""Draws from a fitted density, by the method that it needs."""

from dataclasses import replace
from math import prod

import numpy as np

from sm_ppl.errors import ScoreMatchingError, require_room
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.run import Draws, Sampling, run_chains
from sm_ppl.samplers.tempering import Explorer
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.network import Network


def sample_density(
    host: Host,
    density: Conditional,
    plan: Sampling,
    rng: np.random.Generator,
    automatic: bool,
    network: Network | None,
) -> tuple[Draws, str]:
    """The draws and their method. An `automatic` plan gives way to tempering where chains would not mix."""
    rows, support, chains = prod(density.batch_shape), density.block.support, plan.num_chains
    require_room(chains * plan.num_samples * rows * density.block.width, "Ask for fewer draws, or pass fewer rows.")
    if not automatic and plan.method != "tempered":
        index = np.arange(rows) if density.batch_shape else rng.integers(len(density.points), size=(chains, 1))
        start = np.broadcast_to(density.points[index], (chains, rows, density.block.width))
        return run_chains(host, support, density.log_density, start, plan, rng), plan.method
    explorer = Explorer(density, host.backend, rng)
    space = explorer.space
    if plan.method != "tempered" and not explorer.separated:
        settled = explorer.pilot["position"][-1]
        start = space.rows(settled[np.arange(chains) % len(settled)])
        return run_chains(host, support, density.log_density, start, plan, rng, explorer.chains.root), plan.method
    if automatic and network and network.trained:
        plan, steps = replace(plan, method="mala"), 50
        positions = _from_data(explorer, network, chains * plan.num_samples)
    else:
        with progress_bar(plan.progress, "tempered") as bar:
            population = explorer.temper(chains, max(plan.num_samples, 2000 // rows, 250), bar.update)
        plan, steps = replace(plan, method="tempered"), population.temperatures
        positions = population.positions[:, : plan.num_samples].reshape(-1, *population.positions.shape[2:])
    shape = chains, plan.num_samples
    level = explorer.levels(positions)[0].sum(-1).reshape(shape)
    stats = {"lp": level, "diverging": np.zeros(shape, bool), "n_steps": np.full(shape, steps)}
    return Draws(space.rows(positions).reshape(*shape, rows, -1), stats, explorer.route), plan.method


def _from_data(explorer: Explorer, network: Network, count: int) -> np.ndarray:
    """Training at one noise level leaves the weights of separated modes arbitrary, so the data sets them."""
    if network.data is None:
        raise ScoreMatchingError(
            "Site 'x' has separated modes, whose weights this network did not learn. Pass its data to load, or "
            "train a noise-conditional network and use method='annealed'."
        )
    return explorer.follow(network.data[explorer.rng.integers(len(network.data), size=(count, 1))], 1)[0]
