"""Between an environment's spaces and what a policy wants: flat observations, actions in [-1, 1].

All of it takes NumPy arrays or torch tensors. Torch is never imported, since an env client may lack
it, and Gymnasium only where it is used, since the trainer that the client serves may lack that.
"""

import copy
import json
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from shared.errors import UserError, require

Path = tuple[str | int, ...]  # the keys that lead to a part of a nested observation
MOST_FLAT_PIXELS = 1024  # values in an image that a script for states still flattens


def library(values: Any) -> Any:
    """The module numpy or torch, whichever fits."""
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def as_dtype(values: Any, dtype: Any) -> Any:
    if isinstance(values, np.ndarray):
        return values.astype(dtype, copy=False)
    return values.to(getattr(library(values), np.dtype(dtype).name))


def on_device(values: Any, device: Any) -> Any:
    """A tensor on that device, or if it is None a NumPy array."""
    if device is None:
        return values if isinstance(values, np.ndarray) else values.cpu().numpy()
    return sys.modules["torch"].as_tensor(values, device=device)


def each(function: Callable[..., Any], *batches: Any) -> Any:
    """Apply a function of arrays to batches that may be dicts of arrays, name by name."""
    if isinstance(batches[0], dict):
        return {name: function(*(batch[name] for batch in batches)) for name in batches[0]}
    return function(*batches)


def where(rows: Any, chosen: Any, other: Any) -> Any:
    """Those rows of one batch, and the rest of the other."""
    pick = library(rows).where
    return each(lambda a, b: pick(rows.reshape(-1, *[1] * (b.ndim - 1)), a, b), chosen, other)


# ---- Observations ----


def leaves(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The parts of a space that are no Dict or Tuple, in the order in which they are flattened."""
    inner = getattr(space, "spaces", None)
    if not isinstance(inner, dict | tuple):
        yield path, space
        return
    for key, part in inner.items() if isinstance(inner, dict) else enumerate(inner):
        yield from leaves(part, (*path, key))


def part_of(obs: Any, path: Path) -> Any:
    return part_of(obs[path[0]], path[1:]) if path else obs


def name_of(path: Path) -> str:
    return "/".join(map(str, path)) or "obs"


def policy_group(names: Any) -> str | None:
    """Of a Dict observation's keys. Its other groups hold what a real robot could not sense."""
    return next((name for name in ("policy", "actor") if name in names), None)


def as_declared(values: Any, space: Any, path: Path) -> np.ndarray:
    """A copy, in the space's type. Numbers that a type of integers would change are refused."""
    copied = np.array(values, space.dtype)
    if copied.dtype.kind != "f" and getattr(values, "dtype", None) != copied.dtype:
        require(
            (copied == values).all(),
            f"The observation space declares {name_of(path)} as {space.dtype}, which cannot hold "
            "the values that the environment gives. Declare it as float32.",
        )
    return copied


def is_image(space: Any) -> bool:
    return space.dtype == np.uint8 and len(space.shape) in (2, 3, 4)


def one_hot(values: Any, counts: Any, starts: Any) -> Any:
    """Of a Discrete or MultiDiscrete space: [N, parts] -> [N, options of all parts]"""
    counts, starts = np.ravel(counts).astype(int), np.ravel(starts).astype(int)
    if (xp := library(values)) is np:
        hot = np.zeros((len(values), counts.sum()), np.float32)
        hot[np.arange(len(values))[:, None], values - starts + counts.cumsum() - counts] = 1
        return hot
    parts = zip(values.T, starts.tolist(), counts.tolist(), strict=True)
    return xp.cat([xp.nn.functional.one_hot(x - start, n) for x, start, n in parts], 1).float()


def channels_first(images: Any) -> Any:
    """[N, H, W], [N, H, W, C], [N, C, H, W] or a stack of either -> [N, channels, H, W]"""
    if images.ndim == 3:
        return images[:, None]
    if images.shape[-1] <= min(images.shape[-3:-1]):
        images = images.movedim(-1, -3)
    return images.flatten(1, -3)


def as_seen(images: Any, most: int | None) -> Any:
    """Channels first, and averaged over the least squares that leave no side over `most` pixels."""
    images = channels_first(images)
    square = math.ceil(max(images.shape[2:]) / most) if most else 1
    if square == 1:
        return images
    height, width = (side - side % square for side in images.shape[2:])
    # Four times as quick as avg_pool2d, which would need the whole image as floats.
    rows: Any = sum(images[:, :, i:height:square].float() for i in range(square))
    sums: Any = sum(rows[..., i:width:square] for i in range(square))
    return (sums / square**2).round().to(images.dtype)


class ObservationMap:
    """Makes a batch of observations one float32 array. Discrete parts become one-hot.

    If `structured`, it gives a dict instead, where a part is named as in "cameras/wrist", or "obs"
    if it is the whole. An image keeps its shape and its bytes. Either way, text is left out.

    Of a Dict with a policy group it reads that alone, unless told to read `all_groups`. With
    `critic`, a flat observation then ends in `critic_size` further columns: the group of that name.
    """

    def __init__(
        self, space: Any, structured: bool = False, critic: bool = False, all_groups: bool = False
    ) -> None:
        from gymnasium import spaces

        numeric = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        group = isinstance(space, spaces.Dict) and not all_groups and policy_group(space.spaces)
        self.space = spaces.Dict({group: space[group]}) if group else space
        self.structured, shown = structured, dict(leaves(self.space))
        self.parts: dict[Path, Any] = {k: x for k, x in shown.items() if isinstance(x, numeric)}
        others = {path: type(x).__name__ for path, x in shown.items() if path not in self.parts}
        require(
            self.parts,
            f"Observation space {', '.join(others.values())} is not supported.\n"
            "Wrap the environment to give Box, Discrete, MultiDiscrete or MultiBinary parts.",
        )
        self.left_out = [f"{name_of(path)} ({kind})" for path, kind in others.items()]
        self.sizes = {name_of(path): spaces.flatdim(x) for path, x in self.parts.items()}
        self.size = sum(self.sizes.values())
        images = [(path, x) for path, x in self.parts.items() if structured and is_image(x)]
        self.cameras = {name_of(path): list(x.shape) for path, x in images}
        if group and critic and "critic" in space.spaces:
            privileged = leaves(space["critic"], ("critic",))
            self.parts |= {path: x for path, x in privileged if isinstance(x, numeric)}
        read = {path[0] for path in self.parts} if group else None
        self.left_out += [f"{x} (not the policy's)" for x in space if x not in read] if read else []
        self.critic_size = sum(map(spaces.flatdim, self.parts.values())) - self.size

    def __call__(self, batch: dict[Path, Any]) -> Any:
        """`batch` has an [N, ...] array for each of `parts`."""
        if not self.structured:
            return self.flatten(batch)
        named = {}
        for path, space in self.parts.items():
            name, shape = name_of(path), tuple(batch[path].shape[1:])
            if not is_image(space):
                named[name] = self.flatten({path: batch[path]})
            elif shape == space.shape:
                named[name] = as_dtype(batch[path], np.uint8)
            else:
                raise UserError(f"The image {name} is {shape}, but its space says {space.shape}.")
        return named

    def flatten(self, batch: dict[Path, Any]) -> Any:
        columns = []
        for path, values in batch.items():
            values, space = values.reshape(len(values), -1), self.parts[path]
            if hasattr(space, "start"):  # Discrete or MultiDiscrete
                counts = space.nvec if space.shape else space.n
                values = one_hot(as_dtype(values, np.int64), counts, space.start)
            columns.append(as_dtype(values, np.float32))
        return library(columns[0]).concatenate(columns, axis=1)


# ---- Actions ----


def action_limits(space: Any) -> dict[str, Any]:
    """A Gymnasium action space as plain values, fit for ActionMap and for the wire."""
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return {"choices": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"choices": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return {"choices": np.full(space.shape, 2), "start": np.zeros(space.shape, space.dtype)}
    if isinstance(space, spaces.Box):
        return {"low": space.low, "high": space.high}
    raise UserError(
        f"Action space {type(space).__name__} is not supported.\n"
        "Wrap the environment to take Box, Discrete, MultiDiscrete or MultiBinary actions."
    )


class ActionMap:
    """Turns a batch of the policy's actions into the environment's, leaving the input as it is.

    Where a Box has both bounds, [-1, 1] is stretched over them. Every action is then clipped.
    `choices` has the options of each part of a MultiDiscrete or MultiBinary action, or is empty.
    """

    def __init__(self, low: Any = None, high: Any = None, choices: Any = 0, start: Any = 0) -> None:
        self.discrete, self.size, self.start = low is None, int(np.sum(choices)), start
        self.choices: list[int] = np.ravel(choices).tolist() if np.ndim(choices) else []
        self.shape, self.dtype = np.shape(start), np.asarray(start).dtype
        self.bounded = False
        if not self.discrete:
            self.size, self.shape, self.dtype = low.size, low.shape, low.dtype
            self.low, self.high = low.ravel(), high.ravel()
            # Some environments write "no bound" as the largest float32.
            bounds = np.array([self.low, self.high], np.float64)
            has_both = (np.abs(bounds) < 1e30).all(axis=0)
            self.bounded = bool(has_both.all())
            low, high = np.where(has_both, bounds, [[-1.0], [1.0]])
            self.centre, self.radius = (high + low) / 2, (high - low) / 2

    @classmethod
    def of(cls, space: Any) -> Self:
        return cls(**action_limits(space))

    def narrowed(self, low: Any, high: Any) -> Self:
        """With [-1, 1] stretched over this range, or around it where it is a single value."""
        narrow, low, high = copy.copy(self), np.array(low), np.array(high)
        narrow.centre = (high + low) / 2
        narrow.radius = np.where(high > low, (high - low) / 2, self.radius)
        return narrow

    def to(self, device: Any) -> Self:
        """The same map for tensors on that device. An exported policy ends with one too."""
        moved, dtype = copy.copy(self), np.int64 if self.discrete else np.float32
        for name in ["start"] if self.discrete else ["centre", "radius", "low", "high"]:
            setattr(moved, name, on_device(np.array(getattr(self, name), dtype), device))
        return moved

    def __call__(self, actions: Any) -> Any:
        if self.discrete:
            return as_dtype(actions.reshape(-1, *self.shape) + self.start, self.dtype)
        xp = library(actions)
        scaled = xp.minimum(xp.maximum(self.centre + self.radius * actions, self.low), self.high)
        if self.dtype.kind != "f":
            scaled = scaled.round()
        return as_dtype(scaled, self.dtype).reshape(*actions.shape[:-1], *self.shape)

    def units(self) -> str:
        """What the policy's numbers stand for, to the digits that float32 keeps."""
        if self.discrete:
            counts, starts = self.choices or [self.size], np.ravel(self.start).astype(int).tolist()
            return f"{counts} choices from {starts}"
        ends = zip(self.centre - self.radius, self.centre + self.radius, strict=True)
        ranges = [f"[{low:.5g}, {high:.5g}]" for low, high in ends]
        return f"{self.size} in {' '.join(ranges) if len(set(ranges)) > 1 else ranges[0]}"


# ---- Hand-overs ----

MALFORMED = TypeError, ValueError, KeyError, AttributeError, OverflowError, RecursionError
WHOLES = {"obs", "flat", "state", "observation"}  # names of an observation that has no parts
# Wrappers that change no observation, action or reward.
IDLE_WRAPPERS = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"}
IDLE_WRAPPERS |= {"RecordVideo", "RenderCollection", "HumanRendering", "Monitor", "DataCollector"}


def wrapper_text(name: str, module: str, options: dict[str, Any] | None) -> str:
    """Only of Gymnasium's own wrappers are the options known. 1 and 1.0 give the same text."""
    if not (options and module.startswith("gymnasium.")):
        return name
    plain = json.dumps(options, default=lambda x: x.tolist() if hasattr(x, "tolist") else "<code>")
    return f"{name}({json.loads(plain, parse_int=float)})"


@dataclass
class Interface:
    """What a policy sees and what its actions mean, in plain values. What is unknown is empty.

    Environments, clients, demonstrations and checkpoints each have one, and whatever passes from
    one to another is held to `difference`. The normaliser's statistics travel with the weights.
    """

    name: str | None = None  # of the environment
    version: str = ""  # of the simulator, where that changes what an observation means
    observation: dict[str, int] = field(default_factory=dict)  # its parts' sizes, in order
    cameras: dict[str, list[int]] = field(default_factory=dict)  # shapes, for a policy that sees
    has_order: bool = True  # false for a file that only names its parts
    actions: str = ""  # ActionMap.units
    action_range: list[list[float]] | None = None  # low and high, if they stood in for the bounds
    wrappers: list[str] | None = None  # innermost first
    reward_wrappers: list[str] = field(default_factory=list)  # those that change nothing else
    time_limit: int = 0  # not compared, but a recording hands it to its clone

    def __post_init__(self) -> None:
        """Files and clients send these, so a value of the wrong kind raises one of MALFORMED."""
        self.name = None if self.name in (None, "remote") else str(self.name)
        self.version, self.actions = str(self.version), str(self.actions)
        self.observation = {str(name): int(size) for name, size in self.observation.items()}
        self.cameras = {str(name): list(map(int, shape)) for name, shape in self.cameras.items()}
        self.wrappers = None if self.wrappers is None else list(map(str, self.wrappers))
        self.reward_wrappers, self.time_limit = list(self.reward_wrappers), int(self.time_limit)

    @classmethod
    def stored(cls, state: dict[str, Any]) -> Self:
        """From a dict that has some of the fields. Earlier releases kept a name and a version."""
        return cls(**{x.name: state[x.name] for x in fields(cls) if x.name in state})

    def difference(self, other: "Interface", same_task: bool = True) -> str:
        """Why `other` cannot stand in for this one, or nothing. For their order, see `columns`.

        Another task may have another name and other rewards.
        """
        if same_task and self.name and other.name and self.name != other.name:
            return f"it runs {other.name}, not {self.name}"
        if self.version and other.version and self.version != other.version:
            return f"it runs on {other.version}, whose observations are not {self.version}'s"
        if self.wrappers is not None and other.wrappers is not None:
            free = [] if same_task else self.reward_wrappers + other.reward_wrappers
            ours = [x for x in self.wrappers if x not in free]
            theirs = [x for x in other.wrappers if x not in free]
            if ours != theirs:
                return f"its wrappers are {theirs!s:.300}, not {ours!s:.300}"
        shapes = [list(x.cameras.values()) for x in (self, other)]
        lone_alike = len(self.cameras) == 1 and shapes[0] == shapes[1]  # whatever their names
        if self.cameras and self.cameras != other.cameras and not lone_alike:
            return f"its cameras are {other.cameras!s:.300}, not {self.cameras!s:.300}"
        known, shown = self.observation, other.observation
        # A single vector says nothing of its parts, so only its size can be compared.
        is_flat = any(len(parts) == 1 and parts.keys() <= WHOLES for parts in (known, shown))
        flat_alike = is_flat and sum(known.values()) == sum(shown.values())
        if (self.cameras or (known and shown)) and known != shown and not flat_alike:
            return f"it observes {shown!s:.300}, not {known!s:.300}"
        if not self.has_order and len(known) > len(shown) == 1:
            return f"it observes one vector, and no --obs-keys ordered {', '.join(known)}"
        if self.actions and other.actions and self.actions != other.actions:
            return f"its actions are {other.actions:.200}, not {self.actions:.200}"
        return ""

    def seen_by(self, policy: "Interface") -> Self:
        """Only the cameras and the states that a policy with cameras knows, if it has them all."""

        def chosen(own: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
            has_all = policy.cameras and wanted.keys() <= own.keys()
            return {name: own[name] for name in wanted} if has_all else own

        observation = chosen(self.observation, policy.observation)
        return replace(self, observation=observation, cameras=chosen(self.cameras, policy.cameras))

    def columns(self, wanted: "Interface") -> np.ndarray | None:
        """The index that takes the parts wanted from a flat observation, if any is needed."""
        own, order = self.observation, wanted.observation
        if not (order and order.items() <= own.items()) or list(own) == list(order):
            return None
        owners = np.repeat(list(own), list(own.values()))  # the part that each column is of
        return np.concatenate([np.flatnonzero(owners == name) for name in order])
