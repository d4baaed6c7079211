"""Sharing executables between functions that differ only in the data that they close over."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr_consts

from sm_ppl.backends import Function
from sm_ppl.backends.jax_disk import disk_cache

_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")
"""Derivative rules, which are new objects in each trace and which no executable uses."""


_SMALL = 20_000
"""The numbers in a program below which its unoptimized code takes about as long as the call itself."""

_LONG_SCATTER = 1000
"""Past so many indices a scatter, which is the gradient of indexing, needs XLA's newer emitters to be fast."""


def on_cpu() -> bool:
    """Whether the default device, which may be given by its platform's name, is a CPU."""
    device = jax.config.jax_default_device or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


class Shared:
    """Like ``jax.jit``, with constants passed as arguments, so that new data needs no new compilation.

    With `seldom`, it is called so few times that only a large program repays optimizing.
    """

    def __init__(self, function: Function, seldom: bool = False) -> None:
        self.function, self.small = function, _SMALL * (100 if seldom else 1)
        self.known: dict[Hashable, _Bound] = {}

    def __call__(self, *args: Any) -> Any:
        leaves, layout = jax.tree.flatten(args)
        # An outer derivative would use the rules that an outline leaves out.
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jax.jit(self.function)(*args)
        key = layout, jax.enable_x64.value, jax.sharding.get_abstract_mesh(), *map(jax.typeof, leaves)
        if key in self.known:
            return self.known[key](leaves)
        if (bound := self._bind(args)) is None:
            return self.function(*args)
        self.known[key] = bound
        with disk_cache():
            return bound(leaves)

    def for_threads(self, *example: Any) -> Function:
        """Compiled now for such arguments, since other threads have neither this one's settings nor its handlers."""
        bound = self._bind(example)
        assert bound is not None
        shapes = map(jax.typeof, compress(jax.tree.leaves(example), bound.inputs))
        compiled = _compiled(bound.executable, tuple(map(jax.typeof, bound.constants)), tuple(shapes))
        return lambda *args: bound._replace(executable=compiled)(jax.tree.leaves(args))

    def _bind(self, args: Any) -> "_Bound | None":
        """None if the function closes over an outer trace."""
        jaxpr, constants, inputs, layout = _pruned(self.function, args)
        if any(isinstance(constant, jax.core.Tracer) for constant in constants):
            return None
        with jax.core.eval_context():
            constants = jax.device_put(constants)
        program = _Program(_outline(jaxpr, False), _work(jaxpr) < self.small, jaxpr)
        return _Bound(_executable(program), constants, inputs, layout)


def traced_once(function: Function, example: Any) -> Function:
    """For use inside a loop, where JAX would trace it again and keep all its steps."""
    jaxpr, constants, inputs, layout = _pruned(function, (example,))
    return lambda x: jax.tree.unflatten(layout, jax.core.eval_jaxpr(jaxpr, constants, *compress([x], inputs)))


def _pruned(function: Function, args: Any) -> tuple[Jaxpr, list[Any], list[bool], Any]:
    """A model's run makes arrays of its rows' size even where none is read, and they would tell programs apart."""
    closed, result = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, used, inputs = dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.out_avals))
    return jaxpr, list(compress(closed.consts, used)), inputs, jax.tree.structure(result)


class _Bound(NamedTuple):
    executable: Any
    constants: list[Any]
    inputs: list[bool]
    layout: Any

    def __call__(self, leaves: list[Any]) -> Any:
        # Outside any trace, since only an outermost program takes options.
        with jax.core.eval_context():
            return jax.tree.unflatten(self.layout, self.executable(self.constants, *compress(leaves, self.inputs)))


@dataclass(frozen=True)
class _Program:
    outline: Hashable
    unoptimized: bool
    jaxpr: Any = field(compare=False)


@lru_cache(maxsize=256)
def _executable(program: _Program) -> Function:
    options: dict[str, Any] = {"xla_backend_optimization_level": 0} if program.unoptimized else {}
    # Those emitters double the time to compile. Later releases of JAX have no others.
    if jax.__version_info__ < (0, 11) and (program.unoptimized or not _scatters(program.jaxpr)):
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(
        lambda constants, *args: jax.core.eval_jaxpr(program.jaxpr, constants, *args), compiler_options=options
    )


@lru_cache(maxsize=64)
def _compiled(executable: Any, constants: tuple[Any, ...], inputs: tuple[Any, ...]) -> Function:
    with disk_cache():
        return executable.lower(list(constants), *inputs).compile()


def _work(jaxpr: Jaxpr) -> float:
    """About how many numbers it handles, which for a loop is taken to be any number."""
    total = 0.0
    for step in jaxpr.eqns:
        if step.primitive.name in ("scan", "while"):
            return np.inf
        inner = sum(map(_work, jaxprs_in_params(step.params)))
        total += inner or max((getattr(each.aval, "size", 0) for each in (*step.invars, *step.outvars)), default=0)
    return total


def _scatters(jaxpr: Jaxpr) -> bool:
    return any(
        step.invars[1].aval.size > _LONG_SCATTER
        if step.primitive.name.startswith("scatter")
        else any(map(_scatters, jaxprs_in_params(step.params)))
        for step in jaxpr.eqns
    )


def _outline(value: Any, with_constants: bool = True) -> Hashable:
    """Something that is equal for two programs only if they compute the same."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        jaxpr, numbers = getattr(value, "jaxpr", value), dict[Any, int]()

        def name(var: Any) -> Hashable:
            if isinstance(var, Literal):
                return _outline(var.val), var.aval
            return numbers.setdefault(var, len(numbers)), var.aval

        inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
        # A step's context, which JAX interns, has the settings that change its result, as for random bits.
        steps = tuple(
            (step.primitive, *map(name, (*step.invars, *step.outvars)), _outline(step.params), step.ctx)
            for step in jaxpr.eqns
        )
        constants = list(getattr(value, "consts", ())) if with_constants else ()
        return len(jaxpr.constvars), inputs, steps, tuple(map(name, jaxpr.outvars)), _outline(constants)
    if isinstance(value, dict):
        return tuple((name, _outline(item)) for name, item in value.items() if name not in _RULES)
    if isinstance(value, tuple | list):
        return type(value), *map(_outline, value)
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _outline(jax.random.key_data(value))
    # By their bytes, since 1 equals True and 0.0 equals -0.0.
    if isinstance(value, np.ndarray | np.generic | jax.Array | float | complex):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return (type(value), value) if isinstance(value, Hashable) else object()
