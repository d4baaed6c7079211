"""The route from a model and its data to an answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from sm_ppl.data.batches import MAX_HELD_NUMBERS, Data
from sm_ppl.errors import ScoreMatchingError, Uncalibrated, require_choice
from sm_ppl.estimation.dependence import Clusters, Independent, row_units
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.meat import FEW_ROWS
from sm_ppl.estimation.minimum import pilot_is_typical
from sm_ppl.estimation.newton import Minimum, Tick
from sm_ppl.estimation.reduction import LinearTerm, reduce_terms
from sm_ppl.estimation.sandwich import find_sandwich
from sm_ppl.planning.checks import Checks, make_terms
from sm_ppl.planning.identification import checked_minimum
from sm_ppl.planning.options import Options, generator
from sm_ppl.planning.smoothness import require_gradient
from sm_ppl.planning.verification import verify_batches, verify_family
from sm_ppl.shortcuts import Failed, Plan, Shortcut
from sm_ppl.surrogates.adjusted import Adjusted
from sm_ppl.surrogates.base import Surrogate, Tempered
from sm_ppl.surrogates.likelihood import Likelihood
from sm_ppl.surrogates.posterior import Posterior
from sm_ppl.surrogates.refine import by_draws
from sm_ppl.tracing.failures import explaining
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import find_structure
from sm_ppl.tracing.validation import require_all_rows

MAX_PARAMETERS = 2000
MAX_GRADIENTS = 500_000_000
"""The most rows that are held at once, or clusters, times parameters."""

_CHEAP_LIKELIHOOD = 300_000
"""The terms in its normalizers below which the likelihood replaces a sandwich that rests on a few rows."""

_LAPLACE_DRAWS = 4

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
    """Chooses how a program is estimated and what stands in for its likelihood, and verifies each choice.

    Parameters
    ----------
    data, bind : optional
        Long data, where the program is bound to its pilot sample, and how to bind the model to all of it.
    kept : list of ndarray, optional
        For each block, which of its rows to use.
    """

    def __init__(
        self,
        program: Program,
        options: Options,
        data: Data | None = None,
        bind: Bind | None = None,
        kept: Sequence[np.ndarray] | None = None,
    ) -> None:
        self.program, self.options, self.data, self._bind, self._kept = program, options, data, bind, kept
        self.backend, self.plan, self.rng = program.backend, program.backend.plan, generator(options.seed)
        self.structure = find_structure(program, *options.selection)
        self.checks: list[Checks] = []

    @cached_property
    def whole(self) -> Program | None:
        """The program on all its rows, unless they are too many to keep."""
        if self.data is None or self._bind is None:
            return self.program
        return self._bind(*self.data.whole()) if self.data.fits_in_memory else None

    @cached_property
    def function(self) -> EstimatingFunction:
        program, clusters, data = self.program, self.options.clusters, self.data or Data(self.backend)
        run, point = program.probe(0), program.near(program.start, 0)
        if self.options.refine:
            self._require_all_rows("the likelihood takes all the rows at once")
        require_estimable(run)
        units = row_units(run, self.structure.blocks, clusters, data.rows if clusters is not None else 0)
        count = max(each.max() for each in units) + 1 if self.data else sum(map(len, units))
        if len(point) > MAX_PARAMETERS or len(point) * count > MAX_GRADIENTS:
            raise ScoreMatchingError(
                f"The model has {len(point):,} parameters and {count:,} rows or clusters. Standard errors and "
                f"calibration take at most {MAX_PARAMETERS:,} parameters, and {MAX_GRADIENTS:,} rows times "
                "parameters. Train it with SVI and ScoreMatchingLoss."
            )
        terms, reader = make_terms(run, self.structure, self.options, data, self._kept)
        self.checks = [Checks(term, point) for term in terms]
        terms = reduce_terms(terms, self.data is not None)
        dependence = Independent(reader) if clusters is None else Clusters(reader, clusters)
        held = reader.over(Data(self.backend))
        pilot = EstimatingFunction(terms, held, Independent(held) if self.data else dependence)
        require_gradient(pilot, point)
        return pilot.over(reader, dependence) if self.data else pilot

    def minimum(self, tick: Tick) -> Minimum:
        return checked_minimum(self.function, self.checks, tick)

    def surrogate(self, tick: Tick) -> Surrogate:
        """What stands in for the scored sites' log likelihood."""
        function, calibration = self.function, self.options.calibration
        if self.options.refine:
            return self._refined(tick)
        if not isinstance(calibration, str):
            return self._tempered(float(calibration))
        # The likelihood assumes independent rows, and would override an objective that the user chose.
        may_sum = calibration == "auto" and self.options.objective is None and self.options.clusters is None

        def likelihood(start: np.ndarray | None, reason: str) -> Likelihood | None:
            if not may_sum or (self.data and not self.data.fits_in_memory):
                return None
            self._require_all_rows(reason)
            return Likelihood.by_grid(function, start, reason)

        rows = max(sum(function.rows), sum(len(term.sample.x) for term in function.terms))
        scarce = rows <= FEW_ROWS * len(self.program.start)
        if scarce and (exact := likelihood(None, "there are few rows for each parameter")):
            return exact
        try:
            sandwich = find_sandwich(function, self.minimum(tick), calibration)
        except Uncalibrated as error:
            if not scarce and (exact := likelihood(error.start, "score matching has no usable standard errors")):
                return exact
            if error.temperature is None:
                raise
            return self._tempered(error.temperature, "temperature")
        if sandwich.freedom < FEW_ROWS and not scarce:
            exact = likelihood(None, "a few rows carry all the information on some parameter")
            if exact and exact.cost < _CHEAP_LIKELIHOOD:
                return exact
        if function.absorbed or function.pilot is function:
            return Adjusted(function, sandwich)
        if not pilot_is_typical(function, sandwich.anchor):
            self._require_all_rows("some parameter rests on too few rows for a sample of them to show it")
        return Adjusted(function.pilot, sandwich.whitening(function.pilot.gram(sandwich.anchor).matrix))

    def settled(self, tick: Tick) -> Surrogate:
        """`surrogate`, verified across the Laplace approximation, for inference that the host will run itself."""
        surrogate = self.surrogate(tick)
        points = surrogate.start[None]
        if self.data or isinstance(surrogate, Likelihood):

            def spread(posterior: Posterior) -> tuple[np.ndarray, np.ndarray]:
                centre, root = posterior.laplace(self.rng)
                points = np.vstack([centre, centre + self.rng.standard_normal((_LAPLACE_DRAWS, len(centre))) @ root.T])
                return points, points

            points, surrogate = Posterior(self.structure, surrogate, jacobian=True).settle(spread)
        self.verify(points, surrogate.summary)
        return surrogate

    def verify(self, points: np.ndarray, estimator: str) -> None:
        """Confirm at the answer, its most central point first, all that was assumed at the start."""
        function, whole = self.function, self.whole
        self.structure.require_same(self.program.at(self.backend.array(points[0])))
        for checks in self.checks:
            checks.require_local(points[0])
        for term in function.terms:
            if isinstance(term, LinearTerm) and term.family.standalone:
                verify_family(term, points)
        if self.data:
            if whole and whole.parameters != self.program.parameters:
                raise Failed(Shortcut.BATCHES, "the model's parameters depend on which rows it is given")
            verify_batches(function.reader, self.structure, points[:3], whole)
        self.plan.note(function.label, estimator)

    def _require_all_rows(self, reason: str) -> None:
        if self.data:
            raise Failed(Shortcut.BATCHES, reason)

    def _tempered(self, weight: float, method: str | None = None) -> Tempered:
        if not self.function.absorbed:
            self._require_all_rows("a multiple of this loss takes all the rows at each step")
        return Tempered(self.function, weight, method)

    def _refined(self, tick: Tick) -> Likelihood:
        if self.options.clusters is not None:
            raise ScoreMatchingError("refine=True uses the likelihood of independent rows, so it takes no clusters=.")
        try:
            minimum = self.minimum(tick)
            start = np.where(minimum.edge, self.program.start, minimum.point)
        except Uncalibrated as error:
            start = error.start
        function, reason = self.function, "refine=True asks for it"
        # The score-matching estimate may have no normalizer.
        exact = Likelihood.by_grid(function, start, reason) or Likelihood.by_grid(function, None, reason)
        return exact or by_draws(
            function, self.structure, self.program.start if start is None else start, self.rng, tick
        )


def require_estimable(run: Run) -> None:
    if not run.program.parameters:
        raise ScoreMatchingError("The model has nothing to estimate. Give it a param site or a latent site.")
    require_all_rows(run)
