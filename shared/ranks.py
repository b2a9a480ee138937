"""Working under torchrun. With one process, every function here is a no-op."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shared.errors import UserError, warn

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
    if not under_torchrun() or dist.is_initialized():
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    on_one_machine = os.environ["WORLD_SIZE"] == os.environ.get("LOCAL_WORLD_SIZE")
    meeting = meet_on_loopback() if on_one_machine else {}
    # A rank may wait long for another's slowest episode.
    dist.init_process_group(backend, timeout=timedelta(hours=6), **meeting)


def meet_on_loopback() -> dict[str, Any]:
    """Ranks unpickle what they are sent and ask for no key, so no other machine may reach them."""
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        warn("torchrun listens on all interfaces. docs/language_models.md has a safer command.")
        return {}
    own, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    # Left to bind its own socket, the store would listen on all interfaces.
    listening = socket.create_server(("127.0.0.1", port)).detach() if own == 0 else None
    store = dist.TCPStore("127.0.0.1", port, size, own == 0, master_listen_fd=listening)
    return {"store": store, "rank": own, "world_size": size}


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


def average(tensors: Sequence[Any]) -> None:
    """Give each tensor its mean over the ranks, in place and with one message."""
    if world_size() > 1:
        means = sum_over_ranks(torch.cat([x.flatten() for x in tensors])) / world_size()
        for tensor, mean in zip(tensors, means.split([x.numel() for x in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))


def share(values: Tensor, dim: int) -> Tensor:
    """This rank's equal part of a tensor that all have."""
    return values.chunk(world_size(), dim)[rank()]


def joined(values: Tensor, dim: int) -> Tensor:
    """All ranks' parts side by side, which undoes `share`."""
    parts = [values.clone() for _ in range(world_size())]
    if world_size() > 1:
        dist.all_gather(parts, values.contiguous())
    return torch.cat(parts, dim)


def whole(x: Any) -> Any:
    """A sharded tensor put together, which all ranks must ask for at once."""
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def own_part(x: Any) -> Tensor:
    """This rank's shard of a tensor, or all of one that is not sharded."""
    return x.to_local() if hasattr(x, "to_local") else x
