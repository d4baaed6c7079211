"""Unnormalized distributions for NumPyro."""

from typing import Any, ClassVar

from numpyro.distributions import Distribution, constraints
from numpyro.handlers import block
from numpyro.primitives import _PYRO_STACK

from sm_ppl import families
from sm_ppl.backends.jax import Jax
from sm_ppl.densities.unnormalized import ExponentialFamilyBase, UnnormalizedBase


class Unnormalized(UnnormalizedBase, Distribution):
    __doc__ = UnnormalizedBase.__doc__
    backend = Jax()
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
            self.declared_support if isinstance(self.declared_support, constraints.Constraint) else constraints.real
        )
        return constraints.independent(declared, max(self.event_dim - declared.event_dim, 0))


class ExponentialFamily(ExponentialFamilyBase, Unnormalized):
    __doc__ = ExponentialFamilyBase.__doc__


def _bind(family: type) -> Any:
    return type(family.__name__, (family, ExponentialFamily), {"__doc__": family.__doc__, "__module__": __name__})


Bingham = _bind(families.Bingham)
ConwayMaxwellPoisson = _bind(families.ConwayMaxwellPoisson)
FisherBingham = _bind(families.FisherBingham)
Ising = _bind(families.Ising)
PairwisePower = _bind(families.PairwisePower)
PolynomialInteraction = _bind(families.PolynomialInteraction)
Potts = _bind(families.Potts)
TorusGraph = _bind(families.TorusGraph)
TruncatedMultivariateNormal = _bind(families.TruncatedMultivariateNormal)
VonMisesFisher = _bind(families.VonMisesFisher)
