"""Normalizers, and judging and comparing models."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sm_ppl.api.base import Verb
from sm_ppl.api.draws import bind_draws
from sm_ppl.api.rebinding import rebind, require_refittable
from sm_ppl.errors import ScoreMatchingError, listed, require_count
from sm_ppl.estimation.stein import SteinTest, covariance_at_size, stein_test
from sm_ppl.normalizers.pointwise import log_likelihood
from sm_ppl.normalizers.seen import with_normalized_leaves
from sm_ppl.normalizers.simulation import LogNormalizer, log_normalizer
from sm_ppl.objectives import Objective
from sm_ppl.planning.comparison import held_out_losses, rank
from sm_ppl.planning.options import Options, generator
from sm_ppl.planning.planner import Planner
from sm_ppl.progress import progress_bar
from sm_ppl.results.arviz import groups_of, to_arviz, with_group
from sm_ppl.results.fit import Fit
from sm_ppl.results.origin import Origin
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.labels import find_labels
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.score_model import ScoreModel
from sm_ppl.tracing.structure import Names, Selection

_CHECK_BY_DRAWS = (
    "Compare the data with draws from sample_predictive, or hide some values and compare them with impute's."
)


class Assessment(Verb):
    def log_normalizer(self, score_model: ScoreModel, *, seed: int | None = None) -> LogNormalizer:
        """Estimate the log of a density's integral, or of its sum over discrete states.

        Small spaces are summed over a grid. Others take tempered draws, then importance sampling.

        Parameters
        ----------
        score_model : ScoreModel
        seed : int, optional

        Returns
        -------
        LogNormalizer
            With ``value``, ``stderr`` and ``method``.
        """
        density = self._require_score_model(score_model).conditional
        with self._host.backend.placed(density.like), self._host.isolated():
            value, stderr, method = log_normalizer(density, generator(seed), 0.002)
        value, stderr = (each.reshape(density.batch_shape)[()] for each in (value, stderr))
        return LogNormalizer(value, stderr, method)

    def add_log_likelihood(
        self,
        model: Any,
        idata: Any,
        *args: Any,
        sites: Names = None,
        data: Names = None,
        support: Any = None,
        params: Mapping[str, Any] | None = None,
        missing: str | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> Any:
        """Compute the normalized log likelihood of each row under each draw, for ``az.loo`` and ``az.compare``.

        Parameters
        ----------
        model : callable
        idata : arviz.InferenceData or xarray.DataTree
            From `sample_posterior`, by the likelihood.
        *args
            The model's arguments.
        sites, data, support, params, missing, model_kwargs, seed
            As for `sample_predictive`.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            A copy of `idata` with ``log_likelihood``. Its attribute ``total_stderr`` is the standard error that
            log Z adds to a sum over all rows. A row with a whole frequency weight is repeated that often.
        """
        groups = groups_of(idata)
        if groups["posterior"].attrs.get("calibration") != "likelihood":
            raise ScoreMatchingError(
                "LOO assumes the likelihood's own posterior, and this one is not: its attribute plan says why. "
                "Draw it with sample_posterior(..., refine=True), or use sm.compare."
            )
        with self._host.backend.placed(args), self._host.isolated():
            selection = Selection(sites, data, support)
            program, structure, draws, absent, _ = bind_draws(
                self._host, model, idata, args, model_kwargs, params, selection, missing
            )
            structure.require_rows("LOO", _CHECK_BY_DRAWS)
            if absent:
                raise ScoreMatchingError(
                    f"The posterior has no draws of the latent site {listed(absent)}. Is it this model's?"
                )
            if program.placeholders:
                raise ScoreMatchingError(f"Site '{next(iter(program.placeholders))}' has no data. Pass it.")
            found, error = log_likelihood(program, structure, draws, generator(seed))
            run = program.run({name: program.held[name] for name in draws})
            labels = find_labels(run)
        for block in structure.blocks:  # Copies of rows are not on the rows' own dimension.
            if found[block.parts[0].name].shape[1:] != block.row_shape(run):
                labels.dims.pop(block.parts[0].name, None)
        return to_arviz(with_group(groups, "log_likelihood", found, labels, total_stderr=error))

    def compare(
        self,
        fits: Mapping[Any, Fit],
        *args: Any,
        objective: Objective | None = None,
        folds: int = 5,
        missing: str | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        seed: int | None = 0,
        progress: bool | None = None,
    ) -> pd.DataFrame:
        """Rank fits by their loss on rows that they were not fitted to, under one objective and weight.

        Parameters
        ----------
        fits : dict
            Fits of the same data and support, by name.
        *args
            The models' arguments. New rows are scored as they are. On its training rows, which are the default,
            each model is cross-validated, and so fitted again for each fold.
        objective : Objective, optional
            The default suits the support. If any of the models has a mixture, missing cells, censoring or a moving
            bound, which no score can judge, the loss is the negative log likelihood.
        folds : int, optional
        missing : {"raise", "marginalize"}, optional
            As for `fit`. The default is what each was fitted with.
        model_kwargs : dict, optional
            Keyword arguments in place of those that the models were fitted with.
        seed, progress
            As for `fit`.

        Returns
        -------
        pandas.DataFrame
            Best first. ``loss`` is the mean for a row, ``difference`` its excess over the best, and ``stderr``
            and ``difference_stderr`` are their standard errors.
        """
        require_count("folds", folds, 2)
        if not isinstance(fits, Mapping) or not fits or not all(isinstance(fit, Fit) for fit in fits.values()):
            raise ScoreMatchingError("compare takes a dict of fits by name, such as {'normal': fit, 'quartic': other}.")
        seed, scores, first = int(generator(seed).integers(2**31)), {}, None
        placed = self._host.backend.placed((args, [fit._arrays for fit in fits.values()]))
        with placed, self._host.isolated(), progress_bar(progress, "compare", len(fits)) as bar:
            bound = {name: rebind(self._engine("auto"), fit, args, model_kwargs, missing) for name, fit in fits.items()}
            by_likelihood = objective is None and any(each.structure.needs_likelihood for each in bound.values())
            refitted = {name: each.options for name, each in bound.items() if not each.fresh}
            clusters = next((each.clusters for each in refitted.values() if each.clusters is not None), None)
            for name in refitted:
                require_refittable(fits[name], name)
            for name, model in bound.items():
                program, structure = model.program, model.structure
                run = program.at(program.backend.array(program.start))
                structure.require_rows("cross-validation", _CHECK_BY_DRAWS)
                if not structure.blocks:
                    raise ScoreMatchingError(f"The fit {name!r} scores no site. Fit it with sites= naming its data.")
                rows = [program.backend.numpy(a) for block in structure.blocks for a in block.rows(run)]
                outline = [
                    b.support.outline(program.backend, x) for b, x in zip(structure.blocks, rows[::2], strict=True)
                ]
                if by_likelihood:  # Likelihoods can be compared across supports, but not across kinds of measure.
                    outline = [b.support.discrete(b.width).tolist() for b in structure.blocks]
                    rows[::2] = [program.backend.numpy(b.data(run)) for b in structure.blocks]
                first = first or (outline, rows)
                if outline != first[0] or not all(map(partial(np.array_equal, equal_nan=True), rows, first[1])):
                    raise ScoreMatchingError(
                        f"The fit {name!r} scores other data, or on another support, than the first, so their losses "
                        "cannot be compared. Fit all models to the same rows, with the same support."
                    )
                scores[name] = held_out_losses(model, objective, by_likelihood, clusters, folds, seed)
                bar.update()
        return rank(scores)

    def goodness_of_fit(
        self, fit: Fit, *args: Any, model_kwargs: Mapping[str, Any] | None = None, seed: int | None = 0
    ) -> SteinTest:
        """Test whether the data could come from the model, allowing for its fitted parameters.

        Like the score itself, the test hardly sees the relative weights of separated modes.

        Parameters
        ----------
        fit : Fit
        *args
            The model's arguments. The default is the training data.
        model_kwargs : dict, optional
            Keyword arguments in place of those that it was fitted with.
        seed : int, optional
            For the test's random features.

        Returns
        -------
        SteinTest
            With ``statistic`` and ``pvalue``.
        """
        if not isinstance(fit, Fit) or not isinstance(fit._origin, Origin) or fit.history is not None:
            raise ScoreMatchingError(
                "goodness_of_fit takes a Fit with standard errors, since it must allow for the error of its "
                "parameters. For a network use compare on held-out rows."
            )
        host, origin = self._engine("auto"), fit._origin
        with host.backend.placed((args, fit._arrays)), host.isolated():
            program, structure, options, fresh = rebind(host, fit, args, model_kwargs)
            run = program.at(host.backend.array(program.start))
            structure.require_rows("goodness_of_fit", _CHECK_BY_DRAWS)
            if not structure.blocks or any(_is_unscorable(run, block) for block in structure.blocks):
                raise ScoreMatchingError(
                    "goodness_of_fit tests the score of complete rows, and so takes no missing cells, censoring, "
                    "moving bound or atom. Compare the data with draws from sample_predictive."
                )
            program = with_normalized_leaves(run, structure.blocks).program
            options = Options(selection=options.selection, clusters=None if fresh else options.clusters)

            def test() -> SteinTest:
                planner, covariance = Planner(program, options), origin.covariance if fresh else None
                planner.structure = replace(planner.structure, needs_likelihood=None)
                function = planner.scorable
                planner.verify(program.start[None])
                if fresh and covariance is None:  # A file of format 1 gives only the number of its rows.
                    rows = int(fit.description.split(" rows of ")[0].split()[-1])
                    covariance = covariance_at_size(function, program.start, rows)
                return stein_test(function, program.start, covariance, generator(seed))

            return host.backend.plan.run(test)


def _is_unscorable(run: Run, block: Block) -> bool:
    atom = any(run.sites[name].inflated for name in block.terms) and not block.support.discrete(block.width).all()
    return block.marginal or block.censored or block.moves or atom
