"""Version 1's sampler, which extends episodes itself, and its KV cache."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shared.language.chat import Chat
from shared.language.episodes import Episode, Reply
from shared.language.kv_cache import OwnCache
from shared.language.model import LanguageModel
from shared.language.sampler import TokenSampler
from shared.released import padded_cache

Memory = padded_cache.EpisodeKV
read_prompts, read_observations = padded_cache.prefill_prompts, padded_cache.prefill_observations


class Rows(padded_cache.KVCache):
    read, memory = padded_cache.KVCache.prefill, padded_cache.KVCache.copy_row


class OneRow(OwnCache):
    length = 0

    def read(self, episodes: list[Episode]) -> Tensor:
        (episode,) = episodes
        start, self.length = self.length, len(episode.tokens)
        images = [x for place, x in episode.images.items() if place >= start]
        return self.extend([episode.tokens[start:]], [episode.positions[start:]], images)


class Sampler:
    def __init__(
        self, model: LanguageModel, chat: Chat, args: Any, generator: torch.Generator | None
    ) -> None:
        self.model, self.chat, self.args, self.generator = model, chat, args, generator
        self.inner = TokenSampler(model, chat, generator, args.micro_batch_tokens)
        self.inner.draw = self.draw  # type: ignore[method-assign]
        self.memories: dict[Episode, Memory] = {}

    @torch.no_grad()
    def reply(self, episodes: list[Episode], on_reply: Callable[[Episode, str], None]) -> None:
        with self.model.autocast():
            for batch, rows, hidden in self.begin(episodes):
                self.decode(batch, rows, hidden, on_reply)

    def replies(self, *arguments: Any) -> Iterator[tuple[Episode, Reply]]:
        return self.inner.replies(*arguments)

    def next_replies(self, *arguments: Any) -> Iterator[tuple[Episode, Reply]]:
        return self.inner.next_replies(*arguments)

    def forget(self, episode: Episode) -> None:
        self.memories.pop(episode, None)

    def begin(self, episodes: list[Episode]) -> Iterator[tuple[list[Episode], Any, Tensor]]:
        if not self.model.packs:
            for episode in episodes:
                yield [episode], (row := OneRow(self.model)), row.read([episode])
        elif episodes:
            new = [episode for episode in episodes if episode not in self.memories]
            known = [episode for episode in episodes if episode in self.memories]
            states = read_prompts(self.model, new, budget := self.args.micro_batch_tokens)
            if earlier := [self.memories.pop(episode) for episode in known]:
                states += read_observations(self.model, known, earlier, budget)
            rows = Rows(self.model, [memory for memory, _ in states], self.args.max_new_tokens)
            yield new + known, rows, torch.stack([last for _, last in states])

    def draw(self, hidden: Tensor) -> Iterator[tuple[int, float]]:
        return TokenSampler.draw(self.inner, hidden)

    def decode(self, batch: list[Episode], rows: Any, hidden: Tensor, on_reply: Callable) -> None:
        for count in range(1, self.args.max_new_tokens + 1):
            finished = []
            for row, (episode, drawn) in enumerate(zip(batch, self.draw(hidden), strict=True)):
                episode.add_sample(*drawn)
                stopped = drawn[0] in self.chat.stop_ids
                full = len(episode.tokens) >= self.chat.max_context
                if stopped or full or count == self.args.max_new_tokens:
                    finished.append(row)
                    episode.stops.append("stop" if stopped else "length")
                    if self.model.packs and len(episode.stops) < self.args.max_turns:
                        self.memories[episode] = rows.memory(row)
                    on_reply(episode, self.chat.reply(episode.tokens, len(episode.tokens) - count))
            if len(finished) == len(batch):
                return
            batch = [batch[row] for row in rows.drop(finished)] if finished else batch
            hidden = rows.read(batch)
