"""Networks, alone or inside a model, as problems for minibatch training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import pdist, squareform

from sm_ppl.backends import Array, Arrays, Unsupported
from sm_ppl.backends.training import Weights
from sm_ppl.data.batches import Data
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.minibatches import Problem
from sm_ppl.estimation.terms import Sample, Term, describe
from sm_ppl.objectives import Denoising, Exact, Objective, Sliced, choose_objective
from sm_ppl.planning.checks import require_variation, trainable_terms
from sm_ppl.planning.options import Options
from sm_ppl.planning.planner import Planner
from sm_ppl.planning.verification import verify_batches
from sm_ppl.shortcuts import Failed, Shortcut
from sm_ppl.tracing.binding import bind_program
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.structure import find_structure
from sm_ppl.tracing.validation import require_finite

MAX_EXACT_WIDTH = 10
_MIN_ROWS = 20

_SPREAD = 0.02
"""How far the checks move each starting weight, to get away from zeros."""

_ROUNDING = 1e-3
"""How far two ways to a network's second derivatives may differ in single precision."""


def choose_sigmas(x: np.ndarray, count: int | None) -> np.ndarray:
    x = np.unique(x.reshape(len(x), -1).astype(float), axis=0)
    require_finite("The data", ~np.isfinite(x).all(1))
    if len(x) < 2:
        raise ScoreMatchingError("The data has too few distinct rows to choose sigmas from. Pass more.")
    distances = np.sort(squareform(pdist(np.random.default_rng(0).permutation(x)[:1000])))
    largest = np.median(distances[:, -1])
    smallest = 0.2 * np.median(distances[:, min(10, len(x) - 1)]) / np.sqrt(x.shape[1])
    return np.geomspace(largest, smallest, count or 1 + int(np.log(largest / smallest) / np.log(1.3)))


def default_objective(width: int) -> Objective:
    return Exact() if width <= MAX_EXACT_WIDTH else Sliced()


def standardized(network: Network, x: np.ndarray, objective: Objective | None) -> tuple[Network, Objective]:
    """The network with its inputs scaled to the data, and the objective to train it with."""
    require_finite("Site 'x'", ~np.isfinite(x).all(1))
    if len(x) < _MIN_ROWS or not network.weights:
        raise ScoreMatchingError(
            f"Site 'x' has too few rows, {len(x)}, or nothing to estimate. A network needs trainable weights and "
            f"at least {_MIN_ROWS} rows."
        )
    if objective is None:
        objective = Denoising(choose_sigmas(x, None)) if network.noise_conditional else default_objective(x.shape[1])
    objective = choose_objective(objective, network.block)
    sigmas = objective.sigmas if isinstance(objective, Denoising) else np.zeros(0)
    if network.noise_conditional and not len(sigmas):
        raise ScoreMatchingError("A noise-conditional network is trained with objective=sm.Denoising(sigmas).")
    # Noise has one size in every column, and smooths even a constant one.
    variance = np.full(x.shape[1], x.var(0).mean()) if network.noise_conditional else x.var(0)
    scale = np.sqrt(variance + (sigmas[-1] ** 2 if len(sigmas) else 0))
    if not len(sigmas):
        require_variation(network.block, x)
    scaling = {} if network.trained else {"shift": x.mean(0), "scale": scale}
    return network.changed(sigmas=sigmas, data=x, trained=True, **scaling), objective


def network_problem(network: Network, x: np.ndarray, objective: Objective, data: Data | None = None) -> Problem:
    """`x` holds the rows or, if they are too many and lie in `data`, a sample of them."""
    host, backend, layout = network.host, network.host.backend, network.block
    with host.isolated():
        # A sample that holds each column's extremes, so that none is constant by chance.
        few = x[np.unique([*range(0, len(x), 1 + len(x) // 64), *x.argmax(0), *x.argmin(0)])]
        program = bind_program(host, network, (few.reshape(-1, *layout.parts[0].event_shape),))
        cheap = Sliced() if isinstance(objective, Exact) and layout.width > MAX_EXACT_WIDTH else objective
        trainable_terms(program, find_structure(program), Options(cheap), Data(backend), _SPREAD)
    scales = layout.support.scales(backend, x, objective.robust, lambda function: function(x).mean(0))
    term = Term(network.density, objective, scales)
    units = float((network.scale.mean() ** 2 if len(network.sigmas) == 1 else 1.0) / layout.width)

    def losses(weights: Weights, arrays: Any, noise: Array, forward: bool = False) -> Array:
        frozen = replace(term.frozen(weights, Sample(arrays["x"], 1.0, noise, {})), forward=forward)
        return objective.loss(frozen, arrays["x"], noise) * units

    def take(index: np.ndarray) -> Arrays:
        return {"x": x[index] if data is None else network.rows(data.take(index)[0][0])}

    rows = len(x) if data is None else data.rows
    problem = Problem(network.weights, rows, take, losses, lambda rows: objective.noise_shape(rows, layout.width))
    if not (isinstance(objective, Exact) and network.has_density and backend.plan.allows(Shortcut.LAPLACIAN)):
        return problem
    batch = {"x": backend.array(x[:: -(-len(x) // 4)], network.like)}, backend.array(np.zeros(0))
    forward, plain = (backend.compile(partial(losses, forward=each)) for each in (True, False))

    def verify(weights: Weights) -> None:
        try:
            fast, slow = (backend.numpy(each(weights, *batch)) for each in (forward, plain))
        except Unsupported as reason:
            raise Failed(Shortcut.LAPLACIAN, str(reason)) from reason
        # A loss is a difference of terms of order one, which keep their rounding where they cancel.
        backend.plan.verify(
            Shortcut.LAPLACIAN, np.r_[fast, np.ones(len(fast))], np.r_[slow, np.ones(len(slow))], _ROUNDING
        )

    verify(network.weights)
    return problem._replace(losses=partial(losses, forward=True), passes=layout.width, verify=verify)


def program_problem(planner: Planner, batch_size: int) -> tuple[Problem, str, Callable[[np.ndarray], None]]:
    """The problem of an ordinary model that holds a network, its description, and the check of its answer."""
    program, structure, options, backend = planner.program, planner.structure, planner.options, planner.backend
    block, sites = structure.blocks[0], program.density_sites()
    if any(site.name not in structure.replaced for site in sites) or len(structure.blocks) > 1:
        raise ScoreMatchingError(
            f"{block.label}: fit trains by minibatch only a model with one scored site and no priors. Train this "
            "one with SVI and ScoreMatchingLoss."
        )
    if options.objective is None and not block.support.discrete(block.width).any():
        options = replace(options, objective=default_objective(block.width))
    held = program.arguments.filled()
    data = planner.data.unsharded() if planner.data else Data.of(backend, held)
    with _refusing_minibatches(block):
        [term], reader = trainable_terms(program, structure, options, data, _SPREAD)
    minibatches = reader.over(Data.of(backend, Data.of(backend, held).pilot(), min(batch_size, data.rows // 2)))

    def losses(weights: Weights, arrays: Any, noise: Array) -> Array:
        run = program.with_arrays(arrays).at(weights["point"])
        sample = Sample(*block.rows(run), noise, arrays)
        return sample.count * term.losses(run, sample) / block.width

    def take(index: np.ndarray) -> Arrays:
        return {name: backend.numpy(rows) for name, rows in reader.arrays(data.take(index)).items()}

    def verify(point: np.ndarray) -> None:
        with _refusing_minibatches(block):
            verify_batches(minibatches, structure, point[None], planner.whole)

    verify(program.near(program.start, 0, _SPREAD))
    noise_shape = partial(term.objective.noise_shape, width=block.width)
    problem = Problem({"point": backend.array(program.start)}, data.rows, take, losses, noise_shape)
    return problem, describe(term.objective, block, reader.counted()[0]), verify


@contextmanager
def _refusing_minibatches(block: Block) -> Iterator[None]:
    """Training has no route without batches to fall back on."""
    try:
        yield
    except Failed as failure:
        if failure.shortcut is not Shortcut.BATCHES:
            raise
        raise ScoreMatchingError(
            f"{block.label} cannot be trained by minibatch, because {failure.reason}. Train it with SVI and "
            "ScoreMatchingLoss."
        ) from None
