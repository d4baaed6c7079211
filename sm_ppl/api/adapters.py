"""Making score models."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sm_ppl.api.base import Verb, bind_trained
from sm_ppl.backends import Function
from sm_ppl.data.arguments import align_arguments
from sm_ppl.data.tables import as_matrix
from sm_ppl.errors import ScoreMatchingError, listed, require_count
from sm_ppl.normalizers.seen import with_normalized_leaves
from sm_ppl.planning.networks import choose_sigmas
from sm_ppl.results.training import training_of
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.potential import Potential
from sm_ppl.tracing.score_model import Fitted, ScoreModel, site_columns
from sm_ppl.tracing.structure import Names, find_structure


class Adapters(Verb):
    def from_potential(
        self,
        potential_fn: Function,
        *,
        example: Any,
        params: Mapping[str, Any] | None = None,
        support: Any = None,
    ) -> ScoreModel:
        """Make a score model from a potential, as ``NUTS(potential_fn=...)`` takes it.

        Parameters
        ----------
        potential_fn : callable
            The negative log density of one point: ``potential_fn(z)``, or ``potential_fn(z, params)``. One
            from ``initialize_model`` stays in its unconstrained space.
        example : array or dict of arrays
            One point. An array's site is called ``x``. Chains start there.
        params : dict, optional
            Each entry is a starting value, a ``(value, constraint)`` pair or a prior distribution.
        support : constraint or dict of constraints, optional
            The default is the real line.

        Returns
        -------
        ScoreModel
        """
        return Potential(self._host, potential_fn, example, params, support)

    def from_energy(self, network: Any, *, example: Any, noise_conditional: bool = False) -> ScoreModel:
        """Make a score model from a network that maps a batch of rows to energies, or negative log densities.

        The network is copied and put in evaluation mode, so `fit` leaves the user's own unchanged.

        Parameters
        ----------
        network : torch.nn.Module, Flax or Equinox module, or EnergyMLP
        example : array
            One row, of any shape.
        noise_conditional : bool, optional
            Whether the call is ``network(x, sigma)``, with one sigma for each row.

        Returns
        -------
        ScoreModel
        """
        return Network(self._host, network, example, False, noise_conditional)

    def from_score(self, network: Any, *, example: Any, noise_conditional: bool = False) -> ScoreModel:
        """Make a score model from a network that outputs the score itself, and so has no density.

        Parameters
        ----------
        network : torch.nn.Module, Flax or Equinox module, or ScoreMLP
        example, noise_conditional
            As for `from_energy`.

        Returns
        -------
        ScoreModel
        """
        return Network(self._host, network, example, True, noise_conditional)

    def choose_sigmas(self, x: Any, count: int | None = None) -> np.ndarray:
        """Choose noise levels for `Denoising`, from the data's diameter down to below the spacing of its rows.

        Parameters
        ----------
        x : array
            The rows, on the first axis.
        count : int, optional
            By default each level is about 1.3 times the next.

        Returns
        -------
        ndarray
            A geometric sequence, largest first.
        """
        require_count("count", 2 if count is None else count, 2)
        return choose_sigmas(as_matrix(x, "x"), count)

    def from_model(
        self,
        model: Any,
        *args: Any,
        params: Mapping[str, Any] | None = None,
        site: str | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        data: Names = None,
        support: Any = None,
        missing: str = "raise",
    ) -> ScoreModel:
        """Make a score model of an observed site's density at given values of the params and latents.

        With covariates it is a batch of densities, one for each row of `args`.

        Parameters
        ----------
        model : callable
        *args
            The model's arguments.
        params : dict, optional
            A value for each param and latent site. In Pyro, params default to the param store. With a fit's own
            ``params``, tables are aligned with the columns that it was fitted to.
        site : str, optional
            Needed only where several sites are scored.
        model_kwargs, data, support, missing
            As for `fit`.

        Returns
        -------
        ScoreModel
        """
        training = training_of(params or {})
        args, model_kwargs = align_arguments(training.columns, model, args, model_kwargs)
        with self._host.backend.placed(args), self._host.isolated():
            program = bind_trained(
                self._host,
                model,
                args,
                model_kwargs,
                params,
                drawn=lambda each: each.unnormalized or each.name == site,
                missing=missing,
            )
            if program.parameters:
                raise ScoreMatchingError(
                    f"The latent site {program.names()} has no value. Pass one in "
                    "params=, such as fit(...).params or a guide's median."
                )
            structure = find_structure(program, None, data, support, also=site)
            blocks = structure.blocks
            chosen = [block for block in blocks if site is None or site in (part.name for part in block.parts)]
            if len(chosen) != 1:
                raise ScoreMatchingError(f"Set site= to one of {listed([block.parts[0].name for block in blocks])}.")
            run = with_normalized_leaves(program.run({}), chosen)
            return Fitted(
                run,
                chosen[0],
                training.site_columns | site_columns(run, chosen[0]),
                not (training.digests or structure.needs_likelihood),
            )
