"""A Robot's `data` on a CPU: MuJoCo's own batch of simulations, on a thread pool."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import DATA_FIELDS, Batch, SimulationError

from shared.errors import UserError, require

BAD_NUMBERS = slice(mujoco.mjtWarning.mjWARN_BADQPOS.value, None)  # of qpos, qvel, qacc and ctrl


class CpuPhysics:
    """Its methods take the worlds that `select` gives."""

    xp, array, as_array = np, staticmethod(np.array), staticmethod(np.asarray)

    def __init__(self, model: mujoco.MjModel, worlds: int, threads: int, cfrc_ext: bool) -> None:
        self.model, self.batch = model, Batch(model, worlds, threads, persistent=cfrc_ext)
        self.route = f"batched MuJoCo on {threads} thread{'s' * (threads > 1)}"
        self.seconds = 0.0
        self.fields: dict[str, np.ndarray] = {}  # what the task has been handed
        self.derived: dict[str, np.ndarray] = {}  # those that MuJoCo computes from the state
        self.varied: dict[str, np.ndarray] = {}  # the model's fields that differ by world
        self.scratch: Any = mujoco.MjData(model) if cfrc_ext else None
        if cfrc_ext:
            self.cfrc_ext = np.zeros((worlds, model.nbody, 6))
            self.fields["cfrc_ext"] = self.cfrc_ext

    def __getattr__(self, name: str) -> np.ndarray:
        """The batch fills a field only from when it is first asked for."""
        if name == "cfrc_ext":
            raise AttributeError("To read cfrc_ext, set reads_cfrc_ext = True in the class.")
        field = getattr(self.batch, name)
        if name in DATA_FIELDS:
            vars(self)[name] = self.fields[name] = field
            if not field.flags.writeable:
                self.derived[name] = field
                self.batch.forward()
        return field

    def is_view(self, value: Any) -> bool:
        is_array = isinstance(value, np.ndarray)
        return is_array and any(np.may_share_memory(value, x) for x in self.fields.values())

    def select(self, mask: np.ndarray) -> np.ndarray:
        return mask.nonzero()[0]

    def seed(self, seeds: list[int]) -> None:
        self.rngs = [np.random.default_rng(seed) for seed in seeds]

    def call_start(self, start: Callable[[Any], dict], ids: np.ndarray, _: Any) -> dict[str, Any]:
        """Each world draws from its own generator, as a Gymnasium environment does."""
        rngs, before = [self.rngs[i] for i in ids], self.batch.state.tobytes()
        random = SimpleNamespace(
            uniform=lambda low, high, size=None: np.array(
                [x.uniform(low, high, size) for x in rngs]
            ),
            normal=lambda size=None: np.array([x.standard_normal(size) for x in rngs]),
        )
        first = start(random)
        remedy = 'Return the rows instead, as in {"qpos": rows}.'
        require(self.batch.state.tobytes() == before, f"start must not write self.data. {remedy}")
        return first

    def merge(self, old: np.ndarray | None, ids: np.ndarray, rows: Any) -> np.ndarray:
        """A copy of `old`, or of zeros, with `rows` in those worlds."""
        if old is None:
            old = np.zeros((self.batch.nsim, *np.shape(rows)[1:]), getattr(rows, "dtype", float))
        new = old.copy()
        new[ids] = rows
        return new

    def vary(self, name: str, ids: Any, rows: Any) -> np.ndarray:
        """Give these worlds their own values of a model's field. Returns all worlds', to read."""
        if name not in self.varied:
            self.varied[name] = self.batch.expand(name)
            self.fields[name] = self.varied[name].view()
            self.fields[name].flags.writeable = False
        self.varied[name][ids] = rows
        return self.fields[name]

    @contextmanager
    def resetting(self, ids: np.ndarray) -> Iterator[None]:
        """The block writes the worlds' first state."""
        self.batch.reset(ids, stage=mujoco.mjtStage.mjSTAGE_NONE)
        if self.scratch:
            self.cfrc_ext[ids] = 0
        yield
        try:
            if self.varied:
                self.batch.set_const(ids)
        except SimulationError as error:
            hint = 'To move a lone body\'s centre of mass, give it simple="false" in the MJCF.'
            raise UserError(f"MuJoCo refuses what start gives ({error}).\n{hint}") from None
        if self.derived:
            self.batch.forward(ids)

    def step(self, ids: np.ndarray, frames: int) -> np.ndarray:
        """Returns a mask of the worlds that have diverged, which MuJoCo has then reset itself."""
        start = time.perf_counter()
        self.batch.step(ids, nstep=frames)
        # Stepping leaves cfrc_ext unfilled. A force sensor would fill it, but at the first
        # Runge-Kutta stage, where Gymnasium reads it after the last. So do as Gymnasium does.
        for i in ids if self.scratch else ():
            mujoco.mj_rnePostConstraint(self.model, self.batch.get_data(i, self.scratch))
            self.cfrc_ext[i] = self.scratch.cfrc_ext
        self.seconds += time.perf_counter() - start
        return self.batch.warning[:, BAD_NUMBERS, 1].any(axis=1)

    def check_room(self) -> None:
        """MuJoCo sizes its own buffers on a CPU."""

    def snapshot(self) -> dict[str, Any]:
        rngs = [rng.bit_generator.state for rng in self.rngs]
        read = self.derived | ({"cfrc_ext": self.cfrc_ext} if self.scratch else {})
        return {"state": self.batch.state, "rngs": rngs, "varied": self.varied, "derived": read}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        if np.shape(snapshot.get("state", ())) != self.batch.state.shape:  # another engine's layout
            return False
        for name, rows in snapshot.get("varied", {}).items():
            self.vary(name, ..., rows)
        if self.varied:
            self.batch.set_const()
        for name, rows in snapshot.get("derived", {}).items():
            field = getattr(self, name).view()
            field.flags.writeable = True
            field[:] = rows
        self.batch.state[:] = snapshot["state"]
        for rng, state in zip(self.rngs, snapshot["rngs"], strict=True):
            rng.bit_generator.state = state
        return True
