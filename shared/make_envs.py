"""From `--env` to a VectorEnv, whose environments run on this machine or in clients."""

from typing import Any

from shared.config import is_remote
from shared.errors import UserError
from shared.vector_env import VectorEnv

EVAL_SEED_OFFSET = 2**32  # evaluation never starts from the states that training did


def make_envs(args: Any, continuous: bool = False) -> VectorEnv:
    """The environments for training, or with `--eval` a single one."""
    seed = args.seed + EVAL_SEED_OFFSET * args.eval
    if is_remote(args.env):  # each side needs packages that the other can do without
        from shared.remote.remote_env import RemoteEnv

        envs: VectorEnv = RemoteEnv(args, seed)
    else:
        from shared.routes import local_envs

        envs = local_envs(args, seed)
    if continuous and envs.discrete:
        envs.close()
        raise UserError(
            f"{envs.name} has a Discrete action space, and this policy needs a Box. Use PPO."
        )
    return envs
