"""Where data can lie: membership, weights, geometry and coordinates to sample in."""

from sm_ppl.supports.base import Support
from sm_ppl.supports.parse import parse_support
from sm_ppl.supports.real import Real

__all__ = ["Real", "Support", "parse_support"]
