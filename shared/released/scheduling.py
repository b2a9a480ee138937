"""Version 1's scheduler, which calls the sampler itself, and what it worked with."""

import time
from collections import Counter
from operator import attrgetter
from typing import Any

from shared import ranks
from shared.errors import describe, require, warn
from shared.language.episodes import Episode
from shared.language.reports import COUNTS
from shared.released.sampling import Sampler
from shared.text_envs import scheduler
from shared.text_envs.contract import Outcome
from shared.text_envs.messages import text_of
from shared.text_envs.scheduler import Attempt, Group
from shared.text_envs.threads import EnvThread, ThreadPool

Job, Loss = Attempt, scheduler.DroppedEpisode
RENAMED = [(Attempt, "slot", "env"), (Group, "losses", "dropped"), (ThreadPool, "slots", "threads")]
for owner, old, new in RENAMED:
    setattr(owner, old, property(attrgetter(new)))


class Faults:
    def __init__(self, envs: list[str]) -> None:
        self.envs = envs
        self.counts: Counter[tuple[str, str]] = Counter()

    def add(self, name: str, env: str, error: str = "") -> None:
        if error and not self.counts[name, env]:
            warn(f"{env} failed: {error.strip().splitlines()[-1][:300]}")
        self.counts[name, env] += 1

    def scalars(self) -> dict[str, int]:
        counts = sum(ranks.gather(self.counts), Counter[tuple[str, str]]())
        scalars: dict[str, int] = {}
        self.counts.clear()
        for name in COUNTS:
            own = {f"environment/{env}/{name}": counts[name, env] for env in self.envs}
            scalars |= {f"generate/{name}": sum(own.values()), **own}
        return scalars


def error_kind(slot: EnvThread) -> str:
    return "env_step_errors" if slot.phase == "step" else "env_start_errors"


def add_prompt(sampler: Sampler, group: Group, episode: Episode, outcome: Outcome) -> None:
    if not group.prompt or group.prompt[0] != outcome[:2]:
        prompt = sampler.model.place(sampler.chat.prompt(outcome.messages, outcome.prefill))
        require(
            len(prompt.tokens) < sampler.chat.max_context,
            f"{episode.env}, seed {group.seed}: the prompt has {len(prompt.tokens)} tokens "
            f"and the context holds {sampler.chat.max_context}. See --max-context.",
        )
        group.prompt = outcome[:2], prompt
    episode.add_segment(group.prompt[1])
    episode.transcript += [(m["role"], text_of(m)) for m in outcome.messages]


def add_step(sampler: Sampler, episode: Episode, outcome: Outcome) -> None:
    episode.add_reward(outcome.reward, outcome.info)
    episode.transcript += [(m["role"], text_of(m)) for m in outcome.messages]
    episode.success = episode.success if outcome.success is None else outcome.success
    episode.ending = outcome.ending
    if not episode.ending and len(episode.rewards) >= sampler.args.max_turns:
        episode.ending = "max_turns"
    if not episode.ending:
        seen = sampler.chat.observation(outcome.messages, outcome.prefill, episode.tokens[-1])
        if len(episode.tokens) + len(seen.tokens) < sampler.chat.max_context:
            episode.add_segment(sampler.model.place(seen))
        else:
            episode.ending = "max_context"


class Scheduler(scheduler.Scheduler):
    args: Any

    def __init__(self, args: Any, pool: ThreadPool, faults: Faults) -> None:
        super().__init__(args, pool, in_step=not args.max_lag)
        self.faults, self.counts = faults, faults.counts

    def advance(self, sampler: Sampler) -> None:
        self.reply(sampler)
        self.launch()
        self.wait()
        for job in list(self.playing):
            if job.call and (job.call.done() or time.monotonic() > job.env.deadline):
                self.collect(job, sampler)

    def reply(self, sampler: Sampler) -> None:
        def on_reply(episode: Episode, text: str) -> None:
            job = ready[episode]
            episode.transcript.append(("assistant", job.prefill + text))
            job.call = job.env.step(job.prefill + text)

        if ready := {job.episode: job for job in self.playing if job.call is None}:
            began = time.monotonic()
            sampler.reply(list(ready), on_reply)
            self.pass_seconds = time.monotonic() - began

    def collect(self, job: Attempt, sampler: Sampler) -> None:
        if not (outcome := self.outcome_of(job)):
            return
        job.prefill = outcome.prefill if self.args.prefill is None else self.args.prefill
        outcome, group = outcome._replace(prefill=job.prefill), job.group
        try:
            if job.episode:
                add_step(sampler, job.episode, outcome)
            else:
                job.episode = Episode(env=group.task.name, problem=group.number)
                add_prompt(sampler, group, job.episode, outcome)
        except ValueError as refusal:
            self.fail(job, f"the model cannot read its observation ({describe(refusal)})")
            return
        if job.episode.ending:
            group.episodes[job.place] = job.episode
            self.release(job)

    def fail(self, job: Attempt, *how: Any, **options: Any) -> None:  # type: ignore[override]
        """Takes today's arguments, or version 1's: sampler, kind, error."""
        if len(how) == 3:
            how = how[2], how[1] == "env_timeouts"
        super().fail(job, *how, **options)
