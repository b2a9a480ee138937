"""Finding and creating a Gymnasium environment by name, for a trainer or for a client."""

import difflib
import importlib
from contextlib import suppress
from typing import Any

import gymnasium as gym

from shared.errors import UserError, describe, import_user_module
from shared.simulators import Simulator
from shared.spaces import action_limits


def find_env_id(name: str) -> str:
    """The registered id that `name` means, in any letter case. No version means the newest."""
    module, _, name = name.rpartition(":")
    if module:
        import_user_module(module)
    if name in gym.registry:
        return name
    with suppress(Exception):  # beside a copied script, envs/ is absent or is the user's own
        for env_id, entry_point in importlib.import_module("envs").CONTROL_TASKS.items():
            if env_id not in gym.registry:
                gym.register(env_id, entry_point)
    ids = {}
    for spec in sorted(gym.registry.values(), key=lambda spec: spec.version or 0):
        ids[spec.id.lower()] = ids[spec.id.removesuffix(f"-v{spec.version}").lower()] = spec.id
    if name.lower() in ids:
        return ids[name.lower()]
    nearest = difflib.get_close_matches(name.lower(), ids, n=1)
    hint = f"Did you mean {ids[nearest[0]]}?" if nearest else "For your own, use --env module:Id."
    raise UserError(f"No environment is registered as {name!r}. {hint}")


def make_env(name: str, kwargs: dict[str, Any]) -> gym.Env:
    env_id = find_env_id(name)
    try:
        env = gym.make(env_id, **{"disable_env_checker": True, **kwargs})
    except (TypeError, ValueError, OSError, ImportError, gym.error.Error) as error:
        cause = describe(error).split(" was raised from the environment creator")[0]
        hint = "\nCheck --env-kwargs." if kwargs else ""
        raise UserError(f"Cannot create {env_id}: {cause}{hint}") from error
    action_limits(env.action_space)  # refuses other spaces early
    return env


def batched_mujoco(env: gym.Env, num_envs: int, threads: int) -> Simulator | str:
    """The fast path, or the reason why it does not apply."""
    assert env.spec is not None
    if not str(env.spec.entry_point).startswith("gymnasium.envs.mujoco."):
        return "it has no batched version"
    try:
        tasks = importlib.import_module("envs.mujoco_batch").TASKS
    except Exception as error:  # a user's own envs/ package may raise anything
        return f"batched MuJoCo cannot be imported: {describe(error)}"
    if env.spec.id not in tasks:
        return "it has no batched version"
    if special := {"xml_file", "render_mode"} & set(env.spec.kwargs):
        return f"the batched version does not take {min(special)}"
    return tasks[env.spec.id](env, num_envs, threads)
