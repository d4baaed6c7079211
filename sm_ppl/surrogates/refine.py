"""Monte Carlo maximum likelihood (Geyer and Thompson, 1992), for rows too wide for a grid."""

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Columns, Spectrum
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.estimation.newton import Tick
from sm_ppl.normalizers.quadrature import Rule, exact_rule, require_shared
from sm_ppl.normalizers.simulation import GROUPS, by_group, drawn_rule, effective_share
from sm_ppl.surrogates.likelihood import Likelihood, values_at
from sm_ppl.surrogates.posterior import Posterior
from sm_ppl.tracing.conditional import Conditional, density_of
from sm_ppl.tracing.structure import Structure

MAX_DRAWN = 20_000_000
"""The most numbers in one block's draws."""

_ROUNDS = 15
_FIRST_DRAWS_PER_ROW, _LAST_DRAWS_PER_ROW = 10.0, 50
"""The first round's draws, and about what the last one needs."""

_TRUSTED_SHARE, _SETTLED_SHARE = 0.2, 0.5
"""The effective share of the draws that a step must keep, and that a whole step keeps once the peak is near."""

_MONTE_CARLO_ERROR = 0.15
"""What is allowed, in posterior standard deviations, as a root mean square over directions."""


def by_draws(
    function: EstimatingFunction, structure: Structure, point: np.ndarray, rng: np.random.Generator, tick: Tick
) -> Likelihood:
    """Draw, step towards the peak as far as the draws can tell, and draw more once it is near."""
    rules: dict[int, Rule] = {}
    shared: dict[int, Conditional] = {}
    for index, term in enumerate(function.terms):
        density = density_of(term.run, term.block, [values_at(function, point)])
        if rule := exact_rule(density, [values_at(function, point)], term.rows):
            rules[index] = rule
        else:
            shared[index] = require_shared(density, term.block)
    multiple, rows = _FIRST_DRAWS_PER_ROW, [term.rows for term in function.terms]
    for _ in range(_ROUNDS):
        needed = max(multiple, _LAST_DRAWS_PER_ROW)
        if any(needed * rows[i] * density.block.width > MAX_DRAWN for i, density in shared.items()):
            raise ScoreMatchingError(
                f"{function.label}: refine=True would need draws of more than {MAX_DRAWN:,} numbers to match this "
                "many rows. Use fewer rows, or the calibrated answer without it."
            )
        for index, density in shared.items():
            rules[index] = drawn_rule(density, values_at(function, point), int(multiple * max(rows[index], 400)), rng)
        likelihood = Likelihood(
            function, [rules[index] for index in range(len(rows))], point, "refine=True asks for it"
        )
        posterior, drawn = Posterior(structure, likelihood, jacobian=True), [(rules[i], rows[i]) for i in shared]
        step = posterior.mode(tick, 1e-4, 15).point - point
        step, kept = _trusted_step(function, [rule for rule, _ in drawn], point, step)
        likelihood.start = point = point + step
        if kept > _SETTLED_SHARE:
            error = _monte_carlo_error(posterior, drawn, point)
            if error < _MONTE_CARLO_ERROR:
                likelihood.summary += f"; its Monte Carlo error is {error:.2f} standard deviations"
                return likelihood
            multiple *= np.clip(1.5 * (error / _MONTE_CARLO_ERROR) ** 2, 1.5, 20)
    raise ScoreMatchingError(
        f"{function.label}: refine=True did not settle in {_ROUNDS} rounds, as its importance weights stayed "
        "uneven. The likelihood may have no peak. Give the parameters priors, or better starting values with init=."
    )


def _trusted_step(
    function: EstimatingFunction, rules: list[Rule], point: np.ndarray, step: np.ndarray
) -> tuple[np.ndarray, float]:
    """As much of `step` as the draws can speak for, and the share of them that the whole of it would keep."""
    shares = []
    for halving in range(40):
        values = values_at(function, point + step / 2**halving)
        shares.append(min(effective_share(rule.weights(values)) for rule in rules))
        if shares[-1] > _TRUSTED_SHARE:
            break
    return step / 2**halving, shares[0]


def _monte_carlo_error(posterior: Posterior, drawn: list[tuple[Rule, float]], point: np.ndarray) -> float:
    """How far the peak would move with other draws, from the gradients of independent groups of them."""
    program, backend = posterior.program, posterior.program.backend

    def linearized(point: Array) -> tuple[Function, Array]:
        def energies(p: Array) -> Array:
            return sum(rows * by_group(rule, program.at(p).values) for rule, rows in drawn)

        return backend.linearize(energies, point)[::-1]

    gradients = Columns(backend, linearized, posterior.surrogate.cost)(point)[0].T
    moves = gradients @ Spectrum.of(posterior.hessian(point)).inverse_root
    return float(np.sqrt(moves.var(0, ddof=1).mean() / GROUPS))
