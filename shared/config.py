"""A new run's folder and its config.json: the flags, the command, and the code's versions."""

import hashlib
import itertools
import json
import platform
import re
import shlex
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from shared.flags import Adjustable, Count, PerCall
from shared.hardware import HardwareFlags, choose_device
from shared.storage.files import atomic_write
from shared.storage.resuming import as_json, is_provenance, named_code, receipt
from shared.storage.secrets import words_without_secrets

PACKAGES = ("plainrl", "torch", "numpy", "gymnasium", "mujoco", "transformers")


@dataclass(kw_only=True)
class RunFlags(HardwareFlags):
    """The run folder and its logs."""

    run_dir: PerCall[str | None] = None
    """The run folder. Default: a new one under runs/."""
    resume: PerCall[bool] = False
    """Continue the run in --run-dir."""
    eval: PerCall[bool] = False
    """Score the run in --run-dir instead of training."""
    checkpoint_every: Adjustable[Count | None] = None
    """Iterations between checkpoints; None is a tenth of the run. It saves by time too."""
    wandb_project: Adjustable[str | None] = None
    """Mirror the metrics to this Weights & Biases project."""

    can_eval_untrained = False  # whether --eval without --run-dir scores --model as it is


def make_folder(args: RunFlags) -> Path:
    """--run-dir, or else a new folder under runs/."""
    if args.run_dir:
        Path(args.run_dir).mkdir(parents=True, exist_ok=True)
        return Path(args.run_dir)
    name = f"{Path(sys.argv[0]).stem} {vars(args).get('env') or ''} seed{args.seed} "
    name = re.sub(r"[^\w-]+", "_", name + time.strftime("%Y%m%d-%H%M%S"))[-150:]
    for copy in itertools.count(1):
        folder = Path("runs", name if copy == 1 else f"{name}_{copy}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def provenance(args: RunFlags) -> dict[str, Any]:
    """What started a run. Its script is the file that defines its Args."""
    record: dict[str, Any] = {
        "run_id": uuid.uuid4().hex,
        "command": shlex.join(["python", *sys.orig_argv[1:]]),
        "git_commit": None,
        "script_sha256": None,
        "python_version": platform.python_version(),
    }
    script = Path(getattr(sys.modules.get(type(args).__module__), "__file__", None) or "")
    with suppress(OSError, subprocess.CalledProcessError):  # no file, no git or no repository
        record["script_sha256"] = hashlib.sha256(script.read_bytes()).hexdigest()
        ask = ["git", "-C", str(script.parent), "rev-parse", "HEAD"]
        commit = subprocess.check_output(ask, stderr=subprocess.PIPE, text=True)
        record["git_commit"] = commit.strip()
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            record[f"{package}_version"] = metadata.version(package)
    return record


def write_config(folder: Path, args: RunFlags, earlier: dict[str, Any]) -> dict[str, Any]:
    """`earlier` is the config of the run being resumed, if any, whose provenance is kept."""
    config = {key: x for key, x in (earlier or provenance(args)).items() if is_provenance(key)}
    config["command"] = shlex.join(words_without_secrets(shlex.split(config.get("command", ""))))
    config |= as_json(args)
    config |= {"run_dir": str(folder), "resume": False, "device": str(choose_device(args.device))}
    with atomic_write(folder / "config.json") as file:
        file.write(json.dumps(config, indent=2).encode() + b"\n")
    if named_code(config):  # the user has asked for it, and need not ask again
        with suppress(OSError):
            receipt(folder).parent.mkdir(parents=True, exist_ok=True)
            receipt(folder).touch()
    return config
