"""`PushT`: push a T-shaped block onto its outline. gym-pusht's task, as a policy sees it best.

The physics, the starts, the 300 steps and the bar of 0.95 coverage are gym-pusht's. What the policy
observes, how it acts and what it is paid are ours: docs/pusht.md gives them.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from envs.pusht_rules import (
    CURVE,
    FINE,
    OBS_SIZE,
    STATE_SIZE,
    TIME_LIMIT,
    features,
    pairs,
    points,
    pusher_velocities,
    reward_for,
    targets,
)
from shared.errors import import_extra


class PushT(gym.Env):
    """One world, stepped by gym-pusht itself. This is what --eval plays."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (OBS_SIZE,), np.float64)
    action_space = gym.spaces.Box(-1.0, 1.0, (2,), np.float32)
    info_keys = ("score",)  # logged without --info-keys

    def __init__(self, render_mode: str | None = None) -> None:
        self.world = import_extra("gym_pusht.envs", "pusht").PushTEnv(
            visualization_width=256, visualization_height=256
        )
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    @property
    def time_limit(self) -> int:
        return (self.spec and self.spec.max_episode_steps) or TIME_LIMIT

    def observe(self, state: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        self.state = state[None]
        return features(self.state, info["vel_agent"][None])[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.elapsed, self.best = 0, 0.0
        return self.observe(*self.world.reset(seed=seed, options=options)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        state, score, success, _, given = self.world.step(targets(self.state, action[None])[0])
        self.elapsed, self.best = self.elapsed + 1, max(self.best, score)
        late, reward = self.elapsed >= self.time_limit, float(reward_for(given["coverage"]))
        info = {"success": success, "coverage": given["coverage"]}
        info |= {"score": self.best} if success or late else {}
        return self.observe(state, given), reward, success, late, info

    def render(self) -> Any:
        return self.world.render()

    def batched(self, env: gym.Env, num_envs: int, threads: int, **options: Any) -> Any:
        from envs.pusht_batch import PushTBatch

        if options.get("warp"):
            return "PushT has other physics"
        return PushTBatch(num_envs, self.time_limit, options.get("info_keys", ()))

    def convert_demos(self, obs: np.ndarray, actions: np.ndarray, lengths: np.ndarray) -> Any:
        """Demonstrations in gym-pusht's states and actions, as this task's."""
        if obs.shape[1] != STATE_SIZE or actions.shape[1] != 2:
            return obs, actions
        velocity, starts = np.zeros_like(actions), set(lengths.cumsum())
        for t in range(1, len(obs)):  # the files hold no velocities, but the actions imply them
            if t not in starts:
                velocity[t] = pusher_velocities(obs[t - 1, :2], velocity[t - 1], actions[t - 1])[-1]
        offset = pairs(points(actions - obs[:, :2]) * np.exp(-1j * obs[:, 4]))
        return features(obs, velocity), np.arcsinh(offset / FINE) / CURVE
