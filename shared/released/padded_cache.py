"""Version 1's KV cache, whose rows are all padded to the longest."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from shared.language.episodes import Episode, Position
from shared.language.model import LanguageModel
from shared.language.packing import Pack, split_by_tokens

EpisodeKV = list[Tensor]  # one episode's keys and values: two [heads, tokens, size] tensors a layer


class KVCache(DynamicCache):
    """A batch of episodes. Each row is filled from the left, without gaps."""

    def __init__(self, model: LanguageModel, memories: list[EpisodeKV], room: int) -> None:
        """`room` is the most tokens that will be added to a row."""
        super().__init__()
        self.model, self.lengths = model, [kv[0].shape[1] for kv in memories]
        self.stores = []
        for parts in zip(*memories, strict=True):
            heads, _, size = parts[0].shape
            store = parts[0].new_zeros(len(parts), heads, max(self.lengths) + room, size)
            for row, part in zip(store, parts, strict=True):
                row[:, : part.shape[1]] = part
            self.stores.append(store)

    def prefill(self, episodes: list[Episode]) -> Tensor:
        """A forward pass over the tokens that each row lacks. Returns the last hidden states."""
        pairs = list(zip(episodes, self.lengths, strict=True))
        tokens = [e.tokens[cached:] for e, cached in pairs]
        positions = [e.positions[cached:] for e, cached in pairs]
        images = [x for e, cached in pairs for start, x in e.images.items() if start >= cached]
        return self.extend(tokens, positions, images)

    def extend(
        self, tokens: list[list[int]], positions: list[list[Position]], images: list
    ) -> Tensor:
        """Add tokens to each row. Returns the hidden state of its last, [N, H]."""
        counts, model = [len(row) for row in tokens], self.model
        width = max(counts)
        # Short rows are padded on the right, where later tokens overwrite what padding leaves.
        tokens = [row + [0] * (width - len(row)) for row in tokens]
        positions = [row + [(0, 0, 0)] * (width - len(row)) for row in positions]

        self.end = max(self.lengths) + width
        keys = torch.arange(self.end, device=model.device)
        self.columns = model.tensor(self.lengths)[:, None] + keys[:width]  # to be written, [N, Q]
        mask = model.attention_mask(keys <= self.columns[..., None], self.columns, keys)
        hidden = model.read(tokens, positions, images, mask, self)
        self.lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        return hidden[range(len(counts)), [count - 1 for count in counts]]

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        """Called by each attention layer."""
        stores = self.stores[2 * layer : 2 * layer + 2]
        for store, new in zip(stores, (keys, values), strict=True):
            store.scatter_(2, self.columns[:, None, :, None].expand_as(new), new.to(store.dtype))
        return tuple(store[:, :, : self.end] for store in stores)

    def copy_row(self, row: int) -> EpisodeKV:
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


def prefill_prompts(
    model: LanguageModel, episodes: list[Episode], budget: int
) -> list[tuple[EpisodeKV, Tensor]]:
    """Each episode's keys and values, and last hidden state. A shared prefix is computed once."""
    results = []
    for rows in split_by_tokens(episodes, list(range(len(episodes))), budget):
        pack, cache = Pack(episodes[row] for row in rows), DynamicCache()
        hidden = model.read_pack(pack, cache)
        layers: Any = cache.layers
        stores = [x[0].to(model.precision) for layer in layers for x in (layer.keys, layer.values)]
        paths = {path[-1]: model.tensor(path) for path in pack.paths}  # equal prompts end alike
        cached = {end: [store[:, path] for store in stores] for end, path in paths.items()}
        results += [(cached[path[-1]], hidden[path[-1]].clone()) for path in pack.paths]
    return results


def prefill_observations(
    model: LanguageModel, episodes: list[Episode], memories: list[EpisodeKV], budget: int
) -> list[tuple[EpisodeKV, Tensor]]:
    """As prefill_prompts, for later turns: only what is not in `memories` is computed."""
    room = max(len(e.tokens) - kv[0].shape[1] for e, kv in zip(episodes, memories, strict=True))
    size, results = max(1, budget // room), []
    while memories:  # emptied as we go, so that old and new copies do not both stay alive
        cache = KVCache(model, memories[:size], room)
        hidden = cache.prefill(episodes[:size])
        results += [(cache.copy_row(row), last) for row, last in enumerate(hidden)]
        del memories[:size]
        episodes = episodes[size:]
    return results
