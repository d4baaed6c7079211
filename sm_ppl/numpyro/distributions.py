"""Unnormalized distributions for NumPyro."""

from typing import Any, ClassVar

from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.handlers import block
from numpyro.primitives import _PYRO_STACK

from sm_ppl.backends.jax import Jax
from sm_ppl.densities.censored import CensoredBase
from sm_ppl.densities.field import MarkovFieldBase
from sm_ppl.densities.unnormalized import ExponentialFamilyBase, UnnormalizedBase
from sm_ppl.supports.parse import as_constraint


class _Bounded(constraints.ParameterFreeConstraint):
    """A constraint in the form that ``MixtureSameFamily`` accepts. The library reads its bounds itself."""

    def __init__(self, constraint: Any) -> None:
        self.constraint = constraint

    @property
    def is_discrete(self) -> bool:
        return self.constraint.is_discrete

    def __call__(self, value: Any) -> Any:
        return self.constraint(value)

    def feasible_like(self, prototype: Any) -> Any:
        return self.constraint.feasible_like(prototype)


biject_to.register(_Bounded, lambda bounded: biject_to(bounded.constraint))


def _is_setting_up(_: Any) -> bool:
    # An autoguide's set-up differentiates log_prob as NUTS does, but under a block handler.
    return any(isinstance(handler, block) for handler in _PYRO_STACK)


class Unnormalized(UnnormalizedBase, Distribution):
    __doc__ = UnnormalizedBase.__doc__
    backend = Jax()
    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_aux_fields = ("log_density", "declared_support", "identity", "own_shape")
    _is_setting_up = _is_setting_up

    def _initialize(self, batch_shape: tuple[int, ...], event_shape: tuple[int, ...]) -> None:
        Distribution.__init__(self, batch_shape, event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        own = as_constraint(constraints, self.declared_support)
        if not (isinstance(own, constraints.ParameterFreeConstraint) or own.event_dim):
            own = _Bounded(own)
        return constraints.independent(own, self.event_dim - own.event_dim) if self.event_dim > own.event_dim else own


class Censored(CensoredBase, Distribution):
    __doc__ = CensoredBase.__doc__
    backend = Jax()
    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_data_fields = ("base_dist", "low", "high")
    _is_setting_up = _is_setting_up

    def _initialize(self, batch_shape: tuple[int, ...]) -> None:
        Distribution.__init__(self, batch_shape, validate_args=False)


class ExponentialFamily(ExponentialFamilyBase, Unnormalized):
    __doc__ = ExponentialFamilyBase.__doc__


class MarkovField(MarkovFieldBase, Unnormalized):
    __doc__ = MarkovFieldBase.__doc__
