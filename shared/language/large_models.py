"""Fitting a larger model in memory: LoRA, activation checkpointing, and sharding over ranks."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shared import ranks
from shared.errors import import_extra, require
from shared.language.attention import PASS, in_force

# peft refuses to adapt their out_proj, whose weights a fused kernel may read directly.
FUSED_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def decoder_layers(network: Any) -> list[nn.Module]:
    kind = transformers.GradientCheckpointingLayer
    return [module for module in network.get_decoder().modules() if isinstance(module, kind)]


def add_lora(network: Any, rank: int, adapter: str | None) -> Any:
    """Adapts the decoder's linear layers in place, freezes the rest, and returns peft's handle.

    The adapters start as those in the folder `adapter`, or else as no change.
    """
    peft = import_extra("peft", "lora")
    if adapter:
        return load_adapter(network, adapter, is_trainable=True)
    inside = {module for layer in decoder_layers(network) for module in layer.modules()}
    targets = [
        name
        for name, module in network.named_modules()
        if module in inside and type(module).__name__ in ("Linear", "FastLinear", "Conv1D")
        if not name.endswith(".dt_proj")  # Mamba-1 reads this weight itself, past any adapter
    ]
    if network.config.model_type in FUSED_MAMBAS:
        targets = [name for name in targets if not name.endswith(".out_proj")]
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    return peft.get_peft_model(network, config).eval()


def load_adapter(network: Any, folder: str, is_trainable: bool = False) -> Any:
    """Left to itself, peft only warns of weights that have no place, and leaves them out."""
    load = import_extra("peft", "lora").PeftModel.from_pretrained
    return load(network, folder, is_trainable=is_trainable, strict_adapter_check="error").eval()


def merged(lora: Any) -> Any:
    """An adapter on one of two tied embeddings must not reach the other."""
    ends = lora.get_input_embeddings(), lora.get_output_embeddings()
    first, last = (getattr(layer, "base_layer", layer) for layer in ends)
    if (first, last) != ends and first.weight is last.weight:
        last.weight = nn.Parameter(last.weight.detach().clone())
        lora.config.tie_word_embeddings = lora.config.get_text_config().tie_word_embeddings = False
    return lora.merge_and_unload()


def describe_lora(network: Any) -> str:
    """Experts that are stored as one tensor, not as linear layers, get no adapter."""
    sizes = {name: weight.numel() for name, weight in network.named_parameters()}
    adapters = {name: size for name, size in sizes.items() if ".lora_" in name}
    layers = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in adapters})
    has_experts = any(".experts." in name for name in sizes)
    frozen = has_experts and not any(".experts." in name for name in adapters)
    note = " The experts stay frozen." if frozen else ""
    return (
        f"LoRA trains {sum(adapters.values()):,} of {sum(sizes.values()):,} parameters, "
        f"in {', '.join(layers)}.{note}"
    )


def narrow_linear_layers(network: Any, precision: torch.dtype) -> None:
    """For LoRA, which freezes them. Autocast would make the same cast again in every pass."""
    for layer in decoder_layers(network):
        for module in layer.modules():
            if isinstance(module, nn.Linear):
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
    layout = PASS.layout

    def compute(*inputs: Any) -> Any:  # now, and again in the backward pass
        with in_force(layout):
            return forward(*inputs, **kwargs)

    return checkpoint(compute, *args, use_reentrant=False)


def shard(model: Any, device: torch.device) -> None:
    """FSDP2. Gradients are summed over ranks, because a script's loss has one global divisor."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = torch.distributed.init_device_mesh(device.type, (ranks.world_size(),))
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
    """Each decoder layer, and each module outside them, is float32 only while it computes."""
    narrow: dict[Tensor, Tensor] = {}
    layers = set(decoder_layers(network))  # whole, since a mixer reads its children's weights
    inside = {module for layer in layers for module in layer.modules()} - layers

    def widen(module: nn.Module, inputs: tuple) -> tuple:
        for weight in module.parameters(recurse=module in layers):
            narrow[weight], weight.data = weight.data, weight.data.float()
        return tuple(
            x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs
        )

    def restore(module: nn.Module, *_: object) -> None:
        for weight in module.parameters(recurse=module in layers):
            weight.data = narrow.pop(weight, weight.data)

    with ExitStack() as stack:
        for module in set(network.modules()) - inside:
            stack.enter_context(module.register_forward_pre_hook(widen))
            stack.enter_context(module.register_forward_hook(restore, always_call=True))
        yield


def on_disk(values: Tensor, path: Path) -> Tensor:
    """A float32 copy in a file, which takes no more memory than the system can spare."""
    path.write_bytes(bytes(4 * values.numel()))  # a full disk raises here, and kills if mapped
    mapped = torch.from_file(str(path), shared=True, size=values.numel(), dtype=torch.float32)
    return mapped.view(values.shape).copy_(values)


# ---- Weights and optimiser state as named tensors, so that any number of ranks can resume ----


def for_saving(x: Any, in_shards: bool = False) -> Any:
    """Whole on rank 0, unless each rank is to save its own shard."""
    if not torch.is_tensor(x):
        return x
    if in_shards and hasattr(x, "device_mesh"):
        return x.detach()
    x = ranks.whole(x.detach())
    return x.cpu() if ranks.rank() == 0 else torch.empty(0)


def shaped_like(parameter: Any, x: Any) -> Any:
    """A saved value on the device of `parameter`, or this rank's share of it."""
    if callable(x):  # it lies in the checkpoint's shards
        return x(parameter)
    if not torch.is_tensor(x):
        return x
    if x.ndim and hasattr(parameter, "device_mesh"):
        mesh, placements = parameter.device_mesh, parameter.placements
        share = torch.distributed.tensor.distribute_tensor
        return share(x.clone(), mesh, placements, src_data_rank=None)
    return x.to(parameter.device, copy=True)


class NamedOptimizerState:
    """A parameter that is not in `names` goes by its place in the optimiser."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, names: dict[str, Tensor], in_shards: bool = False
    ) -> None:
        self.in_shards = in_shards
        self.optimizer, self.names = optimizer, {id(p): name for name, p in names.items()}
        self.first_rates = [group["lr"] for group in optimizer.param_groups]

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {
            self.names.get(id(parameter), f"group {g}, parameter {i}"): parameter
            for g, group in enumerate(self.optimizer.param_groups)
            for i, parameter in enumerate(group["params"])
        }

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            name: {
                key: for_saving(x, self.in_shards)
                for key, x in self.optimizer.state[parameter].items()
            }
            for name, parameter in self.parameters.items()
            if self.optimizer.state.get(parameter)
        }
        rates = [group["lr"] for group in self.optimizer.param_groups]
        if rates != self.first_rates:  # a scheduler will go on from these
            state["rates"] = {"first": self.first_rates, "last": rates}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters = self.parameters
        for name in state.keys() - {"rates"}:
            parameter = parameters[name]
            self.optimizer.state[parameter] = {
                key: shaped_like(parameter, x) for key, x in state[name].items()
            }
        if rates := state.get("rates"):
            groups = self.optimizer.param_groups
            for group, first, last in zip(groups, rates["first"], rates["last"], strict=False):
                group["lr"] = last * (group["lr"] / first if first else 1)  # --lr may have changed
