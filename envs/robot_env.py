"""One world of a Robot as a Gymnasium environment, with a camera."""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np


class RobotEnv(gym.Env):
    def __init__(self, task: Any, render_mode: str | None = None, **options: Any) -> None:
        self.task, self.options, self.render_mode = task, options, render_mode
        self.robot = robot = task(1, 1, **options)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / robot.dt)}
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (robot.obs_size,), np.float64)
        limited = robot.model.actuator_ctrllimited.reshape(-1, 1)
        low, high = np.where(limited, robot.model.actuator_ctrlrange, [-1, 1]).astype("f4").T
        self.action_space = gym.spaces.Box(low, high)
        self.renderer: Any = None

    def batched(self, env: gym.Env, num_envs: int, threads: int, **options: Any) -> Any:
        limit: Any = (
            {"max_episode_steps": x} if (x := env.spec and env.spec.max_episode_steps) else {}
        )
        return self.task(num_envs, threads, **options, **self.options, **limit)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.robot.data.rngs = [self.np_random]
        self.robot.restart(np.array([0]))
        return self.robot.observe()[0].copy(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        robot, actions = self.robot, np.asarray(action)[None]
        robot.simulate(actions, np.array([0]))
        robot.elapsed = robot.elapsed + 1
        reward, terminated = float(robot.reward(actions)[0]), bool(robot.terminated()[0])
        info = {name: values[0] for name, values in robot.metrics(actions).items()}
        # A limit given to gym.make replaces the class's own.
        limit = (self.spec and self.spec.max_episode_steps) or robot.max_episode_steps
        return robot.observe()[0].copy(), reward, terminated, bool(robot.elapsed[0] >= limit), info

    def render(self) -> Any:
        """From the model's first camera, if it has one."""
        from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

        model = self.robot.model
        data = self.robot.data.batch.get_data(0, self.renderer and self.renderer.data)
        mujoco.mj_forward(model, data)
        camera: Any = {"camera_id": 0} if model.ncam else {}
        self.renderer = self.renderer or MujocoRenderer(
            model, data, width=480, height=480, **camera
        )
        return self.renderer.render("rgb_array")

    def close(self) -> None:
        if self.renderer:
            self.renderer.close()
