"""The log probability of what was seen of each row, from all the masses that it takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sm_ppl.backends import Array, Values
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.normalizers.components import Components, leaves_of
from sm_ppl.normalizers.gaussian import Gaussian
from sm_ppl.normalizers.routes import drawn_route, find_route, require_density
from sm_ppl.normalizers.rules import GROUPS, Random, Rule, monte_carlo_error
from sm_ppl.normalizers.simulation import log_normalizer
from sm_ppl.supports import Real
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import Conditional, density_of
from sm_ppl.tracing.incomplete import Gaps, Incomplete, Tail, find_incomplete
from sm_ppl.tracing.program import Run

_SHARED_GROWTH = 8
"""Errors add up over rows that share a normalizer, and so take this many times the draws that a posterior does."""


def first_rule(density: Conditional, values: Values, rows: float, rng: np.random.Generator) -> Rule:
    """A rule to search with. A Gaussian's closed form is of no use from a start where it has no mass."""
    rule = find_route(density, rows).first_rule(values, rng)
    if isinstance(rule, Gaussian) and not rule.is_finite(values):
        return find_route(density, rows, closed_forms=False).first_rule(values, rng)
    return rule


def incomplete_rows(density: Conditional, counted: np.ndarray) -> list[Incomplete]:
    return find_incomplete(
        density, counted, density.block.marginal and density.block.support == Real() and Gaussian.applies(density)
    )


def gain(rule: Rule, whole: Rule, run: Run) -> Array:
    """What each row's log likelihood gains from the mass of an `Incomplete` density. `whole` is the block's rule."""
    xp, density = rule.backend.xp, rule.density
    assert isinstance(density, Incomplete)
    mass = rule.log_normalizer(density.at(run.values))
    if isinstance(density, Tail) and whole.size and whole.density.batch_shape:
        # A density far from its row can fall between the nodes of one sum and not the other's. No tail exceeds one.
        own = whole.density.at(run.values)
        most = (whole.log_normalizer(own) - own.log_density(rule.backend.array(own.points)))[density.index]
        mass = xp.where(mass < most, mass, most)
    return xp.concat([mass, rule.backend.array([0.0])])[density.slots]


class Settled(NamedTuple):
    """A rule, the log masses that it is relative to, and the standard error that it puts on a total over rows."""

    rule: Rule
    offset: np.ndarray
    error: float

    @classmethod
    def find(
        cls, density: Conditional, few: Sequence[Values], copies: np.ndarray, rng: np.random.Generator
    ) -> "Settled":
        """One that is accurate at each of `few`, the most central first. `copies` counts the rows of each density."""
        rows, backend = float(copies.sum()), density.backend
        route, none = find_route(density, rows), np.zeros(len(copies))
        exact = (
            None if route.kind in ("importance", "chains") else first_rule(density, few[0], rows, rng).suited(few, rows)
        )
        if exact and not isinstance(exact, Random):
            return cls(exact, none, 0.0)
        route = route._replace(kind="chains") if isinstance(density, Gaps) else drawn_route(density, rows)
        rule = route.first_rule(few[0], rng)
        assert isinstance(rule, Random)
        for growth in (1, 1 if density.centred else _SHARED_GROWTH):
            rule = rule.renewed(few, growth) or rule
        if not all(map(rule.is_tame, few)):
            raise ScoreMatchingError(
                f"{density.block.label}: the posterior is too wide for one set of draws to give log Z across it. Use "
                "sm.compare."
            )
        tables, groups = (backend.array(rule.weights(values).T) for values in few), backend.array(np.eye(GROUPS))
        errors = (copies @ backend.numpy(rule.group_errors(table, groups)) for table in tables)
        error = float(max(np.hypot(*monte_carlo_error(each)) for each in errors))
        if not rule.relative:
            return cls(rule, none, error)
        base = log_normalizer(density.at(few[0]), rng, 0.3 / rows)
        return cls(rule, base.value + none, float(np.hypot(np.linalg.norm(copies * base.stderr), error)))


def settled_leaves(run: Run, blocks: Sequence[Block], few: Sequence[Values], rng: np.random.Generator) -> list[Settled]:
    leaves = [leaf for block in blocks for leaf in leaves_of(run, block)]
    # A component accounts for only its share of the rows.
    shares = [
        len(leaf.owners) / np.prod(leaf.shape) / np.prod(leaf.full_shape[-1:]) ** run.sites[leaf.name].mixes
        for leaf in leaves
    ]
    return [
        Settled.find(leaf, few, np.full(int(np.prod(leaf.shape)), max(share, 1)), rng)
        for leaf, share in zip(leaves, shares, strict=True)
    ]


def with_normalized_leaves(run: Run, blocks: Sequence[Block], few: Sequence[Values] = ()) -> Run:
    """The same run, of a program that normalizes the components of its mixtures at values near its own or `few`."""
    mixed = [block for block in blocks if any(run.sites[name].mixes for name in block.terms)]
    if not mixed:
        return run
    found = settled_leaves(run, mixed, few or [run.values], np.random.default_rng(0))
    return replace(run.program, normalize=Components([each.rule for each in found]).values).run(run.values)


class Seen(NamedTuple):
    """The rules of one block, for use outside a fit."""

    components: Components
    whole: Settled
    incomplete: list[Settled]
    error: float

    @classmethod
    def find(cls, run: Run, block: Block, few: Sequence[Values], rng: np.random.Generator) -> "Seen":
        """`run` is at the first of `few`."""
        leaves, count = settled_leaves(run, [block], few, rng), run.program.backend.numpy(block.rows(run).count)
        components = Components([each.rule for each in leaves])
        few = list(map(components.values, few))
        density = require_density(density_of(components.complete(run), block, few), block)
        whole = Settled.find(density, few, count if density.batch_shape else count.sum(keepdims=True), rng)
        views = incomplete_rows(density, count > 0)
        parts = [Settled.find(view, few, np.bincount(view.slots, count)[: len(view.index)], rng) for view in views]
        return cls(components, whole, parts, float(np.linalg.norm([each.error for each in (*leaves, whole, *parts)])))

    @property
    def cost(self) -> int:
        rules = [*self.components.rules, *(each.rule for each in (self.whole, *self.incomplete))]
        return sum(rule.size for rule in rules) + len(self.whole.rule.density.points)

    def log_likelihood(self, values: Values) -> Array:
        """For each row."""
        whole, backend = self.whole.rule, self.whole.rule.backend
        run = whole.density.whole.program.run(self.components.values(values))
        total = -whole.losses(run, backend.array(whole.density.points)) - backend.array(self.whole.offset)
        for rule, offset, _ in self.incomplete:
            total = total + gain(rule, whole, run) + backend.array(np.r_[offset, 0][rule.density.slots])  # type: ignore[attr-defined]
        return total
