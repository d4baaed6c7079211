"""`isinstance` for the hosts' classes, which shared code cannot import. Both hosts export the same names."""

import sys
from functools import lru_cache
from typing import Any

_DISTRIBUTIONS = (
    "torch.distributions",
    "pyro.distributions",
    "pyro.distributions.torch_distribution",
    "numpyro.distributions",
)
_CONSTRAINTS = (
    "torch.distributions.constraints",
    "pyro.distributions.constraints",
    "numpyro.distributions.constraints",
)


def is_distribution(distribution: Any, *names: str, keeping: str = "") -> bool:
    """Whether it is of a class that a host exports under one of `names`, and does not override `keeping`."""
    return _is_subclass(type(distribution), names, keeping)  # type: ignore[arg-type]


def is_constraint(constraint: Any, name: str) -> bool:
    """Whether it is of the kind of a host's ``constraints.<name>``, on any number of axes."""
    return isinstance(elementary(constraint), tuple(map(type, _exported(_CONSTRAINTS, (name,)))))


def elementary(constraint: Any) -> Any:
    """The constraint under any ``independent`` and mixtures."""
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraint


@lru_cache(maxsize=1024)
def _is_subclass(kind: type, names: tuple[str, ...], keeping: str) -> bool:
    bases = [base for base in _exported(_DISTRIBUTIONS, names) if isinstance(base, type) and issubclass(kind, base)]
    return any(getattr(kind, keeping, None) is getattr(base, keeping, None) for base in bases)


def _exported(modules: tuple[str, ...], names: tuple[str, ...]) -> list[Any]:
    loaded = [vars(sys.modules[module]) for module in modules if module in sys.modules]
    return [module[name] for module in loaded for name in names if name in module]
