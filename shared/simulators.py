"""Stepping many copies of a Gymnasium environment: the interface, and the plain way."""

from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from shared.errors import require


class Simulator(Protocol):
    """N environments with flat observations. Each one resets itself as its episode ends.

    One that also has `snapshot()` and `restore(snapshot)` is saved in checkpoints.
    """

    def reset(self, seeds: list[int]) -> np.ndarray: ...

    def step(self, actions: np.ndarray, paused: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns fresh arrays: next_obs, reward, terminated, truncated, success, obs.

        `next_obs` is where the action led. `obs` is what to act on now: the same, or the start
        of a new episode. `success` is NaN where the environment reports none. Environments marked
        in `paused` stand still: their reward is 0, they do not end, and they repeat their `obs`.
        """

    def close(self) -> None: ...


class InProcess:
    """Resets by hand: Gymnasium's vector environments would spend a filler step on each reset."""

    def __init__(self, envs: list[gym.Env]) -> None:
        self.envs, self.space = envs, envs[0].observation_space

    def flatten(self, obs: Any) -> np.ndarray:
        # A copy, since an environment may write its next observation into the same array.
        return np.array(gym.spaces.flatten(self.space, obs), np.float32)

    def reset(self, seeds: list[int]) -> np.ndarray:
        starts = [env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds, strict=True)]
        self.obs = [self.flatten(obs) for obs in starts]
        return np.stack(self.obs)

    def step(self, actions: np.ndarray, paused: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = []
        for env, action, wait, obs in zip(self.envs, actions, paused, self.obs, strict=True):
            if wait:
                rows.append((obs, 0.0, False, False, np.nan, obs))
                continue
            outcome = env.step(action)
            require(
                len(outcome) == 5, "step must return (obs, reward, terminated, truncated, info)."
            )
            raw, reward, terminated, truncated, info = outcome
            obs = next_obs = self.flatten(raw)
            if terminated or truncated:
                obs = self.flatten(env.reset()[0])
            reward = np.asarray(reward, np.float64).item()
            success = np.asarray(info.get("success", info.get("is_success")), np.float64).item()
            rows.append((next_obs, reward, bool(terminated), bool(truncated), success, obs))
        self.obs = [row[-1] for row in rows]
        return tuple(np.array(column) for column in zip(*rows, strict=True))

    def close(self) -> None:
        for env in self.envs:
            env.close()
