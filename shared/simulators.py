"""Stepping many copies of a Gymnasium environment, in this process or in worker processes."""

import atexit
import multiprocessing
import signal
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper

from shared.errors import UserError, require


class Simulator(Protocol):
    """N environments with flat observations. Each one resets itself as its episode ends.

    One that also has `snapshot()` and `restore(snapshot)` is saved in checkpoints.
    """

    def reset(self, seeds: list[int]) -> np.ndarray: ...

    def step(self, actions: np.ndarray, paused: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns fresh arrays: next_obs, reward, terminated, truncated, success, obs.

        `next_obs` is where the action led. `obs` is what to act on now: the same, or the start
        of a new episode. `success` is NaN where the environment reports none. Environments marked
        in `paused` stand still: their reward is 0, they do not end, and they repeat their `obs`.
        """

    def close(self) -> None: ...


class InProcess:
    """Resets by hand: Gymnasium's vector environments would spend a filler step on each reset."""

    def __init__(self, envs: list[gym.Env]) -> None:
        self.envs, self.space = envs, envs[0].observation_space

    def flatten(self, obs: Any) -> np.ndarray:
        # A copy, since an environment may write its next observation into the same array.
        return np.array(gym.spaces.flatten(self.space, obs), np.float32)

    def reset(self, seeds: list[int]) -> np.ndarray:
        starts = [env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds, strict=True)]
        self.obs = [self.flatten(obs) for obs in starts]
        return np.stack(self.obs)

    def step(self, actions: np.ndarray, paused: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = []
        for env, action, wait, obs in zip(self.envs, actions, paused, self.obs, strict=True):
            if wait:
                rows.append((obs, 0.0, False, False, np.nan, obs))
                continue
            outcome = env.step(action)
            require(
                len(outcome) == 5, "step must return (obs, reward, terminated, truncated, info)."
            )
            raw, reward, terminated, truncated, info = outcome
            obs = next_obs = self.flatten(raw)
            if terminated or truncated:
                obs = self.flatten(env.reset()[0])
            reward = np.asarray(reward, np.float64).item()
            success = np.asarray(info.get("success", info.get("is_success")), np.float64).item()
            rows.append((next_obs, reward, bool(terminated), bool(truncated), success, obs))
        self.obs = [row[-1] for row in rows]
        return tuple(np.array(column) for column in zip(*rows, strict=True))

    def close(self) -> None:
        for env in self.envs:
            env.close()


def work(pipe: Connection, make: CloudpickleWrapper, num_envs: int) -> None:
    """A worker's life: answer calls until the trainer closes the pipe, or dies."""
    for stop in (signal.SIGINT, signal.SIGTERM):  # the trainer needs us to finish its iteration
        signal.signal(stop, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        try:
            simulator = InProcess([make() for _ in range(num_envs)])
            while call := pipe.recv():
                method, arguments = call
                pipe.send((getattr(simulator, method)(*arguments), None))
            simulator.close()
        except Exception:
            pipe.send((None, traceback.format_exc()))


class Workers:
    """Shares the environments out among processes. The results equal InProcess's."""

    def __init__(self, spec: EnvSpec, num_envs: int, workers: int) -> None:
        context = multiprocessing.get_context("spawn")  # forking is unsafe once threads run
        shares = np.array_split(np.arange(num_envs), workers)
        self.shares = [slice(share[0], share[-1] + 1) for share in shares]
        self.pipes, self.processes = [], []
        for share in shares:
            ours, theirs = context.Pipe()
            arguments = (theirs, CloudpickleWrapper(lambda: gym.make(spec)), len(share))
            process = context.Process(target=work, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        for pipe, share in zip(self.pipes, self.shares, strict=True):
            with suppress(ConnectionError):  # reading the reply will tell
                pipe.send((method, [argument[share] for argument in arguments]))
        results = []
        for pipe, process in zip(self.pipes, self.processes, strict=True):
            try:
                result, failure = pipe.recv()
            except (EOFError, ConnectionError):
                process.join(1)
                raise UserError(
                    f"An environment worker died (exit code {process.exitcode}).\n"
                    "To see why, step the environments in this process: --env-workers 1"
                ) from None
            if failure:
                raise UserError(f"The environment failed in a worker:\n{failure.rstrip()}")
            results.append(result)
        return results

    def reset(self, seeds: list[int]) -> np.ndarray:
        return np.concatenate(self.call("reset", seeds))

    def step(self, actions: np.ndarray, paused: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(map(np.concatenate, zip(*self.call("step", actions, paused), strict=True)))

    def close(self) -> None:
        atexit.unregister(self.close)
        for pipe in self.pipes:
            with suppress(OSError):
                pipe.send(None)
            pipe.close()
        for process in self.processes:
            process.join(2)
            process.kill()
