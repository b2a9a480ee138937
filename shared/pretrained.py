"""Starting from the policy of another run, usually one of clone.py. init_from.py does the work."""

from dataclasses import dataclass

from torch import nn

from shared.flags import Whole
from shared.make_envs import ControlFlags
from shared.vector_env import VectorEnv


@dataclass(kw_only=True)
class FinetuneFlags(ControlFlags):
    """Fine-tuning."""

    init_from: str | None = None
    """Fine-tune the policy in this run folder, with more careful defaults: see docs/clone.md."""
    critic_warmup: Whole = 20
    """With --init-from, the first iterations, in which only the critic learns."""


def load_pretrained(args: FinetuneFlags, envs: VectorEnv, agent: nn.Module) -> None:
    """With --init-from, copy in the policy and its observation statistics, but not the critic."""
    if args.init_from:
        from shared.init_from import copy_policy

        copy_policy(args, envs, agent)
