"""SOAP, an optimiser that PyTorch lacks. Vyas et al. 2024, arxiv.org/abs/2409.11321.

Adam scales each weight's step by itself, so it is slow where a layer's inputs are correlated, as
a robot's observations are. SOAP runs Adam along the principal axes of each layer's gradients.
The equations: docs/ppo.md.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

WIDEST = 1024  # a longer side of a matrix keeps its own axes: finding others costs its length cubed
Axes = list[Tensor | None]  # for a matrix's rows and for its columns, each [size, size]


def rotate(matrix: Tensor, axes: Axes, back: bool = False) -> Tensor:
    """Its coordinates along the axes, or with `back`, the matrix that has these coordinates."""
    rows, columns = axes
    if rows is not None:
        matrix = (rows if back else rows.T) @ matrix
    if columns is not None:
        matrix = matrix @ (columns.T if back else columns)
    return matrix


def principal_axes(covariance: Tensor) -> Tensor:
    """A NaN is left to reach the weights, where the run reports it."""
    finite = covariance.nan_to_num(0, 0, 0).double()  # in float32, eigh may not converge
    return torch.linalg.eigh(finite).eigenvectors.to(covariance.dtype)


@torch.no_grad()
def decay_weights(optimizer: torch.optim.Optimizer, decay: float) -> None:
    """As AdamW does, but only to matrices: to pull a log_std to 0 would be to add noise."""
    for group in optimizer.param_groups if decay else ():
        for weight in group["params"]:
            if weight.ndim == 2:
                weight *= 1 - group["lr"] * decay


class Soap(torch.optim.Optimizer):
    """Takes named parameters. A layer's bias is one more column of its weight matrix.

    A vector by itself, such as a log standard deviation, gets plain Adam.
    """

    def __init__(
        self,
        named_parameters: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-6,
        refresh: int = 16,
    ) -> None:
        """The covariances decay by the second beta. The axes are found every `refresh` steps."""
        settings = {"lr": lr, "betas": betas, "eps": eps, "refresh": refresh}
        super().__init__(named_parameters, settings)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if not (names := param_group.get("param_names")):
            raise TypeError("Soap pairs weights with biases by name. Pass named_parameters().")
        if len(set(names)) < len(names):
            raise ValueError("Two parameters have the same name. Give each network its own group.")

    @staticmethod
    def layers(group: dict[str, Any]) -> Iterator[list[Any]]:
        """Each weight that has a gradient, with its bias if it has one."""
        named = zip(group["param_names"], group["params"], strict=True)
        left = {name: x for name, x in named if x.grad is not None}
        while left:
            name = next(iter(left))
            bias = name.removesuffix("weight") + "bias"
            yield [left.pop(x) for x in (name, bias) if x in left]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for layer in self.layers(group):
                parts = [torch.atleast_1d(x.grad) for x in layer]
                parts = [x.reshape(len(x), -1) for x in parts]  # each [outputs, inputs]
                gradient, state = torch.cat(parts, dim=1), self.state[layer[0]]
                if not state:
                    state |= self.first_state(gradient, rotates=layer[0].ndim > 1)
                direction = self.direction(gradient, state, group)
                changes = direction.split([x.shape[1] for x in parts], dim=1)
                for x, change in zip(layer, changes, strict=True):
                    x.sub_(change.view_as(x), alpha=group["lr"])

    @staticmethod
    def first_state(gradient: Tensor, rotates: bool) -> dict[str, Any]:
        """`mean` and `square` are Adam's two moments, as coordinates along the `axes`."""
        axes = [
            torch.eye(size).to(gradient) if rotates and size <= WIDEST else None
            for size in gradient.shape
        ]
        return {
            "step": 0,
            "axes": axes,
            "covariances": [None if x is None else torch.zeros_like(x) for x in axes],
            "mean": torch.zeros_like(gradient),
            "square": torch.zeros_like(gradient),
        }

    @staticmethod
    def direction(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        beta1, beta2 = group["betas"]
        for covariance, side in zip(state["covariances"], (gradient, gradient.T), strict=True):
            if covariance is not None:
                covariance.addmm_(side, side.T, beta=beta2, alpha=1 - beta2)

        if state["step"] % group["refresh"] == 0:
            axes = [None if x is None else principal_axes(x) for x in state["covariances"]]
            turns = [
                None if x is None else x.T @ y for x, y in zip(state["axes"], axes, strict=True)
            ]
            state["axes"], state["mean"] = axes, rotate(state["mean"], turns)
            # Variances add up, so they pass to the new axes by the squares of the cosines.
            state["square"] = rotate(state["square"], [None if x is None else x * x for x in turns])

        state["step"] += 1
        rotated = rotate(gradient, state["axes"])
        mean = state["mean"].lerp_(rotated, 1 - beta1) / (1 - beta1 ** state["step"])
        square = state["square"].lerp_(rotated.square(), 1 - beta2) / (1 - beta2 ** state["step"])
        return rotate(mean / (square.sqrt() + group["eps"]), state["axes"], back=True)
