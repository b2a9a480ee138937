"""Batches of whole episodes for a language script, whatever their environments do."""

import itertools
import os
import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from tqdm import tqdm

from shared.errors import EnvironmentsGone, printable, require
from shared.hardware import cores
from shared.language import ranks, tasks
from shared.language.chat import Chat
from shared.language.classes import catalogue
from shared.language.episodes import Episode
from shared.language.faults import Faults, summary, warn
from shared.language.policy import Policy
from shared.language.pool import Pool
from shared.language.sampler import Sampler
from shared.language.scheduler import Scheduler
from shared.language.servers import OwnServer, Server, greet_servers
from shared.language.turns import Group, Loss

MAX_SKIPS = 5  # batches in a row with every episode lost, before the run stops
SKIP_PAUSE = 2.0  # seconds; with 6, 14 and 30 after it, time enough to restart a server
WORKERS_PER_CORE = 4  # they mostly wait for the sampler


class TextEnvs:
    """The tasks of a run. Making this checks them and their data, before any model is loaded."""

    def __init__(self, args: Any) -> None:
        tasks.check_arguments(args)
        servers: list[Server] = []
        if args.env_servers:
            servers, about = greet_servers(args, ranks.rank(), ranks.world_size())
        else:
            about = catalogue(args)
        tasks.fill_in_limits(args, about)
        self.args, self.chat = args, Chat(args.model, args.processor_kwargs, args.max_context)
        train = tasks.find_problems(args, self.chat, "train", about)
        assert train is not None
        self.train = train
        self.validation = tasks.find_problems(args, self.chat, "validation", about)
        if not servers and not all(task.make for task in train.tasks):
            share = max(1, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
            servers = [OwnServer(args, args.env_workers or WORKERS_PER_CORE * share)]

        self.pool, self.faults = Pool(args, servers), Faults([task.name for task in train.tasks])
        self.scheduler = Scheduler(args, self.pool, self.faults)
        self.position = 0  # training problems drawn so far
        self.groups: list[Group] = []  # drawn by this rank, and not yet handed over
        self.finished: list[Episode] = []  # handed over since the last log
        self.skipped = 0  # batches, since the last log
        self.show_progress: Callable[[str], object] = lambda _: None

    def sample(self, policy: Policy, prompts: int, group_size: int) -> list[list[Episode]]:
        """A group of episodes on each of `prompts` problems. All ranks get them all.

        Lost episodes are left out, and so is a group that has no others.
        """
        model = policy.for_sampling()
        for skips in range(MAX_SKIPS):
            time.sleep(SKIP_PAUSE * (2**skips - 1))
            entropy = [self.args.seed, self.position, ranks.rank()]  # a resumed run draws the same
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
            generator = torch.Generator(policy.device).manual_seed(seed)
            mine = self.play(Sampler(model, self.chat, self.args, generator), prompts, group_size)
            for group in mine:
                self.count_losses(group)
            groups, losses = self.share(mine, prompts * group_size)
            self.finished += [episode for group in groups for episode in group]
            if self.finished:  # a later draw of the same iteration may come back empty
                return groups
            self.skipped += 1
            warn("Every episode of a batch was lost, so it is skipped.")
        raise EnvironmentsGone(f"{MAX_SKIPS} batches in a row were lost. {last_error(losses)}")

    def count_losses(self, group: Group) -> None:
        for loss in group.losses:
            self.faults.add("lost_episodes", loss.env)
            if not loss.started:
                self.faults.add("env_init_failures", loss.env)

    def play(self, sampler: Sampler, prompts: int, group_size: int) -> list[Group]:
        """This rank's share. With --max-lag, a group that ends makes room for another."""
        rank, world = ranks.rank(), ranks.world_size()
        quota = len(range(rank, prompts, world))
        numbers = itertools.count(self.position + rank, world)
        while len(done := [group for group in self.groups if group.done]) < quota:
            while len(self.groups) - len(done) * bool(self.args.max_lag) < quota:
                number = next(numbers)
                self.groups.append(Group(*self.train[number], number, group_size))
                self.scheduler.add(self.groups[-1])
                self.position = number + 1
            self.show_progress(f"groups {len(done)}/{quota}")
            self.scheduler.advance(sampler)
        self.show_progress(f"groups {quota}/{quota}")
        self.groups = [group for group in self.groups if group not in done[:quota]]
        self.position = max(ranks.gather(self.position))
        return done[:quota]

    def validate(self, policy: Policy) -> list[Episode]:
        """One greedy episode on each of the same held-out problems."""
        problems = self.validation or self.train
        count = self.args.eval_episodes or problems.size or tasks.EVAL_PROBLEMS
        count = min(count, problems.size or count)
        mine = [Group(*problems[i], i, 1) for i in range(ranks.rank(), count, ranks.world_size())]
        sampler = Sampler(policy.for_sampling(), self.chat, self.args, None)
        for group in self.groups:  # carried episodes may hold every worker: they start again
            self.scheduler.withdraw(group)
        for group in mine:
            self.scheduler.add(group)
        while (done := sum(group.done for group in mine)) < len(mine):
            self.show_progress(f"held-out {done}/{len(mine)}")
            self.scheduler.advance(sampler)
        for group in self.groups:
            self.scheduler.add(group)
        groups, losses = self.share(mine, count, "Held-out env")
        if not groups:
            raise EnvironmentsGone(f"Every held-out episode was lost. {last_error(losses)}")
        return [episode for (episode,) in groups]

    def share(
        self, mine: list[Group], total: int, title: str = "Env"
    ) -> tuple[list[list[Episode]], list[Loss]]:
        """All ranks' episodes in the order of their problems, and their losses, reported."""
        own = [(g.number, [e for _, e in sorted(g.episodes.items())], g.losses) for g in mine]
        everyone = sorted(itertools.chain(*ranks.gather(own)), key=lambda group: group[0])
        losses = [loss for *_, lost in everyone for loss in lost]
        for started, what in ((False, "init failures"), (True, "failures in mid-episode")):
            envs = [loss.env for loss in losses if loss.started == started]
            if envs and ranks.rank() == 0:
                tqdm.write(summary(f"{title} {what}", envs, total))
        return [episodes for _, episodes, _ in everyone if episodes], losses

    def end_iteration(self) -> dict[str, int]:
        """The weights have moved, so what is carried over ages. Returns the fault counts."""
        for group in list(self.groups):
            episodes = self.scheduler.episodes_of(group)
            for episode in episodes:
                episode.stale = len(episode.sampled)
            group.age = group.age + 1 if any(episode.stale for episode in episodes) else 0
            if group.age > self.args.max_lag:
                self.scheduler.withdraw(group)
                self.groups.remove(group)
                self.count_losses(group)
                stale = group.size - len(group.losses)
                self.faults.counts["stale_episodes", group.task.name] += stale
        skipped, self.skipped = self.skipped, 0
        return self.faults.scalars() | {"generate/skipped_batches": skipped}

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "data": self.train.identity}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(
            state["data"] == self.train.identity,
            f"{self.args.data} is not the data that this run started on. Point --data at that.",
        )
        self.position = state["position"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.close()


def last_error(losses: list[Loss]) -> str:
    return f"The last error of {losses[-1].env}:\n{printable(losses[-1].error)}"
