"""Draws of a model's data, or of its missing cells, for each draw of its parameters."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Arrays
from sm_ppl.errors import THIN, ScoreMatchingError, require_room
from sm_ppl.normalizers.seen import with_normalized_leaves
from sm_ppl.planning.drawing import draw_rows
from sm_ppl.planning.fields.drawing import draw_fields
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.draws import map_draws, notable_values
from sm_ppl.tracing.fields import Dependent, is_field
from sm_ppl.tracing.incomplete import MAX_STATES, Gaps, tiers
from sm_ppl.tracing.leaves import Leaf, find_leaves
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure


@dataclass
class Predictive:
    """`draws` holds the parameters, with their draws on the first axis."""

    program: Program
    structure: Structure
    draws: Arrays
    rng: np.random.Generator
    progress: Any

    def predict(self, resampled: Collection[str]) -> Arrays:
        """Draw all observed data, and the `resampled` latent sites from their priors, in the model's order."""
        run, known = self.program.run({}), dict(self.draws)
        blocks = {name: block for block in self.structure.blocks if _is_joint(run, block) for name in block.terms}
        sites = [site for site in run.sites.values() if site.kind == "observed" or site.name in {*blocks, *resampled}]
        self._require_room([site.value for site in sites if site.kind != "factor"])
        for site in sites:
            if is_field(site) or (site.name in blocks and isinstance(blocks[site.name], Dependent)):
                known[site.name] = draw_fields(self.program, site.name, known, self.rng, self.progress)
            elif site.name not in blocks:
                known[site.name] = self._of_site(site.name, known)
            elif blocks[site.name].parts[0].name not in known:
                known |= self._of_block(blocks[site.name], known)
        return {name: values for name, values in known.items() if name not in self.draws}

    def impute(self) -> Arrays:
        """The observed data, with each missing cell drawn given the rest of its row."""
        run, backend, found = self.program.run({}), self.program.backend, dict[str, np.ndarray]()
        self._require_room([site.value for site in run.of_kind("observed")])
        for block in self.structure.blocks:
            if isinstance(block, Dependent) and block.marginal:
                name = block.parts[0].name
                found[name] = draw_fields(self.program, name, self.draws, self.rng, self.progress, gaps_only=True)
                continue
            x, gaps, shape = backend.numpy(block.data(run)), block.gaps(run), (self._count, *block.row_shape(run))
            rows = np.repeat(x[None], self._count, 0)
            if block.marginal:
                self._complete(block, gaps, rows)
            elif gaps.any():  # Its cells are independent, or its rows are missing whole.
                name = block.parts[0].name
                new = (
                    self._of_block(block, self.draws)
                    if _is_joint(run, block)
                    else {name: self._of_site(name, self.draws)}
                )
                rows = np.where(gaps, block.join(np, new).reshape(rows.shape), rows)
            found |= block.export(rows, shape)
        for site in [site for site in run.of_kind("observed") if site.name not in found]:
            x = np.repeat(backend.numpy(site.value)[None], self._count, 0)
            found[site.name] = (
                x if site.mask is None else np.where(backend.numpy(site.mask), x, self._of_site(site.name, self.draws))
            )
        return found

    @property
    def _count(self) -> int:
        return len(next(iter(self.draws.values())))

    def _require_room(self, values: list[Array]) -> None:
        parts = [part for block in self.structure.blocks for part in block.parts if not part.is_site]
        arrays = [*values, *(self.program.arguments.arrays[part.name] for part in parts)]
        require_room(self._count * sum(prod(array.shape) for array in arrays), f"{THIN}, or pass fewer rows.")

    def _density(self, block: Block, known: Arrays) -> Conditional:
        block.require_rows()
        few = notable_values(self.program.backend, known)
        return Conditional(with_normalized_leaves(self.program.run(few[0]), [block], few), block, few[1:])

    def _of_block(self, block: Block, known: Arrays) -> Arrays:
        density, backend = self._density(block, known), self.program.backend
        owners = np.arange(len(density.points)) * bool(density.batch_shape)
        rows = draw_rows(density, density.unshared(), owners, known, self.rng, self.progress)
        shape, site = (self._count, *block.row_shape(density.whole)), density.whole.sites.get(block.parts[0].name)
        if site and site.censored:
            rows = np.clip(rows.reshape(shape), *map(backend.numpy, (site.censored.low, site.censored.high)))[..., None]
        return block.export(rows, shape)

    def _of_site(self, name: str, known: Arrays) -> np.ndarray:
        """By the host's own sampler, once any unnormalized distributions in the site have been drawn from."""
        program, backend = self.program, self.program.backend
        run, drawn = program.run(notable_values(backend, known)[0]), {}
        if run.sites[name].flat:
            raise ScoreMatchingError(f"Site '{name}' has an improper prior, which cannot be drawn from.")
        for leaf in [] if run.sites[name].learned else find_leaves(run, name) or []:
            rows = draw_rows(leaf, Leaf(run, name, leaf.index, every=True), leaf.owners, known, self.rng, self.progress)
            drawn[leaf.key("drawn")] = rows.reshape(self._count, *leaf.full_shape, *leaf.event)

        def draw(seed: Any, values: Mapping[str, Array]) -> Array:
            return program.host.draw(program.run(values).sites[name], seed)

        values = {key: backend.array(value) for key, value in (known | drawn).items()}
        with program.explaining(f"Site '{name}'"):
            found = backend.numpy(program.host.map_random(draw, self._count, int(self.rng.integers(2**31)), values))
        site = run.sites[name]
        return (
            found.astype(int)
            if site.leaves and site.support(backend, site.event_shape).discrete(prod(site.event_shape)).all()
            else found
        )

    def _complete(self, block: Block, gaps: np.ndarray, rows: np.ndarray) -> None:
        """Write draws of the `gaps` into `rows`."""
        density, backend = self._density(block, self.draws), self.program.backend
        drawn = np.repeat(density.points[None], self._count, 0)
        for members, _ in tiers(density, gaps, MAX_STATES if block.support.discrete(block.width).all() else 0):
            view = Gaps(density, members, gaps, merge=False)
            drawn[:, members] = draw_rows(view, view, np.arange(len(members)), self.draws, self.rng, self.progress)
        values = (
            map_draws(backend, lambda one: {"": density.to_data(one[""])}, {"": drawn}, gaps.size)[""]
            if block.frame
            else drawn
        )
        rows[:, gaps] = values[:, gaps]


def _is_joint(run: Run, block: Block) -> bool:
    """Whether its rows need chains of their own, as against the host's sampler."""
    if block.factors or block.overrides or isinstance(block, Dependent):
        return True
    return bool(run.sites[block.parts[0].name].leaves) and not block.normalized_in_parts(run)
