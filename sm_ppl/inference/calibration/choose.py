"""Choosing the energy that stands in for the scored sites."""

from numbers import Real
from typing import Any

import numpy as np

from sm_ppl.errors import ScoreMatchingError, Uncalibrated
from sm_ppl.inference.calibration.energies import Adjusted, Calibration, Tempered
from sm_ppl.inference.calibration.sandwich import find_sandwich
from sm_ppl.inference.likelihood.energy import Likelihood
from sm_ppl.inference.loss.total import Loss
from sm_ppl.inference.minimum import find_minimum
from sm_ppl.inference.optimize import Tick

_FEW_ROWS = 4
"""Rows for a parameter at or below which the loss says too little about its own error."""

_CHEAP = 300_000


def require_calibration(calibration: Any) -> None:
    number = isinstance(calibration, Real) and not isinstance(calibration, bool)
    named = isinstance(calibration, str) and calibration in ("auto", "sandwich", "temperature")
    if not named and not (number and 0 < calibration < np.inf):
        raise ScoreMatchingError(
            f"calibration={calibration!r} is not valid: pass 'auto', 'sandwich', 'temperature' or a positive number."
        )


def calibrate(loss: Loss, calibration: Any, tick: Tick) -> Calibration:
    """By default the sandwich, and the likelihood itself where the sandwich fails and that can be had."""
    if not isinstance(calibration, str):
        return Tempered(loss, float(calibration))

    def likelihood(start: np.ndarray | None) -> Likelihood | None:
        # It assumes independent rows, and would override an objective that the user chose.
        return Likelihood.by_grid(loss, start) if calibration == "auto" and loss.plain else None

    scarce = sum(map(len, loss.units)) <= _FEW_ROWS * len(loss.program.start)
    if scarce and (exact := likelihood(None)):
        return exact
    try:
        sandwich = find_sandwich(loss, find_minimum(loss, tick), calibration)
    except Uncalibrated as error:
        if not scarce and (exact := likelihood(error.start)):
            return exact
        if error.temperature is None:
            raise
        return Tempered(loss, error.temperature, "temperature")
    if sandwich.freedom < _FEW_ROWS and not scarce and (exact := likelihood(None)) and exact.cost < _CHEAP:
        return exact
    return Adjusted(loss, sandwich)
