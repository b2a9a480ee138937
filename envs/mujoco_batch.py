"""Gymnasium's five v5 locomotion tasks, with all copies stepped in one call on a thread pool.

The model, the options and the spaces come from Gymnasium's own environment. Only the
observation, the reward and the health test are restated here, for a whole batch at once.
tests/test_mujoco_batch.py holds them to Gymnasium's over whole episodes.
"""

import inspect
import time
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from mujoco.batch import Batch


def between(x: np.ndarray, bounds: tuple[float, float]) -> np.ndarray:
    return (bounds[0] < x) & (x < bounds[1])


class Locomotion:
    """What the tasks have in common: move forward, spend little effort, stay upright."""

    hidden_positions = 1  # leading entries of qpos that say where the robot is, not how it stands
    normal_velocity_noise = False  # at a reset; uniform otherwise
    uses_bodies = False  # reads body positions and contact forces, not only qpos and qvel

    def __init__(self, env: gym.Env, num_envs: int, threads: int) -> None:
        assert env.spec is not None
        task: Any = env.unwrapped
        defaults = {k: p.default for k, p in inspect.signature(type(task)).parameters.items()}
        self.options = SimpleNamespace(**{**defaults, **env.spec.kwargs})
        self.time_limit = env.spec.max_episode_steps or np.inf
        self.model, self.frame_skip, self.dt = task.model, task.frame_skip, task.dt
        self.init_qpos, self.init_qvel = task.init_qpos, task.init_qvel

        self.batch = Batch(self.model, num_envs, threads, persistent=self.uses_bodies)
        self.qpos, self.qvel, self.ctrl = self.batch.qpos, self.batch.qvel, self.batch.ctrl
        self.cfrc_ext = np.zeros((num_envs, self.model.nbody, 6))
        self.scratch = mujoco.MjData(self.model)
        self.x = np.zeros(num_envs)  # forward position after the last step
        self.elapsed = np.zeros(num_envs, np.int64)
        self.rngs: list[np.random.Generator] = []
        self.physics_seconds = 0.0
        self.observe(), self.position()  # a derived field is filled only once it has been asked for

    def position(self) -> np.ndarray:
        return self.qpos[:, 0].copy()

    def observe(self) -> np.ndarray:
        return np.concatenate([self.pose(), self.qvel.clip(-10, 10)], axis=1)

    def pose(self) -> np.ndarray:
        hide = self.options.exclude_current_positions_from_observation
        return self.qpos[:, self.hidden_positions * hide :]

    def healthy(self) -> np.ndarray:
        raise NotImplementedError

    def cost(self, actions: np.ndarray) -> np.ndarray:
        return self.options.ctrl_cost_weight * np.square(actions).sum(axis=1)

    def reset(self, seeds: list[int]) -> np.ndarray:
        self.rngs = [np.random.default_rng(seed) for seed in seeds]
        self.restart(np.arange(len(seeds)))
        return self.observe()

    def restart(self, ids: np.ndarray) -> None:
        """Start new episodes, drawing the same random numbers as Gymnasium does."""
        self.batch.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE)
        scale, nq, nv = self.options.reset_noise_scale, self.model.nq, self.model.nv
        for i in ids:
            rng = self.rngs[i]
            self.qpos[i] = self.init_qpos + rng.uniform(-scale, scale, nq)
            if self.normal_velocity_noise:
                self.qvel[i] = self.init_qvel + scale * rng.standard_normal(nv)
            else:
                self.qvel[i] = self.init_qvel + rng.uniform(-scale, scale, nv)
        if self.uses_bodies:
            self.batch.forward(ids)
            self.cfrc_ext[ids] = 0
        self.x[ids] = self.position()[ids]
        self.elapsed[ids] = 0

    def simulate(self, actions: np.ndarray, ids: np.ndarray) -> None:
        start = time.perf_counter()
        self.ctrl[:] = actions
        self.batch.step(ids, nstep=self.frame_skip)
        if self.uses_bodies:
            # Stepping leaves cfrc_ext unfilled. A force sensor would fill it, but at the first
            # Runge-Kutta stage, where Gymnasium reads it after the last. So do as Gymnasium does.
            for i in ids:
                mujoco.mj_rnePostConstraint(self.model, self.batch.get_data(i, self.scratch))
                self.cfrc_ext[i] = self.scratch.cfrc_ext
        self.physics_seconds += time.perf_counter() - start

    def step(self, actions: np.ndarray, paused: np.ndarray) -> tuple[np.ndarray, ...]:
        """See shared.simulators.Simulator."""
        moving = ~paused
        self.simulate(actions, moving.nonzero()[0])
        x_before, self.x = self.x, self.position()
        self.elapsed += moving
        healthy = self.healthy()
        forward = self.options.forward_reward_weight * ((self.x - x_before) / self.dt)
        reward = forward + healthy * self.options.healthy_reward - self.cost(actions)
        reward *= moving
        terminated = moving & ~healthy & bool(self.options.terminate_when_unhealthy)
        truncated = self.elapsed >= self.time_limit

        obs = next_obs = self.observe()
        ended = np.flatnonzero(terminated | truncated)
        if len(ended):
            self.restart(ended)
            obs = next_obs.copy()
            obs[ended] = self.observe()[ended]
        return next_obs, reward, terminated, truncated, np.full(len(obs), np.nan), obs

    def snapshot(self) -> dict[str, Any]:
        return {
            "state": self.batch.state.tolist(),
            "x": self.x.tolist(),
            "elapsed": self.elapsed.tolist(),
            "rngs": [rng.bit_generator.state for rng in self.rngs],
        }

    def restore(self, snapshot: dict[str, Any]) -> bool:
        if np.shape(snapshot["state"]) != self.batch.state.shape:  # another MuJoCo's layout
            return False
        self.batch.state[:] = snapshot["state"]
        self.x[:], self.elapsed[:] = snapshot["x"], snapshot["elapsed"]
        for rng, state in zip(self.rngs, snapshot["rngs"], strict=True):
            rng.bit_generator.state = state
        return True

    def close(self) -> None:
        """The thread pool ends when the batch is collected."""


class Walker2d(Locomotion):
    def healthy(self) -> np.ndarray:
        tall = between(self.qpos[:, 1], self.options.healthy_z_range)
        return tall & between(self.qpos[:, 2], self.options.healthy_angle_range)


class Hopper(Walker2d):
    def healthy(self) -> np.ndarray:
        state = np.concatenate([self.qpos[:, 2:], self.qvel], axis=1)
        return super().healthy() & between(state, self.options.healthy_state_range).all(axis=1)


class HalfCheetah(Locomotion):
    normal_velocity_noise = True

    def __init__(self, env: gym.Env, num_envs: int, threads: int) -> None:
        super().__init__(env, num_envs, threads)
        self.options.healthy_reward, self.options.terminate_when_unhealthy = 0.0, False

    def observe(self) -> np.ndarray:
        return np.concatenate([self.pose(), self.qvel], axis=1)

    def healthy(self) -> np.ndarray:
        return np.ones(len(self.qpos), bool)


class Ant(Locomotion):
    hidden_positions, normal_velocity_noise, uses_bodies = 2, True, True

    def position(self) -> np.ndarray:
        return self.batch.xpos[:, self.model.body(self.options.main_body).id, 0].copy()

    def contact_forces(self) -> np.ndarray:
        return self.cfrc_ext.clip(*self.options.contact_force_range)

    def observe(self) -> np.ndarray:
        parts = [self.pose(), self.qvel]
        if self.options.include_cfrc_ext_in_observation:
            parts.append(self.contact_forces()[:, 1:].reshape(len(self.qpos), -1))
        return np.concatenate(parts, axis=1)

    def healthy(self) -> np.ndarray:
        low, high = self.options.healthy_z_range
        finite = np.isfinite(self.qpos).all(axis=1) & np.isfinite(self.qvel).all(axis=1)
        return finite & (low <= self.qpos[:, 2]) & (self.qpos[:, 2] <= high)

    def cost(self, actions: np.ndarray) -> np.ndarray:
        contact = np.square(self.contact_forces()).sum(axis=(1, 2))
        return super().cost(actions) + self.options.contact_cost_weight * contact


class Humanoid(Locomotion):
    hidden_positions, uses_bodies = 2, True

    def position(self) -> np.ndarray:
        mass = self.model.body_mass
        return (self.batch.xipos[:, :, 0] * mass).sum(axis=1) / mass.sum()

    def observe(self) -> np.ndarray:
        optional = {  # without the world body and the free joint
            "cinert": self.batch.cinert[:, 1:],
            "cvel": self.batch.cvel[:, 1:],
            "qfrc_actuator": self.batch.qfrc_actuator[:, 6:],
            "cfrc_ext": self.cfrc_ext[:, 1:],
        }
        parts = [self.pose(), self.qvel]
        for name, values in optional.items():
            if getattr(self.options, f"include_{name}_in_observation"):
                parts.append(values.reshape(len(values), -1))
        return np.concatenate(parts, axis=1)

    def healthy(self) -> np.ndarray:
        return between(self.qpos[:, 2], self.options.healthy_z_range)

    def cost(self, actions: np.ndarray) -> np.ndarray:
        contact = self.options.contact_cost_weight * np.square(self.cfrc_ext).sum(axis=(1, 2))
        return super().cost(self.ctrl) + contact.clip(*self.options.contact_cost_range)


TASKS: dict[str, type[Locomotion]] = {
    "Hopper-v5": Hopper,
    "HalfCheetah-v5": HalfCheetah,
    "Walker2d-v5": Walker2d,
    "Ant-v5": Ant,
    "Humanoid-v5": Humanoid,
}
