"""Version 1's functions for any script, and its class for demonstrations."""

from pathlib import Path
from typing import Any

import torch

from shared.checkpoints import write_checkpoint
from shared.config import make_folder
from shared.demos import Demonstrations
from shared.errors import require
from shared.hardware import init_torch
from shared.resuming import check_unused


def setup(args: Any) -> torch.device:
    device = init_torch(args)
    args.device = str(device)
    return device


def is_finite(state: Any) -> bool:
    if isinstance(state, dict):
        return all(map(is_finite, state.values()))
    return not torch.is_tensor(state) or bool(state.isfinite().all())


def save_checkpoint(folder: Path, checkpoint: dict[str, Any]) -> None:
    require(is_finite(checkpoint), "Training diverged: the weights hold NaN. Try a lower --lr.")
    write_checkpoint(folder, checkpoint)


def new_folder(args: Any) -> Path:
    folder = make_folder(args)
    check_unused(folder)
    return folder


class DemoSet(Demonstrations):
    def __init__(self, args: Any, device: torch.device) -> None:
        super().__init__(args, device)
        args.env, args.env_kwargs = self.env, self.env_kwargs
