"""Starting from the policy of another run, usually one of clone.py. init_from.py does the work."""

from typing import Any, ClassVar, Protocol

from torch import nn

from shared.vector_env import VectorEnv


class FinetuneFlags(Protocol):
    """What --init-from reads of a trainer's Args."""

    init_from: str | None
    critic_warmup: int
    finetune_defaults: ClassVar[dict[str, float]]
    env: str
    env_kwargs: dict[str, Any]
    run_dir: str | None
    resume: bool
    total_steps: int
    num_envs: int
    num_steps: int


def load_pretrained(args: FinetuneFlags, envs: VectorEnv, agent: nn.Module) -> None:
    """With --init-from, copy in the policy and its observation statistics, but not the critic."""
    if args.init_from:
        from shared.init_from import copy_policy

        copy_policy(args, envs, agent)
