"""Plots in matplotlib. Each takes the axes to draw on, or makes its own, and returns them."""

from typing import Any

import numpy as np

from sm_ppl.data.columns import Columns
from sm_ppl.data.tables import as_matrix, as_table
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.results.arviz import by_site, columns_of, groups_of
from sm_ppl.results.fit import Fit
from sm_ppl.tracing.score_model import ScoreModel


def plot_score(score_model: ScoreModel, data: Any, *, ax: Any = None) -> Any:
    """Draw the directions of the score over two-dimensional data, and the density where there is one.

    Parameters
    ----------
    score_model : ScoreModel
    data : array or table, shape (rows, 2)
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    backend, density = score_model.host.backend, score_model.conditional
    data = _aligned(data, score_model.columns, [part.name for part in density.block.parts])
    x = _complete_rows(data)
    if x.shape[1] != 2 or density.batch_shape:
        raise ScoreMatchingError(f"plot_score needs one density and two columns, but the data has {x.shape[1]}.")
    low, high = x.min(0) - 0.1 * np.ptp(x, axis=0), x.max(0) + 0.1 * np.ptp(x, axis=0)
    grid, ax = np.stack(np.meshgrid(*np.linspace(low, high, 100).T), -1), axes_or_new(ax)
    with score_model.host.isolated():
        inside = density.block.support.contains(backend, grid)
    if score_model.has_density:
        log_density = np.where(inside, backend.numpy(score_model.log_density(grid)), np.nan)
        ax.contourf(*grid.T.mT, np.exp(log_density - np.nanmax(log_density)), 12, cmap="Blues")
    coarse = grid[2::5, 2::5][inside[2::5, 2::5]]
    # Steepest ascent as the axes show it, at one length, since the score is largest where it matters least.
    arrows = backend.numpy(score_model.score(coarse)) * (high - low)
    ax.quiver(*coarse.T, *(arrows / (np.linalg.norm(arrows, axis=1, keepdims=True) + 1e-300)).T, color="0.4")
    ax.scatter(*x[:: 1 + len(x) // 1000].T, s=2, color="C1", alpha=0.6)
    return _label(ax, data)


def plot_samples(idata: Any, data: Any, *, columns: tuple[int, int] = (0, 1), ax: Any = None) -> Any:
    """Draw samples beside data: as points, or as histograms where there is one column.

    Parameters
    ----------
    idata : arviz.InferenceData or xarray.DataTree
        From `sample`.
    data : array or table
    columns : pair of int, optional
        Which to show.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    posterior = groups_of(idata)["posterior"]
    sites = by_site(posterior)
    data = _aligned(data, columns_of(posterior), list(sites))
    x = _complete_rows(data)
    drawn = np.concatenate([v.reshape(v.shape[0] * v.shape[1], -1) for v in sites.values()], 1)
    if drawn.shape[1] != x.shape[1]:
        raise ScoreMatchingError(f"The draws have {drawn.shape[1]} columns, but the data has {x.shape[1]}.")
    ax = axes_or_new(ax)
    for values, label, colour in ((x, "data", "0.6"), (drawn, "samples", "C0")):
        if x.shape[1] == 1:
            edges = np.histogram_bin_edges(np.concatenate([x, drawn]), 50)
            ax.hist(values, edges, density=True, alpha=0.5, color=colour, label=label)
        else:
            ax.scatter(*values[:: 1 + len(values) // 2000, columns].T, s=3, alpha=0.4, color=colour, label=label)
    ax.legend(frameon=False, markerscale=3)
    return _label(ax, data, columns)


def plot_loss(fit: Fit, *, ax: Any = None) -> Any:
    """Draw a network's training and held-out loss, and mark the step whose weights were kept.

    Parameters
    ----------
    fit : Fit
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    if fit.history is None:
        raise ScoreMatchingError("This fit was not trained by minibatch, so it has no loss history.")
    ax = axes_or_new(ax)
    for column, label in (("train", "training"), ("held_out", "held out")):
        ax.plot(fit.history[column], label=label)
    ax.axvline(fit.history["held_out"].idxmin(), color="0.6", linestyle=":", label="kept")
    ax.set(xlabel="step", ylabel="loss")
    ax.legend(frameon=False)
    return ax


def axes_or_new(ax: Any) -> Any:
    import matplotlib.pyplot as plt  # It chooses a window system, which an import of sm_ppl must not do.

    return plt.subplots()[1] if ax is None else ax


def _aligned(data: Any, columns: Columns, sites: list[str]) -> Any:
    """Where each site is one column, a table may name its columns after the sites."""
    table = as_table(data)
    by_site = table is not None and not columns.names.get("x") and set(sites) <= set(table.names) and len(sites) > 1
    return (Columns({"x": sites}) if by_site else columns).align("x", data)


def _complete_rows(data: Any) -> np.ndarray:
    x = as_matrix(data, "The data")
    complete = np.isfinite(x).all(1)
    if not complete.any():
        raise ScoreMatchingError("The data has a missing or infinite value in every row. Drop the empty column.")
    return x[complete]


def _label(ax: Any, data: Any, columns: tuple[int, int] = (0, 1)) -> Any:
    names = table.names if (table := as_table(data)) else []
    for label, column in zip((ax.set_xlabel, ax.set_ylabel), columns[: len(names)], strict=False):
        label(names[column], parse_math=False)
    return ax
