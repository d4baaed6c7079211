"""The score-matching loss of each step's own rows, for the hosts' own optimizers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sm_ppl.backends import Array, Function, Unsupported, Values
from sm_ppl.estimation.terms import Sample, Term
from sm_ppl.objectives import Exact
from sm_ppl.shortcuts import Shortcut, agree
from sm_ppl.supports import Real
from sm_ppl.surrogates.matched import Matched, require_hosts_coordinates
from sm_ppl.tracing.priors import log_priors
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure
from sm_ppl.tracing.validation import require_finite_loss, require_valid_rows

_LEAST_FORWARD_WIDTH = 3
"""With fewer columns, a backward pass for each is as cheap as carrying the Laplacian forward."""

_ROUNDING = 1e-4


class Direct(Matched):
    """A multiple of the loss, with fresh noise.

    Attributes
    ----------
    check : callable
        A guard of each step's run.
    """

    def __init__(self, program: Program, structure: Structure, terms: Sequence[Term], weight: float) -> None:
        super().__init__(program, structure)
        require_hosts_coordinates(program)
        self.terms, self.weight = terms, weight
        self.check: Function = lambda run: 1
        self._step, self._current = program.backend.step(self._compiled), program
        self._forward = list(map(_suits_forward, terms))
        if any(self._forward):
            program.backend.plan.note(Shortcut.LAPLACIAN, "proved at each step, by a rule for each operation")

    def energy(self, run: Run) -> Array:
        host, backend, blocks = self.program.host, self.program.backend, self.structure.blocks
        with host.unvalidated():
            # Only a run of our own marks missing cells.
            run, samples = run if self.program.gaps is None else run.program.run(run.values), []
            for block, term in zip(blocks, self.terms, strict=True):
                x, count = block.rows(run)
                if not (backend.is_traced(x) or backend.is_traced(count)):
                    require_valid_rows(run, block)
                samples.append(
                    Sample(x, count, backend.array(host.normal(term.objective.noise_shape(*x.shape)), x), {})
                )
            total, losses = self._by_graph(run, samples) or self._total(run, samples)
            for block, own in zip(blocks, losses, strict=True):
                if not backend.is_traced(own):
                    require_finite_loss(run, block, ~np.isfinite(backend.numpy(own)))
            return (self.weight * total - log_priors(run)) * self.check(run)

    def _total(self, run: Run, samples: Sequence[Sample]) -> tuple[Array, list[Array]]:
        xp, losses = self.program.backend.xp, []
        for index, (term, sample) in enumerate(zip(self.terms, samples, strict=True)):
            try:
                losses.append(_losses(term, run, sample, self._forward[index]))
            except Unsupported as reason:
                self.program.backend.plan.note(Shortcut.LAPLACIAN, f"not taken, because {reason}")
                self._forward[index] = False
                losses.append(_losses(term, run, sample, False))
        return sum(xp.sum(sample.count * own) for sample, own in zip(samples, losses, strict=True)), losses

    def _by_graph(self, run: Run, samples: list[Sample]) -> tuple[Array, list[Array]] | None:
        """A graph has frozen whatever Python state the model reads, so each step compares their log densities."""
        backend = self.program.backend
        if not backend.plan.allows(Shortcut.TRACE) or any(term.objective.calls_user for term in self.terms):
            return None
        self._current = run.program
        try:
            found = self._step(run.values, run.program.arguments.arrays, samples)
        finally:
            self._current = self.program
        if not found:
            return None
        total, (losses, frozen) = found
        for fast, plain in zip(frozen, backend.constant(self._log_densities, run, samples), strict=True):
            if not agree(backend.numpy(fast), backend.numpy(plain), _ROUNDING):
                backend.plan.dropped[Shortcut.TRACE] = "the model reads something that changes between steps"
                return None
        backend.plan.note(Shortcut.TRACE, "verified against the model's own log densities at each step")
        return total, losses

    def _compiled(self, values: Values, arrays: Values, samples: list[Sample]) -> tuple[Array, tuple[list[Array], ...]]:
        run = self._current.with_arrays(arrays).run(values)
        total, losses = self._total(run, samples)
        return total, (losses, self._log_densities(run, samples))

    def _log_densities(self, run: Run, samples: list[Sample]) -> list[Array]:
        return [term.frozen(run, each).log_density(each.x) for term, each in zip(self.terms, samples, strict=True)]


def _suits_forward(term: Term) -> bool:
    layout = term.density.layout
    plain = isinstance(term.objective, Exact) and term.objective.weight in ("auto", None) and not layout.summed
    return plain and isinstance(layout.support, Real) and layout.width >= _LEAST_FORWARD_WIDTH


def _losses(term: Term, run: Run, sample: Sample, forward: bool) -> Array:
    return term.objective.loss(replace(term.frozen(run, sample), forward=forward), sample.x, sample.noise)
