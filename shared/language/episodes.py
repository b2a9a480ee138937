"""An episode's token record: one sequence, only ever appended to."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Position = tuple[int, int, int]  # time, height, width: all equal, except inside a Qwen-VL image


@dataclass(eq=False)
class Segment:
    """Tokens that the model reads but did not sample: a prompt, or what comes between replies."""

    tokens: list[int]
    images: dict[str, Tensor] = field(default_factory=dict)  # the processor's pixel tensors
    positions: list[Position] | None = None  # from 0; None means 0, 1, 2, ...


@dataclass(eq=False)
class Episode:
    tokens: list[int] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    images: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # by segment start
    sampled: list[int] = field(default_factory=list)  # indices into tokens: these alone are trained
    log_probs: list[float] = field(default_factory=list)  # of the sampled tokens, as drawn
    rewards: list[float] = field(default_factory=list)  # one per turn
    stops: list[str] = field(default_factory=list)  # why each reply ended: "stop" or "length"
    ending: str = ""  # terminated, truncated, max_turns or max_context; empty while under way
    success: bool | None = None
    env: str = ""
    problem: int = 0  # its number in the run, which a group's episodes share
    stale: int = 0  # how many of the sampled tokens were drawn before the last update
    transcript: list[tuple[str, str]] = field(default_factory=list)  # role and text, for people

    @property
    def reward(self) -> float:
        return sum(self.rewards)

    def next_position(self) -> int:
        return max(self.positions[-1]) + 1 if self.positions else 0

    def add_segment(self, segment: Segment) -> None:
        start = self.next_position()
        offsets = segment.positions or [(i, i, i) for i in range(len(segment.tokens))]
        if segment.images:
            self.images[len(self.tokens)] = segment.images
        self.tokens += segment.tokens
        self.positions += [(start + t, start + h, start + w) for t, h, w in offsets]

    def add_sample(self, token: int, log_prob: float) -> None:
        self.sampled.append(len(self.tokens))
        self.log_probs.append(log_prob)
        self.add_segment(Segment([token]))


def stack_episodes(episodes: list[Episode], device: torch.device) -> dict[str, Tensor]:
    """`reward` [N], and `old_log_prob`, `mask` and `fresh` [N, T].

    Column t is an episode's t-th sampled token, whichever turn it fell in. Prompts and
    observations have no column, so nothing can train on them or stop a return at them.
    `fresh` marks the tokens that the present weights drew: all of them, without --max-lag.
    """
    log_prob = pad_sequence([torch.tensor(e.log_probs) for e in episodes], batch_first=True)
    lengths = torch.tensor([len(e.sampled) for e in episodes])
    columns, stale = torch.arange(log_prob.shape[1]), torch.tensor([e.stale for e in episodes])
    mask = columns < lengths[:, None]
    reward = torch.tensor([e.reward for e in episodes], dtype=torch.float32)
    return {
        "reward": reward.to(device),
        "old_log_prob": log_prob.to(device),
        "mask": mask.to(device),
        "fresh": (mask & (columns >= stale[:, None])).to(device),
    }


def group_sizes(episodes: list[Episode]) -> list[int]:
    """--group-size for each problem, less the episodes that a failing environment lost."""
    return [len(list(group)) for _, group in itertools.groupby(e.problem for e in episodes)]


def minibatches(
    episodes: list[Episode], batch: dict[str, Tensor], count: int
) -> Iterator[tuple[list[Episode], dict[str, Tensor]]]:
    """Equal runs of episodes with their rows of `batch`, T cut to each run's longest.

    Problems are drawn at random, so there is no need to shuffle, and groups stay together.
    """
    bounds = sorted({len(episodes) * i // count for i in range(count + 1)})
    for rows in itertools.starmap(slice, itertools.pairwise(bounds)):
        width = max(len(episode.sampled) for episode in episodes[rows])
        cut = {name: x[rows, :width] if x.ndim > 1 else x[rows] for name, x in batch.items()}
        yield episodes[rows], cut


def episode_stats(episodes: list[Episode]) -> dict[str, float]:
    def mean(values: list[Any]) -> float:
        return sum(values) / len(values)

    stats = {
        "episodes": len(episodes),
        "episodic_return": mean([e.reward for e in episodes]),
        "episodic_length": mean([len(e.sampled) for e in episodes]),
        "turns": mean([len(e.rewards) for e in episodes]),
        "cut_replies": mean([stop == "length" for e in episodes for stop in e.stops]),
        "cut_episodes": mean([e.ending.startswith("max_") for e in episodes]),
    }
    if any(e.success is not None for e in episodes):
        stats["success_rate"] = mean([bool(e.success) for e in episodes])
    return stats
