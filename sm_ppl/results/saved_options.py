"""The options of `fit`, as a file keeps them."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from sm_ppl import objectives
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.objectives import Denoising, Objective
from sm_ppl.planning.options import Options
from sm_ppl.tracing.structure import Selection

_SETTING = bool | int | float | str | None
"""The kinds of a model's keyword argument that a file keeps. Any other may hold data."""


def pack_options(
    options: Options, numpy: Callable[[Any], np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray], list[str]]:
    """The options as JSON and as arrays, and the names of those that hold code and so cannot be saved."""
    sites, data = (names if isinstance(names, str | None) else list(names) for names in options.selection[:2])
    objective = options.objective and _pack_objective(options.objective)
    header: dict[str, Any] = {"selection": {"sites": sites, "data": data}, "objective": objective}
    header |= {
        name: np.asarray(getattr(options, name)).tolist() for name in ("calibration", "refine", "seed", "missing")
    }
    keywords = {name: _setting(value) for name, value in (options.model_kwargs or {}).items()}
    header["settings"] = {name: value for name, value in keywords.items() if isinstance(value, _SETTING)}
    header["keywords"] = list(keywords)
    arrays = {}
    if options.clusters is not None:
        # Only who is grouped with whom matters, and the labels themselves may be private.
        labels = numpy(options.clusters)
        arrays["clusters"] = pd.factorize(labels.ravel())[0].reshape(labels.shape)
    return header, arrays, ["objective"] if options.objective and not objective else []


def unpack_options(header: Mapping[str, Any], arrays: Mapping[str, Any], support: Any, model_kwargs: Any) -> Options:
    settings = dict(header["objective"] or {})
    return Options(
        objective=getattr(objectives, settings.pop("name"))(**settings) if settings else None,
        selection=Selection(**header["selection"], support=support),
        clusters=arrays.get("clusters"),
        calibration=header["calibration"],
        refine=header["refine"],
        model_kwargs=model_kwargs,
        seed=header["seed"],
        missing=header.get("missing", "raise"),
    )


def restore_keywords(
    header: Mapping[str, Any], given: Mapping[str, Any], positional: Collection[str]
) -> dict[str, Any]:
    """The model's keyword arguments: those `given`, or else those that were saved."""
    keywords = {name: value for name, value in header["settings"].items() if name not in positional} | dict(given)
    if missing := [name for name in header["keywords"] if name not in keywords and name not in positional]:
        raise ScoreMatchingError(
            f"The model was fitted with the keyword {listed(missing)}, which a file cannot keep. Pass it in "
            "model_kwargs=."
        )
    return keywords


def _setting(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _pack_objective(objective: Objective) -> dict[str, Any] | None:
    """Its class and the arguments that make it again, or None if it is the user's own or holds a function."""
    kind = type(objective)
    settings = {name: getattr(objective, name, None) for name in inspect.signature(kind).parameters}
    if getattr(objectives, kind.__name__, None) is not kind or any(map(callable, settings.values())):
        return None
    settings = {"sigma": objective.sigmas} if isinstance(objective, Denoising) else settings
    return {"name": kind.__name__, **{name: np.asarray(value).tolist() for name, value in settings.items()}}
