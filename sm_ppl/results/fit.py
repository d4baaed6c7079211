"""The result of `fit`."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from sm_ppl.backends import Array
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.results.origin import Origin, network_signature
from sm_ppl.results.saved_options import pack_options
from sm_ppl.results.storage import write
from sm_ppl.results.training import Training, remember
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.score_model import ScoreModel

FACTS = ("converged", "calibration", "description", "flaw", "plan")
"""The attributes that a file's header holds as they are."""


@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """Estimates and their standard errors, or a trained network. Print it for a table.

    Attributes
    ----------
    params, stderr : dict
        By site name, in constrained coordinates. An entry that the score does not identify has an infinite
        standard error. A network's weights have none, so its `stderr` is empty.
    converged : bool
        Whether the optimizer reached a minimum or, for a network, its held-out loss had levelled off.
    calibration : str
        How the standard errors were found.
    description : str
        The objective and the data.
    flaw : str or None
        Why the fitted density cannot be normalized, if it cannot.
    history : pandas.DataFrame or None
        For a network, the ``train`` and ``held_out`` loss for each row and coordinate, by step.
    plan : str
        In plain words, the routes that were taken or left, and why.
    """

    params: dict[str, Array]
    stderr: dict[str, Array]
    converged: bool
    calibration: str
    description: str
    flaw: str | None
    history: pd.DataFrame | None
    plan: str = ""
    _origin: Origin | Network = field(kw_only=True)
    _entries: list[str] = field(kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self._origin, Origin):
            remember(self.params, self._origin.training)

    @cached_property
    def score_model(self) -> ScoreModel:
        """The density of the scored site at the estimates."""
        return self._origin if isinstance(self._origin, Network) else self._origin.score_model()

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the estimates.

        Parameters
        ----------
        level : float, optional
            The coverage of the Wald intervals.

        Returns
        -------
        pandas.DataFrame
            A row for each entry of each site, with its estimate, standard error and interval. For a network,
            a few facts of its training.
        """
        if not 0 < level < 1:
            raise ScoreMatchingError(f"level={level!r} is not valid: pass a number between 0 and 1.")
        if self.history is not None:
            facts = {
                "objective": self.description,
                "weights": sum(int(np.prod(value.shape)) for value in self.params.values()),
                "steps": self.history.index[-1],
                "best step": self.history["held_out"].idxmin(),
                "held-out loss": f"{self.history['held_out'].min():.5g}",
                "levelled off": self.converged,
            }
            return pd.DataFrame({"training": facts})
        numpy, tail = self._host.backend.numpy, (1 - level) / 2
        estimate, stderr = (np.concatenate([numpy(v).ravel() for v in d.values()]) for d in (self.params, self.stderr))
        ends = {f"{100 * p:g}%": estimate + stats.norm.ppf(p) * stderr for p in (tail, 1 - tail)}
        return pd.DataFrame({"estimate": estimate, "stderr": stderr, **ends}, index=self._entries)

    def save(self, path: Any) -> None:
        """Write the fit to one file, for `load`. The file holds no rows of data and no code.

        Parameters
        ----------
        path : str or Path
            It is replaced at once, or not at all.
        """
        origin, numpy = self._origin, self._host.backend.numpy
        header = {name: getattr(self, name) for name in FACTS}
        groups = {"params": self.params, "stderr": self.stderr}
        with self._host.backend.placed(self._arrays), self._host.isolated():
            if isinstance(origin, Network):
                training = Training(origin.columns, digests=origin.digests)
                header |= {"kind": "network fit", "model": origin.describe()}
                groups["inputs"] = {"shift": origin.shift, "scale": origin.scale, "sigmas": origin.sigmas}
                groups["points"], groups["signature"] = network_signature(origin)
            else:
                header |= {"kind": "fit", "model": origin.structure.describe()}
                header["options"], groups["options"], lost = pack_options(origin.options, numpy)
                training = replace(origin.training, lost=origin.training.lost or lost)
                groups["held"] = dict(origin.program.held)
                groups["points"], groups["signature"] = origin.signature()
                groups["estimate"] = {} if origin.covariance is None else {"covariance": origin.covariance}
        header |= {"entries": self._entries, "training": asdict(training)}
        if self.history is not None:
            groups["training"] = {"history": self.history.reset_index().to_numpy(float)}
        arrays = {group: {name: numpy(a) for name, a in each.items()} for group, each in groups.items()}
        write(path, header, arrays)

    @property
    def _arrays(self) -> Any:
        """Some that are on the device where it was fitted."""
        return self._origin.like if isinstance(self._origin, Network) else dict(self._origin.run.values)

    @property
    def _host(self) -> Host:
        return self._origin.host if isinstance(self._origin, Network) else self._origin.program.host

    def __repr__(self) -> str:
        table = self.summary().to_string(float_format="{:.5g}".format, max_rows=200)
        title = f"{self.description}; standard errors: {self.calibration}" if self.history is None else ""
        return "\n".join(filter(None, [title, table, self.flaw, self.plan]))


def history_table(history: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(history[:, 1:], pd.Index(history[:, 0].astype(int), name="step"), ["train", "held_out"])
