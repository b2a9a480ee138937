"""Playing whole episodes: the sampler and the environments in turn, until all have ended."""

import warnings
from concurrent.futures import Future
from typing import Any, Self

import numpy as np
import torch

from shared.errors import require
from shared.language import ranks
from shared.language.chat import Chat, text_of
from shared.language.episodes import Episode, Segment
from shared.language.policy import Policy
from shared.language.pool import Outcome, Pool, Slot
from shared.language.sampler import Sampler
from shared.language.tasks import EVAL_PROBLEMS, Problems, Task, find_problems, settle_arguments


class TextEnvs:
    """The tasks of a run. Making this checks them and their data, before any model is loaded."""

    def __init__(self, args: Any) -> None:
        settle_arguments(args)
        self.args, self.pool = args, Pool(args.concurrent_envs)
        self.chat = Chat(args.model, args.processor_kwargs, args.max_context)
        train = find_problems(args, self.chat, "train")
        assert train is not None
        self.train, self.validation = train, find_problems(args, self.chat, "validation")
        self.position = 0  # training problems drawn so far
        self.finished: list[Episode] = []  # since the last log

    def sample(self, policy: Policy, prompts: int, group_size: int) -> list[list[Episode]]:
        """A group of episodes on each of the next `prompts` problems. All ranks get them all."""
        entropy = [self.args.seed, self.position, ranks.rank()]  # so a resumed run draws the same
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        generator = torch.Generator(policy.device).manual_seed(seed)
        indices = range(self.position, self.position + prompts)
        groups = self.play_all(policy, self.train, indices, group_size, generator)
        self.position += prompts
        self.finished += [episode for group in groups for episode in group]
        return groups

    def validate(self, policy: Policy) -> list[Episode]:
        """One greedy episode on each of the same held-out problems."""
        problems = self.validation or self.train
        count = self.args.eval_episodes or problems.size or EVAL_PROBLEMS
        indices = range(min(count, problems.size or count))
        return [group[0] for group in self.play_all(policy, problems, indices, 1, None)]

    def play_all(
        self, policy: Policy, problems: Problems, indices: range, group_size: int, generator: Any
    ) -> list[list[Episode]]:
        model, world = policy.for_sampling(), ranks.world_size()
        mine = [problems[index] for index in indices[ranks.rank() :: world]]
        size, groups = max(1, self.args.sample_batch // group_size), []
        for start in range(0, len(mine), size):
            sampler = Sampler(model, self.chat, self.args, generator)
            wave = [problem for problem in mine[start : start + size] for _ in range(group_size)]
            episodes = self.play(sampler, wave)
            groups += [episodes[i : i + group_size] for i in range(0, len(wave), group_size)]
        shares = ranks.gather(groups)
        return [shares[i % world][i // world] for i in range(len(indices))]

    def play(self, sampler: Sampler, wave: list[tuple[Task, int]]) -> list[Episode]:
        episodes = [Episode(env=task.name) for task, _ in wave]
        slots = dict(zip(episodes, self.pool.take([task for task, _ in wave]), strict=True))
        prefills = self.start(sampler, slots, wave)
        steps: dict[Episode, Future[Outcome]] = {}

        def on_reply(episode: Episode, text: str) -> None:
            reply, slot = prefills[episode] + text, slots[episode]
            episode.transcript.append(("assistant", reply))
            steps[episode] = slot.submit(slot.step, reply)

        while playing := [episode for episode in episodes if not episode.ending]:
            sampler.reply(playing, on_reply)
            for episode in playing:
                outcome = steps.pop(episode).result()
                prefills[episode] = self.prefill(outcome)
                self.advance(sampler, episode, outcome)
        return episodes

    def prefill(self, outcome: Outcome) -> str:
        return outcome.prefill if self.args.prefill is None else self.args.prefill

    def start(
        self, sampler: Sampler, slots: dict[Episode, Slot], wave: list[tuple[Task, int]]
    ) -> dict[Episode, str]:
        """Give each episode its prompt, encoded once a group. Returns the prefills."""
        pairs = zip(slots.values(), wave, strict=True)
        resets = [slot.submit(slot.reset, seed) for slot, (_, seed) in pairs]
        seen: dict[tuple[Task, int], tuple[Outcome, Segment]] = {}
        prefills = {}
        for episode, problem, reset in zip(slots, wave, resets, strict=True):
            outcome = reset.result()
            prefills[episode] = self.prefill(outcome)
            if problem in seen and seen[problem][0] != outcome:
                warnings.warn(f"{episode.env} gave two prompts for one seed.", stacklevel=1)
                del seen[problem]
            if problem not in seen:
                prompt = self.chat.prompt(outcome.messages, prefills[episode])
                require(
                    len(prompt.tokens) < self.chat.max_context,
                    f"{episode.env}, seed {problem[1]}: the prompt has {len(prompt.tokens)} tokens "
                    f"and the context holds {self.chat.max_context}. See --max-context.",
                )
                seen[problem] = outcome, sampler.model.place(prompt)
            episode.add_segment(seen[problem][1])
            episode.transcript += [(m["role"], text_of(m)) for m in outcome.messages]
        return prefills

    def advance(self, sampler: Sampler, episode: Episode, outcome: Outcome) -> None:
        """Take in a step's outcome. An observation is added only if a reply will follow it."""
        episode.rewards.append(outcome.reward)
        episode.transcript += [(m["role"], text_of(m)) for m in outcome.messages]
        episode.success = episode.success if outcome.success is None else outcome.success
        episode.ending = outcome.ending
        if not episode.ending and len(episode.rewards) >= self.args.max_turns:
            episode.ending = "max_turns"
        if not episode.ending:
            seen = self.chat.observation(
                outcome.messages, self.prefill(outcome), episode.tokens[-1]
            )
            if len(episode.tokens) + len(seen.tokens) < self.chat.max_context:
                episode.add_segment(sampler.model.place(seen))
            else:
                episode.ending = "max_context"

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
