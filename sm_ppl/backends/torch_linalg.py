"""Matrix functions that give NaN where torch's raise, as JAX's do, so that optimizers and samplers reject the step."""

from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from sm_ppl.backends import Array, Function


def _not_finite(matrix: Array) -> Array:
    return ~(matrix.abs() < torch.inf).all((-2, -1))


def _singular(matrix: Array) -> Array:
    """torch factors a matrix or its transpose, as suits its layout, and rounding may leave only one a zero pivot."""
    factors = torch.linalg.lu_factor_ex(torch.stack([matrix, matrix.mT]))
    return (factors.info != 0).any(0) | _not_finite(matrix)


def _zero_diagonal(factor: Array) -> Array:
    return (factor.diagonal(0, -2, -1) == 0).any(-1)


def _spoiled(result: Array, failed: Array) -> Array:
    """NaN for each matrix that failed. It is a factor, so that derivatives are NaN too."""
    if not (result.is_floating_point() or result.is_complex()):
        return result
    factor = torch.where(failed, torch.nan, 1.0).to(result.dtype)
    return result * factor.reshape((*failed.shape, *[1] * (result.ndim - failed.ndim)))


def _cholesky(input: Array, upper: bool = False) -> Array:
    factor, info = torch.linalg.cholesky_ex(input, upper=upper)
    return _spoiled(factor, info != 0)


def _guarded(fails: Function, function: Function, *args: Any, **kwargs: Any) -> Any:
    """Hand `function` the identity in place of each matrix that would make it, or its backward pass, raise."""
    matrix, *rest = args or [kwargs.pop("A" if "A" in kwargs else "input")]
    failed = fails(matrix.detach())
    identity = torch.eye(*matrix.shape[-2:], dtype=matrix.dtype, device=matrix.device)
    result = function(torch.where(failed[..., None, None], identity, matrix), *rest, **kwargs)
    return tree_map(lambda part: _spoiled(part, failed), result)


def _solve(A: Array, B: Array, *, left: bool = True) -> Array:
    """torch's own takes a batch of matrices for vectors in its derivatives, where their shapes happen to allow it."""
    inverse = _guarded(_singular, torch.linalg.inv, A)
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return (inverse @ B[..., None])[..., 0]
    return inverse @ B if left else B @ inverse


_INVERTING = "linalg_inv inverse logdet slogdet linalg_slogdet"
_ITERATIVE = "linalg_eigh linalg_eigvalsh linalg_eig linalg_eigvals linalg_svd linalg_svdvals svd linalg_pinv pinverse"
_FAILURES = {
    **dict.fromkeys(_INVERTING.split(), _singular),
    **dict.fromkeys(_ITERATIVE.split(), _not_finite),
    "cholesky_inverse": _zero_diagonal,
}


def without_raising(name: str, function: Function) -> Function:
    """The version to call of the torch function of this name."""
    if name in ("linalg_cholesky", "cholesky"):
        return _cholesky
    if name == "linalg_solve":
        return _solve
    return partial(_guarded, _FAILURES[name], function) if name in _FAILURES else function
