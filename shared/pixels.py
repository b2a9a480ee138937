"""What ppo_pixels.py steps: environments that show stacks of frames, and a rollout's frames."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from shared.errors import require
from shared.flags import Adjustable, Count, is_remote
from shared.make_envs import ControlFlags, make_envs, require_room
from shared.simulators.gym_envs import find_env_id
from shared.simulators.spaces import channels_first, is_image, leaves, name_of, where
from shared.vector_env import VectorEnv

Observation = dict[str, Tensor]  # "state", [N, S], and each image's stack, [N, K x C, H, W]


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


def preprocessed(args: PixelFlags) -> PixelFlags:
    """A copy with Atari's preprocessing, where that applies. envpool does its own."""
    if not args.atari or is_remote(args.env) or args.env.startswith("envpool:"):
        return args
    if not str(gym.spec(find_env_id(args.env)).entry_point).startswith("ale_py"):
        return args
    kwargs = {"frameskip": 1} | args.env_kwargs  # the wrapper skips instead
    wrappers = ["gymnasium.wrappers:AtariPreprocessing", *args.env_wrappers]
    return replace(args, env_kwargs=kwargs, env_wrappers=wrappers)


class PixelEnvs(AbstractContextManager):
    """A VectorEnv whose `obs` and `next_obs` are Observations. A new episode repeats its frame."""

    def __init__(
        self, args: PixelFlags, device: torch.device, inner: VectorEnv | None = None
    ) -> None:
        require(not args.save_demos, "Demonstrations hold states, so --save-demos takes no images.")
        self.args, self.device, self.stack = args, device, args.frame_stack
        self.inner = inner or make_envs(preprocessed(args), structured=True)
        parts = {name_of(path): x for path, x in leaves(self.inner.observation_space)}
        self.images = [name for name, space in parts.items() if is_image(space)]
        tops = {name: max(1, int(np.max(parts[name].high))) for name in self.images}
        self.gains = {name: 255 // top if args.stretch_images else 1 for name, top in tops.items()}
        try:
            require(self.images, f"{args.env} shows no uint8 image. Use algos/ppo_mujoco.py.")
            self.check_memory(sum(math.prod(parts[name].shape) for name in self.images))
        except BaseException:
            self.inner.close()
            raise
        self.start_stacks()
        self.shapes = {name: tuple(values.shape[1:]) for name, values in self.obs.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def scoring_copy(self) -> Self:
        return type(self)(self.args, self.device, self.inner.scoring_copy())

    def check_memory(self, frame_bytes: int) -> None:
        args, count = self.args, self.inner.num_envs
        frames = (args.num_steps + 4 * self.stack) * count * frame_bytes
        floats = 3 * 4 * args.minibatch_size * self.stack * frame_bytes  # with the activations
        if not self.inner.scoring:
            remedy = "Lower --num-envs, --num-steps, --minibatch-size or --frame-stack."
            require_room(frames + floats, "A rollout's frames and a minibatch", remedy, self.device)

    def latest(self, obs: Any) -> tuple[Observation, Tensor]:
        """One frame of each image, and all other parts joined as the state."""
        parts = {name: torch.as_tensor(part, device=self.device) for name, part in obs.items()}
        frames = {f"images/{name}": channels_first(parts.pop(name)) for name in self.images}
        for name in (name for name in self.images if self.gains[name] > 1):
            frames[f"images/{name}"] = frames[f"images/{name}"] * self.gains[name]
        nothing = torch.zeros(self.inner.num_envs, 0, device=self.device)
        return frames, torch.cat([nothing, *parts.values()], dim=1)

    def first_stacks(self) -> Observation:
        """What the policy would see if every episode began now."""
        frames, state = self.latest(self.inner.obs)
        return {name: x.repeat(1, self.stack, 1, 1) for name, x in frames.items()} | {
            "state": state
        }

    def start_stacks(self) -> None:
        self.fresh = torch.ones(self.inner.num_envs, dtype=torch.bool, device=self.device)
        self.obs = self.first_stacks()

    def step(self, actions: Any) -> dict[str, Any]:
        step = self.inner.step(actions)
        frames, state = self.latest(step["next_obs"])
        for name, frame in frames.items():  # it pushes the oldest out of the stack
            frames[name] = torch.cat([self.obs[name][:, frame.shape[1] :], frame], dim=1)
        self.obs = step["next_obs"] = frames | {"state": state}

        fresh = step["terminated"] | step["truncated"]
        if "valid" in step:  # a filler step was a reset
            fresh = fresh | ~step["valid"]
        self.fresh = torch.as_tensor(fresh, device=self.device)
        if not self.fresh.is_cpu or self.fresh.any():  # asking a GPU would make us wait for it
            self.obs = where(self.fresh, self.first_stacks(), self.obs)
        return step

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
