"""CartPole-v1 without its two velocities, so that a policy needs memory to balance the pole."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv


class CartPoleNoVel(CartPoleEnv):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        full: Any = self.observation_space
        self.observation_space = gym.spaces.Box(full.low[::2], full.high[::2])

    def reset(self, **options: Any) -> tuple[np.ndarray, dict]:
        obs, info = super().reset(**options)
        return obs[::2], info

    def step(self, action: Any) -> Any:
        obs, *outcome = super().step(action)
        return obs[::2], *outcome


def make(**options: Any) -> gym.Env:
    return gym.wrappers.TimeLimit(CartPoleNoVel(**options), 500)
