"""Pytrees as flat dicts."""

from collections.abc import Mapping
from typing import Any

import jax

from sm_ppl.backends import Array


def named_leaves(tree: Any) -> dict[str, Array]:
    """Each leaf under its path, such as ``Dense_0.kernel``."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def with_leaves(tree: Any, leaves: Mapping[str, Array]) -> Any:
    """Undo `named_leaves`."""
    return jax.tree.unflatten(jax.tree.structure(tree), [leaves[name] for name in named_leaves(tree)])
