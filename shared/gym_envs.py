"""Finding and creating a Gymnasium environment by name, for a trainer or for a client."""

import difflib
import importlib
import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from shared.errors import UserError, describe, import_user_module, require
from shared.spaces import action_limits
from shared.vector_env import Simulator

PLAIN_WRAPPERS = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker


def find_env_id(name: str) -> str:
    """The registered id that `name` means, in any letter case. No version means the newest."""
    module, _, name = name.rpartition(":")
    creator = getattr(import_user_module(module), name, None) if module else None
    if name in gym.registry:
        return name
    with suppress(Exception):  # beside a copied script, envs/ is absent or is the user's own
        for env_id, entry_point in importlib.import_module("envs").CONTROL_TASKS.items():
            if env_id not in gym.registry:
                gym.register(env_id, entry_point)
    ids = {}
    for spec in sorted(gym.registry.values(), key=lambda spec: spec.version or 0):
        stock = creator and str(spec.entry_point).startswith(("gymnasium.envs.", "envs."))
        if not stock:  # mine:Hopper is the user's own class
            ids[spec.id.lower()] = ids[spec.id.removesuffix(f"-v{spec.version}").lower()] = spec.id
    if name.lower() in ids:
        return ids[name.lower()]
    if callable(creator):
        if (env_id := f"{module}.{name}") not in gym.registry:
            gym.register(env_id, getattr(creator, "as_gymnasium", creator))
        return env_id
    nearest = difflib.get_close_matches(name.lower(), ids, n=1)
    hint = f"Did you mean {ids[nearest[0]]}?" if nearest else "For your own, use --env module:Id."
    raise UserError(f"No environment is registered as {name!r}. {hint}")


def make_env(name: str, kwargs: dict[str, Any]) -> gym.Env:
    """Every copy is made here: for training, in workers, and for evaluation."""
    env_id = find_env_id(name)
    try:
        env = gym.make(env_id, **{"disable_env_checker": True, **kwargs})
    except (TypeError, ValueError, OSError, ImportError, gym.error.Error) as error:
        cause = describe(error).split(" was raised from the environment creator")[0]
        hint = "\nCheck --env-kwargs." if kwargs else ""
        raise UserError(f"Cannot create {env_id}: {cause}{hint}") from error
    if (limit := kwargs.get("max_episode_steps")) and env.unwrapped.spec:
        env.unwrapped.spec.max_episode_steps = limit  # for tasks that keep their own time
    return env


def wrapped(env: Any, wrappers: Sequence[str]) -> Any:
    for name in wrappers:
        module, colon, attribute = name.partition(":")
        wrapper = getattr(import_user_module(module), attribute, None) if colon else None
        require(callable(wrapper), f"--env-wrappers takes module:Class, and {name!r} is none.")
        env = wrapper(env)  # type: ignore[misc]
    return env


def make_wrapped(name: str, kwargs: dict[str, Any], wrappers: Sequence[str]) -> gym.Env:
    env = wrapped(make_env(name, kwargs), wrappers)
    action_limits(env.action_space)  # refuses other spaces early
    return env


def steps_many_worlds(name: str) -> bool:
    """Whether it is a simulator that is batched already, as far as that shows before making it."""
    if name.startswith("envpool:"):
        return True
    creator: Any = gym.spec(find_env_id(name)).entry_point
    with suppress(Exception):  # make_env will say what is wrong
        creator = load_env_creator(creator) if isinstance(creator, str) else creator
        return not creator or "num_envs" in inspect.signature(creator).parameters
    return False


def batched_mujoco(env: gym.Env, num_envs: int, threads: int, **options: Any) -> Simulator | str:
    """The fast path, or the reason why it does not apply. `options` go to envs.robot.Robot."""
    make = getattr(env.unwrapped, "batched", None)  # a task may bring its own
    if not callable(make) and type(env.unwrapped).__module__.startswith("gymnasium.envs.mujoco."):
        try:
            make = importlib.import_module("envs.mujoco_batch").batched
        except Exception as error:  # a user's own envs/ package may raise anything
            return f"batched MuJoCo cannot be imported: {describe(error)}"
    if not callable(make):
        return "it has no batched version"
    layer = env
    while isinstance(layer, gym.Wrapper):
        if type(layer) not in PLAIN_WRAPPERS:
            return f"the batched version lacks the wrapper {type(layer).__name__}"
        layer = layer.env
    return make(env, num_envs, threads, **options)
