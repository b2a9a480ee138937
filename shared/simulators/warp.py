"""A Robot's `data` on MuJoCo Warp: torch tensors that share the simulator's memory.

Nothing here reads a value on the host, so on a GPU the CPU never waits for the physics.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shared.errors import UserError, describe, import_extra


class WarpPhysics:
    """CpuPhysics's methods. Here `select` gives a mask, and `random` a row for every world."""

    xp, seconds = torch, float("nan")

    def __init__(self, model: Any, worlds: int, device: torch.device, cfrc_ext: bool) -> None:
        self.mjw, self.wp = import_extra("mujoco_warp", "warp"), import_extra("warp", "warp")
        self.device, self.worlds, self.fills_cfrc_ext = device, worlds, cfrc_ext
        self.route = f"MuJoCo Warp on {device}"
        self.wp.init()
        self.graphs: dict[Any, Any] = {}
        self.constants: dict[Any, Tensor] = {}
        # One stream for torch and Warp keeps their work in order. A graph cannot be captured on
        # torch's default one.
        self.stream = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            torch.cuda.set_stream(torch.cuda.Stream(device))
            self.stream = self.wp.stream_from_torch(torch.cuda.current_stream(device))
        try:
            with self.scope():
                self.model = self.mjw.put_model(model)
                self.data = self.mjw.make_data(model, nworld=worlds)
        except (NotImplementedError, ValueError) as error:
            raise UserError(f"MuJoCo Warp cannot run this model ({describe(error)}).") from None
        self.mask = torch.zeros(worlds, dtype=torch.bool, device=device)
        self.shared_mask = self.wp.from_torch(self.mask)

    def __getattr__(self, name: str) -> Tensor:
        vars(self)[name] = field = self.wp.to_torch(getattr(self.data, name))
        return field

    def scope(self) -> AbstractContextManager:
        return self.wp.ScopedStream(self.stream) if self.stream else self.wp.ScopedDevice("cpu")

    def run(self, name: Any, *functions: Callable[[Any, Any], None]) -> None:
        """On a GPU, the first call also captures a CUDA graph, which later calls replay."""
        with self.scope():
            if name in self.graphs:
                self.wp.capture_launch(self.graphs[name])
                return
            for function in functions:
                function(self.model, self.data)
            if self.stream:
                with self.wp.ScopedCapture() as capture:
                    for function in functions:
                        function(self.model, self.data)
                self.graphs[name] = capture.graph

    def array(self, values: Any) -> Tensor:
        """A constant on the device. Each is sent there once."""
        values = np.asarray(values)
        key = values.tobytes(), values.shape, values.dtype
        if key not in self.constants:
            dtype = torch.float32 if values.dtype.kind == "f" else None
            self.constants[key] = torch.tensor(values, dtype=dtype, device=self.device)
        return self.constants[key]

    def select(self, mask: Tensor) -> Tensor:
        return mask

    def seed(self, seeds: list[int]) -> None:
        self.generator = torch.Generator(self.device).manual_seed(seeds[0])

    def random(self, _: Tensor) -> Any:
        def draw(function: Any, size: Any = None) -> Tensor:
            shape = (self.worlds, *np.ravel(() if size is None else size).tolist())
            return function(shape, generator=self.generator, device=self.device)

        def uniform(low: Any, high: Any, size: Any = None) -> Tensor:
            low, high = (x if torch.is_tensor(x) else self.array(x) for x in (low, high))
            return low + (high - low) * draw(torch.rand, size)

        return SimpleNamespace(uniform=uniform, normal=functools.partial(draw, torch.randn))

    def merge(self, old: Tensor | None, mask: Tensor, rows: Any) -> Tensor:
        rows = self.array(rows) if isinstance(rows, np.ndarray | list) else rows
        if old is None:
            old = torch.zeros(self.worlds, *np.shape(rows)[1:], device=self.device)
        return torch.where(mask.view(-1, *[1] * (old.ndim - 1)), rows, old)

    def reset(self, mask: Tensor) -> None:
        self.mask.copy_(mask)
        self.run("reset", functools.partial(self.mjw.reset_data, reset=self.shared_mask))
        if self.fills_cfrc_ext:
            self.cfrc_ext[:] = self.merge(self.cfrc_ext, mask, 0.0)

    def forward(self, _: Tensor) -> None:
        self.run("forward", self.mjw.forward)

    def step(self, _: Tensor, frames: int) -> None:
        forces = [self.mjw.rne_postconstraint] if self.fills_cfrc_ext else []
        self.run(frames, *[self.mjw.step] * frames, *forces)

    def restore(self, _: dict[str, Any]) -> bool:
        return False  # a resumed run starts its episodes afresh
