"""The result of `fit`."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import stats

from sm_ppl.backends import Array
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.models.program import Run
from sm_ppl.models.score_model import Fitted, ScoreModel
from sm_ppl.models.structure import Structure
from sm_ppl.results.labels import Labels


@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """Estimates and their standard errors. Print it for a table.

    Attributes
    ----------
    params, stderr : dict
        By site name, in constrained coordinates and in float64. An entry that the score does not identify
        has an infinite standard error.
    converged : bool
        Whether the optimizer reached a minimum.
    calibration : str
        How the standard errors were found.
    description : str
        The objective and the data.
    flaw : str or None
        Why the fitted density cannot be normalized, if it cannot.
    """

    params: dict[str, Array]
    stderr: dict[str, Array]
    converged: bool
    calibration: str
    description: str
    flaw: str | None
    _run: Run = field(kw_only=True)
    _structure: Structure = field(kw_only=True)
    _labels: Labels = field(kw_only=True)

    @cached_property
    def score_model(self) -> ScoreModel:
        """The density of the scored site at the estimates."""
        blocks = self._structure.blocks
        if len(blocks) > 1:
            raise ScoreMatchingError(
                f"The sites {listed([block.parts[0].name for block in blocks])} have a density each. Use "
                "from_model(model, *args, params=fit.params, site=...)."
            )
        return Fitted(self._run, blocks[0])

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the estimates.

        Parameters
        ----------
        level : float, optional
            The coverage of the Wald intervals.

        Returns
        -------
        pandas.DataFrame
            A row for each entry of each site, with its estimate, standard error and interval.
        """
        if not 0 < level < 1:
            raise ScoreMatchingError(f"level={level!r} is not valid: pass a number between 0 and 1.")
        numpy, tail = self._run.program.backend.numpy, (1 - level) / 2
        names = [
            entry for name, value in self.params.items() for entry in self._labels.entries(name, value.shape)
        ]
        estimate, stderr = (
            np.concatenate([numpy(v).ravel() for v in d.values()]) for d in (self.params, self.stderr)
        )
        ends = {f"{100 * p:g}%": estimate + stats.norm.ppf(p) * stderr for p in (tail, 1 - tail)}
        return pd.DataFrame({"estimate": estimate, "stderr": stderr, **ends}, index=names)

    def __repr__(self) -> str:
        table = self.summary().to_string(float_format="{:.5g}".format, max_rows=200)
        return f"{self.description}; standard errors: {self.calibration}\n{table}\n{self.flaw or ''}".strip()
