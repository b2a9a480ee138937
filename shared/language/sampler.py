"""The sampler, which is the loop over tokens. It takes episodes and gives replies."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shared.errors import require
from shared.language.chat import Chat
from shared.language.episodes import Episode, Reply
from shared.language.kv_cache import (
    EpisodeKV,
    KVCache,
    OwnCache,
    prefill_observations,
    prefill_prompts,
)
from shared.language.model import LanguageModel


def sample_tokens(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """[N, V] -> [N, 1], from one random number a row, where torch.multinomial draws V."""
    cumulative = log_probs.double().exp_().cumsum_(-1)  # in float32, rare tokens would round away
    total = cumulative[:, -1:]
    uniform = torch.empty_like(total).uniform_(generator=generator)
    # In (0, total], so the search ends inside the row and never on a token of probability zero.
    return torch.searchsorted(cumulative, (1 - uniform) * total)


class BaseSampler(Protocol):
    """All that a script may ask of a sampler. It changes no episode."""

    def replies(
        self, episodes: list[Episode], max_tokens: int, max_turns: int
    ) -> Iterator[tuple[Episode, Reply]]:
        """One for each episode, as soon as it ends. After `max_turns`, no KV cache is kept."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None: ...


class TokenSampler:
    """Samples from the whole distribution, or takes its mode where `generator` is None."""

    def __init__(
        self, model: LanguageModel, chat: Chat, generator: torch.Generator | None, budget: int
    ) -> None:
        """`budget` is the most tokens in one forward pass of a prefill."""
        self.model, self.chat, self.generator, self.budget = model, chat, generator, budget
        self.cached: WeakKeyDictionary[Episode, EpisodeKV] = WeakKeyDictionary()  # between turns

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.cached.clear()
        for name, values in weights:
            self.model.network.get_parameter(name).copy_(values)

    @torch.no_grad()
    def replies(
        self, episodes: list[Episode], max_tokens: int, max_turns: int
    ) -> Iterator[tuple[Episode, Reply]]:
        for episode in [episode for episode in self.cached if episode.ending]:
            del self.cached[episode]
        with self.model.autocast():  # held open so that weights are cast once, not once a token
            for batch, cache, hidden in self.prefill(episodes, max_tokens):
                yield from self.decode(batch, cache, hidden, max_tokens, max_turns)

    def prefill(
        self, episodes: list[Episode], room: int
    ) -> Iterator[tuple[list[Episode], Any, Tensor]]:
        """Batches of episodes, each with its KV cache and its last hidden states, [N, H]."""
        if not self.model.packs:
            for e in episodes:
                own = OwnCache(self.model)
                yield [e], own, own.extend([e.tokens], [e.positions], list(e.images.values()))
        elif episodes:
            new = [episode for episode in episodes if episode not in self.cached]
            known = [episode for episode in episodes if episode in self.cached]
            states = prefill_prompts(self.model, new, self.budget)
            if earlier := [self.cached.pop(episode) for episode in known]:
                states += prefill_observations(self.model, known, earlier, self.budget)
            cache = KVCache(self.model, [kv for kv, _ in states], room)
            hidden = torch.stack([last for _, last in states])
            del states
            yield new + known, cache, hidden

    def draw(self, hidden: Tensor) -> Iterator[tuple[int, float]]:
        """A token and its log-probability for each row."""
        log_probs = self.model.next_token_log_probs(hidden)  # [N, V]
        require(not log_probs[:, 0].isnan().any(), "The model's output is NaN. Try a lower --lr.")
        if self.generator is None:
            tokens = log_probs.argmax(-1, keepdim=True)
        else:
            tokens = sample_tokens(log_probs, self.generator)
        return zip(tokens[:, 0].tolist(), log_probs.gather(1, tokens)[:, 0].tolist(), strict=True)

    def decode(
        self, batch: list[Episode], cache: Any, hidden: Tensor, max_tokens: int, max_turns: int
    ) -> Iterator[tuple[Episode, Reply]]:
        tokens: dict[Episode, list[int]] = {episode: [] for episode in batch}
        log_probs: dict[Episode, list[float]] = {episode: [] for episode in batch}
        for count in range(1, max_tokens + 1):
            finished = []
            for row, (token, log_prob) in enumerate(self.draw(hidden)):
                episode = batch[row]
                tokens[episode].append(token)
                log_probs[episode].append(log_prob)
                stopped = self.chat.has_stopped(tokens[episode], episode.options.get("stop", []))
                full = len(episode.tokens) + count >= self.chat.max_context
                if stopped or full or count == max_tokens:
                    finished.append(row)
                    if self.model.packs and len(episode.stops) + 1 < max_turns:
                        self.cached[episode] = cache.copy_row(row)
                    text = self.chat.reply([episode.tokens[-1], *tokens[episode]], start=1)
                    stop = "stop" if stopped else "length"
                    yield episode, Reply(tokens[episode], log_probs[episode], text, stop)
            if len(finished) == len(batch):
                return
            if finished:
                batch = [batch[row] for row in cache.drop(finished)]
            places = [episode.next_position() + count - 1 for episode in batch]
            newest = [tokens[episode][-1:] for episode in batch]
            hidden = cache.extend(newest, [[(i, i, i)] for i in places], [])
