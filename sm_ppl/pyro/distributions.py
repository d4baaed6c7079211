"""Unnormalized distributions for Pyro."""

from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints

from sm_ppl.models.unnormalized import ExponentialFamilyBase, UnnormalizedBase


class Unnormalized(UnnormalizedBase, TorchDistribution):
    __doc__ = UnnormalizedBase.__doc__
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def _initialize(self, event_shape: tuple[int, ...]) -> None:
        TorchDistribution.__init__(self, torch.Size(), torch.Size(event_shape), validate_args=False)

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
