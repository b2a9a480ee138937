"""The on-policy buffer, which one rollout fills and one update reads, and a critic's replay."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from shared.errors import require

Batch = dict[str, Tensor]
MOST_ENVS = 2**19
ENDINGS = ("terminated", "truncated")
# How the names begin of what is known only after a step. The rest is known when it is chosen.
OUTCOME = ("reward", "terminated", "truncated", "timed_out", "first", "executed", "next_", "info/")


class RolloutBuffer:
    """Collects named arrays, one [N, ...] array per name and step.

    Everything at index t describes the same transition: `obs[t]` and `action[t]` led to
    `reward[t]` and `next_obs[t]`, and the end flags at t say that the episode ended there.

    Where a step can be lost, a filler or still under way, the environments say which rows are
    `valid`, and the buffer takes further turns until each has given T real ones.
    """

    def __init__(self, num_steps: int) -> None:
        self.num_steps = num_steps
        self.taken: Any = 0  # valid rows, by environment
        self.columns: defaultdict[str, list[Any]] = defaultdict(list)

    @property
    def full(self) -> bool:
        rows = self.taken.min() if "valid" in self.columns else len(self.columns["reward"])
        return rows >= self.num_steps

    def add(self, **step: Any) -> None:
        """Keep one step. The arrays are not copied, so do not change them afterwards."""
        if "lag" in step:  # an action from before this rollout was drawn by older weights
            step["valid"] = step["valid"] & (step["lag"] <= len(self.columns["lag"]))
        for name, values in step.items():
            if values is not None:  # such as the mask, where every action is legal
                self.columns[name].append(values)
        self.taken += step.get("valid", 0)

    def stack(self, device: torch.device) -> Batch:
        """Each column as one [T, N, ...] tensor, in one transfer to the device."""
        batch = {}
        for name, rows in self.columns.items():
            column = torch.stack(rows) if torch.is_tensor(rows[0]) else np.array(rows)
            batch[name] = torch.as_tensor(column, device=device)
        return close_gaps(batch, self.num_steps) if "valid" in batch else batch


def close_gaps(batch: Batch, num_steps: int) -> Batch:
    """Keep each environment's valid rows, and cut its trajectory where another took over.

    `lag`, if given, says how many rows before its outcome an action was chosen.
    """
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


class Past(nn.Module):
    """The latest `size` rollouts, for a critic to go on learning from. Checkpoints hold them.

    It keeps what an advantage is made of, and no actions: the actor stays on-policy.
    """

    def __init__(self, size: int, num_steps: int, num_envs: int, obs_size: int) -> None:
        super().__init__()
        rows = (size, num_envs, num_steps)  # a trajectory lies in one piece
        columns = {name: torch.zeros(*rows, obs_size) for name in ("raw_obs", "next_obs")}
        columns |= {name: torch.zeros(rows, dtype=torch.bool) for name in ENDINGS}
        columns["reward"] = torch.zeros(rows)
        for name, column in columns.items() if size else ():
            self.register_buffer(name, column)

    def add(self, rollout: Batch, iteration: int) -> None:
        """It replaces the oldest. The first fills every place, so that none is empty."""
        for name, column in self.named_buffers():
            column[iteration % len(column) if iteration else ...] = rollout[name].transpose(0, 1)

    def draw(self) -> Batch:
        """[T, N, ...]: for each environment, its part of one of the rollouts, chosen at random."""
        reward = self.get_buffer("reward")
        envs = torch.arange(reward.shape[1], device=reward.device)
        chosen = torch.randint_like(envs, len(reward))
        return {name: x[chosen, envs].transpose(0, 1) for name, x in self.named_buffers()}


def minibatches(batch: Batch, size: int) -> Iterator[Batch]:
    """One epoch: [T, N, ...] tensors shuffled together and cut into [size, ...] pieces."""
    flat = {name: values.flatten(0, 1) for name, values in batch.items()}
    first = next(iter(flat.values()))
    order = torch.randperm(len(first), device=first.device)
    return pieces({name: values.index_select(0, order) for name, values in flat.items()}, size)


def pieces(batch: Batch, size: int) -> Iterator[Batch]:
    """[B, ...] tensors cut together into runs of at most `size` rows."""
    for piece in zip(*(values.split(size) for values in batch.values()), strict=True):
        yield dict(zip(batch, piece, strict=True))


def mean_kl(record: list[Batch]) -> Tensor:
    """An epoch's KL from the old policy, estimated as the mean of ratio - 1 - log ratio."""
    log_ratio = torch.cat([step["log_ratio"].flatten() for step in record])
    return (log_ratio.clamp(max=20).expm1() - log_ratio).mean()


def diagnostics(record: list[Batch], batch: Batch, clip: float) -> dict[str, float]:
    """The `losses/` metrics of an epoch, from what the loss returned for each minibatch.

    `log_ratio` gives the KL and the share of ratios past `clip`, or past each sample's own "clip".
    Of every other part, the mean is logged under its name.
    """
    parts = {name: torch.cat([step[name].flatten() for step in record]) for name in record[0]}
    log_ratio, limit = parts.pop("log_ratio"), parts.pop("clip", clip)
    unexplained = (batch["target"] - batch["old_value"]).var() / (batch["target"].var() + 1e-8)
    stats = {
        **{f"losses/{name}": values.mean() for name, values in parts.items()},
        "losses/approx_kl": mean_kl(record),
        "losses/old_approx_kl": -log_ratio.mean(),
        "losses/clipfrac": (log_ratio.expm1().abs() > limit).float().mean(),
        "losses/explained_variance": 1 - unexplained,
    }
    # Reading a number makes the CPU wait for the GPU, so read them all at once.
    return dict(zip(stats, torch.stack(list(stats.values())).tolist(), strict=True))


class RolloutSizes(Protocol):
    total_steps: int
    num_envs: int
    num_steps: int

    @property
    def minibatch_size(self) -> int: ...


class ChunkSizes(Protocol):
    horizon: int
    replan: int | None


def count_iterations(args: RolloutSizes, replan: int = 1) -> int:
    """The rollouts that fit in --total-steps, when each decision takes up to `replan` steps.

    Refuses sizes that would leave a remainder, a one-sample minibatch or nothing to do.
    """
    require(args.num_envs <= MOST_ENVS, f"--num-envs is at most {MOST_ENVS:,}. Lower it.")
    size = args.num_envs * args.num_steps
    product = f"--num-envs {args.num_envs} x --num-steps {args.num_steps} = {size} samples"
    require(
        args.minibatch_size >= 2 and size % args.minibatch_size == 0,
        f"A rollout has {product}, which --minibatch-size {args.minibatch_size} does not split.\n"
        f"Choose a minibatch size of at least 2 that divides {size}.",
    )
    require(
        args.total_steps >= size * replan,
        f"--total-steps {args.total_steps} is less than one rollout ({size * replan} steps).\n"
        "Raise it, or lower --num-envs or --num-steps.",
    )
    return args.total_steps // (size * replan)


def check_chunks(args: ChunkSizes) -> int:
    """The steps of each chunk that are executed."""
    replan = args.replan or args.horizon
    require(
        replan <= args.horizon,
        f"--replan {replan} is more than the --horizon of {args.horizon} predicted steps.",
    )
    return replan
