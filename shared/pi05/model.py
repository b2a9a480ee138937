"""pi0.5 in two halves: a frozen backbone that reads an observation once, and the action expert."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from shared.buffers import Batch
from shared.errors import require
from shared.hardware import fingerprint
from shared.pi05.inputs import pixel_values

EXPERT_PARTS = ("embed_action_time", "model.dit", "action_out_proj")


class Prefix(NamedTuple):
    """What the backbone made of B observations."""

    layers: list[tuple[Tensor, Tensor]]  # keys and values, [B, heads, L, size]
    mask: Tensor  # [B, L]
    features: Tensor  # [B, F]: the mean of its last outputs, for a critic


def model_inputs(config: Any, obs: Batch, trim: bool = True) -> Batch:
    """From `tokens` and `images/<camera>` to the arguments that the model itself takes."""
    vision, tokens = config.vlm_config.vision_config, obs["tokens"].long()
    cameras = [x for name, x in obs.items() if name.startswith("images/")]
    pixels = torch.stack([pixel_values(x, vision.image_size) for x in cameras], dim=1)
    if trim:
        tokens = tokens[:, : int((tokens >= 0).sum(1).max())]
    patches = len(cameras) * (vision.image_size // vision.patch_size) ** 2
    ids = F.pad(tokens, (patches, 0), value=config.vlm_config.image_token_id)
    return {
        "input_ids": ids.clamp(min=0),
        "attention_mask": (ids >= 0).long(),
        "pixel_values": pixels,
        "pixel_attention_mask": pixels.new_ones(pixels.shape[:2], dtype=torch.bool),
    }


class Backbone:
    """Not a module: it is never trained, and a checkpoint holds only its fingerprint."""

    def __init__(self, network: Any, precision: torch.dtype, batch_size: int) -> None:
        self.origin, self.model = fingerprint(network), network.model
        self.precision, self.batch_size = precision, batch_size
        for parameter in self.model.vlm.requires_grad_(False).parameters():
            parameter.data = parameter.data.to(precision)  # not the buffers: RoPE needs float32
        self.feature_size = network.config.vlm_config.text_config.hidden_size

    @torch.no_grad()
    def __call__(self, obs: Batch) -> Prefix:
        if self.precision == torch.float32:
            return self.read(model_inputs(self.model.config, obs))
        # bf16 rounds differently for each shape, and by more than a ratio's clip. So sampling and
        # training both read batches of one shape, and see the same prefix.
        inputs, count = model_inputs(self.model.config, obs, trim=False), len(obs["tokens"])
        padded = math.ceil(count / self.batch_size) * self.batch_size
        rows = torch.arange(padded).clamp(max=count - 1)  # the last row fills the last batch up
        parts = [
            self.read({k: x[i] for k, x in inputs.items()}) for i in rows.split(self.batch_size)
        ]

        def join(tensors: Any) -> Tensor:
            return torch.cat(list(tensors))[:count]

        layers = [zip(*same, strict=True) for same in zip(*(p.layers for p in parts), strict=True)]
        joined = [(join(keys), join(values)) for keys, values in layers]
        return Prefix(joined, inputs["attention_mask"], join(p.features for p in parts))

    def read(self, inputs: Batch) -> Prefix:
        mask, pixels = inputs["attention_mask"], inputs["pixel_values"].to(self.precision)
        embeds = self.model.embed_prefix(
            inputs["input_ids"], pixels, inputs["pixel_attention_mask"]
        )
        out = self.model.vlm(
            inputs_embeds=embeds,
            attention_mask=mask,
            position_ids=mask.cumsum(-1) - 1,
            token_type_ids=torch.zeros_like(mask),  # one block, whose tokens all see each other
            use_cache=True,
        )
        features = (out.last_hidden_state.float() * mask[..., None]).sum(1) / mask.sum(1)[:, None]
        layers = [(layer.keys.float(), layer.values.float()) for layer in out.cache.layers]
        return Prefix(layers, mask, features)

    def state_dict(self) -> dict[str, Any]:
        return {"origin": self.origin}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(
            self.origin.startswith(state["origin"]),
            "--model no longer holds the weights that this run started from. Point it at a copy.",
        )


class Expert(nn.Module):
    """The trained half, always in float32: in bf16, steps of 1e-5 would move few weights."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.parts = nn.ModuleList(network.get_submodule(name) for name in EXPERT_PARTS)
        self.run = network.forward
        self.chunk_shape = network.config.chunk_size, network.config.max_action_dim

    def forward(self, prefix: Prefix, x: Tensor, t: Tensor) -> Tensor:
        """The velocity, noise - action, at M points an observation: [B, M, H, D] and [B, M]."""
        draws, cache = x.shape[1], DynamicCache()
        # A new cache each time, because the model appends the chunk to the one that it is given.
        for layer, pair in enumerate(prefix.layers):
            keys, values = (part.repeat_interleave(draws, 0) for part in pair)
            cache.update(keys, values, layer)
        mask = prefix.mask.repeat_interleave(draws, 0)
        out = self.run(
            noise=x.flatten(0, 1), timestep=t.flatten(), attention_mask=mask, cache=cache
        )
        return out.logits.view_as(x)
