"""The normalizers of the unnormalized distributions inside sites, which the hosts' wrappers take to be one."""

from collections.abc import Sequence
from typing import NamedTuple

from sm_ppl.backends import Array, Values
from sm_ppl.normalizers.rules import Rule
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.leaves import Leaf, find_leaves
from sm_ppl.tracing.program import Run


class Components(NamedTuple):
    """A rule for each `Leaf`."""

    rules: Sequence[Rule] = ()

    def values(self, values: Values) -> Values:
        """The parameters with the leaves' log normalizers, under which a run has normalized leaves."""
        return self.including(values, [rule.log_normalizer(rule.density.at(values)) for rule in self.rules])

    def including(self, values: Values, masses: Sequence[Array]) -> Values:
        found = zip(self.leaves, masses, strict=True)
        return {**values, **{leaf.key("log_mass"): mass.reshape(leaf.shape) for leaf, mass in found}}

    def complete(self, run: Run) -> Run:
        return run.program.run(self.values(run.values)) if self.rules else run

    @property
    def leaves(self) -> list[Leaf]:
        return [rule.density for rule in self.rules]  # type: ignore[misc]


def leaves_of(run: Run, block: Block) -> list[Leaf]:
    """Those that the block's density is best normalized through, if any."""
    if not (names := block.normalized_in_parts(run)):
        return []
    values = block.split(block.to_data(run, block.rows(run).x)[0], block.row_shape(run))
    return [leaf for name in names for leaf in find_leaves(run, name, values[name]) or []]
