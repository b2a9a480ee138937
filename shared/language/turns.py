"""A group of episodes on one problem, and how an environment's outcomes become their tokens."""

import warnings
from dataclasses import dataclass, field

from shared.errors import require
from shared.language.episodes import Episode, Segment
from shared.language.instance import Outcome, Task
from shared.language.messages import text_of
from shared.language.sampler import Sampler


@dataclass
class Loss:
    """An episode that its environment failed on every try."""

    env: str
    started: bool  # on the last try
    error: str


@dataclass(eq=False)
class Group:
    task: Task
    seed: int
    number: int  # of the problem
    size: int
    episodes: dict[int, Episode] = field(default_factory=dict)  # that have ended, by place
    losses: list[Loss] = field(default_factory=list)
    age: int = 0  # updates since its first token was sampled
    prompt: tuple[Outcome, Segment] | None = None  # encoded once for all

    @property
    def done(self) -> bool:
        return len(self.episodes) + len(self.losses) == self.size


def add_prompt(sampler: Sampler, group: Group, episode: Episode, outcome: Outcome) -> None:
    chat = sampler.chat
    if group.prompt and group.prompt[0] != outcome:
        warnings.warn(f"{episode.env} gave two prompts for one seed.", stacklevel=1)
        group.prompt = None
    if not group.prompt:
        prompt = chat.prompt(outcome.messages, outcome.prefill)
        require(
            len(prompt.tokens) < chat.max_context,
            f"{episode.env}, seed {group.seed}: the prompt has {len(prompt.tokens)} tokens "
            f"and the context holds {chat.max_context}. See --max-context.",
        )
        group.prompt = outcome, sampler.model.place(prompt)
    episode.add_segment(group.prompt[1])
    episode.transcript += [(m["role"], text_of(m)) for m in outcome.messages]


def add_step(sampler: Sampler, episode: Episode, outcome: Outcome) -> None:
    """An observation is added only if a reply will follow it."""
    episode.rewards.append(outcome.reward)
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
