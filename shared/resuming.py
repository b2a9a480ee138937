"""Opening an earlier run's folder, for --resume, --eval or --init-from, with all its checks."""

import dataclasses
import functools
import inspect
import json
import re
import sys
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import torch
import tyro

from shared.checkpoints import CHECKPOINT, FORMAT_VERSION, NUMPY, Stateful
from shared.config import RunFlags, as_json, is_provenance
from shared.errors import UserError, describe, import_user_module, require
from shared.flags import flag, flag_types, is_remote, marked
from shared.storage.secrets import HIDDEN, masked, without_secrets
from shared.tracebacks import is_users

A = TypeVar("A", bound=RunFlags)

NAMING_CODE = ("env", "env_wrappers", "reward", "tools", "env_kwargs", "processor_kwargs")
UNSAFE_OPTIONS = ("trust_remote_code", "risk_my_files_and_network")


# What a run did where its config.json has no such flag.
IMPLIED = {"depth": 2, "ema_decay": 0.0, "holdout": 0.0, "whole_chunk": False, "weight_decay": 0.0}
IMPLIED |= {"refresh_advantages": False, "bound_coef": 0.0, "exploration": 0.0}
IMPLIED |= {"relative_ratio": False, "advantage_shift": 0.0}

# What a run writes before its first iteration has ended, beside its TensorBoard files.
EARLY_FILES = {".lock", "config.json", CHECKPOINT, "metrics.jsonl", "transcripts.jsonl"}
EARLY_FILES |= {
    "failed_batch.pt",
    "wandb",
    "sampler_weights",
    "config.json.tmp",
    f"{CHECKPOINT}.tmp",
}


def open_config(folder: str, named_by: str = "--run-dir") -> dict[str, Any]:
    path = Path(folder) / "config.json"
    require(path.is_file(), f"{folder} holds no run: it has no config.json. Check {named_by}.")
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({describe(error)}). Repair or restore it.") from error
    require(isinstance(config, dict) and "run_id" in config, f"plainrl did not write {path}.")
    without_secrets(config)  # one of format version 1 may hold some, which must not be shown
    return config


def check_inherited(args: object, given: object, folder: str) -> None:
    """What `args` took from a config.json must be whole, and be data. `given` is what was typed."""
    for name, value in vars(args).items():
        require(
            HIDDEN not in str(value),
            f"{folder} does not record the secret in {flag(name)} {without_secrets(value, name)}.\n"
            "Give it again on the command line.",
        )
        typed = str(getattr(given, name, ""))
        inherited = value if isinstance(value, list | dict) else [value]
        for word in (x for x in inherited if name in NAMING_CODE and str(x) not in typed):
            require(
                is_harmless(str(word), Path(folder)),
                f"{folder}/config.json has {word} in {flag(name)}, which may run any code.\n"
                f"If you trust that, repeat {flag(name)} on the command line.",
            )


def is_harmless(name: str, folder: Path) -> bool:
    """Whether a run folder may ask for it: the user's own code, or an installed environment."""
    module, colon, attribute = name.rpartition(":")
    if not colon or module == "envpool":
        return name not in UNSAFE_OPTIONS
    places = [Path(start, *module.split(".")).resolve() for start in [".", *sys.path]]
    files = [file for x in places for file in (x.with_suffix(".py"), x) if file.exists()]
    came_with_the_run = any(file.is_relative_to(folder.resolve()) for file in files)
    if came_with_the_run or "__" in module or module.split(".")[0] in sys.stdlib_module_names:
        return False
    found = getattr(import_user_module(module), attribute, None)
    if not callable(found):  # an id that the module registers
        return True
    is_environment = inspect.isclass(found) and {"step", "as_gymnasium"} & set(dir(found))
    home = inspect.getmodule(found.func if isinstance(found, functools.partial) else found)
    return bool(is_environment) or is_users(getattr(home, "__file__", ""))


def peek(folder: str | Path) -> dict[str, Any]:
    """A checkpoint, quickly and unchecked, or nothing. load_checkpoint says what is wrong."""
    with suppress(Exception):
        return dict(torch.load(Path(folder, CHECKPOINT), "cpu", weights_only=True, mmap=True))
    return {}


def has_type(value: Any, hint: Any) -> bool:
    """Whether a JSON value suits a flag. A type that JSON lacks, such as Path, is not checked."""
    origin, inner = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        return has_type(value, inner[0])
    if origin in (Union, UnionType):
        return any(has_type(value, option) for option in inner)
    if origin is Literal:
        return value in inner
    if origin is list:
        return isinstance(value, list) and all(has_type(x, y) for x in value for y in inner)
    if origin is float:
        return type(value) in (int, float)
    return type(value) is origin or origin not in (int, bool, str, dict, NoneType)


def check_types(config: dict[str, Any], args: object, folder: str | None) -> None:
    for name, hint in flag_types(args).items():
        require(
            name not in config or has_type(config[name], hint),
            f"{folder}/config.json has {name} = {config.get(name)!r:.60}, which {flag(name)} "
            "cannot take. Repair or restore the file.",
        )


def read_config(args: RunFlags) -> dict[str, Any]:
    """The config of the existing run that `args.run_dir` names, if this script can continue it."""
    require(args.run_dir, "--resume and --eval need --run-dir, the folder of an earlier run.")
    config = open_config(str(args.run_dir))
    unknown = [flag(key) for key in config if key not in vars(args) and not is_provenance(key)]
    require(
        not unknown,
        f"{args.run_dir} was written by another script: this one has no {', '.join(unknown[:3])}.\n"
        f"It was started with: {masked(str(config.get('command')))}",
    )
    check_types(config, args, args.run_dir)
    return {name: x for name, x in IMPLIED.items() if name in vars(args)} | config


def with_saved_settings(given: A, argv: list[str] | None) -> A:
    """Parse the command line again, with the run's own settings for defaults."""
    config = read_config(given)
    remembered = (vars(given).keys() & config.keys()) - marked(given, "per call")
    if not torch.cuda.is_available():  # the run may have come from a machine with a GPU
        remembered.discard("device")
    saved = {name: config[name] for name in remembered}
    saved |= {name: tuple(x) for name, x in saved.items() if type(vars(given)[name]) is tuple}
    args: Any = tyro.cli(type(given), args=argv, default=dataclasses.replace(given, **saved))
    if "env_kwargs" in saved:  # options add to the run's own, unless they are for another place
        stayed = is_remote(args.env) == is_remote(config["env"])
        args.env_kwargs = (saved["env_kwargs"] if stayed else {}) | vars(given)["env_kwargs"]
    check_inherited(args, given, str(given.run_dir))
    return args


def same_env(one: Any, other: Any) -> bool:
    """Hopper is Hopper-v5. It is the checkpoint that knows the version."""
    return len({re.sub(r"-v\d+$", "", str(env).lower()) for env in (one, other)}) == 1


def check_unchanged(args: RunFlags, config: dict[str, Any], may_change: set[str]) -> None:
    flags, config = as_json(args), without_secrets(config)
    # An environment may move to a client or back. The checkpoint verifies its name.
    moved = is_remote(flags.get("env")) != is_remote(config.get("env"))
    for name, value in flags.items():
        saved = config.get(name, value)
        require(
            name in may_change
            or saved == value
            or (name == "env" and (saved is None or same_env(saved, value)))
            or (name in ("env", "env_kwargs") and moved),
            f"The run in {args.run_dir} has {flag(name)} {config.get(name)}, not {value}.\n"
            "Leave the flag out, or start a new run.",
        )


def is_unused(folder: Path) -> bool:
    """Whether it holds nothing, or only a run that ended before its first iteration did."""
    names = {path.name for path in folder.glob("*") if not path.match("events.out.tfevents.*")}
    if not {path.name for path in folder.glob("*")} - {".lock", "config.json.tmp"}:
        return True
    if not names <= EARLY_FILES or any(log.stat().st_size for log in folder.glob("*.jsonl")):
        return False
    try:
        run_id = open_config(str(folder))["run_id"]
        return CHECKPOINT not in names or load_checkpoint(folder, run_id)["iteration"] == 0
    except UserError:
        return False


def check_unused(folder: Path) -> None:
    require(
        is_unused(folder),
        f"{folder} is not empty. Add --resume to continue it, or choose another --run-dir.",
    )


def load_checkpoint(folder: Path, run_id: str, name: str = CHECKPOINT) -> dict[str, Any]:
    path = folder / name
    remedy = "Restore it from a copy, or start a new run."
    require(path.is_file(), f"The checkpoint {path} is missing. {remedy}")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load would not notice a flipped bit
            if archive.testzip():
                raise zipfile.BadZipFile("wrong checksum")
        large = path.stat().st_size > 2**30
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=large)
    except Exception as error:  # what a broken file raises depends on where it is broken
        raise UserError(
            f"{path} is damaged or not a plainrl checkpoint ({type(error).__name__}). {remedy}"
        ) from error
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    require(isinstance(version, int), f"{path} is not a plainrl checkpoint. {remedy}")
    require(
        version == FORMAT_VERSION,
        f"{path} has format version {version}; this plainrl reads {FORMAT_VERSION}. Upgrade it.",
    )
    require(
        checkpoint.get("run_id") == run_id,
        f"{path} is a checkpoint of another run than the config.json beside it. {remedy}",
    )
    if "shards" in checkpoint:
        from shared.shards import with_readers

        checkpoint["state"] = with_readers(checkpoint["state"], folder / checkpoint["shards"])
    return checkpoint


def with_arrays(state: Any) -> Any:
    """Turn back into NumPy arrays what `storable` made tensors of."""
    if type(state) in (list, tuple):
        return type(state)(map(with_arrays, state))
    if isinstance(state, dict):
        if NUMPY in state:
            return state[NUMPY].numpy() if state["array"] else state[NUMPY].numpy()[()]
        for key, value in state.items():
            state[key] = with_arrays(value)
    return state


def restore(checkpoint: dict[str, Any], parts: Mapping[str, Stateful]) -> None:
    for name, part in parts.items():
        try:
            part.load_state_dict(with_arrays(checkpoint["state"][name]))
        except (KeyError, RuntimeError, ValueError) as error:
            raise UserError(
                f"The checkpoint's {name} does not fit this script ({describe(error)[:300]}).\n"
                "Use the script and the environment that wrote it."
            ) from error
