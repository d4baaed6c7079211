"""Making score models."""

from collections.abc import Mapping
from typing import Any

from sm_ppl.backends import Function
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.models.potential import Potential
from sm_ppl.models.score_model import Fitted, ScoreModel
from sm_ppl.models.structure import Names, find_structure
from sm_ppl.verbs.base import Verb, bind_trained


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

    def from_model(
        self,
        model: Any,
        *args: Any,
        params: Mapping[str, Any] | None = None,
        site: str | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        data: Names = None,
        support: Any = None,
    ) -> ScoreModel:
        """Make a score model of an observed site's density at given values of the params and latents.

        With covariates it is a batch of densities, one for each row of `args`.

        Parameters
        ----------
        model : callable
        *args
            The model's arguments.
        params : dict, optional
            A value for each param and latent site. In Pyro, params default to the param store.
        site : str, optional
            Needed only where several sites are scored.
        model_kwargs, data, support
            As for `fit`.

        Returns
        -------
        ScoreModel
        """
        with self._host.isolated():
            program = bind_trained(
                self._host, model, args, model_kwargs, params, drawn=[site] if site else []
            )
            if program.parameters:
                raise ScoreMatchingError(
                    f"The latent site {program.names()} has no value. Pass one in "
                    "params=, such as fit(...).params or a guide's median."
                )
            blocks = find_structure(program, None, data, support, also=site).blocks
            chosen = [
                block for block in blocks if site is None or site in (part.name for part in block.parts)
            ]
            if len(chosen) != 1:
                raise ScoreMatchingError(
                    f"Set site= to one of {listed([block.parts[0].name for block in blocks])}."
                )
            return Fitted(program.run({}), chosen[0])
