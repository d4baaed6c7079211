"""One block's negative log likelihood, given a rule for its normalizer."""

from functools import cached_property

import numpy as np

from sm_ppl.backends import Array, Function, Values
from sm_ppl.backends.linalg import Columns, padded
from sm_ppl.estimation.terms import ModelTerm, Sample
from sm_ppl.normalizers.components import Components
from sm_ppl.normalizers.rules import Rule, Sum
from sm_ppl.normalizers.seen import gain
from sm_ppl.tracing.incomplete import Incomplete
from sm_ppl.tracing.program import Run


class Normalized:
    """A term's rows under the likelihood.

    Attributes
    ----------
    place : int
        The term's number.
    cost : int
        About how many numbers one evaluation holds.
    expanded_cost : int
        The same for `expanded`.
    absorbed : bool
        Whether `total` stands for all the rows, whichever batch it is given.
    """

    absorbed = False

    def __init__(self, term: ModelTerm, place: int, rule: Rule, components: Components) -> None:
        self.term, self.rule, self.backend, self.block = term, rule, term.backend, term.block
        self.place, self.components = place, components
        self.cost = self.expanded_cost = (rule.size + len(term.sample.x)) * term.block.width
        self._padded = None
        # One density takes any number of rows, so data of about one size can share its compiled programs.
        if rule.size and rule.density.takes_one_row and not (term.block.frame or components.rules):
            x, count = map(self.backend.numpy, term.sample[:2])
            self._padded = term.sample._replace(
                x=self.backend.array(padded(x)), count=self.backend.array(padded(count, 0))
            )

    @cached_property
    def copies(self) -> np.ndarray:
        """For each of the rule's densities, what its log mass is multiplied by in the held rows' total."""
        count = self.backend.numpy(self.term.sample.count)
        return count if self.rule.rows > 1 else count.sum(keepdims=True)

    def losses(self, run: Run, sample: Sample) -> Array:
        """Each row's negative log likelihood, for a run whose leaves are normalized."""
        return self.rule.losses(run, sample.x)

    def total(self, run: Run, sample: Sample) -> Array:
        sample = self._padded if sample is self.term.sample and self._padded else sample
        return self.backend.xp.sum(sample.count * self.losses(run, sample))

    def expansion(self, point: np.ndarray) -> tuple[Array, ...]:
        """What `expanded` needs of a point."""
        return ()

    def expanded(self, run: Run, expansion: tuple[Array, ...]) -> Array:
        """`total` of the held rows, or anything cheaper with the same two derivatives at the point."""
        return self.total(run, self.term.sample)

    def log_terms(self, run: Run) -> Array:
        """As `Sum.log_terms`, up to a constant for each density."""
        assert isinstance(self.rule, Sum)
        return self.rule.log_terms(self.rule.density.at(run.values))

    def row_gradients(self, point: np.ndarray, sample: Sample) -> np.ndarray:
        return self._jacobian(point, sample)[0].T

    def verify(self, values: Values) -> None:
        """Confirm any shortcut of its own."""

    @cached_property
    def row_losses(self) -> Function:
        return self.backend.on_numpy(self.backend.compile(self._losses_at))

    @cached_property
    def _jacobian(self) -> Columns:
        def linearized(point: Array, sample: Sample) -> tuple[Function, Array]:
            return self.backend.linearize(lambda p: self._losses_at(p, sample), point)[::-1]

        return Columns(self.backend, linearized, self.cost)

    def _losses_at(self, point: Array, sample: Sample) -> Array:
        return self.losses(self.components.complete(self.term.at(point, sample)), sample)


class Partial(Normalized):
    """What some of a term's rows add for being incomplete. `whole` is the rule of the term's own density."""

    def __init__(self, term: ModelTerm, place: int, rule: Rule, components: Components, whole: Rule) -> None:
        super().__init__(term, place, rule, components)
        density: Incomplete = rule.density  # type: ignore[assignment]
        evaluated = rule.size * (len(term.sample.x) / rule.rows if density.inner.batch_shape else 1)
        self.whole, self.slots = whole, density.slots
        self.cost = self.expanded_cost = int(evaluated) * term.block.width

    @cached_property
    def copies(self) -> np.ndarray:
        return -np.bincount(self.slots, self.backend.numpy(self.term.sample.count))[: self.rule.rows]

    def losses(self, run: Run, sample: Sample) -> Array:
        return -gain(self.rule, self.whole, run)
