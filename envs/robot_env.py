"""One world of a Robot as a Gymnasium environment: for scores, videos, clients and exports."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np


class RobotEnv(gym.Env):
    def __init__(self, task: Any, render_mode: str | None = None, **options: Any) -> None:
        self.task, self.options, self.render_mode = task, options, render_mode
        self.robot = robot = task(1, 1, **options)
        self.dt, self.info_keys = robot.dt, robot.reward_terms
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / robot.dt)}
        sizes = {"policy": robot.obs_size, "critic": robot.critic_size}
        boxes = [(k, gym.spaces.Box(-np.inf, np.inf, (x,), np.float64)) for k, x in sizes.items()]
        self.observation_space = gym.spaces.Dict(boxes) if robot.critic_size else boxes[0][1]
        limited = robot.model.actuator_ctrllimited.reshape(-1, 1)
        low, high = np.where(limited, robot.model.actuator_ctrlrange, [-1, 1]).astype("f4").T
        self.action_space = robot.action_space or gym.spaces.Box(low, high)
        self.renderer: Any = None
        self.seeded, self.scoring, self.as_made = False, False, copy.deepcopy(robot.own_state())
        robot.curriculum(1.0)  # unless a trainer tells of its progress

    def batched(self, env: gym.Env, num_envs: int, threads: int, **options: Any) -> Any:
        limit: Any = (
            {"max_episode_steps": x} if (x := env.spec and env.spec.max_episode_steps) else {}
        )
        return self.task(num_envs, threads, **options, **self.options | limit)

    def between_rollouts(self, progress: float | None) -> None:
        self.scoring = progress is None
        self.robot.between_rollouts(progress)

    def observation(self, rows: np.ndarray) -> Any:
        policy, critic = np.split(rows[0].copy(), [self.robot.obs_size])
        return {"policy": policy, "critic": critic} if len(critic) else policy

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        robot = self.robot
        if self.scoring:  # every episode meets the same task, whatever the last has made of it
            for name in robot.own_state().keys() - self.as_made.keys():
                delattr(robot, name)
            for name in self.as_made.keys() - {"episode_key"}:
                setattr(robot, name, copy.deepcopy(self.as_made[name]))
            robot.between_rollouts(None)
        if seed is None and self.seeded:
            return self.observation(robot.restart(~robot.nobody)), {}
        self.seeded = True
        return self.observation(robot.reset([abs(self.np_random_seed)])), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        robot = self.robot
        step, info = robot.step_without_resets(np.asarray(action)[None], robot.nobody)
        info = {name: x[0] if np.ndim(x) else x for name, x in info.items()}
        # A limit given to gym.make replaces the class's own.
        limit = (self.spec and self.spec.max_episode_steps) or robot.max_episode_steps
        ends = bool(step.terminated[0]), bool(robot.elapsed[0] >= limit)
        info = {"diverged": True} if step.diverged[0] else info
        return self.observation(step.obs), float(step.reward[0]), *ends, info

    def render(self) -> Any:
        """From the model's first camera, if it has one."""
        from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

        batch, earlier = self.robot.data.batch, self.renderer
        model = earlier.model if earlier else batch.get_model(0)
        data = batch.get_data(0, earlier and earlier.data)
        mujoco.mj_forward(model, data)
        camera: Any = {"camera_id": 0} if model.ncam else {}
        self.renderer = earlier or MujocoRenderer(model, data, width=480, height=480, **camera)
        return self.renderer.render("rgb_array")

    def close(self) -> None:
        if self.renderer:
            self.renderer.close()

    # ---- For an export ----

    def describe(self) -> dict[str, Any]:
        robot = self.robot
        return {
            "observation": {name: x.shape[1] for name, x in robot.observation_groups()[0].items()},
            "history_length": robot.history_length,
            "actuators": [robot.model.actuator(i).name for i in range(robot.model.nu)],
        }

    def world_values(self) -> dict[str, np.ndarray]:
        """What `control` may read beside the action. An export takes as inputs those it does."""
        robot = self.robot
        return {name: getattr(robot, name) for name in ["qpos", "qvel", *sorted(robot.kept)]}

    @property
    def has_control(self) -> bool:
        return self.robot.control.__qualname__ != "Robot.control"

    def record_control(self, calls: list[Any], most: int) -> None:
        """From now on, keep what `control` is given and what it returns."""
        control = self.robot.control

        def recorded(action: np.ndarray) -> Any:
            given = copy.deepcopy((action, self.world_values()))
            ctrl = control(action)
            if len(calls) < most:
                calls.append((*given, np.array(ctrl)))
            return ctrl

        self.robot.control = recorded

    def pure_control(self, xp: Any, array: Callable) -> Callable[..., dict[str, Any]]:
        """`control` on torch's tensors, cut off from the simulation.

        The function takes the action and `world_values` by name. It gives `ctrl`, and as
        `next_<name>` each of those values that `control` has changed.
        """
        twin, hidden = copy.copy(self.robot), {"random", "qpos", "qvel", "ctrl", *self.robot.kept}
        hidden |= {*self.robot.data.fields, "nobody", "unknown"}
        vars(twin).update({k: array(x) for k, x in vars(twin).items() if type(x) is np.ndarray})
        twin.xp, twin.array = xp, array

        def control(action: Any, **given: Any) -> dict[str, Any]:
            for name in hidden:
                vars(twin).pop(name, None)
            given = {name: x.clone() for name, x in given.items()}
            vars(twin).update(given)
            twin.data = type("data", (), {x: given[x] for x in given.keys() & {"qpos", "qvel"}})
            outputs = {"ctrl": type(twin).control(twin, action.clone())}
            for name, x in given.items():
                if vars(twin)[name] is not x or x._version:  # replaced, or written in place
                    outputs[f"next_{name}"] = vars(twin)[name]
            return outputs

        return control
