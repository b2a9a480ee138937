"""`--save-episodes`: episodes.jsonl, with a row for each episode. See docs/inspecting.md."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shared.checkpoints import atomic_write
from shared.errors import writing
from shared.language.chat import Chat
from shared.language.episodes import Episode

FILE = "episodes.jsonl"


def sampled_ranges(episode: Episode) -> list[list[int]]:
    """For each turn, where its sampled tokens start and end."""
    pairs = zip(episode.token_turns, episode.sampled, strict=True)
    turns = [[index for _, index in own] for _, own in itertools.groupby(pairs, lambda x: x[0])]
    return [[indices[0], indices[-1] + 1] for indices in turns]


def as_row(episode: Episode, chat: Chat, step: int, split: str) -> dict[str, Any]:
    turns = []
    for turn, bounds in zip(episode.turns, sampled_ranges(episode), strict=True):
        info = dict(turn.info or {})
        parts = info.pop("rewards") if isinstance(info.get("rewards"), dict) else {}
        span = [len(chat.decode(episode.tokens[:bound])) for bound in bounds]
        turns.append({"reward": turn.reward, "parts": parts, "info": info, "stop": turn.stop})
        turns[-1] |= {"span": span, "token_span": bounds}
    row = {"step": step, "split": split, "env": episode.env, "problem": episode.problem}
    row |= {"source": episode.start_info, "reward": episode.reward, "success": episode.success}
    row |= {"ending": episode.ending, "turns": turns, "text": chat.decode(episode.tokens)}
    row["messages"] = [{"role": role, "content": text} for role, text in episode.transcript]
    return row | {
        "tokens": episode.tokens,
        "images": len(episode.images),
        "weights": episode.weights,
    }


def read_episodes(path: Path) -> Iterator[dict[str, Any]]:
    """Without a line that a crash left half written."""
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                yield json.loads(line)


class EpisodeLog:
    def __init__(self, folder: Path, chat: Chat, resumed_at: int | None = None) -> None:
        """A resumed run plays the iterations after its checkpoint again, so their rows go."""
        self.path, self.chat = folder / FILE, chat
        if resumed_at is not None and self.path.exists():
            with atomic_write(self.path) as file:
                for row in read_episodes(self.path):
                    if resumed_at and row["step"] <= resumed_at:
                        file.write(json.dumps(row).encode() + b"\n")

    def write(self, episodes: list[Episode], step: int, split: str) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.writelines(json.dumps(as_row(x, self.chat, step, split)) + "\n" for x in episodes)
