"""Losses on rows that a model was not fitted to."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sm_ppl.data.batches import Data
from sm_ppl.errors import ScoreMatchingWarning
from sm_ppl.objectives import Objective
from sm_ppl.planning.checks import make_terms
from sm_ppl.planning.estimate import estimate
from sm_ppl.planning.options import Options
from sm_ppl.planning.planner import Planner
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.structure import find_structure


def held_out_losses(
    program: Program, options: Options, objective: Objective | None, units: list[np.ndarray], folds: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's loss and count of rows, from a fit without its fold or, with no folds, from the start."""
    backend, labels = program.backend, np.concatenate(units)
    run = program.at(backend.array(program.start))
    fold = np.random.default_rng(seed).permutation(labels.max() + 1) % max(folds, 1)
    structure = find_structure(program, *options.selection)
    terms = make_terms(run, structure, Options(objective, seed=seed), Data(backend))[0]
    counts, losses = np.concatenate([backend.numpy(term.sample.count) for term in terms]), np.zeros(len(labels))

    def refit(kept: list[np.ndarray]) -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=ScoreMatchingWarning):
            return estimate(Planner(program, replace(options, seed=seed), kept=kept), lambda _: None).point

    for left_out in range(fold.max() + 1):
        if folds:
            kept = [fold[each] != left_out for each in units]
            run = program.at(backend.array(backend.plan.run(partial(refit, kept))))
        losses = np.where(fold[labels] == left_out, np.concatenate([term.row_losses(run) for term in terms]), losses)
    sizes = np.bincount(labels, counts)
    return np.bincount(labels, counts * losses)[sizes > 0], sizes[sizes > 0]


def rank(scores: Mapping[Any, np.ndarray], counts: np.ndarray) -> pd.DataFrame:
    """The table of `compare`, from each model's loss on each unit and the units' counts of rows."""
    table = np.array(list(scores.values()))
    loss = table.sum(1) / counts.sum()

    def stderr(totals: np.ndarray) -> np.ndarray:
        centred = totals - np.outer(totals.sum(1) / counts.sum(), counts)
        return np.sqrt(np.square(centred).sum(1) * len(counts) / (len(counts) - 1)) / counts.sum()

    columns = {"loss": loss, "stderr": stderr(table), "difference": loss - loss.min()}
    columns["difference_stderr"] = stderr(table - table[loss.argmin()])
    return pd.DataFrame(columns, index=list(scores)).sort_values("loss")
