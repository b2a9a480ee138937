"""robomimic's Lift, Can and Square: a Panda arm in robosuite, set up as in DPPO.

They need a Python environment of their own, and reach a trainer through envs/client.py.
The set-up and the options: docs/robomimic.md.
"""

import ctypes.util
import functools
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from shared.errors import UserError, describe, require

SET_UP = (
    "python3.11 -m venv .venv-robomimic && "
    ".venv-robomimic/bin/pip install -r envs/requirements/robomimic.txt"
)
USE_IT = f"Run this with .venv-robomimic/bin/python. To make that, in the checkout: {SET_UP}"
VERSIONS = ("1.4.1", "1.5.2")  # their `object` has the same width, and another meaning
ARM_KEYS = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
SUBSTEPS = 25  # of 2 ms each, for control at 20 Hz
NULLSPACE_KP = 10.0  # robosuite's pull of the joints towards their first pose

Observation = dict[str, np.ndarray]


def import_robosuite() -> Any:
    # robosuite loads an OpenGL library on import, even if nothing is ever drawn.
    os.environ.setdefault("MUJOCO_GL", "egl" if ctypes.util.find_library("EGL") else "osmesa")
    logging.getLogger("robosuite_logs").addFilter(lambda record: record.module != "macros")
    try:
        robosuite = importlib.import_module("robosuite")
    except ModuleNotFoundError as error:
        raise UserError(f"The robomimic tasks need {error.name}.\n{USE_IT}") from error
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        raise UserError(
            f"robosuite cannot load with MUJOCO_GL={os.environ['MUJOCO_GL']} ({describe(error)}).\n"
            "On Debian, install libosmesa6, libgl1 and libglib2.0-0, and set MUJOCO_GL=osmesa."
        ) from error
    found = robosuite.__version__
    require(
        found in VERSIONS,
        f"The robomimic tasks need robosuite {' or '.join(VERSIONS)}, not {found}.\n{USE_IT}",
    )
    return robosuite


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """robosuite draws from NumPy's global generator, which everything in the process shares."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)


def osc_torques(
    jacobian: np.ndarray, mass: np.ndarray, hand: np.ndarray, posture: np.ndarray
) -> np.ndarray:
    """The torques that accelerate the hand, [6], and within its nullspace the joints, [7]."""
    mobility = jacobian @ np.linalg.inv(mass) @ jacobian.T
    wrench = -np.linalg.inv(mobility) @ (jacobian @ posture)
    mobility[:3, 3:] = mobility[3:, :3] = 0  # position and orientation are controlled apart
    wrench += np.linalg.inv(mobility) @ hand
    return wrench @ jacobian + mass @ posture


@functools.cache
def compiled_torques() -> Callable[..., np.ndarray]:
    import numba

    return numba.njit(osc_torques, cache=True)


def advance(task: Any, action: np.ndarray) -> None:
    """The physics of robosuite 1.4's `step`, with its operational-space controller written out.

    In each substep robosuite computes the contacts three times, and looks up every name again.
    """
    import mujoco

    model, data, robot = task.sim.model._model, task.sim.data._data, task.robots[0]
    osc, torques, arm, fingers = robot.controller, compiled_torques(), slice(0, 7), slice(7, 9)
    site = model.site(osc.eef_name).id
    position, rotation = data.site_xpos[site], data.site_xmat[site].reshape(3, 3)  # live views
    qpos, qvel, bias, ctrl = data.qpos[arm], data.qvel[arm], data.qfrc_bias[arm], data.ctrl
    jacobian, mass, error = np.zeros((6, model.nv)), np.zeros((model.nv, model.nv)), np.zeros(6)

    # The fingers' targets move at a fixed speed. MuJoCo clips every control to its range.
    travel = np.outer(np.arange(1, SUBSTEPS + 1), [-1, 1]) * robot.gripper.speed
    grips = (robot.gripper.current_action + np.sign(action[6]) * travel).clip(-1, 1)
    robot.gripper.current_action = grips[-1]
    low, high = model.actuator_ctrlrange[fingers].T

    osc.update(force=True)
    osc.set_goal(action[:6])
    for grip in low + (grips + 1) / 2 * (high - low):
        mujoco.mj_step1(model, data)
        mujoco.mj_jacSite(model, data, jacobian[:3], jacobian[3:], site)
        mujoco.mj_fullM(model, mass, data.qM)
        jac, turn = jacobian[:, arm].copy(), osc.goal_ori.dot(rotation.T)
        error[:3] = osc.goal_pos - position
        error[3:] = [(turn[i, j] - turn[j, i]) / 2 for i, j in ((2, 1), (0, 2), (1, 0))]
        hand = osc.kp * error - osc.kd * jac.dot(qvel)
        posture = NULLSPACE_KP * (osc.initial_joint - qpos) - 2 * NULLSPACE_KP**0.5 * qvel
        ctrl[arm], ctrl[fingers] = torques(jac, mass[arm, arm].copy(), hand, posture) + bias, grip
        mujoco.mj_step2(model, data)


def ignore_parked_objects(sim: Any) -> None:
    """robosuite parks unused objects 14 m away, where they would make most of the contacts."""
    is_parked = (sim.data.geom_xpos[:, :2] > 9).all(axis=1)
    sim.model.geom_contype[is_parked] = sim.model.geom_conaffinity[is_parked] = 0


class Robomimic(gym.Env):
    """The reward is 1 on every step that ends with the task done, and otherwise 0."""

    robosuite_name: str
    default_time_limit: int

    def __init__(
        self,
        time_limit: int | None = None,
        end_on_success: bool = False,
        cameras: str | Sequence[str] = (),
        image_size: int = 84,
    ) -> None:
        self.time_limit = self.default_time_limit if time_limit is None else time_limit
        for name, value in (("time_limit", self.time_limit), ("image_size", image_size)):
            whole = type(value) is int and value > 0
            require(whole, f"{name} must be a whole number above 0, not {value!r}.")
        require(
            end_on_success in (True, False),
            f"end_on_success must be true or false, not {end_on_success!r}.",
        )
        require(isinstance(cameras, Sequence), f"cameras must be names, not {cameras!r}.")
        self.end_on_success, self.image_size = end_on_success, image_size
        self.cameras = cameras.split(",") if isinstance(cameras, str) else list(cameras)

        robosuite = import_robosuite()
        self.simulator_version = f"robosuite {robosuite.__version__[:3]}"
        self.is_old = robosuite.__version__ == VERSIONS[0]
        self.settings: dict[str, Any] = {
            "robots": "Panda",
            "control_freq": 20,
            "has_offscreen_renderer": bool(self.cameras),
            "use_camera_obs": False,
            "ignore_done": True,
            "hard_reset": False,  # which would rebuild the model, for a second or more
        }
        if self.is_old:
            controller = robosuite.load_controller_config(default_controller="OSC_POSE")
            self.settings["controller_configs"] = controller
        else:  # where that is the Panda's default
            self.settings["seed"] = 0
        with global_seed(0):  # Lift draws its cube's size here, and every copy must get the same
            self.task = robosuite.make(self.robosuite_name, **self.settings)
            self.task.reset()
        if self.is_old:
            ignore_parked_objects(self.task.sim)
        self.check_cameras()

        def space(x: np.ndarray) -> gym.Space:
            low, high = (0, 255) if x.dtype == np.uint8 else (-np.inf, np.inf)
            return gym.spaces.Box(low, high, x.shape, x.dtype.type)

        # Pairs keep their order, while Gymnasium would sort the keys of a dict.
        self.observation_space = gym.spaces.Dict([(k, space(x)) for k, x in self.observe().items()])
        self.action_space = gym.spaces.Box(-1.0, 1.0, (7,), np.float32)
        self.steps, self.succeeded = 0, False

    def check_cameras(self) -> None:
        known = self.task.sim.model.camera_names
        for name in self.cameras:
            require(name in known, f"There is no camera {name!r}. There are: {', '.join(known)}.")
        require(
            not self.cameras or self.task.sim._render_context_offscreen.vopt.geomgroup.strides[0],
            f"Under NumPy {np.__version__}, this MuJoCo draws the robot's collision shapes.\n"
            "Install numpy==1.26.4, as envs/requirements/robomimic.txt does.",
        )

    def observe(self) -> Observation:
        raw, sim, size = (
            self.task._get_observations(force_update=True),
            self.task.sim,
            self.image_size,
        )
        obs = {key: raw[key].astype(np.float32) for key in ARM_KEYS}
        obs["object"] = raw["object-state"].astype(np.float32)
        for name in self.cameras:
            sim._render_context_offscreen.gl_ctx.make_current()  # another copy may have drawn last
            upside_down = sim.render(camera_name=name, width=size, height=size)
            obs[f"{name}_image"] = upside_down[::-1].copy()
        return obs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        with global_seed(start := int(self.np_random.integers(2**32))):
            if not self.is_old:  # it has a generator of its own, which its parts share
                self.task.rng.bit_generator.state = np.random.PCG64(start).state
            self.task.reset()
        self.steps, self.succeeded = 0, False
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict]:
        action = np.asarray(action, np.float64)
        if action.shape != (7,) or not np.isfinite(action).all():
            raise UserError(f"An action must be 7 finite numbers, not {action.tolist()}.")
        if self.is_old:
            advance(self.task, action)
        else:
            self.task.step(action)
        done = bool(self.task._check_success())
        self.steps, self.succeeded = self.steps + 1, self.succeeded or done
        terminated = done and bool(self.end_on_success)
        truncated = self.steps >= self.time_limit and not terminated
        return self.observe(), float(done), terminated, truncated, {"success": self.succeeded}

    def close(self) -> None:
        self.task.close()


class Lift(Robomimic):
    """Lift a cube off the table."""

    robosuite_name, default_time_limit = "Lift", 300


class Can(Robomimic):
    """Move a can from one bin to its compartment of another."""

    robosuite_name, default_time_limit = "PickPlaceCan", 300


class Square(Robomimic):
    """Put a square nut on its peg."""

    robosuite_name, default_time_limit = "NutAssemblySquare", 400
