"""Attention over one flat row of tokens from many episodes, with no mask of every pair of them.

transformers lets a program supply the attention function. Ours behaves as the model's own, unless
the pass's mask carries a Layout, which then says which keys each query sees.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

BLOCK = 1024  # queries under one mask

Kernel = Callable[..., Tensor]  # (query, key, value, mask), each [N, heads, tokens, size]


class Layout:
    def __init__(self, config: Any, device: torch.device) -> None:
        self.config, self.device = config, device
        self.masks: dict[Any, Tensor] = {}  # shared by the layers

    def as_mask(self) -> Tensor:
        """transformers hands a mask with four axes to each layer untouched."""
        mask: Any = torch.zeros(1, 1, 1, 1, device=self.device)
        mask.carried = self
        return mask

    def attend(self, layer: nn.Module, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """[1, heads, L, size] in, and the same out."""
        raise NotImplementedError

    def window(self, layer: Any) -> int:
        """How many of the latest tokens this layer sees."""
        kinds = getattr(self.config, "layer_types", None)
        slides = not kinds or kinds[layer.layer_idx] == "sliding_attention"
        return (slides and getattr(self.config, "sliding_window", None)) or sys.maxsize

    def causal(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        """For one episode. The queries are its last tokens, and the keys are all of them."""
        earlier = k.shape[2] - q.shape[2]
        is_fused = getattr(kernel, "func", None) is fused
        if is_fused and k.shape[2] <= window and (not earlier or q.shape[2] > BLOCK):
            # With blank queries for the earlier tokens, the kernel's own causal rule fits.
            return kernel(pad(q, (0, 0, earlier, 0)), k, v, None)[:, :, earlier:]
        parts = []
        for block in q.split(BLOCK, dim=2):
            first, end = max(earlier - window + 1, 0), earlier + block.shape[2]
            if (shape := (block.shape[2], end - first, window, q.dtype)) not in self.masks:
                ahead = torch.arange(first, end, device=self.device)
                ahead = ahead[-block.shape[2] :, None] - ahead
                self.masks[shape] = additive((ahead >= 0) & (ahead < window), q.dtype)[None, None]
            parts.append(kernel(block, k[:, :, first:end], v[:, :, first:end], self.masks[shape]))
            earlier = end
        return torch.cat(parts, dim=2)


class Branches(Layout):
    """For a Pack. The tokens that each episode adds to it attend to that episode's path."""

    def __init__(self, config: Any, paths: list[list[int]], device: torch.device) -> None:
        super().__init__(config, device)
        self.branches, start = [], 0
        for path in paths:
            if path and path[-1] >= start:
                self.branches.append(
                    (slice(start, path[-1] + 1), torch.tensor(path, device=device))
                )
                start = path[-1] + 1

    def attend(self, layer: nn.Module, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = [
            self.causal(kernel, q[:, :, own], k[:, :, path], v[:, :, path], self.window(layer))
            for own, path in self.branches
        ]
        return torch.cat(parts, dim=2)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(dtype)


def fused(scale: float | None, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Causal, if there is no mask."""
    (rows, heads, length, size), sharing = q.shape, q.shape[1] // k.shape[1]
    if mask is not None and length == 1:  # heads that share their keys pass for so many queries
        q = q.reshape(rows, -1, sharing, size)
        return scaled_dot_product_attention(q, k, v, mask, scale=scale).reshape(rows, heads, 1, -1)
    # Not enable_gqa: on a GPU, that leaves only kernels that take no mask or hold every score.
    k, v = k.repeat_interleave(sharing, dim=1), v.repeat_interleave(sharing, dim=1)
    return scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)


def attention(kind: str, layer: nn.Module, *tensors: Any, **options: Any) -> tuple[Tensor, Any]:
    """`tensors` are the query, key, value and mask. `kind` is what the model would have used."""
    q, k, v, mask = tensors if len(tensors) == 4 else (*tensors, options.pop("attention_mask"))
    own: Any = sdpa_attention_forward
    if kind == "eager":  # as with attention sinks, which the fused kernels lack
        own = sys.modules[type(layer).__module__].eager_attention_forward
    if not (layout := getattr(mask, "carried", None)):
        return own(layer, q, k, v, mask, **options)

    def eager(*tensors: Tensor) -> Tensor:
        return own(layer, *tensors, **options)[0].transpose(1, 2)

    kernel = eager if kind == "eager" else functools.partial(fused, options.get("scaling"))
    output = layout.attend(layer, kernel, q.to(v.dtype), k.to(v.dtype), v)
    return output.transpose(1, 2).contiguous(), None


def install(network: Any) -> None:
    """Some older models have attention of their own, and are left as they are."""
    config = network.config.get_text_config()
    if (kind := config._attn_implementation) in (
        "sdpa",
        "eager",
    ) and network._can_set_attn_implementation():
        AttentionInterface.register(f"layout_{kind}", functools.partial(attention, kind))
        AttentionMaskInterface.register(f"layout_{kind}", AttentionMaskInterface()[kind])
        config._attn_implementation = f"layout_{kind}"
