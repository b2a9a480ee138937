"""Environments on threads, with a deadline for each call, lent out an episode at a time."""

import math
import queue
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shared.flags import Adjustable, Count, Seconds, Whole
from shared.text_envs.contract import CheckedEnv, Outcome, Task
from shared.text_envs.signal_use import noting_signals
from shared.text_envs.tasks import TaskFlags

if TYPE_CHECKING:
    from shared.text_envs.servers import Server

OPENING_FACTOR = 5  # making an environment may take this many --env-timeouts,
MIN_OPENING_SECONDS = 30  # or this long, since a worker has to start Python first
HIDDEN_SIGNALS = (
    "An environment uses signals, as math-verify does, and they fail on a thread. Its rewards may "
    "be wrong. Pass --env-workers N, or set heavy = True in its class."
)


@dataclass(kw_only=True)
class HostingFlags(TaskFlags):
    sample_batch_size: Adjustable[Count] = 128
    """Episodes under way at once, on each rank. As one ends, another takes its place."""
    concurrent_envs: Adjustable[bool] = True
    """Step each environment on a thread of its own. Turn off for code that is not thread-safe."""
    env_workers: Adjustable[Count | None] = None
    """Run the environments in this many processes a rank. Default: heavy ones only, 4 a core."""
    env_servers: Adjustable[list[str]] = field(default_factory=list)
    """Use the workers of `python -m envs.serve` at these host:port addresses instead."""
    env_timeout: Adjustable[Seconds] = 60.0
    """Seconds that one reset or step may take."""
    episode_timeout: Adjustable[Seconds] = 600.0
    """Seconds that all the calls of one episode may take."""
    env_retries: Adjustable[Whole] = 2
    """Times to play an episode again after its environment fails, before dropping it."""


class EnvThread:
    """One environment. It lives on one thread, as browsers and database connections require.

    With a `server`, the thread only relays calls to one of that server's workers.
    """

    def __init__(self, server: "Server | None", args: HostingFlags) -> None:
        self.server, self.args = server, args
        self.env = server.worker() if server else CheckedEnv()
        self.task: Task | None = None  # that it has open
        self.meant_for: Task | None = None  # that it has open, or is opening
        self.episodes = 0  # that it has started
        self.phase, self.since, self.deadline = "", 0.0, math.inf  # of the call under way
        self.spent = self.last = 0.0  # seconds, in this episode's calls and in the last one
        self.calls: queue.SimpleQueue = queue.SimpleQueue()
        self.thread = None
        if server or args.concurrent_envs:  # a daemon, so that a hung call cannot keep us alive
            self.thread = threading.Thread(target=self.work, daemon=True)
            self.thread.start()

    def work(self) -> None:
        while call := self.calls.get():
            self.run(*call)
        self.env.close()

    def run(self, future: Future, call: Callable[[], Outcome]) -> None:
        try:
            with noting_signals() as uses:
                outcome = call()
            if uses:
                warnings.warn(HIDDEN_SIGNALS, stacklevel=1)
            future.set_result(outcome)
        except (Exception, SystemExit) as error:
            future.set_exception(error)

    def submit(self, call: Callable[[], Outcome]) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        if self.thread:
            self.calls.put((future, call))
        else:
            self.run(future, call)
        return future

    def enter(self, phase: str) -> None:
        seconds = min(self.args.env_timeout, self.args.episode_timeout - self.spent)
        if phase == "start-up":
            seconds = max(OPENING_FACTOR * self.args.env_timeout, MIN_OPENING_SECONDS)
        self.phase, self.since = phase, time.monotonic()
        self.deadline = self.since + seconds

    def timed(self, outcome: Outcome) -> Outcome:
        self.last = time.monotonic() - self.since
        self.spent += self.last
        return outcome

    def reset(self, task: Task, seed: int) -> Future[Outcome]:
        def call() -> Outcome:
            if self.task is not task:
                self.env.open(task)
                self.task = task
                self.enter("health check")
            self.env.check_health()
            self.episodes += 1
            self.enter("reset")
            return self.timed(self.env.reset(seed))

        self.spent, self.meant_for = 0.0, task
        self.enter("health check" if self.task is task else "start-up")
        return self.submit(call)

    def step(self, reply: str) -> Future[Outcome]:
        self.enter("step")
        return self.submit(lambda: self.timed(self.env.step(reply)))

    def retire(self, busy: bool) -> None:
        if busy:
            self.env.interrupt()
        if self.thread:
            self.calls.put(None)
        else:
            self.env.close()


class ThreadPool:
    """Environments are made when first needed and used again for later episodes."""

    def __init__(self, args: HostingFlags) -> None:
        self.args = args
        self.threads: list[EnvThread] = []
        self.idle: list[EnvThread] = []

    def take(self, task: Task, avoid: "Server | None", wanted: set[Task]) -> EnvThread | None:
        """An environment for an episode. WorkerPool, which can run out, uses the last two."""
        for thread in self.idle:
            if thread.task is task:
                self.idle.remove(thread)
                return thread
        self.threads.append(EnvThread(None, self.args))
        return self.threads[-1]

    def give_back(self, thread: EnvThread) -> None:
        self.idle.append(thread)

    def discard(self, thread: EnvThread, busy: bool) -> None:
        """After any failure, since nobody knows what state that left the environment in."""
        self.threads.remove(thread)
        thread.retire(busy)

    def close(self) -> None:
        threads, deadline = self.threads, time.monotonic() + 10
        for env in threads:
            env.retire(busy=env not in self.idle)
        self.threads, self.idle = [], []
        for env in threads:
            if env.thread:
                env.thread.join(max(deadline - time.monotonic(), 0))
