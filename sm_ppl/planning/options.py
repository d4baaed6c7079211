"""What a user asked for."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from sm_ppl.data.arguments import positional_names
from sm_ppl.errors import ScoreMatchingError, require_choice
from sm_ppl.objectives import Objective
from sm_ppl.tracing.structure import Selection


@dataclass(frozen=True, eq=False)
class Options:
    """The keywords that `fit` shares with the other verbs, with the meanings that it gives them."""

    objective: Objective | None = None
    selection: Selection = field(default_factory=Selection)
    init: Mapping[str, Any] | None = None
    params: Mapping[str, Any] | None = None
    clusters: Any = None
    calibration: str | float = "auto"
    refine: bool | str = "auto"
    model_kwargs: Mapping[str, Any] | None = None
    seed: int | None = 0
    progress: bool | None = None
    missing: str = "raise"

    def __post_init__(self) -> None:
        generator(self.seed)
        calibration = self.calibration
        number = isinstance(calibration, Real) and not isinstance(calibration, bool) and 0 < float(calibration) < np.inf
        if not number and not (isinstance(calibration, str) and calibration in ("auto", "sandwich", "temperature")):
            raise ScoreMatchingError(
                f"calibration={calibration!r} is not valid: pass 'auto', 'sandwich', 'temperature' or a positive "
                "number."
            )
        require_choice("refine", self.refine, ("auto", True, False))
        object.__setattr__(self, "refine", "auto" if isinstance(self.refine, str) else bool(self.refine))

    def keywords(self, model: Any, args: Sized, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """The model's keywords in a later call: those given, and any of the fit's that `args` do not replace."""
        replaced = positional_names(model, len(args))
        kept = {name: value for name, value in (self.model_kwargs or {}).items() if name not in replaced}
        return {**kept, **(given or {})}

    @property
    def asks_for_score_matching(self) -> str | None:
        """How the user did so, to follow "because", if they did."""
        named = {"objective=": self.objective is not None, "calibration=": self.calibration != "auto"}
        keywords = [name for name, given in named.items() if given] if self.refine == "auto" else []
        return next((f"{name} asks for it" for name in keywords + ["refine=False"] * (not self.refine)), None)


def generator(seed: int | None) -> np.random.Generator:
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise ScoreMatchingError(f"seed={seed!r} is not valid: pass a non-negative integer.")
    return np.random.default_rng(seed)
