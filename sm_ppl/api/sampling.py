"""Drawing data from fitted models."""

from collections.abc import Mapping
from math import prod
from typing import Any

from sm_ppl.api.base import Verb, bind_posterior
from sm_ppl.errors import ScoreMatchingError, recovering, require_choice
from sm_ppl.planning.options import generator
from sm_ppl.results.arviz import dataset, groups_of, to_arviz, with_group
from sm_ppl.results.diagnostics import diagnose
from sm_ppl.results.labels import Labels, find_labels
from sm_ppl.samplers.annealed import Walker, anneal, wander
from sm_ppl.samplers.densities import sample_density
from sm_ppl.samplers.predictive import predict
from sm_ppl.samplers.run import Draws, Sampling
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.score_model import ScoreModel
from sm_ppl.tracing.structure import Names
from sm_ppl.tracing.tails import require_normalizable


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
            With the draws in ``posterior``, and ``sample_stats``.

        Warns
        -----
        ScoreMatchingWarning
            Of a bad R-hat, a low effective sample size, or divergences.
        """
        self._require_score_model(score_model)
        host, rng, target = self._engine(engine), generator(seed), score_model.conditional
        rows, network = prod(target.batch_shape), score_model if isinstance(score_model, Network) else None
        methods, automatic = _methods(score_model, method), method is None
        method = method or ("mala" if rows > 1 and methods[0] == "nuts" else methods[0])
        require_choice("method", method, methods)
        # In the coordinates that remove an edge, light tails become very steep.
        steep = getattr(target.block.support, "has_edge", False)
        plan = Sampling(method, num_samples, num_warmup, num_chains, progress, 0.95 if steep else 0.8)

        def posterior_of(draws: Draws) -> Any:
            values = target.block.export(draws.positions, (*draws.positions.shape[:2], *target.batch_shape))
            with host.isolated():
                labels = Labels() if network else find_labels(target.whole)
            labels.dims = {
                name: dims[len(dims) - values[name].ndim + 2 :] for name, dims in labels.dims.items() if name in values
            }
            return dataset(values, labels, method=method, engine=draws.route)

        with recovering(lambda draws: draws and to_arviz({"posterior": posterior_of(draws)})):
            if network and (method == "annealed" or not network.has_density):
                draws = (anneal if method == "annealed" else wander)(Walker(network, host.backend, rng), plan)
            else:
                with host.backend.placed(network.like if network else target.like), host.isolated():
                    require_normalizable(target)
                    draws, method = sample_density(host, target, plan, rng, automatic, network)
            posterior = posterior_of(draws)
        if method != "annealed":  # Its draws are independent.
            posterior.attrs.update(diagnose(posterior, draws.stats["diverging"]))
        return to_arviz({"posterior": posterior, "sample_stats": dataset(draws.stats, Labels())})

    def sample_predictive(
        self,
        model: Any,
        idata: Any,
        *args: Any,
        sites: Names = None,
        data: Names = None,
        support: Any = None,
        params: Mapping[str, Any] | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        engine: str = "auto",
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Any:
        """Draw a new data set for each posterior draw.

        Each row of an unnormalized site gets its own MALA chain, which runs until the chains have forgotten
        their starts, or starts from tempered draws where modes are separated. Ordinary sites are drawn directly.

        Parameters
        ----------
        model : callable
        idata : arviz.InferenceData or xarray.DataTree
            From `sample_posterior` or `sample_guide`.
        *args
            The model's arguments. They may hold new covariates, and None for the data.
        params : dict, optional
            Values of the param sites. The default is those that the posterior was drawn with.
        sites, data, support, model_kwargs, engine, seed, progress
            As for `sample_posterior`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            A copy of `idata` with ``posterior_predictive``.

        Raises
        ------
        ScoreMatchingError
            If the inner chains do not mix.
        """
        host, groups = self._engine(engine), groups_of(idata)
        with host.backend.placed(args), host.isolated():
            selection = sites, data, support
            program, structure, draws = bind_posterior(host, model, groups, args, model_kwargs, params, selection)
            found = predict(program, structure, draws, generator(seed), progress)
            labels = find_labels(program.run({name: program.held[name] for name in draws}))
        return to_arviz(with_group(groups, "posterior_predictive", found, labels))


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
