"""Demonstrations as clone.py wants them: checked against the environment, and cut into chunks."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from shared.buffers import Batch
from shared.errors import UserError, require, say
from shared.flags import Fraction, Movable, is_remote, same_env
from shared.formats.demo_files import Demos, read_demos
from shared.make_envs import RecordingFlags, check_memory, free_bytes, require_room
from shared.simulators.spaces import ActionMap, Interface, ObservationMap
from shared.storage.resuming import peek

SLACK = 1e-3  # rounding in a file's scaling may take an action this far past its bound


@dataclass(kw_only=True)
class CloneFlags(RecordingFlags):
    """The demonstrations."""

    demos: Movable[str | None] = None
    """A zarr, a Minari dataset, a robomimic HDF5 or a DPPO npz, such as --save-demos writes."""
    normalization: Movable[str | None] = None
    """The ranges an npz was scaled by, or none. Default: in it, or normalization.npz beside it."""
    obs_keys: list[str] = field(default_factory=list)
    """The observations to join. Default: the environment's, or the format's usual."""
    mask: str | None = None
    """Use only the episodes in this mask of a robomimic file, such as train or 20_percent."""
    holdout: Fraction = 0.03
    """The share of episodes, rounded down, that is not trained on but gives the held-out loss."""
    env: str | None = None  # type: ignore[assignment]
    """The environment, for its action bounds and for --eval. Default: the one the file names."""

    # Not flags here: the script declares these itself, and plumbing reads them too.
    horizon = 1
    policy = "flow"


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


def open_env(name: Any, kwargs: dict[str, Any], wrappers: list[str]) -> tuple[Any, Interface]:
    from shared.simulators.gym_envs import Recipe, interface_of  # a client's needs no Gymnasium

    env = Recipe(name, kwargs, wrappers).make()
    return env, interface_of(env, name, ObservationMap(env.observation_space), env.action_space)


def dict_keys(env: Any) -> list[str]:
    """Of a Dict observation, in the order in which they are flattened."""
    return list(getattr(ObservationMap(env.observation_space).space, "keys", list)())


def digest(demos: Demos) -> str:
    content = b"".join(x.tobytes() for x in (demos.obs, demos.actions, demos.lengths))
    return hashlib.sha256(content).hexdigest()


def in_order(demos: Demos, parts: dict[str, int]) -> Demos:
    if (order := demos.interface.columns(Interface(observation=parts))) is None:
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


class Demonstrations:
    """`raw_obs` is [L, O]. `action` is [L, H, A] in the policy's units, or [L, 1] if discrete.

    `executed`, [L, H], is false where a chunk reaches past the end of its episode.
    `columns` are those to train on, and `held_out` the same for the episodes of --holdout.
    `env` and `env_kwargs` are the flags', completed by what the file says.
    """

    def __init__(self, args: CloneFlags, device: torch.device) -> None:
        require(args.demos, "Name a file of demonstrations with --demos.")
        require(args.holdout < 1, "--holdout 1 would leave nothing to train on.")
        name, keys = str(args.demos), []
        if is_local(args.env):
            with open_env(args.env, args.env_kwargs, args.env_wrappers)[0] as env:
                keys = dict_keys(env)
        demos = read_demos(name, args.normalization, args.obs_keys, keys, args.mask, free_bytes())
        require(
            "NormalizeObservation" not in str(demos.interface.wrappers),
            f"{name} was recorded under NormalizeObservation, whose statistics moved and were not "
            "kept.\nRecord it again without that wrapper: a clone normalises by itself.",
        )
        self.env, self.env_kwargs = recorded_env(args, demos)
        demos, actions = (self.fit_env if is_local(self.env) else self.fit_none)(demos, args)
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
        self.held_out = {name: x[is_held] for name, x in self.columns.items()}
        self.columns = {name: x[~is_held] for name, x in self.columns.items()}
        say(
            f"{args.demos}: {len(demos.lengths):,} episodes, {len(actions):,} steps, "
            f"{self.obs_size} observation and {demos.actions.shape[1]} action values"
        )

    def fit_none(self, demos: Demos, args: CloneFlags) -> tuple[Demos, np.ndarray]:
        """The clone keeps the file's interface, for the environment that it will meet later."""
        demos = ordered(demos, demos.interface.observation, args)
        self.interface, self.digest = replace(demos.interface, name=None), digest(demos)
        self.action_size, self.discrete = demos.actions.shape[1], False
        is_unit = self.interface.actions in ("", f"{self.action_size} in [-1, 1]")
        require(
            is_unit and np.abs(demos.actions).max() <= 1 + SLACK,
            f"The actions in {args.demos} have another range than [-1, 1].\n"
            "Name the environment with --env, so that they can be scaled by its bounds.",
        )
        return demos, demos.actions

    def fit_env(self, demos: Demos, args: CloneFlags) -> tuple[Demos, np.ndarray]:
        """The clone keeps the environment's interface, which the file must fit."""
        env, self.interface = open_env(self.env, self.env_kwargs, args.env_wrappers)
        self.interface.version = self.interface.version or demos.interface.version
        demos = ordered(demos, self.interface.observation, args)
        if demos.interface.observation == self.interface.observation:  # in whichever order
            self.interface.observation = demos.interface.observation
        with env:
            self.digest, space = digest(demos), ActionMap.of(env.action_space)
            # A task may observe and act otherwise than its data does.
            if convert := getattr(env.unwrapped, "convert_demos", None):
                demos.obs, demos.actions = convert(demos.obs, demos.actions, demos.lengths)
                demos.interface = Interface(observation={"obs": demos.obs.shape[1]})
        # Parts with other names, or with parts of their own, are matched by their place.
        keys, wanted = list(demos.interface.observation), dict_keys(env)
        is_chosen = keys in (args.obs_keys, wanted) and set(keys) != set(self.interface.observation)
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

    def draw(self, size: int) -> Batch:
        """A minibatch, drawn with replacement."""
        raw_obs = self.columns["raw_obs"]
        index = torch.randint(len(raw_obs), (size,), device=raw_obs.device)
        return {name: values[index] for name, values in self.columns.items()}

    def state_dict(self) -> dict[str, Any]:
        return vars(self.interface) | {"digest": self.digest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(state["digest"] == self.digest, "--demos holds other data than the run began with.")
        why = Interface.stored(state).difference(self.interface)
        require(not why, f"The clone no longer fits its environment: {why}.\nStart a new run.")
