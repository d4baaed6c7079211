"""A network as a model."""

from copy import copy
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.backends.training import Module, Weights
from sm_ppl.data.arguments import Arguments
from sm_ppl.densities.architectures import Architecture
from sm_ppl.densities.noise import current_noise
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports import Real
from sm_ppl.tracing.blocks import Block, Part
from sm_ppl.tracing.conditional import Conditional, Standalone
from sm_ppl.tracing.host import Host
from sm_ppl.tracing.program import Program
from sm_ppl.tracing.score_model import ScoreModel


class Network(ScoreModel):
    """An energy or a score, computed by a network from the standardized rows ``(x - shift) / scale``.

    Attributes
    ----------
    sigmas : ndarray
        The noise levels that it was trained at, largest first, in the data's units.
    trained : bool
    data : ndarray or None
        The rows that it was trained on, where they are known.
    digests : tuple of str
        One for each data set that it was trained on.
    """

    digests: tuple[str, ...] = ()

    def __init__(self, host: Host, network: Any, example: Any, gives_score: bool, noise_conditional: bool) -> None:
        super().__init__(host)
        backend, example = host.backend, host.backend.numpy(example).astype(float)
        self.block = Block((Part("x", example.shape, support=Real()),), (), Real())
        self.has_density, self.noise_conditional = not gives_score, noise_conditional
        self.shift, self.scale, self.sigmas = np.zeros(example.size), np.ones(example.size), np.zeros(0)
        self.trained, self.data, self.example = False, None, example.ravel()
        rows = backend.array(np.stack([example] * 3))
        with Program(host, network, Arguments((), {}, {"example": rows[0]})).explaining("The network"):
            if isinstance(network, Architecture):
                if network.gives_score != gives_score or (noise_conditional and not gives_score):
                    raise ScoreMatchingError("use from_energy(EnergyMLP(), ...) or from_score(ScoreMLP(), ...).")
                module, self.noise_conditional = network.module(backend, example.size), gives_score
            else:
                inputs = (rows, backend.array(np.ones(3)))[: 1 + noise_conditional]
                module = backend.open_module(network, inputs)
            self.module: Module = module
            self._output(
                self.weights,
                backend.array(rows.reshape(3, -1), self.like),
                backend.array(np.ones(3), self.like),
            )

    @property
    def weights(self) -> Weights:
        return self.module.weights

    @property
    def like(self) -> Array:
        """An array of the precision and on the device that the network works in."""
        return next(iter(self.weights.values()), None)

    def changed(self, weights: Weights | None = None, **attributes: Any) -> "Network":
        new = copy(self)
        vars(new).pop("conditional", None)
        vars(new).update(attributes, module=self.module._replace(weights=weights or self.weights))
        return new

    def describe(self) -> str:
        kind = "noise-conditional " * self.noise_conditional + ("energy" if self.has_density else "score")
        return f"{kind} of rows of shape {self.block.parts[0].event_shape}"

    def rows(self, x: Any) -> np.ndarray:
        """The user's data as a matrix."""
        with self.host.isolated():
            value = self.host.backend.numpy(self._points(x, self.block.parts)["x"])
        if value.ndim != len(self.block.parts[0].event_shape) + 1:
            raise ScoreMatchingError(f"Site 'x' must have its rows on one leading axis, but has shape {value.shape}.")
        return value.reshape(len(value), self.block.width)

    def log_density_at(self, weights: Weights, x: Array, sigma: Array = None) -> Array:
        """For a matrix of rows."""
        if not self.has_density:
            raise ScoreMatchingError("Site 'x' has a network that gives a score but no density. Use from_energy.")
        return -self._output(weights, x, sigma)

    def score_at(self, weights: Weights, x: Array, sigma: Array = None) -> Array:
        backend = self.host.backend
        if self.has_density:
            return backend.grad(lambda y: self.log_density_at(weights, y, sigma))(x)
        return self._output(weights, x, sigma) / backend.array(self.scale, x)

    def __call__(self, x: Any) -> None:
        backend, library = self.host.backend, self.host.library
        weights = {name: library.param(name, backend.fresh(value)) for name, value in self.weights.items()}

        def log_density(values: dict[str, Array]) -> Array:
            y = values["x"].reshape(len(values["x"]), -1)
            if self.has_density:
                return self.log_density_at(weights, y)
            # A stand-in whose first two derivatives are the score and its Jacobian, and whose value is arbitrary.
            fixed = backend.stop_gradient(y)
            mean = (self.score_at(weights, y) + self.score_at(weights, fixed)) / 2
            return backend.xp.sum(mean * (y - fixed) + fixed, axis=-1)

        self._observe(x, self.block.parts, [None], log_density)

    @cached_property
    def conditional(self) -> Conditional:
        noise = np.random.default_rng(0).standard_normal((64, self.block.width))
        points = self.shift + self.scale * noise if self.trained else self.example[None]
        log_density, score = (partial(each, self.weights) for each in (self.log_density_at, self.score_at))
        return Standalone(self.host.backend, self.block, points if self.data is None else self.data, log_density, score)

    def _output(self, weights: Weights, x: Array, sigma: Array) -> Array:
        backend, shape = self.host.backend, self.block.parts[0].event_shape
        z = (x - backend.array(self.shift, x)) / backend.array(self.scale, x)
        inputs = [z.reshape((len(x), *shape))]
        if self.noise_conditional:
            sigma = current_noise() if sigma is None else sigma
            least = self.sigmas[-1] if len(self.sigmas) else 1.0
            sigma = backend.array(np.full(len(x), least), x) if sigma is None else sigma
            inputs.append(sigma / backend.array(self.scale[:1], x))
        result, wanted = (
            self.module.apply(weights, *inputs),
            (len(x),) if self.has_density else tuple(x.shape),
        )
        if result.shape[:1] != wanted[:1] or prod(result.shape) != prod(wanted):
            raise ScoreMatchingError(
                f"it gave shape {tuple(result.shape)} for rows of shape {tuple(inputs[0].shape)}, but must give "
                + ("one energy for each row." if self.has_density else "a score shaped like the rows.")
            )
        return result.reshape(wanted)
