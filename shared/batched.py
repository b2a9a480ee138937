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
from torch import Tensor, nn

from shared.batched_spaces import spaces_of
from shared.errors import require, warn
from shared.make_envs import ControlFlags
from shared.spaces import ObservationMap, is_image, name_of, part_of
from shared.vector_env import Step


def autoreset_mode(env: Any) -> AutoresetMode:
    """What it declares, or else what its family does."""
    inner = getattr(env, "unwrapped", env)
    if declared := getattr(env, "metadata", {}).get("autoreset_mode"):
        return AutoresetMode(declared)
    for owner in (env, getattr(inner, "cfg", None)):  # ManiSkill's vector wrapper, and mjlab
        if hasattr(owner, "auto_reset"):
            return AutoresetMode.SAME_STEP if owner.auto_reset else AutoresetMode.DISABLED  # type: ignore[union-attr]
    if hasattr(inner, "elapsed_steps"):  # ManiSkill without that wrapper
        return AutoresetMode.DISABLED
    return AutoresetMode.SAME_STEP  # Isaac Lab, and Gymnasium before it had modes


def partial_reset(env: Any, mode: AutoresetMode) -> Callable[[Tensor], Any] | None:
    """A function that resets the worlds of a mask, if the simulator is known to have one."""
    inner = getattr(env, "unwrapped", env)
    if "env_ids" in inspect.signature(env.reset).parameters:  # mjlab
        return lambda mask: env.reset(env_ids=mask.nonzero()[:, 0])
    if hasattr(inner, "elapsed_steps"):  # ManiSkill
        return lambda mask: env.reset(options={"env_idx": mask.nonzero()[:, 0]})
    known = type(env) in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv) or is_envpool(env)
    if known or mode is AutoresetMode.DISABLED:
        return lambda mask: env.reset(options={"reset_mask": mask.cpu().numpy().copy()})
    return None


def is_envpool(env: Any) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env).__mro__)


def where(mask: Tensor, chosen: Any, other: Any) -> Any:
    """torch.where by rows, also for observations in parts."""
    if isinstance(other, dict):
        return {name: where(mask, chosen[name], part) for name, part in other.items()}
    return torch.where(mask.view(-1, *[1] * (other.ndim - 1)), chosen, other)


def one_hot(values: Tensor, space: Any) -> Tensor:
    """[N, parts] -> [N, options of all parts]"""
    counts = np.ravel(space.nvec if space.shape else space.n).tolist()
    columns = zip(values.long().T, np.ravel(space.start).tolist(), counts, strict=True)
    return torch.cat([nn.functional.one_hot(x - start, n) for x, start, n in columns], 1).float()


class Batched:
    """Makes such a simulator a Simulator, in tensors on its own device."""

    def __init__(
        self, env: Any, first_obs: Any, observe: ObservationMap, args: ControlFlags
    ) -> None:
        self.env, self.observe, self.info_keys = env, observe, args.info_keys
        self.worlds = getattr(env, "unwrapped", env).num_envs
        self.observation_space, self.action_space = spaces_of(env, first_obs)
        part = part_of(first_obs, next(iter(observe.parts)))
        self.takes_tensors = torch.is_tensor(part)
        self.device = part.device if self.takes_tensors else torch.device("cpu")
        self.pauses = not args.eval and (getattr(args, "replan", None) or 1) > 1
        self.mode = autoreset_mode(env)
        self.reset_worlds = partial_reset(env, self.mode)
        # Without a partial reset, such a simulator spends the step after an ending on the reset.
        self.has_fillers = self.mode is AutoresetMode.NEXT_STEP and not self.reset_worlds
        self.valid: Tensor | None = None
        self.action_mask: Tensor | None = None
        self.warned = False

    def tensor(self, values: Any, dtype: torch.dtype) -> Tensor:
        """A copy, since the simulator may write its next step into the same memory."""
        return torch.as_tensor(values).to(self.device, dtype, copy=True)

    def column(self, values: Any, dtype: torch.dtype) -> Tensor:
        return self.tensor(values, dtype).flatten().expand(self.worlds)

    def observation(self, obs: Any) -> Any:
        """As ObservationMap gives one, for all worlds."""
        parts, flat = {}, type(self.observe) is ObservationMap
        for path, space in self.observe.parts.items():
            if is_image(space) and not flat:
                parts[name_of(path)] = self.tensor(part_of(obs, path), torch.uint8)
                continue
            values = self.tensor(part_of(obs, path), torch.float32)
            values = values.reshape(len(values), -1)
            if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
                values = one_hot(values, space)
            parts[name_of(path)] = values
        return torch.cat(list(parts.values()), dim=1) if flat else parts

    def number(self, info: Any, key: str) -> Tensor:
        """[N], with NaN where `info` lacks the key or Gymnasium's `_key` says so."""
        values, absent = info.get(key), torch.full((self.worlds,), torch.nan, device=self.device)
        is_numbers = torch.is_tensor(values) or np.asarray(values).dtype.kind in "biuf"
        if not is_numbers or np.prod(np.shape(values)) not in (1, self.worlds):
            require(
                values is None or key not in self.info_keys,
                f"--info-keys {key}: it is not a number for each world.",
            )
            return absent
        present = self.column(info.get(f"_{key}", True), torch.bool)
        return torch.where(present, self.column(values, torch.float32), absent)

    def take_mask(self, info: Any, rows: Tensor | None = None) -> None:
        given = info.get("action_mask")
        if given is not None and not isinstance(self.action_space, gym.spaces.Box):
            mask = self.tensor(given, torch.bool).flatten(1)
            keep_rest = rows is not None and self.action_mask is not None
            self.action_mask = where(rows, mask, self.action_mask) if keep_rest else mask  # type: ignore[arg-type]

    def reset(self, seeds: list[int]) -> Any:
        seed = {} if is_envpool(self.env) else {"seed": seeds[0] % 2**31}  # it was made with one
        obs, info = self.env.reset(**seed)
        self.ended = torch.zeros(self.worlds, dtype=torch.bool, device=self.device)
        self.unseen_ending = self.ended.any()
        self.take_mask(info)
        self.obs = self.observation(obs)
        return self.obs

    def step(self, actions: Tensor, paused: Tensor) -> Step:
        raw, reward, terminated, truncated, info = self.env.step(
            actions if self.takes_tensors else actions.numpy()
        )
        moved = ~(paused | self.ended) if self.has_fillers else ~paused
        self.valid = moved if self.has_fillers else None
        reward = torch.where(moved, self.column(reward, torch.float32), 0)
        terminated, truncated = (
            self.column(x, torch.bool) & moved for x in (terminated, truncated)
        )
        self.ended, obs = terminated | truncated, self.observation(raw)
        self.take_mask(info)

        final_info = info["final_info"] if isinstance(info.get("final_info"), dict) else None

        def value(key: str) -> Tensor:
            values = self.number(info, key)
            if final_info is not None:
                values = torch.where(self.ended, self.number(final_info, key), values)
            return torch.where(moved, values, torch.nan)

        success = torch.fmax(value("success"), value("is_success"))  # whichever is not NaN
        if self.info_keys:
            self.info = torch.stack([value(key) for key in self.info_keys], dim=1)
        resets_itself = self.mode is AutoresetMode.SAME_STEP
        next_obs = (
            self.final_observation(info, obs, truncated & ~terminated) if resets_itself else obs
        )
        # It cannot stand still, so a paused world, whose episode has just begun, begins again.
        again = paused if resets_itself else paused | self.ended
        if self.reset_worlds and (self.pauses or not resets_itself) and again.any():
            obs = where(again, self.restarted(again, obs), obs)
        self.obs = obs
        return Step(next_obs, reward, terminated, truncated, success, obs)

    def restarted(self, mask: Tensor, obs: Any) -> Any:
        assert self.reset_worlds
        raw, info = self.reset_worlds(mask)
        if not is_envpool(self.env):
            self.take_mask(info, mask)
            return self.observation(raw)
        rows = (mask.cumsum(0) - 1).clamp(min=0)  # envpool gives only the rows that it has reset
        fresh = self.observation(raw)
        return {k: x[rows] for k, x in fresh.items()} if isinstance(fresh, dict) else fresh[rows]

    def final_observation(self, info: Any, obs: Any, timed_out: Tensor) -> Any:
        """Where each action led, for a simulator that has already reset the worlds that ended."""
        final = info.get("final_obs", info.get("final_observation"))
        if final is None:  # the state before the last action is the nearest that we have
            self.unseen_ending = self.unseen_ending | timed_out.any()
            return where(self.ended, self.obs, obs)
        if isinstance(final, np.ndarray) and final.dtype == object:  # Gymnasium's: one or None each
            some = next(x for x in final if x is not None)
            final = stack([some if x is None else x for x in final])
        return where(self.ended, self.observation(final), obs)

    def report(self) -> None:
        if not self.warned and self.unseen_ending:
            self.warned = True
            warn(
                "The simulator gives no final observation (info['final_obs']), so a time limit is "
                "bootstrapped from the observation before the last action."
            )

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


def stack(rows: list[Any]) -> Any:
    """Observations of single worlds as one batch."""
    if isinstance(rows[0], dict | tuple):
        keys = rows[0] if isinstance(rows[0], dict) else range(len(rows[0]))
        return {key: stack([row[key] for row in rows]) for key in keys}
    return torch.stack(rows) if torch.is_tensor(rows[0]) else np.stack(rows)
