"""From a log density to draws, by MALA, unadjusted Langevin steps or the host's NUTS."""

from dataclasses import dataclass

import numpy as np

from sm_ppl.backends import Array, Function, Nuts, Slow
from sm_ppl.backends.linalg import over_points
from sm_ppl.errors import ScoreMatchingError, recovering, require_count, require_room
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.adaptation import adapt_root, inverse, multiply
from sm_ppl.samplers.chains import PILOT_SWEEPS, Chains, Draws
from sm_ppl.samplers.kernels import UNADJUSTED, kernels_for
from sm_ppl.samplers.space import Space, Target
from sm_ppl.supports import Support
from sm_ppl.tracing.host import Host

UNADJUSTED_ACCEPTANCE = 0.95  # Steps that MALA would almost always accept keep the unadjusted bias small.
_RETUNINGS = 3
_WIDTH_PER_CHAIN = 80  # Past it, the start of a warm-up has too few draws to show a covariance.
_HOPELESS = 255  # A dense preconditioner that leaves longer trajectories than this has the correlations wrong.
_SETTLING = 30  # The steps of a warm-up in which chains find the bulk.


@dataclass(frozen=True)
class Sampling:
    """What the user asked of a sampler."""

    method: str
    num_samples: int
    num_warmup: int
    num_chains: int
    progress: bool | None
    target_accept: float = 0.8

    def __post_init__(self) -> None:
        for name in ("num_samples", "num_warmup", "num_chains"):
            require_count(name, getattr(self, name))
        if not 0 < self.target_accept < 1:
            raise ScoreMatchingError(f"target_accept={self.target_accept!r} is not valid: it lies in (0, 1).")


def run_chains(
    host: Host,
    support: Support,
    log_density: Function,
    start: np.ndarray,
    settings: Sampling,
    rng: np.random.Generator,
    root: np.ndarray | None = None,
) -> Draws:
    """Sample from `start`, of shape (chains, rows, width). `root` is that of a preconditioner, if one is known."""
    require_room(settings.num_samples * start.size, "Ask for fewer draws, or pass fewer rows.")
    space = Space(host.backend, support, start.shape[-1])
    target, start = Target(space, space.lift(lambda x, _: log_density(x))), space.position(start)
    chains = Chains(target, rng, block=int(np.clip(5e6 // start.size, 2, 25)))
    if settings.method != "nuts" or root is None:
        chains.place(start)
    if settings.method == "nuts":
        if root is None:
            # The hosts' own adaptation is diagonal and assumes scales near one.
            chains.warm_up(PILOT_SWEEPS)
            start, root = chains.position, chains.root
        draws = _retuned_nuts(host, target, start, root, settings, rng)
    else:
        if root is not None:
            chains.precondition(root)
        if settings.method == "langevin":
            chains.target_accept = UNADJUSTED_ACCEPTANCE
        with progress_bar(settings.progress, settings.method, settings.num_warmup + settings.num_samples) as bar:
            thinning = chains.choose_thinning(chains.warm_up(settings.num_warmup, bar.update))
            if settings.method == "langevin":
                chains.kernels = kernels_for(space, UNADJUSTED)
            draws = chains.sample(settings.num_samples, thinning, bar.update)
    if not np.isfinite(draws.positions).all() or not np.isfinite(draws.stats["lp"]).all():
        raise ScoreMatchingError(
            f"method='{settings.method}' gave draws that are not finite. Check that the density can be normalized; "
            "if it has steep tails or edges, use method='mala' or 'nuts'."
        )
    return draws


def _retuned_nuts(
    host: Host, target: Target, start: np.ndarray, root: np.ndarray, settings: Sampling, rng: np.random.Generator
) -> Draws:
    """Where trajectories are long, as in a hierarchy, the warm-up so far gives a better `root` and starts again."""
    backend, width, found = host.backend, start.shape[-1], list[list[np.ndarray]]()
    if root.shape != (1, width, width):
        return _nuts(host, target, start, root, settings, rng, found, np.inf)
    # On a Gaussian their length grows as the fourth root of the dimension.
    learnable = width <= _WIDTH_PER_CHAIN * len(start)
    most_steps, before = 8 + 6 * width**0.25 if learnable else _HOPELESS, np.inf
    scores = over_points(
        backend, backend.grad(lambda x: target.log_density(x[None, None], None, ())), backend.chunk // 8
    )
    for _ in range(_RETUNINGS):
        try:
            return _nuts(host, target, start, root, settings, rng, found, most_steps)
        except Slow as slow:
            whitened = np.stack(list(map(np.concatenate, found)), 1)[_SETTLING:]
            window = start[0] + whitened[:, :, None] @ root[0].T
            if not learnable:
                # As in a horseshoe's funnels. The scales alone mix better there, and a step costs far less.
                root, start = np.linalg.norm(root, axis=2), window[-1]
                break
            root, start = adapt_root(root, window, scores(window.reshape(-1, width)).reshape(window.shape)), window[-1]
            if slow.steps > before / 2:  # The last one gained little, so the length is the posterior's own.
                break
            before = slow.steps
    return _nuts(host, target, start, root, settings, rng, found, np.inf)


def _nuts(
    host: Host,
    target: Target,
    start: np.ndarray,
    root: np.ndarray,
    settings: Sampling,
    rng: np.random.Generator,
    found: list[list[np.ndarray]],
    most_steps: float,
) -> Draws:
    """The host's NUTS (Hoffman and Gelman, 2014), in the coordinates that `root` whitens around the first start.

    `found` receives each chain's blocks of those.
    """
    xp, centre = host.backend.xp, start[:1]
    origin, factor = host.backend.array(centre), host.backend.array(root)
    found[:] = [[] for _ in start]

    def whitened(z: Array) -> Array:
        return xp.sum(target.log_density(origin + multiply(xp, factor, xp.reshape(z, centre.shape)), None, ()))

    def so_far() -> np.ndarray | None:
        """The chains that have come as far as the first."""
        chains = [np.concatenate(blocks)[settings.num_warmup :] for blocks in found if blocks]
        if not (chains := [chain for chain in chains if len(chain) == len(chains[0]) > 0]):
            return None
        positions = centre + multiply(np, root, np.reshape(chains, (-1, *centre.shape[1:])))
        return target.space.rows(positions.reshape(len(chains), -1, *centre.shape[1:]))

    def keep(chain: int, positions: np.ndarray) -> None:
        found[chain].append(positions)
        bar.update(len(positions))

    first = multiply(np, inverse(root), start - centre).reshape(len(start), -1)
    nuts = Nuts(settings.num_warmup, settings.num_samples, settings.target_accept, int(rng.integers(2**31)), most_steps)
    with (
        recovering(lambda _: None if (rows := so_far()) is None else Draws(rows, {}, "interrupted")),
        progress_bar(settings.progress, "nuts", len(start) * (nuts.warmup + nuts.draws)) as bar,
    ):
        stats, route = host.nuts(whitened, first, nuts, keep)
    return Draws(np.asarray(so_far()), stats, route)
