"""The environments that a client hosts: stepped a chunk at a time, and observed as PlugRL wants."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from shared.errors import require
from shared.simulators.gym_envs import (
    InProcess,
    Recipe,
    batched_version,
    interface_of,
    refuse_moving_statistics,
    seed_limit,
)
from shared.simulators.spaces import ObservationMap, Path, action_limits, leaves, name_of, part_of
from shared.vector_env import play_chunk


def is_camera(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3


def places_of(space: gym.Space, path: Path = ()) -> dict[str, Path]:
    """Where each entry of an observation goes on the wire. One that holds a camera is opened."""
    if is_camera(space):
        return {f"images/{name_of(path)}": path}
    if isinstance(space, gym.spaces.Text) or type(space).__name__ == "MissionSpace":  # MiniGrid's
        return {"text": path}
    has_camera = any(is_camera(part) for _, part in leaves(space))
    if not isinstance(space, gym.spaces.Dict) or (path and not has_camera):
        ObservationMap(space)  # refuses what cannot be flattened
        return {f"states/{name_of(path)}": path}
    inner = [places_of(part, (*path, name)) for name, part in space.items()]
    require(sum("text" in x for x in inner) <= 1, "An observation may hold one Text entry only.")
    return {place: inside for places in inner for place, inside in places.items()}


class Entries(ObservationMap):
    """Keeps the entries of an observation apart, text too, each under its place."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__(space)
        self.places = places_of(self.space)
        if "text" in self.places:
            self.parts[self.places["text"]] = part_of(space, self.places["text"])

    def __call__(self, batch: dict[Path, Any]) -> dict[str, np.ndarray]:
        entries = {}
        for place, path in self.places.items():
            if place.startswith("states/"):
                inside = {k: x for k, x in batch.items() if k[: len(path)] == path}
                entries[place] = self.flatten(inside)
            else:
                entries[place] = batch[path].ravel() if place == "text" else batch[path]
        return entries


class Hosted:
    def __init__(self, recipe: Recipe, most: int, fast_path: bool) -> None:
        """Makes all the environments now, so that no trainer has to wait for that."""
        self.recipe, first = recipe, recipe.make()
        refuse_moving_statistics(first)
        space = first.observation_space
        if has_parts := isinstance(space, gym.spaces.Dict) or is_camera(space):
            self.observe: Any = Entries(space)
            places = list(self.observe.places)
        else:
            self.observe, places = ObservationMap(space), ["states/obs"]
        interface = interface_of(first, recipe.name, ObservationMap(space), first.action_space)
        self.name, self.actions = interface.name, first.action_space
        self.spaces = {
            "env": self.name,
            "keys": [place for place in places if place != "text"],
            "actions": action_limits(self.actions),
            "version": interface.version,
            "interface": json.dumps(vars(interface)),
        }
        fast_path &= has_parts == getattr(first.unwrapped, "batch_has_images", False)
        self.batched = fast_path and not isinstance(batched_version(first, 1, 1), str)
        self.envs = [first] + [recipe.make() for _ in range(0 if self.batched else most - 1)]
        self.count = 0  # in use

    def reset(self, seeds: list[int], info_keys: Sequence[str] = ()) -> None:
        self.count, self.info_keys = len(seeds), info_keys
        self.simulator: Any = "the fast path is off"
        if self.batched:
            self.simulator = batched_version(self.envs[0], self.count, 1, info_keys=info_keys)
        if isinstance(self.simulator, str):
            self.envs += [self.recipe.make() for _ in range(self.count - len(self.envs))]
            recipe = replace(self.recipe, info_keys=info_keys)
            self.simulator = InProcess(self.envs[: self.count], recipe)
            self.simulator.observe = self.observe
        self.obs = self.simulator.reset([x % seed_limit(self.envs[0].unwrapped) for x in seeds])
        self.returns, self.success = np.zeros((2, self.count))
        self.lengths, self.chunks = np.zeros((2, self.count), np.int64)

    def finite(self, what: str, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float32, copy=False)
        require(np.isfinite(values).all(), f"{self.name} returned a NaN or infinite {what}.")
        return values

    def observation(self, obs: Any = None) -> dict[str, Any]:
        obs = self.obs if obs is None else obs
        if self.batched and isinstance(obs, dict):
            obs = self.observe({(name,): x for name, x in self.simulator.drawn(obs).items()})
        data: dict[str, Any] = {"images": {}, "states": {}, "text": np.zeros(self.count, "U1")}
        for place, values in (obs if isinstance(obs, dict) else {"states/obs": obs}).items():
            group, _, name = place.partition("/")
            if group == "text":
                data["text"] = values
            else:
                data[group][name] = values if group == "images" else self.finite("state", values)
        if self.simulator.action_mask is not None:
            data["action_mask"] = self.simulator.action_mask
        return data

    def step(self, actions: np.ndarray, paused: np.ndarray) -> dict[str, Any]:
        outcome = self.simulator.step(actions, paused)
        self.obs, self.returns = outcome.obs, self.returns + outcome.reward
        self.success = np.where(paused, self.success, outcome.success)
        step = {"next_obs": outcome.next_obs, "reward": self.finite("reward", outcome.reward)}
        if self.info_keys:  # each key's sum over the chunk, and the steps that had it
            step["plainrl_info"] = np.nan_to_num(outcome.info)
            step["plainrl_info_steps"] = 1.0 - np.isnan(outcome.info)
        return step | {"terminated": outcome.terminated, "truncated": outcome.truncated}

    def play(self, plan: np.ndarray) -> dict[str, Any]:
        """Execute [R, N, ...] actions, and return the `feedback`'s data.

        An environment whose episode ends waits for the others, so no batch is ragged.
        """
        if isinstance(self.actions, gym.spaces.Box):  # another server may not know the bounds
            plan = plan.clip(self.actions.low, self.actions.high)
        chunks = plan.astype(self.actions.dtype).swapaxes(0, 1)
        total = play_chunk(chunks, self.step, np.zeros(self.count, bool))
        flags = {name: total[name] for name in ("terminated", "truncated")}
        steps, ended = total["executed"].sum(1), total["terminated"] | total["truncated"]

        self.lengths += steps
        episode = {"r": self.returns, "l": self.lengths, "s": self.success > 0, "mask": ended}
        info = {"episode": episode, "plainrl_steps": steps}
        info["plainrl_has_success"] = ~np.isnan(self.success)
        info |= {name: x for name, x in total.items() if name.startswith("plainrl_")}
        self.returns, self.lengths = self.returns * ~ended, self.lengths * ~ended
        self.chunks = (self.chunks + 1) * ~ended
        reached = self.observation(total["next_obs"])
        return {"obs": reached, "rewards": total["reward"], **flags, "info": info}

    def close(self) -> None:
        for env in self.envs:
            env.close()
