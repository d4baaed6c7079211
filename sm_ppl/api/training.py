"""What `fit` does with a network."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sm_ppl.data.batches import BATCH_ROWS, Data
from sm_ppl.errors import ScoreMatchingError, recovering, warn
from sm_ppl.estimation.minibatches import BATCH_SIZE, NUM_STEPS, Problem, Progress, Schedule, train
from sm_ppl.estimation.terms import describe
from sm_ppl.planning.networks import network_problem, program_problem, standardized
from sm_ppl.planning.options import Options
from sm_ppl.planning.planner import Planner
from sm_ppl.progress import progress_bar
from sm_ppl.results.fit import Fit, history_table
from sm_ppl.results.origin import Origin
from sm_ppl.results.storage import read, write
from sm_ppl.results.training import shown
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.network import Network
from sm_ppl.tracing.tails import find_flaw, find_impropriety


def fit_network(host: Host, model: Network, data: Data, schedule: Schedule, options: Options) -> Fit:
    unused = options.refine is True or any(
        each is not None for each in (*options.selection, options.init, options.params, options.clusters)
    )
    if len(data.call[0]) != 1 or unused:
        raise ScoreMatchingError(
            "A network is fitted to one array of real-valued rows, without sites=, data=, support=, init=, params=, "
            "clusters= or refine=. For another support, call the network inside an Unnormalized."
        )
    if options.missing != "raise":
        raise ScoreMatchingError(
            "A network is trained by score matching, which cannot integrate cells out. Train it on the complete rows, "
            "and restore the others under fit.score_model.distribution() as a prior."
        )
    data = data.unsharded()
    long = None if data.fits_in_memory else data
    if long and (missing := long.first_missing()) is not None:
        raise ScoreMatchingError(f"Site 'x' has a missing or infinite value in row {missing}. Drop such rows.")
    [given], _ = long.pilot() if long else data.whole()
    x = model.rows(given)
    network, objective = standardized(shown(model.changed(host=host), given, x), x, options.objective)
    description = describe(objective, network.block, long.rows if long else len(x))

    def finish(now: Progress) -> Fit:
        trained = network.changed({name: host.backend.array(w, network.like) for name, w in now.best.items()})
        with host.isolated():
            reason = trained.has_density and find_impropriety(trained.conditional)
        flaw = f"Site 'x' has a fitted density that cannot be normalized: {reason}." if reason else None
        return _result(now, trained.weights, description, flaw, trained)

    fit = host.backend.plan.run(
        lambda: _run(host, network_problem(network, x, objective, long), schedule, description, finish, options)
    )
    if fit.flaw:
        warn(f"{fit.flaw} Its score stands, but it cannot be sampled. sm.EnergyMLP has a tail that always can.")
    return fit


def fit_by_minibatch(planner: Planner, schedule: Schedule) -> Fit:
    program, structure, options, backend = planner.program, planner.structure, planner.options, planner.backend
    structure.require_rows("training by minibatch", "Train it with SVI and ScoreMatchingLoss.")
    if options.refine is True:
        raise ScoreMatchingError("Training by minibatch, as of a network, is score matching. Leave out refine=True.")
    problem, description, verify = program_problem(planner, schedule.batch_size or BATCH_SIZE)

    def finish(now: Progress) -> Fit:
        verify(now.best["point"])
        point = backend.array(now.best["point"])
        run = (planner.whole or program).at(point)
        values = {name: backend.numpy(value) for name, value in run.values.items()}
        origin = Origin(run, structure, options, planner.whole is not None)
        return _result(now, values, description, find_flaw(program.at(point), structure), origin)

    return _run(program.host, problem, schedule, description, finish, options)


def _result(now: Progress, params: Any, description: str, flaw: str | None, origin: Origin | Network) -> Fit:
    held_out = now.history[:, 2]
    # The last fifth of the steps gained little beside the whole run.
    gain = held_out[: max(1, 4 * len(held_out) // 5)].min() - held_out.min()
    converged = len(held_out) > 4 and bool(gain <= 0.1 * max(np.ptp(held_out), 0.01 * abs(held_out.min())))
    return Fit(
        params,
        {},
        converged,
        "none",
        description,
        flaw,
        history_table(now.history),
        _origin=origin,
        _entries=[],
    )


def _run(
    host: Host,
    problem: Problem,
    schedule: Schedule,
    description: str,
    finish: Callable[[Progress], Fit],
    options: Options,
) -> Fit:
    path, seed, now = schedule.checkpoint, options.seed, Progress()
    settings = [description, schedule.batch_size, schedule.num_steps, schedule.optimizer is None, seed]
    shapes = {name: list(value.shape) for name, value in problem.weights.items()}
    header = {"kind": "checkpoint", "settings": settings, "shapes": shapes, "data": path and _digest(problem)}
    seed = int(np.random.default_rng().integers(2**31)) if seed is None else seed
    if path is not None and Path(path).exists():
        saved, groups = read(path, "checkpoint")
        if any(saved[key] != value for key, value in header.items()):
            raise ScoreMatchingError(
                f"The checkpoint '{path}' is from other data, another network or other settings. Delete it, or give "
                "another path."
            )
        now, seed = Progress(groups["training"]["history"], groups["best"], groups["state"]), saved["seed"]

    def report(new: Progress) -> None:
        nonlocal now
        now = new
        if path is not None:
            groups = {"training": {"history": now.history}, "best": now.best, "state": now.state}
            write(path, {**header, "seed": seed}, groups)
        bar.set_postfix(held_out=now.history[-1, 2], refresh=False)
        bar.update(int(now.history[-1, 0]) - bar.n)

    with (
        recovering(lambda _: replace(finish(now), converged=False) if now.best else None),
        progress_bar(options.progress, "training", schedule.num_steps or NUM_STEPS) as bar,
    ):
        return replace(finish(train(host.backend, problem, schedule, seed, now, report)), plan=str(host.backend.plan))


def _digest(problem: Problem) -> str:
    """Of each array's name and bytes, by which a checkpoint knows its data."""
    state = hashlib.sha256()
    for name in problem.take(np.arange(1)):
        state.update(name.encode())
        for index in np.array_split(np.arange(problem.rows), -(-problem.rows // BATCH_ROWS)):
            state.update(problem.take(index)[name].tobytes())
    return state.hexdigest()
