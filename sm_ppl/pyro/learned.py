"""A fitted density or score as a distribution of Pyro."""

from typing import Any

import torch

from sm_ppl.densities.learned import LearnedBase
from sm_ppl.pyro.distributions import Unnormalized
from sm_ppl.samplers.priors import pool_of


class Learned(LearnedBase, Unnormalized):
    __doc__ = LearnedBase.__doc__

    def _pick(self, sample_shape: Any = ()) -> Any:
        pool = self.backend.array(pool_of(self.score_model))
        index = torch.randint(len(pool), (*sample_shape, *self.batch_shape))
        return pool[index].reshape((*index.shape, *self.event_shape))
