"""The token sampler: one reply for each of a batch of episodes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shared.errors import require
from shared.language.cache import Memory, OneRow, Rows, read_observations, read_prompts
from shared.language.chat import Chat
from shared.language.episodes import Episode
from shared.language.model import LanguageModel


def sample_tokens(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """[N, V] -> [N, 1], from one random number a row, where torch.multinomial draws V."""
    cumulative = log_probs.double().exp_().cumsum_(-1)  # in float32, rare tokens would round away
    total = cumulative[:, -1:]
    uniform = torch.empty_like(total).uniform_(generator=generator)
    # In (0, total], so the search ends inside the row and never on a token of probability zero.
    return torch.searchsorted(cumulative, (1 - uniform) * total)


class Sampler:
    """Samples from the whole distribution, or takes its mode where `generator` is None."""

    def __init__(
        self, model: LanguageModel, chat: Chat, args: Any, generator: torch.Generator | None
    ) -> None:
        self.model, self.chat, self.args, self.generator = model, chat, args, generator
        self.memories: dict[Episode, Memory] = {}  # of the episodes that may get another turn

    @torch.no_grad()
    def reply(self, episodes: list[Episode], on_reply: Callable[[Episode, str], None]) -> None:
        """Extend each episode by one reply, and hand each over as soon as it ends."""
        with self.model.autocast():  # held open so that weights are cast once, not once a token
            for batch, rows, hidden in self.begin(episodes):
                self.decode(batch, rows, hidden, on_reply)

    def forget(self, episode: Episode) -> None:
        self.memories.pop(episode, None)

    def begin(self, episodes: list[Episode]) -> Iterator[tuple[list[Episode], Any, Tensor]]:
        model, budget = self.model, self.args.micro_batch_tokens
        if not model.packs:
            for episode in episodes:
                row = OneRow(model)
                yield [episode], row, row.read([episode])
            return
        # An episode that was carried over an update is read anew, by the new weights.
        new = [episode for episode in episodes if episode not in self.memories]
        known = [episode for episode in episodes if episode in self.memories]
        episodes, states = new + known, read_prompts(model, new, budget)
        if memories := [self.memories.pop(episode) for episode in known]:
            states += read_observations(model, known, memories, budget)
        rows = Rows(model, [memory for memory, _ in states], self.args.max_new_tokens)
        hidden = torch.stack([last for _, last in states])
        del states
        yield episodes, rows, hidden

    def draw(self, hidden: Tensor) -> Iterator[tuple[int, float]]:
        log_probs = self.model.next_token_log_probs(hidden)  # [N, V]
        require(not log_probs[:, 0].isnan().any(), "The model's output is NaN. Try a lower --lr.")
        if self.generator is None:
            tokens = log_probs.argmax(-1, keepdim=True)
        else:
            tokens = sample_tokens(log_probs, self.generator)
        return zip(tokens[:, 0].tolist(), log_probs.gather(1, tokens)[:, 0].tolist(), strict=True)

    def decode(self, batch: list[Episode], rows: Any, hidden: Tensor, on_reply: Callable) -> None:
        for count in range(1, self.args.max_new_tokens + 1):
            finished = []
            for row, (token, log_prob) in enumerate(self.draw(hidden)):
                episode = batch[row]
                episode.add_sample(token, log_prob)
                stopped = token in self.chat.stop_ids
                full = len(episode.tokens) >= self.chat.max_context
                if stopped or full or count == self.args.max_new_tokens:
                    finished.append(row)
                    episode.stops.append("stop" if stopped else "length")
                    if self.model.packs and len(episode.stops) < self.args.max_turns:
                        self.memories[episode] = rows.memory(row)
                    on_reply(episode, self.chat.reply(episode.tokens, len(episode.tokens) - count))
            if len(finished) == len(batch):
                return
            if finished:
                batch = [batch[row] for row in rows.drop(finished)]
            hidden = rows.read(batch)
