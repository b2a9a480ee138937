"""The environment pool: instances on threads and in workers, lent out an episode at a time."""

import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from shared.language.instance import Instance, Outcome, Task
from shared.language.served import Served
from shared.language.servers import Server

OPENING_FACTOR = 5  # making an environment may take this many --env-timeouts,
MIN_OPENING_SECONDS = 30  # or this long, since a worker has to start Python first


class Slot:
    """One environment. It lives on one thread, as browsers and database connections require."""

    def __init__(self, server: Server | None, args: Any) -> None:
        self.server, self.args = server, args
        self.env = Served(server) if server else Instance()
        self.task: Task | None = None  # that it has open
        self.meant_for: Task | None = None  # that it has open, or is opening
        self.episodes = 0  # that it has started
        self.phase, self.since, self.deadline = "", 0.0, math.inf  # of the call under way
        self.spent = 0.0  # seconds, in this episode's calls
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
            future.set_result(call())
        except (Exception, SystemExit) as error:
            future.set_exception(error)

    def submit(self, call: Callable[[], Outcome]) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        self.calls.put((future, call)) if self.thread else self.run(future, call)
        return future

    def enter(self, phase: str) -> None:
        seconds = min(self.args.env_timeout, self.args.episode_timeout - self.spent)
        if phase == "start-up":
            seconds = max(OPENING_FACTOR * self.args.env_timeout, MIN_OPENING_SECONDS)
        self.phase, self.since = phase, time.monotonic()
        self.deadline = self.since + seconds

    def timed(self, outcome: Outcome) -> Outcome:
        self.spent += time.monotonic() - self.since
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
        self.calls.put(None) if self.thread else self.env.close()


class Pool:
    """Environments are made when first needed and used again for later episodes."""

    def __init__(self, args: Any, servers: list[Server]) -> None:
        self.args, self.servers = args, servers
        self.slots: list[Slot] = []
        self.idle: list[Slot] = []

    def take(self, task: Task, avoid: Server | None, wanted: set[Task]) -> Slot | None:
        """A slot for an episode, or None while all are busy. `avoid` has just failed it.

        Environments are slow to make, so an idle one is closed for this task only if its own is
        no longer `wanted`, or if it has two workers more than this one.
        """
        servers: list[Any] = [None] if task.make else self.choose_servers(task, avoid)
        idle = [slot for slot in self.idle if slot.server in servers]
        slot = next((slot for slot in idle if slot.task is task), None)
        if slot is None:
            room = {server: self.room(server) for server in servers}
            if room[server := max(servers, key=room.__getitem__)] > 0:
                self.slots.append(Slot(server, self.args))
                return self.slots[-1]
            held = Counter(slot.meant_for for slot in self.slots)
            spare = (x for x in idle if x.task not in wanted or held[x.task] > held[task] + 1)
            slot = next(spare, None) or (None if held[task] else next(iter(idle), None))
        if slot:
            self.idle.remove(slot)
        return slot

    def room(self, server: Server | None) -> float:
        return server.workers - sum(x.server is server for x in self.slots) if server else math.inf

    def choose_servers(self, task: Task, avoid: Server | None) -> list[Server]:
        """A server that is down would use up episodes' retries, so others go first."""
        able = [server for server in self.servers if task.name in server.envs and server.workers]
        awake = [server for server in able if server.rests_until < time.monotonic()] or able
        return [server for server in awake if server is not avoid] or awake

    def give_back(self, slot: Slot) -> None:
        self.idle.append(slot)
        if slot.server:
            slot.server.failures = 0

    def discard(self, slot: Slot, busy: bool) -> None:
        """After any failure, since nobody knows what state that left the environment in."""
        self.slots.remove(slot)
        slot.retire(busy)
        if (server := slot.server) and slot.phase == "start-up":
            server.failures = min(server.failures + 1, 5)
            server.rests_until = time.monotonic() + 2**server.failures

    def close(self) -> None:
        slots, deadline = self.slots, time.monotonic() + 10
        for slot in slots:
            slot.retire(busy=slot not in self.idle)
        self.slots, self.idle = [], []
        for slot in slots:
            if slot.thread:
                slot.thread.join(max(deadline - time.monotonic(), 0))
        for server in self.servers:
            server.close()
