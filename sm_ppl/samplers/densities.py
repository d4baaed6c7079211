"""Draws from a fitted density, by the method that it needs."""

from math import prod

import numpy as np

from sm_ppl.errors import ScoreMatchingError, require_room
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.run import Sampling, run_chains
from sm_ppl.samplers.tempering import TemperedChains
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.network import Network

MIN_PARTICLES, MIN_PARTICLES_BY_ROW = 2000, 250  # Fewer would leave the modes' weights too uncertain.
_SLOW_LAG = 5  # With a correlation of a half at this lag, fifteen draws are worth one.


def sample_density(
    host: Host, density: Conditional, settings: Sampling, rng: np.random.Generator, auto: bool, network: Network | None
) -> tuple[Draws, str]:
    """The draws and their method. With `auto`, the method gives way to tempering where chains would not mix."""
    rows, support, method = prod(density.batch_shape), density.block.support, settings.method
    chains, count = settings.num_chains, settings.num_samples
    require_room(chains * count * rows * density.block.width, "Ask for fewer draws, or pass fewer rows.")
    if not auto and method != "tempered":
        index = np.arange(rows) if density.batch_shape else rng.integers(len(density.points), size=(chains, 1))
        start = np.broadcast_to(density.points[index], (chains, rows, density.block.width))
        return run_chains(host, support, density.log_density, start, settings, rng), method
    tempered = TemperedChains(density, host.backend, rng)
    host.backend.plan.note("Modes", f"pilot chains found {'separated modes' if tempered.separated else 'no barrier'}")
    if auto and not tempered.separated:
        start = tempered.space.rows(tempered.settled[np.arange(chains) % len(tempered.settled)])
        draws = run_chains(host, support, density.log_density, start, settings, rng, tempered.root)
        if network or method != "nuts" or not is_slow(draws.positions):
            return draws, method
        host.backend.plan.note("Modes", "NUTS seldom crossed a valley that the pilot chains' longer steps did")
    if auto and network and network.trained:
        # Training at one noise level leaves the weights of separated modes arbitrary, so the data sets them.
        if network.data is None:
            raise ScoreMatchingError(
                "Site 'x' has separated modes, whose weights this network did not learn. Pass its data to load, or "
                "train a noise-conditional network and use method='annealed'."
            )
        method, steps, positions = "mala", 50, tempered.mcmc(rng.choice(network.data, (chains * count, 1)), 1)[0]
    else:
        with progress_bar(settings.progress, "tempered") as bar:
            particles = tempered.smc(chains, max(count, MIN_PARTICLES // rows, MIN_PARTICLES_BY_ROW), bar.update)
        method, steps, positions = "tempered", particles.stages, np.concatenate(particles.positions[:, :count])
    lp = tempered.log_density(positions).sum(-1).reshape(chains, count)
    found = tempered.space.rows(positions).reshape(chains, count, rows, -1)
    return Draws.of(found, steps, tempered.chains.route, lp=lp), method


def is_slow(positions: np.ndarray) -> bool:
    """Whether some coordinate, with its tails cut, is still much the same long after."""
    x = np.clip(positions, *np.quantile(positions, [0.05, 0.95], axis=(0, 1)))
    x = x - x.mean((0, 1))
    return bool(((x[:, _SLOW_LAG:] * x[:, :-_SLOW_LAG]).sum((0, 1)) > np.square(x).sum((0, 1)) / 2).any())
