"""Calibrated posteriors."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from sm_ppl.api.base import Bound, Verb, bind, bind_trained, over_rows
from sm_ppl.errors import ScoreMatchingError, recovering, require_choice, require_count
from sm_ppl.objectives import Objective
from sm_ppl.planning.options import Options, generator
from sm_ppl.planning.planner import calibrate
from sm_ppl.progress import progress_bar
from sm_ppl.results.arviz import dataset, stored_name, to_arviz
from sm_ppl.results.diagnostics import diagnose
from sm_ppl.results.labels import Labels, find_labels
from sm_ppl.samplers.run import Draws, Sampling
from sm_ppl.surrogates.matched import Calibrated
from sm_ppl.surrogates.posterior import Posterior
from sm_ppl.surrogates.refine import refined
from sm_ppl.tracing.draws import guide_draws, require_room_for, site_values
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.structure import Names, Selection, Structure, find_structure


class Posteriors(Verb):
    def sample_posterior(
        self,
        model: Any,
        *args: Any,
        method: str = "nuts",
        num_samples: int = 1000,
        num_warmup: int = 500,
        num_chains: int = 4,
        target_accept: float = 0.8,
        refine: bool = False,
        objective: Objective | None = None,
        sites: Names = None,
        data: Names = None,
        support: Any = None,
        init: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        clusters: Any = None,
        calibration: str | float = "auto",
        model_kwargs: Mapping[str, Any] | None = None,
        engine: str = "auto",
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Any:
        """Draw from the calibrated posterior of a model's latent sites.

        Parameters
        ----------
        model : callable
        *args
            The model's arguments.
        method : {"nuts", "mala"}, optional
        num_samples, num_warmup, num_chains : int, optional
            Draws and warm-up steps for each chain, and the number of chains.
        target_accept : float, optional
            For NUTS. Raise it where there are divergences.
        refine : bool, optional
            Whether to draw from the likelihood's own posterior, with its normalizer summed or simulated.
        params : dict, optional
            A value for each param site. In Pyro they default to the param store.
        seed : int, optional
            Makes the run repeatable.
        objective, sites, data, support, init, clusters, calibration, model_kwargs, engine, progress
            As for `fit`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            With ``posterior``, ``sample_stats`` and ``observed_data``. The posterior's attributes record the
            calibration, the engine and the diagnostics.

        Warns
        -----
        ScoreMatchingWarning
            Of a bad R-hat, a low effective sample size, or divergences.
        """
        options = Options(
            objective,
            Selection(sites, data, support),
            init,
            params,
            clusters,
            calibration,
            refine,
            model_kwargs,
            seed,
            progress,
        )
        require_choice("method", method, ("nuts", "mala"))
        host, plan = (
            self._engine(engine),
            Sampling(method, num_samples, num_warmup, num_chains, progress, target_accept),
        )

        def bind_to(args: Any) -> Program:
            return _with_latents(bind_trained(host, model, args, model_kwargs, params, init=init))

        def prepare(bound: Bound) -> tuple[Bound, Posterior, np.random.Generator]:
            require_room_for((bound.whole or bound.program).probe(0), num_chains * num_samples)
            loss, rng = bound.loss(options)
            energy = refined(loss, rng, tick) if refine else calibrate(loss, calibration, tick)
            return bound, Posterior(loss, energy, jacobian=True), rng

        def tick(_: np.ndarray) -> None:
            bar.update()

        def groups_of(draws: Draws, calibrated: str) -> dict[str, Any]:
            points = {"point": draws.positions.reshape(-1, len(program.start))}
            values = site_values(program, lambda draw: program.at(draw["point"]), points)
            attrs = {"method": method, "engine": draws.route, "calibration": calibrated}
            attrs["objective"] = posterior.loss.describe()
            if bound.whole:
                return _groups(program, bound.structure, values, len(draws.positions), **attrs)
            # What has a value for each row is known only for a sample of them.
            values = {name: v for name, v in values.items() if len(posterior.loss.units[0]) not in v.shape[1:]}
            return _groups(program, bound.structure, values, len(draws.positions), **attrs) | {
                "observed_data": dataset({}, Labels())
            }

        with host.backend.placed(args), host.isolated():
            with recovering(lambda _: None), progress_bar(progress, "calibration") as bar:
                bound, posterior, rng = over_rows(host, model, args, bind_to, options, prepare)
            program = bound.whole or bound.program
            with recovering(lambda draws: draws and to_arviz(groups_of(draws, posterior.calibration.method))):
                draws, calibrated = posterior.settle(lambda each: each.sample(plan, rng))
            groups = groups_of(draws, calibrated)
        latents = groups["posterior"][[stored_name(parameter.name) for parameter in program.parameters]]
        groups["posterior"].attrs.update(diagnose(latents, draws.stats["diverging"]))
        return to_arviz({**groups, "sample_stats": dataset(draws.stats, Labels())})

    def sample_guide(
        self,
        model: Any,
        guide: Any,
        *args: Any,
        params: Mapping[str, Any] | None = None,
        num_samples: int = 1000,
        num_chains: int = 4,
        sites: Names = None,
        data: Names = None,
        support: Any = None,
        model_kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Any:
        """Draw from a guide that ``SVI`` trained.

        Parameters
        ----------
        model, guide : callable
        *args
            Their arguments.
        params : dict, optional
            What ``SVI`` trained. In Pyro it defaults to the param store.
        num_samples, num_chains : int, optional
            The draws are independent, and only arranged in chains.
        sites, data, support, model_kwargs, seed, progress
            As for `sample_posterior`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            With ``posterior`` and ``observed_data``.
        """
        require_count("num_samples", num_samples)
        require_count("num_chains", num_chains)
        host, count = self._host, num_chains * num_samples
        with host.isolated(), progress_bar(progress, "guide", count) as bar:
            program = _with_latents(bind_trained(host, model, args, model_kwargs, params))
            structure = find_structure(program, sites, data, support)
            require_room_for(program.probe(0), count)
            trained = {**host.stored_params(), **host.flatten(params or {})}
            draws = guide_draws(program, guide, trained, count, int(generator(seed).integers(2**31)))
            bar.update(count)
            values = site_values(program, program.run, draws)
            return to_arviz(_groups(program, structure, values, num_chains, method="guide"))

    def score_matched(
        self,
        model: Any,
        *args: Any,
        objective: Objective | None = None,
        sites: Names = None,
        data: Names = None,
        support: Any = None,
        init: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        clusters: Any = None,
        calibration: str | float = "auto",
        model_kwargs: Mapping[str, Any] | None = None,
        engine: str = "auto",
        seed: int = 0,
        progress: bool | None = None,
    ) -> Callable[..., None]:
        """Make an ordinary model for the host's own ``NUTS``, ``SVI`` and so on.

        Parameters
        ----------
        model : callable
        *args
            The arguments to calibrate on. Call the result with the same ones.
        objective, sites, data, support, init, params, clusters, calibration, model_kwargs, engine, seed, progress
            As for `fit`.

        Returns
        -------
        callable
            The model, with a factor named ``score_matching`` in place of the scored sites. That factor is no
            likelihood: tell ArviZ's converters ``log_likelihood=False``.
        """
        options = Options(
            objective,
            Selection(sites, data, support),
            init,
            params,
            clusters,
            calibration,
            False,
            model_kwargs,
            seed,
            progress,
        )
        return self._matched(model, args, options, engine)

    def _matched(self, model: Any, args: Any, options: Options, engine: str) -> Calibrated:
        host = self._engine(engine)

        def work(bound: Bound) -> Calibrated:
            energy = calibrate(bound.loss(options)[0], options.calibration, lambda _: bar.update())
            if not bound.whole:
                raise ScoreMatchingError("score_matched needs data that fits in memory. Use sample_posterior.")
            return Calibrated(bound.whole, bound.structure, energy, "Call score_matched again with the new ones.")

        with host.backend.placed(args), host.isolated(), progress_bar(options.progress, "calibration") as bar:
            matched = over_rows(
                host,
                model,
                args,
                lambda args: bind(host, model, args, options.model_kwargs, options.params, options.init),
                options,
                work,
            )
        matched.rebuild = partial(self._matched, model, args, options, engine)
        return matched


def _with_latents(program: Program) -> Program:
    if not program.parameters:
        raise ScoreMatchingError("The model has nothing to estimate: no latent site. Give a parameter a prior.")
    return program


def _groups(program: Program, structure: Structure, values: Any, chains: int, **attrs: Any) -> dict[str, Any]:
    run, numpy = program.probe(0), program.backend.numpy
    labels = find_labels(run)
    observed = {site.name: numpy(site.value) for site in run.of_kind("observed")}
    observed |= {name: numpy(value) for block in structure.blocks for name, value in block.values(run).items()}
    posterior = {name: np.reshape(value, (chains, -1, *value.shape[1:])) for name, value in values.items()}
    return {
        "posterior": dataset(posterior, labels, support=structure.describe(), **attrs),
        "observed_data": dataset(observed, labels, sampled=False),
        "constant_data": dataset({name: numpy(value) for name, value in program.held.items()}, labels, sampled=False),
    }
