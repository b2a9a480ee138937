"""Working under torchrun. With one process, every function here is a no-op."""

import os
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from shared import hardware

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def setup(args: Any) -> torch.device:
    """As hardware.setup, but under torchrun each rank takes its own GPU and joins the others."""
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if several and args.device != "cpu" and torch.cuda.is_available():
        args.device = f"cuda:{os.environ['LOCAL_RANK']}"
    device = hardware.setup(args)
    if several:
        share = max(1, hardware.cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        torch.set_num_threads(args.threads or share)
        if not dist.is_initialized():  # a rank may wait long for another's slowest episode
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=timedelta(hours=6))
    return device


def leave() -> None:
    if dist.is_initialized():
        gather(None)
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def sum_over_ranks(values: Tensor) -> Tensor:
    if world_size() > 1:
        dist.all_reduce(values)
    return values


def whole(x: Any) -> Any:
    """A sharded tensor put together, which all ranks must ask for at once."""
    return x.full_tensor() if isinstance(x, DTensor) else x


def for_saving(x: Tensor) -> Tensor:
    x = whole(x.detach())
    return x.cpu() if rank() == 0 else torch.empty(0)


def shaped_like(parameter: Tensor, x: Tensor) -> Tensor:
    """This rank's share of `x`, if `parameter` is sharded."""
    if not isinstance(parameter, DTensor) or x.ndim == 0:
        return x.clone()
    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(x.clone(), mesh, placements, src_data_rank=None)
