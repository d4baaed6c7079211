"""From the score-matching answer to the likelihood's."""

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Columns, Spectrum
from sm_ppl.errors import ScoreMatchingError, Uncalibrated
from sm_ppl.estimation.minimum import find_minimum
from sm_ppl.estimation.newton import Tick
from sm_ppl.estimation.total import Loss
from sm_ppl.normalizers.quadrature import Rule, Values, exact_rule, require_shared
from sm_ppl.normalizers.simulation import GROUPS, by_group, drawn_rule, survival
from sm_ppl.surrogates.likelihood import Likelihood
from sm_ppl.surrogates.posterior import Posterior
from sm_ppl.tracing.conditional import Conditional

MAX_DRAWN = 20_000_000
"""The most numbers in one block's draws."""

_ROUNDS = 15
_MONTE_CARLO_ERROR = 0.15
"""What is allowed, in posterior standard deviations, as a root mean square over directions."""


def refined(loss: Loss, rng: np.random.Generator, tick: Tick) -> Likelihood:
    """The likelihood: by a grid where one will do, and otherwise from draws near its peak."""
    if loss.clustered:
        raise ScoreMatchingError("refine=True uses the likelihood of independent rows, so it takes no clusters=.")
    program = loss.program
    try:
        minimum = find_minimum(loss, tick)
        start = np.where(minimum.edge, program.start, minimum.point)
    except Uncalibrated as error:
        start = error.start
    # The score-matching estimate may have no normalizer.
    if exact := Likelihood.by_grid(loss, start) or Likelihood.by_grid(loss, None):
        return exact
    return _by_draws(loss, program.start if start is None else start, rng, tick)


def _by_draws(loss: Loss, point: np.ndarray, rng: np.random.Generator, tick: Tick) -> Likelihood:
    """Draw, step towards the peak as far as the draws can tell, and draw more once it is near."""
    rules: dict[int, Rule] = {}
    shared: dict[int, Conditional] = {}
    for index, (term, density) in enumerate(zip(loss.terms, loss.densities, strict=True)):
        if rule := exact_rule(density, [_values(loss, point)], term.rows):
            rules[index] = rule
        else:
            shared[index] = require_shared(density, term.block)
    multiple, rows = 10.0, [term.rows for term in loss.terms]
    for _ in range(_ROUNDS):
        # The last round needs about 50 draws for each row.
        if any(max(multiple, 50) * rows[i] * density.block.width > MAX_DRAWN for i, density in shared.items()):
            raise ScoreMatchingError(
                f"{loss.label}: refine=True would need draws of more than {MAX_DRAWN:,} numbers to match this "
                "many rows. Use fewer rows, or the calibrated answer without it."
            )
        for index, density in shared.items():
            rules[index] = drawn_rule(density, _values(loss, point), int(multiple * max(rows[index], 400)), rng)
        likelihood = Likelihood(loss, [rules[index] for index in range(len(rows))], point)
        posterior, drawn = Posterior(loss, likelihood, jacobian=True), [(rules[i], rows[i]) for i in shared]
        step = posterior.mode(tick, 1e-4, 15).point - point
        step, kept = _trusted_step(loss, [rule for rule, _ in drawn], point, step)
        likelihood.start = point = point + step
        if kept > 0.5:
            error = _monte_carlo_error(posterior, drawn, point)
            if error < _MONTE_CARLO_ERROR:
                return likelihood
            multiple *= np.clip(1.5 * (error / _MONTE_CARLO_ERROR) ** 2, 1.5, 20)
    raise ScoreMatchingError(
        f"{loss.label}: refine=True did not settle in {_ROUNDS} rounds, as its importance weights stayed uneven. The "
        "likelihood may have no peak. Give the parameters priors, or better starting values with init=."
    )


def _values(loss: Loss, point: np.ndarray) -> Values:
    return loss.program.at(loss.backend.array(point)).values


def _trusted_step(loss: Loss, rules: list[Rule], point: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, float]:
    """As much of `step` as the draws can speak for, and the share of them that the whole of it would keep."""
    shares = []
    for halving in range(40):
        values = _values(loss, point + step / 2**halving)
        shares.append(min(survival(rule.weights(values)) for rule in rules))
        if shares[-1] > 0.2:
            break
    return step / 2**halving, shares[0]


def _monte_carlo_error(posterior: Posterior, drawn: list[tuple[Rule, float]], point: np.ndarray) -> float:
    """How far the peak would move with other draws, from the gradients of independent groups of them."""
    program, backend = posterior.program, posterior.loss.backend

    def linearized(point: Array) -> tuple[Function, Array]:
        def energies(p: Array) -> Array:
            return sum(rows * by_group(rule, program.at(p).values) for rule, rows in drawn)

        return backend.linearize(energies, point)[::-1]

    gradients = Columns(backend, linearized, posterior.calibration.cost)(point)[0].T
    moves = gradients @ Spectrum.of(posterior.hessian(point)).inverse_root
    return float(np.sqrt(moves.var(0, ddof=1).mean() / GROUPS))
