"""From the hosts' constraints to supports."""

from typing import Any

from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports.base import Support
from sm_ppl.supports.real import Real


def parse_support(constraint: Any, event_shape: tuple[int, ...]) -> Support:
    if isinstance(constraint, Support):
        return constraint
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    if constraint is None or type(constraint).__name__ == "_Real":
        return Real()
    raise ScoreMatchingError(f"the support {constraint} is not handled. Only real-valued data is.")
