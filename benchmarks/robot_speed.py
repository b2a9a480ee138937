"""PPO on the Furuta pendulum: as a batched Robot, and as the same task in a Gymnasium MujocoEnv.

    python benchmarks/robot_speed.py

It times the whole training loop, then the environments alone. Each figure comes from a fresh
process, and leaves out imports and set-up.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from common import ROOT, compare_speeds, loop_speed, save_results, warn_if_busy
from gymnasium.envs.mujoco import MujocoEnv
from gymnasium.spaces import Box

from algos import ppo_mujoco as ppo
from shared.make_envs import make_envs


class GymnasiumFuruta(MujocoEnv):
    """envs/furuta.py as one would write it for Gymnasium. A test holds the two together."""

    def __init__(self) -> None:
        self.metadata = {"render_modes": []}
        space = Box(-np.inf, np.inf, (5,), np.float64)
        super().__init__(str(ROOT / "envs/furuta.xml"), 4, space)

    def observe(self) -> np.ndarray:
        arm, pole = self.data.qpos
        return np.array([arm, np.cos(pole), np.sin(pole), *self.data.qvel])

    def reset_model(self) -> np.ndarray:
        random = self.np_random
        self.set_state(random.uniform(-0.3, 0.3, 2), 0.1 * random.standard_normal(2))
        return self.observe()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        self.do_simulation(action, self.frame_skip)
        arm, pole = self.data.qpos
        height, calm = (1 - np.cos(pole)) / 2, 1 + np.exp(-0.02 * self.data.qvel[1] ** 2)
        reward = height * calm / 2 - 0.01 * action[0] ** 2
        return self.observe(), reward, abs(arm) > 2.5, False, {"success": height > 0.99}


def training(env: str, steps: int, settings: dict[str, Any]) -> dict[str, float]:
    return loop_speed(ppo, ppo.Args(env=env, total_steps=steps, **settings))


def stepping(env: str, steps: int, settings: dict[str, Any]) -> dict[str, float]:
    args = ppo.Args(env=env, **settings)
    actions = np.random.default_rng(0).uniform(-1, 1, (steps // args.num_envs, args.num_envs, 1))
    with make_envs(args) as envs:
        start = time.perf_counter()
        for action in actions:
            envs.step(action)
        return {"sps": envs.steps / (time.perf_counter() - start)}


def main(steps: int = 204_800, repeats: int = 3, save: Path | None = None) -> None:
    warn_if_busy()
    results = []
    for sizes in ({}, {"num_envs": 256, "num_steps": 32, "minibatch_size": 2048}):
        limited = sizes | {"env_kwargs": {"max_episode_steps": 250}}
        worlds = sizes.get("num_envs", ppo.Args.num_envs)
        for work in (training, stepping):
            jobs: dict[str, tuple] = {
                "Robot": (work, "envs.furuta:Furuta", steps, sizes),
                "MujocoEnv": (work, "robot_speed:GymnasiumFuruta", steps, limited),
            }
            results += compare_speeds(f"{work.__name__}, {worlds} worlds", jobs, repeats)
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
