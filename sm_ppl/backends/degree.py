"""The polynomial degree of a program in its input, read from its operations. Degree one proves it linear."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

_LINEAR = """
add add_any sub rsub neg sum mean reduce_sum cumsum trace real imag conj complex convert_element_type _to copy
clone lift_fresh view _unsafe_view reshape squeeze unsqueeze expand repeat tile broadcast_in_dim t transpose permute
flip rev roll tril triu diagonal diag_embed cat concatenate stack unstack unbind split split_with_sizes getitem pad
constant_pad_nd select slice dynamic_slice dynamic_update_slice index index_select gather select_n where masked_fill
scatter scatter_add scatter-add index_put index_add select_scatter slice_scatter diagonal_scatter select_backward
slice_backward diagonal_backward embedding take index_copy fft _fft_r2c _fft_c2c _fft_c2r view_as_real reduce_window_sum
"""
LINEAR = frozenset(_LINEAR.split())
"""JAX's primitives and torch's operators that only add, move or choose among their inputs."""

PRODUCTS = frozenset({"mul", "dot", "mm", "mv", "bmm", "dot_general", "conv_general_dilated"})
SOLVES = {"triangular_solve": 0, "linalg_solve_triangular": 0, "cholesky_solve": 1}
"""By operation, which input is the matrix."""

SHAPE_ONLY = frozenset({"zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_empty"})

_CONTINUOUS = """
exp expm1 exp2 log log1p sqrt sin cos sinh cosh tanh atan asinh erf erfc lgamma logistic sigmoid softplus abs relu
max min maximum minimum reduce_max reduce_min amax logaddexp logsumexp linalg_vector_norm prod reduce_prod
"""
CONTINUOUS = frozenset(_CONTINUOUS.split())

DegreeRule = Callable[[str, Sequence[float], Any], float]


def degree_of(operation: str, inputs: Sequence[float], exponent: Any) -> float:
    """A bound on the degree of a floating-point result, from those of its inputs. Infinity means no polynomial.

    Integers and booleans that depend on the input have infinite degree, so indices and conditions need no rule.
    """
    if not any(inputs) or operation in SHAPE_ONLY:
        return 0
    if operation in LINEAR:
        return max(inputs)
    if operation in PRODUCTS:
        return sum(inputs)
    if operation in ("addmm", "addmv", "baddbmm"):
        return max(inputs[0], sum(inputs[1:]))
    if operation == "convolution":
        return max(inputs[0] + inputs[1], inputs[2])
    if operation in SOLVES and not inputs[SOLVES[operation]]:
        return max(inputs)
    if operation == "div" and not any(inputs[1:]):
        return inputs[0]
    if operation in ("pow", "integer_pow") and isinstance(exponent, int | float) and exponent in (1, 2):
        return inputs[0] * exponent
    if operation == "square":
        return 2 * inputs[0]
    return inf


def continuity_of(operation: str, inputs: Sequence[float], exponent: Any) -> float:
    """As `degree_of`, but finite for any result that is continuous in the input."""
    power = operation in ("pow", "integer_pow") and isinstance(exponent, int | float) and exponent > 0
    return max(inputs) if power or operation in CONTINUOUS else degree_of(operation, inputs, exponent)
