"""Your own MuJoCo task on the fast path: one class, whose arrays have a row for each world.

`self.data` has MjData's fields, such as `qpos`, `xpos` and `sensordata`. They are NumPy arrays on
a CPU and torch tensors under --physics warp, and `self.xp` is whichever of the two modules fits.
docs/robots.md has examples, and the order of the calls.
"""

import copy
import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

from envs.cpu_physics import CpuPhysics
from shared.errors import UserError, require
from shared.simulators.spaces import on_device, policy_group, where
from shared.vector_env import Simulator, Step

# What `start` may set of MuJoCo's own fields.
STATE = ["qpos", "qvel", "act", "ctrl", "mocap_pos", "mocap_quat", "qfrc_applied", "xfrc_applied"]
STATE += ["eq_active", "userdata"]
PER_WORLD = ["body_mass", "body_inertia", "body_ipos", "geom_friction", "geom_solref"]
PER_WORLD += ["dof_damping", "dof_armature", "dof_frictionloss", "jnt_stiffness"]
PER_WORLD += ["actuator_gainprm", "actuator_biasprm", "actuator_gear"]
MUJOCO_FIELDS = (DATA_FIELDS | MODEL_FIELDS) - {"time", "energy", "history"}  # everyday words
NOT_SAVED = {"num_envs", "obs_size", "critic_size", "dt", "route", "info_keys", "reward_terms"}
NOT_SAVED |= {"nobody", "unknown"}
GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


def scramble(x: Any) -> Any:
    """SplitMix64's hash (Steele et al. 2014), on signed integers: torch lacks the unsigned."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
    return x ^ ((x >> 31) & (2**33 - 1))


class StepRandom:
    """Rows for all worlds. A number is a hash of its episode, its step and its place in the step.

    So no world's numbers depend on another's, and there is no loop over worlds.
    """

    def __init__(self, robot: "Robot") -> None:
        self.robot, self.draws = robot, 0

    def begin(self, stage: int) -> None:
        self.draws = 512 * stage

    def fractions(self, size: Any) -> tuple[Any, Any]:
        """Two arrays of [N, *size], uniform between 0 and 1 and never either."""
        robot, shape = self.robot, tuple(np.ravel(size).astype(int).tolist())
        self.draws += 1
        place = (robot.elapsed[:, None] << 32) + (self.draws << 20)
        place = place + robot.array(np.arange(math.prod(shape)))
        bits = scramble(robot.episode_key[:, None] + place * GOLDEN_RATIO).reshape(-1, *shape)
        first, second = (((x & (2**23 - 1)) + 0.5) / 2**23 for x in (bits >> 32, bits))
        return first, second

    def uniform(self, low: Any, high: Any, size: Any = None) -> Any:
        size = np.broadcast_shapes(np.shape(low), np.shape(high)) if size is None else size
        low, high = (self.robot.data.as_array(x) for x in (low, high))
        return low + (high - low) * self.fractions(size)[0]

    def normal(self, size: Any = None) -> Any:
        xp, (radius, turn) = self.robot.xp, self.fractions(() if size is None else size)
        return xp.sqrt(-2 * xp.log(radius)) * xp.cos(2 * math.pi * turn)  # Box and Muller


def is_data(value: Any) -> bool:
    """Whether it is a number, text or an array, or lists and dicts of them."""
    if type(value) in (list, tuple, dict):
        return all(map(is_data, value.values() if type(value) is dict else value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return type(value) in (bool, int, float, str) or hasattr(value, "__dlpack__")


def model_bytes(model: mujoco.MjModel) -> bytes:
    buffer = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, buffer=buffer)
    return buffer.tobytes()


class Robot(Simulator):
    xml: str  # an MJCF file, relative to the class's own
    frame_skip = 1  # physics steps to an action
    max_episode_steps: float = 1000
    action_space: Any = None  # a gymnasium Box. None: each actuator's ctrlrange
    history_length = 1  # the latest observations that the policy sees, oldest first
    reads_cfrc_ext = False  # the contact forces on each body, which cost extra
    njmax: int | None = None  # under Warp, a world's room for constraint rows
    nconmax: int | None = None  # and for contacts

    # ---- What a task defines, in the order of the calls ----

    def curriculum(self, progress: float) -> None:
        """Before each rollout, with the share of the training that is done. In a score it is 1."""

    def start(self, random: Any) -> dict[str, Any]:
        """Rows for the worlds that start an episode: STATE, PER_WORLD and attributes of your own.

        `random.uniform(low, high, size)` and `random.normal(size)` give such rows. In the other
        methods, `self.random` gives rows for all worlds.
        """
        raise NotImplementedError

    def started(self, worlds: Any) -> None:
        """These have been reset, and `data` describes their first state."""

    def observe(self) -> Any:
        """[N, size], a dict of such parts, or a `policy` and a `critic` group of either kind."""
        raise NotImplementedError

    def control(self, action: Any) -> Any:
        """The actuators' inputs. An export includes this."""
        return action

    def reward(self, action: Any) -> Any:
        """[N], or a dict of such terms, which are added up and logged one by one."""
        raise NotImplementedError

    def terminated(self) -> Any:
        return self.nobody

    def metrics(self, action: Any) -> dict[str, Any]:
        """The step's `info`, for --info-keys. `success` is logged by itself."""
        return {}

    def events(self) -> None:
        """What happens between two steps, such as a push or a new command."""

    # ---- Opening ----

    def __init__(
        self,
        worlds: int,
        threads: int,
        info_keys: Sequence[str] = (),
        warp: Any = None,
        **options: Any,
    ) -> None:
        """`warp` is a device, or None. `options` replace class attributes."""
        for name in (x for x in dir(type(self)) if not x.startswith("__")):
            if type(value := inspect.getattr_static(self, name)) in (list, dict, np.ndarray):
                setattr(self, name, copy.deepcopy(value))  # a curriculum may write into it
        for name, value in options.items():
            require(hasattr(self, name), f"{type(self).__name__} has no option {name}.")
            setattr(self, name, copy.deepcopy(value) if is_data(value) else value)
        require(self.history_length >= 1, "A Robot's history_length must be at least 1.")
        self.model, self.info_keys = self.load_model(), info_keys
        self.num_envs, self.device = worlds, warp
        self.dt, self._loaded = self.model.opt.timestep * self.frame_skip, model_bytes(self.model)
        if warp:
            from shared.simulators.warp import WarpPhysics

            room = {"njmax": self.njmax, "nconmax": self.nconmax}
            self.data: Any = WarpPhysics(self.model, worlds, warp, self.reads_cfrc_ext, room)
        else:
            self.data = CpuPhysics(self.model, worlds, threads, self.reads_cfrc_ext)
        self.xp, self.array, self.route = self.data.xp, self.data.array, self.data.route
        self.qpos, self.qvel, self.ctrl = self.data.qpos, self.data.qvel, self.data.ctrl
        self.unknown, self.nobody = self.array([np.nan] * worlds), self.array([False] * worlds)
        self.kept, self.random = {"elapsed"}, StepRandom(self)  # kept: what `start` has given

        # A trial step shows the fields that the task reads, and its mistakes.
        self.reset(list(range(worlds)))
        shape = self.action_space.shape if self.action_space else [self.model.nu]
        trial, info = self.step_without_resets(self.array(np.zeros((worlds, *shape))), self.nobody)
        self.reward_terms = [name for name in info if name.startswith("reward/")]
        shapes = [tuple(x.shape) for x in trial[1:3]]
        require(
            shapes == [(worlds,), (worlds,)],
            f"observe, reward and terminated must give [N, size], [N] and [N], not {shapes}.",
        )
        self.check_writes()

    def load_model(self) -> mujoco.MjModel:
        owner = next((x for x in type(self).__mro__ if "xml" in vars(x)), type(self))
        path = Path(inspect.getfile(owner)).parent / self.xml
        try:
            return mujoco.MjModel.from_xml_path(str(path if path.exists() else self.xml))
        except ValueError as error:
            raise UserError(f"Cannot load {path}: {error}") from None

    @classmethod
    def as_gymnasium(cls, **options: Any) -> Any:
        """One world as a Gymnasium environment, which --eval, --video and the clients use."""
        from envs.robot_env import RobotEnv

        return RobotEnv(cls, **options)

    def check_writes(self) -> None:
        require(
            model_bytes(self.model) == self._loaded,
            f"{type(self).__name__} has changed self.model, which the physics has copied already.\n"
            'Return the field from start, as in {"body_mass": rows}, or change it in load_model.',
        )
        handed = self.data.fields
        names = [(self, x) for x in vars(self) if x in PER_WORLD or x in ("qpos", "qvel", "ctrl")]
        for owner, name in names + [(self.data, x) for x in vars(self.data) if x in MUJOCO_FIELDS]:
            require(
                vars(owner)[name] is handed.get(name),
                f"Replacing {name} does not reach the physics. Return it from start, or write the "
                "state in place, as in self.data.qvel[:] = rows.",
            )

    def between_rollouts(self, progress: float | None) -> None:
        self.check_writes()
        self.data.check_room()
        self.curriculum(1.0 if progress is None else progress)

    # ---- Episodes ----

    def reset(self, seeds: list[int]) -> Any:
        self.data.seed(seeds)
        self.elapsed = self.array(np.zeros(self.num_envs, int))
        self.episode_key = self.array(np.array([seed % 2**63 for seed in seeds]))
        self._shown: Any = None
        return self.restart(~self.nobody)

    def restart(self, ended: Any) -> Any:
        """Begin new episodes in the worlds of this mask. Returns all worlds' observations."""
        ids, key = self.data.select(ended), self.episode_key
        self.episode_key = self.xp.where(ended, scramble(key + GOLDEN_RATIO), key)
        self.random.begin(0)
        first = self.data.call_start(self.start, ids, self.random)
        with self.data.resetting(ids):
            for name, rows in (first | {"elapsed": 0}).items():
                self._set_rows(name, ids, rows)
        self.random.begin(1)
        self.started(ids)
        return self._show(ended, starting=True)

    def _set_rows(self, name: str, ids: Any, rows: Any) -> None:
        if name in STATE:
            field = getattr(self.data, name)
            field[:] = self.data.merge(field, ids, rows)
        elif name in PER_WORLD:
            own, given = getattr(self.model, name).shape, tuple(np.shape(rows))
            require(own in (given, given[1:]), f"A row of {name} has shape {own}, not {given[1:]}.")
            setattr(self, name, self.data.vary(name, ids, rows))
        elif name in MUJOCO_FIELDS:
            raise UserError(
                f"start gives {name}, but of MuJoCo's fields a world can set only "
                f"{', '.join(STATE + PER_WORLD)}.\nFor an attribute of your own, take another name."
            )
        else:
            setattr(self, name, self.data.merge(vars(self).get(name), ids, rows))
            self.kept.add(name)

    def observation_groups(self) -> list[dict[str, Any]]:
        """The policy's parts by name, and the critic's."""
        self.random.begin(2)  # so observing twice gives the same noise
        obs = self.observe()
        name = isinstance(obs, dict) and policy_group(obs)
        require(name or not (isinstance(obs, dict) and "critic" in obs), "Name a policy group too.")
        groups = [obs[name], obs.get("critic", {})] if name else [obs, {}]
        return [x if isinstance(x, dict) else {"obs": x} for x in groups]

    def _show(self, worlds: Any, starting: bool = False) -> Any:
        """Observe these worlds anew. A row has the policy's history, then the critic's group."""
        policy, critic = (list(x.values()) for x in self.observation_groups())
        if self._shown is None:
            shapes = [tuple(x.shape) for x in policy + critic]
            fits = all(len(x) == 2 and x[0] == self.num_envs for x in shapes)
            require(fits, f"observe must give [N, size] for each part, not {shapes}.")
            self.obs_size = self.history_length * sum(x.shape[1] for x in policy)
            self.critic_size = sum(x.shape[1] for x in critic)
        if starting or self.history_length == 1:
            earlier = policy * (self.history_length - 1)
        else:
            earlier = [self._shown[:, self.obs_size // self.history_length : self.obs_size]]
        obs = self.xp.concatenate([*earlier, *policy, *critic], axis=1)
        self._shown = obs if self._shown is None else where(worlds, obs, self._shown)
        return self._shown

    # ---- Stepping ----

    def step_without_resets(self, actions: Any, paused: Any) -> tuple[Step, dict[str, Any]]:
        """A step without the resets, and its info. Under Warp the paused worlds move too."""
        moving, xp = ~paused, self.xp
        waits = xp is np and paused.any()
        before = (self.data.batch.state.copy(), copy.deepcopy(self.own_state())) if waits else None
        self.random.begin(3)
        ctrl = self.control(actions)
        if np.shape(ctrl)[1:] not in ((), (self.model.nu,)):
            raise UserError(f"control must give [N, {self.model.nu}], not {list(ctrl.shape)}.")
        self.ctrl[:] = ctrl
        diverged = moving & self.data.step(self.data.select(moving), self.frame_skip)
        self.elapsed, sound = self.elapsed + moving, moving & ~diverged

        self.random.begin(4)
        reward = self.reward(actions)
        terms = reward if isinstance(reward, dict) else {}
        reward = sum(terms.values()) if terms else reward
        info = {f"reward/{name}": x for name, x in terms.items()}
        terminated = diverged | moving & self.terminated()
        info |= self.metrics(actions)
        # Copies, since `events` and the resets write to fields that a metric may be a view of.
        wanted = [*self.info_keys, "success"]
        numbers = [xp.where(sound, info.get(key, self.unknown), self.unknown) for key in wanted]
        info = copy.deepcopy(info) if self.num_envs == 1 and xp is np else info
        self.events()
        if before:
            self._undo(paused, *before)
        obs, success = self._show(sound), numbers.pop()
        outcome = xp.where(sound, reward, 0.0), terminated, self.elapsed >= self.max_episode_steps
        table = xp.stack(numbers, axis=1) if numbers else None
        return Step(obs, *outcome, success, obs, table, diverged=diverged), info

    def _undo(self, paused: np.ndarray, physics: np.ndarray, own: dict[str, Any]) -> None:
        """The task's methods have run on all worlds. Take back what they did to the paused."""
        self.data.batch.state[paused] = physics[paused]
        for name, old in own.items():
            new = getattr(self, name)
            has_rows = isinstance(old, np.ndarray) and old.shape[:1] == paused.shape
            if has_rows and old.shape == np.shape(new):
                setattr(self, name, where(paused, old, new))

    def step(self, actions: Any, paused: Any) -> Step:
        step = self.step_without_resets(actions, paused)[0]
        ended = step.terminated | step.truncated
        if self.xp is not np:  # a paused world waits at an episode's start, so it can start again
            return step._replace(obs=self.restart(ended | paused))
        return step._replace(obs=self.restart(ended)) if ended.any() else step

    @property
    def physics_seconds(self) -> float:
        return self.data.seconds

    # ---- Saving ----

    def own_state(self) -> dict[str, Any]:
        """Every attribute that is data: the rows from `start`, a curriculum's level, and so on."""
        data = {name: x for name, x in vars(self).items() if name not in NOT_SAVED and is_data(x)}
        return {name: x for name, x in data.items() if not self.data.is_view(x)}

    def _placed(self, value: Any, now: Any = None) -> Any:
        """A copy of a saved value, in this engine's kind of array. `now` is what it replaces."""
        if type(value) is dict:
            return {key: self._placed(x) for key, x in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._placed, value))
        if hasattr(now, "is_cuda"):  # a tensor
            return self.xp.asarray(value, dtype=now.dtype, device=self.device, copy=True)
        return copy.deepcopy(on_device(value, self.device) if hasattr(value, "is_cuda") else value)

    def snapshot(self) -> dict[str, Any]:
        return self.data.snapshot() | {"own": self.own_state()}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        """The task's own state comes back even if the physics was another engine's."""
        restored = self.data.restore(snapshot)
        # Release 2737d59 saved only what `start` gives, as lists.
        own = snapshot.get("own") or {x: np.array(snapshot[x]) for x in self.kept & snapshot.keys()}
        for name, value in own.items():
            now = vars(self).get(name)
            # On another number of ranks, rows for each world no longer fit.
            if restored or getattr(value, "shape", ()) == getattr(now, "shape", ()):
                setattr(self, name, self._placed(value, now))
        return restored and self.kept <= own.keys()
