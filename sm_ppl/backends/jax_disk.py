"""JAX's persistent compilation cache, for the length of a call, where the user has set up none."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from platformdirs import user_cache_path

from sm_ppl.backends.threads import exclusive

MAX_BYTES = 200_000_000


@contextmanager
def disk_cache() -> Iterator[None]:
    """Keep what is compiled in here for later processes, then put JAX's settings back."""
    with exclusive():
        wanted = jax.config.jax_enable_compilation_cache and not jax.config.jax_compilation_cache_dir
        if not (wanted and (folder := _usable(user_cache_path("sm_ppl") / "jax"))):
            yield
            return
        ours = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.0}
        before = {name: getattr(jax.config, name) for name in ours}
        try:
            _configure(ours)
            with warnings.catch_warnings():
                # An entry that another process is still writing, or a full disk, costs only a compilation.
                warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
                yield
        finally:
            _configure(before)


def _configure(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()


@cache
def _usable(folder: Path) -> Path | None:
    """Without its oldest entries, or None if it is read-only. JAX's own limit would read them all at each write."""
    with suppress(OSError):
        # Private, since the entries are code that will be run.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        total = 0
        for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
            if (total := total + entry.stat().st_size) > MAX_BYTES:
                os.remove(entry)
    return folder if os.access(folder, os.W_OK) else None
