"""From the score-matching answer to the likelihood's."""

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError, Uncalibrated
from sm_ppl.inference.likelihood import Likelihood, exact_rule, require_shared
from sm_ppl.inference.linalg import Columns, Spectrum
from sm_ppl.inference.loss import Loss
from sm_ppl.inference.minimum import find_minimum
from sm_ppl.inference.normalizer import GROUPS, by_group, drawn_rule, survival
from sm_ppl.inference.optimize import Tick
from sm_ppl.inference.posterior import Posterior
from sm_ppl.inference.quadrature import Rule, Values

MAX_DRAWN = 20_000_000
"""The most numbers in one block's draws."""

_ROUNDS = 15
_MONTE_CARLO_ERROR = 0.15
"""What is allowed, in posterior standard deviations, as a root mean square over directions."""


def refined(loss: Loss, rng: np.random.Generator, tick: Tick) -> Likelihood:
    """The likelihood: by a grid where one will do, and otherwise from draws near its peak."""
    if loss.clustered:
        raise ScoreMatchingError(
            "refine=True uses the likelihood of independent rows, so it takes no clusters=."
        )
    program = loss.program
    try:
        minimum = find_minimum(loss, tick)
        start = np.where(minimum.edge, program.start, minimum.point)
    except Uncalibrated as error:
        start = error.start
    # The score-matching estimate may have no normalizer.
    if exact := Likelihood.by_grid(loss, start) or Likelihood.by_grid(loss, None):
        return exact
    point, rows = program.start if start is None else start, [term.rows for term in loss.terms]
    fixed = [
        exact_rule(each, [_values(loss, point)], n) for each, n in zip(loss.densities, rows, strict=True)
    ]
    shared = [
        None if rule else require_shared(density, term.block)
        for rule, density, term in zip(fixed, loss.densities, loss.terms, strict=True)
    ]
    multiple = 10.0
    for _ in range(_ROUNDS):
        counts = [int(multiple * max(n, 400)) for n in rows]
        if any(
            max(5 * count if multiple == 10 else 0, count) * each.block.width > MAX_DRAWN
            for count, each in zip(counts, shared, strict=True)
            if each
        ):
            raise ScoreMatchingError(
                f"{loss.label}: refine=True would need draws of more than {MAX_DRAWN:,} numbers to match this many "
                "rows. Use fewer rows, or the calibrated answer without it."
            )
        values = _values(loss, point)
        rules = [
            rule or drawn_rule(*each, rng)
            for rule, *each in zip(fixed, shared, [values] * len(rows), counts, strict=True)
        ]  # type: ignore[call-arg]
        posterior = Posterior(loss, Likelihood(loss, rules, point), jacobian=True)
        drawn = [(rule, n) for rule, n, each in zip(rules, rows, shared, strict=True) if each]
        step, kept = _trusted_step(
            loss, [rule for rule, _ in drawn], point, posterior.mode(tick, 1e-4, 15).point - point
        )
        point = point + step
        if kept > 0.5:
            error = _monte_carlo_error(posterior, drawn, point)
            if error < _MONTE_CARLO_ERROR:
                return Likelihood(loss, rules, point)
            multiple *= np.clip(1.5 * (error / _MONTE_CARLO_ERROR) ** 2, 1.5, 20)
    raise ScoreMatchingError(
        f"{loss.label}: refine=True did not settle in {_ROUNDS} rounds, as its importance weights stayed uneven. The "
        "likelihood may have no peak. Give the parameters priors, or better starting values with init=."
    )


def _values(loss: Loss, point: np.ndarray) -> Values:
    return loss.program.at(loss.backend.array(point)).values


def _trusted_step(
    loss: Loss, rules: list[Rule], point: np.ndarray, step: np.ndarray
) -> tuple[np.ndarray, float]:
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
