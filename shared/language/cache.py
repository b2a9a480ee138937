"""The sampler's key-value cache: rows of unequal length, which can leave and come back."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from shared.language.episodes import Episode
from shared.language.model import LanguageModel
from shared.language.packing import Pack, split_by_tokens

Memory = list[Tensor]  # one episode's keys and values: two [heads, tokens, size] tensors a layer


class Rows(DynamicCache):
    """A batch of episodes being read. Each row is filled from the left, without gaps."""

    def __init__(self, model: LanguageModel, memories: list[Memory], room: int) -> None:
        """`room` is the most tokens that will be added to a row."""
        super().__init__()
        self.model, self.lengths = model, [memory[0].shape[1] for memory in memories]
        self.stores = []
        for parts in zip(*memories, strict=True):
            heads, _, size = parts[0].shape
            store = parts[0].new_zeros(len(parts), heads, max(self.lengths) + room, size)
            for row, part in zip(store, parts, strict=True):
                row[:, : part.shape[1]] = part
            self.stores.append(store)

    def read(self, episodes: list[Episode]) -> Tensor:
        """Read the tokens that are new in each row's episode. Returns the last outputs, [N, H]."""
        pairs = list(zip(episodes, self.lengths, strict=True))
        counts = [len(episode.tokens) - known for episode, known in pairs]
        width, model = max(counts), self.model
        # Short rows are padded on the right, where later tokens overwrite what padding leaves.
        tokens = [(e.tokens[known:] + [0] * width)[:width] for e, known in pairs]
        positions = [(e.positions[known:] + [(0, 0, 0)] * width)[:width] for e, known in pairs]
        images = [x for e, known in pairs for start, x in e.images.items() if start >= known]

        self.end = max(self.lengths) + width
        keys = torch.arange(self.end, device=model.device)
        self.slots = model.tensor(self.lengths)[:, None] + keys[:width]  # [N, Q]
        mask = model.attention_mask(keys <= self.slots[..., None], self.slots, keys)
        hidden = model.read(tokens, positions, images, mask, self)
        self.lengths = [len(episode.tokens) for episode in episodes]
        return hidden[range(len(counts)), [count - 1 for count in counts]]

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        """Called by each attention layer."""
        stores = self.stores[2 * layer : 2 * layer + 2]
        for store, new in zip(stores, (keys, values), strict=True):
            store.scatter_(2, self.slots[:, None, :, None].expand_as(new), new.to(store.dtype))
        return tuple(store[:, :, : self.end] for store in stores)

    def memory(self, row: int) -> Memory:
        return [store[row, :, : self.lengths[row]].clone() for store in self.stores]

    def drop(self, finished: list[int]) -> list[int]:
        """Close the gaps with rows from the end. Returns the old number of each remaining row."""
        count = len(self.lengths) - len(finished)
        gaps = [row for row in finished if row < count]
        movers = [row for row in range(count, len(self.lengths)) if row not in finished]
        order = list(range(count))
        for gap, mover in zip(gaps, movers, strict=True):
            order[gap] = mover
        if gaps:
            to, source = self.model.tensor(gaps), self.model.tensor(movers)
            for store in self.stores:
                store[to] = store[source]
        self.stores = [store[:count] for store in self.stores]
        self.lengths = [self.lengths[row] for row in order]
        return order


class OneRow:
    """Rows' stand-in for a model that cannot share rows: one episode, in the model's own cache."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.known = model, 0
        self.cache = DynamicCache(config=model.network.config)

    def read(self, episodes: list[Episode]) -> Tensor:
        (episode,), known = episodes, self.known
        images = [x for start, x in episode.images.items() if start >= known]
        self.known = len(episode.tokens)
        new = [episode.tokens[known:]], [episode.positions[known:]]
        return self.model.read(*new, images, cache=self.cache)[:, -1]


def read_prompts(
    model: LanguageModel, episodes: list[Episode], budget: int
) -> list[tuple[Memory, Tensor]]:
    """Each episode's memory and last output. What prompts have in common is computed once."""
    results = []
    for rows in split_by_tokens(episodes, list(range(len(episodes))), budget):
        pack, cache = Pack(episodes[row] for row in rows), DynamicCache()
        hidden = model.read_pack(pack, cache)
        stores = [x[0].to(model.precision) for y in cache.layers for x in (y.keys, y.values)]  # type: ignore[union-attr, index]
        paths = {path[-1]: model.tensor(path) for path in pack.paths}
        memories = {end: [store[:, path] for store in stores] for end, path in paths.items()}
        results += [(memories[path[-1]], hidden[path[-1]].clone()) for path in pack.paths]
    return results


def read_observations(
    model: LanguageModel, episodes: list[Episode], memories: list[Memory], budget: int
) -> list[tuple[Memory, Tensor]]:
    """As read_prompts, for later turns: only what each memory lacks is computed."""
    room = max(len(e.tokens) - m[0].shape[1] for e, m in zip(episodes, memories, strict=True))
    size, results = max(1, budget // room), []
    while memories:  # emptied as we go, so that old and new memories do not both stay alive
        rows = Rows(model, memories[:size], room)
        hidden = rows.read(episodes[:size])
        results += [(rows.memory(row), last) for row, last in enumerate(hidden)]
        del memories[:size]
        episodes = episodes[size:]
    return results
