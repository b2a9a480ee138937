"""Loading a model: precision, what is trained, LoRA, activation checkpointing and sharding."""

import functools
import hashlib
from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import GradientCheckpointingLayer

from shared.errors import UserError, describe, import_extra, require
from shared.language.chat import Chat
from shared.language.episodes import Episode
from shared.language.messages import images_of, tidy
from shared.language.model import LanguageModel


def load_network(args: Any, chat: Chat, dtype: torch.dtype) -> Any:
    """The model as published, on the CPU. A vision tower and its connector are frozen."""
    loader: Any = AutoModelForImageTextToText if chat.vision else AutoModelForCausalLM
    try:
        network, report = loader.from_pretrained(args.model, dtype=dtype, output_loading_info=True)
    except Exception as error:  # each file format has its own errors
        raise UserError(f"Cannot load --model {args.model} ({describe(error)[:300]}).") from error
    missing = sorted(report["missing_keys"])
    require(not missing, f"--model {args.model} has no weights for {', '.join(missing[:3])}.")
    if chat.vision:
        network.requires_grad_(False)
        network.get_decoder().requires_grad_(True)
        network.get_output_embeddings().requires_grad_(True)
    return network


def fingerprint(network: nn.Module) -> str:
    """Tells one set of starting weights from another, whatever their folder is called."""
    samples = torch.cat([p.detach().flatten()[:64] for p in network.parameters()])
    return hashlib.sha256(samples.numpy().tobytes()).hexdigest()


def decoder_layers(network: Any) -> list[nn.Module]:
    return [m for m in network.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]


def add_lora(network: Any, rank: int) -> Any:
    """Adapts the decoder's linear layers in place, freezes the rest, and returns peft's handle."""
    peft = import_extra("peft", "lora")
    inside = {module for layer in decoder_layers(network) for module in layer.modules()}
    targets = [
        name
        for name, module in network.named_modules()
        if module in inside and type(module).__name__ in ("Linear", "Conv1D")
    ]
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    return peft.get_peft_model(network, config).eval()


def narrow_frozen_weights(network: Any, precision: torch.dtype) -> None:
    """Autocast would make the same cast again at every token: it caches only trained weights."""
    for layer in decoder_layers(network):
        for module in layer.modules():
            if isinstance(module, nn.Linear) and not module.weight.requires_grad:
                module.to(precision)


def checkpoint_activations(network: Any) -> None:
    """Not transformers' own switch: that works in train mode only, which turns dropout on."""
    layers = decoder_layers(network)
    require(layers, f"--activation-checkpointing does not support {type(network).__name__}.")
    for layer in layers:
        layer.forward = functools.partial(recomputed, layer.forward)


def recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def shard(model: LanguageModel, device: torch.device) -> None:
    """FSDP2. Gradients are summed over ranks, because a script's loss has one global divisor."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    mixed = MixedPrecisionPolicy(model.precision, torch.float32, cast_forward_inputs=False)
    for module in [*decoder_layers(model.network), model]:
        sharded = fully_shard(module, mesh=mesh, mp_policy=mixed)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


@torch.no_grad()
def matches_own_forward(model: LanguageModel, chat: Chat, contents: list[Any]) -> bool:
    """Whether scoring these prompts together gives what the model's own forward gives each."""
    episodes, expected = [], []
    for content in contents:
        messages = tidy([{"role": "user", "content": content}])
        episode = Episode()
        episode.add_segment(model.place(chat.prompt(messages, "")))
        episode.add_sample(chat.encode("Yes")[0], 0.0)
        episodes.append(episode)

        inputs = {"input_ids": torch.tensor([episode.tokens[:-1]])}
        if images := images_of(messages):
            text = {"text": [chat.render(messages)], "add_special_tokens": False}
            inputs = chat.processor(**text, images=[images], return_tensors="pt")
        inputs = {name: x.to(model.device) for name, x in inputs.items()}
        logits = model.network(**inputs, use_cache=False).logits[0, -1] / model.temperature
        logits[model.placeholders] = -torch.inf
        expected.append(logits.log_softmax(-1)[episode.tokens[-1]])
    try:
        scored = model(tuple(episodes))[0]
    except (RuntimeError, TypeError, ValueError):  # the model cannot take such a mask or images
        return False
    return torch.allclose(scored, torch.stack(expected), atol=2e-3 / model.temperature, rtol=0)


def probe(network: Any, chat: Chat) -> tuple[bool, bool]:
    """Whether episodes can be packed, and whether images work. Measured in float32."""
    model, texts = LanguageModel(network, 1.0, torch.float32), ["One two three four.", "Five?"]
    packs = model.packs and matches_own_forward(model, chat, texts)
    require(
        packs or matches_own_forward(model, chat, texts[:1]),
        f"{type(network).__name__} computes its logits in a way that is not supported.",
    )
    model.sees_images = chat.vision
    picture = [{"type": "image", "image": Image.radial_gradient("L").resize((112, 112))}]
    return packs, chat.vision and matches_own_forward(model, chat, [picture])
