"""Version 1's sampler, which extends episodes itself, and its KV cache."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shared.language import kv_cache
from shared.language.chat import Chat
from shared.language.episodes import Episode, Reply
from shared.language.model import LanguageModel
from shared.language.sampler import TokenSampler

Memory = kv_cache.EpisodeKV
read_prompts, read_observations = kv_cache.prefill_prompts, kv_cache.prefill_observations


class Rows(kv_cache.KVCache):
    read, memory = kv_cache.KVCache.prefill, kv_cache.KVCache.copy_row


class OneRow(kv_cache.OwnCache):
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
        self.memories = self.inner.cached

    @torch.no_grad()
    def reply(self, episodes: list[Episode], on_reply: Callable[[Episode, str], None]) -> None:
        with self.model.autocast():
            for batch, rows, hidden in self.begin(episodes):
                self.decode(batch, rows, hidden, on_reply)

    def replies(self, *arguments: Any) -> Iterator[tuple[Episode, Reply]]:
        return self.inner.replies(*arguments)

    def forget(self, episode: Episode) -> None:
        self.memories.pop(episode, None)

    def begin(self, episodes: list[Episode]) -> Iterator[tuple[list[Episode], Any, Tensor]]:
        return self.inner.prefill(episodes, self.args.max_new_tokens)

    def draw(self, hidden: Tensor) -> Iterator[tuple[int, float]]:
        return TokenSampler.draw(self.inner, hidden)

    def decode(self, batch: list[Episode], rows: Any, hidden: Tensor, on_reply: Callable) -> None:
        limits = self.args.max_new_tokens, self.args.max_turns
        for episode, reply in self.inner.decode(batch, rows, hidden, *limits):
            episode.add_reply(reply)
            on_reply(episode, reply.text)
