"""Working under torchrun. With one process, every function here is a no-op."""

import os
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shared.errors import UserError

T = TypeVar("T")


class RankFailed(UserError):
    """A rank gathers this in place of its value. The others then raise it, so that all can save."""


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def join(device: torch.device) -> None:
    if under_torchrun() and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        # A rank may wait long for another's slowest episode.
        dist.init_process_group(backend, timeout=timedelta(hours=6))


def leave() -> None:
    if dist.is_initialized():
        gather(None)
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    failures = [x for x in values if isinstance(x, RankFailed)]
    if failures and not isinstance(value, RankFailed):
        raise failures[0]
    return values


def sum_over_ranks(values: Tensor) -> Tensor:
    if world_size() > 1:
        dist.all_reduce(values)
    return values


def whole(x: Any) -> Any:
    """A sharded tensor put together, which all ranks must ask for at once."""
    return x.full_tensor() if hasattr(x, "full_tensor") else x
