"""Stepping a simulator that is batched already. docs/simulators.md states the contract.

That is Gymnasium's vector interface. An adapter gives it to a simulator that has another.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from shared.errors import UserError, describe, import_extra, require
from shared.simulators.gym_envs import (
    CREATION_ERRORS,
    RESET,
    STEP,
    Recipe,
    creator_of,
    find_env_id,
    packages_of,
)
from shared.simulators.spaces import ActionMap, ObservationMap, each, leaves, part_of, where
from shared.vector_env import Simulator, Step

NO_FINAL_OBSERVATION = (
    "The simulator reset a world at its time limit, and gave no observation to bootstrap from.\n"
    "Put the last one before the reset in info['final_obs']: docs/simulators.md shows how."
)
OTHER_INTERFACE = (
    "{} lacks Gymnasium's spaces, so it has another interface.\nIf that is rsl_rl's, pass "
    "--env-wrappers shared.simulators.batched:RslRl. docs/simulators.md has the contract."
)

# ---- Adapters ----


class Adapter:
    """Whatever a subclass does not define is the simulator's own."""

    mode = AutoresetMode.SAME_STEP
    opens_once = False  # in a process

    def __init__(self, env: Any) -> None:
        self.env, self.metadata = env, {"autoreset_mode": self.mode}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env if hasattr(self.env, name) else unwrapped(self.env), name)


class EnvPool(Adapter):
    mode = AutoresetMode.DISABLED

    def reset(self, seed: Any = None, options: Any = None) -> Any:
        """It was made with its seed, and gives only the rows that it has reset."""
        if not options:
            return self.env.reset()
        rows = (options["reset_mask"].cumsum() - 1).clip(0)
        return each(lambda part: part[rows], self.env.reset(options=options)[0]), {}


class ManiSkill(Adapter):
    mode = AutoresetMode.DISABLED

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        while env is not None:
            if "auto_reset" in vars(env):  # ManiSkillVectorEnv
                env.auto_reset = False
            env = vars(env).get("env")

    def reset(self, seed: Any = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, options=options and {"env_idx": ids_of(self, options)})

    def step(self, actions: Tensor) -> Any:
        """Its rewards are positive, so an end without a bootstrap would make success a loss."""
        obs, reward, terminated, truncated, info = self.env.step(actions)
        won = terminated & info.get("success", False) & (info.get("fail", False) == 0)
        return obs, reward, terminated & ~won, truncated | won, info


class Mjlab(Adapter):
    mode = AutoresetMode.DISABLED

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        unwrapped(env).cfg.auto_reset = False  # its own resets keep no final observation
        self.single_observation_space = as_gymnasium(unwrapped(env).single_observation_space)
        self.single_action_space = as_gymnasium(unwrapped(env).single_action_space)

    def reset(self, seed: Any = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, env_ids=options and ids_of(self, options))


class IsaacLab(Adapter):
    opens_once = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        unwrapped(env).cfg.compute_final_obs = True


class Sb3(Adapter):
    """Stable-Baselines3's VecEnv."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        if env.has_attr("action_masks"):
            self.action_masks = lambda: np.stack(env.env_method("action_masks"))

    def reset(self, seed: Any = None, options: Any = None) -> Any:
        self.env.seed(seed)
        return self.env.reset(), self.masks(self.env.unwrapped.reset_infos)

    def masks(self, infos: Any) -> dict[str, Any]:
        has_masks = all("action_mask" in x for x in infos)
        return {"action_mask": np.stack([x["action_mask"] for x in infos])} if has_masks else {}

    def step(self, actions: np.ndarray) -> Any:
        obs, reward, done, infos = self.env.step(actions)
        keys = {key for x in infos for key in x if isinstance(x[key], int | float | np.generic)}
        info = {key: np.array([x.get(key, np.nan) for x in infos], float) for key in keys}
        # Where an episode has ended, the mask that counts is the next one's.
        info |= self.masks(np.where(done, self.env.unwrapped.reset_infos, infos))
        if done.any():
            info["final_obs"] = np.fromiter((x.get("terminal_observation") for x in infos), object)
        truncated = done & (info.get("TimeLimit.truncated", 0) == 1)
        return obs, reward, done & ~truncated, truncated, info


class RslRl(Adapter):
    """rsl_rl's VecEnv, from version 2."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        boxes = {
            k: gym.spaces.Box(-np.inf, np.inf, x.shape[1:]) for k, x in self.reset()[0].items()
        }
        self.single_observation_space = gym.spaces.Dict(list(boxes.items()))
        self.single_action_space = gym.spaces.Box(-np.inf, np.inf, (env.num_actions,))
        self.opens_once = bool(packages_of(unwrapped(env)) & {"isaaclab"})

    def groups(self, obs: Any, extras: Any) -> dict[str, Tensor]:
        """Version 2 gives the policy's group, with the others in `extras`."""
        groups = {**extras.get("observations", {}), "policy": obs} if torch.is_tensor(obs) else obs
        self.latest = {name: x.clone() for name, x in groups.items() if torch.is_tensor(x)}
        return self.latest

    def reset(self, seed: Any = None, options: Any = None) -> Any:
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        shown = self.env.reset() if hasattr(self.env, "reset") else self.env.get_observations()
        return self.groups(*shown if isinstance(shown, tuple) else (shown, {})), {}

    def step(self, actions: Tensor) -> Any:
        """It keeps no final observation, so, as in rsl_rl, the one before stands in for that."""
        obs, reward, done, extras = self.env.step(actions)
        truncated = done.bool() & (extras.get("time_outs", 0) != 0)
        info = {**extras, "final_obs": self.latest}
        return self.groups(obs, extras), reward, done.bool() & ~truncated, truncated, info


# By the package that defines a simulator's class, or a base of that class.
ADAPTERS = {"rsl_rl": RslRl, "stable_baselines3": Sb3, "envpool": EnvPool}
ADAPTERS |= {"mani_skill": ManiSkill, "mjlab": Mjlab, "isaaclab": IsaacLab}


def adapted(env: Any) -> Any:
    packages = set() if isinstance(env, Adapter) else packages_of(env) | packages_of(unwrapped(env))
    return next((adapter(env) for name, adapter in ADAPTERS.items() if name in packages), env)


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def ids_of(env: Any, options: dict[str, Any]) -> Tensor:
    return torch.as_tensor(np.flatnonzero(options["reset_mask"]), device=env.device)


def as_gymnasium(space: Any, drop_batch_axis: bool = False) -> gym.Space:
    """The space of one world. mjlab has space classes of its own."""
    if isinstance(inner := getattr(space, "spaces", None), dict):
        return gym.spaces.Dict([(k, as_gymnasium(x, drop_batch_axis)) for k, x in inner.items()])
    if not isinstance(space, gym.Space):
        low, high = (np.broadcast_to(x, space.shape).astype("f4") for x in (space.low, space.high))
        space = gym.spaces.Box(low, high)
    if not drop_batch_axis:
        return space
    if isinstance(space, gym.spaces.Box):
        return gym.spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space[0]
    raise UserError("Give the simulator a single_action_space and a single_observation_space.")


# ---- Opening one ----


def create(name: str, kwargs: dict[str, Any], worlds: int, seed: int, threads: int) -> Any:
    if name.startswith("envpool:"):
        options = {"num_threads": threads, "seed": seed % 2**31} | kwargs
        envpool = import_extra("envpool", "envpool")
        return envpool.make_gymnasium(name.partition(":")[2], num_envs=worlds, **options)
    spec, creator = gym.spec(find_env_id(name)), creator_of(name)
    if not creator:
        return gym.make_vec(spec.id, worlds, "vector_entry_point", **kwargs)
    is_env_class = inspect.isclass(creator) and issubclass(creator, gym.Env)
    if is_env_class or "num_envs" not in inspect.signature(creator).parameters:
        return gym.make(spec.id, num_envs=worlds, disable_env_checker=True, **kwargs)
    return creator(num_envs=worlds, **spec.kwargs | kwargs)  # gym.make would refuse it


def open_batched(recipe: Recipe, env: Any, worlds: int, seed: int, threads: int) -> "Batched":
    """`env` is None, or the simulator as gym.make has built it, with however many worlds."""
    name, hint = recipe.name, "Check --env-kwargs."
    if env is not None:
        if recipe.scoring or env.unwrapped.num_envs == worlds:
            return Batched(env, recipe)
        hint = f"Pass --num-envs {env.unwrapped.num_envs}."
        env.close()
    try:
        env = recipe.wrap(create(name, recipe.kwargs, worlds, seed, threads))
    except (*CREATION_ERRORS, AssertionError) as error:
        cause = describe(error)[:300]
        raise UserError(f"Cannot create {name} with {worlds} worlds ({cause}).\n{hint}") from error
    made = getattr(unwrapped(env), "num_envs", None)
    require(made, f"{name} takes num_envs, so it must be batched and have that attribute.")
    require(recipe.scoring or made == worlds, f"{name} has {made} worlds. Pass --num-envs {made}.")
    return Batched(env, recipe)


def spaces_of(env: Any, obs: Any) -> tuple[Any, Any]:
    for x in (env, unwrapped(env)):
        if hasattr(x, "single_action_space") and hasattr(x, "single_observation_space"):
            return x.single_observation_space, x.single_action_space
    path, space = next(leaves(env.observation_space))
    batched = len(space.shape) == np.ndim(part_of(obs, path))
    return as_gymnasium(env.observation_space, batched), as_gymnasium(env.action_space, batched)


# ---- Stepping ----


class Batched(Simulator):
    """Gives tensors on the simulator's own device."""

    pauses = False  # whether a world may be asked to stand still, as in a chunk

    def __init__(self, env: Any, recipe: Recipe) -> None:
        self.env, self.task, self.recipe = env, unwrapped(env), recipe  # as it was made
        self.num_envs, self.info_keys = self.task.num_envs, recipe.info_keys
        self.worlds = worlds = adapted(env)
        has_spaces = hasattr(worlds, "single_action_space") or hasattr(worlds, "action_space")
        require(has_spaces, OTHER_INTERFACE.format(recipe.name))
        first = worlds.reset()
        require(isinstance(first, tuple) and len(first) == 2, RESET)
        space, self.action_space = spaces_of(worlds, first[0])
        self.observe = ObservationMap(space, recipe.structured, recipe.critic)
        self.critic_size = self.observe.critic_size
        part = part_of(first[0], next(iter(self.observe.parts)))
        self.takes_tensors = torch.is_tensor(part)
        self.device = part.device if self.takes_tensors else torch.device("cpu")

        mode = AutoresetMode(getattr(worlds, "metadata", {}).get("autoreset_mode", "SameStep"))
        self.resets_itself = mode is AutoresetMode.SAME_STEP
        is_stock = type(worlds) in (SyncVectorEnv, AsyncVectorEnv)
        self.resets_by_mask = is_stock or mode is AutoresetMode.DISABLED
        # Without a partial reset, such a simulator spends the step after an ending on the reset.
        self.has_fillers = mode is AutoresetMode.NEXT_STEP and not self.resets_by_mask
        self.opens_once = getattr(worlds, "opens_once", False)
        self.ask_for_masks = getattr(worlds, "action_masks", None)
        if isinstance(task := self.task, SyncVectorEnv | AsyncVectorEnv) and all(
            task.call("has_wrapper_attr", "action_masks")
        ):
            self.ask_for_masks = lambda: np.stack(task.call("action_masks"))
        self.lacked_final: Any = None  # on the device: a time limit had no final observation
        adapter = f", through the {type(worlds).__name__} adapter" * isinstance(worlds, Adapter)
        self.route = f"a batched simulator on {self.device}{adapter}, autoreset {mode.value}"

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        """A copy, since the simulator may write its next step into the same memory."""
        return torch.as_tensor(values).to(self.device, dtype, copy=True)

    def column(self, values: Any, dtype: torch.dtype) -> Tensor:
        return self.tensor(values, dtype).flatten().expand(self.num_envs)

    def observation(self, obs: Any) -> Any:
        return self.observe({path: self.tensor(part_of(obs, path)) for path in self.observe.parts})

    def number(self, info: Any, key: str) -> Tensor:
        """[N], with NaN where `info` lacks the key or Gymnasium's `_key` says so."""
        values = info.get(key)
        is_numbers = torch.is_tensor(values) or np.asarray(values).dtype.kind in "biuf"
        if is_numbers and np.prod(np.shape(values)) in (1, self.num_envs):
            present = self.column(info.get(f"_{key}", True), torch.bool)
            return torch.where(present, self.column(values, torch.float32), torch.nan)
        if values is not None and key in self.info_keys:
            raise UserError(f"--info-keys {key}: it is not a number for each world.")
        return torch.full((self.num_envs,), torch.nan, device=self.device)

    def legal_actions(self, obs: Any, info: Any) -> Any:
        """From the three places that MaskReader knows. If none has a mask, the last one holds."""
        if isinstance(self.action_space, gym.spaces.Box):
            return None
        holders = [x for x in (info, obs) if isinstance(x, Mapping) and "action_mask" in x]
        if not (holders or self.ask_for_masks):
            return self.action_mask
        mask = holders[0]["action_mask"] if holders else self.ask_for_masks()  # type: ignore[misc]
        mask, size = self.tensor(mask, torch.bool).flatten(1), ActionMap.of(self.action_space).size
        require(mask.shape[1] == size, f"An action mask has {mask.shape[1]} entries, not {size}.")
        return mask

    def reset(self, seeds: list[int]) -> Any:
        obs, info = self.worlds.reset(seed=seeds[0] % 2**31)
        self.ended = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self.action_mask = self.legal_actions(obs, info)
        return self.observation(obs)

    def step(self, actions: Tensor, paused: Tensor) -> Step:
        result = self.worlds.step(actions if self.takes_tensors else actions.numpy())
        require(len(result) == 5, f"{STEP} docs/simulators.md has adapters for other interfaces.")
        raw, reward, *ends, info = result
        moved = ~(paused | self.ended) if self.has_fillers else ~paused
        reward = torch.where(moved, self.column(reward, torch.float32), 0)
        terminated, truncated = (self.column(x, torch.bool) & moved for x in ends)
        self.ended, self.action_mask = terminated | truncated, self.legal_actions(raw, info)

        def value(key: str) -> Tensor:
            values = self.number(info, key)
            if isinstance(info.get("final_info"), dict):
                values = torch.where(self.ended, self.number(info["final_info"], key), values)
            return torch.where(moved, values, torch.nan)

        success = torch.fmax(value("success"), value("is_success"))  # whichever is not NaN
        numbers = torch.stack(list(map(value, self.info_keys)), dim=1) if self.info_keys else None
        obs = next_obs = self.observation(raw)
        final = info.get("final_obs", info.get("final_observation"))
        if self.resets_itself and final is not None:
            next_obs = where(self.ended, self.final_observation(final), obs)
        elif self.resets_itself:  # a termination needs none
            lacks = (truncated & ~terminated).any()
            self.lacked_final = lacks if self.lacked_final is None else self.lacked_final | lacks
        # It cannot stand still, so a paused world, whose episode has just begun, begins again.
        again = paused if self.resets_itself else paused | self.ended
        if self.resets_by_mask and (self.pauses or not self.resets_itself) and again.any():
            obs = where(again, self.restart(again), obs)
        valid = moved if self.has_fillers else None
        return Step(next_obs, reward, terminated, truncated, success, obs, numbers, valid)

    def restart(self, worlds: Tensor) -> Any:
        """The observation after a reset of these worlds. Its other rows mean nothing."""
        raw, info = self.worlds.reset(options={"reset_mask": worlds.cpu().numpy().copy()})
        if self.action_mask is not None:
            self.action_mask = where(worlds, self.legal_actions(raw, info), self.action_mask)
        return self.observation(raw)

    def between_rollouts(self, progress: float | None) -> None:
        require(progress is None or not self.lacked_final, NO_FINAL_OBSERVATION)

    def final_observation(self, final: Any) -> Any:
        """Where the action led, in the worlds that have ended and have already been reset."""
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            lacks = self.critic_size and "critic" not in final
            require(not lacks, "info['final_obs'] must have the critic's group too.")
            return self.observation(final)
        some = next(x for x in final if x is not None)  # Gymnasium gives one or None a world
        rows, paths = [some if x is None else x for x in final], self.observe.parts
        parts = {path: [self.tensor(part_of(row, path)) for row in rows] for path in paths}
        return self.observe(each(torch.stack, parts))

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()
