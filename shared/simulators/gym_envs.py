"""Gymnasium environments: finding one by name, and stepping copies of it in this process."""

import difflib
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from shared.errors import UserError, describe, import_builtin, import_user_module, require
from shared.simulators.spaces import (
    IDLE_WRAPPERS,
    ActionMap,
    Interface,
    ObservationMap,
    action_limits,
    as_declared,
    is_image,
    part_of,
    wrapper_text,
)
from shared.vector_env import EVAL_TIME_LIMIT, Simulator, Step

PLAIN_WRAPPERS = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker
CREATION_ERRORS = TypeError, ValueError, OSError, ImportError, gym.error.Error
RESET = "reset must take seed= and options=, and return (obs, info), as in Gymnasium 1.x."
STEP = "step must return (obs, reward, terminated, truncated, info)."


def find_env_id(name: str) -> str:
    """The registered id that `name` means, in any letter case. No version means the newest."""
    module, _, name = name.rpartition(":")
    creator = getattr(import_user_module(module), name, None) if module else None
    if name in gym.registry:
        return name
    with suppress(UserError):  # a copied script may have no built-in tasks
        for env_id, entry_point in import_builtin("envs").CONTROL_TASKS.items():
            if env_id not in gym.registry:
                gym.register(env_id, entry_point)
    ids = {}
    for spec in sorted(gym.registry.values(), key=lambda spec: spec.version or 0):
        stock = creator and str(spec.entry_point).startswith(("gymnasium.envs.", "envs."))
        if not stock:  # mine:Hopper is the user's own class
            ids[spec.id.lower()] = ids[spec.id.removesuffix(f"-v{spec.version}").lower()] = spec.id
    if name.lower() in ids:
        return ids[name.lower()]
    if callable(creator):
        if (env_id := f"{module}.{name}") not in gym.registry:
            gym.register(env_id, getattr(creator, "as_gymnasium", creator))
        return env_id
    nearest = difflib.get_close_matches(name.lower(), ids, n=1)
    hint = f"Did you mean {ids[nearest[0]]}?" if nearest else "For your own, use --env module:Id."
    raise UserError(f"No environment is registered as {name!r}. {hint}")


def creator_of(name: str) -> Any:
    """None for an id that has only a vector_entry_point."""
    creator = gym.spec(find_env_id(name)).entry_point
    return load_env_creator(creator) if isinstance(creator, str) else creator


def packages_of(thing: Any) -> set[str]:
    """Those that define its class and the bases of that."""
    return {base.__module__.partition(".")[0] for base in type(thing).__mro__}


def takes_num_envs(name: str) -> bool:
    """Whether it is batched, as far as that shows before making it."""
    with suppress(Exception):  # making it will say what is wrong
        if name.startswith("envpool:") or not (creator := creator_of(name)):
            return True
        # ManiSkill's ids hide the parameter, and its GPU physics must be the first to start.
        is_maniskill = getattr(creator, "func", creator).__module__.startswith("mani_skill.")
        return is_maniskill or "num_envs" in inspect.signature(creator).parameters
    return False


def make_env(name: str, kwargs: dict[str, Any]) -> gym.Env:
    """Every copy is made here: for training, in workers, and for evaluation."""
    env_id = find_env_id(name)
    try:
        env = gym.make(env_id, **{"disable_env_checker": True, **kwargs})
    except CREATION_ERRORS as error:
        cause = describe(error).split(" was raised from the environment creator")[0]
        hint = "\nCheck --env-kwargs." if kwargs else ""
        raise UserError(f"Cannot create {env_id}: {cause}{hint}") from error
    if (limit := kwargs.get("max_episode_steps")) and env.unwrapped.spec:
        env.unwrapped.spec.max_episode_steps = limit  # for tasks that keep their own time
    return env


@dataclass
class Recipe:
    """How to make an environment, in whichever process, and what to read of it."""

    name: str
    kwargs: dict[str, Any]
    wrappers: Sequence[str] = ()
    info_keys: Sequence[str] = ()
    structured: bool = False
    scoring: bool = False
    critic: bool = False
    all_groups: bool = False

    def make(self) -> gym.Env:
        env = self.wrap(make_env(self.name, self.kwargs))
        action_limits(env.action_space)  # refuses other spaces early
        return env

    def wrap(self, env: Any) -> Any:
        for name in self.wrappers:
            module, colon, attribute = name.partition(":")
            wrapper: Any = getattr(import_user_module(module), attribute, None) if colon else None
            require(callable(wrapper), f"--env-wrappers takes module:Class, and {name!r} is none.")
            try:
                env = wrapper(env)
            except (*CREATION_ERRORS, AssertionError) as error:
                raise UserError(f"Cannot apply the wrapper {name} ({describe(error)}).") from error
        return env


def layers(env: Any) -> list[Any]:
    """Its wrappers, innermost first."""
    is_wrapper = isinstance(env, gym.Wrapper | gym.vector.VectorWrapper)
    return [*layers(env.env), env] if is_wrapper else []


def refuse_moving_statistics(env: Any) -> None:
    """Looks through its wrappers, and those of the environments inside a vector environment."""
    kind, own = type(env).__name__, vars(env)
    moves = own.get("_update_running_mean") or (own.get("norm_obs") and own.get("training"))
    if isinstance(env, gym.vector.AsyncVectorEnv) and all(env.call("has_wrapper_attr", "obs_rms")):
        kind, moves = "NormalizeObservation", any(env.call("update_running_mean"))
    require(
        not (moves and kind in ("NormalizeObservation", "VecNormalize")),
        f"A checkpoint cannot hold the statistics of {kind}, so scores and exports would be "
        "wrong.\nRemove that wrapper: the policy normalises its observations itself.",
    )
    inside = own["envs"][:1] if isinstance(own.get("envs"), list) else []
    for inner in [*inside, own.get("env"), own.get("venv")]:
        if hasattr(inner, "__dict__") and inner is not env:
            refuse_moving_statistics(inner)


def seed_limit(task: Any) -> int:
    """A simulator may keep its seed in a C int. Only of Gymnasium's own do we know otherwise."""
    return 2**32 if type(task).__module__.startswith("gymnasium.envs.") else 2**31


def time_limit(env: Any) -> int:
    limits = [x._max_episode_steps for x in layers(env) if isinstance(x, gym.wrappers.TimeLimit)]
    return min(limits, default=0)


def interface_of(env: Any, name: str, observe: ObservationMap, actions: Any) -> Interface:
    def text(x: Any) -> str:
        return wrapper_text(type(x).__name__, x.__module__, getattr(x, "_saved_kwargs", None))

    wrappers = [x for x in layers(env) if type(x).__name__ not in IDLE_WRAPPERS]
    rewarding = gym.RewardWrapper | gym.wrappers.NormalizeReward
    return Interface(
        name=name if name.startswith("envpool:") else find_env_id(name),
        version=getattr(getattr(env, "unwrapped", env), "simulator_version", ""),
        observation={name: x for name, x in observe.sizes.items() if name not in observe.cameras},
        cameras=observe.cameras,
        actions=ActionMap.of(actions).units(),
        wrappers=[text(x) for x in wrappers],
        reward_wrappers=[text(x) for x in wrappers if isinstance(x, rewarding)],
        time_limit=time_limit(env),
    )


def batched_version(env: gym.Env, num_envs: int, threads: int, **options: Any) -> Simulator | str:
    """The fast path, or the reason why it does not apply. `options` go to envs.robot.Robot."""
    make = getattr(env.unwrapped, "batched", None)  # a task may bring its own
    if not callable(make) and type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco."):
        try:
            make = getattr(import_builtin("envs.mujoco_batch"), "batched", None)
        except UserError as error:
            return f"batched MuJoCo cannot be imported: {error}"
    if not callable(make):
        return "it has no batched version"
    for wrapper in map(type, reversed(layers(env))):
        if wrapper not in PLAIN_WRAPPERS:
            return f"the batched version lacks the wrapper {wrapper.__name__}"
    return make(env, num_envs, threads, **options)


# ---- Stepping ----


def as_number(value: Any) -> float | None:
    """NaN for None, and None for anything else that is not one number."""
    try:
        return None if isinstance(value, str) else np.asarray(value, np.float64).item()
    except (TypeError, ValueError):
        return None


def reset_env(env: gym.Env, **seed: Any) -> tuple[Any, Any]:
    try:
        result = env.reset(**seed)
    except TypeError:
        try:
            inspect.signature(env.unwrapped.reset).bind(seed=None, options=None)
        except TypeError:
            raise UserError(RESET) from None
        raise
    is_pair = isinstance(result, tuple) and len(result) == 2
    require(is_pair and isinstance(result[1], Mapping | None), RESET)
    return result


class MaskReader:
    """Finds the legal actions in `info`, in a Dict observation, or by an action_masks method."""

    def __init__(self, env: gym.Env) -> None:
        self.space = env.action_space
        self.size: int | None = None  # 0 where the first reset gave no mask
        self.method = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")

    def __call__(self, obs: Any, info: Any) -> np.ndarray | None:
        """A flag for each option, the parts of a MultiDiscrete action one after another."""
        if isinstance(self.space, gym.spaces.Box):
            return None
        holders = [x for x in (info, obs) if isinstance(x, Mapping) and "action_mask" in x]
        if holders:
            mask = holders[0]["action_mask"]
        else:
            mask = self.method() if callable(self.method) else None
        if self.size is None:
            self.size = 0 if mask is None else ActionMap.of(self.space).size
        if mask is None:
            return np.ones(self.size, bool) if self.size else None
        require(self.size, "The environment gives an action mask in step, so reset must too.")
        mask = np.concatenate([np.ravel(part) for part in mask])
        if isinstance(self.space, gym.spaces.MultiBinary) and 2 * len(mask) == self.size:
            # As in MultiBinary.sample: 0 or 1 fixes a bit, and 2 frees it.
            mask = np.stack([mask != 1, mask != 0], axis=1).ravel()
        require(len(mask) == self.size, f"An action mask has {len(mask)} entries, not {self.size}.")
        return mask.astype(bool)


class InProcess(Simulator):
    """Resets by hand: Gymnasium's vector environments would spend a filler step on each reset."""

    route = "Gymnasium in this process"

    def __init__(self, envs: list[gym.Env], recipe: Recipe) -> None:
        self.env = envs[0]  # as it was made
        if recipe.scoring and not time_limit(self.env):
            envs = [gym.wrappers.TimeLimit(env, EVAL_TIME_LIMIT) for env in envs]
        self.envs, self.num_envs, self.recipe = envs, len(envs), recipe
        self.task, self.action_space = envs[0].unwrapped, envs[0].action_space
        self.info_keys = recipe.info_keys
        space = envs[0].observation_space
        self.observe = ObservationMap(space, recipe.structured, recipe.critic, recipe.all_groups)
        self.critic_size = self.observe.critic_size
        self.readers = [MaskReader(env) for env in envs]
        # What each environment shows now.
        self.shown: list[dict] = [{}] * len(envs)
        self.masks: list[Any] = [None] * len(envs)

    def parts(self, obs: Any) -> dict:
        """Copies, since an environment may write its next observation into the same array."""
        parts = {}
        for path, space in self.observe.parts.items():
            values = as_declared(part_of(obs, path), space, path)
            parts[path] = values if is_image(space) else values.ravel()
        return parts

    def stack(self, rows: list[dict]) -> Any:
        return self.observe({path: np.array([row[path] for row in rows]) for path in rows[0]})

    def show(self, i: int, obs: Any, info: Any) -> None:
        self.shown[i], self.masks[i] = self.parts(obs), self.readers[i](obs, info)

    def reset(self, seeds: list[int]) -> Any:
        for i, seed in enumerate(seeds):
            self.show(i, *reset_env(self.envs[i], seed=seed))
        self.action_mask = np.stack(self.masks) if self.readers[0].size else None
        return self.stack(self.shown)

    def step(self, actions: np.ndarray, paused: np.ndarray) -> Step:
        reward, success = np.zeros(self.num_envs), np.full(self.num_envs, np.nan)
        terminated, truncated, diverged = np.zeros((3, self.num_envs), bool)
        numbers = np.full((self.num_envs, len(self.info_keys)), np.nan)
        final = {}  # the last observations of the episodes that end
        for i in np.flatnonzero(~paused).tolist():
            result = self.envs[i].step(actions[i])
            require(len(result) == 5, STEP)
            obs, info = result[0], result[4] if isinstance(result[4], Mapping) else {}
            reward[i] = np.asarray(result[1], np.float64).item()
            terminated[i], truncated[i] = bool(result[2]), bool(result[3])
            for k, key in enumerate(self.info_keys):
                if (number := as_number(info.get(key))) is None:
                    raise UserError(f"--info-keys {key}: {info[key]!r:.60} is not a single number.")
                numbers[i, k] = number
            if terminated[i] or truncated[i]:
                success[i] = as_number(info.get("success", info.get("is_success")))
                final[i], diverged[i] = self.parts(obs), info.get("diverged") is True
                obs, info = reset_env(self.envs[i])
            self.show(i, obs, info)

        self.action_mask = np.stack(self.masks) if self.readers[0].size else None
        obs = next_obs = self.stack(self.shown)
        if final:
            next_obs = self.stack([final.get(i, row) for i, row in enumerate(self.shown)])
        return Step(next_obs, reward, terminated, truncated, success, obs, numbers, None, diverged)

    def between_rollouts(self, progress: float | None) -> None:
        for env in self.envs if hasattr(self.task, "between_rollouts") else ():
            env.unwrapped.between_rollouts(progress)  # type: ignore[attr-defined]

    def close(self) -> None:
        for env in self.envs:
            env.close()
