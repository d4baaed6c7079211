"""Telling a failure of the user's code from a bug of the library, and saying where it was."""

import linecache
import re
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from types import FrameType

from sm_ppl.data.arguments import Arguments
from sm_ppl.data.tables import as_numbers, not_numeric
from sm_ppl.errors import ModelError, ScoreMatchingError
from sm_ppl.shortcuts import Failed

_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen", "<eval_with_key")

_RUNS_USER_CODE = re.compile(
    "|".join(
        [
            r".*:(Arguments\.call|Site\.permitting|Region\.evaluate|Potential\.__call__\.<locals>\.log_density)$",
            r"sm_ppl\.(families\.|densities\.(unnormalized|architectures|field))",
            r"sm_ppl\.pyro\.host:.*find_late_params",
            r"sm_ppl\.backends.*:(open_module|\w+\.evaluate$|\w+\.vjp)",
        ]
    )
)
"""The library's code that runs a model, a log density, a network or their derivatives, as ``module:function``."""

_PASSES_THROUGH = re.compile(r"sm_ppl\.(backends|pyro\.host|numpyro\.host)|.*:Site\.<lambda>")
"""The library's code that stands between any code and its framework, and so says nothing of whose it is."""


@contextmanager
def explaining(what: str | None = None, arguments: Arguments | None = None) -> Iterator[None]:
    """Raise a failure of the user's code as a `ModelError`, and say of a refusal `what` it is about."""
    try:
        yield
    except ScoreMatchingError as error:
        if what:
            error.args = (f"{what}: {error}",)
        raise
    except Exception as error:
        frames = list(walk_tb(error.__traceback__))
        if isinstance(error, Failed | MemoryError) or not _is_users([frame for frame, _ in frames]):
            raise
        # JAX's messages go on for paragraphs, which stay with the cause.
        message = re.split("\n\n|\nThe error occurred while", str(error).strip())[0]
        lines = [f"{what or 'The model'} raised {type(error).__name__}: {message}"]
        for frame, number in [each for each in frames if _is_user_file(each[0])][-1:]:
            path = frame.f_code.co_filename
            lines.append(f'  File "{path}", line {number}: {linecache.getline(path, number).strip()}')
        raise ModelError("\n".join([*lines, *_hints(error, arguments or Arguments((), {}))])) from error


def _is_users(frames: list[FrameType]) -> bool:
    """Whether the library's innermost frame, but for those that only pass calls on, was running the user's code."""
    for frame in filter(_is_ours, reversed(frames)):
        place = f"{frame.f_globals['__name__']}:{frame.f_code.co_qualname}"
        if _RUNS_USER_CODE.match(place):
            return True
        if not _PASSES_THROUGH.match(place):
            return False
    return False


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("sm_ppl.")


def _is_user_file(frame: FrameType) -> bool:
    # Code that a library generates has no file of its own, so ask its module.
    path = frame.f_globals.get("__file__") or frame.f_code.co_filename
    return not (_is_ours(frame) or path.startswith(_INSTALLED) or "site-packages" in path)


def _hints(error: Exception, arguments: Arguments) -> Iterator[str]:
    message = str(error)
    if re.search("traced array|traced value|abstract tracer|requires grad|doesn't have storage", message):
        yield "Compute with the host's own array functions, not NumPy's or Python's, on parameters and scored data."
    elif re.search("shape|size|broadcast|dimension", message, re.IGNORECASE) and arguments.arrays:
        shapes = ", ".join(f"{name} {tuple(array.shape)}" for name, array in arguments.arrays.items())
        yield f"The arguments have the shapes {shapes}."
    elif isinstance(error, TypeError | AttributeError):
        for name in [name for name in arguments.columns.by_name if not isinstance(arguments.tables[name], dict)]:
            table = arguments.tables[name]
            if re.search("Series|DataArray|cannot (convert|interpret)", message, re.IGNORECASE):
                yield f"The model takes {name!r} as a table. Make arrays of its columns before computing with them."
            elif as_numbers(table) is None:
                yield f"{not_numeric(repr(name), table)}, so the model was given the table, and not an array."
