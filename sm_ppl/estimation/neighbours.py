"""The meat of a Markov field's sandwich."""

from collections.abc import Sequence
from math import prod

import numpy as np
from scipy import sparse

from sm_ppl.backends import Array, Function
from sm_ppl.backends.linalg import Spectrum, symmetric
from sm_ppl.estimation.dependence import Independent
from sm_ppl.estimation.meat import Meat
from sm_ppl.estimation.terms import ModelTerm, Sample
from sm_ppl.samplers.fields.chains import FieldChains
from sm_ppl.samplers.fields.target import POINT, FieldTarget
from sm_ppl.tracing.fields import Nodes

_MAX_USED = 0.1
"""The share of the neighbourhoods that fitting may use up, since the gradients then add up to zero over them."""

_CLEAR = 4
"""How many of its own standard errors each variance must exceed zero by."""

_DRAWS, _DRAWS_PER_PARAMETER = 800, 20


class Neighbours(Independent):
    """A node's gradient has mean zero given all other nodes, so it is correlated only with its neighbours'."""

    def meat(self, gradients: Function, leverages: Function, method: str) -> Meat | None:
        """None where the sum is too close to indefinite to be of use."""
        own, adjacency = gradients(self._held), self._adjacency()
        around = own + adjacency @ own + adjacency.T @ own
        used = own.shape[1] * (1 + 2 * adjacency.nnz / len(own)) / len(own)
        values, vectors = np.linalg.eigh(matrix := symmetric(own.T @ around))
        errors = np.sqrt(2 * np.square((own @ vectors) * (around @ vectors)).sum(0))
        if used > _MAX_USED or not (values > _CLEAR * errors).all():
            return None
        return Meat(matrix / (1 - used), method if method == "temperature" else "neighbour sandwich")

    def simulated(self, terms: Sequence[ModelTerm], point: np.ndarray, root: np.ndarray, method: str) -> Meat | None:
        rng = np.random.default_rng(self.reader.seed)
        matrix = (
            root.T @ sum(_covariance(*each, point, rng) for each in zip(terms, self.reader.held, strict=True)) @ root
        )
        if not Spectrum.of(matrix).nonzero.all():
            return None
        return Meat(matrix, method if method == "temperature" else "simulated sandwich")

    def _adjacency(self) -> sparse.coo_array:
        """With each pair of neighbours once."""
        found, count = [], len(self._held.copies)
        for block, members in zip(self.reader.blocks, self.members, strict=True):
            assert isinstance(block, Nodes)
            graph = block.graph.repeated(prod(block.row_shape(self.reader.run)[:-1]))
            ends = graph.first + members[0], graph.second + members[0]
            found.append(sparse.coo_array((np.ones(graph.count), ends), (count, count)))
        if len(found) == 1:
            return found[0]
        return sparse.triu(sum(each + each.T for each in found) > 0).astype(float)


def _covariance(term: ModelTerm, sample: Sample, point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """That of the loss's gradient, over fields drawn at the estimate."""
    program, backend, name = term.program, term.backend, term.block.parts[0].name
    target, own = (
        FieldTarget.of_points(program, name),
        ModelTerm(term.run, term.block, term.objective, term.scales, sample),
    )

    def total(point: Array, x: Array) -> Array:
        run = program.run(program.at(point).values, {name: x.reshape(target.shape)})
        return own.total(run, Sample(x, *sample[1:]))

    gradient = target.mapped(lambda context, x: backend.grad(total)(context[POINT], x))
    chains = FieldChains(target, rng)
    chains.place_all({POINT: point})
    chains.equilibrate(gradient, scatter=True)
    drawn = chains.record(gradient, -(-max(_DRAWS, _DRAWS_PER_PARAMETER * len(point)) // chains.count))
    return np.atleast_2d(np.cov(drawn.reshape(-1, len(point)).T))
