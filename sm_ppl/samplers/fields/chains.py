"""Chains over a whole field, which take up dearer moves until they mix."""

from collections.abc import Callable

import numpy as np

from sm_ppl.backends import Arrays, Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.samplers.fields.gaussian import Exact, Quadratic, factorize, is_gaussian, precision
from sm_ppl.samplers.fields.gradients import Flips, Hamiltonian
from sm_ppl.samplers.fields.intrinsic import Anchors
from sm_ppl.samplers.fields.moves import Gibbs, Metropolis, Move, Reflections
from sm_ppl.samplers.fields.target import POINT, FieldTarget, for_each

WINDOW = 12
"""The records over which mixing is judged, and that a chain takes to forget its start."""

MAX_AUTOCORRELATION = 3.5
"""The longest autocorrelation time of chains that mix, in records."""

MAX_THINNING = 128
"""The most sweeps between two records."""

_MAX_RECORD_COST, _MAX_COST_PER_VALUE = 1.5e7, 4000
"""About the most nanoseconds that those take in one chain: in any field, or in a large one for each value."""

_BUDGET, _BUDGET_PER_VALUE = 1e11, 2e6
"""The same for all that the chains run, past which they are given no more time."""

_PATIENCE = 4
"""The sweeps between records past which a further kind of move is worth its cost."""

_MAX_DRIFT, _SIGNIFICANCE = 0.15, 4.5
"""A change between the halves of a window counts past so many standard deviations, and so many standard errors."""

_STUCK = 20
"""The most that one pair of chains adds to the mean autocorrelation time."""

_MAX_EXACT = 12_000
"""The most nodes of a Gaussian field for which each chain keeps a factorization."""

_LEAST_CHAINS = 32


GiveUp = Callable[["FieldChains"], bool]
"""Says whether chains that have not mixed yet are not worth waiting for."""


class Unmixed(ScoreMatchingError):
    """Chains over a field did not reach its law in the time allowed."""


class Improper(ScoreMatchingError):
    """A field has infinite mass."""


class FieldChains:
    """With `clamped`, only the site's gaps move.

    Attributes
    ----------
    anchors : Anchors
        The nodes that stay at the data, since the field is flat without them.
    thinning : int
        The sweeps between two records.
    """

    def __init__(
        self, target: FieldTarget, rng: np.random.Generator, clamped: bool = False, generic: Arrays | None = None
    ) -> None:
        """`generic` is the context of the target's own run, unless that has a point."""
        self.target, self.rng, self.thinning, space = target, rng, 1, target.space
        self.gaussian, self.count = is_gaussian(target), max(target.chunk, _LEAST_CHAINS)
        self.anchors = Anchors.find(target, generic or {POINT: target.backend.numpy(target.run.point)}, self.gaussian)
        # A chain mixes faster with its level free. Its states are then shifted back.
        shifted = self.anchors.level & (not self.gaussian)
        self._shifted, self.start = self.anchors.nodes[shifted & (not clamped)], space.position(target.data)
        held = np.isin(np.arange(len(self.start)), self.anchors.nodes[~shifted])[:, None] | (clamped & ~target.gaps)
        self.frozen = held if target.support.coordinatewise else np.broadcast_to(held[:, :1], self.start.shape)
        self.positions, self._spent = self.start[None], 0.0
        self.reserve: list[type[Move]] = []
        if target.graph is None:
            kinds: list[type[Move]] = [*[Hamiltonian] * bool(space.free), *[Flips] * bool(space.discrete)]
        elif self.gaussian and len(target.data) <= _MAX_EXACT:
            kinds = [Exact]
        elif target.width == space.discrete == 1 and space.upper - space.lower == 1:
            kinds, self.reserve = [Gibbs], [Gibbs]
        else:
            kinds = [Metropolis]
            self.reserve = [
                *[Reflections] * bool(space.free or space.enumerable.any()),
                *[Hamiltonian] * bool(space.free),
            ]
        self.moves = [kind(target, self.frozen, rng) for kind in kinds]

    def __str__(self) -> str:
        return " and ".join(move.name for move in self.moves)

    @property
    def cost(self) -> float:
        """About the nanoseconds that one record of one chain takes."""
        return self.thinning * self.target.size * sum(move.cost for move in self.moves)

    @property
    def is_exhausted(self) -> bool:
        """Whether they may run no longer between two records."""
        most = max(_MAX_RECORD_COST, _MAX_COST_PER_VALUE * self.target.size)
        return self.thinning >= MAX_THINNING or 2 * self.cost > most or self.is_spent

    @property
    def is_spent(self) -> bool:
        return self._spent > max(_BUDGET, _BUDGET_PER_VALUE * self.target.size)

    @property
    def states(self) -> np.ndarray:
        states, graph, nodes = self.target.states(self.context, self.positions), self.target.graph, self._shifted
        if graph is None or not len(nodes):
            return states
        shifts = np.zeros((len(states), graph.components.max() + 1, self.target.width))
        shifts[:, graph.components[nodes]] = self.start[nodes] - states[:, nodes]
        return states + shifts[:, graph.components]

    def improper(self, context: Arrays) -> np.ndarray:
        """Flags the contexts in which the mass is seen to be infinite."""
        target, free = self.target, np.flatnonzero(~self.frozen[:, 0])
        if not (self.gaussian and target.graph):
            return target.rises(context)
        each = Quadratic.at(target, context)
        return np.array([factorize(precision(target.graph, own.entries), free) is None for own in each])

    def place(self, context: Arrays) -> None:
        """A chain for each context. They go on from where the last chains were."""
        self.context, self.count = context, len(next(iter(context.values())))
        self.positions = self.positions[np.arange(self.count) % len(self.positions)]
        for move in self.moves:
            move.place(context)
        if any(isinstance(move, Exact) and not move.proper.all() for move in self.moves):
            raise self._improper()

    def place_all(self, context: Arrays) -> None:
        """All chains in one context."""
        if not isinstance(self.moves[0], Exact) and self.improper(for_each(context, 1))[0]:
            raise self._improper()
        self.place(for_each(context, self.count))

    def record(self, observe: Function, records: int) -> np.ndarray:
        """``observe(context, states)`` after each run of `thinning` sweeps, on the first axis."""
        found = []
        for _ in range(records):
            self._advance(False)
            found.append(observe(self.context, self.states))
        return np.array(found)

    def burn(self, records: int) -> None:
        """The moves tune themselves in the first half."""
        for record in range(1 if isinstance(self.moves[0], Exact) else records):
            self._advance(2 * record < records)

    def restart(self) -> None:
        """From the data."""
        self.positions, self.thinning = self.start[None], max(self.thinning // 2, 1)

    def equilibrate(
        self, observe: Function, scatter: bool = False, give_up: GiveUp | None = None, copies: int | None = None
    ) -> np.ndarray:
        """Run until what the chains `observe` agrees among them and over time, and give its records.

        With `scatter` they first move to far apart states, so that any other phase of the field is found. All chains
        have one context, or else each so many `copies` in a row do.
        """
        if isinstance(self.moves[0], Exact):
            return self.record(observe, WINDOW)
        if scatter:
            self._scatter()
        waited = False
        while True:
            self.burn(WINDOW // 2)
            records = self.record(observe, WINDOW)
            if not np.isfinite(records).all():
                raise Unmixed(f"{self.target.label}: its draws have a log density or a gradient that is not finite.")
            drifts, times = _judge(records.reshape(WINDOW, -1, copies or self.count, records.shape[-1]))
            # Once no move is left, a few contexts far out in the tails need not hold up the rest.
            outliers = np.inf if self.reserve or not copies else _STUCK
            slow = np.minimum(times, outliers).mean(0).max() > MAX_AUTOCORRELATION
            if not (drifts or slow):
                return records
            if drifts and not waited:
                waited = True
            elif self.reserve and self.thinning >= _PATIENCE:
                self._escalate()
            elif self.is_exhausted or (give_up and give_up(self)):
                raise Unmixed(
                    f"{self.target.label}: chains by {self} did not mix in {WINDOW * self.thinning:,} sweeps. The "
                    "density may be at a sharp phase transition, be frustrated, or have separated modes. Change the "
                    "model, or fit a MarkovField by its local terms alone with refine=False."
                )
            else:
                self.thinning *= 2

    def _advance(self, adapt: bool) -> None:
        self._spent += self.cost * self.count
        for _ in range(self.thinning if len(self.moves) > 1 else 1):
            for move in self.moves:
                self.positions = move.run(self.positions, 1 if len(self.moves) > 1 else self.thinning, adapt)

    def _escalate(self) -> None:
        kind, self.thinning = self.reserve.pop(0), 1
        if isinstance(self.moves[0], Gibbs):
            self.moves[0].with_clusters()
        else:
            self.moves.append(kind(self.target, self.frozen, self.rng))
            self.moves[-1].place(self.context)

    def _scatter(self) -> None:
        """Every other chain stays. The rest have the data shuffled, or one low or one high value at every node."""
        if self.target.graph is None:
            return
        space, order = self.target.space, np.argsort(self.start[:, 0])
        low, high = (self.start[order[int(share * len(order))]].copy() for share in (0.1, 0.9))
        for node, end in ((low, space.lower), (high, space.upper)):
            node[space.free :] = np.where(space.enumerable, end, node[space.free :])
        moved = self.positions.copy()
        moved[1::4], moved[3::4] = low, high
        # On an unbounded support a shuffle only makes steps that take long to wear down.
        if np.isfinite(self.target.support.limits(self.target.width)).all():
            moved[5::6] = self.rng.permutation(self.start)
        moved = np.where(self.frozen, self.positions, moved)
        possible = np.isfinite(self.target.log_densities(self.context, self.target.states(self.context, moved)))
        self.positions = np.where(possible[:, None, None], moved, self.positions)

    def _improper(self) -> Improper:
        return Improper(
            f"{self.target.label} has a density that cannot be normalized. Constrain its parameters, add a term that "
            "confines each node, or declare a bounded support."
        )


def _judge(records: np.ndarray) -> tuple[bool, np.ndarray]:
    """Whether the chains drift together, and the autocorrelation times that their differences suggest.

    `records` has the shape (records, contexts, copies, features), and the times (contexts, features).
    """
    within, chains = records.var(0, ddof=1).mean(1), records[0, ..., 0].size
    within = np.maximum(within, np.median(within, axis=0)) + np.square(1e-9 * np.abs(records).max((0, 1, 2))) + 1e-300
    change = (records[WINDOW // 2 :].mean(0) - records[: WINDOW // 2].mean(0)) / np.sqrt(within[:, None])
    least = np.maximum(_MAX_DRIFT, _SIGNIFICANCE * change.std((0, 1), ddof=1) / np.sqrt(chains))
    return bool((np.abs(change.mean((0, 1))) > least).any()), WINDOW * records.mean(0).var(1, ddof=1) / within
