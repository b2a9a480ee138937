"""One throw at two targets that pay the same: the smallest task with two right answers."""

from typing import Any

import gymnasium as gym
import numpy as np

GOALS = np.array([[-0.6, 0.0], [0.6, 0.0]])
RADIUS = 0.3


class TwoGoals(gym.Env):
    """The action is the point that is hit. Nothing in the observation favours either goal."""

    observation_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float32)
    action_space = gym.spaces.Box(-1.0, 1.0, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        hit = bool(np.linalg.norm(GOALS - action, axis=1).min() < RADIUS)
        return np.zeros(1, np.float32), float(hit), True, False, {"success": hit}
