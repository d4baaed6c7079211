"""Drawing data from fitted models."""

from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from sm_ppl.api.base import Verb
from sm_ppl.errors import ScoreMatchingError, recovering, require_choice, warn
from sm_ppl.planning.drawing import draw_counts
from sm_ppl.planning.mass import Unchecked, find_misplaced
from sm_ppl.planning.options import generator
from sm_ppl.results.arviz import dataset, to_arviz
from sm_ppl.results.diagnostics import diagnose
from sm_ppl.samplers.annealed import annealed_langevin, plain_langevin
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.densities import sample_density
from sm_ppl.samplers.run import Sampling
from sm_ppl.tracing.conditional import Conditional
from sm_ppl.tracing.labels import Labels, find_labels
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.score_model import Fitted, ScoreModel
from sm_ppl.tracing.tails import require_normalizable

EDGE_TARGET_ACCEPT = 0.95
"""For NUTS on a support with an edge: in the coordinates that remove it, light tails become very steep."""

_MIN_ROWS_TO_CHECK = 30


class Drawing(Verb):
    def sample(
        self,
        score_model: ScoreModel,
        method: str | None = None,
        num_samples: int = 1000,
        num_warmup: int = 500,
        num_chains: int = 4,
        *,
        engine: str = "auto",
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Any:
        """Draw from a score model. The step size and the preconditioner are adapted.

        Parameters
        ----------
        score_model : ScoreModel
        method : {"nuts", "mala", "langevin", "gibbs", "tempered", "annealed"}, optional
            The default is the best one for the support, or ``"tempered"`` where pilot chains find separated
            modes. ``"langevin"`` is unadjusted, and slightly biased. ``"gibbs"`` is for discrete and mixed data.
            ``"annealed"`` is for noise-conditional networks, and spreads `num_warmup` steps over their levels.
        num_samples, num_warmup, num_chains, engine, seed, progress
            As for `sample_posterior`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            With ``sample_stats``, and the draws in ``posterior``, whose attribute ``plan`` gives the routes taken.

        Warns
        -----
        ScoreMatchingWarning
            Of a bad R-hat, a low effective sample size, or divergences, and of draws that lie away from the rows
            that `from_model` was given.
        """
        self._require_score_model(score_model)
        host, density = self._engine(engine), score_model.conditional
        network = score_model if isinstance(score_model, Network) else None
        methods, auto = _methods(score_model, method), method is None
        method = method or ("mala" if prod(density.batch_shape) > 1 and methods[0] == "nuts" else methods[0])
        require_choice("method", method, methods)
        settings = Sampling(method, num_samples, num_warmup, num_chains, progress)
        if getattr(density.block.support, "has_edge", False):
            settings = replace(settings, target_accept=EDGE_TARGET_ACCEPT)

        def placed() -> Any:
            return host.backend.placed(network.like if network else density.like)

        def draw() -> tuple[Draws, str]:
            if network and (settings.method == "annealed" or not network.has_density):
                sampler = annealed_langevin if settings.method == "annealed" else plain_langevin
                return sampler(network, host.backend, settings, generator(seed)), settings.method
            with placed(), host.isolated():
                require_normalizable(density)
                rng = generator(seed)
                if auto and (exact := draw_counts(density, num_chains, num_samples, rng)):
                    return exact, settings.method
                return sample_density(host, density, settings, rng, auto, network)

        def posterior_of(draws: Draws) -> Any:
            with placed(), host.isolated():
                rows = (
                    host.backend.numpy(density.to_data(host.backend.array(draws.positions)))
                    if density.block.frame
                    else draws.positions
                )
                values = density.block.export(rows, (*rows.shape[:2], *density.batch_shape))
                labels = Labels() if network else find_labels(density.whole)
            labels.columns = score_model.columns
            labels.dims = {
                name: dims[len(dims) - values[name].ndim + 2 :] for name, dims in labels.dims.items() if name in values
            }
            return dataset(values, labels, method=method, engine=draws.route, plan=str(host.backend.plan))

        with recovering(lambda draws: draws and to_arviz({"posterior": posterior_of(draws)})):
            draws, method = host.backend.plan.run(draw)
            posterior = posterior_of(draws)
        if isinstance(score_model, Fitted) and score_model.unchecked:
            with placed(), host.isolated():
                _warn_of_misplaced(density, draws, generator(seed))
        if method != "annealed":  # Its draws are independent.
            posterior.attrs.update(diagnose(posterior, draws.stats["diverging"]))
        return to_arviz({"posterior": posterior, "sample_stats": dataset(draws.stats, Labels())})


def _warn_of_misplaced(density: Conditional, draws: Draws, rng: np.random.Generator) -> None:
    """For parameters that came from the user, as from SVI, with rows that are more than a placeholder."""
    program, x = density.whole.program, density.points
    if len(x) < _MIN_ROWS_TO_CHECK or program.placeholders or not np.ptp(x, axis=0).any():
        return
    plates = [site.name for site in density.whole.of_kind("plate")]
    run = program.run({name: value for name, value in program.held.items() if name not in plates})
    with suppress(Unchecked):
        if found := find_misplaced(run, density.block, rng, draws.positions.reshape(-1, *draws.positions.shape[2:])):
            warn(
                f"{found} If its parameters were trained on those rows by ScoreMatchingLoss, the score did not see "
                "that. Use sm.fit, which goes on to the likelihood."
            )


def _methods(model: ScoreModel, asked: str | None) -> tuple[str, ...]:
    """The samplers that a model allows, the default first."""
    annealed = ("annealed",) if isinstance(model, Network) and len(model.sigmas) > 1 else ()
    if asked == "annealed" and not annealed:
        raise ScoreMatchingError(
            "method='annealed' needs a noise-conditional network that fit trained with Denoising(sigmas)."
        )
    if model.has_density:
        return (*annealed, *model.conditional.block.support.methods, "tempered")
    if asked in ("nuts", "mala", "tempered"):
        raise ScoreMatchingError(
            f"method='{asked}' accepts or rejects by the density, but this network gives only a score. Use "
            "method='annealed' or 'langevin', or train an energy with from_energy."
        )
    return (*annealed, "langevin")
