"""From `--env` to a VectorEnv: find the environment by name and choose the route that steps it."""

import difflib
import importlib
import time
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from shared.errors import UserError, describe, import_user_module, require
from shared.hardware import cores
from shared.simulators import InProcess, Simulator, Workers
from shared.spaces import ActionMap, observation_size
from shared.vector_env import VectorEnv

EVAL_SEED_OFFSET = 2**32  # evaluation never starts from the states that training did
EVAL_TIME_LIMIT = 10_000  # for environments that have none: a greedy policy can loop for ever
MAX_PROCESSES = 16  # unless asked for more: each imports the script, and with it torch
PIPE_SECONDS, WORKER_START_SECONDS = 3e-4, 5.0  # what workers cost per call, and once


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
    observation_size(env.observation_space), ActionMap(env.action_space)  # refuse these early
    return env


def batched_mujoco(env: gym.Env, args: Any) -> Simulator | str:
    """The fast path, or the reason why it does not apply."""
    assert env.spec is not None
    if not args.fast_path:
        return "the fast path is off"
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
    return tasks[env.spec.id](env, args.num_envs, count_workers(args))


def count_workers(args: Any) -> int:
    return min(args.env_workers or cores(), args.num_envs)


def workers_pay_off(env: gym.Env, args: Any) -> bool:
    """Time a few steps of a spare copy. The answer changes a run's speed, never its results."""
    env.reset(seed=0)
    env.action_space.seed(0)
    times: list[float] = []
    while len(times) < 20 and sum(times) < 0.5:
        action, start = env.action_space.sample(), time.perf_counter()
        _, _, terminated, truncated, _ = env.step(action)
        times.append(time.perf_counter() - start)
        if terminated or truncated:
            env.reset()
    saved = float(np.median(times)) * (1 - 1 / count_workers(args)) - PIPE_SECONDS / args.num_envs
    return saved * args.total_steps > WORKER_START_SECONDS


def choose_route(env: gym.Env, args: Any) -> tuple[Simulator, str]:
    assert env.spec is not None
    batched, workers = batched_mujoco(env, args), count_workers(args)
    if not isinstance(batched, str):
        return batched, f"batched MuJoCo on {workers} thread{'s' * (workers > 1)}"
    workers = workers if args.env_workers else min(workers, MAX_PROCESSES)
    if workers > 1 and (args.env_workers or workers_pay_off(env, args)):
        route = f"Gymnasium in {workers} worker processes ({batched})"
        return Workers(env.spec, args.num_envs, workers), route
    copies = [gym.make(env.spec) for _ in range(args.num_envs)]
    return InProcess(copies), f"Gymnasium in this process ({batched})"


def make_envs(args: Any, continuous: bool = False) -> VectorEnv:
    """The environments for training, or with `--eval` a single one of Gymnasium's own."""
    if args.eval:
        kwargs = dict(args.env_kwargs, **({"render_mode": "rgb_array"} if args.video else {}))
        if gym.spec(find_env_id(args.env)).max_episode_steps is None:
            kwargs.setdefault("max_episode_steps", EVAL_TIME_LIMIT)
        env = make_env(args.env, kwargs)
        return VectorEnv(InProcess([env]), env, 1, args.seed + EVAL_SEED_OFFSET)

    with make_env(args.env, args.env_kwargs) as env:
        require(
            not (continuous and ActionMap(env.action_space).discrete),
            f"{args.env} has a Discrete action space, and this policy needs a Box. Use PPO.",
        )
        simulator, route = choose_route(env, args)
    envs = VectorEnv(simulator, env, args.num_envs, args.seed)
    print(f"{envs.name} x {args.num_envs}: {route}", flush=True)
    return envs
