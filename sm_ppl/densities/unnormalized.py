"""The part of the unnormalized distributions that both hosts share."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, NoReturn

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.errors import ScoreMatchingError

_PERMITTED = ContextVar("sm_ppl_permitted", default=False)


@contextmanager
def permitted(allowed: bool = True) -> Iterator[None]:
    """Let ``log_prob`` give the unnormalized density, which wrappers such as masks need."""
    token = _PERMITTED.set(allowed)
    try:
        yield
    finally:
        _PERMITTED.reset(token)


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
    """

    backend: ClassVar[Backend]
    # A network sets these: whether more than its derivatives is known, and its log density at each row's sigma.
    has_values = True
    at_noise: Function | None = None

    def __init__(self, log_density: Function, *, support: Any = None, event_shape: Any = ()) -> None:
        if not callable(log_density):
            raise ScoreMatchingError("log_density must be a function of the data, such as lambda y: -y**2.")
        self.log_density = log_density
        self.declared_support = support
        self._initialize(tuple(map(int, np.atleast_1d(event_shape))))

    def _initialize(self, event_shape: tuple[int, ...]) -> None:
        raise NotImplementedError

    def _is_setting_up(self) -> bool:
        """Whether the host is only looking for a guide's starting point."""
        return False

    def log_prob(self, value: Array, *_: Any) -> Array:
        if not (_PERMITTED.get() or self._is_setting_up()):
            raise ScoreMatchingError(
                "An Unnormalized site has no log_prob, so ordinary inference on it would be wrong. Use "
                "sm.score_matched(model, *args) in place of the model, or sm.sample_posterior, sm.fit or "
                "sm.ScoreMatchingLoss. The unnormalized value is log_density(x)."
            )
        result = self.log_density(value)
        rows = tuple(value.shape[: value.ndim - len(self.event_shape)])  # type: ignore[attr-defined]
        shape = tuple(getattr(result, "shape", ()))
        if shape != rows and _PERMITTED.get():
            raise ScoreMatchingError(
                f"log_density gave shape {shape} for data of shape {tuple(value.shape)}, but must give one "
                f"value for each row: shape {rows}. Do not sum over rows, and set event_shape to the shape "
                "of one row."
            )
        return result

    def sample(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ScoreMatchingError(
            "An Unnormalized site cannot be drawn directly. Give it data with obs=, and draw from it with "
            "sm.sample or sm.sample_predictive."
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
        super().__init__(self._own_density, support=support, event_shape=event_shape)

    def _own_density(self, x: Array) -> Array:
        return self.log_density_at(x, self.natural)

    def log_density_at(self, x: Array, natural: Array) -> Array:
        """The unnormalized log density of `x` under other natural parameters."""
        statistics = self.statistics(x)
        if statistics.shape[-1:] != natural.shape[-1:]:
            raise ScoreMatchingError(
                f"statistics gave shape {tuple(statistics.shape)}, but natural has shape {tuple(natural.shape)}. "
                "Both must be arrays with one entry for each statistic on their last axis."
            )
        linear = statistics @ natural if natural.ndim == 1 else (statistics * natural).sum(-1)
        return linear if self.log_base is None else linear + self.log_base(x)
