"""From `--env` to a VectorEnv, whose environments run on this machine or in clients."""

import copy
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from shared.config import RunFlags
from shared.errors import UserError, require
from shared.flags import (
    Adjustable,
    Count,
    Kwargs,
    PerCall,
    Port,
    Seconds,
    Whole,
    flag,
    is_remote,
    warn_if_changed,
)
from shared.vector_env import VectorEnv

EVAL_SEED_OFFSET = 2**32  # evaluation never starts from the states that training did


@dataclass
class EnvChoice:
    env: str = "Hopper"
    """A short name, a Gymnasium id, module:Id or module:Class, or remote to wait for clients."""
    env_kwargs: Kwargs = field(default_factory=dict)
    """Options for the environment, as key=value pairs or a JSON object."""
    _: KW_ONLY
    host: Adjustable[str] = "127.0.0.1"
    """With --env remote, the address to listen on. Any but loopback needs PLAINRL_KEY set."""
    port: Adjustable[Port] = 8000
    """With --env remote, the port that clients dial."""
    env_timeout: Adjustable[Seconds] = 60.0
    """Seconds that a worker or a client may take over a step before it counts as frozen."""
    client_wait: Adjustable[Seconds] = 300.0
    """Seconds to wait for a lost client's replacement, before saving and stopping."""


@dataclass(kw_only=True)
class EnvFlags(RunFlags, EnvChoice):
    eval_episodes: Adjustable[Count] = 10
    """Episodes that --eval plays."""
    greedy: Adjustable[bool] = True
    """With --eval, take the likeliest action, or denoise from zero, instead of sampling."""

    # Not flags here: a script that trains declares these itself, and plumbing reads them too.
    num_envs, total_steps = 1, 0


@dataclass(kw_only=True)
class RecordingFlags(EnvFlags):
    env_wrappers: list[str] = field(default_factory=list)
    """Gymnasium wrappers to put around the environment, each as module:Class, innermost first."""
    export: PerCall[str | None] = None
    """With --eval, write the policy to this .pt2 or .onnx file."""
    video: PerCall[bool] = False
    """With --eval, film the first episode."""
    save_demos: PerCall[str | None] = None
    """With --eval, record the episodes in this .npz or .hdf5 file, for clone.py."""


@dataclass(kw_only=True)
class ControlFlags(RecordingFlags):
    """All that plumbing alone reads, in a script that trains a control policy."""

    fast_path: Adjustable[bool] = True
    """Step a task that has a batched version as one batch instead of through Gymnasium."""
    physics: Adjustable[Literal["cpu", "warp"]] = "cpu"
    """The engine under a batched MuJoCo task. warp runs on --device."""
    env_workers: Adjustable[Count | None] = None
    """Threads or processes that step the environments. Default: all cores, where that pays."""
    info_keys: Adjustable[list[str]] = field(default_factory=list)
    """Numbers from the environment's info that reach the rollout and the logs, as info/<key>."""
    eval_every: Adjustable[Whole] = 0
    """Iterations between scores on a separate environment, which keep the best policy. 0: never."""
    best: PerCall[bool] = False
    """With --eval, take that policy instead of the latest."""


def with_defaults(args: RecordingFlags) -> ControlFlags:
    """A copy with all of ControlFlags, some of which clone.py and older scripts lack."""
    complete: Any = copy.copy(args)
    vars(complete).update(vars(ControlFlags()) | vars(args))
    return complete


def make_envs(
    args: RecordingFlags, continuous: bool = False, structured: bool = False
) -> VectorEnv:
    """The environments for training, or with `--eval` a single one.

    `structured` observations keep their parts: `envs.obs[name]` is a uint8 image or a flat vector.
    """
    args, seed = with_defaults(args), args.seed + EVAL_SEED_OFFSET if args.eval else args.seed
    if is_remote(args.env):  # each side needs packages that the other can do without
        from shared.remote.remote_env import RemoteEnv

        require(not structured, "This script cannot train on --env remote. Name the environment.")
        for name in ("env_wrappers", "physics", "eval_every"):
            unset = args.eval or getattr(args, name) == getattr(ControlFlags(), name)
            require(unset, f"{flag(name)} needs the environment here, not --env remote.")
        envs: VectorEnv = RemoteEnv(args, seed)
    else:
        from shared.routes import local_envs

        envs = local_envs(args, seed, structured)
    if continuous and envs.discrete:
        envs.close()
        raise UserError(
            f"{envs.name} has a Discrete action space, and this policy needs a Box. Use PPO."
        )
    if envs.discrete and not (args.eval or args.resume):
        warn_if_changed(args, "init_std", "on discrete actions")
    return envs
