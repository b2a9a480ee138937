"""Your own MuJoCo task on the fast path: one class, whose arrays have a row for each world.

`self.data` has MjData's fields, such as `qpos`, `xpos` and `sensordata`. They are NumPy arrays on
a CPU and torch tensors under --physics warp, and `self.xp` is whichever of the two modules fits.
docs/robots.md has an example.
"""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from shared.errors import UserError, require
from shared.vector_env import Simulator, Step


class Robot(Simulator):
    xml: str  # an MJCF file, relative to the class's own
    frame_skip = 1  # physics steps to an action
    max_episode_steps: float = 1000
    reads_cfrc_ext = False  # the contact forces on each body, which cost extra

    # ---- What a task defines ----

    def start(self, random: Any) -> dict[str, Any]:
        """Rows for the worlds that start an episode: `qpos`, `qvel`, and attributes of your own.

        `random.uniform(low, high, size)` and `random.normal(size)` give such rows.
        """
        raise NotImplementedError

    def observe(self) -> Any:
        raise NotImplementedError

    def reward(self, action: Any) -> Any:
        raise NotImplementedError

    def terminated(self) -> Any:
        return self.nobody

    def metrics(self, action: Any) -> dict[str, Any]:
        """The step's `info`, for --info-keys. `success` is logged by itself."""
        return {}

    def control(self, action: Any) -> Any:
        """The actuators' inputs. Actions span their `ctrlrange`."""
        return action

    def started(self, worlds: Any) -> None:
        """These have been reset, and `data` describes their first state."""

    # ---- As a simulator ----

    def __init__(
        self,
        worlds: int,
        threads: int,
        info_keys: Sequence[str] = (),
        warp: Any = None,
        **options: Any,
    ) -> None:
        """`warp` is a device, or None. `options` replace class attributes."""
        for name, value in options.items():
            require(hasattr(self, name), f"{type(self).__name__} has no option {name}.")
            setattr(self, name, value)
        self.model, self.info_keys = self.load_model(), info_keys
        self.num_envs, self.device = worlds, warp
        self.dt = self.model.opt.timestep * self.frame_skip
        if warp:
            from shared.simulators.warp import WarpPhysics

            self.data: Any = WarpPhysics(self.model, worlds, warp, self.reads_cfrc_ext)
        else:
            from envs.cpu_physics import CpuPhysics

            self.data = CpuPhysics(self.model, worlds, threads, self.reads_cfrc_ext)
        self.xp, self.array, self.route = self.data.xp, self.data.array, self.data.route
        self.qpos, self.qvel, self.ctrl = self.data.qpos, self.data.qvel, self.data.ctrl
        self.elapsed = self.array(np.zeros(worlds, int))
        self.unknown, self.nobody = self.array([np.nan] * worlds), self.array([False] * worlds)
        self.kept = {"elapsed"}  # attributes with a row for each world

        # A trial step shows the fields that the task reads, and its mistakes.
        self.obs_size = self.reset(list(range(worlds))).shape[-1]
        trial = self.step(self.ctrl * 0, self.nobody)
        shapes = [tuple(x.shape) for x in trial[:3]]
        require(
            shapes == [(worlds, self.obs_size), (worlds,), (worlds,)],
            f"observe, reward and terminated must give [N, size], [N] and [N], not {shapes}.",
        )

    def load_model(self) -> mujoco.MjModel:
        owner = next((x for x in type(self).__mro__ if "xml" in vars(x)), type(self))
        path = Path(inspect.getfile(owner)).parent / self.xml
        try:
            return mujoco.MjModel.from_xml_path(str(path if path.exists() else self.xml))
        except ValueError as error:
            raise UserError(f"Cannot load {path}: {error}") from None

    def reset(self, seeds: list[int]) -> Any:
        self.data.seed(seeds)
        self.restart(self.data.select(~self.nobody))
        return self.xp.asarray(self.observe(), copy=True)  # it may be a field of `data`

    def restart(self, ids: Any) -> None:
        first = self.start(self.data.random(ids))
        self.data.reset(ids)
        for name, rows in (first | {"elapsed": 0}).items():
            if name in ("qpos", "qvel", "act", "ctrl", "mocap_pos", "mocap_quat"):
                field = getattr(self.data, name)
                field[:] = self.data.merge(field, ids, rows)
            else:
                setattr(self, name, self.data.merge(vars(self).get(name), ids, rows))
                self.kept.add(name)
        self.data.forward(ids)
        self.started(ids)

    def simulate(self, actions: Any, ids: Any) -> None:
        self.ctrl[:] = self.control(actions)
        self.data.step(ids, self.frame_skip)

    def step(self, actions: Any, paused: Any) -> Step:
        moving, xp = ~paused, self.xp
        self.simulate(actions, self.data.select(moving))
        self.elapsed = self.elapsed + moving
        reward = xp.where(moving, self.reward(actions), 0.0)
        terminated, truncated = moving & self.terminated(), self.elapsed >= self.max_episode_steps
        metrics, info = self.metrics(actions), None
        if self.info_keys:
            values = [metrics.get(key, self.unknown) for key in self.info_keys]
            info = xp.stack([xp.where(moving, x, self.unknown) for x in values], axis=1)
        success = xp.where(moving, metrics.get("success", self.unknown), self.unknown)

        obs = next_obs = xp.asarray(self.observe(), copy=True)
        # Warp steps all worlds. A paused one waits at an episode's start, so it can start again.
        ended = terminated | truncated if xp is np else terminated | truncated | paused
        if xp is not np or ended.any():
            self.restart(self.data.select(ended))
            obs = xp.where(ended[:, None], self.observe(), next_obs)
        return Step(next_obs, reward, terminated, truncated, success, obs, info)

    @property
    def physics_seconds(self) -> float:
        return self.data.seconds

    def snapshot(self) -> dict[str, Any]:
        return self.data.snapshot() | {name: getattr(self, name).tolist() for name in self.kept}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        if not (self.kept <= snapshot.keys() and self.data.restore(snapshot)):
            return False
        for name in self.kept:
            setattr(self, name, np.array(snapshot[name], getattr(self, name).dtype))
        return True

    @classmethod
    def as_gymnasium(cls, **options: Any) -> Any:
        """One world as a Gymnasium environment, which --eval, --video and the clients use."""
        from envs.robot_env import RobotEnv

        return RobotEnv(cls, **options)
