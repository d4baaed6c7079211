"""The route from a model and its data to an answer."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from sm_ppl.data.batches import MAX_HELD_NUMBERS, Data
from sm_ppl.errors import ScoreMatchingError, Unreachable, require_choice, warn
from sm_ppl.estimation.dependence import Clusters, Independent, row_units
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.linear import LinearTerm
from sm_ppl.estimation.neighbours import Neighbours
from sm_ppl.estimation.newton import Minimum, Tick
from sm_ppl.estimation.reduction import linear_terms, reduce_terms
from sm_ppl.objectives import Denoising
from sm_ppl.planning.checks import Checks, make_terms, require_scorable
from sm_ppl.planning.identification import checked_minimum
from sm_ppl.planning.mass import Unchecked, find_misplaced, find_misplaced_field
from sm_ppl.planning.options import Options, generator
from sm_ppl.planning.peaks import Peaks
from sm_ppl.planning.smoothness import require_gradient
from sm_ppl.planning.verification import verify_batches, verify_family
from sm_ppl.planning.walls import verify_walls, within_walls
from sm_ppl.shortcuts import Failed, Plan, Shortcut
from sm_ppl.tracing.failures import explaining
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import find_structure
from sm_ppl.tracing.tails import find_flaw
from sm_ppl.tracing.validation import require_all_rows

MAX_PARAMETERS = 2000
MAX_GRADIENTS = 500_000_000
"""The most rows that are held at once, or clusters, times parameters."""

_MAX_CHECKED_NODES = 2000
"""Of a field whose mass is checked although score matching was asked for."""

Result = TypeVar("Result")
Bind = Callable[[Any, Any], Program]
"""Binds the model to positional and keyword arguments."""


def for_one_call(host: Host, engine: str = "auto") -> Host:
    """The host, with an empty plan."""
    require_choice("engine", engine, ("auto", *host.backend.routes, "eager"))
    return replace(host, backend=replace(host.backend, engine=engine, plan=Plan()))


def planned(data: Data, bind: Bind, options: Options, work: Callable[["Planner"], Result]) -> Result:
    """Do `work`, in batches where the data is long, and again without any shortcut that fails."""
    plan = data.backend.plan
    clusters = None if options.clusters is None else data.labels(options.clusters)
    options = replace(options, clusters=clusters)

    def attempt() -> Result:
        if data.is_long and plan.allows(Shortcut.BATCHES):
            try:
                program = bind(*data.pilot())
                with explaining(arguments=program.arguments):
                    return work(Planner(program, options, data, bind))
            except ScoreMatchingError as error:  # It may be true of a sample or a batch alone.
                reason = str(error).partition("\n")[0].rstrip(".")
                raise Failed(Shortcut.BATCHES, reason[:1].lower() + reason[1:]) from error
        if not data.fits_in_memory:
            missing = data.first_missing()
            remedy = "Mend that, or pass a part of it." if missing is None else f"A value is missing in row {missing}."
            raise ScoreMatchingError(
                f"The data is too large to hold at once, past {MAX_HELD_NUMBERS:,} numbers, and could not be read in "
                f"batches: {plan.dropped[Shortcut.BATCHES]}. {remedy}"
            )
        return work(Planner(bind(*data.whole()), options))

    return plan.run(attempt)


class Planner:
    """Chooses between the likelihood and score matching, and verifies each choice at the answer.

    Parameters
    ----------
    data, bind : optional
        Long data, where the program is bound to its pilot sample, and how to bind the model to all of it.
    kept : list of ndarray, optional
        For each block, which of its rows to use, in a refit that starts from the estimate of all of them.

    Attributes
    ----------
    reason : str
        Why the estimator was chosen, to follow "because".
    """

    def __init__(
        self,
        program: Program,
        options: Options,
        data: Data | None = None,
        bind: Bind | None = None,
        kept: Sequence[np.ndarray] | None = None,
    ) -> None:
        self.program, self.options, self.data, self._bind, self.kept = program, options, data, bind, kept
        self.backend, self.plan, self.rng = program.backend, program.backend.plan, generator(options.seed)
        self.structure = find_structure(program, *options.selection, fitting=True)
        if self.structure.dependent:
            self.require_all_rows("a field is one observation")
            self.plan.dropped.pop(Shortcut.BATCHES, None)
        if options.clusters is not None:
            self.structure.require_rows("clusters=", "Leave it out: the graph says which values are dependent.")
        if self.structure.needs_likelihood:
            self.require_all_rows(self.structure.needs_likelihood)
        if any(block.moves for block in self.structure.blocks):
            self.program = within_walls(program, self.structure)
        self.checks: list[Checks] = []
        by_likelihood = "refine=True asks for it" if options.refine is True else "Z is within reach"
        self.reason: str = self.structure.needs_likelihood or options.asks_for_score_matching or by_likelihood

    def with_program(self, program: Program) -> "Planner":
        """A fresh planner for the same model, which goes on with this one's random numbers."""
        other = Planner(program, self.options, kept=self.kept)
        other.rng = self.rng
        return other

    @cached_property
    def whole(self) -> Program | None:
        """The program on all its rows, unless they are too many to keep."""
        if self.data is None or self._bind is None:
            return self.program
        return self._bind(*self.data.whole()) if self.data.fits_in_memory else None

    @cached_property
    def has_priors(self) -> bool:
        """Whether the model has a prior or another likelihood."""
        sites = self.program.density_sites()
        return any(site.name not in self.structure.replaced and site.name not in self.program.held for site in sites)

    @cached_property
    def function(self) -> EstimatingFunction:
        """That of score matching as it stands, whose rows, checks and proofs the likelihood shares."""
        program, clusters, data = self.program, self.options.clusters, self.data or Data(self.backend)
        run, point = program.probe(0), program.near(program.start, 0)
        require_estimable(run)
        if not self.structure.blocks:
            self.require_all_rows("only a prior is unnormalized")
        units = row_units(run, self.structure.blocks, clusters, data.rows if clusters is not None else 0)
        count = max((each.max() for each in units), default=0) + 1 if self.data else sum(map(len, units))
        if len(point) > MAX_PARAMETERS or len(point) * count > MAX_GRADIENTS:
            raise ScoreMatchingError(
                f"The model has {len(point):,} parameters and {count:,} rows or clusters. Standard errors and "
                f"calibration take at most {MAX_PARAMETERS:,} parameters, and {MAX_GRADIENTS:,} rows times "
                "parameters. Train it with SVI and ScoreMatchingLoss."
            )
        terms, reader = make_terms(run, self.structure, self.options, data, self.kept)
        self.checks = [Checks(term, point) for term in terms]
        if self.structure.dependent:
            return EstimatingFunction(linear_terms(terms), reader, Neighbours(reader))
        dependence = Independent(reader) if clusters is None else Clusters(reader, clusters)
        held = reader.over(Data(self.backend))
        pilot = EstimatingFunction(linear_terms(terms), held, Independent(held) if self.data else dependence)
        return pilot.over(reader, dependence) if self.data else pilot

    @cached_property
    def reduced(self) -> EstimatingFunction:
        """The fastest equivalent of the pilot of `function`."""
        pilot = self.function.pilot
        return EstimatingFunction(reduce_terms(pilot.terms, self.data is not None), pilot.reader, pilot.dependence)

    @cached_property
    def scorable(self) -> EstimatingFunction:
        """`reduced` on all the rows, once it has passed the checks that only score matching needs."""
        require_scorable(self.structure)
        function, point = self.function, self.program.near(self.program.start, 0)
        for checks in self.checks:
            checks.require_scorable(point)
        require_gradient(self.reduced.value_and_grad, [point], function.label)
        return self.reduced.over(function.reader, function.dependence) if self.data else self.reduced

    def choose(self, by_likelihood: Callable[[], Result], by_score: Callable[[], Result]) -> Result:
        """The likelihood's answer wherever it is wanted and within reach, and otherwise that of score matching."""
        if self.options.asks_for_score_matching and self.structure.blocks:
            return by_score()
        try:
            if self.options.clusters is not None and self.has_priors:
                reason = "its posterior would take the rows for independent, and clusters= says that they are not"
                raise Unreachable(self.function.label, reason, "Leave out refine=True, or the priors.")
            return by_likelihood()
        except Unreachable as failure:
            if cause := self.structure.needs_likelihood:
                remedy = failure.remedy * ("refine=False" not in failure.remedy and "refine=True" not in failure.remedy)
                raise Unreachable(
                    failure.label, failure.reason, f"{remedy} Score matching cannot stand in, because {cause}.".strip()
                ) from None
            if self.options.refine is True or not self.structure.blocks:
                raise
            self.reason, unreachable = f"the likelihood is out of reach: {failure.reason}", failure
        try:
            return by_score()
        except ScoreMatchingError as error:
            error.args = (f"{error}\n{unreachable}",)
            raise

    def checked(self) -> list[Checks]:
        """`checks`, once the data and the densities have passed those that need no estimate."""
        return self.checks if self.function.terms else []

    def minimum(self, tick: Tick) -> Minimum:
        """That of score matching."""
        return checked_minimum(self.scorable, self.checks, tick, self.kept is None)

    def verify(self, points: np.ndarray, peaks: Peaks | None = None) -> None:
        """Confirm at the answer, its most central point first, all that was assumed at the start."""
        function, whole = self.function if peaks else self.scorable, self.whole
        self.structure.require_same(self.program.at(self.backend.array(points[0])))
        verify_walls(self.program, self.structure, points)
        for checks in self.checks:
            checks.require_local(points[0])
            if peaks:
                checks.smoothness.check_period(points[0])
                checks.smoothness.check_reach(points[0])
        for term in function.terms:
            if isinstance(term, LinearTerm) and term.family.standalone and not peaks:
                verify_family(term, points)
        if self.data:
            if whole and whole.parameters != self.program.parameters:
                raise Failed(Shortcut.BATCHES, "the model's parameters depend on which rows it is given")
            verify_batches(function.reader, self.structure, points[:3], whole)
        if peaks:
            peaks.likelihood.verify(points)

    def conclude(self, estimator: str, *answers: np.ndarray) -> None:
        """Note a score-matching answer in the plan, and check that it has its mass where the rows are.

        It passes if any of the `answers` does, since a prior may pull one away from the rows and hold another in.
        """
        self.plan.note(self.function.label, f"{estimator}, because {self.reason}")
        if self.kept is not None or isinstance(self.options.objective, Denoising):
            return
        try:
            found = self._misplaced(answers[0])
        except Unchecked as reason:
            self.plan.note("The fitted mass", f"not checked against the rows, because {reason}")
            return
        with suppress(Unchecked):
            found = found if found and all(map(self._misplaced, answers[1:])) else None
        self.plan.note("The fitted mass", "away from the rows" if found else "checked to lie where the rows do")
        if found and not self.options.asks_for_score_matching:
            raise ScoreMatchingError(
                f"{found} Score matching did not see it. Pass refine=False to have that fit anyway."
            )
        if found:
            warn(f"{found} Score matching does not see that. The likelihood does, and is what the defaults use.")

    def require_all_rows(self, reason: str) -> None:
        if self.data:
            raise Failed(Shortcut.BATCHES, reason)

    def _misplaced(self, point: np.ndarray) -> str | None:
        if self.structure.dependent:
            if self.options.asks_for_score_matching and sum(self.function.rows) > _MAX_CHECKED_NODES:
                raise Unchecked("draws of so large a field would take longer than the fit")
            names = [block.parts[0].name for block in self.structure.blocks]
            return next(
                filter(None, (find_misplaced_field(self.program, name, point, self.rng) for name in names)), None
            )
        run = self.program.at(self.backend.array(point))
        if flaw := find_flaw(run, self.structure):
            if self.options.asks_for_score_matching:
                raise Unchecked("it cannot be normalized")
            return flaw
        return next(filter(None, (find_misplaced(run, block, self.rng) for block in self.structure.blocks)), None)


def require_estimable(run: Run) -> None:
    if not run.program.parameters:
        raise ScoreMatchingError("The model has nothing to estimate. Give it a param site or a latent site.")
    require_all_rows(run)
