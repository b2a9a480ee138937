"""`--save-episodes`: episodes.jsonl, with a row for each episode. See docs/inspecting.md."""

import itertools
import operator
from pathlib import Path
from typing import Any

from shared.language.chat import Chat
from shared.language.episodes import Episode
from shared.storage.files import append_rows, cut_log, read_log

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


class EpisodeLog:
    def __init__(self, folder: Path, chat: Chat, resumed_at: int | None = None) -> None:
        """A resumed run plays the iterations after its checkpoint again, so their rows go."""
        self.path, self.chat = folder / FILE, chat
        if resumed_at is not None:
            cut_log(self.path, resumed_at or -1)

    def write(self, episodes: list[Episode], step: int, split: str) -> None:
        rows = [as_row(episode, self.chat, step, split) for episode in episodes]
        if split == "eval" and self.path.exists():  # the same command may have run before
            played = operator.itemgetter("step", "split", "env", "problem", "text", "reward")
            saved = {played(row) for _, row in read_log(self.path) if row["split"] == split}
            rows = [row for row in rows if played(row) not in saved]
        append_rows(self.path, rows)
