"""Stepping copies of a Gymnasium environment in worker processes, where that pays."""

import dataclasses
import pickle
import random
import sys
import time
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from shared.errors import UserError
from shared.processes import Child, ChildDied, report_progress
from shared.simulators.gym_envs import InProcess, MaskReader, Recipe, reset_env
from shared.simulators.spaces import each
from shared.vector_env import Simulator, Step

PIPE_SECONDS, START_SECONDS = 3e-4, 5.0  # what workers cost per call, and once
OPENING_FACTOR, MIN_OPENING_SECONDS = 5, 60  # for a worker's start, in --env-timeouts


def workers_pay_off(spare: gym.Env, num_envs: int, workers: int, total_steps: int) -> bool:
    """Time a few steps of a spare copy. The answer changes a run's speed, never its results."""
    generators = pickle.dumps((random.getstate(), np.random.get_state()))
    if MaskReader(spare)(*reset_env(spare, seed=0)) is not None:  # a random action might be illegal
        return False
    spare.action_space.seed(0)
    times: list[float] = []
    while len(times) < 20 and sum(times) < 0.5:
        action, start = spare.action_space.sample(), time.perf_counter()
        ended = any(spare.step(action)[2:4])
        times.append(time.perf_counter() - start)
        if ended:
            spare.reset()
    if generators != pickle.dumps((random.getstate(), np.random.get_state())):
        return False  # it draws from the global generators, so the route would change the run
    alone = float(np.median(times))
    shared_out = alone / workers + PIPE_SECONDS / num_envs
    return (alone - shared_out) * total_steps > START_SECONDS


def registered_by_script() -> dict[str, bytes]:
    """A worker imports the environment's module, but not the script, which may register ids too."""
    found = {}
    for name, spec in gym.registry.items():
        entry: Any = spec.entry_point
        if isinstance(entry, str) and entry.startswith("__main__:"):
            entry = getattr(sys.modules["__main__"], entry.partition(":")[2], None)
        if not str(entry).startswith("gymnasium.envs."):
            with suppress(Exception):  # it cannot be pickled, so its module must register it
                found[name] = cloudpickle.dumps(dataclasses.replace(spec, entry_point=entry))
    return found


class Share(InProcess):
    """In a worker: its share of the environments."""

    def __init__(self, pickled_recipe: bytes, count: int, registered: dict[str, bytes]) -> None:
        for name, spec in registered.items():
            with suppress(Exception):  # it is some other environment's
                gym.registry.setdefault(name, pickle.loads(spec))
        recipe, envs = pickle.loads(pickled_recipe), []
        for _ in range(count):
            envs.append(recipe.make())
            report_progress()
        super().__init__(envs, recipe)

    def show(self, i: int, obs: Any, info: Any) -> None:
        super().show(i, obs, info)
        report_progress()  # so the time limit is for each environment

    def get_critic_size(self) -> int:
        return self.critic_size

    def reset_with_masks(self, seeds: list[int]) -> tuple[Any, Any]:
        random.seed(seeds[0])  # for environments that draw from the global generators
        np.random.seed(seeds[0])
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seeds[0])
        return self.reset(seeds), self.action_mask

    def step_with_masks(self, actions: np.ndarray, paused: np.ndarray) -> tuple[Any, ...]:
        return *self.step(actions, paused), self.action_mask


class Workers(Simulator):
    """Shares the environments out among processes. The results equal InProcess's."""

    def __init__(self, recipe: Recipe, num_envs: int, workers: int, timeout: float) -> None:
        self.num_envs, self.timeout = num_envs, timeout
        self.opening = max(OPENING_FACTOR * timeout, MIN_OPENING_SECONDS)
        self.route = f"Gymnasium in {workers} worker process{'es' * (workers > 1)}"
        shares = np.array_split(np.arange(num_envs), workers)
        self.shares = [slice(share[0], share[-1] + 1) for share in shares]
        pickled, registered = cloudpickle.dumps(recipe), registered_by_script()
        self.children = [Child(Share, pickled, len(share), registered) for share in shares]
        try:
            self.replies(self.opening)
            self.children[0].send("get_critic_size")
            self.critic_size = self.children[0].receive(self.opening)
        except BaseException:
            self.close()
            raise

    def replies(self, seconds: float) -> list[Any]:
        try:
            return [child.receive(seconds) for child in self.children]
        except UserError as error:
            raise UserError(f"The environment failed in a worker:\n{error}") from None
        except TimeoutError:
            raise UserError(
                f"An environment hung for over {seconds:g} s, in the frames above.\n"
                "If it is only slow, raise --env-timeout."
            ) from None
        except ChildDied as error:
            raise UserError(
                f"An environment worker died (exit code {error.status}).\n"
                "To see why, step the environments in this process: --env-workers 1"
            ) from None

    def call(self, method: str, seconds: float, *arguments: Any) -> list[Any]:
        """Each worker gets its rows of the arguments. Their results are joined, field by field."""
        for child, share in zip(self.children, self.shares, strict=True):
            child.send(method, *(argument[share] for argument in arguments))

        def join(*shares: Any) -> Any:
            return None if shares[0] is None else np.concatenate(shares)

        return [each(join, *field) for field in zip(*self.replies(seconds), strict=True)]

    def reset(self, seeds: list[int]) -> Any:
        obs, self.action_mask = self.call("reset_with_masks", self.opening, seeds)
        return obs

    def step(self, actions: np.ndarray, paused: np.ndarray) -> Step:
        *fields, self.action_mask = self.call("step_with_masks", self.timeout, actions, paused)
        return Step(*fields)

    def between_rollouts(self, progress: float | None) -> None:
        for child in self.children:
            child.send("between_rollouts", progress)
        self.replies(self.timeout)

    def close(self) -> None:
        for child in self.children:
            child.dismiss()
        for child in self.children:
            child.close()
