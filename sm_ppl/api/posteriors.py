"""Calibrated posteriors."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from sm_ppl.api.base import Verb, bind, bind_trained
from sm_ppl.api.draws import observed_data
from sm_ppl.data.batches import Data
from sm_ppl.errors import ScoreMatchingError, recovering, require_count
from sm_ppl.objectives import Objective
from sm_ppl.planning.learned import ParticleRoute, after_slow_chains, choose_particles, sample_particles
from sm_ppl.planning.options import Options, generator
from sm_ppl.planning.planner import Planner, planned
from sm_ppl.planning.posteriors import sample, settled
from sm_ppl.progress import progress_bar
from sm_ppl.results.arviz import dataset, stored_name, to_arviz
from sm_ppl.results.diagnostics import diagnose
from sm_ppl.samplers.chains import Draws
from sm_ppl.samplers.run import Sampling
from sm_ppl.surrogates.likelihood import Likelihood
from sm_ppl.surrogates.matched import Calibrated
from sm_ppl.tracing.draws import guide_draws, require_room_for, site_values
from sm_ppl.tracing.labels import Labels, find_labels
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.structure import Names, Selection, Structure, find_structure


class Posteriors(Verb):
    def sample_posterior(
        self,
        model: Any,
        *args: Any,
        method: str | None = None,
        num_samples: int = 1000,
        num_warmup: int = 500,
        num_chains: int = 4,
        target_accept: float = 0.8,
        refine: bool | str = "auto",
        missing: str = "raise",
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
        """Draw from the posterior of a model's latent sites.

        It is that of exact Bayes wherever the normalizer is within reach, and otherwise calibrated score matching's.

        Parameters
        ----------
        model : callable
        *args
            The model's arguments.
        method : {"nuts", "mala", "annealed", "langevin", "tempered"}, optional
            The default is NUTS, unless a prior from `ScoreModel.distribution` needs one of the last three, which move
            particles: the first two for a score, and the last for a density with separated modes.
        num_samples, num_warmup, num_chains : int, optional
            Draws and warm-up steps for each chain, and the number of chains.
        target_accept : float, optional
            For NUTS. Raise it where there are divergences.
        params : dict, optional
            A value for each param site. In Pyro they default to the param store.
        seed : int, optional
            Makes the run repeatable.
        refine, missing, objective, sites, data, support, init, clusters, calibration, model_kwargs, engine, progress
            As for `fit`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            With ``posterior``, ``sample_stats`` and ``observed_data``. The posterior's attributes record the
            calibration, the plan, the engine and the diagnostics.

        Warns
        -----
        ScoreMatchingWarning
            Of a bad R-hat, a low effective sample size, or divergences.
        """
        options = Options(
            objective=objective,
            selection=Selection(sites, data, support),
            init=init,
            params=params,
            clusters=clusters,
            calibration=calibration,
            refine=refine,
            missing=missing,
            model_kwargs=model_kwargs,
            seed=seed,
            progress=progress,
        )
        host = self._engine(engine)
        sampling = Sampling(method or "nuts", num_samples, num_warmup, num_chains, progress, target_accept)

        def bind_to(args: Any, kwargs: Any) -> Program:
            return _with_latents(bind_trained(host, model, args, kwargs, params, init=init, missing=missing))

        with host.backend.placed(args), host.isolated():
            rows = Data.open(host.backend, args, model_kwargs)
            groups, draws, program = planned(rows, bind_to, options, partial(_posterior, method, sampling))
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
        missing: str = "raise",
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
        sites, data, support, missing, model_kwargs, seed, progress
            As for `sample_posterior`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            With ``posterior`` and ``observed_data``.
        """
        require_count("num_samples", num_samples)
        require_count("num_chains", num_chains)
        host, count = self._host, num_chains * num_samples
        with host.backend.placed(args), host.isolated(), progress_bar(progress, "guide", count) as bar:
            program = _with_latents(bind_trained(host, model, args, model_kwargs, params, missing=missing))
            structure = find_structure(program, sites, data, support)
            require_room_for(program.probe(0), count)
            trained = {**host.stored_params(program.trees), **host.flatten(params or {})}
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
        refine: bool | str = "auto",
        missing: str = "raise",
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
        objective, sites, data, support, init, params, clusters, calibration, refine, missing
            As for `fit`.
        model_kwargs, engine, seed, progress
            As for `fit`.

        Returns
        -------
        callable
            The model, with a factor named ``score_matching`` in place of the scored sites. That factor is no
            row's likelihood: tell ArviZ's converters ``log_likelihood=False``. Its attribute ``plan`` is as a fit's.
        """
        options = Options(
            objective=objective,
            selection=Selection(sites, data, support),
            init=init,
            params=params,
            clusters=clusters,
            calibration=calibration,
            refine=refine,
            missing=missing,
            model_kwargs=model_kwargs,
            seed=seed,
            progress=progress,
        )
        return self._matched(model, args, options, engine)

    def _matched(self, model: Any, args: Any, options: Options, engine: str) -> Calibrated:
        host = self._engine(engine)

        def bind_to(args: Any, kwargs: Any) -> Program:
            return bind(host, model, args, kwargs, options.params, options.init, options.missing)

        def work(planner: Planner) -> Calibrated:
            if planner.whole is None:
                raise ScoreMatchingError("score_matched needs data that fits in memory. Use sample_posterior.")
            surrogate = settled(planner, lambda _: bar.update())
            return Calibrated(
                planner.whole, planner.structure, surrogate, "Call score_matched again with the new ones."
            )

        with host.backend.placed(args), host.isolated(), progress_bar(options.progress, "calibration") as bar:
            matched = planned(Data.open(host.backend, args, options.model_kwargs), bind_to, options, work)
        matched.rebuild = partial(self._matched, model, args, options, engine)
        return matched


def _posterior(asked: str | None, sampling: Sampling, planner: Planner) -> tuple[dict[str, Any], Draws, Program]:
    """The posterior's groups for ArviZ, its draws, and the program that they are of."""
    program = planner.whole or planner.program
    require_room_for(program.probe(0), sampling.num_chains * sampling.num_samples)
    if route := choose_particles(planner, asked):
        return _by_particles(planner, route, sampling)

    def groups_of(draws: Draws, **attrs: str) -> dict[str, Any]:
        points = {"point": draws.positions.reshape(-1, len(program.start))}
        values = site_values(program, lambda draw: program.at(draw["point"]), points)
        attrs |= {"method": sampling.method, "engine": draws.route, "plan": str(planner.plan)}
        if planner.whole:
            return _groups(program, planner.structure, values, len(draws.positions), **attrs)
        # What has a value for each row is known only for a sample of them.
        values = {name: v for name, v in values.items() if len(planner.function.terms[0].sample.x) not in v.shape[1:]}
        groups = _groups(program, planner.structure, values, len(draws.positions), **attrs)
        return groups | {"observed_data": dataset({}, Labels())}

    with recovering(lambda draws: draws and to_arviz(groups_of(draws))):
        draws, method, description = sample(planner, sampling)
    if route := None if asked else after_slow_chains(planner, draws):
        return _by_particles(planner, route, sampling)
    return groups_of(draws, calibration=method, objective=description), draws, program


def _by_particles(planner: Planner, route: ParticleRoute, sampling: Sampling) -> tuple[dict[str, Any], Draws, Program]:
    draws, values, method = sample_particles(planner, route, sampling)
    attrs = {"method": method, "engine": draws.route, "plan": str(planner.plan), "calibration": Likelihood.method}
    return _groups(planner.program, planner.structure, values, len(draws.positions), **attrs), draws, planner.program


def _with_latents(program: Program) -> Program:
    if not program.parameters:
        raise ScoreMatchingError("The model has nothing to estimate: no latent site. Give a parameter a prior.")
    return program


def _groups(program: Program, structure: Structure, values: Any, chains: int, **attrs: Any) -> dict[str, Any]:
    run, numpy = program.probe(0), program.backend.numpy
    labels = find_labels(run)
    attrs |= {} if program.gaps is None else {"missing": "marginalize"}
    posterior = {name: np.reshape(value, (chains, -1, *value.shape[1:])) for name, value in values.items()}
    return {
        "posterior": dataset(posterior, labels, support=structure.describe(), **attrs),
        "observed_data": dataset(observed_data(run, structure), labels, sampled=False),
        "constant_data": dataset({name: numpy(value) for name, value in program.held.items()}, labels, sampled=False),
    }
