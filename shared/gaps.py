"""Rollouts in which not every row is a step: one was lost, a filler, or still under way.

`valid` marks the rows that hold an outcome. `lag`, if given, says how many rows earlier that
outcome's action was chosen: a ragged client reports each chunk when it ends.
"""

import torch
from torch import Tensor

OUTCOME = ("reward", "terminated", "truncated", "timed_out", "first", "executed", "next_", "info/")


def close_gaps(batch: dict[str, Tensor], num_steps: int) -> dict[str, Tensor]:
    """Keep each environment's valid rows, and cut its trajectory where another took over."""
    valid = batch.pop("valid")
    assert valid.sum(0).min() >= num_steps, "fill the buffer with `while not buffer.full`"
    rows = (~valid).argsort(dim=0, stable=True)[:num_steps]  # [T, N]
    envs = torch.arange(valid.shape[1], device=valid.device)
    chosen = rows - batch.pop("lag")[rows, envs] if "lag" in batch else rows
    batch = {
        name: x[rows if name.startswith(OUTCOME) else chosen, envs] for name, x in batch.items()
    }
    # The cut counts as a time limit, so the last real `next_obs` is bootstrapped from.
    batch["truncated"][:-1] |= batch["first"][1:] & ~batch["terminated"][:-1]
    return batch
