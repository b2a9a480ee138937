"""What a script with cameras steps: environments that show images, and a rollout's frames."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from shared.errors import require, say
from shared.flags import Adjustable, Count, is_remote
from shared.make_envs import ControlFlags, RecordingFlags, make_envs, require_room
from shared.pretrained import known_interface
from shared.run import Run, RunPart
from shared.simulators.spaces import as_seen, leaves, name_of, where

Observation = dict[str, Tensor]  # "state", [N, S], and each image's stack, [N, K x C, H, W]


@dataclass(kw_only=True)
class CameraFlags(RecordingFlags):
    """Cameras."""

    threads: Adjustable[Count | None] = None
    image_size: Count = 128
    """An image with a longer side is shrunk by a whole factor, until none is over this."""

    frame_stack, stretch_images = 1, False  # flags only in PixelFlags
    minibatch_size = 1  # not a flag here: the script declares it, and plumbing reads it too


@dataclass(kw_only=True)
class PixelFlags(ControlFlags):
    """Images."""

    env: str = "ale_py:ALE/Pong-v5"
    """A Gymnasium id, module:Id or module:Class. Its observation must hold a uint8 image."""
    frame_stack: Count = 4
    """Latest frames of each image that the policy sees."""
    atari: bool = True
    """Preprocess an Atari game as usual: no-op starts, 4 frames a step, grey, 84 x 84."""
    stretch_images: bool = True
    """Stretch an image whose space ends below 255, such as a one-hot board, over 0 to 255."""
    threads: Adjustable[Count | None] = None

    minibatch_size = 1  # not a flag here: the script declares it, and plumbing reads it too
    image_size = None  # a flag only in CameraFlags


def preprocessed(args: PixelFlags) -> PixelFlags:
    """A copy with Atari's preprocessing, where that applies. envpool does its own."""
    if not args.atari or is_remote(args.env) or args.env.startswith("envpool:"):
        return args
    from shared.simulators.gym_envs import find_env_id, gym  # a client's trainer needs none

    if not str(gym.spec(find_env_id(args.env)).entry_point).startswith("ale_py"):
        return args
    kwargs = {"frameskip": 1} | args.env_kwargs  # the wrapper skips instead
    wrappers = ["gymnasium.wrappers:AtariPreprocessing", *args.env_wrappers]
    return replace(args, env_kwargs=kwargs, env_wrappers=wrappers)


class PixelEnvs(RunPart, AbstractContextManager):
    """A VectorEnv whose `obs` and `next_obs` are Observations. A new episode repeats its frame.

    A stored policy is shown the cameras and states that it knows, in its order, and no others.
    `fresh` marks the rows of `obs` that are not the last step's `next_obs`.
    """

    def __init__(
        self,
        args: PixelFlags | CameraFlags,
        device: torch.device,
        inner: Any = None,
        continuous: bool = False,
    ) -> None:
        require(not args.save_demos, "--save-demos records states, and takes no images.")
        self.args, self.device, self.stack = args, device, args.frame_stack
        self.image_size, self.is_remote = args.image_size, is_remote(args.env)
        local = isinstance(args, PixelFlags)  # losing a client would break its stacks of frames
        flags = preprocessed(args) if isinstance(args, PixelFlags) else args
        self.inner: Any = inner or make_envs(flags, continuous, local, pixels=True)
        try:
            self.choose_parts()
            self.start_stacks()
            self.shapes = {name: tuple(values.shape[1:]) for name, values in self.obs.items()}
            self.check_memory(sum(x[0].numel() for x in self.obs.values()) // self.stack)
        except BaseException:
            self.inner.close()
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def choose_parts(self) -> None:
        own = self.inner.interface
        if self.is_remote:
            sent = {k: x for k, x in self.inner.seen.items() if k.startswith("images/")}
            own = replace(own, cameras={k.partition("/")[2]: x.shape[1:] for k, x in sent.items()})
        remedy = "A client's must be [height, width, channels]." if self.is_remote else ""
        remedy = remedy or "For states, use algos/ppo_mujoco.py or dppo.py."
        require(own.cameras, f"{self.name} shows no uint8 image. {remedy}")
        self.inner.interface = chosen = own.seen_by(known_interface(self.args))
        self.images, self.states = list(chosen.cameras), list(chosen.observation)
        self.columns = own.columns(chosen) if chosen.observation else []  # of a client's states
        if left := [x for x in own.cameras | own.observation if x not in self.images + self.states]:
            say(f"Left out of the observation, as in cloning: {', '.join(left)}")
        self.gains = dict.fromkeys(self.images, 1)
        for path, space in leaves(self.observation_space) if self.args.stretch_images else ():
            if name_of(path) in self.gains:
                self.gains[name_of(path)] = 255 // max(1, int(np.max(space.high)))

    def scoring_copy(self) -> Self:
        return type(self)(self.args, self.device, self.inner.scoring_copy())

    def check_memory(self, frame_bytes: int) -> None:
        args, count = self.args, self.inner.num_envs
        frames = (args.num_steps + 4 * self.stack) * count * frame_bytes
        floats = 3 * 4 * args.minibatch_size * self.stack * frame_bytes  # with the activations
        if not self.inner.scoring:
            remedy = "Lower --num-envs, --num-steps, --minibatch-size or --frame-stack."
            require_room(frames + floats, "A rollout's frames and a minibatch", remedy, self.device)

    def parts(self, reached: Any = None) -> tuple[Observation, Tensor]:
        """The images and the state, of what to act on or else of what a step has `reached`."""
        if self.is_remote:
            shown = self.inner.seen if reached is None else self.inner.reached
            images = {name: shown[f"images/{name}"] for name in self.images}
            states = [shown["obs"] if self.columns is None else shown["obs"][:, self.columns]]
        else:
            shown = self.simulator.drawn(self.inner.obs if reached is None else reached)
            images = {name: shown[name] for name in self.images}
            states = [torch.zeros(self.num_envs, 0), *(shown[name] for name in self.states)]
        state = torch.cat([torch.as_tensor(x, device=self.device) for x in states], dim=1)
        return {name: torch.as_tensor(x, device=self.device) for name, x in images.items()}, state

    def stacks(self, reached: Any = None) -> Observation:
        """What the policy sees after a step has `reached` that, or if every episode began now."""
        (images, state), stacks = self.parts(reached), {}
        for name, image in images.items():
            frame, key = as_seen(image, self.image_size), f"images/{name}"
            frame = frame * self.gains[name] if self.gains[name] > 1 else frame
            if self.stack == 1:
                stacks[key] = frame
            elif reached is None:
                stacks[key] = frame.repeat(1, self.stack, 1, 1)
            else:  # it pushes the oldest out
                stacks[key] = torch.cat([self.obs[key][:, frame.shape[1] :], frame], dim=1)
        return stacks | {"state": state}

    def start_stacks(self) -> None:
        self.fresh = torch.ones(self.inner.num_envs, dtype=torch.bool, device=self.device)
        self.obs = self.stacks()

    def step(self, actions: Any) -> dict[str, Any]:
        return self.with_images(self.inner.step(actions))

    def step_chunk(self, chunks: Any) -> dict[str, Any]:
        """As VectorEnv.step_chunk. Only the images at the chunk's end are seen."""
        return self.with_images(self.inner.step_chunk(chunks))

    def with_images(self, step: dict[str, Any]) -> dict[str, Any]:
        self.obs = step["next_obs"] = self.stacks(step["next_obs"])
        fresh = step["terminated"] | step["truncated"]
        if "valid" in step:  # a filler step was a reset, and a client may have been replaced
            fresh = fresh | ~step["valid"] | self.inner.first
        self.fresh = torch.as_tensor(fresh, device=self.device)
        if not self.fresh.is_cpu or self.fresh.any():  # asking a GPU would make us wait for it
            first = self.stacks()
            self.obs = first if self.stack == 1 else where(self.fresh, first, self.obs)
        return step

    def attach(self, run: Run) -> None:
        if self.is_remote:
            self.inner.attach(run)

    def end_iteration(self) -> dict[str, int]:
        return self.inner.end_iteration() if self.is_remote else {}

    def restart(self) -> None:
        self.inner.restart()
        self.start_stacks()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state)
        self.start_stacks()

    def __exit__(self, *_: object) -> None:
        self.inner.close()


class Frames:
    """A rollout's frames, each stored once, as bytes. A stack is K row numbers into them."""

    def __init__(self, envs: PixelEnvs, num_steps: int) -> None:
        self.envs, self.used, stack, count = envs, 0, envs.stack, envs.num_envs
        self.stores = {
            name: x.new_empty((num_steps + stack) * count, x.shape[1] // stack, *x.shape[2:])
            for name, x in envs.obs.items()
            if name != "state"
        }
        self.rows = [self.keep(k) for k in range(stack - 1)]  # frames from before this rollout

    def keep(self, k: int) -> Tensor:
        """Store the k-th frame of each present stack. Returns their rows."""
        start, self.used = self.used, self.used + self.envs.num_envs
        for name, store in self.stores.items():
            if self.used > len(store):  # a simulator's filler steps make a rollout longer
                more = max(len(store) // 8, self.envs.num_envs)
                self.stores[name] = store = torch.cat([store, store[:more]])
            store[start : self.used] = self.envs.obs[name].chunk(self.envs.stack, dim=1)[k]
        return torch.arange(start, self.used, device=self.envs.device)

    def add(self) -> Tensor:
        """Keep what the environments show now. Returns its stacks' rows, [N, K]."""
        newest = self.keep(self.envs.stack - 1)
        stack = [*(torch.where(self.envs.fresh, newest, row) for row in self.rows), newest]
        self.rows = stack[1:]
        return torch.stack(stack, dim=1)

    def __getitem__(self, rows: Tensor) -> Observation:
        """[B, K] -> each image's stacks, [B, K x C, H, W]"""
        return {name: store[rows].flatten(1, 2) for name, store in self.stores.items()}
