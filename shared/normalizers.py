"""Running normalisers. They are modules, so their statistics are saved with the policy.

Applying one never changes it: only `update` does. That is what keeps the statistics fixed
between acting and learning, and frozen in evaluation.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent
from torch.nn.functional import pad

from shared import ranks


class RunningMoments(nn.Module):
    """Mean and variance per feature of everything seen so far, accumulated in float64."""

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("var", torch.ones(shape, dtype=torch.float64))

    def update(self, x: Tensor, over_ranks: bool = False) -> None:
        """`over_ranks`, it also takes in the other ranks' batches, which must be as large."""
        x = x.reshape(-1, *self.mean.shape).double()
        mean, size = x.mean(dim=0), len(x) * (ranks.world_size() if over_ranks else 1)
        if over_ranks:
            ranks.average([mean])
        var = (x - mean).square().mean(dim=0)
        if over_ranks:
            ranks.average([var])
        self.count += size
        share, gap = size / self.count, mean - self.mean
        self.mean += share * gap
        self.var.copy_((1 - share) * self.var + share * var + share * (1 - share) * gap**2)


class ObservationNormalizer(nn.Module):
    """Maps each feature to zero mean and unit variance, clipped to [-clip, clip]."""

    shift: Tensor
    scale: Tensor

    def __init__(self, size: int, clip: float = 5.0) -> None:
        super().__init__()
        self.moments, self.clip = RunningMoments(size), clip
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.shift) * self.scale).clamp(-self.clip, self.clip)

    def update(self, obs: Tensor, over_ranks: bool = False) -> None:
        self.moments.update(obs, over_ranks)
        self.shift.copy_(self.moments.mean)
        self.scale.copy_((self.moments.var + 1e-8).rsqrt())

    def unscale_constant_features(self) -> None:
        """For statistics that will stay frozen, as a clone's do.

        Divided by a deviation near zero, the least change in such a feature would reach the clip.
        """
        rounding = 1e-5 + 1e-6 * self.moments.mean.abs()
        self.scale[self.moments.var.sqrt() < rounding] = 1.0


class RewardNormalizer(nn.Module):
    """Divides rewards by the standard deviation of their discounted sum.

    No mean is subtracted: that would change what staying alive is worth. The sum restarts with
    every episode, also after a time limit, where Gymnasium's NormalizeReward carries it on.
    """

    running: Tensor

    def __init__(self, num_envs: int, gamma: float, clip: float = 10.0) -> None:
        super().__init__()
        self.moments, self.gamma, self.clip = RunningMoments(), gamma, clip
        self.register_buffer("running", torch.zeros(num_envs))

    def forward(self, reward: Tensor) -> Tensor:
        return (reward * (self.moments.var + 1e-8).rsqrt().float()).clamp(-self.clip, self.clip)

    def update(self, reward: Tensor, first: Tensor) -> None:
        """Take in a rollout, [T, N]. `first` marks the first step of each episode."""
        sums = [self.running]
        for step_reward, decay in zip(reward, self.gamma * ~first, strict=True):
            sums.append(step_reward.addcmul(decay, sums[-1]))
        self.moments.update(torch.stack(sums[1:]))
        self.running.copy_(sums[-1])


def categorical(logits: Tensor, mask: Any = None, choices: Sequence[int] = ()) -> Distribution:
    """Logits, normalised over the legal actions. `choices` are a MultiDiscrete's parts' sizes."""
    impossible = -1e9  # not -inf, which the entropy would multiply by zero
    if mask is not None:
        logits = logits.masked_fill(~torch.as_tensor(mask, device=logits.device), impossible)
    if not choices:
        return Categorical(logits=logits, validate_args=False)
    # One categorical for each part of the action, padded to the largest.
    parts = logits.split(list(choices), dim=-1)
    padded = [pad(x, (0, max(choices) - x.shape[-1]), value=impossible) for x in parts]
    each = Categorical(logits=torch.stack(padded, dim=-2), validate_args=False)
    return Independent(each, 1, validate_args=False)
