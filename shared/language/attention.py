"""Many episodes as one row of tokens, in which whatever they begin with in common appears once.

    episodes       prefix tree       the model's input
    a b c d        a - b - c - d     tokens     a b c d e f
    a b e f             \\            positions  0 1 2 3 2 3
    a b c                e - f

Each token attends only to its own path from the root, so the model computes what it would for
separate rows, gradients included. Training builds a tree for each micro-batch. The sampler keeps
one, with the keys and values of every node: that is its KV cache.
"""

import functools
import itertools
import sys
import threading
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from shared.language.episodes import Context

BLOCK = 1024  # most tokens of one branch under one mask
LARGE = 2**16  # queries times keys, from which padding costs more than another call
BUNDLE = 4  # rows that decode over one set of keys: more save copying, and waste arithmetic


class Row:
    """A copy of a context, up to `end`. `path` has the node of each token that is in the tree."""

    def __init__(self, context: Context, end: int | None = None) -> None:
        self.tokens, self.positions = context.tokens[:end], context.positions[:end]
        self.images, self.path = context.images, array("q")
        self.prompt = context.sampled[0] if context.sampled else len(context.tokens)  # its length

    def next_edge(self) -> tuple:
        """What leads to the next node. Different images have the same tokens, so they count too."""
        i = len(self.path)
        return (self.path[-1] if i else -1, self.tokens[i], *self.images.get(i, {}).values())


class Branch(NamedTuple):
    """The tokens of a row that a forward pass computes."""

    row: Row
    start: int
    end: int


class PrefixTree:
    def __init__(self) -> None:
        self.nodes: dict[tuple, int] = {}  # by the edge that leads to each

    def new_node(self) -> int:
        """Counting up, so that a node is its token's place in the model's input."""
        return len(self.nodes)

    def follow(self, row: Row) -> None:
        """Extend a row's path for as long as other rows have been there."""
        while len(row.path) < len(row.tokens) and row.next_edge() in self.nodes:
            row.path.append(self.nodes[row.next_edge()])

    def add(self, row: Row) -> Branch:
        """Complete a row's path. Returns the tokens that needed new nodes."""
        self.follow(row)
        branch = Branch(row, len(row.path), len(row.tokens))
        for _ in range(branch.start, branch.end):
            node = self.new_node()
            self.nodes[row.next_edge()] = node
            row.path.append(node)
        return branch


def round_up(count: int) -> int:
    """To one of a few sizes: 8, 12, 16, 24, 32, 48 and so on."""
    power = 1 << (max(count, 8) - 1).bit_length()
    return 3 * power // 4 if 8 < count <= 3 * power // 4 else power


class Stores:
    """The tensors that each layer keeps, by name. Each is [size, ...], with a line for a slot."""

    def __init__(self, size: int = 0) -> None:
        self.size = self.allocated = size
        self.tensors: dict[nn.Module, dict[str, Tensor]] = {}

    def write(self, layer: nn.Module, name: str, slots: Tensor, new: Tensor) -> Tensor:
        kept = self.tensors.setdefault(layer, {})
        if name not in kept:
            kept[name] = new.new_zeros(self.size, *new.shape[1:])
        return kept[name].index_put_((slots,), new.to(kept[name].dtype))

    def grow(self) -> None:
        """To `size`. Called before a forward pass, so that a compiled one allocates nothing."""
        missing, self.allocated = self.size - self.allocated, self.size
        for kept in self.tensors.values() if missing else ():
            for name, x in kept.items():
                kept[name] = torch.cat([x, x.new_zeros(missing, *x.shape[1:])])


class KVCache(PrefixTree):
    """A node is a slot for keys and values. It is used again once no row leads through it."""

    def __init__(self, static: bool = False) -> None:
        super().__init__()
        self.stores, self.static, self.free = Stores(), static, list[int]()
        self.rows: WeakSet[Row] = WeakSet()  # a row that its owner drops leaves this set
        self.kinds: set[Kind] = set()  # of the layers that have used it

    def follow(self, row: Row) -> None:
        self.rows.add(row)
        super().follow(row)

    def new_node(self) -> int:
        if not self.free:  # free the unused slots, and grow by a quarter if those are few
            used = set[int]().union(*(row.path for row in self.rows))
            self.nodes = {edge: node for edge, node in self.nodes.items() if node in used}
            size = max(self.stores.size, int(1.25 * len(used)) + 64)
            self.stores.size = round_up(size) if self.static else size
            self.free = [node for node in reversed(range(self.stores.size)) if node not in used]
        return self.free.pop()


class Kind(NamedTuple):
    """The layers of one kind attend by one plan."""

    window: int
    is_fused: bool  # or else the model's own eager attention is used
    sharing: int  # heads that have the same keys
    dtype: torch.dtype


class Bucket(NamedTuple):
    """N branches or bundles of about one size, which attend in one call."""

    queries: Tensor  # [N, Q] places in the model's input
    keys: Tensor  # [N, K] nodes
    mask: Tensor | None  # [N, 1, Q, K], or with Q repeated for each head that shares the keys
    outputs: Tensor  # as `queries`, but -1 at padding


class Bundle:
    """A few tokens' histories as one sequence of keys, in which a shared beginning stands once."""

    def __init__(self, histories: list[tuple[int, np.ndarray]]) -> None:
        """Each is a token's place in the model's input, and the nodes that it attends to."""
        self.places = [place for place, _ in histories]
        self.keys = earlier = histories[0][1]
        self.columns = [np.arange(len(earlier))]  # of each history, among the keys
        for _, nodes in histories[1:]:
            both = min(len(nodes), len(earlier))
            shared = np.count_nonzero(nodes[:both] == earlier[:both])  # paths never meet again
            own = len(self.keys) + np.arange(len(nodes) - shared)
            self.columns.append(np.concatenate([self.columns[-1][:shared], own]))
            self.keys, earlier = np.concatenate([self.keys, nodes[shared:]]), nodes


class Pass(threading.local):
    layout: "Layout | None" = None  # of the forward pass under way on this thread


PASS = Pass()


@contextmanager
def in_force(layout: "Layout | None") -> Iterator[None]:
    before, PASS.layout = PASS.layout, layout
    try:
        yield
    finally:
        PASS.layout = before


class Layout:
    """Which keys each token of one forward pass attends to.

    In the layers named by `two_way`, an `image` token also sees the rest of its picture.
    A `static` layout is for a compiled step: it has one bucket, whose sizes are rounded up.
    """

    def __init__(
        self,
        branches: list[Branch],
        cache: KVCache | None,
        device: Any,
        two_way: str = "",
        image: int = -1,
        static: bool = False,
    ) -> None:
        self.branches, self.cache, self.device = branches, cache, device
        self.two_way, self.image, self.static = two_way, image, static
        self.latest: dict[int, tuple[Tensor, Tensor]] = {}  # cached keys and values, by window
        self.schedule: Any = None  # for recurrent layers
        nodes = [node for row, start, end in branches for node in row.path[start:end]]
        self.nodes = self.tensor(nodes)
        self.plans: dict[Kind, list[Bucket]] = {}
        if cache:
            cache.stores.grow()
            for kind in cache.kinds:  # beforehand, so that a compiled step does no planning
                self.plan(kind)

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def plan(self, kind: Kind) -> None:
        places = itertools.accumulate((end - start for _, start, end in self.branches), initial=0)
        single, longer = dict[int, Branch](), dict[int, Branch]()  # by their place in the input
        for place, branch in zip(places, self.branches, strict=False):
            decodes = self.cache and branch.end - branch.start == 1
            (single if decodes else longer)[place] = branch
        self.plans[kind] = [*self.decoding(single, kind), *self.reading(longer, kind)]
        if self.cache:
            self.cache.kinds.add(kind)

    def decoding(self, branches: dict[int, Branch], kind: Kind) -> Iterator[Bucket]:
        """For single tokens. Those with the same prompt are bundled, and then read it once."""
        histories = [
            (place, np.array(row.path[max(end - kind.window, 0) : end]))
            for place, (row, _, end) in branches.items()
        ]
        histories.sort(key=lambda history: history[1].tobytes())
        bundles = [Bundle(histories[i : i + BUNDLE]) for i in range(0, len(histories), BUNDLE)]
        if self.static:  # all are padded to the longest, so it may pay to deal the long ones out
            histories.sort(key=lambda history: len(history[1]))
            dealt = [Bundle(histories[i :: len(bundles)]) for i in range(len(bundles))]
            bundles = min(bundles, dealt, key=lambda way: max(len(x.keys) for x in way))
        by_size = defaultdict(list)
        for bundle in bundles:
            by_size[self.static or (len(bundle.keys) // 256).bit_length()].append(bundle)
        for members in by_size.values():
            longest = max(len(bundle.keys) for bundle in members)
            width = round_up(max(longest, 256)) if self.static else longest
            outputs = padded([bundle.places for bundle in members])
            keys = padded([bundle.keys for bundle in members], width=width)
            seen = np.zeros((*outputs.shape, width), bool)
            seen[outputs < 0, 0] = True  # so that no softmax is empty
            for room, bundle in zip(seen, members, strict=True):
                for line, columns in enumerate(bundle.columns):
                    room[line, columns] = True
            mask = torch.where(self.tensor(seen), 0.0, -torch.inf).to(kind.dtype)
            mask = mask[:, None].repeat(1, 1, kind.sharing, 1)
            queries, nodes = self.tensor(outputs.clip(0)), self.tensor(keys.clip(0))
            yield Bucket(queries, nodes, mask, self.tensor(outputs))

    def reach(self, window: int) -> np.ndarray:
        """How many later tokens each one sees, and last a 0 for padding."""
        ahead = np.zeros(len(self.nodes) + 1, int)
        if self.two_way == "all" or (self.two_way == "sliding" and window < sys.maxsize):
            tokens = [token for row, start, end in self.branches for token in row.tokens[start:end]]
            for i in reversed(range(len(tokens) - 1)):
                if tokens[i] == tokens[i + 1] == self.image:
                    ahead[i] = ahead[i + 1] + 1
        return ahead

    def reading(self, branches: dict[int, Branch], kind: Kind) -> Iterator[Bucket]:
        """For prefilling and training."""
        window, is_fused, sharing, dtype = kind
        by_size, ahead = defaultdict(list), self.reach(window)
        for place, (row, start, end) in branches.items():
            # A long branch gets blank queries for its earlier tokens. Then the kernel's own causal
            # rule fits, and it needs no mask, whose size would be its length squared.
            causal = is_fused and end <= window and (start == 0 or end - start > BLOCK)
            causal = causal and not ahead[place : place + end - start].any()
            blanks, block = ([-1] * start, end) if causal else ([], BLOCK)
            while start < end:
                count = min(block, end - start)
                count += int(ahead[place + count - 1])  # a picture stays in one block
                queries = [*blanks, *range(place, place + count)]
                keys = row.path[max(start - window + 1, 0) : start + count]
                start, place = start + count, place + count
                size = size_class(len(queries), len(keys), pads=not causal)
                by_size[causal, size].append((queries, keys))
        for (causal, _), members in by_size.items():
            outputs = self.tensor(padded([queries for queries, _ in members], at_front=True))
            nodes, mask = self.tensor(padded([keys for _, keys in members], at_front=True)), None
            if not causal:  # a query sees its own key, even at padding, so that no softmax is empty
                key = torch.arange(nodes.shape[1], device=self.device)
                own = last = key[-outputs.shape[1] :, None].repeat(sharing, 1)
                if ahead.any():
                    last = own + self.tensor(ahead)[outputs].repeat(1, sharing)[:, None, :, None]
                seen = (key <= last) & (key > own - window) & (nodes >= 0)[:, None, None]
                mask = torch.where(seen | (key == own), 0.0, -torch.inf).to(dtype)
            yield Bucket(outputs.clamp(min=0), nodes.clamp(min=0), mask, outputs)

    def attend(self, layer: Any, window: int, eager: Any, scale: Any, *qkv: Tensor) -> Tensor:
        """Queries, keys and values, each [1, heads, L, size] -> [1, L, heads, size]."""
        q, k, v = (x[0].transpose(0, 1).to(qkv[2].dtype) for x in qkv)
        if self.cache and getattr(layer, "is_kv_shared_layer", False):  # Gemma's later layers
            k, v = self.latest[window]
        elif self.cache:
            k = self.cache.stores.write(layer, "keys", self.nodes, k)
            v = self.cache.stores.write(layer, "values", self.nodes, v)
            self.latest[window] = k, v
        is_fused = eager is None
        kind = Kind(window, is_fused, q.shape[1] // k.shape[1] if is_fused else 1, q.dtype)
        if kind not in self.plans:
            self.plan(kind)
        output = q.new_empty(len(q) + 1, q.shape[1], v.shape[2])  # padding goes to the last line
        for queries, keys, mask, outputs in self.plans[kind]:
            inputs = look_up(q, queries), look_up(k, keys), look_up(v, keys), mask
            answers = fused(scale, *inputs) if is_fused else eager(*inputs)
            output[outputs] = answers.to(output.dtype)
        return output[None, :-1]


def padded(lines: list[Any], width: int = 0, at_front: bool = False) -> np.ndarray:
    """A table that is filled up with -1. By default it is just wide enough."""
    table = np.full((len(lines), width or max(map(len, lines))), -1)
    for room, line in zip(table, lines, strict=True):
        room[slice(-len(line), None) if at_front else slice(len(line))] = line
    return table


def size_class(queries: int, keys: int, pads: bool) -> tuple:
    """Queries number 1, under 8, under 32 and so on. Keys number under 128, under 256 and so on."""
    if pads and queries * keys < LARGE:
        return "about", queries.bit_length() // 2, (keys // 128).bit_length()
    return "exactly", queries, keys


def look_up(x: Tensor, table: Tensor) -> Tensor:
    """[L, heads, size] at [N, K] -> [N, heads, K, size]."""
    return x.index_select(0, table.flatten()).unflatten(0, table.shape).transpose(1, 2)


def fused(scale: float | None, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """PyTorch's kernel, for heads that may share their keys. Returns [N, Q, heads, size]."""
    rows, heads, length, size = q.shape
    # Not enable_gqa: on a GPU, that leaves only kernels that take no mask or hold every score.
    if heads > k.shape[1] and (mask is None or mask.shape[2] == length):
        k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    else:  # the mask merges the sharing heads into one with more queries, which saves that copy
        q = q.reshape(rows, k.shape[1], -1, size)
    output = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
    return output.reshape(rows, heads, length, -1).transpose(1, 2)


def attention(kind: str, layer: nn.Module, *tensors: Any, **options: Any) -> tuple[Tensor, Any]:
    """The model's own `kind` of attention, unless the pass has a Layout and the mask is ours."""
    q, k, v, mask = tensors if len(tensors) == 4 else (*tensors, options.pop("attention_mask"))
    own = transformers.AttentionInterface()["sdpa"]
    if kind == "eager":  # as with attention sinks, which the fused kernels lack
        own = sys.modules[type(layer).__module__].eager_attention_forward
    if PASS.layout is None or mask is None or mask.numel():
        return own(layer, q, k, v, mask, **options)

    def eager(*inputs: Tensor) -> Tensor:
        return own(layer, *inputs, **options)[0]

    window, kernel = mask.shape[3] or sys.maxsize, eager if kind == "eager" else None
    output = PASS.layout.attend(layer, window, kernel, options.get("scaling"), q, k, v)
    return output.contiguous(), None


def make_mask(kind: str, **options: Any) -> Any:
    """The model asks for each kind of layer's mask, and so tells us its real window.

    A config may name one that the model does not use. Our mask is empty, and as wide as the window.
    """
    if PASS.layout is None:
        return transformers.AttentionMaskInterface()[kind](**options)
    return torch.empty(0, 1, 1, options.get("local_size") or 0, device=PASS.layout.device)


def install(network: Any, ours: bool) -> None:
    """transformers lets a program supply the attention function, except in some older models.

    A model that does not need ours must keep its own: some act on that function's name.
    """
    config = network.config.get_text_config()
    kind = config._attn_implementation = config._attn_implementation.removeprefix("tree_")
    if ours and kind in ("sdpa", "eager") and network._can_set_attn_implementation():
        name = config._attn_implementation = f"tree_{kind}"
        transformers.AttentionInterface.register(name, functools.partial(attention, kind))
        transformers.AttentionMaskInterface.register(name, functools.partial(make_mask, kind))
