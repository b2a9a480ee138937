"""A run's config.json: its arguments, the command and the package versions."""

import dataclasses
import json
import platform
import re
import shlex
import sys
import uuid
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from shared.checkpoints import atomic_write
from shared.errors import UserError, describe, require
from shared.flags import flag

PACKAGES = ("plainrl", "torch", "numpy", "gymnasium", "mujoco", "transformers")
# These belong to one invocation and are not taken from the run folder.
PER_CALL = {"run_dir", "resume", "eval", "video", "save_demos"}
# These may differ when a run is resumed. The rest define the run.
ADJUSTABLE = PER_CALL | {"lr", "critic_lr", "total_steps", "fast_path", "wandb_project"}
ADJUSTABLE |= {"device", "threads", "env_workers", "compile", "eval_episodes", "greedy"}
ADJUSTABLE |= {"iterations", "eval_data", "eval_every", "checkpoint_every", "precision"}
ADJUSTABLE |= {
    "micro_batch_tokens",
    "sample_batch_size",
    "activation_checkpointing",
    "concurrent_envs",
}
ADJUSTABLE |= {"host", "port", "env_timeout", "client_wait"}
ADJUSTABLE |= {"env_servers", "episode_timeout", "env_retries", "micro_batch_size"}
ADJUSTABLE |= {"skip_zero_gradients"}
# These files may have moved. The checkpoint verifies their contents.
ADJUSTABLE |= {"model", "data", "demos", "normalization", "tokenizer"}


def as_json(args: Any) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(args), default=str))


def write_config(folder: Path, args: Any, earlier: dict[str, Any]) -> dict[str, Any]:
    """`earlier` is the config of the run being resumed, if any."""
    config: dict[str, Any] = {
        "run_id": uuid.uuid4().hex,
        "command": shlex.join(["python", *sys.orig_argv[1:]]),
        "python_version": platform.python_version(),
    }
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            config[f"{package}_version"] = metadata.version(package)
    config = as_json(args) | config | earlier | as_json(args)
    config |= {"run_dir": str(folder), "resume": False}
    with atomic_write(folder / "config.json") as file:
        file.write(json.dumps(config, indent=2).encode() + b"\n")
    return config


def open_config(folder: str, named_by: str = "--run-dir") -> dict[str, Any]:
    path = Path(folder) / "config.json"
    require(path.is_file(), f"{folder} holds no run: it has no config.json. Check {named_by}.")
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({describe(error)}). Repair or restore it.") from error
    require(isinstance(config, dict) and "run_id" in config, f"plainrl did not write {path}.")
    return config


def read_config(args: Any) -> dict[str, Any]:
    """The config of the existing run that `args.run_dir` names, if this script can continue it."""
    require(args.run_dir, "--resume and --eval need --run-dir, the folder of an earlier run.")
    config = open_config(args.run_dir)
    known = {field.name for field in dataclasses.fields(args)} | {"run_id", "command"}
    unknown = [flag(key) for key in config if key not in known and not key.endswith("_version")]
    require(
        not unknown,
        f"{args.run_dir} was written by another script: this one has no {', '.join(unknown[:3])}.\n"
        f"It was started with: {config.get('command')}",
    )
    return config


def is_remote(env: Any) -> bool:
    return str(env).lower() == "remote"


def same_env(one: Any, other: Any) -> bool:
    """Hopper is Hopper-v5. It is the checkpoint that knows the version."""
    return len({re.sub(r"-v\d+$", "", str(env).lower()) for env in (one, other)}) == 1


def check_unchanged(args: Any, config: dict[str, Any], may_change: set[str]) -> None:
    # An environment may move to a client or back. The checkpoint verifies its name.
    moved = is_remote(args.env) != is_remote(config.get("env"))
    for name, value in as_json(args).items():
        saved = config.get(name, value)
        require(
            name in may_change
            or saved == value
            or (name == "env" and (saved is None or same_env(saved, value)))
            or (name in ("env", "env_kwargs") and moved),
            f"The run in {args.run_dir} has {flag(name)} {config.get(name)}, not {value}.\n"
            "Leave the flag out, or start a new run.",
        )
