"""The sampler's KV cache: a slot for each distinct token, shared by the episodes that have it.

An episode's Row lists its slots. Episodes that begin alike, as a group's do, begin with the same
slots, so their prompt is computed and stored once. Nothing is padded.
"""

import itertools
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from shared.language.attention import Kernel, Layout, additive
from shared.language.episodes import Episode, Position
from shared.language.model import LanguageModel


@dataclass(eq=False)
class Row:
    """An episode as the sampler has it, with the reply that is under way."""

    tokens: list[int] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    images: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    slots: array = field(default_factory=lambda: array("q"))  # of the tokens that have been read
    own_cache: Any = None

    def catch_up(self, episode: Episode) -> None:
        """A script may have edited the episode, so only what still agrees stays cached."""
        pairs = zip(self.tokens[: len(self.slots)], episode.tokens[:-1], strict=False)
        del self.slots[sum(1 for _ in itertools.takewhile(lambda x: x[0] == x[1], pairs)) :]
        self.tokens, self.positions = list(episode.tokens), list(episode.positions)
        self.images, self.own_cache = episode.images, None

    def append(self, token: int) -> None:
        place = max(self.positions[-1]) + 1
        self.tokens.append(token)
        self.positions.append((place, place, place))


class Span(NamedTuple):
    """The tokens of a row that one forward pass computes."""

    row: Row
    start: int
    end: int


class PagedCache:
    def __init__(self, model: LanguageModel, budget: int) -> None:
        """`budget` is the most tokens that one forward pass prefills."""
        self.model, self.budget = model, budget
        self.stores: dict[nn.Module, list[Tensor]] = {}  # keys and values, [slots, heads, size]
        self.size, self.free = 0, list[int]()
        self.next_slot: dict[tuple[int, int, int], int] = {}  # by the slot before, token and image
        self.images: dict[int, Any] = {}  # by slot; held, so that no other takes their id
        self.rows: WeakSet[Row] = WeakSet()

    def reclaim(self) -> None:
        """Free the slots that no row has any longer, and grow by a quarter if those are few."""
        used = np.zeros(self.size, bool)
        for row in self.rows:
            used[np.array(row.slots)] = True
        self.next_slot = {key: slot for key, slot in self.next_slot.items() if used[slot]}
        self.images = {slot: x for slot, x in self.images.items() if used[slot]}
        size = max(self.size, int(1.25 * used.sum()) + 64)
        self.free = [*range(size - 1, self.size - 1, -1), *np.flatnonzero(~used)[::-1].tolist()]
        self.size = size

    def place(self, row: Row) -> Span:
        """Give slots to a row's unread tokens. Returns those that no other row has supplied."""
        self.rows.add(row)
        start = len(row.tokens)
        for i in range(len(row.slots), len(row.tokens)):
            images = row.images.get(i)  # different images have the same placeholder tokens
            key = (row.slots[-1] if i else -1, row.tokens[i], id(images))
            if key not in self.next_slot:
                if not self.free:
                    self.reclaim()
                self.next_slot[key], start = self.free.pop(), min(start, i)
                if images:
                    self.images[self.next_slot[key]] = images
            row.slots.append(self.next_slot[key])
        return Span(row, start, len(row.tokens))

    def passes(self, spans: list[Span]) -> Iterator[list[Span]]:
        """Long spans go in chunks, which end at the budget but never inside a segment's images."""
        batch, room = list[Span](), self.budget
        for row, start, end in spans:
            while end - start > max(room, 1):
                cut = start + max(room, 0)
                if starts := [i for i in row.images if start <= i < cut]:
                    following = min((i for i in row.images if i >= cut), default=end)
                    inside = range(starts[-1], following)
                    marks = [i + 1 for i in inside if row.tokens[i] in self.model.placeholders]
                    cut = max([cut, *marks])
                yield batch + [Span(row, start, cut)] * (cut > start)
                batch, room, start = [], self.budget, cut
            batch.append(Span(row, start, end))
            room -= end - start - 1
        yield batch

    def read(self, rows: list[Row]) -> Tensor:
        """Compute what each row has not yet read. Returns its last hidden state, [N, H]."""
        spans: dict[int, Span] = {}  # by their last slot, which equal rows share
        for row in rows:
            _, start, end = self.place(row)
            spans.setdefault(row.slots[-1], Span(row, min(start, end - 1), end))
        last: dict[int, Tensor] = {}
        for batch in self.passes(list(spans.values())):
            hidden = self.model.read(
                [[token for row, start, end in batch for token in row.tokens[start:end]]],
                [[place for row, start, end in batch for place in row.positions[start:end]]],
                [x for row, start, end in batch for i, x in row.images.items() if start <= i < end],
                CachedPass(self, batch).as_mask(),
            )
            ends = np.cumsum([end - start for _, start, end in batch]) - 1
            slots = [row.slots[end - 1] for row, _, end in batch]
            last |= zip(slots, hidden[0, self.model.tensor(ends)], strict=True)
        return torch.stack([last[row.slots[-1]] for row in rows])

    def stores_of(self, layer: nn.Module, new: list[Tensor]) -> list[Tensor]:
        stores = self.stores.setdefault(layer, [x.new_zeros(0, *x.shape[1:]) for x in new])
        if len(stores[0]) < self.size:
            stores[:] = [
                torch.cat([x, x.new_zeros(self.size - len(x), *x.shape[1:])]) for x in stores
            ]
        return stores


class CachedPass(Layout):
    """Each layer stores its new keys and values, then looks up those of each span's history."""

    def __init__(self, cache: PagedCache, spans: list[Span]) -> None:
        super().__init__(cache.model.config, cache.model.device)
        self.cache, tensor = cache, cache.model.tensor
        self.written = tensor([slot for row, start, end in spans for slot in row.slots[start:end]])
        ends = itertools.accumulate(end - start for _, start, end in spans)
        histories = [
            (np.array(x.row.slots[: x.end]), x, end) for x, end in zip(spans, ends, strict=True)
        ]
        self.long = [
            (slice(end - (x.end - x.start), end), tensor(history))
            for history, x, end in histories
            if x.end - x.start > 1
        ]
        # Single tokens attend together, in a few batches of about equal length.
        singles = [(history, end - 1) for history, x, end in histories if x.end - x.start == 1]
        singles.sort(key=lambda single: len(single[0]))
        self.batches = []
        for _, members in itertools.groupby(singles, lambda x: (len(x[0]) // 128).bit_length()):
            batch = list(members)
            table = np.full((len(batch), len(batch[-1][0])), -1)
            for line, (history, _) in zip(table, batch, strict=True):
                line[-len(history) :] = history
            slots, places = tensor(table), tensor([place for _, place in batch])
            self.batches.append((places, slots.clamp(min=0), (slots >= 0)[:, None, None]))

    def attend(self, layer: nn.Module, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        new = [x[0].transpose(0, 1) for x in (k, v)]  # [L, heads, size]
        stores, window = self.cache.stores_of(layer, new), self.window(layer)
        for store, x in zip(stores, new, strict=True):
            store[self.written] = x

        def look_up(slots: Tensor) -> list[Tensor]:  # [N, K] -> [N, heads, K, size]
            found = (store.index_select(0, slots.flatten()) for store in stores)
            return [x.unflatten(0, slots.shape).transpose(1, 2) for x in found]

        output = q.new_empty(*q.shape[:-1], v.shape[-1])
        for own, history in self.long:
            keys, values = look_up(history[None])
            output[:, :, own] = self.causal(kernel, q[:, :, own], keys, values, window)
        for number, (places, slots, visible) in enumerate(self.batches):
            seen = slice(-min(window, slots.shape[1]), None)
            if (key := (number, window, q.dtype)) not in self.masks:
                self.masks[key] = additive(visible[..., seen], q.dtype)
            queries = q[:, :, places].transpose(0, 2)  # [N, heads, 1, size]
            answers = kernel(queries, *look_up(slots[:, seen]), self.masks[key])
            output[:, :, places] = answers.transpose(0, 2).to(output.dtype)
        return output


class OwnCache:
    """For a model that cannot share a batch: one episode, in the kind of cache that it brings."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.cache = model, DynamicCache(config=model.network.config)

    def extend(
        self, tokens: list[list[int]], positions: list[list[Position]], images: list
    ) -> Tensor:
        return self.model.read(tokens, positions, images, cache=self.cache)[:, -1]


def read_alone(model: LanguageModel, row: Row) -> Tensor:
    """As PagedCache.read, for such a model. Each turn prefills the whole history again."""
    if row.own_cache:
        return row.own_cache.extend([row.tokens[-1:]], [row.positions[-1:]], [])
    row.own_cache = OwnCache(model)
    return row.own_cache.extend([row.tokens], [row.positions], list(row.images.values()))
