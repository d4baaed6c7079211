"""Observed sites without independent rows: a Markov field, or one observation of any density."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.data.edges import Edges
from sm_ppl.densities.base import Part
from sm_ppl.densities.field import MarkovFieldBase
from sm_ppl.densities.unnormalized import UnnormalizedBase
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports import Region, Spins, Support, parse_support
from sm_ppl.supports.frames import Ends
from sm_ppl.tracing.blocks import Block, Rows
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.site import Site
from sm_ppl.tracing.validation import where

MAX_COORDINATES = 5000
"""Of one observation that has no graph, where a sampler's every step evaluates the whole density."""

_MAX_WHOLE = 1024
"""The most values in a field that the samplers and normalizers of rows take as one row."""


@dataclass(frozen=True)
class Dependent(Block):
    """A site that is one draw from its density. As it stands, that is one row of many columns."""

    def as_rows(self, run: Run) -> Block:
        """The block in which each whole value is a row."""
        return Block(self.parts, self.support)


@dataclass(frozen=True)
class Nodes(Dependent):
    """A Markov field whose rows are its nodes, each with its density given its neighbours.

    Summed over those, a row's objective is score matching on the whole field, or its pseudo-likelihood.

    Attributes
    ----------
    graph : Edges
        That of one field.
    """

    graph: Edges = None  # type: ignore[assignment]

    def rows(self, run: Run) -> Rows:
        backend, x, kept = run.program.backend, self.data(run), self.kept(run)
        if kept is None:
            return Rows(x, backend.xp.ones_like(x[:, 0]))
        return Rows(x if self.filled is None else backend.array(self.filled), 1.0 * backend.xp.all(kept, axis=-1))

    def log_density(self, run: Run, masked: bool = True, sigma: Array = None) -> Function:
        site = self.lead(run)
        neighbours = self.rows(run).x.reshape(site.value.shape)
        return lambda x: site.permitting(site.base.conditionals, x.reshape(site.value.shape), neighbours).reshape(-1)

    def as_rows(self, run: Run) -> Block:
        site, event = self.lead(run), tuple(self.lead(run).base.event_shape)
        if prod(event) > _MAX_WHOLE:
            raise ScoreMatchingError(
                f"{self.label} is a field of {prod(event):,} values, and a score model takes at most {_MAX_WHOLE:,}. "
                "Draw from it with sample_predictive, and evaluate it with the field's own log_density."
            )
        support = site.support(run.program.backend, event)
        return Block((self.parts[0]._replace(event_shape=event, support=support),), support)


def is_field(site: Site) -> bool:
    return isinstance(site.base, MarkovFieldBase)


def is_dependent(site: Site, fitting: bool) -> bool:
    """A plate of one row is one observation only if `fitting`. Otherwise it is some of a model's many rows."""
    if is_field(site):
        return True
    if not isinstance(site.base, UnnormalizedBase) or prod(event := tuple(site.base.event_shape)) < 2:
        return False
    return tuple(site.value.shape) == event or (fitting and prod(site.value.shape) == prod(event))


def local_support(run: Run, name: str, other: Run) -> tuple[Support, tuple[int, ...]]:
    """The support and the shape of a node, or of a whole observation. `other` is at other parameters."""
    backend, family = run.program.backend, run.sites[name].base
    event = family.node_shape if is_field(run.sites[name]) else tuple(family.event_shape)

    def declared(run: Run) -> Any:
        return getattr(run.sites[name].base, "node_support", run.sites[name].base.declared_support)

    def bounds(run: Run) -> list[np.ndarray]:
        return list(map(backend.numpy, Ends.listed(backend, declared(run))))

    with run.program.explaining(f"Site '{name}'"):
        ours, support = bounds(run), parse_support(backend, declared(run), event)
        if isinstance(support, Spins):
            raise ScoreMatchingError("spins take many rows. For one lattice, use Autologistic on zeros and ones.")
        varies = any(prod(end.shape[: max(end.ndim - len(event), 0)]) > 1 for end in ours)
        if isinstance(support, Region):
            x = np.nan_to_num(backend.numpy(run.sites[name].value)).reshape(-1, prod(event))
            varies = support.outline(backend, x) != parse_support(backend, declared(other), event).outline(backend, x)
        if varies or not all(map(np.array_equal, ours, bounds(other))):
            raise ScoreMatchingError(
                "the support of a field, or of a single observation, can differ neither by node nor with the "
                "parameters. Shift or scale the values so that one fixed support holds them."
            )
    return support, event


def dependent_block(run: Run, part: Part, factors: list[str], override: Any) -> Dependent:
    """`factors` are those that depend on the site, and `override` is the user's ``support=`` for it."""
    site, backend, label = run.sites[part.name], run.program.backend, f"Site '{part.name}'"
    if factors or override is not None or site.censored or (backend.numpy(site.scale) != 1).any():
        raise ScoreMatchingError(
            f"{label} is a field or a single observation, which takes no factor, scale, subsampling, censoring or "
            "support= from outside. Write all of its density, and its support, in the distribution itself."
        )
    support, event = local_support(run, part.name, run.program.probe(1))
    parts = (part._replace(event_shape=event, support=support),)
    if is_field(site):
        return _with_gaps(run, Nodes(parts, support, pinned=True, graph=site.base.graph))
    if prod(event) > MAX_COORDINATES:
        raise ScoreMatchingError(
            f"{label} is one observation of {prod(event):,} values, past the limit of {MAX_COORDINATES:,}. Write a "
            "density with terms for nodes and pairs as a MarkovField, which has no such limit."
        )
    return _with_gaps(run, Dependent(parts, support, pinned=True))


def _with_gaps(run: Run, block: Dependent) -> Dependent:
    """The block, `filled` with values from elsewhere in the data. They only start searches and chains."""
    backend, gaps = run.program.backend, block.gaps(run)
    if not gaps.any():
        return block
    if run.program.gaps is None:
        raise ScoreMatchingError(
            f"{block.label} has masked values, on which the others depend. Pass missing='marginalize' if they are "
            "missing at random, or take those nodes out of the graph."
        )
    partial = np.asarray(gaps.any(1) & ~gaps.all(1))
    if partial.any() and not block.support.coordinatewise:
        raise ScoreMatchingError(
            f"{block.label} lacks some coordinates of a point in {block.support}, in {where(partial)}. Those cannot "
            "be integrated out alone: mark the whole point as missing."
        )
    x, rng = np.array(backend.numpy(block.data(run))), np.random.default_rng(0)
    if gaps.all():
        x[:] = block.support.typical(backend, block.width)
    elif (whole := ~gaps.any(1)).any():
        x = np.where(gaps, rng.choice(x[whole], len(x)), x)
    else:
        x[gaps] = rng.choice(x[~gaps], gaps.sum())
    return replace(block, filled=x)
