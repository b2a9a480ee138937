"""`PushT`: push a T-shaped block onto its outline. gym-pusht's task, as a policy sees it best.

The physics, the starts, the 300 steps and the bar of 0.95 coverage are gym-pusht's. What the policy
observes, how it acts and what it is paid are ours: docs/pusht.md gives them.
Points and vectors are complex numbers here, so that a rotation is a product.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from shared.errors import import_extra

GOAL, GOAL_ANGLE = 256 + 256j, np.pi / 4
BAR, TIME_LIMIT, SUCCESS_REWARD = 0.95, 300, 30.0
FINE, CURVE = 15.0, 3.3  # an action a stands for FINE * sinh(CURVE * a) pixels
STATE_SIZE, OBS_SIZE = 5, 17


def points(xy: np.ndarray) -> np.ndarray:
    return xy[..., 0] + 1j * xy[..., 1]


def pairs(z: np.ndarray) -> np.ndarray:
    return np.stack([z.real, z.imag], axis=-1)


def features(state: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """From gym-pusht's states, [N, 5], and the pusher's velocities, [N, 2]."""
    pusher, block, angle = points(state[:, :2]), points(state[:, 2:4]), state[:, 4]
    to_block = np.exp(-1j * angle)  # turns a vector into the block's frame
    gap, turn = (GOAL - block) * to_block, np.exp(1j * GOAL_ANGLE) * to_block
    in_world = [pusher / 512, block / 512]  # the walls matter too
    in_block = [(pusher - block) * to_block / 100, points(velocity) * to_block / 100, gap / 100]
    # Success is a matter of a few pixels and degrees, which these magnify.
    close_up = [np.tanh(gap.real / 15), np.tanh(gap.imag / 15), np.tanh(np.angle(turn) / 0.2)]
    vectors = np.stack([*in_world, *in_block, turn, (GOAL - pusher) * to_block / 100], axis=1)
    return np.column_stack([pairs(vectors).reshape(len(state), -1), *close_up])


def targets(state: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """gym-pusht's actions, [N, 2]. Ours are offsets from the pusher, in the block's frame."""
    offset = points(FINE * np.sinh(CURVE * actions.astype(np.float64))) * np.exp(1j * state[:, 4])
    return (state[:, :2] + pairs(offset)).clip(0, 512)


def pusher_velocities(position: np.ndarray, velocity: np.ndarray, target: np.ndarray) -> list[Any]:
    """In each of a step's ten physics steps. The pusher is kinematic: the block cannot move it."""
    velocities = []
    for _ in range(10):
        velocity = velocity + (100 * (target - position) - 20 * velocity) * 0.01
        position = position + velocity * 0.01
        velocities.append(velocity)
    return velocities


def reward_for(coverage: Any) -> Any:
    """From -1 with no overlap to 0 at the bar, so that it never pays to wait, and then a prize.

    Halving what is uncovered always earns the same, so the last pixels count as much as the first.
    """
    uncovered = np.maximum(1 - coverage, 1 - BAR)
    return np.where(coverage > BAR, SUCCESS_REWARD, np.log(uncovered) / np.log(1 - BAR) - 1)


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
