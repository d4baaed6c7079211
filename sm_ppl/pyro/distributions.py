"""Unnormalized distributions for Pyro."""

from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.runtime import _PYRO_STACK

from sm_ppl.backends.torch import Torch
from sm_ppl.densities.censored import CensoredBase
from sm_ppl.densities.field import MarkovFieldBase
from sm_ppl.densities.unnormalized import ExponentialFamilyBase, UnnormalizedBase
from sm_ppl.supports.parse import as_constraint


class Unnormalized(UnnormalizedBase, TorchDistribution):
    __doc__ = UnnormalizedBase.__doc__
    backend = Torch()
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def _initialize(self, batch_shape: tuple[int, ...], event_shape: tuple[int, ...]) -> None:
        TorchDistribution.__init__(self, torch.Size(batch_shape), torch.Size(event_shape), validate_args=False)

    def _is_starting(self) -> bool:
        return any(isinstance(handler, InitMessenger | BlockMessenger) for handler in _PYRO_STACK)

    @property
    def support(self) -> Any:
        declared = as_constraint(constraints, self.declared_support)
        return constraints.independent(declared, max(self.event_dim - declared.event_dim, 0))


class Censored(CensoredBase, TorchDistribution):
    __doc__ = CensoredBase.__doc__
    backend = Torch()
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def _initialize(self, batch_shape: tuple[int, ...]) -> None:
        TorchDistribution.__init__(self, torch.Size(batch_shape), validate_args=False)


class ExponentialFamily(ExponentialFamilyBase, Unnormalized):
    __doc__ = ExponentialFamilyBase.__doc__


class MarkovField(MarkovFieldBase, Unnormalized):
    __doc__ = MarkovFieldBase.__doc__
