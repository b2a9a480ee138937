"""The device, thread counts, random state and compilation."""

import functools
import hashlib
import math
import os
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from shared import ranks
from shared.errors import UserError, describe, require, warn
from shared.flags import Adjustable, Count

P = ParamSpec("P")
R = TypeVar("R")
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@dataclass(kw_only=True)
class HardwareFlags:
    """The seed and the machine."""

    seed: int = 1
    """Seeds the networks, the sampling and the environments."""
    device: Adjustable[str] = "auto"
    """cpu, cuda or cuda:N. auto takes a GPU if this PyTorch can use it."""
    threads: Adjustable[Count | None] = 1
    """PyTorch's CPU threads. None takes all cores, from which small networks gain little."""


def cores() -> int:
    """The cores that this process may use, which on a cluster is fewer than the machine has."""
    count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no container, or no quota
        quota, period = map(int, CPU_QUOTA.read_text().split())
        return min(count, math.ceil(quota / period))
    return count


def cores_per_rank() -> int:
    return max(1, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@functools.cache
def gpu_trouble() -> str:
    """Why the GPU that PyTorch sees cannot be used, if so. A build may lack its kernels."""
    try:
        (torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}") + 1).item()
    except RuntimeError as error:
        why = f"PyTorch {torch.__version__} cannot use the GPU ({describe(error)[:150]})."
        warn(f"{why} Install a build for it.")
        return why
    return ""


def choose_device(name: str) -> torch.device:
    """Under torchrun, each rank takes a GPU of its own."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and not gpu_trouble() else "cpu"
    if ranks.under_torchrun() and name != "cpu" and torch.cuda.is_available():
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    kind, colon, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdigit()):
        raise UserError(f"Unknown --device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    require(
        int(index or 0) < found,
        f"--device {name} needs a GPU, and PyTorch {torch.__version__} sees {found or 'none'}.\n"
        "Use --device cpu, or check the driver and that PyTorch is a CUDA build.",
    )
    require(not gpu_trouble(), f"{gpu_trouble()} Use --device cpu.")
    torch.cuda.set_device(int(index or 0))
    # cuDNN's attention plans anew for each shape, and with a mask gives NaN at some lengths.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", int(index or 0))


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def init_torch(args: HardwareFlags) -> torch.device:
    """Apply --device, --threads and --seed, and under torchrun join the other ranks."""
    device = choose_device(args.device)
    require(0 <= args.seed < 2**32, f"--seed must lie in [0, 2**32), not {args.seed}.")
    torch.set_num_threads(args.threads or cores_per_rank())
    seed_generators(args.seed)
    ranks.join(device)
    return device


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """What --precision means on this device."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    bf16 = precision == "bf16" or (precision == "auto" and native)
    return torch.bfloat16 if bf16 else torch.float32


def fingerprint(network: torch.nn.Module) -> str:
    """Tells one set of weights from another. Format version 1 kept only the first 64 digits."""
    weights = [weight.detach().flatten() for weight in network.parameters()]
    firsts = torch.cat([x[:64].float() for x in weights])
    sums = torch.stack([x.float().view(torch.int32).sum(dtype=torch.int32) for x in weights])
    return "".join(hashlib.sha256(x.numpy().tobytes()).hexdigest() for x in (firsts, sums))


class RandomState:
    """The global generators, as one more thing to put in a checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        _, key, *rest = np.random.get_state()
        return {
            "python": random.getstate(),
            "numpy": ("MT19937", np.asarray(key).tolist(), *rest),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["cuda"] is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda"])


def compiled(function: Callable[P, R], device: torch.device) -> Callable[P, R]:
    """torch.compile, with CUDA graphs on a GPU. There, each call overwrites the last's outputs."""
    if device.type != "cuda":
        return torch.compile(function)
    graphed = torch.compile(function, mode="reduce-overhead")

    def replay(*args: P.args, **kwargs: P.kwargs) -> R:
        torch.compiler.cudagraph_mark_step_begin()
        return graphed(*args, **kwargs)

    return replay
