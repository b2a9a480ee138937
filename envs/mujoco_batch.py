"""Gymnasium's five v5 locomotion tasks as Robots, so that all copies step in one call.

The model, the options and the spaces come from Gymnasium's own environment. Only the
observation, the reward and the health test are restated here, for a whole batch at once.
tests/test_mujoco_batch.py holds them to Gymnasium's over whole episodes.
"""

import inspect
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from envs.robot import Robot


def between(x: Any, bounds: tuple[float, float]) -> Any:
    return (bounds[0] < x) & (x < bounds[1])


class Locomotion(Robot):
    """What the tasks have in common: move forward, spend little effort, stay upright."""

    hidden_positions = 1  # leading entries of qpos that say where the robot is, not how it stands
    normal_velocity_noise = False  # at a reset; uniform otherwise
    uses_bodies = False  # reads body positions and contact forces, not only qpos and qvel
    x: Any  # forward position after the last step

    def __init__(self, env: gym.Env, num_envs: int, threads: int, **options: Any) -> None:
        task: Any = env.unwrapped
        names = inspect.signature(type(task)).parameters
        settings = {name: vars(task).get(f"_{name}") for name in names}
        never_falls = {"healthy_reward": 0.0, "terminate_when_unhealthy": False}  # HalfCheetah
        self.options = SimpleNamespace(**never_falls | settings)
        self.task, self.frame_skip, self.reads_cfrc_ext = task, task.frame_skip, self.uses_bodies
        self.init_qpos, self.init_qvel = task.init_qpos, task.init_qvel
        self.max_episode_steps = (env.spec and env.spec.max_episode_steps) or np.inf
        super().__init__(num_envs, threads, **options)

    def load_model(self) -> Any:
        return self.task.model

    def start(self, random: Any) -> dict[str, Any]:
        """Draws the same random numbers as Gymnasium does."""
        scale, nq, nv = self.options.reset_noise_scale, self.model.nq, self.model.nv
        qpos = self.array(self.init_qpos) + random.uniform(-scale, scale, nq)
        normal = self.normal_velocity_noise
        noise = scale * random.normal(nv) if normal else random.uniform(-scale, scale, nv)
        return {"qpos": qpos, "qvel": self.array(self.init_qvel) + noise, "x": 0.0}

    def started(self, worlds: Any) -> None:
        self.x = self.xp.where(self.elapsed == 0, self.position(), self.x)

    def position(self) -> Any:
        return self.xp.asarray(self.qpos[:, 0], copy=True)

    def observe(self) -> Any:
        return self.xp.concatenate([self.pose(), self.qvel.clip(-10, 10)], axis=1)

    def pose(self) -> Any:
        hide = self.options.exclude_current_positions_from_observation
        return self.qpos[:, self.hidden_positions if hide else 0 :]

    def healthy(self) -> Any:
        raise NotImplementedError

    def cost(self, actions: Any) -> Any:
        return self.options.ctrl_cost_weight * self.xp.square(actions).sum(axis=1)

    def reward(self, action: Any) -> Any:
        x_before, self.x = self.x, self.position()
        self.velocity, self.upright = (self.x - x_before) / self.dt, self.healthy()
        forward = self.options.forward_reward_weight * self.velocity
        return forward + self.upright * self.options.healthy_reward - self.cost(action)

    def terminated(self) -> Any:
        return ~self.upright & bool(self.options.terminate_when_unhealthy)

    def metrics(self, action: Any) -> dict[str, Any]:
        return {"x_position": self.qpos[:, 0], "x_velocity": self.velocity}


class Walker2d(Locomotion):
    def healthy(self) -> Any:
        tall = between(self.qpos[:, 1], self.options.healthy_z_range)
        return tall & between(self.qpos[:, 2], self.options.healthy_angle_range)


class Hopper(Walker2d):
    def healthy(self) -> Any:
        state = self.xp.concatenate([self.qpos[:, 2:], self.qvel], axis=1)
        return super().healthy() & between(state, self.options.healthy_state_range).all(axis=1)


class HalfCheetah(Locomotion):
    normal_velocity_noise, njmax = True, 128

    def observe(self) -> Any:
        return self.xp.concatenate([self.pose(), self.qvel], axis=1)

    def healthy(self) -> Any:
        return self.elapsed >= 0


class Ant(Locomotion):
    hidden_positions, normal_velocity_noise, uses_bodies, njmax = 2, True, True, 128

    def position(self) -> Any:
        body = self.model.body(self.options.main_body).id
        return self.xp.asarray(self.data.xpos[:, body, 0], copy=True)

    def contact_forces(self) -> Any:
        return self.data.cfrc_ext.clip(*self.options.contact_force_range)

    def observe(self) -> Any:
        parts = [self.pose(), self.qvel]
        if self.options.include_cfrc_ext_in_observation:
            parts.append(self.contact_forces()[:, 1:].reshape(len(self.qpos), -1))
        return self.xp.concatenate(parts, axis=1)

    def healthy(self) -> Any:
        low, high = self.options.healthy_z_range
        finite = self.xp.isfinite(self.qpos).all(axis=1) & self.xp.isfinite(self.qvel).all(axis=1)
        return finite & (low <= self.qpos[:, 2]) & (self.qpos[:, 2] <= high)

    def cost(self, actions: Any) -> Any:
        contact = self.xp.square(self.contact_forces()).sum(axis=(1, 2))
        return super().cost(actions) + self.options.contact_cost_weight * contact


class Humanoid(Locomotion):
    hidden_positions, uses_bodies, njmax = 2, True, 256

    def position(self) -> Any:
        mass = self.array(self.model.body_mass)
        return (self.data.xipos[:, :, 0] * mass).sum(axis=1) / mass.sum()

    def observe(self) -> Any:
        optional = {  # without the world body and the free joint
            "cinert": self.data.cinert[:, 1:],
            "cvel": self.data.cvel[:, 1:],
            "qfrc_actuator": self.data.qfrc_actuator[:, 6:],
            "cfrc_ext": self.data.cfrc_ext[:, 1:],
        }
        parts = [self.pose(), self.qvel]
        for name, values in optional.items():
            if getattr(self.options, f"include_{name}_in_observation"):
                parts.append(values.reshape(len(values), -1))
        return self.xp.concatenate(parts, axis=1)

    def healthy(self) -> Any:
        return between(self.qpos[:, 2], self.options.healthy_z_range)

    def cost(self, actions: Any) -> Any:
        forces = self.xp.square(self.data.cfrc_ext).sum(axis=(1, 2))
        contact = self.options.contact_cost_weight * forces
        return super().cost(self.ctrl) + contact.clip(*self.options.contact_cost_range)


TASKS: dict[str, type[Locomotion]] = {
    "Hopper-v5": Hopper,
    "HalfCheetah-v5": HalfCheetah,
    "Walker2d-v5": Walker2d,
    "Ant-v5": Ant,
    "Humanoid-v5": Humanoid,
}


def batched(
    env: gym.Env, num_envs: int, threads: int, info_keys: Sequence[str] = (), **options: Any
) -> Locomotion | str:
    """The batched version of one of Gymnasium's environments, or the reason why there is none."""
    task = env.unwrapped
    name = type(task).__name__.removesuffix("Env") + "-" + type(task).__module__[-2:]
    if name not in TASKS or not env.spec:
        return "it has no batched version"
    if special := {"xml_file", "render_mode"} & set(env.spec.kwargs):
        return f"the batched version does not take {min(special)}"
    if missing := set(info_keys) - {"x_position", "x_velocity"}:
        return f"the batched version has no info {min(missing)}"
    if patched := [key for key in vars(task) if callable(getattr(type(task), key, None))]:
        return f"the batched version lacks its own {patched[0]}"
    return TASKS[name](env, num_envs, threads, info_keys=info_keys, **options)
