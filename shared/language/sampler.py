"""The sampler, which is the loop over tokens. It takes episodes and gives replies."""

import math
from collections.abc import Iterable, Iterator
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shared.errors import require
from shared.language.chat import Chat
from shared.language.episodes import Episode, Reply
from shared.language.kv_cache import PagedCache, Row, read_alone
from shared.language.model import LanguageModel

STEPS_BETWEEN_LOOKS = 4  # at the environments, whose answers may be waiting to join


def sample_tokens(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """[N, V] -> [N, 1], from one random number a row, where torch.multinomial draws V."""
    cumulative = log_probs.double().exp_().cumsum_(-1)  # in float32, rare tokens would round away
    total = cumulative[:, -1:]
    uniform = torch.empty_like(total).uniform_(generator=generator)
    # In (0, total], so the search ends inside the row and never on a token of probability zero.
    return torch.searchsorted(cumulative, (1 - uniform) * total)


class BaseSampler(Protocol):
    """All that a script may ask of a sampler. It changes no episode."""

    def next_replies(
        self, episodes: list[Episode], max_tokens: int
    ) -> Iterator[tuple[Episode, Reply]]:
        """Work on a reply for each for a short while, and give those that end, if any.

        The others go on in the next call, unless that leaves their episodes out.
        """

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None: ...

    def replies(self, episodes: list[Episode], max_tokens: int) -> Iterator[tuple[Episode, Reply]]:
        """One for each episode, as soon as it ends."""
        waiting = dict.fromkeys(episodes)
        while waiting:
            for episode, reply in self.next_replies(list(waiting), max_tokens):
                del waiting[episode]
                yield episode, reply


class TokenSampler(BaseSampler):
    """Continuous batching: each forward pass serves whichever episodes want a token just then.

    It samples from the whole distribution, or takes its mode where `generator` is None.
    """

    def __init__(
        self, model: LanguageModel, chat: Chat, generator: torch.Generator | None, budget: int
    ) -> None:
        """`budget` is the most tokens that one forward pass prefills."""
        self.model, self.chat, self.generator = model, chat, generator
        self.cache = PagedCache(model, budget)
        self.rows: WeakKeyDictionary[Episode, Row] = WeakKeyDictionary()  # also between turns
        self.under_way: dict[Episode, Reply] = {}

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.cache, self.under_way = PagedCache(self.model, self.cache.budget), {}
        self.rows.clear()
        for name, values in weights:
            self.model.network.get_parameter(name).copy_(values)

    def admit(self, episodes: list[Episode]) -> None:
        wanted = episodes
        if not self.model.packs:  # one at a time
            wanted = [x for x in episodes if x in self.under_way] or episodes[:1]
        for episode in [x for x in self.rows if x.ending] + [*self.under_way.keys() - wanted]:
            self.rows.pop(episode, None)
            self.under_way.pop(episode, None)
        for episode in (x for x in wanted if x not in self.under_way):
            self.rows.setdefault(episode, Row()).catch_up(episode)
            rounds = self.model.precision != torch.float32
            self.under_way[episode] = Reply([], [], "", "", approximate=rounds)

    def draw(self, hidden: Tensor) -> Iterator[tuple[int, float]]:
        """A token and its log-probability for each row, in the step's one read of the device."""
        log_probs = self.model.next_token_log_probs(hidden)  # [N, V]
        if self.generator is None:
            tokens = log_probs.argmax(-1, keepdim=True)
        else:  # a NaN sends the search past the end
            tokens = sample_tokens(log_probs, self.generator).clamp(max=log_probs.shape[1] - 1)
        drawn = torch.cat([tokens.double(), log_probs.gather(1, tokens).double()], dim=1)
        for token, log_prob in drawn.tolist():
            require(not math.isnan(log_prob), "The model's output is NaN. Try a lower --lr.")
            yield int(token), log_prob

    @torch.no_grad()
    def step(self, max_tokens: int) -> list[tuple[Episode, Reply]]:
        """One more token for each reply under way. Returns those that it ends."""
        batch, ended = list(self.under_way.items()), []
        rows = [self.rows[episode] for episode, _ in batch]
        hidden = self.cache.read(rows) if self.model.packs else read_alone(self.model, rows[0])
        for (episode, reply), row, drawn in zip(batch, rows, self.draw(hidden), strict=True):
            row.append(drawn[0])
            reply.tokens.append(drawn[0])
            reply.log_probs.append(drawn[1])
            stopped = self.chat.has_stopped(reply.tokens, episode.options.get("stop", []))
            full = len(reply.tokens) == max_tokens or len(row.tokens) >= self.chat.max_context
            if stopped or full:
                text = self.chat.reply(row.tokens, start=len(episode.tokens))
                ended.append(
                    (episode, reply._replace(text=text, stop="stop" if stopped else "length"))
                )
                del self.under_way[episode]
        return ended

    def next_replies(
        self, episodes: list[Episode], max_tokens: int
    ) -> Iterator[tuple[Episode, Reply]]:
        self.admit(episodes)
        for _ in range(STEPS_BETWEEN_LOOKS if self.under_way else 0):
            if ended := self.step(max_tokens):
                return iter(ended)
        return iter(())
