"""Demonstrations as clone.py wants them: checked against the environment, and cut into chunks."""

import hashlib
import math
import os
import re
import shutil
import tempfile
import weakref
import zlib
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from shared.errors import UserError, require, say, writing
from shared.flags import Adjustable, Count, Fraction, Movable, is_remote, same_env
from shared.formats.demo_files import Camera, Demos, read_demos, reading
from shared.make_envs import check_memory, free_bytes, require_room
from shared.pixels import CameraFlags
from shared.pretrained import known_interface
from shared.simulators.spaces import ActionMap, Interface, ObservationMap, as_seen
from shared.storage.resuming import peek

MOST_HELD_OUT = 512  # steps with images, which are all scored at every row of the logs
SLACK = 1e-3  # rounding in a file's scaling may take an action this far past its bound


@dataclass(kw_only=True)
class CloneFlags(CameraFlags):
    """The demonstrations."""

    demos: Movable[str | None] = None
    """A zarr, a Minari or LeRobot data set, a robomimic HDF5, or an npz as --save-demos writes."""
    normalization: Movable[str | None] = None
    """The ranges an npz was scaled by, or none. Default: in it, or normalization.npz beside it."""
    obs_keys: list[str] = field(default_factory=list)
    """The states and cameras, each as KEY or NAME=KEY. Default: the environment's, or the usual."""
    mask: str | None = None
    """Use only the episodes in this mask of a robomimic file, such as train or 20_percent."""
    holdout: Fraction = 0.03
    """The share of episodes, rounded down, that is not trained on but gives the held-out loss."""
    env: str | None = None  # type: ignore[assignment]
    """The environment, for its action bounds and for --eval. Default: the one the file names."""
    threads: Adjustable[Count | None] = None
    """PyTorch's CPU threads. Default: one, or with cameras all cores."""

    # Not flags here: the script declares these itself, and plumbing reads them too.
    horizon = 1
    policy = "flow"

    def has_cameras(self) -> bool:
        """Whether the clone in --run-dir has."""
        return bool(known_interface(self).cameras)


def is_local(env: str | None) -> bool:
    return bool(env) and not is_remote(env)


def maker_of(name: Any) -> str:
    """What makes an id that is registered already, or nothing. This imports no module."""
    with suppress(UserError, ImportError):
        from shared.simulators.gym_envs import find_env_id, gym

        if isinstance(name, str) and ":" not in name:
            return str(gym.spec(find_env_id(name)).entry_point)
    return ""


def is_plain(key: str, value: Any) -> bool:
    """Whether an option holds only numbers and words, none of which names a file or code."""
    if isinstance(value, dict):
        return all(is_plain(name, x) for name, x in value.items())
    if isinstance(value, list):
        return all(is_plain(key, x) for x in value)
    if not isinstance(value, str):
        return True
    names_a_place = re.search(r"(?i)((?<!pro)file|filename|path|dir|folder|root|module)s?$", key)
    return bool(re.fullmatch(r"[\w -]*", value)) and not (names_a_place or os.path.exists(value))


def recorded_env(args: CloneFlags, demos: Demos) -> tuple[str | None, dict[str, Any]]:
    """--env and --env-kwargs, completed by what the file says.

    A file is data: it may name an id that is registered already, and never a module.
    """
    if args.resume:  # its config.json has them completed
        return args.env, args.env_kwargs
    env = args.env or demos.env
    require(
        args.env or not env or maker_of(env),
        f"{args.demos} was recorded in {env!s:.80}, which cannot be found among the registered "
        "ids.\nName the environment with --env.",
    )
    if not is_local(env):
        return env, args.env_kwargs
    from shared.simulators.gym_envs import creator_of, find_env_id

    env_id, recorded = find_env_id(str(env)), f"{args.demos} was recorded in {demos.env!s:.80}"
    is_same = same_env(env, demos.env) or same_env(env_id, demos.env)
    if not is_same and maker_of(demos.env):
        both_stock = all(maker_of(name).startswith("gymnasium.") for name in (env_id, demos.env))
        require(not both_stock, f"{recorded}, not {env}. Drop --env.")
        names_a_class = env_id == str(env).replace(":", ".")  # two ids may share one, and differ
        is_same = names_a_class and creator_of(str(env)) is creator_of(str(demos.env))
    if demos.env and demos.env not in (env, env_id):
        options = "" if is_same else ", without the recording's options and time limit"
        say(f"{recorded}, and is cloned for {env_id}{options}")
    if not is_same:
        return env, args.env_kwargs
    for key in demos.env_kwargs.keys() - args.env_kwargs.keys():
        require(
            is_plain(key, demos.env_kwargs[key]),
            f"{args.demos} has the option {key}={demos.env_kwargs[key]!r:.80}, and may give only "
            f"numbers and words, no path. Give it yourself: --env-kwargs {key}=VALUE",
        )
    limit = {"max_episode_steps": demos.interface.time_limit} if demos.interface.time_limit else {}
    return env, limit | demos.env_kwargs | args.env_kwargs


def open_env(name: Any, kwargs: dict[str, Any], wrappers: list[str]) -> Any:
    from shared.simulators.gym_envs import Recipe  # a client's trainer needs no Gymnasium

    return Recipe(name, kwargs, wrappers).make()


def shown_by(env: Any, name: Any, demos: Demos) -> Interface:
    """To a clone of these demonstrations."""
    from shared.simulators.gym_envs import interface_of

    observe = ObservationMap(env.observation_space, structured=bool(demos.cameras))
    return interface_of(env, name, observe, env.action_space).seen_by(demos.interface)


def dict_keys(env: Any) -> list[str]:
    """Of a Dict observation, in the order in which they are flattened."""
    return list(getattr(ObservationMap(env.observation_space).space, "keys", list)())


def digest(demos: Demos) -> str:
    content = b"".join(x.tobytes() for x in (demos.obs, demos.actions, demos.lengths))
    return hashlib.sha256(content).hexdigest()


def in_order(demos: Demos, parts: dict[str, int]) -> Demos:
    order = demos.interface.columns(Interface(observation=parts))
    if order is None or parts != demos.interface.observation:
        return demos
    interface = replace(demos.interface, observation=parts)
    return replace(demos, obs=demos.obs.take(order, axis=1), interface=interface)


def ordered(demos: Demos, wanted: dict[str, int], args: CloneFlags) -> Demos:
    """With its parts in the order wanted, unless a resumed clone began with another."""
    if began := args.resume and peek(str(args.run_dir), "demos").get("digest"):
        own = demos.interface.observation
        for parts in (own, dict(sorted(own.items()))):
            if digest(other := in_order(demos, parts)) == began:
                return other
    return in_order(demos, wanted)


def with_drawn(demos: Demos, draw: Any) -> Demos:
    """With the images that a task draws from the recorded states."""
    blocks = np.array_split(demos.obs, math.ceil(len(demos.obs) / 256))
    for name, first in draw(demos.obs[:1]).items():
        drawn = map(itemgetter(name), map(draw, blocks))
        demos.cameras[name] = Camera((len(demos.obs), *first.shape[1:]), drawn)
        demos.interface.cameras[name] = list(first.shape[1:])
    return demos


def scaled(demos: Demos, space: ActionMap, args: CloneFlags) -> np.ndarray:
    """The actions as a policy would choose them in that space."""
    actions, width = demos.actions, 1 if space.discrete else space.size
    require(not space.choices, "MultiDiscrete and MultiBinary actions cannot be cloned.")
    sizes = f"have {actions.shape[1]} values, and should have {width}"
    require(actions.shape[1] == width, f"The actions in {args.demos} {sizes}.")
    if space.discrete:
        choices = actions[:, 0] - space.start
        nearest = choices.round().clip(0, space.size - 1)
        wrong = np.abs(choices - nearest) > SLACK
        require(not wrong.any(), f"{args.demos}: the action in row {wrong.argmax()} is no choice.")
        return nearest.astype(np.int64)
    # The environment clips, so an action past a bound did what the bound does. That holds only
    # if it is in the environment's units, as it is in a file that states the bounds.
    clipped = actions.clip(space.low, space.high)
    far = (np.abs(clipped - actions) > 2 * space.radius + SLACK).any(axis=1)
    require(
        not far.any() or demos.interface.actions or args.resume,
        f"{args.demos}: the action in row {far.argmax()} is past a bound by more than its whole "
        "range.\nConvert the actions to the environment's units, or clip them.",
    )
    if share := (np.abs(clipped - actions) > SLACK).mean():
        say(f"{share:.1%} of the action values are clipped to their bounds")
    actions = (clipped - space.centre) / np.where(space.radius > 0, space.radius, 1)
    require(
        args.policy != "diffusion" or np.abs(actions).max() <= 1 + SLACK,
        "A diffusion policy needs action bounds, which the environment lacks. Clone a flow.",
    )
    return actions


class Images:
    """A camera's images as the policy sees them, decoded once into a temporary file.

    They need not fit in memory, where the operating system keeps as many as it has room for.
    """

    def __init__(self, name: str, camera: Camera, args: CloneFlags) -> None:
        steps, *shape = camera.shape
        self.shape = tuple(as_seen(torch.zeros(1, *shape), args.image_size).shape[1:])  # C, H, W
        folder, size = Path(tempfile.gettempdir()), steps * math.prod(self.shape)
        require(
            size < (free := shutil.disk_usage(folder).free),
            f"The images of {name} take {size / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} "
            "free.\nSet TMPDIR to a folder on a larger disk, or lower --image-size.",
        )
        self.file, self.checksum = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        bar = tqdm(desc=f"Reading {name!r}", total=steps, unit=" images", delay=1, mininterval=1)
        with bar, reading(args.demos):
            for block in camera.blocks:
                require(list(block.shape[1:]) == shape, f"The images of {name} differ in size.")
                seen = as_seen(torch.from_numpy(block), args.image_size)
                content = seen.movedim(1, -1).contiguous().numpy()
                with writing(folder):
                    content.tofile(self.file)
                self.checksum = zlib.crc32(content, self.checksum)
                bar.update(len(block))

    def __getitem__(self, rows: list[int]) -> Tensor:
        """[B, C, H, W], with a pixel's channels side by side in memory."""
        images = np.empty((len(rows), *self.shape[1:], self.shape[0]), np.uint8)
        for row, image in zip(rows, images, strict=True):
            self.file.seek(row * image.size)
            self.file.readinto(image.data)
        return torch.from_numpy(images).movedim(-1, 1)


class Demonstrations:
    """`raw_obs` is [L, O]. `action` is [L, H, A] in the policy's units, or [L, 1] if discrete.

    `executed`, [L, H], is false where a chunk reaches past the end of its episode.
    `columns` are those to train on, and `held_out` the same for the episodes of --holdout.
    `env` and `env_kwargs` are the flags', completed by what the file says.

    With `cameras`, the `raw_obs` of `held_out` and of a minibatch is an Observation with these
    `shapes`, as PixelEnvs gives it. That of `columns` is the state.
    """

    def __init__(self, args: CloneFlags, device: torch.device) -> None:
        require(args.demos, "Name a file of demonstrations with --demos.")
        require(args.holdout < 1, "--holdout 1 would leave nothing to train on.")
        with ExitStack() as files:
            files.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)  # its idle threads spin, on the cores that decode the videos
            demos = self.read(args, files)
            self.env, self.env_kwargs = recorded_env(args, demos)
            demos, actions = (self.fit_env if is_local(self.env) else self.fit_none)(demos, args)
            self.cameras = {f"images/{k}": Images(k, x, args) for k, x in demos.cameras.items()}
        self.shapes = {name: images.shape for name, images in self.cameras.items()}
        self.shapes["state"] = demos.obs.shape[1:]
        self.obs_size = demos.obs.shape[1]
        check_memory(args, self.obs_size, self.action_size)
        require_room(24 * actions.size * args.horizon, "The chunks", "Lower --horizon.")

        last = np.repeat(demos.lengths.cumsum() - 1, demos.lengths)[:, None]
        ahead = np.arange(len(actions))[:, None] + np.arange(args.horizon)
        dtype = torch.int64 if self.discrete else torch.float32
        self.columns = {
            "raw_obs": torch.tensor(demos.obs, dtype=torch.float32, device=device),
            "action": torch.tensor(actions[np.minimum(ahead, last)], dtype=dtype, device=device),
            "executed": torch.tensor(ahead <= last, device=device),
        }
        # Whole episodes, since a step's neighbours would give its action away.
        rank = np.random.default_rng(0).permutation(len(demos.lengths))
        is_held = torch.tensor(np.repeat(rank < int(args.holdout * len(rank)), demos.lengths))
        self.rows, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)  # of the file
        held = held[:: len(held) // MOST_HELD_OUT + 1] if self.cameras else held
        self.held_out = self.with_images({k: x[held] for k, x in self.columns.items()}, held)
        self.columns = {name: x[~is_held] for name, x in self.columns.items()}
        say(
            f"{args.demos}: {len(demos.lengths):,} episodes, {len(actions):,} steps, "
            f"{self.obs_size} observation and {demos.actions.shape[1]} action values"
        )
        for name, (channels, height, width) in ((k, x.shape) for k, x in self.cameras.items()):
            say(f"The policy sees {name} as {height} x {width} x {channels}")

    @staticmethod
    def read(args: CloneFlags, files: ExitStack) -> Demos:
        name, keys, room = str(args.demos), [], free_bytes()
        if is_local(args.env):
            with open_env(args.env, args.env_kwargs, args.env_wrappers) as env:
                keys = dict_keys(env)
        demos = read_demos(name, args.normalization, args.obs_keys, keys, args.mask, room, files)
        require(
            "NormalizeObservation" not in str(demos.interface.wrappers),
            f"{name} was recorded under NormalizeObservation, whose statistics moved and were not "
            "kept.\nRecord it again without that wrapper: a clone normalises by itself.",
        )
        return demos

    def fit_none(self, demos: Demos, args: CloneFlags) -> tuple[Demos, np.ndarray]:
        """The clone keeps the file's interface, for the environment that it will meet later."""
        demos = ordered(demos, demos.interface.observation, args)
        self.interface, self.digest = replace(demos.interface, name=None), digest(demos)
        self.action_size, self.discrete = demos.actions.shape[1], False
        stated, actions = self.interface.actions, demos.actions
        require(
            "choices" not in stated,
            f"The actions in {args.demos} are discrete. Name the environment with --env.",
        )
        if stated in ("", f"{self.action_size} in [-1, 1]") and np.abs(actions).max() <= 1 + SLACK:
            return demos, actions
        say("With no environment here to give bounds, the actions are scaled by their own range")
        low, high = actions.min(axis=0), actions.max(axis=0)
        self.interface.action_range = [low.tolist(), high.tolist()]
        return demos, (2 * actions - low - high) / np.where(high > low, high - low, 1)

    def fit_env(self, demos: Demos, args: CloneFlags) -> tuple[Demos, np.ndarray]:
        """The clone keeps the environment's interface, which the file must fit."""
        with open_env(self.env, self.env_kwargs, args.env_wrappers) as env:
            task, space = env.unwrapped, ActionMap.of(env.action_space)
            if hasattr(task, "draw_demos") and not demos.cameras:
                demos = with_drawn(demos, task.draw_demos)
            self.interface = shown_by(env, self.env, demos)
            self.interface.version = self.interface.version or demos.interface.version
            demos = ordered(demos, self.interface.observation, args)
            if demos.interface.observation == self.interface.observation:  # in whichever order
                self.interface.observation = demos.interface.observation
            self.digest = digest(demos)
            # A task may observe and act otherwise than its data does.
            if convert := getattr(task, "convert_demos", None):
                demos.obs, demos.actions = convert(demos.obs, demos.actions, demos.lengths)
                demos.interface = Interface(cameras=demos.interface.cameras)
                demos.interface.observation = {"obs": demos.obs.shape[1]}
        # Parts with other names, or with parts of their own, are matched by their place.
        keys = list(demos.interface.observation)
        images = ObservationMap(env.observation_space, structured=bool(demos.cameras)).cameras
        wanted = [key for key in dict_keys(env) if key not in {x.split("/")[0] for x in images}]
        named = [key.partition("=")[0] for key in args.obs_keys]
        named = [key for key in named if key not in demos.cameras]
        is_chosen = (
            keys and keys in (named, wanted) and set(keys) != set(self.interface.observation)
        )
        in_place = all(x == y or x not in wanted for x, y in zip(keys, wanted, strict=False))
        ours, theirs = (list(x.observation.values()) for x in (demos.interface, self.interface))
        if is_chosen and in_place and (ours == theirs or len(ours) != len(theirs)):
            demos.interface.observation = {"obs": demos.obs.shape[1]}
        why = "" if args.resume else demos.interface.difference(self.interface, same_task=False)
        require(
            not why,
            f"{args.demos} does not fit {self.env}: {why}.\nCheck --env-kwargs, --env-wrappers and "
            "--obs-keys, or name a function in --env that makes it as it was recorded.",
        )
        self.action_size, self.discrete = space.size, space.discrete
        return demos, scaled(demos, space, args)

    def with_images(self, batch: dict[str, Any], rows: np.ndarray) -> dict[str, Any]:
        state = batch["raw_obs"]
        images = {name: x[rows.tolist()].to(state.device) for name, x in self.cameras.items()}
        return batch | {"raw_obs": images | {"state": state}} if images else batch

    def draw(self, size: int) -> dict[str, Any]:
        """A minibatch, drawn with replacement."""
        device = "cpu" if self.cameras else self.columns["raw_obs"].device
        index = torch.randint(len(self.rows), (size,), device=device)
        minibatch = {name: values[index] for name, values in self.columns.items()}
        return self.with_images(minibatch, self.rows[index.numpy()]) if self.cameras else minibatch

    def state_dict(self) -> dict[str, Any]:
        checksums = [images.checksum for images in self.cameras.values()]
        return vars(self.interface) | {"digest": self.digest, "checksums": checksums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_same = state.get("checksums", []) == self.state_dict()["checksums"]
        is_same &= state["digest"] == self.digest
        require(is_same, "--demos holds other data than the run began with.")
        why = Interface.stored(state).difference(self.interface)
        require(not why, f"The clone no longer fits its environment: {why}.\nStart a new run.")
