"""A network as a model."""

from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.backends.training import Module, Weights
from sm_ppl.data.arguments import Arguments
from sm_ppl.densities.architectures import Architecture
from sm_ppl.densities.base import Context, Layout, Part
from sm_ppl.densities.networks import NetworkDensity
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports import Real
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
        self.block = Layout((Part("x", example.shape, support=Real()),), Real())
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
            self.density.output(self.weights, backend.array(rows.reshape(3, -1), self.like))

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
            value = self.host.backend.numpy(self._rows(x))
        return value.reshape(len(value), self.block.width)

    @property
    def density(self) -> NetworkDensity:
        least_sigma = self.sigmas[-1] if len(self.sigmas) else 1.0
        standardization = self.shift, self.scale, least_sigma
        return NetworkDensity(
            self.host.backend, self.block, self.module.apply, *standardization, self.has_density, self.noise_conditional
        )

    def score_at(self, weights: Weights, x: Array, sigma: Array = None) -> Array:
        return self.density.score(weights, x, Context(sigma=sigma))

    def _prior_log_density(self, x: Array) -> Array:
        # A network needs none of the host's state set aside, and works in its caller's precision.
        batch = x.shape[: x.ndim - len(self.block.parts[0].event_shape)]
        return self.conditional.log_density(x.reshape((*batch, self.block.width)))

    def __call__(self, x: Any) -> None:
        backend, library = self.host.backend, self.host.library
        weights = {name: library.param(name, backend.fresh(value)) for name, value in self.weights.items()}

        density, rows = self.density, self._rows(x)

        def log_density(value: Array, sigma: Array = None) -> Array:
            y, context = value.reshape(len(value), -1), Context(sigma=sigma)
            if self.has_density:
                return density.log_density(weights, y, context)
            # A stand-in whose first two derivatives are the score and its Jacobian, and whose value is arbitrary.
            fixed = backend.stop_gradient(y)
            mean = (density.score(weights, y, context) + density.score(weights, fixed, context)) / 2
            return backend.xp.sum(mean * (y - fixed) + fixed, axis=-1)

        distribution = self.host.unnormalized(log_density, event_shape=self.block.parts[0].event_shape)
        distribution.has_values = self.has_density
        distribution.at_noise = log_density if self.noise_conditional else None
        with library.plate("rows", len(rows)):
            library.sample("x", distribution, obs=rows)

    @cached_property
    def conditional(self) -> Conditional:
        noise = np.random.default_rng(0).standard_normal((64, self.block.width))
        points = self.shift + self.scale * noise if self.trained else self.example[None]
        return Standalone(self.density, self.weights, points if self.data is None else self.data)

    def _rows(self, x: Any) -> Array:
        value = self._points(x, self.block.parts)["x"]
        if value.ndim != len(self.block.parts[0].event_shape) + 1:
            raise ScoreMatchingError(
                f"Site 'x' must have its rows on one leading axis, but has shape {tuple(value.shape)}."
            )
        return value
