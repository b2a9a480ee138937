"""Stepping a simulator that is batched already, whichever way it resets its worlds.

Gymnasium's vector environments, envpool, Isaac Lab, ManiSkill and mjlab all differ in that.
"""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from shared.errors import UserError, describe, import_extra, require
from shared.simulators.gym_envs import (
    CREATION_ERRORS,
    Recipe,
    creator_of,
    find_env_id,
    takes_num_envs,
)
from shared.simulators.spaces import ObservationMap, each, leaves, part_of, where
from shared.vector_env import Simulator, Step

NO_FINAL_OBSERVATION = (
    "The simulator reset a world at its time limit, and gave no observation to bootstrap from.\n"
    "Put the last one before the reset in info['final_obs']: docs/robots.md shows how."
)

# ---- Opening one ----


def create(name: str, kwargs: dict[str, Any], worlds: int, seed: int, threads: int) -> Any:
    if name.startswith("envpool:"):
        options = {"num_threads": threads, "seed": seed % 2**31} | kwargs
        envpool = import_extra("envpool", "envpool")
        return envpool.make_gymnasium(name.partition(":")[2], num_envs=worlds, **options)
    spec, creator = gym.spec(find_env_id(name)), creator_of(name)
    if not creator:
        return gym.make_vec(spec.id, worlds, "vector_entry_point", **kwargs)
    if (inspect.isclass(creator) and issubclass(creator, gym.Env)) or not takes_num_envs(name):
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


# ---- Its conventions ----


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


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


def spaces_of(env: Any, obs: Any) -> tuple[Any, Any]:
    for x in (env, unwrapped(env)):
        if hasattr(x, "single_action_space") and hasattr(x, "single_observation_space"):
            return as_gymnasium(x.single_observation_space), as_gymnasium(x.single_action_space)
    path, space = next(leaves(env.observation_space))
    batched = len(space.shape) == np.ndim(part_of(obs, path))
    return as_gymnasium(env.observation_space, batched), as_gymnasium(env.action_space, batched)


def ask_for_final_observations(env: Any) -> None:
    """Time limits are bootstrapped from them, and these simulators by default give none."""
    config: Any = getattr(unwrapped(env), "cfg", None)
    if hasattr(config, "compute_final_obs"):  # Isaac Lab
        config.compute_final_obs = True
    elif hasattr(config, "auto_reset") and "env_ids" in inspect.signature(env.reset).parameters:
        config.auto_reset = False  # mjlab


def autoreset_mode(env: Any) -> AutoresetMode:
    """What it declares, or else what its family does."""
    if declared := getattr(env, "metadata", {}).get("autoreset_mode"):
        return AutoresetMode(declared)
    owner: Any
    for owner in (env, getattr(unwrapped(env), "cfg", None)):  # ManiSkill's wrapper, and mjlab
        if hasattr(owner, "auto_reset"):
            return AutoresetMode.SAME_STEP if owner.auto_reset else AutoresetMode.DISABLED
    if hasattr(unwrapped(env), "elapsed_steps"):  # ManiSkill without that wrapper
        return AutoresetMode.DISABLED
    return AutoresetMode.SAME_STEP  # Isaac Lab, and Gymnasium before it had modes


def partial_reset(env: Any, mode: AutoresetMode) -> Callable[[Tensor], Any] | None:
    """A function that resets the worlds of a mask, if the simulator is known to have one."""
    if "env_ids" in inspect.signature(env.reset).parameters:  # mjlab
        return lambda mask: env.reset(env_ids=mask.nonzero()[:, 0])
    if hasattr(unwrapped(env), "elapsed_steps"):  # ManiSkill
        return lambda mask: env.reset(options={"env_idx": mask.nonzero()[:, 0]})
    known = type(env) in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv) or is_envpool(env)
    if known or mode is AutoresetMode.DISABLED:
        return lambda mask: env.reset(options={"reset_mask": mask.cpu().numpy().copy()})
    return None


def is_envpool(env: Any) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env).__mro__)


# ---- Stepping ----


class Batched(Simulator):
    """Gives tensors on the simulator's own device."""

    pauses = False  # whether a world may be asked to stand still, as in a chunk

    def __init__(self, env: Any, recipe: Recipe) -> None:
        self.env, self.task, self.recipe = env, unwrapped(env), recipe
        self.num_envs, self.info_keys = self.task.num_envs, recipe.info_keys
        obs = env.reset()[0]
        space, self.action_space = spaces_of(env, obs)
        self.observe = ObservationMap(space, recipe.structured, critic=True)

        part = part_of(obs, next(iter(self.observe.parts)))
        self.takes_tensors = torch.is_tensor(part)
        self.device = part.device if self.takes_tensors else torch.device("cpu")
        ask_for_final_observations(env)
        mode = autoreset_mode(env)
        self.reset_worlds = partial_reset(env, mode)
        self.resets_itself = mode is AutoresetMode.SAME_STEP
        # Without a partial reset, such a simulator spends the step after an ending on the reset.
        self.has_fillers = mode is AutoresetMode.NEXT_STEP and not self.reset_worlds
        self.route = f"a batched simulator on {self.device}, autoreset {mode.value}"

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

    def mask_in(self, info: Any) -> Any:
        """The legal actions, as `info` has them or else as they were."""
        if info.get("action_mask") is None or isinstance(self.action_space, gym.spaces.Box):
            return self.action_mask
        return self.tensor(info["action_mask"], torch.bool).flatten(1)

    def reset(self, seeds: list[int]) -> Any:
        seed = {} if is_envpool(self.env) else {"seed": seeds[0] % 2**31}  # it was made with one
        obs, info = self.env.reset(**seed)
        self.ended = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self.action_mask = self.mask_in(info)
        return self.observation(obs)

    def step(self, actions: Tensor, paused: Tensor) -> Step:
        raw, reward, *ends, info = self.env.step(actions if self.takes_tensors else actions.numpy())
        moved = ~(paused | self.ended) if self.has_fillers else ~paused
        reward = torch.where(moved, self.column(reward, torch.float32), 0)
        terminated, truncated = (self.column(x, torch.bool) & moved for x in ends)
        self.ended, self.action_mask = terminated | truncated, self.mask_in(info)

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
        elif self.resets_itself and not self.recipe.scoring:  # a termination needs none
            require(not (truncated & ~terminated).any(), NO_FINAL_OBSERVATION)
        # It cannot stand still, so a paused world, whose episode has just begun, begins again.
        again = paused if self.resets_itself else paused | self.ended
        if self.reset_worlds and (self.pauses or not self.resets_itself) and again.any():
            obs = where(again, self.restarted(again, *self.reset_worlds(again)), obs)
        valid = moved if self.has_fillers else None
        return Step(next_obs, reward, terminated, truncated, success, obs, numbers, valid)

    def restarted(self, worlds: Tensor, raw: Any, info: Any) -> Any:
        """The observation after a reset of these worlds. Its other rows mean nothing."""
        if is_envpool(self.env):  # it gives only the rows that it has reset
            rows = (worlds.cumsum(0) - 1).clamp(min=0)
            return each(lambda part: part[rows], self.observation(raw))
        if self.action_mask is not None:
            self.action_mask = where(worlds, self.mask_in(info), self.action_mask)
        return self.observation(raw)

    def final_observation(self, final: Any) -> Any:
        """Where the action led, in the worlds that have ended and have already been reset."""
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            return self.observation(final)
        some = next(x for x in final if x is not None)  # Gymnasium gives one or None a world
        rows, paths = [some if x is None else x for x in final], self.observe.parts
        parts = {path: [self.tensor(part_of(row, path)) for row in rows] for path in paths}
        return self.observe(each(torch.stack, parts))

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()
