"""Keeping episodes moving whatever their environments do: time limits, retries and dropping."""

import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from tqdm import tqdm

from shared.errors import UserError, printable, require
from shared.text_envs.contract import Misconfigured, Outcome, Task, explain
from shared.text_envs.threads import EnvThread, HostingFlags, ThreadPool

BACK_OFF = 0.2  # seconds before the first retry; it doubles for each further one
TICK = 0.05  # how often time limits are looked at while nothing happens
QUICK = 0.1  # seconds; a task whose calls mostly take longer is not waited for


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
    place: int
    failures: int = 0  # of earlier attempts
    not_before: float = 0.0
    avoid: Any = None  # the server on which the last one failed
    episode: Any = None
    env: EnvThread = field(init=False)
    call: Future[Outcome] | None = None  # None while it is the sampler's turn
    prefill: str = ""
    wanted: bool = True
    sampling: bool = False  # its reply is under way
    leaving: bool = False  # its last reply has been sent


class Scheduler:
    def __init__(self, args: HostingFlags, pool: ThreadPool, in_step: bool) -> None:
        """`in_step` waits for quick environments in this process, so that a seed repeats."""
        self.args, self.pool, self.in_step = args, pool, in_step
        self.waiting: list[Attempt] = []
        self.playing: list[Attempt] = []
        self.proven: set[Task] = set()  # have started at least once
        self.pass_seconds = 0.0  # that the sampler last took
        self.durations: defaultdict[Any, deque] = defaultdict(lambda: deque(maxlen=9))  # of calls
        self.counts: Counter[tuple[str, str]] = Counter()  # of failures, by kind and environment
        self.explained: set[tuple[str, str]] = set()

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
            due = attempt.call and (attempt.call.done() or time.monotonic() > attempt.env.deadline)
            if due and (outcome := self.outcome_of(attempt)):
                yield attempt, outcome

    def launch(self) -> None:
        now, left = time.monotonic(), []
        wanted = {attempt.group.task for attempt in self.waiting}
        room = self.args.sample_batch_size - sum(not x.leaving for x in self.playing)
        for attempt in self.waiting:
            task, seed = attempt.group.task, attempt.group.seed
            due = attempt.not_before <= now and room > 0
            if due and (env := self.pool.take(task, attempt.avoid, wanted)):
                attempt.env, attempt.call = env, env.reset(task, seed)
                self.playing.append(attempt)
                room -= 1
            else:
                left.append(attempt)
        self.waiting = left

    def patience(self, env: EnvThread) -> float:
        """How long a call may hold the sampler up, so that its episode joins the next pass."""
        seconds = min(self.pass_seconds / 2, 2.0)
        is_slow = median(self.durations[env.meant_for, env.phase] or [0]) > QUICK
        if env.server or is_slow or not self.in_step:
            return seconds
        return 10.0 if env.phase == "start-up" else max(seconds, 0.5)

    def wait(self) -> None:
        calls = {attempt.call: attempt for attempt in self.playing if attempt.call}
        awaited = {call: x.env for call, x in calls.items() if not x.leaving}
        while pending := {call: env for call, env in awaited.items() if not call.done()}:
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
        call, attempt.call, env = attempt.call, None, attempt.env
        assert call
        if not call.done():
            seconds = env.deadline - env.since
            self.fail(attempt, f"its {env.phase} took over {seconds:.3g} s", timed_out=True)
        elif error := call.exception():
            if isinstance(error, UserError):
                raise error
            if isinstance(error, Misconfigured) and attempt.failures == self.args.env_retries:
                require(attempt.group.task in self.proven, str(error))
            self.fail(attempt, explain(error))
        elif not attempt.wanted:
            self.release(attempt)
        elif env.spent > self.args.episode_timeout:
            self.fail(attempt, f"its episode took {env.spent:.3g} s", timed_out=True)
        else:
            self.proven.add(attempt.group.task)
            self.durations[attempt.group.task, env.phase].append(env.last)
            return call.result()
        return None

    def release(self, attempt: Attempt) -> None:
        self.playing.remove(attempt)
        self.pool.give_back(attempt.env)

    def fail(self, attempt: Attempt, error: str, timed_out: bool = False) -> None:
        """Nothing of this attempt is kept. Its episode starts again elsewhere, or is dropped."""
        env, group = attempt.env, attempt.group
        kind = "env_step_errors" if env.phase == "step" else "env_start_errors"
        self.report("env_timeouts" if timed_out else kind, group.task.name, error)
        self.playing.remove(attempt)
        self.pool.discard(env, busy=timed_out)
        if not attempt.wanted:
            return
        # A worker that went bad while idle says nothing about this problem, and costs it no retry.
        idled = env.episodes and env.phase in ("health check", "start-up")
        failures = attempt.failures if idled else attempt.failures + 1
        if failures > self.args.env_retries:
            group.dropped.append(DroppedEpisode(group.task.name, env.phase == "step", error))
            return
        pause = 0 if idled else min(BACK_OFF * 2**attempt.failures, 30)
        retry = Attempt(group, attempt.place, failures, time.monotonic() + pause, env.server)
        self.waiting.insert(0, retry)

    def report(self, kind: str, env: str, error: str) -> None:
        """The first error of its kind is shown whole, and after that a line an iteration."""
        if not self.counts[kind, env]:
            gist = error.strip().rpartition("\n")[2][:300]
            frames = "" if (kind, env) in self.explained else error.strip().rpartition("\n")[0]
            tqdm.write(printable(f"warning: {env} failed: {gist}\n{frames}".strip()), sys.stderr)
            self.explained.add((kind, env))
        self.counts.update([(kind, env), ("env_restarts", env)])
