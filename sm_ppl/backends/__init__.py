"""What the shared mathematics needs from an array framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sm_ppl.backends.degree import DegreeRule, continuity_of, degree_of
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.shortcuts import Plan

Array: TypeAlias = Any
"""A torch tensor or a JAX array."""

Values: TypeAlias = Mapping[str, Array]
"""The framework's arrays, by name."""

Arrays: TypeAlias = dict[str, np.ndarray]
"""NumPy's arrays, by name."""

Function: TypeAlias = Callable[..., Any]


class Unsupported(Exception):
    """A fast route cannot be proved right for a function. The message is the reason, to follow "because"."""


class Nuts(NamedTuple):
    """`most_steps` is the usual length of a trajectory in the warm-up past which a sampler may raise `Slow`."""

    warmup: int
    draws: int
    target_accept: float
    seed: int
    most_steps: float = np.inf


class Slow(Exception):
    """NUTS gave up its warm-up for a better preconditioner. `steps` is the usual length of its trajectories."""

    def __init__(self, steps: float) -> None:
        self.steps = steps


@dataclass(frozen=True)
class Backend(ABC):
    """Derivatives, batching and compilation. Derivatives are taken in the first argument.

    Attributes
    ----------
    engine : str
        ``"auto"``, ``"eager"`` to compile nothing, or one of `routes`.
    plan : Plan
        The shortcuts of the call that this back end serves.
    """

    engine: str = "auto"
    plan: Plan = field(default_factory=Plan, compare=False)

    @property
    @abstractmethod
    def xp(self) -> Any:
        """The array API namespace."""

    @property
    @abstractmethod
    def routes(self) -> tuple[str, ...]:
        """The names of the compiled routes."""

    @property
    def chunk(self) -> int:
        """How many numbers a chunk of rows should hold: what stays in a CPU's cache, or keeps an accelerator busy."""
        return 600_000 if self.on_cpu else 30_000_000

    @property
    @abstractmethod
    def on_cpu(self) -> bool:
        """Whether new arrays are made there."""

    @abstractmethod
    def is_array(self, value: object) -> bool:
        """Whether `value` is one of the framework's arrays."""

    @abstractmethod
    def array(self, value: Any, like: Array = None) -> Array:
        """Convert `value`. Floats get the dtype of `like`, or else the framework's current default."""

    @abstractmethod
    def argument(self, value: Any) -> Any:
        """`value` in the form that a model takes best."""

    @abstractmethod
    def floating(self, value: Array) -> Array:
        """`value`, with integers and booleans as floats."""

    @abstractmethod
    def numpy(self, value: Any) -> np.ndarray:
        """The values, without their gradients."""

    @abstractmethod
    def export(self, value: np.ndarray) -> Array:
        """Hand `value` to the user, as an array that their framework takes without losing digits."""

    @abstractmethod
    def like_input(self, value: Array, given: Any) -> Array:
        """A result computed in float64, in the form that suits the input that the user gave."""

    def is_traced(self, value: object) -> bool:
        """Whether `value` stands for numbers that are not known yet."""
        return False

    def require(self, condition: Array, message: str) -> Array:
        """Refuse unless `condition` holds, at run time if it is traced. Multiply by the result, which is one."""
        if not condition:
            raise ScoreMatchingError(message)
        return 1

    @abstractmethod
    def float64(self) -> AbstractContextManager[Any]:
        """Compute concretely and in double precision, then put the framework's settings back."""

    @abstractmethod
    def in_float64(self, function: Function) -> Function:
        """Wrap a function of arrays, so that it computes in float64 for a caller in any precision."""

    @abstractmethod
    def vjp(self, function: Function, x: Array) -> tuple[Any, Function]:
        """The value at `x`, and the map from a cotangent to a gradient."""

    @abstractmethod
    def linearize(self, function: Function, x: Array) -> tuple[Any, Function]:
        """The value at `x`, and the map from a direction to the derivative along it."""

    @abstractmethod
    def vmap(self, function: Function) -> Function:
        """Map over the first axis of every argument."""

    @abstractmethod
    def degree(self, function: Function, x: Array, rule: DegreeRule = degree_of) -> float:
        """A bound on the polynomial degree of `function`, from its operations. It may raise `Unsupported`."""

    def has_degree(self, function: Function, x: Array, degree: int) -> bool:
        """Whether `function` is proved to be a polynomial of at most that degree."""
        try:
            return self.degree(function, x) <= degree
        except Unsupported:
            return False

    def is_continuous(self, function: Function, x: Array) -> bool:
        """Whether `function` is proved to have no jump."""
        try:
            return self.degree(function, x, continuity_of) < np.inf
        except Unsupported:
            return False

    @abstractmethod
    def makes_rows(self, function: Function, arrays: Values, rows: int) -> bool:
        """Whether `function` uses a range, or an array not computed from `arrays`, that has an axis of so many rows."""

    @abstractmethod
    def take(self, x: Array, index: np.ndarray, axis: int) -> Array:
        """The entries at `index`, which is known to be in range, along one axis."""

    @abstractmethod
    def add_at(self, x: Array, index: np.ndarray, values: Array) -> Array:
        """`x` with each of `values` added at its `index` on the last axis."""

    @abstractmethod
    def logsumexp(self, x: Array) -> Array:
        """Over the last axis."""

    @abstractmethod
    def lgamma(self, x: Array) -> Array:
        """The log of the gamma function."""

    @abstractmethod
    def erfc(self, x: Array) -> Array:
        """The complementary error function."""

    @abstractmethod
    def whiten(self, matrix: Array, vector: Array) -> tuple[Array, Array]:
        """The Cholesky factor L of each matrix, which is NaN if it has none, and ``L^-1 vector``."""

    @abstractmethod
    def silu(self, x: Array) -> Array:
        """``x / (1 + exp(-x))``."""

    @abstractmethod
    def dense(self, x: Array, weight: Array, bias: Array) -> Array:
        """``x @ weight.T + bias``."""

    @abstractmethod
    def laplacian(self, function: Function, x: Array, roots: Array) -> tuple[Array, Array]:
        """The gradient and the Laplacian of each row's value, in ``x / roots``, in one pass.

        Raises `Unsupported` unless every operation has a rule and is seen to keep the rows apart.
        """

    @abstractmethod
    def open_module(self, network: Any, inputs: tuple[Array, ...]) -> Any:
        """A copy of a user's network as a `Module`. It is initialized on `inputs` if it has no weights yet."""

    @abstractmethod
    def descent(self, loss: Function, weights: Any, optimizer: Any, pieces: int) -> Any:
        """The framework's `Descent`."""

    @abstractmethod
    def gather(self, value: Any) -> list[Any]:
        """`value` from each process of the framework's distributed run, or from this one alone."""

    def local(self, value: Any) -> Any:
        """This process's rows of an array that spans several."""
        return value

    def spread(self, chunk: np.ndarray, like: Any) -> Array:
        """`chunk`, with its rows divided among the devices that hold `like`."""
        return self.feed(chunk)

    def placed(self, args: Any) -> AbstractContextManager[Any]:
        """Make new arrays on the device that holds the arrays among `args`."""
        return nullcontext()

    @abstractmethod
    def noise(self, law: str, shape: tuple[int, ...], seed: int) -> Array:
        """Standard ``"normal"`` or ``"uniform"`` numbers, made on the default device."""

    def feed(self, value: Any) -> Array:
        """`array`, or any cheaper form that a compiled function takes."""
        return self.array(value)

    def fresh(self, x: Array) -> Array:
        """`x`, safe to hand to code that may write to it."""
        return x

    @abstractmethod
    def stop_gradient(self, x: Array) -> Array:
        """`x`, as a constant."""

    @abstractmethod
    def compile(self, function: Function) -> Function:
        """Speed up a pure function of arrays."""

    @abstractmethod
    def scan(self, step: Function) -> Function:
        """Compile ``step(state, item, fixed) -> (state, output)`` into a loop over a tuple of stacked items."""

    @abstractmethod
    def route_of(self, compiled: Function) -> str:
        """How a result of `compile` or `scan` has been running."""

    def step(self, function: Function) -> Function:
        """Compile a loss that the host differentiates, where the host would not do so itself.

        ``function(values, *rest)`` gives a scalar and some other arrays. The result gives the same, with the scalar
        differentiable in the dict `values`, or None where the caller has to do the work.
        """
        return lambda *_: None

    def constant(self, function: Function, *args: Any) -> Any:
        """``function(*args)``, whose derivatives will not be asked for."""
        return function(*args)

    def once(self, function: Function, *fixed: Any) -> Any:
        """``function(*fixed)``, in the way that is cheapest for a single call."""
        return function(*fixed)

    def try_out(self, function: Function, x: Array) -> None:
        """Raise whatever ``function(x)`` would, in the cheapest way."""
        function(x)

    def evaluate(self, function: Function, *args: Any) -> Any:
        """Call a user's function, which may hold constants of a lower precision."""
        return function(*args)

    def value_and_grad(self, function: Function) -> Function:
        """The value of `function`, and the gradient of its sum."""

        def both(x: Array, *rest: Any) -> tuple[Array, Array]:
            value, pull = self.vjp(lambda y: function(y, *rest), x)
            return value, pull(self.xp.ones_like(value))

        return both

    def grad(self, function: Function) -> Function:
        """The gradient of the sum of `function`."""
        return lambda *args: self.value_and_grad(function)(*args)[1]

    def on_numpy(self, compiled: Function) -> Function:
        """Give NumPy inputs and outputs to a function of arrays. An input that is a tuple is passed as it is."""

        def call(*args: Any) -> Any:
            result = compiled(*(arg if isinstance(arg, tuple) else self.feed(arg) for arg in args))
            return tuple(map(self.numpy, result)) if isinstance(result, tuple) else self.numpy(result)

        return call
