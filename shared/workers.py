"""Stepping copies of a Gymnasium environment in worker processes."""

import atexit
import faulthandler
import multiprocessing
import signal
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper

from shared.errors import UserError
from shared.signals import ALWAYS, UNLESS_HANDLED
from shared.simulators import InProcess


def work(pipe: Connection, make: CloudpickleWrapper, num_envs: int) -> None:
    """A worker's life: answer calls until the trainer closes the pipe, or dies."""
    for stop in ALWAYS + UNLESS_HANDLED:  # the trainer needs us to finish its iteration
        signal.signal(stop, signal.SIG_IGN)
    faulthandler.enable()  # a crash in native code still shows the environment's frames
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
