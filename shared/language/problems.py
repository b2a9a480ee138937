"""Which problems a language run plays: those of --env, or the rows of --data."""

import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import numpy as np

from shared.errors import require
from shared.flags import Adjustable, Count, flag
from shared.language.chat import Chat
from shared.text_envs.contract import Task
from shared.text_envs.tasks import DataFlags, Problems, find_class, make_tasks, option_names
from shared.text_envs.threads import HostingFlags


@dataclass
class ProblemFlags(DataFlags, HostingFlags):
    seed: int = 1
    """Seeds the sampling and the order of the problems."""
    _: KW_ONLY
    eval_episodes: Adjustable[Count | None] = None
    """Held-out problems to score. Default: all of --eval-data, or 128 of an --env."""
    eval_samples: Adjustable[Count | None] = None
    """Score held-out problems by this many sampled episodes each, and pass@k. Default: greedily."""


A = TypeVar("A", bound=ProblemFlags)


def checked_flags(args: A, defaults: ProblemFlags | None = None) -> A:
    """A copy, with the default task if no flag names one."""
    args = copy.copy(args)
    vars(args).update(
        vars(defaults or ProblemFlags()) | vars(args)
    )  # a script of version 1 lacks some
    args.env = args.env if args.env or args.data else ["compare"]
    for name in ("reward", "columns", "tools"):
        require(
            not (args.env and getattr(args, name)),
            f"{flag(name)} goes with --data, and without --env.",
        )
    for name in ("env_kwargs", "env_workers", "env_servers"):
        require(args.env or not getattr(args, name), f"{flag(name)} goes with --env.")
    # A task that scores places in an image must know how far the processor would shrink it.
    shrink = {k: x for k, x in vars(args).get("processor_kwargs", {}).items() if k == "max_pixels"}
    for name in args.env if shrink and not args.env_servers else ():
        if "max_pixels" in option_names(find_class(name)):
            args.env_kwargs = shrink | args.env_kwargs
    return args


def find_problems(
    args: ProblemFlags, chat: Chat, split: str, catalogue: dict[str, Any]
) -> Problems | None:
    """`split` is "train" or "validation". Returns None where nothing is held out."""
    # Held-out problems count their seeds from 0, and training's from far above.
    first_seed = 0
    if split == "train":
        first_seed = 2**30 + int(np.random.default_rng(args.seed).integers(2**29))
    elif not (catalogue["held_out"] if args.env else args.eval_data):
        return None
    if not args.env:
        from shared.text_envs.table_env import table_problems

        file = str(args.data if split == "train" else args.eval_data)
        return table_problems(file, split, args, first_seed, chat)
    if args.env_servers:  # the classes need not even be importable here
        tasks = [Task(name, split) for name in args.env]
    else:
        tasks = make_tasks(args, split, in_workers=bool(args.env_workers))
    return Problems(tasks, first_seed, identity=catalogue["data"])
