"""What ``ScoreMatchingLoss`` does in either host."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from sm_ppl.data.arguments import Arguments, positional_names
from sm_ppl.data.batches import Data
from sm_ppl.errors import ScoreMatchingError, require_count
from sm_ppl.estimation.sandwich import find_sandwich
from sm_ppl.estimation.terms import Term
from sm_ppl.objectives import Objective, choose_objective
from sm_ppl.planning.checks import trainable_terms
from sm_ppl.planning.options import Options
from sm_ppl.planning.planner import Planner, for_one_call, require_estimable
from sm_ppl.planning.posteriors import settled
from sm_ppl.supports import Scales
from sm_ppl.surrogates.direct import Direct
from sm_ppl.surrogates.guards import alike, same_bounds, unchanged
from sm_ppl.surrogates.matched import Calibrated, Matched
from sm_ppl.tracing.binding import bind_program
from sm_ppl.tracing.densities import ModelDensity
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.structure import Names, Selection, Structure, find_structure
from sm_ppl.tracing.validation import require_all_rows

_REMEDY = "Pass all the data as full_args=(...) to ScoreMatchingLoss."


class ScoreMatchingLossBase:
    """A loss for the host's ``SVI``.

    Without latent sites it is the objective summed over rows, scaled up where a plate subsamples. With them
    it is the negative ELBO of ``score_matched(model)``. The columns' scales and the calibration are computed
    once, from `full_args` or else from the first step's arguments. A step whose arguments they do not suit
    is refused.

    Parameters
    ----------
    objective : Objective, optional
        The default suits the support.
    sites, data, support, clusters
        As for `fit`.
    num_particles : int, optional
        Draws from the guide for each step.
    calibration : {"auto", "sandwich", "temperature"} or float, optional
        As for `sample_posterior`. With ``"temperature"`` or a number, a step costs only its own batch.
    full_args : tuple, optional
        The model's arguments for all of the data. Needed where steps get traced arguments or, with latent
        sites, changing ones.
    refine : {"auto", True, False}, optional
        As for `sample_posterior`, on a model with latent sites.
    missing : {"raise", "marginalize"}, optional
        As for `fit`. Missing cells, censoring and mixtures take the likelihood even on params alone.
    """

    host: Host

    def __init__(
        self,
        objective: Objective | None = None,
        *,
        sites: Names = None,
        data: Names = None,
        support: Any = None,
        num_particles: int = 1,
        calibration: str | float = "auto",
        full_args: tuple[Any, ...] | None = None,
        clusters: Any = None,
        refine: bool | str = "auto",
        missing: str = "raise",
    ) -> None:
        require_count("num_particles", num_particles)
        self.options = Options(
            objective,
            Selection(sites, data, support),
            clusters=clusters,
            calibration=calibration,
            refine=refine,
            missing=missing,
        )
        if not isinstance(full_args, tuple | list | None):
            raise ScoreMatchingError("full_args must be a tuple of the model's arguments, such as (x,).")
        super().__init__(num_particles=num_particles)  # type: ignore[call-arg]
        self.full_args = full_args
        self._matched: Matched | None = None

    @property
    def plan(self) -> str:
        """In plain words, the routes that the first step chose, and why."""
        return self._matched.plan if self._matched else ""

    def matched(self, model: Any, args: Any, kwargs: Any) -> Matched:
        """The model whose ELBO this loss is."""
        if self._matched is None or self._matched.program.model != model:
            self.host = for_one_call(self.host)
            with self.host.backend.placed(args), self.host.isolated():
                args = args if self.full_args is None else self.full_args
                given = positional_names(model, len(args))
                others = {name: value for name, value in kwargs.items() if name not in given}
                self._matched = self.host.backend.plan.run(partial(self._prepare, model, args, others))
        return self._matched

    def _prepare(self, model: Any, args: Any, kwargs: Any) -> Matched:
        backend = self.host.backend
        given = Arguments.read(backend, model, args, kwargs)
        if any(map(backend.is_traced, given.arrays.values())):
            return self._prepare_blind(model, given)
        try:
            program, structure = self._bind(model, args, kwargs)
            require_all_rows(program.probe(0))
            whole = True
        except ScoreMatchingError as error:
            program, structure, whole = *self._bind_batch(model, args, kwargs, error), False
        require_estimable(program.probe(0))
        options, weight, batches = self.options, self.options.calibration, self.full_args is not None
        latent, tempered = program.flags("latent").any(), weight == "temperature"
        needed = bool(structure.needs_likelihood or not structure.blocks)
        if options.refine is True and not (latent or needed):
            raise ScoreMatchingError(
                "On params alone this loss is score matching. For the likelihood's peak use sm.fit."
            )
        if needed or (latent and (weight in ("auto", "sandwich") or options.refine is True)):
            if not whole:
                raise ScoreMatchingError(f"A posterior cannot be calibrated on one batch of the rows. {_REMEDY}")
            planner = Planner(program, options)
            return Calibrated(planner.program, structure, settled(planner, lambda _: None), self._remedy, batches)
        if latent and tempered:
            planner = Planner(program, options)
            minimum = planner.minimum(lambda _: None)
            weight = find_sandwich(planner.scorable, minimum, "temperature").temperature
            planner.verify(minimum.point[None])
            planner.conclude("score matching, at one temperature", minimum.point)
        terms = trainable_terms(program, structure, options, Data(backend))[0]
        direct = Direct(program, structure, terms, 1.0 if isinstance(weight, str) else float(weight))
        scaled = any(term.objective.uses_scales for term in terms)
        if options.selection.support is None:
            direct.check = same_bounds(program, structure, self._remedy)
        if latent and ((tempered and batches) or (whole and not batches and (tempered or scaled))):
            # The loss's size sets the posterior's width, so it must be measured on the data in hand.
            direct.guards.append(unchanged(program, structure, self._remedy, batches))
        elif not batches and (scaled or (latent and tempered)):
            direct.guards.append(alike(program, structure, self._remedy))
        return direct

    @property
    def _remedy(self) -> str:
        if self.full_args is None:
            return "For batches of one data set, pass all of it as full_args=(...). For other data, make a new loss."
        return (
            "Each step must have rows of full_args, and all else the same. Pass what has rows by position, in "
            "full_args too, and make a new loss for other data or settings."
        )

    def _bind(self, model: Any, args: Any, kwargs: Any, subsample: bool = False) -> tuple[Program, Structure]:
        program = bind_program(self.host, model, args, kwargs, subsample=subsample, missing=self.options.missing)
        return program, find_structure(program, *self.options.selection)

    def _bind_batch(self, model: Any, args: Any, kwargs: Any, error: Exception) -> tuple[Program, Structure]:
        """For a model that is handed one batch, and whose plates only say how many rows there are in all."""
        with suppress(ScoreMatchingError):
            return self._bind(model, args, kwargs, subsample=True)
        raise error

    def _prepare_blind(self, model: Any, given: Arguments) -> Matched:
        """With traced arguments only the model's structure can be read, from stand-ins for them."""
        rng = np.random.default_rng(0)
        with suppress(ScoreMatchingError):
            stand_ins = {
                name: rng.uniform(0.1, 0.9, array.shape)
                if array.dtype.kind == "f"
                else np.ones(array.shape, array.dtype)
                for name, array in given.arrays.items()
            }
            args, kwargs = given.with_arrays(stand_ins).filled()
            program, structure = self._bind(model, args, kwargs, subsample=True)
            objectives = [choose_objective(self.options.objective, block) for block in structure.blocks]
            weight = self.options.calibration
            if isinstance(weight, str) and not program.flags("latent").any():
                weight = 1.0
            if not (isinstance(weight, str) or structure.needs_likelihood) and not any(
                objective.uses_scales for objective in objectives
            ):
                run = program.probe(0)
                terms = [
                    Term(ModelDensity(run, block), objective, Scales(*np.ones((3, block.width))))
                    for block, objective in zip(structure.blocks, objectives, strict=True)
                ]
                return Direct(program, structure, terms, float(weight))
        raise ScoreMatchingError(
            f"The columns' scales and the calibration cannot be read from traced arguments. {_REMEDY}"
        )
