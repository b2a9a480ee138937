"""Faster linear layers: a view of the model for sampling, and oneDNN where MKL is slow.

PyTorch has no public call for oneDNN's product on packed weights. These two operators are the
ones that torch.compile emits for it.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

CPU = torch.cpu.get_capabilities()
HAS_ONEDNN = torch.backends.mkldnn.is_available() and CPU.get("avx2", False)
HAS_BF16 = CPU.get("avx512_bf16", False)
IS_AMD = "AMD" in CPU.get("cpu_name", "")
# PyTorch's default, MKL, leaves AVX-512 unused on AMD's CPUs, and so runs at half their speed.
MKL_IS_SLOW = HAS_ONEDNN and IS_AMD and CPU.get("avx512_f", False)
LEAST_WEIGHTS = 100_000  # below that, a call to oneDNN costs more than it saves
PACKED_FOR_ROWS = 32  # a hint: packed weights serve any number
FEW_ROWS = 0 if IS_AMD else 3  # up to which MKL on the plain weights is the faster


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    if torch.compiler.is_compiling():
        return opaque_onednn(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


# torch.compile would take packed weights for constants, so it must not look inside.
opaque_onednn = torch.library.custom_op("plainrl::onednn", onednn, mutates_args=())
opaque_onednn.register_fake(lambda x, weight, bias=None: x.new_empty(*x.shape[:-1], len(weight)))


def suits_onednn(weight: Tensor) -> bool:
    is_native = weight.dtype == torch.float32 or HAS_BF16
    is_large = weight.numel() >= LEAST_WEIGHTS
    return HAS_ONEDNN and weight.device.type == "cpu" and is_native and is_large


class OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (for_x, for_weight) = context.saved_tensors, context.needs_input_grad
        return (
            onednn(gradient, weight.T) if for_x else None,
            onednn(gradient.T, x.T) if for_weight else None,
        )


class FastLinear(nn.Linear):
    """In float32 on a CPU, multiplies through oneDNN. In bf16, PyTorch itself does."""

    def forward(self, x: Tensor) -> Tensor:
        # A sharded model goes to its GPU after `install`.
        if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        y = OneDnnProduct.apply(x.reshape(-1, self.in_features), self.weight)
        return (y if self.bias is None else y + self.bias).view(*x.shape[:-1], -1)


def install(network: nn.Module) -> None:
    for layer in network.modules() if MKL_IS_SLOW else ():
        if type(layer) is nn.Linear and suits_onednn(layer.weight):
            layer.__class__ = FastLinear


# ---- For sampling, in which the same weights meet a few rows many times ----


def is_linear(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, FastLinear, Conv1D)


def is_mergeable(layer: Any) -> bool:
    """Whether it is peft's wrapper of a linear layer, with plain LoRA. DoRA, say, is not."""
    if not (hasattr(layer, "lora_A") and is_linear(layer.base_layer)):
        return False
    return not (layer.lora_variant or layer.disable_adapters or any(layer.lora_bias.values()))


class PreparedLinear(nn.Module):
    """A linear layer whose weights are merged with its adapter, cast and packed, all once."""

    matrix: Tensor

    def __init__(self, layer: Any, precision: torch.dtype) -> None:
        super().__init__()
        base = getattr(layer, "base_layer", layer)
        self.weight, self.bias = base.weight, base.bias  # some models read the weight themselves
        self.prepare = functools.partial(prepared, layer, precision)
        self.matrix = nn.Buffer(self.prepare())
        self.product = onednn if self.matrix.is_mkldnn else nn.functional.linear
        is_plain = isinstance(layer, nn.Linear) and self.weight.dtype == precision
        self.may_skip_packed = is_plain and self.matrix.is_mkldnn

    def forward(self, x: Tensor) -> Tensor:
        if self.may_skip_packed and x.numel() <= FEW_ROWS * x.shape[-1]:
            return nn.functional.linear(x, self.weight, self.bias)
        dtype = self.matrix.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return self.product(x if x.dtype == dtype else x.to(dtype), self.matrix, bias)


def prepared(layer: Any, precision: torch.dtype) -> Tensor:
    base = getattr(layer, "base_layer", layer)
    weight = base.weight.detach()
    if base is not layer:
        weight = weight + layer.get_delta_weight("default")
    weight = (weight.T if isinstance(base, Conv1D) else weight).to(precision)
    if suits_onednn(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), PACKED_FOR_ROWS)
    return weight


def has_room_for_a_copy(network: Any) -> bool:
    """Judged by the device's whole memory, so that a run does the same when it is repeated."""
    on_gpu = network.device.type == "cuda"
    total = torch.cuda.mem_get_info(network.device)[1] if on_gpu else psutil.virtual_memory().total
    return sum(weight.nbytes for weight in network.parameters()) <= total / 3


class SamplingView:
    """`model` is a second tree of modules over the source's weights, with PreparedLinear layers.

    What it has had to copy is freed with it.
    """

    @torch.no_grad()
    def __init__(self, source: Any) -> None:
        self.precision = source.precision
        self.copies: list[tuple[Tensor, Callable[[], Tensor]]] = []  # and what makes each anew
        network = source.network
        self.decoding = {*network.get_decoder().modules(), network.get_output_embeddings()}
        self.model = self.view(source)

    def view(self, module: Any) -> Any:
        if module in self.decoding and (is_linear(module) or is_mergeable(module)):
            layer = PreparedLinear(module, self.precision)
            self.copies.append((layer.matrix, layer.prepare))
            return layer
        if module is None or hasattr(module, "base_layer"):  # another kind of adapter
            return module
        twin = copy.copy(module)
        vars(twin).pop("forward", None)  # activation checkpointing's, which calls the original
        twin._modules = {name: self.view(child) for name, child in module._modules.items()}
        twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
        for name, weight in module.named_parameters(recurse=False):
            if module in self.decoding and weight.ndim == 3:  # experts, or a convolution
                cast = functools.partial(weight.detach().to, self.precision)
                setattr(twin, name, nn.Parameter(cast(), requires_grad=False))
                self.copies.append((getattr(twin, name), cast))
        return twin

    @torch.no_grad()
    def refresh(self) -> None:
        """Follow the source's weights in place, since a CUDA graph reads fixed addresses."""
        for tensor, make in self.copies:
            tensor.copy_(make())
