"""The posterior under the likelihood of long data, whose batches are read again at each point."""

import numpy as np

from sm_ppl.backends.linalg import hessian
from sm_ppl.estimation.newton import Tick, minimize
from sm_ppl.surrogates.likelihood import Likelihood
from sm_ppl.surrogates.posterior import Laplace, Posterior
from sm_ppl.surrogates.stand_ins import Flat
from sm_ppl.tracing.structure import Structure

_GUIDED_STEPS = 12


class LongPosterior(Posterior):
    """Its `potential` is that of the pilot sample, so it is sampled only through a stand-in."""

    def __init__(self, structure: Structure, surrogate: Likelihood, *, jacobian: bool) -> None:
        super().__init__(structure, surrogate, jacobian=jacobian)
        backend, fold = self.program.backend, surrogate.function.reader.fold
        prior = Posterior(structure, Flat(surrogate.program), jacobian=jacobian)
        own = backend.on_numpy(backend.compile(backend.value_and_grad(surrogate.of_batch)))
        curvature = hessian(backend, surrogate.of_batch, self.cost)

        def both(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            (value, gradient), rest = fold(lambda batch, _: own(point, batch)), prior.both(point)
            return value + rest[0], gradient + rest[1]

        self._both = both
        self._hessian = lambda point: fold(lambda batch, _: [curvature(point, batch)])[0] + prior.hessian(point)

    def approach(self, start: np.ndarray, guide: np.ndarray, tick: Tick) -> np.ndarray:
        """Newton's steps with the pilot's curvature, each of which is one plain pass over the rows."""
        size, constrained = sum(self.surrogate.function.rows), self.program.flags("constrained")
        return minimize(self.both, lambda *_: (guide, size), start, constrained, tick, 1e-12, _GUIDED_STEPS).point

    def around(self, centre: np.ndarray, is_mode: bool, rng: np.random.Generator) -> Laplace:
        return Laplace(centre, self._root(self.hessian(centre), is_mode), True)
