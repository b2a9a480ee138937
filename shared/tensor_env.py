"""A VectorEnv over a simulator that works in torch tensors, which stay on its device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shared.errors import require
from shared.spaces import ActionMap
from shared.vector_env import VectorEnv, first_seeds


class TensorActionMap(nn.Module):
    """ActionMap in torch. An exported policy ends with it too."""

    def __init__(self, action_map: ActionMap) -> None:
        super().__init__()
        self.discrete, self.shape = action_map.discrete, action_map.shape
        self.dtype = torch.from_numpy(np.zeros(1, action_map.dtype)).dtype
        for name in ["start"] if self.discrete else ["centre", "radius", "low", "high"]:
            values = torch.tensor(np.ravel(getattr(action_map, name)))
            self.register_buffer(name, values if self.discrete else values.float())

    def forward(self, actions: Tensor) -> Tensor:
        """[..., A] -> [..., *shape], or for a Discrete space [...] -> [...]"""
        space: Any = self
        if self.discrete:
            actions = (actions if self.shape else actions[..., None]) + space.start
        else:
            actions = (space.centre + space.radius * actions).clamp(space.low, space.high)
            actions = actions if self.dtype.is_floating_point else actions.round()
        return actions.to(self.dtype).reshape(*actions.shape[:-1], *self.shape)


def is_finite(obs: Any) -> Tensor:
    parts = obs.values() if isinstance(obs, dict) else [obs]
    return torch.stack([part.isfinite().flatten(1).all(1) for part in parts]).all(0)


class TensorEnv(VectorEnv):
    """Episodes are counted on the host, from one transfer a rollout.

    When `scoring`, only the first world's count, in case the simulator could not make just one.
    """

    def reset(self) -> None:
        self.obs = self.simulator.reset(first_seeds(self.seed, self.steps, self.num_envs))
        self.device = is_finite(self.obs).device
        self.mapping = TensorActionMap(self.action_map).to(self.device)
        self.nobody = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)  # type: ignore[assignment]
        self.first, self.decisions = ~self.nobody, 0
        self.unread: list[Tensor] = []
        self.returns, self.lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)

    def step(self, actions: Any, paused: Any = None) -> dict[str, Any]:
        step = self.advance(torch.as_tensor(actions, device=self.device), paused)
        self.end_decision()
        return step

    def advance(self, actions: Tensor, paused: Any) -> dict[str, Any]:
        paused = self.nobody if paused is None else torch.as_tensor(paused, device=self.device)
        outcome = self.simulator.step(self.mapping(actions), paused)
        next_obs, reward, terminated, truncated, success, self.obs = outcome
        step = {"next_obs": next_obs, "reward": reward.float(), "first": self.first}
        step |= {"terminated": terminated, "truncated": truncated}
        moved, ended = ~paused, terminated | truncated
        if (valid := getattr(self.simulator, "valid", None)) is not None:
            step["valid"], moved = valid, moved & valid
        self.first = ended | (self.first & ~moved)

        finite = is_finite(next_obs) & is_finite(self.obs) & reward.isfinite()
        columns = torch.stack([x.float() for x in (reward, moved, ended, success, finite)], dim=1)
        if self.info_keys:
            step |= self.named(self.simulator.info.nan_to_num())
            columns = torch.cat([columns, self.simulator.info], dim=1)
        self.unread.append(columns)
        return step

    def step_chunk(self, chunks: Any) -> dict[str, Any]:
        chunks = torch.as_tensor(chunks, device=self.device)
        total, executed = self.advance(chunks[:, 0], None), [~self.nobody]
        for i in range(1, chunks.shape[1]):
            ended = total["terminated"] | total["truncated"]
            step = self.advance(chunks[:, i], ended)
            executed.append(~ended)
            total["next_obs"] = torch.where(ended[:, None], total["next_obs"], step["next_obs"])
            for name in step.keys() - {"next_obs", "first"}:
                total[name] = total[name] + step[name]
        self.end_decision()
        return total | {"executed": torch.stack(executed, dim=1)}  # type: ignore[arg-type]

    def end_decision(self) -> None:
        self.decisions += 1
        has_fillers = getattr(self.simulator, "valid", None) is not None  # so no set length
        if self.scoring or has_fillers or self.decisions >= self.rollout_length:
            self.read()

    def read(self) -> None:
        """A rollout ends with this, so nothing is trained on a step that it refuses."""
        steps, self.unread, self.decisions = self.unread, [], 0
        counted = np.arange(self.num_envs) < (1 if self.scoring else self.num_envs)
        for columns in torch.stack(steps).cpu().numpy() if steps else ():
            reward, moved, ended, success, finite = columns[:, :5].T
            require(
                finite.all(),
                f"{self.name} returned a NaN or infinite observation or reward (world "
                f"{finite.argmin()}, after {self.steps} steps). Nothing was trained on it.",
            )
            self.count(reward, moved > 0, (ended > 0) & counted, success)
            self.infos += [columns[counted, 5:]] if self.info_keys else []

    def episode_stats(self) -> dict[str, float]:
        self.read()
        getattr(self.simulator, "report", lambda: None)()
        return super().episode_stats()
