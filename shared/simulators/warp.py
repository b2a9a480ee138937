"""A Robot's `data` on MuJoCo Warp: torch tensors that share the simulator's memory.

A step reads no value on the host, so on a GPU the CPU never waits for the physics.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from shared.errors import UserError, describe, import_extra, require

STATE = ["time", "qpos", "qvel", "act", "history", "qacc_warmstart", "ctrl", "qfrc_applied"]
STATE += ["xfrc_applied", "eq_active", "mocap_pos", "mocap_quat", "userdata"]
# What MuJoCo derives from the masses. These differ by world as soon as any field does.
CONSTANTS = ["body_subtreemass", "body_invweight0", "dof_invweight0", "tendon_invweight0"]
CONSTANTS += ["actuator_acc0", "dof_length"]


class WarpPhysics:
    """CpuPhysics's methods. Here `select` gives a mask, and `start` a row for every world."""

    xp, seconds = torch, float("nan")

    def __init__(
        self, model: Any, worlds: int, device: torch.device, cfrc_ext: bool, room: dict[str, Any]
    ) -> None:
        self.mjw, self.wp = import_extra("mujoco_warp", "warp"), import_extra("warp", "warp")
        self.device, self.worlds, self.fills_cfrc_ext = device, worlds, cfrc_ext
        self.route, self.source = f"MuJoCo Warp on {device}", copy.copy(model)
        if model.opt.solver == mujoco.mjtSolver.mjSOL_PGS:
            self.source.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
            self.route += ", with the Newton solver, since Warp lacks the model's PGS"
        self.wp.init()
        self.constants: dict[Any, Tensor] = {}
        self.fields: dict[str, Tensor] = {}
        self.varied: list[str] = []
        # One stream for torch and Warp keeps their work in order. A graph cannot be captured on
        # torch's default one.
        self.stream = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            torch.cuda.set_stream(torch.cuda.Stream(device))
            self.stream = self.wp.stream_from_torch(torch.cuda.current_stream(device))
        try:
            self.put_model()
            with self.scope():
                self.data = self.mjw.make_data(self.source, nworld=worlds, **room)
        except (NotImplementedError, ValueError) as error:
            raise UserError(f"MuJoCo Warp cannot run this model ({describe(error)}).") from None
        self.mask = torch.zeros(worlds, dtype=torch.bool, device=device)
        self.shared_mask = self.wp.from_torch(self.mask)
        self.flags = self.wp.to_torch(self.data.overflow)  # a reset clears a world's
        self.all_flags = torch.zeros_like(self.flags)

    def put_model(self) -> None:
        sizes = dict.fromkeys(self.varied + CONSTANTS, self.worlds) if self.varied else {}
        with self.scope():
            self.model = self.mjw.put_model(self.source, batch_sizes=sizes)
        self.model.opt.warn_overflow = 0  # it would print from the GPU
        self.graphs: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Tensor:
        vars(self)[name] = self.fields[name] = self.wp.to_torch(getattr(self.data, name))
        return self.fields[name]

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
        """A constant, which is sent to the device once. The caller may write to its copy."""
        values = np.asarray(values)
        key = values.tobytes(), values.shape, values.dtype
        if key not in self.constants:
            dtype = torch.float32 if values.dtype.kind == "f" else None
            self.constants[key] = torch.tensor(values, dtype=dtype, device=self.device)
        return self.constants[key].clone()

    def as_array(self, values: Any) -> Any:
        return self.array(values) if isinstance(values, np.ndarray | list | tuple) else values

    def is_view(self, value: Any) -> bool:
        places = {x.untyped_storage().data_ptr() for x in self.fields.values()}
        return torch.is_tensor(value) and value.untyped_storage().data_ptr() in places

    def select(self, mask: Tensor) -> Tensor:
        return mask

    def seed(self, seeds: list[int]) -> None:
        """All numbers come from the Robot's own StepRandom."""

    def call_start(self, start: Callable[[Any], dict], _: Tensor, random: Any) -> dict[str, Any]:
        return start(random)

    def merge(self, old: Tensor | None, mask: Tensor, rows: Any) -> Tensor:
        rows = self.as_array(rows)
        if old is None:
            dtype = rows.dtype if torch.is_tensor(rows) else None
            old = torch.zeros(self.worlds, *np.shape(rows)[1:], dtype=dtype, device=self.device)
        return torch.where(mask.view(-1, *[1] * (old.ndim - 1)), rows, old)

    def vary(self, name: str, mask: Tensor, rows: Any) -> Tensor:
        if name not in self.varied:  # in the trial step
            earlier = {x: getattr(self.model, x) for x in self.varied}
            self.varied.append(name)
            self.put_model()
            vars(self.model).update(earlier)
            self.fields[name] = self.wp.to_torch(getattr(self.model, name))
        self.fields[name][:] = self.merge(self.fields[name], mask, rows)
        return self.fields[name]

    @contextmanager
    def resetting(self, mask: Tensor) -> Iterator[None]:
        # Warp computes all worlds anew, where the CPU leaves the others as their step left them.
        derived = self.fields.keys() - {*STATE, *self.varied}
        others = {name: self.fields[name].clone() for name in derived}
        self.mask.copy_(mask)
        self.run("reset", functools.partial(self.mjw.reset_data, reset=self.shared_mask))
        yield
        self.run("forward", *[self.set_constants] * bool(self.varied), self.mjw.forward)
        for name, old in others.items():
            fresh = 0.0 if name == "cfrc_ext" else self.fields[name]
            self.fields[name][:] = self.merge(old, mask, fresh)

    def set_constants(self, model: Any, data: Any) -> None:
        groups = self.mjw.SetConstGroup.FIXED | self.mjw.SetConstGroup.INERT0
        self.mjw.set_const(model, data, groups, restore=False)

    def step(self, _: Tensor, frames: int) -> Tensor:
        forces = [self.mjw.rne_postconstraint] if self.fills_cfrc_ext else []
        self.run(frames, *[self.mjw.step] * frames, *forces)
        bounded = (torch.cat([self.qpos, self.qvel], dim=1).abs() < mujoco.mjMAXVAL).all(1)
        diverged = ~bounded | (self.flags & int(self.mjw.OverflowType.BADQACC) > 0)
        self.all_flags |= self.flags * ~diverged
        return diverged

    def check_room(self) -> None:
        """Warp drops the contacts and constraints that it has no room for."""
        kinds = self.mjw.OverflowType
        harmless = kinds.ITERATIONS | kinds.LS_ITERATIONS | kinds.BADQACC
        found = kinds(int(np.bitwise_or.reduce(self.all_flags.cpu().numpy()))) & ~harmless
        require(
            not found,
            f"MuJoCo Warp ran out of room ({found.name}), so contacts were lost. Nothing was "
            f"trained on them.\nRaise the Robot's njmax (now {self.data.njmax}) or nconmax (now "
            f"{self.data.naconmax // self.worlds}), in its class or with --env-kwargs.",
        )

    def snapshot(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in STATE} | self.fields
        return {"warp": {name: x.clone() for name, x in fields.items()}}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        saved = snapshot.get("warp")
        if not saved or saved["qpos"].shape != self.qpos.shape:
            return False
        for name in saved.keys() & self.varied:
            self.fields[name].copy_(saved[name])
        if self.varied:
            self.run("constants", self.set_constants)
        for name in saved.keys() - self.varied:
            getattr(self, name).copy_(saved[name])
        return True
