"""Environments on the trainer's own machine: choosing the route that steps them."""

import functools
from typing import Any

import gymnasium as gym

from shared import gym_envs
from shared.errors import require
from shared.hardware import choose_device, cores
from shared.make_envs import ControlFlags, RecordingFlags, with_defaults
from shared.spaces import ActionMap, ObservationMap, is_image
from shared.vector_env import Simulator, VectorEnv

MOST_FLAT_PIXELS = 1024  # values in an image that a script for states still flattens


def count_workers(args: ControlFlags) -> int:
    return min(args.env_workers or cores(), args.num_envs)


def maker(args: ControlFlags) -> functools.partial[gym.Env]:
    """Makes a copy of the environment, in whichever process calls it."""
    kwargs = dict(args.env_kwargs, **({"render_mode": "rgb_array"} if args.video else {}))
    return functools.partial(gym_envs.make_wrapped, args.env, kwargs, args.env_wrappers)


def choose_route(
    env: gym.Env, args: ControlFlags, observe: type[ObservationMap] = ObservationMap
) -> tuple[Simulator, str]:
    """`env` is a first copy, which the route either uses or closes."""
    args = with_defaults(args)
    batched: Any = "the fast path is off"  # a simulator, or why there is none
    if args.fast_path and observe is ObservationMap:
        options: Any = {"info_keys": args.info_keys}
        options |= {"warp": choose_device(args.device)} if args.physics == "warp" else {}
        batched = gym_envs.batched_mujoco(env, args.num_envs, count_workers(args), **options)
    if not isinstance(batched, str):
        env.close()
        return batched, batched.route
    require(args.physics == "cpu", f"--physics warp needs a batched MuJoCo task, but {batched}.")
    from shared.copies import gymnasium_route

    simulator, route = gymnasium_route(env, args, observe)
    return simulator, f"{route} ({batched})" if observe is ObservationMap else route


def local_envs(args: RecordingFlags, seed: int, structured: bool = False) -> VectorEnv:
    args, observe, kind = with_defaults(args), ObservationMap, VectorEnv
    if structured:
        from shared.structured import StructuredMap as observe
    simulator: Any
    env: Any = None if gym_envs.steps_many_worlds(args.env) else maker(args)()
    task = getattr(env, "unwrapped", None)
    own_keys, version = getattr(task, "info_keys", ()), getattr(task, "simulator_version", "")
    args.info_keys = list(dict.fromkeys([*args.info_keys, *own_keys]))
    if env is None or hasattr(env.unwrapped, "single_action_space"):
        from shared.batched_route import open_batched
        from shared.tensor_env import TensorEnv as kind

        simulator, route = open_batched(args, seed, observe, env)
        env, observation_map, count = simulator, simulator.observe, simulator.worlds
        refuse_images(args, observation_map)
    else:
        observation_map, count = observe(env.observation_space), 1 if args.eval else args.num_envs
        refuse_images(args, observation_map)
        if args.eval:
            from shared.copies import single

            simulator, route = single(env, args, observe), ""
        else:
            simulator, route = choose_route(env, args, observe)
            if args.physics == "warp":
                from shared.tensor_env import TensorEnv as kind

    name = args.env if args.env.startswith("envpool:") else gym_envs.find_env_id(args.env)
    envs = kind(simulator, name, observation_map.size, ActionMap.of(env.action_space), count, seed)
    envs.observation_space, envs.action_space = env.observation_space, env.action_space
    envs.info_keys, envs.scoring, envs.version = args.info_keys, args.eval, version
    envs.seen_keys |= {f"info/{key}" for key in own_keys}  # these need no warning while absent
    envs.rollout_length = getattr(args, "num_steps", 1)
    if not args.eval:
        print(f"{name} x {count}: {route}", flush=True)
        if observation_map.left_out:
            print(f"Left out of the observation: {', '.join(observation_map.left_out)}", flush=True)
    return envs


def refuse_images(args: ControlFlags, observation_map: ObservationMap) -> None:
    if type(observation_map) is ObservationMap and not (args.resume or args.eval):
        for space in filter(is_image, observation_map.parts.values()):
            require(
                gym.spaces.flatdim(space) <= MOST_FLAT_PIXELS,
                f"{args.env} shows images of shape {space.shape}, and this script learns from "
                "states. Use algos/ppo_pixels.py.\nTo flatten them all the same: --env-wrappers "
                "gymnasium.wrappers:FlattenObservation",
            )
