"""How the library refuses and warns."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from inspect import currentframe
from itertools import takewhile
from numbers import Integral
from traceback import walk_stack
from typing import Any

MAX_OUTPUT = 250_000_000
"""The most numbers that one call returns: 2 GB."""

THIN = "Thin the posterior first, as in idata.isel(draw=slice(None, None, 10))"


class ScoreMatchingError(ValueError):
    """A call was refused. The message names the site, the cause and the remedy."""


class ModelError(ScoreMatchingError):
    """The user's own code failed: a model, one of its log densities, a guide or a network.

    The exception that it raised is ``__cause__``.
    """


class Unscorable(ScoreMatchingError):
    """Score matching does not apply to a density, though the likelihood may."""


class Unreachable(ScoreMatchingError):
    """The likelihood cannot be had, though score matching may apply."""

    def __init__(self, label: str, reason: str, remedy: str = "") -> None:
        super().__init__(label, reason, remedy)
        self.label, self.reason, self.remedy = label, reason, remedy

    def __str__(self) -> str:
        return f"{self.label} has no usable likelihood, because {self.reason}. {self.remedy}".strip()


class Uncalibrated(ScoreMatchingError):
    """The loss cannot say how far off its minimum is.

    Attributes
    ----------
    temperature : float or None
        A multiple of the loss that suits the parameters whose estimates are finite.
    """

    def __init__(self, message: str, temperature: float | None = None) -> None:
        super().__init__(message)
        self.temperature = temperature


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a verb. In an interactive session this exception is ``sys.last_value``.

    Attributes
    ----------
    partial : object
        The work so far: from `fit` a dict to pass as ``init=``, or a `Fit` if it was training a network, and
        from a sampler ArviZ data. It is None if there was nothing yet.
    """

    def __init__(self, partial: Any = None) -> None:
        super().__init__("The work so far is in this exception's `partial` attribute.")
        self.partial = partial


class ScoreMatchingWarning(UserWarning):
    """A result is right but weak."""


@contextmanager
def recovering(gather: Callable[[Any], Any]) -> Iterator[None]:
    """Turn Ctrl-C into `Interrupted`. `gather` makes the work so far from what inner code has recovered."""
    try:
        yield
    except KeyboardInterrupt as stop:
        raise Interrupted(gather(getattr(stop, "partial", None))) from None


def warn(message: str) -> None:
    """Warn at the line that called the library."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    inside = takewhile(lambda module: module.startswith(("sm_ppl.", "contextlib")), modules)
    warnings.warn(message, ScoreMatchingWarning, stacklevel=1 + len(list(inside)))


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise ImportError(f"sm_ppl.{extra} needs the '{extra}' extra: pip install 'sm_ppl[{extra}]'")


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ScoreMatchingError(f"{name}={value!r} is not valid: pass an integer of at least {least}.")


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ScoreMatchingError(f"{name}={value!r} is not valid here: choose from {listed(choices)}.")


def require_missing(missing: str) -> None:
    require_choice("missing", missing, ("raise", "marginalize"))


def require_known(option: str, names: Iterable[str], known: list[str]) -> None:
    unknown = [name for name in names if name not in known]
    if unknown:
        raise ScoreMatchingError(f"{option}= names {listed(unknown)}, but the choices are {listed(known)}.")


def listed(names: "tuple[object, ...] | list[str]") -> str:
    return ", ".join(map(repr, names)) or "none"


def require_room(size: int, remedy: str) -> None:
    if size > MAX_OUTPUT:
        raise ScoreMatchingError(f"The result would hold {size:,} numbers, past the limit of {MAX_OUTPUT:,}. {remedy}")
