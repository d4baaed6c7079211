"""The part of the unnormalized distributions that both hosts share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.densities.pairwise import Pairwise
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports import parse_support
from sm_ppl.supports.frames import Ends
from sm_ppl.supports.parse import is_interval


@dataclass
class Known:
    """What the library has found of an unnormalized distribution that a host's wrapper is about to call.

    Attributes
    ----------
    log_mass : array or None
        Its log normalizer.
    drawn : array or None
        A draw from it, for each entry of its batch.
    inflated : bool
        Whether the wrapper has an atom at zero.
    inputs : list
        Receives the values that ``log_prob`` is given.
    """

    log_mass: Array = None
    drawn: Array = None
    inflated: bool = False
    inputs: list[Array] = field(default_factory=list)


class NotDrawable(ScoreMatchingError, NotImplementedError):
    """NumPyro's ways to start a chain turn to another on the second kind of error."""


_KNOWN: ContextVar[Mapping[object, Known] | None] = ContextVar("sm_ppl_known", default=None)


@contextmanager
def permitted(known: Mapping[object, Known] | None) -> Iterator[None]:
    """Unless `known` is None, let ``log_prob`` answer. Its keys are the distributions' `identity`."""
    token = _KNOWN.set(known)
    try:
        yield
    finally:
        _KNOWN.reset(token)


def admitted(kind: str, site: Any, value: Array) -> Array:
    """The value for ``log_prob`` to answer at, if it may answer."""
    if _KNOWN.get() is not None:
        return value
    if not site._is_setting_up():
        raise ScoreMatchingError(
            f"{kind} site has no log_prob, so ordinary inference on it would be wrong. Use "
            "sm.score_matched(model, *args) in place of the model, or sm.sample_posterior, sm.fit or "
            "sm.ScoreMatchingLoss. The unnormalized value is log_density(x)."
        )
    # The host needs only a finite gradient, which any value of the column gives in place of a gap.
    xp = site.backend.xp
    rows = tuple(range(xp.ndim(value) - len(site.event_shape)))
    return xp.where(xp.isnan(value), xp.nanmax(value, axis=rows), value)


class UnnormalizedBase:
    """A distribution known up to a constant.

    Ordinary inference on it would be wrong, so ``log_prob`` raises. Fit a model that contains it with
    `fit`, `sample_posterior`, `ScoreMatchingLoss` or `score_matched`.

    Parameters
    ----------
    log_density : callable
        Maps values of shape ``(*batch, *event_shape)`` to log densities of shape ``batch``. It may close
        over latent values and covariates.
    support : constraint or list of constraints, optional
        Where the data lies. The default is the real line. A list has a constraint for each column.
    event_shape : tuple of int, optional
        The shape of one row.
    batch_shape : tuple of int, optional
        That of the parameters which `log_density` closes over, where the host has to know it: ``(k,)`` for the k
        components of a ``MixtureSameFamily``.
    """

    backend: ClassVar[Backend]
    batch_shape: Any
    event_shape: Any
    # A network sets these: whether more than its derivatives is known, and its log density at each row's sigma.
    has_values = True
    at_noise: Function | None = None

    examples: np.ndarray | None = None  # Flat rows that are typical of it, where a prior has any.
    cells: Array = None  # A mask for single entries of its rows.

    def __init__(
        self, log_density: Function, *, support: Any = None, event_shape: Any = (), batch_shape: Any = ()
    ) -> None:
        if not callable(log_density):
            raise ScoreMatchingError("log_density must be a function of the data, such as lambda y: -y**2.")
        self.log_density, self.declared_support = log_density, support
        # Copies that a plate or a wrapper expands keep these two.
        self.identity, self.own_shape = object(), tuple(map(int, np.atleast_1d(batch_shape)))
        self._initialize(self.own_shape, tuple(map(int, np.atleast_1d(event_shape))))

    def _initialize(self, batch_shape: tuple[int, ...], event_shape: tuple[int, ...]) -> None:
        raise NotImplementedError

    def _is_setting_up(self) -> bool:
        """Whether the host is only looking for a guide's starting point."""
        return False

    def _is_starting(self) -> bool:
        """Whether the host wants a draw only to learn its shape, or to start from."""
        return False

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        new = copy(self)
        new._initialize(np.broadcast_shapes(tuple(batch_shape), tuple(self.batch_shape)), tuple(self.event_shape))
        return new

    def mask(self, mask: Any) -> Any:
        """Leave out rows or, with a mask of the data's own shape, mark single entries as missing."""
        shape, event = tuple(getattr(mask, "shape", ())), tuple(self.event_shape)
        rows = len(shape) - len(event)
        if not (event and rows > 0 and shape[rows:] == event and len(self.batch_shape) <= rows):
            return super().mask(mask)  # type: ignore[misc]
        return self._with_cells(mask)

    def _with_cells(self, mask: Any) -> Any:
        new = copy(self)
        new.cells = self.backend.array(mask) if self.cells is None else self.cells & self.backend.array(mask)
        return new

    def log_prob(self, value: Array, *_: Any) -> Array:
        value = admitted("An Unnormalized", self, value)
        known = (_KNOWN.get() or {}).get(self.identity)
        if known is None:
            return self.log_density(value)
        known.inputs.append(value)
        result = self._checked(value) if known.log_mass is None else self._normalized(value, known)
        return self.backend.xp.broadcast_to(result, np.broadcast_shapes(result.shape, tuple(self.batch_shape)))

    def sample(self, *args: Any, **kwargs: Any) -> Array:
        extra = kwargs.get("sample_shape", args[-1] if args and isinstance(args[-1], tuple) else ())
        shape, known = (*extra, *self.batch_shape, *self.event_shape), (_KNOWN.get() or {}).get(self.identity)
        if known and known.drawn is not None and tuple(known.drawn.shape) == shape:
            return known.drawn
        if known:
            raise NotDrawable(
                "Its wrapper draws in another order than the rows'. Give its weights the rows' full shape."
            )
        if self._is_starting():
            event, backend = tuple(self.event_shape), self.backend
            point = parse_support(backend, self.declared_support, event).typical(backend, prod(event))
            point = point if self.examples is None else self.examples[0]
            return backend.array(np.broadcast_to(point.reshape(event), shape))
        raise NotDrawable(
            "An Unnormalized site cannot be drawn directly. Give it data with obs=, and draw from it with "
            "sm.sample or sm.sample_predictive."
        )

    def _checked(self, value: Array) -> Array:
        result = self.log_density(value)
        given = tuple(value.shape[: value.ndim - len(self.event_shape)])
        rows = np.broadcast_shapes(given, self.own_shape)
        if (shape := tuple(getattr(result, "shape", ()))) not in (given, rows):
            raise ScoreMatchingError(
                f"log_density gave shape {shape} for data of shape {tuple(value.shape)}, but must give one "
                f"value for each row: shape {rows}. Do not sum over rows, set event_shape to the shape "
                "of one row and, for a mixture's components, batch_shape to their number."
            )
        return result

    def _normalized(self, value: Array, known: Known) -> Array:
        """A wrapper may ask about values that only its other parts have mass at."""
        xp = self.backend.xp
        if not is_interval(self.declared_support) or (self.declared_support is None and not known.inflated):
            return self._checked(value) - known.log_mass
        ends = Ends.of(self.backend, self.declared_support)
        inside = (value >= ends.lower_bound) & (value <= ends.upper_bound)
        if known.inflated and not ends.is_discrete:  # The hosts would add a density to the atom's probability.
            inside = inside & (value != 0)
        result = self._checked(xp.where(inside, value, ends.interior(xp))) - known.log_mass
        return xp.where(
            xp.all(inside.reshape((*inside.shape[: inside.ndim - len(self.event_shape)], -1)), axis=-1), result, -np.inf
        )


class ExponentialFamilyBase(UnnormalizedBase):
    """The density ``exp((statistics(x) * natural).sum(-1) + log_base(x))``, up to a constant.

    Where all rows share `natural` the data is reduced once, so that the cost of a step of an optimizer or
    sampler does not depend on the number of rows.

    Parameters
    ----------
    statistics : callable
        Maps values of shape ``(*batch, *event_shape)`` to shape ``(*batch, k)``.
    natural : array
        The natural parameters: shape ``(k,)``, or ``(*batch, k)`` with covariates.
    log_base : callable, optional
        The log of the base measure, batched like ``log_prob``.
    support : constraint or list of constraints, optional
        Where the data lies. The default is the real line. A list has a constraint for each column.
    event_shape : tuple of int, optional
        The shape of one row.
    """

    _pairwise: Pairwise | None = None

    def __init__(
        self,
        statistics: Function,
        natural: Array,
        *,
        log_base: Function | None = None,
        support: Any = None,
        event_shape: Any = (),
    ) -> None:
        self.statistics, self.log_base = statistics, log_base
        self.natural = self.backend.floating(self.backend.array(natural))
        super().__init__(
            self._own_density, support=support, event_shape=event_shape, batch_shape=self.natural.shape[:-1]
        )

    @property
    def pairwise(self) -> Pairwise | None:
        """The structure of a ready-made family, which a user's subclass may not have kept."""
        return self._pairwise if type(self).__module__.startswith("sm_ppl.") else None

    def _own_density(self, x: Array) -> Array:
        return self.log_density_at(x, self.natural)

    def log_density_at(self, x: Array, natural: Array) -> Array:
        """The unnormalized log density of `x` under other natural parameters."""
        if self.pairwise and natural.ndim == 1 and x.shape[-1:] == self.pairwise.places.shape[1:]:
            return self.pairwise.log_density(self.backend.xp, natural, self.backend.floating(x))
        statistics = self.statistics(x)
        if statistics.shape[-1:] != natural.shape[-1:]:
            raise ScoreMatchingError(
                f"statistics gave shape {tuple(statistics.shape)}, but natural has shape {tuple(natural.shape)}. "
                "Both must be arrays with one entry for each statistic on their last axis."
            )
        linear = statistics @ natural if natural.ndim == 1 else (statistics * natural).sum(-1)
        return linear if self.log_base is None else linear + self.log_base(x)
