"""Demonstrations as clone.py wants them: checked against the environment, and cut into chunks."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from shared.buffers import Batch
from shared.errors import UserError, require, say, warn
from shared.flags import Fraction, Movable, is_remote, same_env
from shared.formats.demo_files import Demos, read_demos
from shared.make_envs import RecordingFlags
from shared.simulators.spaces import ActionMap, ObservationMap

SLACK = 1e-3  # rounding in a file's scaling may take an action this far past its bound


@dataclass(kw_only=True)
class CloneFlags(RecordingFlags):
    """The demonstrations."""

    demos: Movable[str | None] = None
    """A zarr, a Minari dataset, a robomimic HDF5 or a DPPO npz, such as --save-demos writes."""
    normalization: Movable[str | None] = None
    """The ranges an npz was scaled by, or none. Default: in it, or normalization.npz beside it."""
    obs_keys: list[str] = field(default_factory=list)
    """The observations to join, in order. Default: the environment's, or the format's usual."""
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


def registered_env(name: str | None, file: str) -> str | None:
    """A file is data: it may name an id that is registered already, and never a module."""
    if not name:
        return None
    with suppress(UserError, ImportError):
        from shared.simulators.gym_envs import find_env_id

        if isinstance(name, str) and ":" not in name:
            find_env_id(name)
            return name
    raise UserError(
        f"{file} was recorded in {name!s:.80}, which cannot be found among the registered ids.\n"
        "Name the environment with --env."
    )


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


def open_env(name: str | None, kwargs: dict[str, Any], wrappers: list[str]) -> Any:
    from shared.simulators.gym_envs import Recipe  # a remote environment needs no Gymnasium

    return Recipe(str(name), kwargs, wrappers).make()


def recorded_env(args: CloneFlags, demos: Demos) -> tuple[str | None, dict[str, Any]]:
    """--env and --env-kwargs, completed by what the file says."""
    if args.resume:  # its config.json has them completed
        return args.env, args.env_kwargs
    env = args.env or registered_env(demos.env, str(args.demos))
    is_the_files = same_env(env, demos.env) or str(env).endswith(f":{demos.env}")
    own = demos.env_kwargs if is_the_files else {}
    for key in own.keys() - args.env_kwargs.keys():
        require(
            is_plain(key, own[key]),
            f"{args.demos} has the option {key}={own[key]!r:.80}, and may give only numbers and "
            f"words, no path. Give it yourself: --env-kwargs {key}=VALUE",
        )
    return env, own | args.env_kwargs


class Demonstrations:
    """`raw_obs` is [L, O]. `action` is [L, H, A] in the policy's units, or [L, 1] if discrete.

    `executed`, [L, H], is false where a chunk reaches past the end of its episode.
    `columns` are those to train on, and `held_out` the same for the episodes of --holdout.
    `env` and `env_kwargs` are the flags', completed by what the file says of its environment.
    """

    def __init__(self, args: CloneFlags, device: torch.device) -> None:
        require(args.demos, "Name a file of demonstrations with --demos.")
        require(args.holdout < 1, "--holdout 1 would leave nothing to train on.")
        keys = []  # of a Dict observation, in the order in which they are flattened
        if is_local(args.env):
            with open_env(args.env, args.env_kwargs, args.env_wrappers) as env:
                keys = list(getattr(env.observation_space, "keys", list)())
        demos = read_demos(str(args.demos), args.normalization, args.obs_keys, keys, args.mask)
        content = b"".join(x.tobytes() for x in (demos.obs, demos.actions, demos.lengths))
        self.digest, self.version = hashlib.sha256(content).hexdigest(), demos.version
        self.env, self.env_kwargs = recorded_env(args, demos)
        actions, self.action_size, self.discrete = demos.actions, demos.actions.shape[1], False
        if is_local(self.env):
            with open_env(self.env, self.env_kwargs, args.env_wrappers) as env:
                actions = self.fit(demos, env, args)
        self.obs_size = demos.obs.shape[1]
        require(
            is_local(self.env) or np.abs(actions).max() <= 1 + SLACK,
            f"The actions in {args.demos} reach {np.abs(actions).max():.3g}, beyond [-1, 1].\n"
            "Name the environment with --env, so that they can be scaled by its bounds.",
        )

        last = np.repeat(demos.lengths.cumsum() - 1, demos.lengths)[:, None]
        ahead = np.arange(len(actions))[:, None] + np.arange(args.horizon)
        self.columns = {
            "raw_obs": torch.tensor(demos.obs, dtype=torch.float32, device=device),
            "action": torch.tensor(actions[np.minimum(ahead, last)], device=device),
            "executed": torch.tensor(ahead <= last, device=device),
        }
        if not self.discrete:
            self.columns["action"] = self.columns["action"].float()
        # Whole episodes, since a step's neighbours would give its action away.
        rank = np.random.default_rng(0).permutation(len(demos.lengths))
        is_held = torch.tensor(np.repeat(rank < int(args.holdout * len(rank)), demos.lengths))
        self.held_out = {name: x[is_held] for name, x in self.columns.items()}
        self.columns = {name: x[~is_held] for name, x in self.columns.items()}
        say(
            f"{args.demos}: {len(demos.lengths):,} episodes, {len(actions):,} steps, "
            f"{self.obs_size} observation and {demos.actions.shape[1]} action values"
        )

    def fit(self, demos: Demos, env: Any, args: CloneFlags) -> np.ndarray:
        """The actions as a policy in `env` would choose them."""
        # A task may observe and act otherwise than its data does.
        if convert := getattr(env.unwrapped, "convert_demos", None):
            demos.obs, demos.actions = convert(demos.obs, demos.actions, demos.lengths)
        actions, space = demos.actions, ActionMap.of(env.action_space)
        require(not space.choices, f"{self.env}'s {env.action_space} actions cannot be cloned.")
        for what, found, wanted in (
            ("observations", demos.obs.shape[1], ObservationMap(env.observation_space).size),
            ("actions", self.action_size, 1 if space.discrete else space.size),
        ):
            require(
                found == wanted,
                f"The {what} in {args.demos} have {found} values, but {self.env}'s have {wanted}.",
            )
        self.action_size, self.discrete = space.size, space.discrete
        if not space.discrete:
            # The environment clips, so an action past a bound did what the bound does.
            clipped = actions.clip(space.low, space.high)
            if share := (np.abs(clipped - actions) > SLACK).mean():
                warn(f"{share:.1%} of the action values are clipped to their bounds")
            actions = (clipped - space.centre) / np.where(space.radius > 0, space.radius, 1)
            require(
                args.policy != "diffusion" or np.abs(actions).max() <= 1 + SLACK,
                f"A diffusion policy needs action bounds, which {self.env} lacks. Clone a flow.",
            )
            return actions
        choices = actions[:, 0] - space.start
        nearest = choices.round().clip(0, space.size - 1)
        require(
            np.abs(choices - nearest).max() < SLACK,
            f"The actions in {args.demos} are not among the {space.size} choices of {self.env}.",
        )
        return nearest.astype(np.int64)

    def draw(self, size: int) -> Batch:
        """A minibatch, drawn with replacement."""
        raw_obs = self.columns["raw_obs"]
        index = torch.randint(len(raw_obs), (size,), device=raw_obs.device)
        return {name: values[index] for name, values in self.columns.items()}

    def state_dict(self) -> dict[str, str]:
        return {"digest": self.digest, "version": self.version}

    def load_state_dict(self, state: dict[str, str]) -> None:
        require(state["digest"] == self.digest, "--demos holds other data than the run began with.")
