"""Working on the device that holds a user's tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from sm_ppl.errors import ScoreMatchingError


def device_of(tensors: Any) -> torch.device | None:
    """That of the first tensor which is not on the CPU."""
    devices = [leaf.device for leaf in tree_leaves(tensors) if isinstance(leaf, torch.Tensor) and not leaf.is_cpu]
    if any(device.type == "mps" for device in devices):
        raise ScoreMatchingError(
            "A tensor is on Apple's MPS, which has no float64, and the checks and the errors need that. Move the data "
            "and any network to the CPU, with .cpu()."
        )
    return devices[0] if devices else None


@contextmanager
def placed(tensors: Any) -> Iterator[None]:
    """As `Backend.placed`. The device is also made the current one, on which NCCL puts what it sends."""
    if (device := device_of(tensors)) is None:
        yield
        return
    with device, torch.get_device_module(device).device(device):
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and the default device, and put them back afterwards."""
    device = torch.get_default_device()
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        for each in others:
            torch.get_device_module(each).manual_seed(seed)
        yield
