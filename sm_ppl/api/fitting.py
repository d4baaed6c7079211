"""Point fits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sm_ppl.api.base import Verb, bind
from sm_ppl.api.training import fit_by_minibatch, fit_network
from sm_ppl.data.batches import Data
from sm_ppl.errors import recovering, warn
from sm_ppl.estimation.minibatches import Schedule
from sm_ppl.objectives import Objective
from sm_ppl.planning.estimate import estimate
from sm_ppl.planning.options import Options
from sm_ppl.planning.planner import Planner, planned
from sm_ppl.progress import progress_bar
from sm_ppl.results.fit import Fit
from sm_ppl.results.origin import Origin
from sm_ppl.tracing.labels import find_labels
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.structure import Names, Selection
from sm_ppl.tracing.tails import find_flaw


class Fitting(Verb):
    def fit(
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
        optimizer: Any = None,
        batch_size: int | None = None,
        num_steps: int | None = None,
        checkpoint: Any = None,
        model_kwargs: Mapping[str, Any] | None = None,
        engine: str = "auto",
        seed: int | None = 0,
        progress: bool | None = None,
    ) -> Fit:
        """Estimate a model's param and latent sites, in float64.

        The estimate is the likelihood's global peak wherever its normalizer is within reach, and otherwise that of
        score matching. Without priors it has sandwich standard errors, or for a field those of the information. With
        priors it is the posterior's mode in constrained coordinates, with errors from its curvature. A network is
        trained by minibatch, keeping the averaged weights with the lowest held-out loss.

        Parameters
        ----------
        model : callable
            A model of the host library, or a `ScoreModel`.
        *args
            The model's arguments: arrays, DataFrames, lists or anything else that it takes. Memory-mapped
            arrays, a DataLoader in place of its batch, and each distributed worker's shard are read in batches.
        objective : Objective, optional
            Naming one asks for score matching. The default suits the support.
        sites : str or list of str, optional
            The sites to score. The default is the unnormalized ones or, failing any, all observed ones.
        data : str or list of str, optional
            The argument that a ``factor`` is computed from.
        support : constraint, optional
            The support of `data`, or one in place of the sites' own.
        init : dict, optional
            Starting values, by site.
        params : dict, optional
            Values at which sites are held.
        clusters : array, optional
            A label for each row. Rows with one label may be dependent.
        calibration : {"auto", "sandwich", "temperature"} or float, optional
            How the loss is turned into an error or a posterior. A number multiplies the loss as it is. Any but
            ``"auto"`` asks for score matching.
        refine : {"auto", True, False}, optional
            True insists on the likelihood, and False on score matching. ``"auto"`` takes the likelihood where it is
            affordable, and otherwise score matching, which it refuses if the fitted mass lies away from the rows.
        missing : {"raise", "marginalize"}, optional
            With ``"marginalize"``, observed cells that are NaN, NA or masked are taken to be missing at random, and
            are summed or integrated out of the likelihood.
        optimizer : callable or optax optimizer, optional
            For a network, in place of Adam. In Pyro it makes a ``torch.optim`` optimizer from a list of weights.
        batch_size, num_steps : int, optional
            For a network. The defaults are 256 and up to 4000, stopping once the held-out loss stalls.
        checkpoint : str or Path, optional
            For a network: a file that is written as training goes, and resumed from if it exists.
        model_kwargs : dict, optional
            The model's keyword arguments.
        engine : {"auto", "eager", "trace", "jax", "jit"}, optional
            NumPyro's compiled route is ``"jit"``. Pyro's is ``"trace"``, a graph of torch operations, which a
            sampler replays in ``"jax"`` where NumPyro is installed. A model that cannot take a route falls back.
        seed : int, optional
            For the noise of `Sliced` and `Denoising`, a network's batches, the global search and a normalizer's draws.
        progress : bool, optional
            By default a bar appears once the work has taken two seconds.

        Returns
        -------
        Fit

        Raises
        ------
        ScoreMatchingError
            Where the data is bad, or the answer would not be right.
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
        host, schedule = self._engine(engine), Schedule(optimizer, batch_size, num_steps, checkpoint)

        def bind_to(args: Any, kwargs: Any) -> Program:
            return bind(host, model, args, kwargs, params, init, missing)

        def work(planner: Planner) -> Fit:
            if schedule == Schedule() and sum(parameter.layer for parameter in planner.program.parameters) < 2:
                return _estimate(planner)
            return fit_by_minibatch(planner, schedule)

        with host.backend.placed(args):
            with host.isolated():
                rows = Data.open(host.backend, args, model_kwargs)
            if isinstance(model, Network):
                return fit_network(host, model, rows, schedule, options)
            with host.isolated():
                found = planned(rows, bind_to, options, work)
            # Outside the host's isolation, where arrays take the user's own precision.
            params, stderr = (
                {name: host.backend.export(v) for name, v in d.items()} for d in (found.params, found.stderr)
            )
        if found.flaw:
            warn(f"{found.flaw} The estimates stand, but the density cannot be sampled.")
        return replace(found, params=params, stderr=stderr)


def _estimate(planner: Planner) -> Fit:
    program, backend, options = planner.program, planner.backend, planner.options
    points: list[np.ndarray] = []

    def so_far(_: None) -> dict[str, np.ndarray] | None:
        values = program.at(backend.array(points[-1])).values if points else None
        return values and {name: backend.numpy(value) for name, value in values.items()}  # type: ignore[return-value]

    def tick(point: np.ndarray) -> None:
        points[:] = [point]
        bar.update()

    with recovering(so_far), progress_bar(options.progress, "fit") as bar:
        found = estimate(planner, tick)
        point, labels = backend.array(found.point), find_labels(program.probe(0))
        flaw = find_flaw(program.at(point), planner.structure)
    entries = [entry for name, value in found.values.items() for entry in labels.entries(name, value.shape)]
    origin = Origin(
        (planner.whole or program).at(point), planner.structure, options, planner.whole is not None, found.covariance
    )
    facts = found.values, found.stderr, True, found.calibration, found.description, flaw
    return Fit(*facts, history=None, plan=str(planner.plan), _origin=origin, _entries=entries)
