"""From `--env`, `--data` and `--reward` to the problems that a language script plays."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shared.errors import require
from shared.flags import flag
from shared.language.answers import matches_answer
from shared.language.chat import Chat
from shared.language.classes import class_options, find, find_class, limits_of
from shared.language.data_task import DataTask, load_problems
from shared.language.instance import Task

EVAL_PROBLEMS = 128


@dataclass
class Problems:
    """An endless list: the tasks take turns, and each counts its seeds up from `first_seed`."""

    tasks: list[Task]
    first_seed: int
    size: int | None = None  # rows, where the problems come from a file
    identity: str = ""  # changes if the data does

    def __getitem__(self, index: int) -> tuple[Task, int]:
        return self.tasks[index % len(self.tasks)], self.first_seed + index // len(self.tasks)


def check_arguments(args: Any) -> None:
    """Also makes paths good from any folder, for config.json and for the workers."""
    if not args.env and not args.data:
        args.env = ["compare"]
    require(not (args.reward and args.env), "--reward goes with --data, and without --env.")
    for name in ("env_kwargs", "env_workers", "env_servers"):
        require(args.env or not getattr(args, name), f"{flag(name)} goes with --env.")
    for name in ("data", "eval_data", "model"):
        if (path := getattr(args, name)) and Path(path).exists():
            setattr(args, name, str(Path(path).absolute()))


def fill_in_limits(args: Any, catalogue: dict[str, Any]) -> None:
    """Mixed environments share the larger limits."""
    limits = [catalogue["limits"][name] for name in args.env] or [limits_of(DataTask)]
    for name in limits[0]:
        if getattr(args, name) is None:
            setattr(args, name, max(own[name] for own in limits))


def class_tasks(args: Any, split: str) -> list[Task]:
    if args.env_servers:  # the classes need not even be importable here
        return [Task(name, split) for name in args.env]
    tasks = {}
    for name, kwargs in class_options(args, split).items():
        env_class = find_class(name)
        heavy = args.env_workers or getattr(env_class, "heavy", False)
        tasks[name] = Task(name, split, None if heavy else functools.partial(env_class, **kwargs))
    return [tasks[name] for name in args.env]


def find_problems(args: Any, chat: Chat, split: str, catalogue: dict[str, Any]) -> Problems | None:
    """`split` is "train" or "validation". Returns None where nothing is held out."""
    # Validation counts its seeds from 0, and training from far above.
    first = 2**30 + int(np.random.default_rng(args.seed).integers(2**29)) if split == "train" else 0
    if args.env:
        if split != "train" and not catalogue["held_out"]:
            return None
        return Problems(class_tasks(args, split), first, identity=catalogue["data"])
    if not (file := args.data if split == "train" else args.eval_data):
        return None
    reward = find(args.reward, "--reward") if args.reward else matches_answer
    rows = load_problems(file, chat, args.prefill or "", needs_answer=not args.reward)
    task = Task("data", split, functools.partial(DataTask, file, rows, reward, first))
    return Problems([task], first, len(rows), hashlib.sha256(ascii(rows).encode()).hexdigest())
