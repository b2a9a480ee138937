"""Version 1's language run, which scores by itself, over environments that hold the loop."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from shared.errors import EnvironmentsGone
from shared.language import envs as today
from shared.language import problems
from shared.language.demo import say
from shared.language.episodes import Episode
from shared.language.policy import Policy
from shared.language.reports import eval_scalars, print_score
from shared.language.weights import NamedOptimizerState
from shared.released.scheduling import Faults
from shared.run import Run, load_trained
from shared.text_envs.contract import Task
from shared.text_envs.scheduler import DroppedEpisode, Group
from shared.text_envs.tasks import LIMITS, make_tasks


def check_arguments(args: Any) -> None:
    args.env = problems.checked_flags(args).env
    for name in ("data", "eval_data", "model"):
        if (path := getattr(args, name)) and Path(path).exists():
            setattr(args, name, str(Path(path).absolute()))


def fill_in_limits(args: Any, catalogue: dict[str, Any]) -> None:
    limits = [catalogue["limits"][name] for name in args.env] or [LIMITS | {"max_turns": 1}]
    for name in LIMITS:
        setattr(args, name, getattr(args, name) or max(own[name] for own in limits))


def class_tasks(args: Any, split: str) -> list[Task]:
    if args.env_servers:
        return [Task(name, split) for name in args.env]
    return make_tasks(args, split, bool(args.env_workers))


def last_error(losses: list[DroppedEpisode]) -> str:
    return today.last_error(losses)


def showing_info(step: Callable[[str], Any], reply: str) -> Any:
    result = step(reply)
    if isinstance(result, tuple) and result and isinstance(result[-1], dict):
        for key in sorted(result[-1].keys() - {"success"}, key=str):
            say(f"{key}: {result[-1][key]}"[:1000])
    return result


class TextEnvs(today.TextEnvs):
    args: Any

    def __init__(self, args: Any) -> None:
        check_arguments(args)
        super().__init__(args)
        fill_in_limits(args, self.about)
        self.given = args  # which a program may still change
        self.faults = Faults(self.reports.envs)
        self.faults.counts = self.reports.counts
        self.show_progress: Callable[[str], object] = self.reports.progress
        self.reports.progress = lambda text: self.show_progress(text)  # type: ignore[method-assign, assignment]

    @property
    def finished(self) -> list[Episode]:
        return self.reports.episodes

    @finished.setter
    def finished(self, episodes: list[Episode]) -> None:
        self.reports.episodes, self.reports.unlogged = episodes, list(episodes)

    def turn_loop(self, sampler: Any) -> list[list[Episode]]:
        while self.playing():
            for episode, feedback in self.receive():
                if episode.sampled:
                    episode.add_reward(feedback.reward, feedback.info)
                if feedback.ending or len(episode.rewards) >= self.given.max_turns:
                    self.finish(episode, feedback.ending or "max_turns")
                elif len(episode.tokens + feedback.observation.tokens) >= self.chat.max_context:
                    self.finish(episode, "max_context")
                else:
                    episode.add_segment(feedback.observation)
            for episode, reply in sampler.next_replies(self.ready(), self.given.max_new_tokens):
                episode.add_reply(reply)
                self.send(episode, reply.text)
        return self.played

    def sample(self, policy: Policy, prompts: int, group_size: int) -> list[list[Episode]]:
        return self.turn_loop(policy.sampler(self.start(prompts, group_size)))

    def play(self, sampler: Any, prompts: int, group_size: int) -> list[Group]:
        self.start(prompts, group_size)
        self.turn_loop(sampler)
        return self.mine

    def gather_played(self, mine: list[Group], total: int, title: str) -> list[DroppedEpisode]:
        self.mine = mine
        return super().gather_played(mine, total, title)

    def validate(self, policy: Policy) -> list[Episode]:
        self.start_held_out()
        return [episode for (episode,) in self.turn_loop(policy.sampler(None))]

    def share(
        self, mine: list[Group], total: int, title: str = "Env"
    ) -> tuple[list[list[Episode]], list[DroppedEpisode]]:
        dropped = self.gather_played(mine, total, title)
        return self.played, dropped

    def count_losses(self, group: Group) -> None:
        self.reports.count_dropped([group])


class OptimizerState(NamedOptimizerState):
    def __init__(self, optimizer: torch.optim.Optimizer, policy: Policy) -> None:
        super().__init__(optimizer, policy.trainable)


class LanguageRun(Run):
    args: Any

    def __init__(
        self, args: Any, policy: Policy, optimizer: torch.optim.Optimizer, envs: TextEnvs
    ) -> None:
        super().__init__(args, args.iterations, policy=policy, optimizer=optimizer, envs=envs)
        self.policy, self.envs = policy, envs
        self.initial: dict[str, float] = {}

    def __iter__(self) -> Iterator[int]:
        for iteration in super().__iter__():
            if iteration == 0:
                self.initial = self.validate("eval/initial_", "before training")
            yield iteration

    def validate(self, prefix: str, when: str) -> dict[str, float]:
        if not self.envs.validation or not self.args.eval_every:
            return {}
        try:
            return eval_scalars(self.envs.validate(self.policy), prefix)
        except EnvironmentsGone:
            return {}

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        super().log(step, {**self.envs.episode_stats(), **self.initial, **scalars})
        self.initial = {}
        if step == self.iterations or step % (self.args.eval_every or self.iterations) == 0:
            super().log(step, self.validate("eval/", f"at step {step}"))


def evaluate(args: Any, envs: TextEnvs, policy: Policy) -> dict[str, float]:
    step = load_trained(args, policy=policy)["step"]
    return print_score(envs.validate(policy), step)
