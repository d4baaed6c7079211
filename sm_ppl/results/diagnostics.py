"""Telling the user when chains are not to be trusted."""

import numpy as np
import xarray as xr

from sm_ppl.errors import warn

MAX_RHAT = 1.01
MIN_ESS = 100
_MAX_ENTRIES = 500


def diagnose(draws: xr.Dataset, diverging: np.ndarray) -> dict[str, float]:
    """Warn of poor mixing, and return the figures as attributes for the result."""
    import arviz as az  # As in `to_arviz`.

    chains, length = diverging.shape
    rhats, sizes = {}, {}
    for name, variable in draws.data_vars.items():
        values = variable.to_numpy().reshape(chains, length, -1).astype(float)
        # Entries that a constraint fixes are not stuck.
        varying = np.flatnonzero(np.ptp(values, axis=(0, 1)) > 1e-14 * np.abs(values).max((0, 1)))
        values = values[..., varying[:: 1 + len(varying) // _MAX_ENTRIES]]
        if values.size and length >= 8:
            # Halves serve as chains where there is only one.
            split = values if chains > 1 else values[0, : length // 2 * 2].reshape(2, length // 2, -1)
            data = xr.Dataset({"x": (("chain", "draw", "entry"), split)})
            with np.errstate(all="ignore"):
                rhats[name] = float(np.nan_to_num(az.rhat(data)["x"].to_numpy(), nan=np.inf).max())
                sizes[name] = float(np.nan_to_num(az.ess(data)["x"].to_numpy()).min())
    rhat, ess = max(rhats.values(), default=np.inf), min(sizes.values(), default=0.0)
    problems = []
    if not rhat <= MAX_RHAT:
        problems.append(f"R-hat is {rhat:.3f} for '{max(rhats, key=rhats.__getitem__, default='all')}'")
    if ess < MIN_ESS * min(chains, 4):
        problems.append(f"the bulk ESS is only {ess:.0f} for '{min(sizes, key=sizes.__getitem__, default='all')}'")
    if diverging.any():
        problems.append(f"{diverging.sum()} transitions were divergent")
    if problems:
        warn(f"The chains may not have converged: {'; '.join(problems)}. Draw more, warm up longer, or reparameterize.")
    return {"max_rhat": rhat, "min_ess": ess, "divergences": int(diverging.sum())}
