"""Choosing the energy that stands in for the scored sites."""

from typing import Any

import numpy as np

from sm_ppl.errors import Uncalibrated
from sm_ppl.estimation.minimum import find_minimum
from sm_ppl.estimation.newton import Tick
from sm_ppl.estimation.sandwich import find_sandwich
from sm_ppl.estimation.total import Loss
from sm_ppl.surrogates.adjusted import Adjusted, Calibration, Tempered
from sm_ppl.surrogates.likelihood import Likelihood

_FEW_ROWS = 4
"""Rows for a parameter at or below which the loss says too little about its own error."""

_CHEAP = 300_000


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
