"""The result of `fit_graph`."""

from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from sm_ppl.results.plots import axes_or_new

_COLOURS = {"attraction": "C0", "repulsion": "C3", "no sign": "0.4"}


@dataclass(frozen=True, repr=False, eq=False)
class Graph:
    """A path of sparse graphs, and the one that was selected.

    Attributes
    ----------
    penalties : ndarray
    interactions : ndarray, shape (penalties, d, d)
        In the data's units. They are K for the Gaussian and power families; the couplings, with the fields on the
        diagonal, for ``"ising"``; and the couplings alone for ``"ordinal"`` and ``"mixed"``, where a step between
        ordered levels that occur is one. A pair with an angle or unordered categories has its couplings' norm.
    criterion : ndarray
        For each penalty the extended BIC or the cross-validated loss, infinite where it was not worth finding.
    selected : int
        The index of the chosen penalty.
    refitted : ndarray, shape (d, d)
        The interactions of the selected graph, fitted again with no penalty.
    names : list
        The columns' names, or their numbers.
    """

    penalties: np.ndarray
    interactions: np.ndarray
    criterion: np.ndarray
    selected: int
    refitted: np.ndarray
    names: list[Any]
    _strengths: np.ndarray
    _scale: np.ndarray
    _signed: np.ndarray

    @property
    def edges(self) -> list[tuple[int, int]]:
        """The selected pairs of column indices i < j."""
        return [(i, j) for i, j in np.argwhere(np.triu(self.interactions[self.selected], 1)).tolist()]

    def edge_table(self) -> pd.DataFrame:
        """List the selected edges, strongest first.

        Returns
        -------
        pandas.DataFrame
            ``interaction`` is the refitted entry. ``strength`` is free of units and positive for attraction: the
            partial correlation for a Gaussian. An edge to an angle or to unordered categories has no sign.
        """
        rows = [(self.names[i], self.names[j], self.refitted[i, j], self._strengths[i, j]) for i, j in self.edges]
        table = pd.DataFrame(rows, columns=["source", "target", "interaction", "strength"])
        return table.sort_values("strength", key=abs, ascending=False, ignore_index=True)

    def to_networkx(self) -> nx.Graph:
        """Make a graph with a node for each column.

        Returns
        -------
        networkx.Graph
            Its edges have the attributes of `edge_table`.
        """
        graph = nx.empty_graph(self.names)
        for source, target, interaction, strength in self.edge_table().itertuples(index=False):
            graph.add_edge(source, target, interaction=interaction, strength=strength)
        return graph

    def plot_path(self, ax: Any = None) -> Any:
        """Draw the standardized interactions against the penalty, with the selected edges in colour.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.axes.Axes
        """
        ax, order, (i, j) = axes_or_new(ax), np.argsort(self.penalties), np.triu_indices(len(self.names), 1)
        paths = self.interactions[:, i, j][order] * self._scale[i] * self._scale[j]
        chosen, shown = self.interactions[self.selected, i, j] != 0, np.argsort(-np.abs(paths).sum(0))[:1000]
        for pair in shown[::-1]:
            ax.plot(self.penalties[order], paths[:, pair], color="C0" if chosen[pair] else "0.8", linewidth=1)
        ax.axvline(self.penalties[self.selected], color="black", linestyle=":")
        ax.set(xlabel="penalty", ylabel="standardized interaction")
        return ax

    def plot_graph(self, ax: Any = None) -> Any:
        """Draw the selected graph on a circle: blue for attraction, red for repulsion, grey for no sign.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.axes.Axes
        """
        ax, angles = axes_or_new(ax), np.linspace(0, 2 * np.pi, len(self.names), endpoint=False)
        places = np.c_[np.sin(angles), np.cos(angles)]
        widest = max((abs(self._strengths[edge]) for edge in self.edges), default=1)
        kinds = {}
        for edge in sorted(self.edges, key=lambda edge: abs(self._strengths[edge])):
            strength = self._strengths[edge] / widest
            kind = "no sign" if not self._signed[list(edge)].all() else "attraction" if strength > 0 else "repulsion"
            (kinds[kind],) = ax.plot(*places[list(edge)].T, color=_COLOURS[kind], linewidth=0.3 + 4 * abs(strength))
        ax.legend(kinds.values(), kinds, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False)
        ax.scatter(*places.T, s=25, color="black", zorder=3)
        for name, (x, y) in zip(self.names, 1.07 * places, strict=True):
            side = "left" if x > 0.01 else "right" if x < -0.01 else "center"
            ax.text(x, y, str(name), ha=side, va="center", parse_math=False, size=min(9, 3 + 150 / len(places)))
        ax.set(aspect=1, xlim=(-1.5, 1.5), ylim=(-1.2, 1.2))
        ax.axis("off")
        return ax

    def __repr__(self) -> str:
        title = (
            f"{len(self.edges)} edges among {len(self.names)} columns, at penalty {self.penalties[self.selected]:.4g}"
        )
        return (
            f"{title}\n{self.edge_table().to_string(float_format='{:.4g}'.format, max_rows=40)}"
            if self.edges
            else title
        )
