"""`PushT`: push a T-shaped block onto its outline. gym-pusht's task, as a policy sees it best.

The physics, the starts, the 300 steps and the bar of 0.95 coverage are gym-pusht's. What the policy
observes, how it acts and what it is paid are ours: docs/pusht.md gives them. In `PushTPixels`,
only gym-pusht's picture tells of the block.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from envs import pusht_rules as rules
from envs.pusht_rules import OBS_SIZE, STATE_SIZE, TIME_LIMIT
from shared.errors import import_extra, require


class PushT(gym.Env):
    """One world, stepped by gym-pusht itself. This is what --eval plays."""

    observation_space: gym.Space = gym.spaces.Box(-np.inf, np.inf, (OBS_SIZE,), np.float64)
    action_space = gym.spaces.Box(-1.0, 1.0, (2,), np.float32)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    info_keys = ("score",)  # logged without --info-keys
    batch_has_images = False

    def __init__(self, render_mode: str | None = None) -> None:
        self.world = import_extra("gym_pusht.envs", "pusht").PushTEnv(
            visualization_width=256, visualization_height=256
        )
        self.render_mode = render_mode

    @property
    def time_limit(self) -> int:
        return (self.spec and self.spec.max_episode_steps) or TIME_LIMIT

    def observe(self, state: np.ndarray, info: dict[str, Any]) -> Any:
        self.state = state[None]
        return rules.features(self.state, info["vel_agent"][None])[0]

    def target(self, action: np.ndarray) -> np.ndarray:
        return rules.targets(self.state[0, :2], action, self.state[0, 4])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.elapsed, self.best = 0, 0.0
        return self.observe(*self.world.reset(seed=seed, options=options)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        state, score, success, _, given = self.world.step(self.target(action))
        self.elapsed, self.best = self.elapsed + 1, max(self.best, score)
        late, reward = self.elapsed >= self.time_limit, float(rules.reward_for(given["coverage"]))
        info = {"success": success, "coverage": given["coverage"]}
        info |= {"score": self.best} if success or late else {}
        return self.observe(state, given), reward, success, late, info

    def render(self) -> Any:
        return self.world.render()

    def batched(self, env: gym.Env, num_envs: int, threads: int, **options: Any) -> Any:
        from envs.pusht_batch import PixelBatch, PushTBatch

        if options.get("warp"):
            return "PushT has other physics"
        batch = PixelBatch if self.batch_has_images else PushTBatch
        return batch(num_envs, self.time_limit, options.get("info_keys", ()))

    def convert_demos(self, obs: np.ndarray, actions: np.ndarray, lengths: np.ndarray) -> Any:
        """Demonstrations in gym-pusht's states and actions, as this task's."""
        if obs.shape[1] != STATE_SIZE or actions.shape[1] != 2:
            return obs, actions
        velocity = rules.recorded_velocities(obs[:, :2], actions, lengths)
        return rules.features(obs, velocity), rules.offsets(obs[:, :2], actions, obs[:, 4])


class PushTPixels(PushT):
    """It shows the picture, and the pusher's position and velocity. Actions are along its axes."""

    observation_space = gym.spaces.Dict(
        pixels=gym.spaces.Box(0, 255, (96, 96, 3), np.uint8),
        pusher=gym.spaces.Box(-np.inf, np.inf, (4,), np.float64),
    )
    batch_has_images = True

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.world.obs_type = "pixels"

    def observe(self, state: np.ndarray, info: dict[str, Any]) -> Any:
        self.position = info["pos_agent"]
        return {"pixels": state, "pusher": np.concatenate([self.position, info["vel_agent"]])}

    def target(self, action: np.ndarray) -> np.ndarray:
        return rules.targets(self.position, action, 0)

    def draw_demos(self, obs: np.ndarray) -> dict[str, np.ndarray]:
        """For demonstrations that have gym-pusht's states and no images."""
        from envs.pusht_batch import canvas

        require(obs.shape[1] == STATE_SIZE, "PushTPixels needs images, or gym-pusht's 5 states.")
        return {"pixels": canvas().draw(obs)}

    def convert_demos(self, obs: np.ndarray, actions: np.ndarray, lengths: np.ndarray) -> Any:
        """gym-pusht's states begin with the pusher's position, and LeRobot's have only that."""
        if obs.shape[1] not in (2, STATE_SIZE) or actions.shape[1] != 2:
            return obs, actions
        velocity = rules.recorded_velocities(obs[:, :2], actions, lengths)
        return np.hstack([obs[:, :2], velocity]), rules.offsets(obs[:, :2], actions, 0)
