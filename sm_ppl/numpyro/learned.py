"""A fitted density or score as a distribution of NumPyro."""

from typing import Any

import jax

from sm_ppl.densities.learned import LearnedBase
from sm_ppl.numpyro.distributions import Unnormalized
from sm_ppl.samplers.priors import pool_of


class Learned(LearnedBase, Unnormalized):
    __doc__ = LearnedBase.__doc__
    pytree_aux_fields = ("score_model", "has_values")  # type: ignore[assignment]

    def _pick(self, key: Any, sample_shape: Any = ()) -> Any:
        pool = self.backend.array(pool_of(self.score_model))
        index = jax.random.randint(key, (*sample_shape, *self.batch_shape), 0, len(pool))
        return pool[index].reshape((*index.shape, *self.event_shape))
