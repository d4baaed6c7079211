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

_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")

_RUNS_USER_CODE = re.compile(
    r"sm_ppl\.(families|densities)\.|.*:(Arguments\.call$|Site\.log_prob$|open_module|\w+\.vjp)"
)
"""The library's code that runs a model, a log density, a network or their derivatives, as ``module:function``."""

_PASSES_THROUGH = re.compile(r"sm_ppl\.(backends|pyro\.host|numpyro\.host)|.*:Site\.<lambda>")
"""The library's code that stands between any code and its framework, and so says nothing of whose it is."""


@contextmanager
def explaining(what: str, arguments: Arguments) -> Iterator[None]:
    """Raise a failure of the user's code as a `ModelError`, and say of a refusal what it is about."""
    try:
        yield
    except ScoreMatchingError as error:
        error.args = (f"{what}: {error}",)
        raise
    except Exception as error:
        frames = list(walk_tb(error.__traceback__))
        if isinstance(error, Failed | MemoryError) or not _is_users([frame for frame, _ in frames]):
            raise
        # JAX's messages go on for paragraphs, which stay with the cause.
        lines = [f"{what} raised {type(error).__name__}: " + str(error).strip().split("\n\n")[0]]
        for frame, number in [each for each in frames if _is_user_file(each[0])][-1:]:
            path = frame.f_code.co_filename
            lines.append(f'  File "{path}", line {number}: {linecache.getline(path, number).strip()}')
        raise ModelError("\n".join([*lines, *_hints(error, arguments)])) from error


def _is_users(frames: list[FrameType]) -> bool:
    """The innermost frame that belongs to either side decides."""
    for frame in reversed(frames):
        place = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"
        if _is_user_file(frame) or (_is_ours(frame) and _RUNS_USER_CODE.match(place)):
            return True
        if _is_ours(frame) and not _PASSES_THROUGH.match(place):
            return False
    return False


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("sm_ppl.")


def _is_user_file(frame: FrameType) -> bool:
    # A frame of generated or compiled code has the file name of nobody, so ask its module.
    path = frame.f_globals.get("__file__") or frame.f_code.co_filename
    generated = path.startswith(("<eval_with_key", "<string>")) and "__name__" not in frame.f_globals
    return not (_is_ours(frame) or generated or path.startswith(_INSTALLED) or "site-packages" in path)


def _hints(error: Exception, arguments: Arguments) -> Iterator[str]:
    message = str(error)
    if re.search("traced array|tracer|requires grad|doesn't have storage", message):
        yield "Compute with the host's own array functions, not NumPy's or Python's, on parameters and scored data."
    elif re.search("shape|size|broadcast|dimension", message, re.IGNORECASE) and arguments.arrays:
        shapes = ", ".join(f"{name} {tuple(array.shape)}" for name, array in arguments.arrays.items())
        yield f"The arguments have the shapes {shapes}."
    elif isinstance(error, TypeError | ValueError):
        for name, table in arguments.tables.items():
            if name not in arguments.arrays and not isinstance(table, dict) and as_numbers(table) is None:
                yield f"{not_numeric(repr(name), table)}, so the model was given it as it is."
