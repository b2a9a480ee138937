"""Stepping many copies of a Gymnasium environment in this process."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from shared.errors import UserError, require
from shared.spaces import ActionMap, ObservationMap
from shared.vector_env import Step

EVAL_TIME_LIMIT = 10_000  # for environments that have none: a greedy policy can loop for ever
RESET = "reset must take seed= and options=, and return (obs, info), as in Gymnasium 1.x."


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
        taken = inspect.signature(env.unwrapped.reset).parameters
        if taken.keys() >= {"seed", "options"} or any(
            p.kind is p.VAR_KEYWORD for p in taken.values()
        ):
            raise
        raise UserError(RESET) from None
    is_pair = isinstance(result, tuple) and len(result) == 2
    require(is_pair and isinstance(result[1], Mapping | None), RESET)
    return result


def limited(env: gym.Env) -> gym.Env:
    """For evaluation: with a time limit, if it has none."""
    layer = env
    while isinstance(layer, gym.Wrapper) and not isinstance(layer, gym.wrappers.TimeLimit):
        layer = layer.env
    return env if isinstance(layer, gym.Wrapper) else gym.wrappers.TimeLimit(env, EVAL_TIME_LIMIT)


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
        given = [
            x["action_mask"] for x in (info, obs) if isinstance(x, Mapping) and "action_mask" in x
        ]
        mask = given[0] if given else self.method() if callable(self.method) else None
        if self.size is None:
            self.size = 0 if mask is None else ActionMap.of(self.space).size
        if mask is None:
            return np.ones(self.size, bool) if self.size else None
        require(
            self.size, "The environment gives an action mask in step, so reset must give one too."
        )
        mask = np.concatenate([np.ravel(part) for part in mask])
        if isinstance(self.space, gym.spaces.MultiBinary) and 2 * len(mask) == self.size:
            # As in MultiBinary.sample: 0 or 1 fixes a bit, and 2 frees it.
            mask = np.stack([mask != 1, mask != 0], axis=1).ravel()
        require(len(mask) == self.size, f"An action mask has {len(mask)} entries, not {self.size}.")
        return mask.astype(bool)


class InProcess:
    """Resets by hand: Gymnasium's vector environments would spend a filler step on each reset."""

    def __init__(
        self,
        envs: list[gym.Env],
        info_keys: Sequence[str] = (),
        observe: Callable[[gym.Space], ObservationMap] = ObservationMap,
    ) -> None:
        self.envs, self.space, self.info_keys = envs, envs[0].observation_space, info_keys
        self.observe, self.readers = observe(self.space), [MaskReader(env) for env in envs]
        self.masks: list[Any] = [None] * len(envs)
        self.on_progress: Callable[[], None] = lambda: None

    @property
    def action_mask(self) -> np.ndarray | None:
        return np.stack(self.masks) if self.readers[0].size else None

    def flatten(self, obs: Any) -> np.ndarray:
        return self.observe(obs)

    def start(self, i: int, **seed: int) -> np.ndarray:
        obs, info = reset_env(self.envs[i], **seed)
        self.masks[i] = self.readers[i](obs, info)
        self.on_progress()
        return self.flatten(obs)

    def reset(self, seeds: list[int]) -> np.ndarray:
        self.obs = [self.start(i, seed=seed) for i, seed in enumerate(seeds)]
        return np.array(self.obs)

    def step(self, actions: np.ndarray, paused: np.ndarray) -> Step:
        self.info = np.full((len(self.envs), len(self.info_keys)), np.nan)
        rows = [
            (obs, 0.0, False, False, np.nan, obs) if paused[i] else self.step_one(i, actions[i])
            for i, obs in enumerate(self.obs)
        ]
        self.obs = [row[-1] for row in rows]
        return Step(*(np.array(column) for column in zip(*rows, strict=True)))

    def step_one(self, i: int, action: Any) -> tuple[Any, ...]:
        outcome = self.envs[i].step(action)
        require(len(outcome) == 5, "step must return (obs, reward, terminated, truncated, info).")
        raw, reward, terminated, truncated, info = outcome
        info = info if isinstance(info, Mapping) else {}
        for k, key in enumerate(self.info_keys):
            if (number := as_number(info.get(key))) is None:
                raise UserError(f"--info-keys {key}: {info[key]!r:.60} is not a single number.")
            self.info[i, k] = number
        success = info.get("success", info.get("is_success"))
        success = np.nan if success is None else as_number(success)
        obs = next_obs = self.flatten(raw)
        if terminated or truncated:
            obs = self.start(i)
        else:
            self.masks[i] = self.readers[i](raw, info)
            self.on_progress()
        reward = np.asarray(reward, np.float64).item()
        return next_obs, reward, bool(terminated), bool(truncated), np.float64(success), obs

    def close(self) -> None:
        for env in self.envs:
            env.close()
