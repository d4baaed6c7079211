"""How the library refuses and warns."""

import warnings
from importlib.util import find_spec
from numbers import Integral


class ScoreMatchingError(ValueError):
    """A call was refused. The message names the site, the cause and the remedy."""


class ScoreMatchingWarning(UserWarning):
    """A result is right but weak."""


def warn(message: str) -> None:
    warnings.warn(message, ScoreMatchingWarning, stacklevel=3)


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise ImportError(f"sm_ppl.{extra} needs the '{extra}' extra: pip install 'sm_ppl[{extra}]'")


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ScoreMatchingError(f"{name}={value!r} is not valid: pass an integer of at least {least}.")


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ScoreMatchingError(f"{name}={value!r} is not valid here: choose from {listed(choices)}.")


def listed(names: "tuple[object, ...] | list[str]") -> str:
    return ", ".join(map(repr, names)) or "none"
