"""Layers that carry a state from token to token: linear attention, Mamba and convolutions.

Such a *mixer* ignores attention masks, so it cannot read a prefix tree as one row. Here the tree is
cut into pieces. They go through the model's own mixer as batches, and each piece begins from the
state in which the piece before it ended. Gradients flow back through those states.
"""

import copy
import functools
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shared.language.attention import PASS, Branch, Row, Stores, padded, round_up

STRIDE = 16  # in training, states are handed on at multiples of this, so that pieces are few
BLANK = 0  # the slot of the state before any token, which is all zeros


class Piece(NamedTuple):
    places: Sequence[int]  # of its tokens, in the model's input
    source: int  # the slot of the state that it begins from
    target: int | None  # the slot for the state in which it ends, if that is wanted


class Call(NamedTuple):
    """N pieces that go through a mixer together."""

    places: Tensor  # [N, K]
    sources: Tensor  # [N]
    targets: Tensor | None


def batches(pieces: list[Piece], resumes: bool) -> Iterator[list[Piece]]:
    """Their number grows with the logarithm of the longest piece, and not with the pieces'."""
    waiting = [piece for piece in pieces if piece.target]
    while waiting:
        # Padding would change the last state. So the longest go as far as they all reach, and
        # their remainders join shorter pieces.
        unwritten = {piece.target for piece in waiting}
        sizes = [
            len(places).bit_length() if source == target or source not in unwritten else 0
            for places, source, target in waiting
        ]
        longest = max(sizes)
        batch = [piece for piece, size in zip(waiting, sizes, strict=True) if size == longest]
        waiting = [piece for piece, size in zip(waiting, sizes, strict=True) if size != longest]
        width = min(len(piece.places) for piece in batch)
        if not resumes and any(piece.source != BLANK for piece in batch):
            width = 1
        yield [piece._replace(places=piece.places[:width]) for piece in batch]
        for places, _, target in batch:
            if target and len(places) > width:
                waiting.append(Piece(places[width:], target, target))
    by_size = defaultdict(list)
    for piece in (piece for piece in pieces if not piece.target):
        # With at least one token of padding: for a single token, mixers work in place.
        size = max(len(piece.places), STRIDE).bit_length()
        by_size[size].append(piece._replace(places=[*piece.places, -1]))
    yield from by_size.values()


class Schedule:
    """The calls that each mixer makes in one forward pass over `length` tokens."""

    def __init__(
        self, pieces: list[Piece], length: int, resumes: bool, device: Any, states: Stores | None
    ) -> None:
        self.states, self.slots = states, 1 + max(piece.target or 0 for piece in pieces)
        self.calls, order, count = [], np.zeros(length + 1, int), 0
        for batch in batches(pieces, resumes):
            places = padded([piece.places for piece in batch])
            order[places.ravel()] = count + np.arange(places.size)
            count += places.size
            sources = torch.tensor([piece.source for piece in batch], device=device)
            targets = [piece.target for piece in batch]
            ends = torch.tensor(targets, device=device) if targets[0] else None
            self.calls.append(Call(torch.tensor(places.clip(0), device=device), sources, ends))
        self.order = torch.tensor(order[:-1], device=device)  # of the tokens among the outputs

    def run(self, mixer: Any, forward: Any, hidden: Tensor) -> Tensor:
        """[1, L, H] -> [1, L, H]."""
        states = self.states or Stores(self.slots)
        outputs = [
            forward(hidden[0, call.places], cache=CallCache(states, mixer, call)).flatten(0, 1)
            for call in self.calls
        ]
        return torch.cat(outputs)[None, self.order]


class CallCache(NamedTuple):
    """What a mixer asks of transformers' cache. That one works in place, and so has no gradient."""

    states: Stores
    mixer: nn.Module
    call: Call

    def read(self, name: str) -> Tensor | None:
        table = self.states.tensors.get(self.mixer, {}).get(name)
        return None if table is None else table.index_select(0, self.call.sources)

    def write(self, name: str, state: Tensor) -> None:
        if self.call.targets is not None:
            self.states.write(self.mixer, name, self.call.targets, state)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """None, so that the mixer always goes through update_conv_state."""

    def update_conv_state(
        self, x: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """[N, channels, K], preceded by the earlier inputs that the convolution reaches."""
        before = self.read(f"conv {state_idx}")
        if before is None:
            before = x.new_zeros(*x.shape[:2], conv_kernel_size)
        x = torch.cat([before, x], dim=-1)
        self.write(f"conv {state_idx}", x[..., -conv_kernel_size:])
        return x

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.read(f"recurrent {state_idx}")

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> None:
        self.write(f"recurrent {state_idx}", state)

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0


def pieces_of_tree(branches: list[Branch], resumes: bool) -> list[Piece]:
    """For training. A branch reads again the few tokens between a state and its own first one."""
    begins = [
        (row, start - start % STRIDE if resumes else 0)
        for row, start, end in branches
        if start < end
    ]
    forks = dict.fromkeys(row.path[begin - 1] for row, begin in begins if begin)
    slots, pieces = {node: slot for slot, node in enumerate(forks, 1)}, []
    for row, begin in begins:
        end = len(row.path)
        cuts = [i for i in range(begin + STRIDE, end, STRIDE) if row.path[i - 1] in slots]
        for a, b in itertools.pairwise([begin, *cuts, end]):
            source = slots[row.path[a - 1]] if a else BLANK
            pieces.append(Piece(row.path[a:b], source, slots.get(row.path[b - 1])))
    return pieces


class StateCache(Stores):
    """For sampling: the states after each row's latest token, and before its prompt's last.

    The second is where the others of its group begin, whenever they come.
    """

    def __init__(self) -> None:
        super().__init__(size=1)
        self.slots: dict[int, int] = {}  # by the node after which each state holds
        self.free: list[int] = []

    def begin(self, row: Row) -> int:
        """How many of its tokens, short of all, a state has taken in."""
        known = reversed(range(min(len(row.path), len(row.tokens) - 1)))
        return next((i + 1 for i in known if row.path[i] in self.slots), 0)

    def keep(self, rows: Iterable[Row]) -> None:
        """Free the states that none of these rows needs."""
        ends = [(row, end) for row in rows for end in (self.begin(row), row.prompt - 1)]
        nodes = {row.path[end - 1] for row, end in ends if 0 < end <= len(row.path)}
        self.slots = {node: slot for node, slot in self.slots.items() if node in nodes}
        self.free = sorted(set(range(1, self.size)) - set(self.slots.values()), reverse=True)

    def new_slot(self) -> int:
        if not self.free:
            self.free = [*reversed(range(self.size, round_up(self.size + 1)))]
            self.size += len(self.free)
        return self.free.pop()

    def pieces(self, branches: list[Branch]) -> list[Piece]:
        """Each ends in a new slot, as other pieces may yet read the one that it began from."""
        sources = [
            self.slots[row.path[start - 1]] if start else BLANK for row, start, _ in branches
        ]
        pieces, place = [], 0
        for (row, start, end), source in zip(branches, sources, strict=True):
            cuts = [row.prompt - 1] if start < row.prompt - 1 < end else []
            for a, b in itertools.pairwise([start, *cuts, end]):
                target = self.slots[row.path[b - 1]] = self.new_slot()
                pieces.append(Piece(range(place, place + b - a), source, target))
                source, place = target, place + b - a
        self.grow()
        return pieces


def mixers(network: Any) -> list[Any]:
    """In transformers, each has a convolution of its own, and takes the cache."""
    return [
        module
        for module in network.get_decoder().modules()
        if any(isinstance(child, nn.Conv1d) for child in module.children())
        and "cache" in inspect.signature(module.forward).parameters
    ]


@functools.cache
def in_batches(kind: Any) -> type:
    """A subclass that follows the schedule of the pass under way, if that has one."""
    own = kind.forward

    def forward(self: Any, hidden_states: Tensor, cache: Any = None, **options: Any) -> Tensor:
        if PASS.layout is None:
            return own(self, hidden_states, cache=cache, **options)
        return PASS.layout.schedule.run(self, functools.partial(own, self), hidden_states)

    return type(kind.__name__, (kind,), {"forward": forward, "follows_schedule": True})


def install(network: Any) -> bool:
    """Returns whether it has any mixer."""
    for mixer in (found := mixers(network)):
        if not hasattr(mixer, "follows_schedule"):
            mixer.__class__ = in_batches(mixer.__class__)
    return bool(found)


@torch.no_grad()
def can_resume(network: Any) -> bool:
    """Whether its mixers read a state before several tokens. Mamba's do so only before one."""
    width = network.get_input_embeddings().weight.shape[1]
    slot = torch.zeros(1, dtype=torch.long, device=network.device)
    for example in {type(mixer): mixer for mixer in mixers(network)}.values():
        mixer = copy.deepcopy(example).float()
        cache = CallCache(states := Stores(1), mixer, Call(slot, slot, slot))
        mixer(hidden := torch.ones(1, 2, width, device=network.device), cache=cache)
        for table in states.tensors[mixer].values():
            table.fill_(torch.nan)  # which reaches the output if it is read
            if not mixer(hidden, cache=cache).isnan().any():
                return False
            for other in states.tensors[mixer].values():
                other.zero_()
    return True
