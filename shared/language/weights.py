"""Weights and optimiser state as named tensors, so that any number of ranks can resume."""

from typing import Any

import torch
from torch import Tensor

from shared import ranks


def for_saving(x: Any, in_shards: bool = False) -> Any:
    """Whole on rank 0, unless each rank is to save its own shard."""
    if not torch.is_tensor(x):
        return x
    if in_shards and hasattr(x, "device_mesh"):
        return x.detach()
    x = ranks.whole(x.detach())
    return x.cpu() if ranks.rank() == 0 else torch.empty(0)


def shaped_like(parameter: Tensor, x: Any) -> Any:
    """A saved value on the device of `parameter`, or this rank's share of it."""
    if callable(x):  # it lies in the checkpoint's shards
        return x(parameter)
    if not torch.is_tensor(x):
        return x
    if x.ndim and hasattr(parameter, "device_mesh"):
        from shared.language.large_models import own_shard

        return own_shard(parameter, x)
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
