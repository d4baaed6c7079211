"""Losses on rows that a model was not fitted to."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sm_ppl.data.batches import Data
from sm_ppl.errors import ScoreMatchingWarning
from sm_ppl.estimation.dependence import row_units
from sm_ppl.normalizers.seen import Seen
from sm_ppl.objectives import Objective
from sm_ppl.planning.checks import make_terms, require_scorable
from sm_ppl.planning.estimate import estimate
from sm_ppl.planning.options import Options
from sm_ppl.planning.planner import Planner
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.structure import Structure


class Rebound(NamedTuple):
    """A fit's model on a later call's arguments. `program` starts at its estimates. With `fresh`, the rows are new."""

    program: Program
    structure: Structure
    options: Options
    fresh: bool


class Scores(NamedTuple):
    """For each kind of held-out unit: the loss and the number of rows of one, and how many copies there are."""

    losses: np.ndarray
    rows: np.ndarray
    copies: np.ndarray


def held_out_losses(
    model: Rebound, objective: Objective | None, by_likelihood: bool, clusters: Any, folds: int, seed: int
) -> Scores:
    """From a fit without each unit's fold or, if the rows are fresh, from the fit as it stands."""
    (program, structure, options, fresh), backend = model, model.program.backend
    run = program.at(backend.array(program.start))
    units = row_units(run, structure.blocks, clusters)
    if not by_likelihood:
        require_scorable(structure)
    terms = make_terms(run, structure, Options(objective, seed=seed), Data(backend))[0]
    labels, counts = np.concatenate(units), np.concatenate([backend.numpy(term.sample.count) for term in terms])
    copies = np.ones(labels.max() + 1)
    if clusters is None:  # A row with a frequency weight stands for that many independent rows.
        np.maximum.at(copies, labels, counts)
    counts, found = counts / copies[labels], []
    rows = np.bincount(labels, counts)

    def refit(kept: list[np.ndarray]) -> Run:
        with warnings.catch_warnings(action="ignore", category=ScoreMatchingWarning):
            planner = Planner(program, replace(options, seed=seed), kept=kept)
            return planner.program.at(backend.array(estimate(planner, lambda _: None).point))

    def losses_at(fitted: Run) -> np.ndarray:
        if by_likelihood:
            rng = np.random.default_rng(seed)
            seen = [Seen.find(program.run(fitted.values), block, [fitted.values], rng) for block in structure.blocks]
            each = [-backend.numpy(backend.compile(own.log_likelihood)(dict(fitted.values))) for own in seen]
        else:
            each = [term.row_losses(fitted) for term in terms]
        return np.bincount(labels, counts * np.where(counts > 0, np.concatenate(each), 0))

    losses = losses_at(run)
    for left_out in _deal(copies, folds, np.random.default_rng(seed)):
        if not fresh and left_out.any():
            losses = losses_at(backend.plan.run(partial(refit, [(1 - left_out / copies)[each] for each in units])))
        found.append(np.stack([losses, rows, left_out])[:, left_out * rows > 0])
    return Scores(*np.concatenate(found, axis=1))


def _deal(copies: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Each fold's copies of each unit. The units' first copies are dealt evenly, and the others at random."""
    first = rng.permutation(len(copies)) % folds == np.arange(folds)[:, None]
    others = np.floor(copies).astype(int) - 1
    return first * (copies - others) + rng.multinomial(others, np.full(folds, 1 / folds)).T


def rank(scores: Mapping[Any, Scores]) -> pd.DataFrame:
    """The table of `compare`, from each model's scores on the same units."""
    table = np.array([each.losses for each in scores.values()])
    _, rows, copies = next(iter(scores.values()))
    loss = table @ copies / (rows @ copies)

    def stderr(totals: np.ndarray) -> np.ndarray:
        centred = totals - np.outer(totals @ copies / (rows @ copies), rows)
        return np.sqrt(np.square(centred) @ copies * copies.sum() / (copies.sum() - 1)) / (rows @ copies)

    columns = {"loss": loss, "stderr": stderr(table), "difference": loss - loss.min()}
    columns["difference_stderr"] = stderr(table - table[loss.argmin()])
    return pd.DataFrame(columns, index=list(scores)).sort_values("loss")
