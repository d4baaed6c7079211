"""Drawing new data, and missing cells."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from sm_ppl.api.base import Verb
from sm_ppl.api.draws import Bound, bind_draws
from sm_ppl.backends import Arrays
from sm_ppl.errors import THIN, ScoreMatchingError, listed, require_count
from sm_ppl.planning.options import generator
from sm_ppl.planning.predictive import Predictive
from sm_ppl.results.arviz import dataset, to_arviz, with_group
from sm_ppl.results.fit import Fit
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.labels import find_labels
from sm_ppl.tracing.structure import Names, Selection

_DATA_SETS = 1000


class Predictions(Verb):
    def sample_predictive(
        self,
        model: Any,
        idata: Any,
        *args: Any,
        resample: str | Collection[str] = (),
        num_samples: int | None = None,
        sites: Names = None,
        data: Names = None,
        support: Any = None,
        params: Mapping[str, Any] | None = None,
        missing: str | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        engine: str = "auto",
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Any:
        """Draw a new data set for each posterior draw, or many at a fit's estimates.

        Each row of an unnormalized site gets its own chain, which runs until the chains have forgotten their starts.
        Separated modes are weighed at each draw. Ordinary sites, and a mixture's labels, are drawn directly.

        Parameters
        ----------
        model : callable
        idata : arviz.InferenceData, xarray.DataTree or Fit
            From `sample_posterior`, `sample_guide` or `fit`. Draws from a `Fit` leave out the error of its estimates.
        *args
            The model's arguments. They may hold new covariates, and None for the data.
        resample : list of str, optional
            Latent sites to draw anew from their priors, as the effects of new groups are. So are any that the
            posterior lacks.
        num_samples : int, optional
            For a `Fit`, the number of data sets. The default is 1000.
        params : dict, optional
            Values of the param sites. The default is those that the posterior was drawn with.
        missing : {"raise", "marginalize"}, optional
            As for `fit`. The default is what the posterior was drawn with.
        sites, data, support, model_kwargs, engine, seed, progress
            As for `sample_posterior`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            A copy of `idata` with ``posterior_predictive``, which holds the resampled sites too. Its attribute
            ``plan`` gives the routes taken.
        """
        host, names = self._engine(engine), [resample] if isinstance(resample, str) else list(resample)
        selection, count = Selection(sites, data, support), _count(idata, num_samples)

        def draw() -> tuple[Bound, Arrays]:
            bound = bind_draws(host, model, idata, args, model_kwargs, params, selection, missing, names, count)
            if bound.absent:
                host.backend.plan.note(f"Site {listed(bound.absent)}", "drawn from the prior")
            return bound, Predictive(*bound[:3], generator(seed), progress).predict(bound.absent)

        return _extended(host, args, draw)

    def impute(
        self,
        model: Any,
        idata: Any,
        *args: Any,
        num_samples: int | None = None,
        sites: Names = None,
        data: Names = None,
        support: Any = None,
        params: Mapping[str, Any] | None = None,
        missing: str = "marginalize",
        model_kwargs: Mapping[str, Any] | None = None,
        engine: str = "auto",
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Any:
        """Complete the data once for each posterior draw: observed cells are kept, and missing ones drawn given them.

        Parameters
        ----------
        model : callable
        idata : arviz.InferenceData, xarray.DataTree or Fit
            As for `sample_predictive`.
        *args
            The model's arguments, with NaN, NA or a mask in the cells to draw. They need not be the rows that were
            fitted.
        num_samples, sites, data, support, params, missing, model_kwargs, engine, seed, progress
            As for `sample_predictive`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            A copy of `idata` with the completed data sets in ``posterior_predictive``.
        """
        host, selection, count = self._engine(engine), Selection(sites, data, support), _count(idata, num_samples)

        def draw() -> tuple[Bound, Arrays]:
            bound = bind_draws(host, model, idata, args, model_kwargs, params, selection, missing, (), count)
            if lacking := [*bound.absent, *bound.program.placeholders]:
                raise ScoreMatchingError(
                    f"Site {listed(lacking)} has neither data nor draws. Pass all the data, and this model's posterior."
                )
            return bound, Predictive(*bound[:3], generator(seed), progress).impute()

        return _extended(host, args, draw)


def _count(source: Any, asked: int | None) -> int:
    if asked is not None and not isinstance(source, Fit):
        raise ScoreMatchingError(f"num_samples= is for a Fit. A posterior gives a data set for each draw. {THIN}.")
    require_count("num_samples", count := _DATA_SETS if asked is None else asked)
    return count


def _extended(host: Host, args: Any, draw: Callable[[], tuple[Bound, Arrays]]) -> Any:
    with host.backend.placed(args), host.isolated():
        (program, _, draws, _, groups), found = host.backend.plan.run(draw)
        labels, plan = (
            find_labels(program.run({name: program.held[name] for name in draws.keys() & program.held})),
            str(host.backend.plan),
        )
    if "posterior" in groups:
        return to_arviz(with_group(groups, "posterior_predictive", found, labels, plan=plan))
    plan = "\n".join(filter(None, ["The parameters: held at the fit's estimates, whose error is left out.", plan]))
    chain = {name: values[None] for name, values in found.items()}
    return to_arviz({**groups, "posterior_predictive": dataset(chain, labels, plan=plan)})
