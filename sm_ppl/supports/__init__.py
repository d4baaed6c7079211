"""Where data can lie: membership, weights, geometry or neighbours, and coordinates to sample in."""

from sm_ppl.supports.base import Continuous, Scales, Support
from sm_ppl.supports.box import Box
from sm_ppl.supports.circular import Circular
from sm_ppl.supports.integers import Integers, Spins
from sm_ppl.supports.parse import parse_support
from sm_ppl.supports.product import Product
from sm_ppl.supports.real import Real
from sm_ppl.supports.region import Region
from sm_ppl.supports.simplex import Simplex
from sm_ppl.supports.sphere import Sphere

__all__ = [
    "Box",
    "Circular",
    "Continuous",
    "Integers",
    "Product",
    "Real",
    "Region",
    "Scales",
    "Simplex",
    "Sphere",
    "Spins",
    "Support",
    "parse_support",
]
