"""Fitting a larger model in memory: LoRA, activation checkpointing, and sharding over ranks."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from shared.errors import import_extra, require
from shared.language.model import LanguageModel


def decoder_layers(network: Any) -> list[nn.Module]:
    return [m for m in network.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]


def add_lora(network: Any, rank: int, adapter: str | None) -> Any:
    """Adapts the decoder's linear layers in place, freezes the rest, and returns peft's handle.

    The adapters start as those in the folder `adapter`, or else as no change.
    """
    peft = import_extra("peft", "lora")
    if adapter:
        return peft.PeftModel.from_pretrained(network, adapter, is_trainable=True).eval()
    inside = {module for layer in decoder_layers(network) for module in layer.modules()}
    targets = [
        name
        for name, module in network.named_modules()
        if module in inside and type(module).__name__ in ("Linear", "FastLinear", "Conv1D")
    ]
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    return peft.get_peft_model(network, config).eval()


def describe_lora(network: Any) -> str:
    """Experts that are stored as one tensor, not as linear layers, get no adapter."""
    sizes = {name: weight.numel() for name, weight in network.named_parameters()}
    adapters = {name: size for name, size in sizes.items() if ".lora_" in name}
    layers = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in adapters})
    has_experts = any(".experts." in name for name in sizes)
    frozen = has_experts and not any(".experts." in name for name in adapters)
    return (
        f"LoRA trains {sum(adapters.values()):,} of {sum(sizes.values()):,} parameters, "
        f"in {', '.join(layers)}.{' The experts stay frozen.' * frozen}"
    )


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
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    mixed = MixedPrecisionPolicy(model.precision, torch.float32, cast_forward_inputs=False)
    for module in [*decoder_layers(model.network), model]:
        for weight in module.parameters():  # only now, so that one layer at a time is float32
            if weight.dtype != torch.float32:
                weight.data = weight.data.float()
        sharded = fully_shard(module, mesh=mesh, mp_policy=mixed)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


@contextmanager
def computing_in_float32(network: nn.Module) -> Iterator[None]:
    """Each module has float32 weights only while it computes."""
    narrow: dict[Tensor, Tensor] = {}

    def widen(module: nn.Module, inputs: tuple) -> tuple:
        for weight in module.parameters(recurse=False):
            narrow[weight], weight.data = weight.data, weight.data.float()
        return tuple(
            x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs
        )

    def restore(module: nn.Module, *_: object) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = narrow.pop(weight, weight.data)

    with ExitStack() as stack:
        for module in network.modules():
            stack.enter_context(module.register_forward_pre_hook(widen))
            stack.enter_context(module.register_forward_hook(restore, always_call=True))
        yield


def on_disk(values: Tensor, path: Path) -> Tensor:
    """A float32 copy in a file, which takes no more memory than the system can spare."""
    path.write_bytes(bytes(4 * values.numel()))  # a full disk raises here, and kills if mapped
    mapped = torch.from_file(str(path), shared=True, size=values.numel(), dtype=torch.float32)
    return mapped.view(values.shape).copy_(values)


def own_shard(parameter: Any, x: Tensor) -> Tensor:
    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(x.clone(), mesh, placements, src_data_rank=None)
