"""Linear layers through oneDNN on AMD's CPUs, where PyTorch's default, MKL, is half as fast."""

import torch
from torch import Tensor, nn

ON_AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
LEAST_WEIGHTS = 100_000  # in a smaller layer, converting the input costs more than it saves


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        in_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        # Not in training: autograd would keep the converted copies, for a third more memory.
        if x.device.type == "cpu" and in_float32 and not torch.is_grad_enabled():
            return super().forward(x.to_mkldnn()).to_dense()
        return super().forward(x)


def install(network: nn.Module) -> None:
    if ON_AMD and torch.backends.mkldnn.is_available():
        for layer in network.modules():
            if type(layer) is nn.Linear and layer.weight.numel() >= LEAST_WEIGHTS:
                layer.__class__ = FastLinear
