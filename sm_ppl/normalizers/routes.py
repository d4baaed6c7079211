"""Where a block's Z comes from, and what that costs. The choice rests on its support and its shape alone."""

from math import prod
from typing import Literal, NamedTuple

import numpy as np

from sm_ppl.backends import Values
from sm_ppl.errors import Unreachable
from sm_ppl.normalizers.binary import Sequential
from sm_ppl.normalizers.completions import Completions
from sm_ppl.normalizers.gaussian import Gaussian
from sm_ppl.normalizers.importance import Importance, Scouting
from sm_ppl.normalizers.quadrature import MAX_TERMS, grid_rule, nodes_of
from sm_ppl.normalizers.rules import MAX_DRAWN, ClosedForm, Rule
from sm_ppl.normalizers.simulation import Drawn
from sm_ppl.samplers.tempering import TemperedChains
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.incomplete import Gaps
from sm_ppl.tracing.leaves import Leaf
from sm_ppl.tracing.tails import require_normalizable
from sm_ppl.tracing.views import View, around

_LEAST_DRAWS, _DRAWS_PER_ROW = 8192, 16
"""The first draws for a density that all rows share."""

_OWN_DRAWS = 256
"""The first draws for each row that has its own density."""

_LEAST_SCOUTS, _SCOUTS_PER_ROW = 1024, 4
"""The draws that a search for a mixture's components sums over."""

_COMPLETIONS = 64
"""The first draws of each row's missing cells."""

_PRIOR_DRAWS = 512
"""The draws from a prior that stand in for the rows, which anchor a proposal."""

_GROWTH = 3
"""About how many times the first draws it takes for a Monte Carlo error of 0.15 standard deviations."""

_MAX_BINARY_COLUMNS = 64
"""Past this, the small errors in a proposal's regressions add up to uneven weights."""

_REMEDY = "Use fewer rows, or score matching with refine=False."


class Route(NamedTuple):
    """`terms` is about what one evaluation of the final rule sums."""

    density: Conditional
    kind: Literal["closed form", "gaussian", "grid", "importance", "chains"]
    terms: int

    @property
    def is_plane(self) -> bool:
        """Whether it is a grid on two continuous values, which has little room to be made finer."""
        return self.kind == "grid" and self.density.block.support.dimension(self.density.block.width) == 2

    def first_rule(self, values: Values, rng: np.random.Generator) -> Rule:
        """A rule to search with, which suits densities near the data."""
        density, count = self.density, self.terms // (_GROWTH * prod(self.density.batch_shape))
        if self.kind == "closed form":
            return ClosedForm(density)
        if self.kind == "gaussian":
            return Gaussian(density, values, _may_be_intrinsic(density))
        if isinstance(density, Gaps) and self.kind == "chains":
            return Completions(density, values, _COMPLETIONS, rng)
        if self.kind == "grid" and _may_spike(density):
            return Scouting.first(density, values, max(_LEAST_SCOUTS, _SCOUTS_PER_ROW * len(density.points)), rng)
        if self.kind == "grid":
            # One density on few coordinates is so cheap that its grid can resolve narrow modes from the start.
            dimension = density.block.support.dimension(density.block.width)
            halvings = 0 if density.centred else {1: 2, 2: 1}.get(dimension, 0)
            return grid_rule(density, halvings, values) or grid_rule(density, 0, values)  # type: ignore[return-value]
        if self.kind == "chains":
            return Drawn(density, values, count, rng)
        if Sequential.applies(density):
            return Sequential(density, rng.permutation(density.points), values, count, rng, True)
        if isinstance(density, Leaf) and density.is_prior:
            require_normalizable(density.at(values))
            chains = TemperedChains(density.at(values), density.backend, rng)
            density = around(
                density, chains.space.rows(chains.draw(1, _PRIOR_DRAWS)[0]).reshape(-1, density.block.width)
            )
        return Importance.first(density, values, count, rng)


def find_route(density: Conditional, rows: float, closed_forms: bool = True, planes: bool = True) -> Route:
    """The cheapest route, for a likelihood of so many rows. With `planes`, a grid may span two continuous values."""
    block, densities = density.block, prod(density.batch_shape)
    if closed_forms and density.has_closed_form:
        return Route(density, "closed form", 0)
    if closed_forms and (isinstance(density, View) or block.marginal or block.censored) and Gaussian.applies(density):
        return Route(density, "gaussian", densities * (block.width + 1))
    if isinstance(density, Gaps):
        grid = nodes_of(density, 0) if density.summable else None
        return Route(density, "grid" if grid else "chains", densities * (len(grid.points) if grid else _COMPLETIONS))
    dimension = block.support.dimension(block.width)
    if dimension <= (2 if planes and not density.centred else 1):
        grid = nodes_of(density, 0)
        # A finer grid has to confirm it, and a product of windows soon has too many states for that.
        if (
            grid is not None
            and len(grid.points) * densities <= MAX_TERMS
            and (block.width == 1 or nodes_of(density, 1))
        ):
            return Route(density, "grid", len(grid.points) * densities)
    return drawn_route(density, rows)


def drawn_route(density: Conditional, rows: float) -> Route:
    block, densities = density.block, prod(density.batch_shape)
    discrete = block.support.discrete(block.width).any()
    by_row = densities > 1 and density.centred
    chains = discrete and not (Sequential.applies(density) and block.width <= _MAX_BINARY_COLUMNS)
    # Chains give Z only up to a factor, which the weights of a mixture would take in.
    if (discrete and by_row) or (chains and isinstance(density, View)):
        reason = f"its densities have more states between them than the {MAX_TERMS:,} that can be summed"
        raise Unreachable(block.label, reason, _REMEDY)
    draws = _GROWTH * densities * (_OWN_DRAWS if by_row else int(max(_LEAST_DRAWS, _DRAWS_PER_ROW * rows)))
    if draws * block.width > MAX_DRAWN:
        reason = f"matching this many rows would take draws of {draws * block.width:,} numbers, past {MAX_DRAWN:,}"
        raise Unreachable(block.label, reason, _REMEDY)
    return Route(density, "chains" if chains else "importance", draws)


def require_density(density: Conditional | None, block: Block) -> Conditional:
    if density is None:
        reason = "single rows have no density: they are partly masked, or a factor is summed over rows that differ"
        raise Unreachable(block.label, reason, "Use score matching with refine=False, and sm.compare.")
    return density


def _may_be_intrinsic(density: Conditional) -> bool:
    return isinstance(density, Leaf) and density.is_prior and not density.run.sites[density.name].mixes


def _may_spike(density: Conditional) -> bool:
    """Whether it is a component, which can shrink on to the rows between two nodes of a grid and leave the rest."""
    if not isinstance(density, Leaf) or density.centred or density.is_prior:
        return False
    site, block = density.run.sites[density.name], density.block
    return site.mixes and not site.inflated and not block.support.discrete(block.width).any()
