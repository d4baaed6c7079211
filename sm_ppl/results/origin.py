"""The model behind a fit, and how to recognize it in a saved file."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sm_ppl.backends import Arrays
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.normalizers.seen import with_normalized_leaves
from sm_ppl.planning.options import Options
from sm_ppl.results.training import Training
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.score_model import Fitted, ScoreModel
from sm_ppl.tracing.structure import Structure, find_structure


@dataclass(frozen=True)
class Origin:
    """An ordinary model at its estimates.

    Attributes
    ----------
    options : Options
        The keywords that `fit` was called with, or for a loaded fit those that were saved.
    has_data : bool
        Whether the model's arguments are real data.
    covariance : ndarray or None
        That of the unconstrained estimate, where it is known.
    training : Training
        By default, that of a fit to the model's arguments.
    """

    run: Run
    structure: Structure
    options: Options = field(default_factory=Options)
    has_data: bool = True
    covariance: np.ndarray | None = None
    training: Training = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        # Not left for later, when the user may have changed the data in place.
        if self.training is None:
            object.__setattr__(self, "training", Training.of(self.run, self.structure, self.has_data))

    @property
    def program(self) -> Program:
        return self.run.program

    def score_model(self) -> ScoreModel:
        blocks = self.structure.blocks
        if not blocks:
            raise ScoreMatchingError("This model has no unnormalized observed site. Use from_model(..., site=...).")
        if len(blocks) > 1:
            raise ScoreMatchingError(
                f"The sites {listed([block.parts[0].name for block in blocks])} have a density each. Use "
                "from_model(model, *args, params=fit.params, site=...)."
            )
        with self.program.backend.placed(dict(self.run.values)), self.program.host.isolated():
            run = self.run
            if blocks[0].moves:  # At the estimates its bounds are fixed.
                run = self.program.holding(run.values).run({})
                blocks = find_structure(run.program, *self.options.selection).blocks
            model = Fitted(with_normalized_leaves(run, blocks), blocks[0], self.training.site_columns)
        if not self.has_data and model.conditional.batch_shape:
            raise ScoreMatchingError(
                "This fit has a density for each row, but did not keep its rows. Use from_model(model, *args, "
                "params=fit.params) on those that you need."
            )
        return model

    def signature(self, points: Arrays | None = None) -> tuple[Arrays, Arrays]:
        """Made-up points, or else the given ones, and the log densities there of blocks that rows share."""
        backend, chosen, found = self.program.backend, {}, {}
        for block in self.structure.blocks:
            with suppress(ScoreMatchingError):
                density, name = Conditional(self.run, block), block.parts[0].name
                if not density.batch_shape and (points is None or name in points):
                    x = np.tile(block.support.typical(backend, block.width), (4, 1))
                    chosen[name] = points[name] if points else block.support.near(backend, x, np.random.default_rng(0))
                    log_densities = backend.numpy(density.log_density(backend.array(chosen[name])))
                    found[name] = log_densities - log_densities[0]
        return chosen, found


def network_signature(network: Network, points: Arrays | None = None) -> tuple[Arrays, Arrays]:
    """As `Origin.signature`, with scores."""
    noise = np.random.default_rng(0).standard_normal((4, network.block.width))
    x, backend = points["x"] if points else network.shift + network.scale * noise, network.host.backend
    return {"x": x}, {"x": backend.numpy(network.score_at(network.weights, backend.array(x))) * network.scale}


def require_same(path: Any, what: str, saved: Any, found: Any) -> None:
    if saved != found:
        raise ScoreMatchingError(
            f"'{path}' was saved from a different model. Its {what}: {saved}. This model's: {found}. Pass the same "
            "model, with the same sites=, data= and support=."
        )


def require_signature(path: Any, saved: Arrays, found: Arrays) -> None:
    for name, values in found.items():
        size = np.abs(saved[name][np.isfinite(saved[name])]).max(initial=0)
        if not np.allclose(values, saved[name], rtol=0, atol=1e-4 * size + 1e-9, equal_nan=True):
            raise ScoreMatchingError(
                f"'{path}' was saved from a different model: at the saved values, site '{name}' has another "
                "density. Pass the model that was fitted, with the same constants and frozen weights."
            )
