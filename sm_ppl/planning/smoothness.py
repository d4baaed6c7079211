"""Following a density along lines between rows, to see that its derivatives tell the whole story."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import NoReturn

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError, Unscorable
from sm_ppl.estimation.terms import ModelTerm
from sm_ppl.tracing.fields import Nodes

_SEGMENTS = 512
_JUMP = 1e-4
"""The smallest jump that counts, as a share of the typical slope. It biases an estimate by about as much."""

_REACH = 0.25
"""How far past the data the density must go on, in spreads of the column."""

_NEAR_ROWS = 40
"""About how many rows should have a bend within reach, for its curvature to be compared with what they see of it."""

_FEW_IN_BEND = 3
_MAX_UNSEEN = 0.15
"""The curvature that may fall between the rows, as a share of what they see."""

_MAX_WRONG_SHARE = 0.2
"""The share of points where finite differences may disagree, as they do by chance near a steep place."""


class Smoothness:
    """Checks of a term's density in its continuous columns."""

    def __init__(self, term: ModelTerm) -> None:
        self.term, self.rng = term, np.random.default_rng(0)
        self.smooth = ~term.block.support.discrete(term.block.width)
        self.has_values = not term.block.summed and term.density.has_values
        self.counts = term.backend.numpy(term.sample.count) > 0
        x = term.backend.numpy(term.sample.x)
        self.x = np.broadcast_to(x, (-(-_SEGMENTS // len(x)), *x.shape))
        self.shift = (x[self.rng.integers(len(x), size=self.x.shape[:2])] - x) * self.smooth
        if isinstance(term.block, Nodes) and term.block.graph.count:
            # An edge's kink is where its ends meet, which may be far nearer than any other node's value.
            pairs = term.block.graph.repeated(len(x) // term.block.graph.size).pairs
            own, other = self.rng.permuted(self.rng.choice(pairs, len(x) // 2), axis=1).T
            self.shift[:, own] = 1.5 * (x[other] - x[own]) * self.smooth

    def check(self, point: np.ndarray) -> None:
        """Refuse wrong derivatives, a kink or a jump among the data, and angles without a period."""
        if not self.smooth.any():
            return
        self.check_period(point)
        self._require_derivatives(point)
        if self.term.objective.second_order and np.isfinite(self._kinks(point, self.x, self.shift)).any():
            self._refuse_kink()

    def check_far(self, point: np.ndarray) -> None:
        """Refuse a kink away from the data that the parameters move, since nothing draws it to its place."""
        if self.smooth.any() and self.term.objective.second_order:
            # From a row's mirror image to another row.
            start, shift = np.where(self.smooth, -self.x, self.x), 2 * self.x * self.smooth + self.shift
            here = self._kinks(point, start, shift)
            if np.isfinite(here).any():
                there = self._kinks(self.term.program.near(point, 2), start, shift)
                if (np.abs(here - there) > 1e-9).any():
                    self._refuse_kink()

    def check_reach(self, point: np.ndarray) -> None:
        """Refuse a density that ends just past the data, inside its declared support."""
        term, x = self.term, self.x[0][self.counts]
        weight = getattr(getattr(term.objective, "smooth", term.objective), "weight", None)
        if not self.smooth.any() or callable(weight):
            return  # The user's own weight may vanish on an edge that the support does not show.
        ends = np.stack([x.min(0), x.max(0)]) + np.outer([-_REACH, _REACH], term.scales.spread)
        chosen = self.rng.choice(np.flatnonzero(self.smooth), self.x.shape[:2])[..., None]
        moved = np.where(chosen == np.arange(x.shape[1]), ends[self.rng.integers(2, size=self.x.shape[:2])], self.x)
        if self.has_values:
            ended = ~(np.array([self.log_densities(point, rows) for rows in moved]) > -np.inf)
        else:
            ended = np.isnan(self._along(point, moved, self.shift, np.zeros(self.x.shape[:2]))[1])
        if (ended := ended & self._inside(moved)).any():
            raise ScoreMatchingError(
                f"{term.block.label} has no density at {moved[ended][0][:8]}, close to the data and inside its "
                f"declared support, {term.block.support}. Declare the true one with support=."
            )

    @np.errstate(all="ignore")
    def check_resolved(self, point: np.ndarray, weights: np.ndarray) -> None:
        """Refuse a bend so sharp that it falls between the rows, as a kink does. `weights` are the rows' own."""
        if not (self.smooth.any() and self.term.objective.second_order):
            return
        rows, start = self.counts.sum(), np.zeros(self.x.shape[:2])
        length = min(_NEAR_ROWS / rows, 0.2)
        (_, slope, curve), (_, end_slope, end_curve) = (
            self._along(point, self.x, self.shift, start + t) for t in (0, length)
        )
        lengths = np.square(self.shift / self.term.scales.spread).sum(-1)
        weights = weights * self.counts / np.maximum(lengths, 0.1)
        seen = np.nan_to_num(weights * (np.abs(curve) + np.abs(end_curve)) / 2, posinf=0)
        unseen = np.nan_to_num(weights * np.abs(end_slope - slope) / length, posinf=0) - seen
        # A bend that only these few rows fall in is not resolved either.
        others = np.argsort(-seen.sum(0))[_FEW_IN_BEND:]
        seen, unseen = seen[:, others], unseen[:, others]
        if unseen.sum() > max(_MAX_UNSEEN * seen.sum(), 3.5 * np.linalg.norm(unseen)):
            self._refuse_kink()

    def _refuse_kink(self) -> NoReturn:
        raise Unscorable(
            f"{self.term.block.label} has a kink or a jump in its log density, as from abs, relu, clamp or where, or a "
            "bend too sharp for its rows to show. Second derivatives miss it, so score matching would be wrong. Use "
            "the likelihood, as fit and sample_posterior do by default, or sm.Denoising, or a much smoother density. "
            "Declare a truncation with support=."
        )

    def check_period(self, point: np.ndarray) -> None:
        period = self.term.block.support.period(self.x.shape[-1])
        if period.any():
            turned, t = self.x + period * self.rng.integers(-1, 2, self.x.shape), np.zeros(self.x.shape[:2])
            if self.has_values:
                ours, theirs = (self.log_densities(point, x[0])[self.counts] for x in (self.x, turned))
                ours, theirs = ours - np.median(ours), theirs - np.median(ours)
            else:
                ours, theirs = (self._along(point, x, self.shift, t)[1][:, self.counts] for x in (self.x, turned))
            if (np.abs(ours - theirs) > 1e-5 * np.abs(ours).mean()).any():
                raise ScoreMatchingError(
                    f"{self.term.block.label} is circular, but its density changes when 2 pi is added to an "
                    "angle. Write it with the sines and cosines of angles in radians."
                )

    @np.errstate(all="ignore")
    def _require_derivatives(self, point: np.ndarray) -> None:
        t, step = self.rng.uniform(0.1, 0.9, self.x.shape[:2]), 1e-4
        a, b = (self._along(point, self.x, self.shift, each) for each in (t, t + step))
        rounding = 1e-14 * np.max(np.abs(self.x[0][:, self.smooth]) / self.term.scales.spread[self.smooth])
        sizes = np.abs(a[1:]) + np.abs(b[1:])
        allowed = (0.01 * step + rounding) * (sizes + 0.01 * sizes.mean((0, 1))) + 1e-7 * np.abs(a[:2])
        wrong = (self._residuals(a, b, step) > allowed)[: 1 + self.term.objective.second_order]
        if wrong.any(0)[:, self.counts].mean() > _MAX_WRONG_SHARE:
            raise Unscorable(
                f"{self.term.block.label} has derivatives that differ from finite differences. An operation in "
                "it is not smooth, or has wrong higher derivatives in the framework: detach or stop_gradient, "
                "rounding, a once-differentiable function, some Bessel functions. Use elementary operations."
            )

    @np.errstate(all="ignore")
    def _kinks(self, point: np.ndarray, start: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """Where each segment has a kink, or NaN. Halving leaves a jump as it is, and shrinks all else."""
        low, length = np.random.default_rng(0).uniform(0.02, 0.73, start.shape[:2]), 0.25
        a, b = (self._along(point, start, shift, t) for t in (low, low + length))
        slopes = np.abs(a[1][np.isfinite(a[1]) & (a[1] != 0)])
        least = _JUMP * (np.median(slopes) if len(slopes) else 1.0)

        def excess(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            return np.nan_to_num(self._residuals(a, b, length) / (least + 1e-6 * np.abs(a[:2]))).max(0)

        while length > 1e-12:
            suspect = (excess(a, b) > 1) & self.counts
            if not suspect.any():
                break
            length /= 2
            middle = self._along(point, start, shift, low + length)
            left = excess(a, middle) >= excess(middle, b)
            a, b, low = np.where(left, a, middle), np.where(left, middle, b), low + length * ~left
        if suspect.any():
            suspect &= self._regular(start + low[..., None] * shift)
        return np.where(suspect, low, np.nan)

    def _residuals(self, a: np.ndarray, b: np.ndarray, length: float) -> np.ndarray:
        """The trapezoid rule's errors for the change in the log density and in its slope."""
        errors = np.abs(b[:2] - a[:2] - length * (a[1:] + b[1:]) / 2)
        return errors * np.array([self.has_values, True])[:, None, None]

    def _inside(self, x: np.ndarray) -> np.ndarray:
        return self.term.block.support.contains(self.term.backend, x) & self.counts

    def _regular(self, x: np.ndarray) -> np.ndarray:
        """Whether points of chords project into the support, and smoothly, unlike a sphere's centre."""
        project, nudge = self.term.backend.on_numpy(self._project), 1e-8 * self.rng.normal(size=x.shape) * self.smooth
        here, there = (np.stack([project(rows) for rows in each]) for each in (x, x + nudge))
        return self._inside(here) & (np.abs(there - here).max(-1) <= 1000 * np.abs(nudge).max(-1))

    def _project(self, x: Array) -> Array:
        """Bring a point of a chord back on to a curved support."""
        density = self.term.frozen(None, self.term.sample)
        density, own = (density, x) if self.smooth.all() else density.restrict(x, self.smooth)
        return density.embed(density.support.chart(density.backend, own, density.backend.xp.zeros_like(own)))

    @cached_property
    def log_densities(self) -> Function:
        """Of a point and a matrix of rows."""
        term, backend = self.term, self.term.backend
        return backend.on_numpy(backend.compile(lambda point, x: term.block.log_density(term.program.at(point))(x)))

    @cached_property
    def _along(self) -> Function:
        """The log density and its first two derivatives in t, at ``start + t shift``."""
        term, backend, xp = self.term, self.term.backend, self.term.backend.xp

        def derivatives(point: Array, *lines: Array) -> Array:
            log_density = term.block.log_density(term.program.at(point))

            def one(start: Array, shift: Array, t: Array) -> Array:
                both = backend.value_and_grad(lambda s: log_density(self._project(start + s[:, None] * shift)))
                (value, slope), pull = backend.vjp(both, t)
                return xp.stack([value + 0 * t, slope, pull((xp.zeros_like(value), xp.ones_like(t)))])

            return xp.permute_dims(backend.vmap(one)(*lines), (1, 0, 2))

        return backend.on_numpy(backend.compile(derivatives))


@np.errstate(all="ignore")
def require_gradient(value_and_grad: Function, points: Sequence[np.ndarray], label: str) -> None:
    """A loss can be right while its gradient is not. One good point will do, as others may be lost in rounding."""
    direction = np.random.default_rng(0).normal(size=len(points[0]))
    for point, step in product(points, (1e-5, 1e-8, 1e-11)):
        value, gradient = value_and_grad(point)
        ahead, behind = (value_and_grad(point + sign * step * direction)[0] for sign in (1, -1))
        error = abs((ahead - behind) / (2 * step) - gradient @ direction)
        if not error > 1e-3 * np.linalg.norm(gradient * direction) + 1e-15 * abs(value) / step:
            return
    raise ScoreMatchingError(
        f"{label}: the loss has a gradient that differs from finite differences. An operation in the model is "
        "not smooth or has wrong higher derivatives in the framework, as torch's InstanceNorm and detach do. "
        "Use elementary operations."
    )
