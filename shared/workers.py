"""Stepping copies of a Gymnasium environment in worker processes."""

import atexit
import dataclasses
import faulthandler
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from shared.errors import UserError
from shared.simulators import InProcess
from shared.vector_env import Step

STOPS = [x for x in signal.Signals if x.name[3:] in ("INT", "TERM", "HUP", "USR1", "USR2")]
OPENING_FACTOR, MIN_OPENING_SECONDS = 5, 60  # for a worker's start, in --env-timeouts


def kill_group(pid: int) -> None:
    """A worker, with whatever its environments have started."""
    with suppress(OSError, AttributeError):
        os.killpg(pid, signal.SIGKILL)


def end_with_trainer() -> None:
    """Even if an environment hangs. One that does not has two seconds to close."""
    if trainer := multiprocessing.parent_process():
        trainer.join()
        threading.Event().wait(2)
        kill_group(os.getpid())
        os._exit(1)


def work(pipe: Connection, make: Any, num_envs: int, progress: Any = None) -> None:
    """A worker's life: answer calls until the trainer closes the pipe, or dies."""

    def on_progress() -> None:
        if progress:
            progress.value += 1

    for stop in STOPS:  # the trainer needs us to finish its iteration
        signal.signal(stop, signal.SIG_IGN)
    with suppress(OSError, AttributeError):
        os.setpgrp()
    faulthandler.enable()  # a crash or a hang still shows the environment's frames
    threading.Thread(target=end_with_trainer, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        try:
            options: dict[str, Any] = {}
            if isinstance(make, bytes):
                make, registered, options = pickle.loads(make)
                for name, spec in registered.items():
                    with suppress(Exception):  # it is some other environment's
                        gym.registry.setdefault(name, pickle.loads(spec))
            envs = []
            for _ in range(num_envs):
                envs.append(make())
                on_progress()
            simulator = InProcess(envs, **options)
            simulator.on_progress = on_progress
            while call := pipe.recv():
                method, arguments = call
                if method == "reset":  # for environments that draw from the global generators
                    random.seed(arguments[0][0])
                    np.random.seed(arguments[0][0])
                    if torch := sys.modules.get("torch"):
                        torch.manual_seed(arguments[0][0])
                result = getattr(simulator, method)(*arguments)
                pipe.send(((result, vars(simulator).get("info"), simulator.action_mask), None))
            simulator.close()
        except Exception as error:
            pipe.send(
                (None, str(error) if isinstance(error, UserError) else traceback.format_exc())
            )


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


class Workers:
    """Shares the environments out among processes. The results equal InProcess's."""

    def __init__(
        self,
        spec: EnvSpec | Callable[[], gym.Env],
        num_envs: int,
        workers: int,
        timeout: float = 1e6,
        **options: Any,
    ) -> None:
        """`spec` may be a function that makes an environment. `options` go to InProcess."""
        context = multiprocessing.get_context("spawn")  # forking is unsafe once threads run
        make = spec if callable(spec) else lambda: gym.make(spec)
        recipe = cloudpickle.dumps((make, registered_by_script(), options))
        shares = np.array_split(np.arange(num_envs), workers)
        self.shares = [slice(share[0], share[-1] + 1) for share in shares]
        self.timeout, self.pipes, self.processes, self.progress = timeout, [], [], []
        for share in shares:
            ours, theirs = context.Pipe()
            self.progress.append(context.RawValue("q", 0))
            arguments = (theirs, recipe, len(share), self.progress[-1])
            process = context.Process(target=work, args=arguments)
            script = sys.modules["__main__"]
            try:  # otherwise each worker would import the script, and with it torch
                sys.modules["__main__"] = ModuleType("__main__")
                process.start()
            finally:
                sys.modules["__main__"] = script
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)
        atexit.register(self.close)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        for pipe, share in zip(self.pipes, self.shares, strict=True):
            with suppress(ConnectionError):  # reading the reply will tell
                pipe.send((method, [argument[share] for argument in arguments]))
        opening = max(OPENING_FACTOR * self.timeout, MIN_OPENING_SECONDS)
        seconds = opening if method == "reset" else self.timeout
        replies = [self.reply(worker, seconds) for worker in range(len(self.pipes))]
        results, infos, masks = zip(*replies, strict=True)
        self.info = None if infos[0] is None else np.concatenate(infos)
        self.action_mask = None if masks[0] is None else np.concatenate(masks)
        return list(results)

    def reply(self, worker: int, seconds: float) -> Any:
        """`seconds` is for each of the worker's environments."""
        pipe, process, progress = self.pipes[worker], self.processes[worker], self.progress[worker]
        try:
            done = progress.value
            while not pipe.poll(seconds):
                if progress.value == done:
                    os.kill(process.pid or 0, signal.SIGABRT)
                    process.join(2)
                    raise UserError(
                        f"An environment hung for over {seconds:g} s, in the frames above.\n"
                        "If it is only slow, raise --env-timeout."
                    )
                done = progress.value
            result, failure = pipe.recv()
        except (EOFError, ConnectionError):
            process.join(1)
            raise UserError(
                f"An environment worker died (exit code {process.exitcode}).\n"
                "To see why, step the environments in this process: --env-workers 1"
            ) from None
        if failure:
            raise UserError(f"The environment failed in a worker:\n{failure.rstrip()}")
        return result

    def reset(self, seeds: list[int]) -> np.ndarray:
        return np.concatenate(self.call("reset", seeds))

    def step(self, actions: np.ndarray, paused: np.ndarray) -> Step:
        return Step(*map(np.concatenate, zip(*self.call("step", actions, paused), strict=True)))

    def close(self) -> None:
        atexit.unregister(self.close)
        for pipe in self.pipes:
            with suppress(OSError):
                pipe.send(None)
            pipe.close()
        deadline = time.monotonic() + 5
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
            kill_group(process.pid or 0)
            process.kill()
