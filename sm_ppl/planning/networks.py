"""Networks, alone or inside a model, as problems for minibatch training."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import pdist, squareform

from sm_ppl.backends import Array, Unsupported
from sm_ppl.backends.training import Weights
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.minibatches import Problem
from sm_ppl.estimation.terms import Term
from sm_ppl.objectives import Denoising, Density, Exact, Objective, Sliced, choose_objective
from sm_ppl.planning.checks import checked_terms, require_variation
from sm_ppl.tracing.batches import row_arrays
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.structure import Structure, find_structure
from sm_ppl.tracing.validation import require_finite

MAX_EXACT_WIDTH = 10
_MIN_ROWS = 20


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


def network_problem(network: Network, x: np.ndarray, objective: Objective) -> Problem:
    host, backend, block = network.host, network.host.backend, network.block
    with host.isolated():
        # A sample that holds each column's extremes, so that none is constant by chance.
        sample = x[np.unique([*range(0, len(x), 1 + len(x) // 64), *x.argmax(0), *x.argmin(0)])]
        program = Program.bind(host, network, (sample.reshape(-1, *block.parts[0].event_shape),))
        cheap = Sliced() if isinstance(objective, Exact) and block.width > MAX_EXACT_WIDTH else objective
        checked_terms(program, find_structure(program), cheap, np.random.default_rng(0), 0.02)
    scales = block.support.scales(backend, x, objective.robust, lambda function: function(x).mean(0))
    units = network.scale.mean() ** 2 if len(network.sigmas) == 1 else 1.0

    def losses(weights: Weights, arrays: Any, noise: Array, forward: bool = False) -> Array:
        y, log_density = arrays["x"], partial(network.log_density_at, weights)
        density = Density(backend, block, block.support, log_density, scales.map(lambda v: backend.array(v, y)))
        density = replace(density, own_score=partial(network.score_at, weights), forward=forward)
        return objective.loss(density, y, noise) * float(units / block.width)

    problem = Problem(network.weights, {"x": x}, losses, lambda rows: objective.noise_shape(rows, block.width))
    if isinstance(objective, Exact) and network.has_density:
        few = network.weights, {"x": backend.array(x[:4], network.like)}, backend.array(np.zeros(0))
        with suppress(Unsupported):
            general, forward = (
                backend.numpy(backend.compile(partial(losses, forward=each))(*few)) for each in (False, True)
            )
            if np.allclose(forward, general, rtol=1e-3, atol=1e-4 * np.abs(general).max()):
                return problem._replace(losses=partial(losses, forward=True), passes=block.width)
    return problem


def program_problem(program: Program, structure: Structure, objective: Objective | None) -> tuple[Problem, str]:
    """The problem of an ordinary model that holds a network, and its objective's name."""
    run, block = program.probe(0), structure.blocks[0]
    arrays = row_arrays(program, structure)
    others = [site for site in run.of_kind("latent", "observed", "factor") if site.name not in structure.replaced]
    if not arrays or others or len(structure.blocks) > 1:
        raise ScoreMatchingError(
            f"{block.label}: fit trains by minibatch only a model with one scored site, no priors, and its rows on "
            "the first axis of its arguments. Train this one with SVI and ScoreMatchingLoss."
        )
    if objective is None and not block.support.discrete(block.width).any():
        objective = default_objective(block.width)
    [term] = checked_terms(program, structure, objective, np.random.default_rng(0), 0.02)

    def losses(weights: Weights, arrays: Any, noise: Array) -> Array:
        run = program.with_arrays(arrays).at(weights["point"])
        batch = Term(run, block, term.objective, term.scales, noise)
        return batch.count * batch.losses(run) / block.width

    weights = {"point": program.backend.array(program.start)}
    problem = Problem(weights, arrays, losses, lambda rows: term.objective.noise_shape(rows, block.width))
    return problem, term.describe()
