"""Unnormalized distributions for NumPyro."""

from typing import Any, ClassVar

from numpyro.distributions import Distribution, constraints
from numpyro.handlers import block
from numpyro.primitives import _PYRO_STACK

from sm_ppl.models.unnormalized import ExponentialFamilyBase, UnnormalizedBase


class Unnormalized(UnnormalizedBase, Distribution):
    __doc__ = UnnormalizedBase.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {}
    pytree_aux_fields = ("log_density", "declared_support")

    def _initialize(self, event_shape: tuple[int, ...]) -> None:
        Distribution.__init__(self, (), event_shape, validate_args=False)

    def _is_setting_up(self) -> bool:
        # An autoguide's set-up differentiates log_prob as NUTS does, but under a block handler.
        return any(isinstance(handler, block) for handler in _PYRO_STACK)

    @property
    def support(self) -> Any:
        declared = (
            self.declared_support
            if isinstance(self.declared_support, constraints.Constraint)
            else constraints.real
        )
        return constraints.independent(declared, max(self.event_dim - declared.event_dim, 0))


class ExponentialFamily(ExponentialFamilyBase, Unnormalized):
    __doc__ = ExponentialFamilyBase.__doc__
