"""Keeping episodes moving: the sampler answers those that are ready while the others' calls run."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from shared.errors import UserError, describe, require
from shared.language.episodes import Episode
from shared.language.faults import Faults
from shared.language.instance import Outcome, Task, own_words
from shared.language.pool import Pool, Slot
from shared.language.sampler import Sampler
from shared.language.served import Misconfigured
from shared.language.servers import Server
from shared.language.turns import Group, Loss, add_prompt, add_step

BACK_OFF = 0.2  # seconds before the first retry; it doubles for each further one
TICK = 0.05  # how often time limits are looked at while nothing happens


@dataclass(eq=False)
class Job:
    """One try at one episode of a group."""

    group: Group
    place: int
    failures: int = 0  # of earlier tries
    not_before: float = 0.0
    avoid: Server | None = None
    episode: Episode = field(init=False)
    slot: Slot = field(init=False)
    call: Future[Outcome] | None = None  # None while it is the sampler's turn
    prefill: str = ""
    wanted: bool = True


def error_kind(slot: Slot) -> str:
    return "env_step_errors" if slot.phase == "step" else "env_start_errors"


class Scheduler:
    def __init__(self, args: Any, pool: Pool, faults: Faults) -> None:
        self.args, self.pool, self.faults = args, pool, faults
        self.waiting: list[Job] = []
        self.playing: list[Job] = []
        self.proven: set[Task] = set()  # have started at least once
        self.pass_seconds = 0.0  # that the sampler last took

    def add(self, group: Group) -> None:
        ended = len(group.episodes) + len(group.losses)
        places = [place for place in range(group.size) if place not in group.episodes]
        self.waiting += [Job(group, place) for place in places[: group.size - ended]]

    def withdraw(self, group: Group) -> None:
        """Give up its unfinished episodes. Their slots come free as their calls return."""
        self.waiting = [job for job in self.waiting if job.group is not group]
        for job in [job for job in self.playing if job.group is group]:
            job.wanted = False
            if job.call is None:
                self.release(job)

    def episodes_of(self, group: Group) -> list[Episode]:
        under_way = [job.episode for job in self.playing if job.group is group and job.wanted]
        return [*group.episodes.values(), *under_way]

    def advance(self, sampler: Sampler) -> None:
        """One round. It ends on hearing from environments, so the caller can stop right there."""
        self.reply(sampler)
        self.launch()
        self.wait()
        for job in list(self.playing):
            if job.call and (job.call.done() or time.monotonic() > job.slot.deadline):
                self.collect(job, sampler)

    def reply(self, sampler: Sampler) -> None:
        def on_reply(episode: Episode, text: str) -> None:
            job = ready[episode]
            episode.transcript.append(("assistant", job.prefill + text))
            job.call = job.slot.step(job.prefill + text)

        if ready := {job.episode: job for job in self.playing if job.call is None}:
            began = time.monotonic()
            sampler.reply(list(ready), on_reply)
            self.pass_seconds = time.monotonic() - began

    def launch(self) -> None:
        now, left = time.monotonic(), []
        wanted = {job.group.task for job in self.waiting}
        for job in self.waiting:
            due = job.not_before <= now and len(self.playing) < self.args.sample_batch_size
            if due and (slot := self.pool.take(job.group.task, job.avoid, wanted)):
                job.episode = Episode(env=job.group.task.name, problem=job.group.number)
                job.slot, job.call = slot, slot.reset(job.group.task, job.group.seed)
                self.playing.append(job)
            else:
                left.append(job)
        self.waiting = left

    def patience(self, slot: Slot) -> float:
        """How long a call may hold the sampler up, for the sake of a larger batch."""
        seconds = min(self.pass_seconds / 2, 2.0)
        if slot.server or self.args.max_lag:
            return seconds
        # Quick environments in this process stay in step, so that a seed repeats its run.
        return 10.0 if slot.phase == "start-up" else max(seconds, 0.5)

    def wait(self) -> None:
        calls = {job.call: job.slot for job in self.playing if job.call}
        while pending := {call: slot for call, slot in calls.items() if not call.done()}:
            left = max(x.since + self.patience(x) for x in pending.values()) - time.monotonic()
            if left <= 0:
                break
            wait(pending, min(left, TICK))
        if calls:
            wait(calls, TICK, FIRST_COMPLETED)
        else:  # all are backing off
            time.sleep(TICK)

    def collect(self, job: Job, sampler: Sampler) -> None:
        call, job.call, episode, slot = job.call, None, job.episode, job.slot
        assert call
        if not call.done():
            seconds = slot.deadline - slot.since
            self.fail(job, sampler, "env_timeouts", f"its {slot.phase} took over {seconds:.3g} s")
        elif error := call.exception():
            if isinstance(error, UserError):
                raise error
            if isinstance(error, Misconfigured) and job.failures == self.args.env_retries:
                require(job.group.task in self.proven, str(error))
            self.fail(job, sampler, error_kind(slot), own_words(error))
        elif not job.wanted:
            self.release(job)
        elif slot.spent > self.args.episode_timeout:
            self.fail(job, sampler, "env_timeouts", f"its episode took {slot.spent:.3g} s")
        else:
            outcome = call.result()
            if self.args.prefill is not None:
                outcome = outcome._replace(prefill=self.args.prefill)
            job.prefill = outcome.prefill
            self.proven.add(job.group.task)
            try:
                if slot.phase == "reset":
                    add_prompt(sampler, job.group, episode, outcome)
                else:
                    add_step(sampler, episode, outcome)
            except ValueError as refusal:  # of an image by the model's processor, say
                why = f"the model cannot read its observation ({describe(refusal)})"
                self.fail(job, sampler, error_kind(slot), why)
                return
            if episode.ending:
                job.group.episodes[job.place] = episode
                sampler.forget(episode)
                self.release(job)

    def release(self, job: Job) -> None:
        self.playing.remove(job)
        self.pool.give_back(job.slot)

    def fail(self, job: Job, sampler: Sampler, kind: str, error: str) -> None:
        """Nothing of this try is kept. The same problem starts again elsewhere, or is lost."""
        slot, env = job.slot, job.group.task.name
        self.faults.add(kind, env, error or kind)
        self.faults.add("env_restarts", env)
        self.playing.remove(job)
        self.pool.discard(slot, busy=kind == "env_timeouts")
        sampler.forget(job.episode)
        if not job.wanted:
            return
        # A worker that went bad while idle says nothing about this problem, and costs it no try.
        idled = slot.episodes and slot.phase in ("health check", "start-up")
        failures = job.failures + (not idled)
        if failures > self.args.env_retries:
            job.group.losses.append(Loss(env, slot.phase == "step", error))
            return
        pause = 0 if idled else min(BACK_OFF * 2**job.failures, 30)
        retry = Job(job.group, job.place, failures, time.monotonic() + pause, slot.server)
        self.waiting.insert(0, retry)
