"""Which problems a language run plays: those of --env, or the rows of --data."""

import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import numpy as np

from shared.errors import require
from shared.flags import Adjustable, Count, flag
from shared.language.chat import Chat
from shared.text_envs.contract import Task
from shared.text_envs.tasks import Problems, make_tasks
from shared.text_envs.threads import HostingFlags


@dataclass
class ProblemFlags(HostingFlags):
    reward: str | None = None
    """module:function, which scores (reply, row). Default: check the row's answer."""
    prefill: str | None = None
    """Text that starts each reply. Default: the task's own, if it has one."""
    seed: int = 1
    """Seeds the sampling and the order of the problems."""
    _: KW_ONLY
    eval_episodes: Adjustable[Count | None] = None
    """Held-out problems to score. Default: all of --eval-data, or 128 of an --env."""


A = TypeVar("A", bound=ProblemFlags)


def checked_flags(args: A) -> A:
    """A copy, with the default task if no flag names one."""
    args = copy.copy(args)
    args.env = args.env if args.env or args.data else ["compare"]
    require(not (args.reward and args.env), "--reward goes with --data, and without --env.")
    for name in ("env_kwargs", "env_workers", "env_servers"):
        require(args.env or not getattr(args, name), f"{flag(name)} goes with --env.")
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
        return table_problems(file, split, args.reward, first_seed, chat, args.prefill or "")
    if args.env_servers:  # the classes need not even be importable here
        tasks = [Task(name, split) for name in args.env]
    else:
        tasks = make_tasks(args, split, in_workers=bool(args.env_workers))
    return Problems(tasks, first_seed, identity=catalogue["data"])
