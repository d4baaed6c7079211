"""torch modules and torch.optim."""

from collections import defaultdict
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from sm_ppl.backends import Array, Function
from sm_ppl.backends.threads import exclusive
from sm_ppl.backends.torch_devices import device_of
from sm_ppl.backends.torch_dtypes import Promote
from sm_ppl.backends.training import MAX_NORM, Descent, Module, Weights, learning_rate
from sm_ppl.errors import ScoreMatchingError


def open_module(network: Any) -> Module:
    if not isinstance(network, torch.nn.Module):
        raise ScoreMatchingError(f"The network must be a torch.nn.Module, not {type(network).__name__}.")
    device_of(list(network.parameters()))
    # Dropout would make the density random, and BatchNorm would tie the rows together.
    module = deepcopy(network).eval()
    # Half precision is too coarse for second derivatives.
    weights = {
        name: value.detach().to(torch.promote_types(value.dtype, torch.float32))
        for name, value in module.named_parameters()
        if value.requires_grad
    }

    def apply(weights: Weights, x: Array, *rest: Array) -> Array:
        # A recurrent layer checks its weights' dtype before any operation could widen them.
        weights = {name: weight.to(x.dtype) for name, weight in weights.items()}
        with exclusive(), Promote(dtype=x.dtype):
            return torch.func.functional_call(module, weights, (x, *rest))

    return Module(weights, apply)


class TorchDescent(Descent):
    def __init__(self, backend: Any, loss: Function, weights: Weights, optimizer: Any, pieces: int) -> None:
        if not callable(optimizer) and optimizer is not None:
            raise ScoreMatchingError(
                "optimizer= must make an optimizer from a list of weights, as torch.optim.AdamW or "
                "lambda weights: torch.optim.SGD(weights, lr=0.01) do."
            )
        self.weights, self.average = ({name: w.detach().clone() for name, w in weights.items()} for _ in range(2))
        self.leaves = list(self.weights.values())
        self.optimizer = (optimizer or partial(torch.optim.Adam, lr=learning_rate(weights), fused=True))(self.leaves)
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        self.backend, self.pieces, self._piece = backend, pieces, backend.compile(torch.func.grad_and_value(loss))
        self.both = self._in_pieces

    @torch.no_grad()
    def _in_pieces(self, weights: Weights, *batch: Any) -> tuple[Array, list[Array]]:
        total: list[Array] = []
        for piece in range(self.pieces):
            part = batch if self.pieces == 1 else tree_map(lambda x, i=piece: x.chunk(self.pieces)[i], batch)
            gradients, loss = self._piece(weights, *part)
            total = torch._foreach_add(total, [loss, *gradients.values()]) if total else [loss, *gradients.values()]
        loss, *gradients = total if self.pieces == 1 else torch._foreach_div(total, self.pieces)
        return loss, gradients

    @exclusive()
    def run(self, rates: np.ndarray, shares: np.ndarray, batches: tuple[Any, ...]) -> np.ndarray:
        batches, losses = tree_map(lambda x: self.backend.array(x, self.leaves[0]), batches), []
        for step, (rate, share) in enumerate(zip(rates.tolist(), shares.tolist(), strict=True)):
            loss, gradients = self.both(self.weights, *tree_map(lambda x, i=step: x[i], batches))
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            gradients = torch._foreach_div(gradients, (norm / MAX_NORM).clamp(min=1))
            for weight, gradient in zip(self.leaves, gradients, strict=True):
                weight.grad = gradient.contiguous()
            for group, base in zip(self.optimizer.param_groups, self.rates, strict=True):
                group["lr"] = base * rate
            self.optimizer.step()
            torch._foreach_lerp_(list(self.average.values()), self.leaves, share)
            losses.append(loss)
        return torch.stack(losses).numpy(force=True)

    def state(self) -> dict[str, np.ndarray]:
        parts = {"weights": self.weights, "average": self.average, **self.optimizer.state_dict()["state"]}
        return {
            f"{part}/{name}": np.array(self.backend.numpy(value))
            for part, values in parts.items()
            for name, value in values.items()
            if value is not None
        }

    def restore(self, state: dict[str, np.ndarray]) -> None:
        parts: dict[str, Weights] = defaultdict(dict)
        for key, value in state.items():
            part, name = key.split("/", 1)
            parts[part][name] = torch.tensor(value)
        for ours, saved in ((self.weights, parts.pop("weights")), (self.average, parts.pop("average"))):
            for name, value in saved.items():
                ours[name].copy_(value)
        moments = {int(index): values for index, values in parts.items()}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
