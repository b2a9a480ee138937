"""From `--env`, `--data` and `--reward` to the problems that a language script plays."""

import difflib
import functools
import hashlib
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shared.errors import UserError, import_user_module, require
from shared.language.answers import matches_answer
from shared.language.chat import Chat
from shared.language.data_task import DataTask, load_problems

DEFAULTS = {"max_new_tokens": 256, "max_turns": 8}  # where neither a flag nor the task says
EVAL_PROBLEMS = 128


@dataclass(eq=False)
class Task:
    name: str
    make: Callable[[], Any]


@dataclass
class Problems:
    """An endless list: the tasks take turns, and each counts its seeds up from `first_seed`."""

    tasks: list[Task]
    first_seed: int
    size: int | None = None  # rows, where the problems come from a file
    identity: str = ""  # changes if the data does

    def __getitem__(self, index: int) -> tuple[Task, int]:
        return self.tasks[index % len(self.tasks)], self.first_seed + index // len(self.tasks)


def find(name: str, flag: str) -> Any:
    """What `module:name` names."""
    module, colon, attribute = name.partition(":")
    require(colon, f"{flag} takes module:name, such as my_task:reward, not {name!r}.")
    found = getattr(import_user_module(module), attribute, None)
    require(callable(found), f"{flag} {name}: {module} has no function or class {attribute!r}.")
    return found


def find_class(name: str) -> Any:
    if ":" in name:
        return find(name, "--env")
    try:
        built_in = importlib.import_module("envs").LANGUAGE_TASKS
    except (ImportError, AttributeError):
        raise UserError(
            f"--env {name}: the built-in tasks are in plainrl's envs/, which cannot be imported "
            "here.\nUse --env module:Class or --data FILE."
        ) from None
    nearest = difflib.get_close_matches(name.lower(), built_in, n=1, cutoff=0)[0]
    require(nearest == name.lower(), f"No task {name!r}. Did you mean {nearest}, or module:Class?")
    module, _, attribute = built_in[nearest].partition(":")
    return getattr(importlib.import_module(module), attribute)


def class_tasks(args: Any, split: str, data: str | None) -> list[Task]:
    """Each class gets the options that it accepts. One that no class accepts is an error."""
    given = {**args.env_kwargs, **({"data": data} if data else {})}
    tasks, unused = [], set(given)
    for name in args.env:
        env_class = find_class(name)
        signature = inspect.signature(env_class)
        kwargs = {k: v for k, v in {"split": split, **given}.items() if k in signature.parameters}
        if any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            kwargs |= given
        try:
            signature.bind(**kwargs)
        except TypeError as error:
            raise UserError(f"Cannot create {name}: {error}. Check --env-kwargs.") from error
        if not inspect.isroutine(env_class):
            try:
                inspect.signature(env_class.reset).bind(None, seed=0)
                inspect.signature(env_class.step).bind(None, "reply")
            except (AttributeError, TypeError) as error:
                raise UserError(f"{name} needs reset(*, seed) and step(reply): {error}.") from error
        unused -= kwargs.keys()
        tasks.append(Task(name, functools.partial(env_class, **kwargs)))
    require(not unused, f"{', '.join(args.env)} has no option {', '.join(sorted(unused))}.")
    return tasks


def settle_arguments(args: Any) -> None:
    """Fill in what depends on the task, and make paths good from any folder, for config.json."""
    if not args.env and not args.data:
        args.env = ["compare"]
    require(not (args.reward and args.env), "--reward goes with --data, and without --env.")
    require(args.env or not args.env_kwargs, "--env-kwargs goes with --env.")
    classes = [find_class(name) for name in args.env] or [DataTask]
    for name, default in DEFAULTS.items():
        if getattr(args, name) is None:
            limits = [getattr(task, name, default) for task in classes]
            require(all(isinstance(x, int) for x in limits), f"A task's {name} must be a number.")
            setattr(args, name, max(limits))
    for name in ("data", "eval_data", "model"):
        if (path := getattr(args, name)) and Path(path).exists():
            setattr(args, name, str(Path(path).absolute()))


def find_problems(args: Any, chat: Chat, split: str) -> Problems | None:
    """`split` is "train" or "validation". Returns None where nothing is held out."""
    # Validation counts its seeds from 0, and training from far above.
    first = 2**30 + int(np.random.default_rng(args.seed).integers(2**29)) if split == "train" else 0
    if args.env:
        data = args.data if split == "train" else args.eval_data or args.data
        splits = all("split" in inspect.signature(find_class(x)).parameters for x in args.env)
        if split != "train" and args.data and not args.eval_data and not splits:
            return None
        content = Path(data).read_bytes() if data and Path(data).is_file() else b""
        identity = hashlib.sha256(content).hexdigest() if content else Path(data or "").name
        return Problems(class_tasks(args, split, data), first, identity=identity)
    if not (file := args.data if split == "train" else args.eval_data):
        return None
    reward = find(args.reward, "--reward") if args.reward else matches_answer
    rows = load_problems(file, chat, args.prefill or "", needs_answer=not args.reward)
    task = Task("data", functools.partial(DataTask, file, rows, reward, first))
    return Problems([task], first, len(rows), hashlib.sha256(ascii(rows).encode()).hexdigest())
