"""The environments that a client hosts: stepped a chunk at a time, and observed as PlugRL wants."""

import functools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from shared.errors import require
from shared.gym_envs import batched_mujoco, find_env_id, make_wrapped
from shared.simulators import InProcess
from shared.spaces import action_limits, observation_size


def place_of(name: str, space: gym.Space) -> str:
    """Where an entry of a Dict observation goes on the wire."""
    if isinstance(space, gym.spaces.Text) or type(space).__name__ == "MissionSpace":  # MiniGrid's
        return "text"
    if isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3:
        return f"images/{name}"
    observation_size(space)  # refuses what cannot be flattened
    return f"states/{name}"


class Entries(InProcess):
    """Keeps the entries of a Dict observation apart. Its arrays hold one dict an environment."""

    space: Any

    def __init__(
        self, envs: list[gym.Env], places: dict[str, str], info_keys: Sequence[str] = ()
    ) -> None:
        super().__init__(envs, info_keys)
        self.places = places

    def flatten(self, obs: Any) -> Any:
        row: dict[str, Any] = {}
        for name, place in self.places.items():
            if place == "text":
                row[place] = str(obs[name])
            elif place.startswith("images/"):
                row[place] = np.array(obs[name], np.uint8)
            else:
                row[place] = np.array(gym.spaces.flatten(self.space[name], obs[name]), np.float32)
        return row


class Hosted:
    def __init__(
        self,
        name: str,
        kwargs: dict[str, Any],
        most: int,
        fast_path: bool,
        wrappers: Sequence[str] = (),
    ) -> None:
        """Makes all the environments now, so that no trainer has to wait for that."""
        self.make = functools.partial(make_wrapped, name, kwargs, wrappers)
        first = self.make()
        space = first.observation_space
        self.nested = isinstance(space, gym.spaces.Dict)
        entries = space.spaces if isinstance(space, gym.spaces.Dict) else {"obs": space}
        self.places = {key: place_of(key, part) for key, part in entries.items()}
        if not self.nested:
            observation_size(space)
            self.places = {"obs": "states/obs"}
        keys = [place for place in self.places.values() if place != "text"]
        require(len(self.places) - len(keys) <= 1, "An observation may hold one Text entry only.")

        self.name, self.actions = find_env_id(name), first.action_space
        self.action_shape = self.actions.shape or ()
        self.spaces = {"env": self.name, "keys": keys, "actions": action_limits(self.actions)}
        self.spaces["version"] = getattr(first.unwrapped, "simulator_version", "")
        self.batched = fast_path and not isinstance(batched_mujoco(first, 1, 1), str)
        self.envs = [first] + [self.make() for _ in range(0 if self.batched else most - 1)]
        self.count = 0  # in use

    def reset(self, seeds: list[int], info_keys: Sequence[str] = ()) -> None:
        self.count, self.info_keys = len(seeds), info_keys
        count = self.count
        self.simulator: Any = self.batched and batched_mujoco(
            self.envs[0], count, 1, info_keys=info_keys
        )
        if not self.simulator or isinstance(self.simulator, str):
            self.envs += [self.make() for _ in range(count - len(self.envs))]
            envs = self.envs[:count]
            self.simulator = (
                Entries(envs, self.places, info_keys) if self.nested else InProcess(envs, info_keys)
            )
        self.obs = self.simulator.reset(seeds)
        self.returns = np.zeros(count)
        self.lengths, self.chunks = np.zeros(count, np.int64), np.zeros(count, np.int64)

    def finite(self, what: str, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float32, copy=False)
        require(np.isfinite(values).all(), f"{self.name} returned a NaN or infinite {what}.")
        return values

    def observation(self, rows: np.ndarray | None = None) -> dict[str, Any]:
        rows = self.obs if rows is None else rows
        data: dict[str, Any] = {"images": {}, "states": {}, "text": np.zeros(self.count, "U1")}
        for place in self.places.values():
            values = np.array([row[place] for row in rows]) if self.nested else rows
            group, _, name = place.partition("/")
            if group == "text":
                data["text"] = values
            else:
                data[group][name] = values if group == "images" else self.finite("state", values)
        if (mask := getattr(self.simulator, "action_mask", None)) is not None:
            data["action_mask"] = mask
        return data

    def play(self, plan: np.ndarray) -> dict[str, Any]:
        """Execute [R, N, ...] actions, and return the `feedback`'s data.

        An environment whose episode ends waits for the others, so no batch is ragged.
        """
        if isinstance(self.actions, gym.spaces.Box):  # another server may not know the bounds
            plan = plan.clip(self.actions.low, self.actions.high)
        steps, success = np.zeros(self.count, np.int64), np.full(self.count, np.nan)
        total, reached = np.zeros(self.count, np.float32), self.obs.copy()
        terminated, truncated, ended = np.zeros((3, self.count), bool)
        values, counts = np.zeros((2, self.count, len(self.info_keys)))
        for actions in plan.astype(self.actions.dtype):
            next_obs, reward, died, cut, won, self.obs = self.simulator.step(actions, ended)
            moved = ~ended
            reached[moved], success[moved] = next_obs[moved], won[moved]
            total += self.finite("reward", reward)  # in float32, as VectorEnv adds it up
            self.returns += reward
            steps += moved
            if self.info_keys:
                values += np.nan_to_num(self.simulator.info)
                counts += ~np.isnan(self.simulator.info)
            terminated, truncated = terminated | died, truncated | cut
            if (ended := terminated | truncated).all():
                break

        self.lengths += steps
        episode = {"r": self.returns, "l": self.lengths, "s": success > 0, "mask": ended}
        extra = {"plainrl_steps": steps, "plainrl_has_success": ~np.isnan(success)}
        if self.info_keys:  # sums over the chunk, and the steps that had each key
            extra |= {"plainrl_info": values, "plainrl_info_steps": counts}
        info = {"episode": episode, **extra}
        self.returns, self.lengths = self.returns * ~ended, self.lengths * ~ended
        self.chunks = (self.chunks + 1) * ~ended
        flags = {"terminated": terminated, "truncated": truncated}
        return {"obs": self.observation(reached), "rewards": total, **flags, "info": info}

    def close(self) -> None:
        for env in self.envs:
            env.close()
