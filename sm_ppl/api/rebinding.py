"""A fit's model on the arguments of a later call, and whether their rows are new to it."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from sm_ppl.api.fitting import Fitting
from sm_ppl.data.arguments import align_arguments
from sm_ppl.data.tables import length_of
from sm_ppl.errors import ScoreMatchingError, ScoreMatchingWarning, listed
from sm_ppl.planning.comparison import Rebound
from sm_ppl.planning.options import Options
from sm_ppl.results.fit import Fit
from sm_ppl.results.origin import Origin
from sm_ppl.results.training import data_digest, rows_digest
from sm_ppl.tracing.binding import bind_program
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.structure import Structure, find_structure

_NOT_HELD_OUT = "A network is compared on rows that it was not trained on. Pass them."

_SAME_ESTIMATE = 1e-3
"""In standard errors: more than an optimizer's tolerance, and less than other rows give."""

_SAME_STDERR = 0.05
"""Relative: room for a small-sample correction, but not for clusters that matter."""


def rebind(
    host: Host, fit: Fit, args: Any, keywords: Mapping[str, Any] | None = None, missing: str | None = None
) -> Rebound:
    """Without `args`, the arguments are those that `fit` or `load` was given. `keywords` replace theirs."""
    origin = fit._origin
    if isinstance(origin, Network):
        seen = list(origin.digests) if origin.digests or origin.data is None else [rows_digest([origin.data])]
        if not args or rows_digest([origin.rows(args[0])]) in seen:
            raise ScoreMatchingError(_NOT_HELD_OUT)
        program = bind_program(host, origin, args)
        return Rebound(program, find_structure(program), Options(), True)
    old, options, training = origin.program, origin.options, origin.training
    if not (args or keywords or origin.has_data):
        raise ScoreMatchingError("This fit holds no data. Pass the model's arguments.")
    changed, args = bool(args or keywords), args or old.arguments.filled()[0]
    args, kwargs = align_arguments(training.columns, old.model, args, options.keywords(old.model, args, keywords))
    program = bind_program(
        host, old.model, args, kwargs, held=old.held, init=fit.params, missing=missing or options.missing
    )
    structure, run = find_structure(program, *options.selection), program.probe(0)
    if training.digests:
        fresh = data_digest(run, structure, training.columns) not in training.digests
    else:
        fresh = _is_new(fit, origin, run, structure)
    rows = {block.row_shape(run)[:1] for block in structure.blocks}
    stale = [name for name, value in kwargs.items() if name not in (keywords or ()) and (length_of(value),) in rows]
    if fresh and changed and stale:
        raise ScoreMatchingError(
            f"The rows are new, but the keyword {listed(stale)} still has the fit's own rows. Pass the values that go "
            "with the new rows in model_kwargs=."
        )
    if not fresh and fit.history is not None:
        raise ScoreMatchingError(_NOT_HELD_OUT)
    return Rebound(program, structure, options, fresh)


def require_refittable(fit: Fit, name: Any) -> None:
    if isinstance(fit._origin, Origin) and (lost := fit._origin.training.lost):
        raise ScoreMatchingError(
            f"The fit {name!r} cannot be cross-validated, since its file could not keep its {' and '.join(lost)}. "
            "Fit it again, or pass new rows."
        )


def _is_new(fit: Fit, origin: Origin, run: Run, structure: Structure) -> bool:
    """Without a digest, the training rows are known by their number, and by giving the same fit again."""
    program, options, numpy = run.program, origin.options, run.program.backend.numpy
    count = np.count_nonzero(numpy(structure.blocks[0].rows(run).count))
    if f" {count} rows" not in fit.description.replace(",", ""):
        return True
    if origin.training.lost or fit.history is not None:
        # The fit cannot be repeated, so the rows that `load` was given have to pass for its own.
        columns = origin.training.columns
        loaded = origin.has_data and data_digest(origin.run, origin.structure, columns)
        fresh = data_digest(run, structure, columns) != loaded
        if fresh or fit.history is not None:
            return fresh
    else:
        args, kwargs = program.arguments.filled()
        settings = {name: getattr(options, name) for name in ("objective", "clusters", "calibration", "refine", "seed")}
        settings |= {**options.selection._asdict(), "params": program.held, "init": fit.params, "model_kwargs": kwargs}
        with warnings.catch_warnings(action="ignore", category=ScoreMatchingWarning):
            again = Fitting(program.host).fit(program.model, *args, **settings)
        saved, found = (each.summary()[np.isfinite(fit.summary()["stderr"].to_numpy())] for each in (fit, again))
        gaps = np.abs(found["estimate"].to_numpy() - saved["estimate"].to_numpy())
        stderr = saved["stderr"].to_numpy() + 1e-12
        # A refined fit of format 1 has the errors of the likelihood's curvature, and not of its sandwich.
        same_errors = options.refine or np.allclose(found["stderr"], stderr, _SAME_STDERR, 1e-11)
        if (gaps <= _SAME_ESTIMATE * stderr).all() and same_errors:
            return False
        # Clusters move a posterior's mode, and simulation moves a likelihood's peak, by less than an error.
        exact = not (program.flags("latent").any() or options.refine)
        if (gaps > (_SAME_ESTIMATE if exact else 0.3) * stderr).any():
            return True
    raise ScoreMatchingError(
        "These may be the fit's training rows, but it cannot be repeated on them: a file of format 1 did not keep "
        "clusters= or all objectives. Fit the model again and save it anew, or pass new rows."
    )
