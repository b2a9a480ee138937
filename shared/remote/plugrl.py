"""Version 1 of PlugRL's protocol, as our trainer reads it. See docs/remote.md."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shared.errors import UserError, printable, require
from shared.remote.wire import BadMessage, array, expect, field
from shared.simulators.spaces import MALFORMED, ActionMap, Interface

STOP, RESYNC = (1001, "plugrl-server-stop"), (1001, "plugrl-server-resync")
FROZEN = (1001, "Feedback timeout")
REFUSED = 1008  # ours alone, as is the header; the reason is for the client's user
ENVS_HEADER = "X-Plainrl-Envs"  # "8" offers up to eight environments, and "=8" just eight
OPTIONS = ("action_size", "action_low", "action_high", "action_choices", "state_keys")

Observation = dict[str, np.ndarray]  # "obs", "text" and "images/<name>", a row an environment


class ShortChunks(BadMessage):
    """A client executes less of each chunk than is trained on."""


def message_of(kind: str, message: dict[str, Any]) -> dict[str, Any]:
    """The `data` of a message, which must be of that kind."""
    found = field(message, "message_type", str)
    if found != kind:
        raise BadMessage(f"{found!r:.20} came where {kind!r} was due")
    return field(message, "data", dict)


def indices_of(message: dict[str, Any]) -> list[int]:
    indices = array(message, "env_indices", "iu", None).tolist()
    expect(indices and min(indices) >= 0, "env_indices is empty or negative")
    expect(len(set(indices)) == len(indices), "env_indices names an environment twice")
    array(message, "step_ids", "iu", len(indices))
    return indices


@dataclass
class Layout:
    """What all the clients of a run have in common. The first to arrive sets it."""

    keys: list[str]  # of the states and images that make up the flat observation, in order
    shapes: dict[str, tuple[int, ...]]  # by "states/<name>" or "images/<name>"
    actions: dict[str, Any]  # ActionMap's arguments
    masked: bool  # whether observations come with an `action_mask`
    interface: Interface

    def read(self, data: dict[str, Any], rows: int) -> Observation:
        """Entries that the first client did not have are ignored."""
        parts = {}
        for key, shape in self.shapes.items():
            group, _, name = key.partition("/")
            kinds = "u" if group == "images" else "f"
            parts[key] = array(field(data, group, dict), name, kinds, rows, *shape)
        text = field(data, "text", list | np.ndarray)
        text = text.tolist() if isinstance(text, np.ndarray) and text.dtype.kind == "U" else text
        expect(
            isinstance(text, list) and len(text) == rows and all(type(x) is str for x in text),
            "'text' must hold one string an environment",
        )
        flat = [parts[key].reshape(rows, -1) for key in self.keys]
        seen = {key: x for key, x in parts.items() if key.startswith("images/")}
        if self.masked:
            size = int(np.sum(self.actions["choices"]))
            seen["action_mask"] = array(data, "action_mask", "b", rows, size)
        obs = np.concatenate([np.zeros((rows, 0)), *flat], axis=1, dtype=np.float32)
        return seen | {"obs": obs, "text": np.array(text, object)}

    def difference(self, other: "Layout") -> str:
        why = self.interface.difference(other.interface)
        if not why and self.interface.columns(other.interface) is not None:
            return "its observation has the same parts in another order"
        return why


def read_actions(entries: dict[str, Any]) -> dict[str, Any]:
    if isinstance(entries.get("choices"), np.ndarray):  # MultiDiscrete or MultiBinary
        counts = entries["choices"]
        starts = array(entries, "start", "iu", *counts.shape)
        fits = counts.dtype.kind in "iu" and counts.ndim and counts.size and counts.min() > 0
        expect(fits and counts.sum(dtype=float) <= 2**16, "the action space is out of range")
        return {"choices": counts, "start": starts}
    if "choices" in entries:
        choices, start = field(entries, "choices", int), field(entries, "start", int)
        expect(0 < choices <= 2**16 and abs(start) < 2**31, "the action space is out of range")
        return {"choices": choices, "start": start}
    low, high = (field(entries, key, np.ndarray) for key in ("low", "high"))
    alike = low.shape == high.shape and low.dtype == high.dtype and low.dtype.kind in "fiub"
    expect(alike and low.size and (low <= high).all(), "the action bounds do not fit each other")
    return {"low": low, "high": high}


def described_spaces(options: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The state keys and action limits that --env-kwargs give, for clients that send none."""
    require(
        options.keys() <= set(OPTIONS),
        f"--env remote has no option {', '.join(sorted(options.keys() - set(OPTIONS)))}: give the "
        f"environment's own to the client.\nThe trainer takes {', '.join(OPTIONS)}.",
    )
    keys = options.get("state_keys", [])
    keys = keys.split(",") if isinstance(keys, str) else keys
    require(isinstance(keys, list), "state_keys takes names with commas between them.")
    for name in options.keys() & {"action_size", "action_choices"}:
        require(type(options[name]) is int and options[name] > 0, f"{name} must be 1 or more.")
    if "action_choices" in options:
        return keys, {"choices": options["action_choices"], "start": 0}
    if "action_size" not in options:
        require(options.keys() <= {"state_keys"}, "Action bounds need an action_size too.")
        return keys, {}
    low, high = np.empty((2, options["action_size"]), np.float32)
    try:
        low[:], high[:] = options.get("action_low", -1), options.get("action_high", 1)
    except (TypeError, ValueError):
        raise UserError("action_low and action_high take a number, or one an action.") from None
    require((low <= high).all(), "action_low must not exceed action_high.")
    return keys, {"low": low, "high": high}


def read_layout(
    infer: dict[str, Any], state_keys: list[str], actions: dict[str, Any], pixels: bool = False
) -> Layout:
    """From a client's first `infer`. The flags stand in where that has no `spaces`."""
    data, rows, shapes = message_of("infer", infer), len(indices_of(infer)), {}
    for group, kinds, axes in (("states", "f", 1), ("images", "u", 3)):
        for name in field(data, group, dict):
            expect(isinstance(name, str), f"a name in {group!r} is not text")
            values = array(data[group], name, kinds, rows, *[None] * axes)
            shapes[f"{group}/{name}"] = values.shape[1:]
    env, keys = "remote", sorted(key for key in shapes if key.startswith("states/"))
    version, told = "", Interface()
    if "spaces" in infer:
        spaces = field(infer, "spaces", dict)
        version = printable(field(spaces, "version", str)[:100]) if "version" in spaces else ""
        env, keys = field(spaces, "env", str)[:100], field(spaces, "keys", list)
        actions = read_actions(field(spaces, "actions", dict))
        expect(env.isprintable() and all(type(key) is str for key in keys), "'spaces' is garbled")
        try:
            told = Interface.stored(json.loads(spaces.get("interface", "{}")))
        except MALFORMED:
            raise BadMessage("'interface' is garbled") from None
    keys = [f"states/{name}" for name in state_keys] or keys
    missing = [key for key in keys if key not in shapes]
    expect(not missing, f"the observation has no {missing!r:.100}, only {list(shapes)!r:.200}")
    keys = [key for key in keys if key.startswith("states/") or not pixels]
    parts = {key.partition("/")[2]: math.prod(shapes[key]) for key in keys}
    size = sum(parts.values())
    expect((size or pixels) and len(parts) == len(keys), "the observation has no states")
    apart = shapes.keys() - keys  # images that are not flattened
    inner = {name: x for name, x in told.observation.items() if f"images/{name}" not in apart}
    if not state_keys and sum(inner.values()) == size:
        parts = inner  # it knows the parts within parts
    units = ActionMap(**actions).units() if actions else ""
    interface = replace(told, name=env, version=version, observation=parts, actions=units)
    masked = "choices" in actions and "action_mask" in data
    return Layout(keys, shapes, actions, masked, interface)


def read_info(info: dict[str, Any], keys: Sequence[str], rows: int) -> dict[str, np.ndarray]:
    """Each of --info-keys summed over a chunk, [rows, keys], and the steps that had it."""
    if "plainrl_info" in info:
        names = {"info": "plainrl_info", "info_steps": "plainrl_info_steps"}
        return {to: array(info, name, "f", rows, len(keys)) for to, name in names.items()}
    values, steps = np.zeros((2, rows, len(keys)))  # another client sends `info` as it is
    for k, key in enumerate(keys):
        if isinstance(info.get(key), np.ndarray):
            values[:, k], steps[:, k] = array(info, key, "bfiu", rows), 1
    return {"info": values, "info_steps": steps}


def read_feedback(data: dict[str, Any], lengths: np.ndarray, replan: int) -> dict[str, np.ndarray]:
    """All of it but the observation. `lengths` counts each episode's steps before this chunk."""
    rows, info = len(lengths), field(data, "info", dict)
    reward = array(data, "rewards", "f", rows).astype(np.float32)
    terminated, truncated = (array(data, key, "b", rows) for key in ("terminated", "truncated"))
    ended, episode = terminated | truncated, info.get("episode")
    episode = episode if isinstance(episode, dict) else {}

    steps = np.full(rows, replan)
    if "plainrl_steps" in info:
        steps = array(info, "plainrl_steps", "iu", rows).astype(np.int64)
        fits = (steps == replan) | (ended & (steps >= 1) & (steps < replan))
        expect(fits.all(), f"a chunk of {replan} steps was not executed up to its end")
    elif isinstance(episode.get("l"), np.ndarray):  # an episode's length tells where it ended
        rest = array(episode, "l", "fiu", rows) - lengths
        if (ended & (rest < 1) & (episode["l"] > 0)).any():
            raise ShortChunks(f"an episode had fewer steps than its chunks of {replan} add up to")
        steps = np.where(ended & (rest >= 1) & (rest < replan), rest, replan).astype(np.int64)

    success = np.full(rows, np.nan)
    if isinstance(episode.get("s"), np.ndarray):
        success = array(episode, "s", "bfiu", rows).astype(float)
        if "plainrl_has_success" in info:
            success[~array(info, "plainrl_has_success", "b", rows)] = np.nan
    flags = {"terminated": terminated, "truncated": truncated}
    return {"reward": reward, **flags, "steps": steps, "success": success}
