"""One pool of text environments, and keeping episodes moving whatever those do.

A Slot holds one environment, wherever that runs, and gives each call a deadline. The Pool lends
slots out, an episode at a time. The Scheduler starts episodes, and after a failure plays them
again or drops them. docs/env_servers.md has the rules.
"""

import math
import queue
import sys
import threading
import time
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from tqdm import tqdm

from shared.errors import UserError, printable, require
from shared.flags import Adjustable, Count, Seconds, Whole
from shared.text_envs.contract import Host, Misconfigured, Outcome, Task, explain, noting_signals

OPENING_FACTOR = 5  # making an environment may take this many --env-timeouts,
MIN_OPENING_SECONDS = 30  # or this long, since a worker has to start Python first
BACK_OFF = 0.2  # seconds before the first retry; it doubles for each further one
TICK = 0.05  # how often time limits are looked at while nothing happens
QUICK = 0.1  # seconds; a task whose calls mostly take longer is not waited for
HIDDEN_SIGNALS = (
    "An environment uses signals, as math-verify does, and they fail on a thread. Its rewards may "
    "be wrong. Pass --env-workers N, or set heavy = True in its class."
)


@dataclass(kw_only=True)
class HostingFlags:
    """Where environments run, and their failures."""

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


class Slot:
    """One environment, always called from the same thread, as browsers and databases require."""

    def __init__(self, host: Host, args: HostingFlags) -> None:
        self.host, self.args, self.env = host, args, host.new_env()
        self.task: Task | None = None  # that it has open, or is opening
        self.has_played = False
        self.phase, self.since, self.deadline = "", 0.0, math.inf  # of the call under way
        self.spent = self.last = 0.0  # seconds, in this episode's calls and in the last one
        self.calls: queue.SimpleQueue = queue.SimpleQueue()
        self.thread = None
        if args.concurrent_envs or not host.in_process:
            # A daemon, so that a hung call cannot keep the trainer alive.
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
            self.last = time.monotonic() - self.since
            self.spent += self.last
            future.set_result(outcome)
        except (Exception, SystemExit) as error:
            future.set_exception(error)

    def submit(self, phase: str, call: Callable[[], Outcome]) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        self.enter(phase)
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

    def reset(self, task: Task, seed: int) -> Future[Outcome]:
        def begin() -> Outcome:
            if self.phase == "start-up":
                self.env.call("open", task)
                self.enter("health check")
            self.env.call("check_health")
            self.has_played = True
            self.enter("reset")
            return self.env.call("reset", seed)

        phase = "health check" if self.task is task else "start-up"
        self.task, self.spent = task, 0.0
        return self.submit(phase, begin)

    def step(self, reply: str) -> Future[Outcome]:
        return self.submit("step", lambda: self.env.call("step", reply))

    def retire(self, busy: bool) -> None:
        if busy:
            self.env.interrupt()
        if self.thread:
            self.calls.put(None)
        else:
            self.env.close()


class Pool:
    """Environments are made when first needed, and used again for later episodes."""

    def __init__(self, hosts: dict[str, list[Host]], args: HostingFlags) -> None:
        """`hosts` has, for each task's name, the places where it may run."""
        self.hosts, self.args = hosts, args
        self.slots: list[Slot] = []
        self.idle: list[Slot] = []

    def take(self, task: Task, avoid: Host | None, wanted: set[Task]) -> Slot | None:
        """None while all are busy. Other episodes wait for the tasks that are `wanted`."""
        # A server that is down would use up episodes' retries, so others go first.
        able = self.hosts[task.name]
        awake = [host for host in able if host.rests_until < time.monotonic()] or able
        hosts = [host for host in awake if host is not avoid] or awake
        idle = [slot for slot in self.idle if slot.host in hosts]
        slot = next((slot for slot in idle if slot.task is task), None)
        if not slot and self.room(roomiest := max(hosts, key=self.room)) > 0:
            self.slots.append(Slot(roomiest, self.args))
            return self.slots[-1]
        if slot := slot or self.spare(task, idle, wanted):
            self.idle.remove(slot)
        return slot

    def room(self, host: Host) -> float:
        return host.capacity - sum(slot.host is host for slot in self.slots)

    def spare(self, task: Task, idle: list[Slot], wanted: set[Task]) -> Slot | None:
        """An idle environment to close for `task`. They are slow to make, so not just any."""
        held = Counter(slot.task for slot in self.slots)
        for slot in idle:
            if slot.task not in wanted or held[slot.task] > held[task] + 1:
                return slot
        return idle[0] if idle and not held[task] else None

    def give_back(self, slot: Slot) -> None:
        self.idle.append(slot)
        slot.host.failures = 0

    def discard(self, slot: Slot, busy: bool) -> None:
        """After any failure, since nobody knows what state that left the environment in."""
        self.slots.remove(slot)
        slot.retire(busy)
        if slot.phase == "start-up":
            slot.host.failures += 1
            slot.host.rests_until = time.monotonic() + 2 ** min(slot.host.failures, 5)

    def close(self) -> None:
        slots, deadline = self.slots, time.monotonic() + 10
        for slot in slots:
            slot.retire(busy=slot not in self.idle)
        self.slots, self.idle = [], []
        for slot in slots:
            if slot.thread:
                slot.thread.join(max(deadline - time.monotonic(), 0))


@dataclass
class DroppedEpisode:
    """Its environment failed on every attempt."""

    env: str
    started: bool  # on the last attempt
    error: str
    skipped: bool = False  # nothing failed: --skip-long-prompts left it out


@dataclass(eq=False)
class Group:
    """The episodes on one problem. What an episode holds is the model's side's business."""

    task: Task
    seed: int
    number: int  # of the problem
    size: int
    episodes: dict[int, Any] = field(default_factory=dict)  # that have ended, by place
    dropped: list[DroppedEpisode] = field(default_factory=list)
    age: int = 0  # updates since its first token was sampled
    prompt: Any = None  # encoded once for all

    @property
    def done(self) -> bool:
        return len(self.episodes) + len(self.dropped) == self.size


@dataclass(eq=False)
class Attempt:
    """One try at one episode of a group."""

    group: Group
    place: int  # in the group
    failures: int = 0  # of earlier attempts
    not_before: float = 0.0
    avoid: Host | None = None  # on which the last one failed
    episode: Any = None
    slot: Slot = field(init=False)
    call: Future[Outcome] | None = None  # None while it is the sampler's turn
    prefill: str = ""
    wanted: bool = True  # until its group is withdrawn
    sampling: bool = False  # its reply is under way
    leaving: bool = False  # its last reply has been sent


class Scheduler:
    def __init__(self, args: HostingFlags, pool: Pool, in_step: bool) -> None:
        """`in_step` waits for quick environments in this process, so that a seed repeats."""
        self.args, self.pool, self.in_step = args, pool, in_step
        self.waiting: list[Attempt] = []
        self.playing: list[Attempt] = []
        self.proven: set[Task] = set()  # have started at least once
        self.pass_seconds = 0.0  # that the sampler last took
        self.durations: defaultdict[Any, deque] = defaultdict(lambda: deque(maxlen=9))  # of calls
        self.counts: Counter[tuple[str, str]] = Counter()  # of failures, by kind and environment
        self.explained: set[tuple[str, str]] = set()  # those that have been shown whole

    def add(self, group: Group) -> None:
        missing = group.size - len(group.episodes) - len(group.dropped)
        places = [place for place in range(group.size) if place not in group.episodes]
        self.waiting += [Attempt(group, place) for place in places[:missing]]

    def withdraw(self, group: Group) -> None:
        """Give up its unfinished episodes. Their environments come free as their calls return."""
        self.waiting = [attempt for attempt in self.waiting if attempt.group is not group]
        for attempt in [attempt for attempt in self.playing if attempt.group is group]:
            attempt.wanted = False
            if attempt.call is None:
                self.release(attempt)

    def episodes_of(self, group: Group) -> list[Any]:
        under_way = [x.episode for x in self.playing if x.group is group and x.wanted and x.episode]
        return [*group.episodes.values(), *under_way]

    def receive(self) -> Iterator[tuple[Attempt, Outcome]]:
        """Start what has room, wait a while, and give the outcomes that have come in."""
        self.launch()
        self.wait()
        for attempt in list(self.playing):
            due = attempt.call and (attempt.call.done() or time.monotonic() > attempt.slot.deadline)
            if due and (outcome := self.outcome_of(attempt)):
                yield attempt, outcome

    def launch(self) -> None:
        now, left = time.monotonic(), []
        wanted = {attempt.group.task for attempt in self.waiting}
        room = self.args.sample_batch_size - sum(not x.leaving for x in self.playing)
        for attempt in self.waiting:
            task, seed = attempt.group.task, attempt.group.seed
            due = attempt.not_before <= now and room > 0
            if due and (slot := self.pool.take(task, attempt.avoid, wanted)):
                attempt.slot, attempt.call = slot, slot.reset(task, seed)
                self.playing.append(attempt)
                room -= 1
            else:
                left.append(attempt)
        self.waiting = left

    def patience(self, slot: Slot) -> float:
        """How long a call may hold the sampler up, so that its episode joins the next pass."""
        seconds = min(self.pass_seconds / 2, 2.0)
        is_slow = median(self.durations[slot.task, slot.phase] or [0]) > QUICK
        if is_slow or not (slot.host.in_process and self.in_step):
            return seconds
        return 10.0 if slot.phase == "start-up" else max(seconds, 0.5)

    def wait(self) -> None:
        calls = {attempt.call: attempt for attempt in self.playing if attempt.call}
        awaited = {call: x.slot for call, x in calls.items() if not x.leaving}
        while pending := {call: slot for call, slot in awaited.items() if not call.done()}:
            left = max(x.since + self.patience(x) for x in pending.values()) - time.monotonic()
            if left <= 0:
                break
            wait(pending, min(left, TICK))
        if calls and len(calls) == len(self.playing):  # the sampler has nothing to do
            wait(calls, TICK, FIRST_COMPLETED)
        elif not self.playing:  # all are backing off
            time.sleep(TICK)

    def outcome_of(self, attempt: Attempt) -> Outcome | None:
        """None if the call has failed, or its episode has been given up."""
        call, attempt.call, slot = attempt.call, None, attempt.slot
        assert call
        if not call.done():
            seconds = slot.deadline - slot.since
            self.fail(attempt, f"its {slot.phase} took over {seconds:.3g} s", timed_out=True)
        elif error := call.exception():
            if isinstance(error, UserError):
                raise error
            if isinstance(error, Misconfigured) and attempt.failures == self.args.env_retries:
                require(attempt.group.task in self.proven, str(error))
            self.fail(attempt, explain(error))
        elif not attempt.wanted:
            self.release(attempt)
        elif slot.spent > self.args.episode_timeout:
            self.fail(attempt, f"its episode took {slot.spent:.3g} s", timed_out=True)
        else:
            self.proven.add(attempt.group.task)
            self.durations[attempt.group.task, slot.phase].append(slot.last)
            return call.result()
        return None

    def release(self, attempt: Attempt) -> None:
        self.playing.remove(attempt)
        self.pool.give_back(attempt.slot)

    def fail(self, attempt: Attempt, error: str, timed_out: bool = False) -> None:
        """Nothing of this attempt is kept. Its episode starts again elsewhere, or is dropped."""
        slot, group = attempt.slot, attempt.group
        kind = "env_step_errors" if slot.phase == "step" else "env_start_errors"
        self.report("env_timeouts" if timed_out else kind, group.task.name, error)
        self.playing.remove(attempt)
        self.pool.discard(slot, busy=timed_out)
        if not attempt.wanted:
            return
        # A worker that went bad while idle says nothing about this problem, and costs it no retry.
        idled = slot.has_played and slot.phase in ("health check", "start-up")
        failures = attempt.failures if idled else attempt.failures + 1
        if failures > self.args.env_retries:
            group.dropped.append(DroppedEpisode(group.task.name, slot.phase == "step", error))
            return
        pause = 0 if idled else min(BACK_OFF * 2**attempt.failures, 30)
        retry = Attempt(group, attempt.place, failures, time.monotonic() + pause, slot.host)
        self.waiting.insert(0, retry)

    def report(self, kind: str, env: str, error: str) -> None:
        """The first error of its kind is shown whole, and after that a line an iteration."""
        if not self.counts[kind, env]:
            frames, _, gist = error.strip().rpartition("\n")
            text = f"warning: {env} failed: {gist[:300]}"
            if frames and (kind, env) not in self.explained:
                text += f"\n{frames}"
            tqdm.write(printable(text), sys.stderr)  # not `warn`, since each rank has its own
            self.explained.add((kind, env))
        self.counts.update([(kind, env), ("env_restarts", env)])
