"""A Robot's `data` on a CPU: MuJoCo's own batch of simulations, on a thread pool."""

import time
from types import SimpleNamespace
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch


class CpuPhysics:
    """Its methods take the worlds that `select` gives."""

    xp, array = np, staticmethod(np.array)

    def __init__(self, model: mujoco.MjModel, worlds: int, threads: int, cfrc_ext: bool) -> None:
        self.model, self.batch = model, Batch(model, worlds, threads, persistent=cfrc_ext)
        self.qpos, self.qvel, self.ctrl = self.batch.qpos, self.batch.qvel, self.batch.ctrl
        self.route = f"batched MuJoCo on {threads} thread{'s' * (threads > 1)}"
        self.seconds, self.reads_derived = 0.0, False
        self.scratch: Any = mujoco.MjData(model) if cfrc_ext else None
        if cfrc_ext:
            self.cfrc_ext = np.zeros((worlds, model.nbody, 6))

    def __getattr__(self, name: str) -> np.ndarray:
        """The batch fills a field only from when it is first asked for."""
        if name == "cfrc_ext":
            raise AttributeError("To read cfrc_ext, set reads_cfrc_ext = True in the class.")
        vars(self)[name] = field = getattr(self.batch, name)
        self.reads_derived = True
        self.batch.forward()
        return field

    def select(self, mask: np.ndarray) -> np.ndarray:
        return mask.nonzero()[0]

    def seed(self, seeds: list[int]) -> None:
        self.rngs = [np.random.default_rng(seed) for seed in seeds]

    def random(self, ids: np.ndarray) -> Any:
        """Each world draws from its own generator, as a Gymnasium environment does."""
        rngs = [self.rngs[i] for i in ids]
        return SimpleNamespace(
            uniform=lambda low, high, size=None: np.array(
                [x.uniform(low, high, size) for x in rngs]
            ),
            normal=lambda size=None: np.array([x.standard_normal(size) for x in rngs]),
        )

    def merge(self, old: np.ndarray | None, ids: np.ndarray, rows: Any) -> np.ndarray:
        """A copy of `old`, or of zeros, with `rows` in those worlds."""
        new = np.zeros((len(self.qpos), *np.shape(rows)[1:])) if old is None else old.copy()
        new[ids] = rows
        return new

    def reset(self, ids: np.ndarray) -> None:
        self.batch.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE)
        if self.scratch:
            self.cfrc_ext[ids] = 0

    def forward(self, ids: np.ndarray) -> None:
        if self.reads_derived:
            self.batch.forward(ids)

    def step(self, ids: np.ndarray, frames: int) -> None:
        start = time.perf_counter()
        self.batch.step(ids, nstep=frames)
        # Stepping leaves cfrc_ext unfilled. A force sensor would fill it, but at the first
        # Runge-Kutta stage, where Gymnasium reads it after the last. So do as Gymnasium does.
        for i in ids if self.scratch else ():
            mujoco.mj_rnePostConstraint(self.model, self.batch.get_data(i, self.scratch))
            self.cfrc_ext[i] = self.scratch.cfrc_ext
        self.seconds += time.perf_counter() - start

    def snapshot(self) -> dict[str, Any]:
        rngs = [rng.bit_generator.state for rng in self.rngs]
        return {"state": self.batch.state.tolist(), "rngs": rngs}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        if np.shape(snapshot.get("state", ())) != self.batch.state.shape:  # another engine's layout
            return False
        self.batch.state[:] = snapshot["state"]
        for rng, state in zip(self.rngs, snapshot["rngs"], strict=True):
            rng.bit_generator.state = state
        return True
