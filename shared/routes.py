"""Environments on the trainer's own machine: choosing the route that steps them."""

import time
from typing import cast

import gymnasium as gym
import numpy as np

from shared.gym_envs import batched_mujoco, find_env_id, make_env
from shared.hardware import cores
from shared.make_envs import ControlFlags, RecordingFlags
from shared.simulators import InProcess, Simulator
from shared.spaces import ActionMap, observation_size
from shared.vector_env import VectorEnv

EVAL_TIME_LIMIT = 10_000  # for environments that have none: a greedy policy can loop for ever
MAX_PROCESSES = 16  # unless asked for more: each imports the script, and with it torch
PIPE_SECONDS, WORKER_START_SECONDS = 3e-4, 5.0  # what workers cost per call, and once


def count_workers(args: ControlFlags) -> int:
    return min(args.env_workers or cores(), args.num_envs)


def workers_pay_off(env: gym.Env, args: ControlFlags) -> bool:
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
    alone = float(np.median(times))
    shared_out = alone / count_workers(args) + PIPE_SECONDS / args.num_envs
    return (alone - shared_out) * args.total_steps > WORKER_START_SECONDS


def choose_route(env: gym.Env, args: ControlFlags) -> tuple[Simulator, str]:
    assert env.spec is not None
    workers = count_workers(args)
    batched: Simulator | str = "the fast path is off"  # or why there is none
    if args.fast_path:
        batched = batched_mujoco(env, args.num_envs, workers)
    if not isinstance(batched, str):
        return batched, f"batched MuJoCo on {workers} thread{'s' if workers > 1 else ''}"
    workers = workers if args.env_workers else min(workers, MAX_PROCESSES)
    if workers > 1 and (args.env_workers or workers_pay_off(env, args)):
        from shared.workers import Workers

        route = f"Gymnasium in {workers} worker processes ({batched})"
        return Workers(env.spec, args.num_envs, workers), route
    copies = [gym.make(env.spec) for _ in range(args.num_envs)]
    return InProcess(copies), f"Gymnasium in this process ({batched})"


def local_envs(args: RecordingFlags, seed: int) -> VectorEnv:
    """With `--eval`, a single one of Gymnasium's own."""
    kwargs = dict(args.env_kwargs, **({"render_mode": "rgb_array"} if args.video else {}))
    if args.eval and gym.spec(find_env_id(args.env)).max_episode_steps is None:
        kwargs.setdefault("max_episode_steps", EVAL_TIME_LIMIT)
    env = make_env(args.env, kwargs)
    assert env.spec is not None
    about = env.spec.id, observation_size(env.observation_space), ActionMap.of(env.action_space)
    if args.eval:
        return VectorEnv(InProcess([env]), *about, 1, seed)
    with env:
        simulator, route = choose_route(env, cast(ControlFlags, args))  # it trains
    envs = VectorEnv(simulator, *about, args.num_envs, seed)
    print(f"{envs.name} x {args.num_envs}: {route}", flush=True)
    return envs
