"""Where the copies of a Gymnasium environment run: in this process, or in workers."""

import pickle
import random
import time
from contextlib import ExitStack

import gymnasium as gym
import numpy as np

from shared.hardware import RandomState
from shared.make_envs import EVAL_SEED_OFFSET, ControlFlags
from shared.routes import count_workers, maker
from shared.simulators import InProcess, MaskReader, limited, reset_env
from shared.spaces import ObservationMap
from shared.vector_env import Simulator, VectorEnv

MAX_PROCESSES = 16  # unless asked for more
PIPE_SECONDS, WORKER_START_SECONDS = 3e-4, 5.0  # what workers cost per call, and once


def workers_pay_off(env: gym.Env, args: ControlFlags) -> bool:
    """Time a few steps of a spare copy. The answer changes a run's speed, never its results."""
    times: list[float] = []
    with ExitStack() as stack:
        stack.callback(RandomState().load_state_dict, RandomState().state_dict())
        before = pickle.dumps((random.getstate(), np.random.get_state()))
        obs, info = reset_env(env, seed=0)
        if MaskReader(env)(obs, info) is not None:  # a random action might be illegal
            return False
        env.action_space.seed(0)
        while len(times) < 20 and sum(times) < 0.5:
            action, start = env.action_space.sample(), time.perf_counter()
            ended = any(env.step(action)[2:4])
            times.append(time.perf_counter() - start)
            if ended:
                env.reset()
        if before != pickle.dumps((random.getstate(), np.random.get_state())):
            return False  # it draws from the global generators, so the route would change the run
    alone = float(np.median(times))
    shared_out = alone / count_workers(args) + PIPE_SECONDS / args.num_envs
    return (alone - shared_out) * args.total_steps > WORKER_START_SECONDS


def gymnasium_route(
    first: gym.Env, args: ControlFlags, observe: type[ObservationMap]
) -> tuple[Simulator, str]:
    make, copies, count, note = maker(args), [first], args.num_envs, ""
    workers = count_workers(args) if args.env_workers else min(count_workers(args), MAX_PROCESSES)
    # A time limit can only be kept from outside the process.
    apart = bool(args.env_workers and workers > 1) or args.env_timeout != ControlFlags.env_timeout
    try:
        copies += [make()] if count > 1 else []
    except Exception:
        workers, apart, note = count, True, ", as it opens only once in a process"
    if not apart and workers > 1:
        with copies.pop() as spare:
            apart = workers_pay_off(spare, args)
    if not apart:
        copies += [make() for _ in range(count - len(copies))]
        return InProcess(copies, args.info_keys, observe), "Gymnasium in this process"

    from shared.workers import Workers

    for copy in copies:
        copy.close()
    simulator = Workers(
        make, count, workers, args.env_timeout, info_keys=args.info_keys, observe=observe
    )
    return simulator, f"Gymnasium in {workers} worker process{'es' * (workers > 1)}{note}"


def single(env: gym.Env, args: ControlFlags, observe: type[ObservationMap]) -> Simulator:
    return InProcess([limited(env)], args.info_keys, observe)


def single_in_worker(args: ControlFlags, training: VectorEnv, structured: bool) -> VectorEnv:
    """For an environment that this process cannot open a second time."""
    from shared.structured import StructuredMap
    from shared.workers import Workers

    make, observe = maker(args), StructuredMap if structured else ObservationMap
    simulator = Workers(lambda: limited(make()), 1, 1, args.env_timeout, observe=observe)
    about = training.name, training.obs_size, training.action_map
    envs = VectorEnv(simulator, *about, 1, args.seed + EVAL_SEED_OFFSET)
    envs.observation_space, envs.action_space = training.observation_space, training.action_space
    return envs
