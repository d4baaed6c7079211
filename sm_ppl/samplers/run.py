"""From a log density to draws, by any method."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function, Nuts
from sm_ppl.errors import ScoreMatchingError, recovering, require_count, require_room
from sm_ppl.progress import progress_bar
from sm_ppl.samplers.chains import Chains, Record, concatenate
from sm_ppl.samplers.langevin import multiply, unadjusted
from sm_ppl.samplers.space import Space
from sm_ppl.supports import Support
from sm_ppl.tracing.host import Host

_PILOT_STEPS = 300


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
        require_count("num_samples", self.num_samples)
        require_count("num_warmup", self.num_warmup)
        require_count("num_chains", self.num_chains)
        if not 0 < self.target_accept < 1:
            raise ScoreMatchingError(f"target_accept={self.target_accept!r} is not valid: it lies in (0, 1).")


class Draws(NamedTuple):
    """Positions of shape (chains, draws, rows, width), and ArviZ's statistics of shape (chains, draws)."""

    positions: np.ndarray
    stats: Record
    route: str


def run_chains(
    host: Host,
    support: Support,
    log_density: Function,
    start: np.ndarray,
    plan: Sampling,
    rng: np.random.Generator,
    root: np.ndarray | None = None,
) -> Draws:
    """Sample from `start`, of shape (chains, rows, width). `root` is a preconditioner, if one is known."""
    require_room(plan.num_samples * start.size, "Ask for fewer draws, or pass fewer rows.")
    space = Space(host.backend, support, start.shape[-1])
    lifted, start = space.lift(lambda x, _: log_density(x)), space.position(start)
    chains = Chains(space, lifted, rng, block=int(np.clip(5e6 // start.size, 2, 25)))
    if plan.method != "nuts" or root is None:
        chains.place(start)

    def in_rows(draws: Draws) -> Draws:
        return draws._replace(positions=space.rows(draws.positions))

    with recovering(lambda draws: draws and in_rows(draws)):
        if plan.method != "nuts":
            if root is not None:
                chains.precondition(root)
            draws = in_rows(_own_kernels(chains, plan))
        else:
            if root is None:
                # The hosts' own adaptation is diagonal and assumes scales near one.
                chains.warm_up(_PILOT_STEPS, lambda _: None)
                start, root = chains.position, chains.root
            draws = in_rows(_nuts(host, lambda z: lifted(z, None, ()), start, root, plan, rng))
    if not np.isfinite(draws.positions).all() or not np.isfinite(draws.stats["lp"]).all():
        raise ScoreMatchingError(
            f"method='{plan.method}' gave draws that are not finite. Check that the density can be normalized; "
            "if it has steep tails or edges, use method='mala' or 'nuts'."
        )
    return draws


def _own_kernels(chains: Chains, plan: Sampling) -> Draws:
    records: list[Record] = []
    with progress_bar(plan.progress, plan.method, plan.num_warmup + plan.num_samples) as bar:
        # Steps that MALA would almost always accept keep the unadjusted bias small.
        chains.acceptance = 0.95 if plan.method == "langevin" else 0.6
        thinning = chains.choose_thinning(chains.warm_up(plan.num_warmup, bar.update))
        if plan.method == "langevin":
            chains.kernel = unadjusted

        def keep(record: Record) -> None:
            records.append(record)
            bar.update(len(record["lp"]))

        with recovering(lambda _: _summarize(records, thinning, chains.route) if records else None):
            chains.draw(plan.num_samples, thinning, keep)
    return _summarize(records, thinning, chains.route)


def _summarize(records: list[Record], thinning: int, route: str) -> Draws:
    record = {name: values.swapaxes(0, 1) for name, values in concatenate(records).items()}
    summaries: dict[str, Function] = {
        "lp": np.sum,
        "energy": np.sum,
        "step_size": np.mean,
        "acceptance_rate": np.mean,
        "diverging": np.any,
    }
    stats = {name: summary(record[name], -1) for name, summary in summaries.items() if name in record}
    stats = {
        "diverging": np.zeros(stats["lp"].shape, bool),
        **stats,
        "n_steps": np.full(stats["lp"].shape, thinning),
    }
    return Draws(record["position"], stats, route)


def _nuts(
    host: Host,
    log_density: Function,
    start: np.ndarray,
    root: np.ndarray,
    plan: Sampling,
    rng: np.random.Generator,
) -> Draws:
    backend, xp, centre = host.backend, host.backend.xp, start[:1]
    origin, factor = backend.array(centre), backend.array(root)

    def whitened(z: Array) -> Array:
        return xp.sum(log_density(origin + multiply(xp, factor, xp.reshape(z, centre.shape))))

    inverse = 1 / root if root.ndim == 2 else np.linalg.inv(root)
    first = multiply(np, inverse, start - centre).reshape(len(start), -1)
    found: list[list[np.ndarray]] = [[] for _ in start]

    def positions(chains: list[np.ndarray]) -> np.ndarray:
        z = np.stack(chains)
        moves = multiply(np, root, z.reshape(-1, *centre.shape[1:]))
        return (centre + moves).reshape(*z.shape[:2], *centre.shape[1:])

    def so_far(_: None) -> Draws | None:
        """The finished chains, or else what there is of the first."""
        chains = [np.concatenate(chain)[plan.num_warmup :] for chain in found if chain]
        chains = [chain for chain in chains if len(chain) == len(chains[0]) > 0]
        return Draws(positions(chains), {}, "interrupted") if chains else None

    total = len(start) * (plan.num_warmup + plan.num_samples)
    with recovering(so_far), progress_bar(plan.progress, "nuts", total) as bar:

        def keep(chain: int, positions: np.ndarray) -> None:
            found[chain].append(positions)
            bar.update(len(positions))

        settings = Nuts(plan.num_warmup, plan.num_samples, plan.target_accept, int(rng.integers(2**31)))
        stats, route = host.nuts(whitened, first, settings, keep)
    return Draws(positions([np.concatenate(chain)[plan.num_warmup :] for chain in found]), stats, route)
