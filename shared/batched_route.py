"""From --env to a simulator that is batched already."""

import inspect
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from shared.batched import Batched
from shared.batched_spaces import spaces_of
from shared.errors import UserError, describe, import_extra, require
from shared.gym_envs import find_env_id, wrapped
from shared.make_envs import ControlFlags
from shared.spaces import ObservationMap


def create(args: ControlFlags, worlds: int, seed: int) -> Any:
    if args.env.startswith("envpool:"):
        task, envpool = args.env.partition(":")[2], import_extra("envpool", "envpool")
        options = {"num_threads": args.env_workers or 0, "seed": seed % 2**31} | args.env_kwargs
        return envpool.make_gymnasium(task, num_envs=worlds, **options)
    spec = gym.spec(find_env_id(args.env))
    creator: Any = spec.entry_point
    if not creator:
        return gym.make_vec(spec.id, worlds, "vector_entry_point", **args.env_kwargs)
    creator = creator if callable(creator) else load_env_creator(creator)
    is_gym_env = inspect.isclass(creator) and issubclass(creator, gym.Env)
    if is_gym_env or "num_envs" not in inspect.signature(creator).parameters:
        return gym.make(spec.id, num_envs=worlds, disable_env_checker=True, **args.env_kwargs)
    return creator(num_envs=worlds, **spec.kwargs | args.env_kwargs)  # gym.make would refuse it


def open_batched(
    args: ControlFlags, seed: int, observe: type[ObservationMap], env: Any
) -> tuple[Batched, str]:
    """`env` is the simulator if gym.make has already built it, with however many worlds."""
    require(args.physics == "cpu", f"--physics warp is for batched MuJoCo tasks, not {args.env}.")
    require(not args.video, "--video cannot film a batched simulator.")
    wanted = 1 if args.eval else args.num_envs
    if env is None or not (args.eval or env.unwrapped.num_envs == wanted):
        hint = (
            "Check --env-kwargs." if env is None else f"Pass --num-envs {env.unwrapped.num_envs}."
        )
        if env is not None:
            env.close()
        try:
            env = wrapped(create(args, wanted, seed), args.env_wrappers)
        except (
            TypeError,
            ValueError,
            AssertionError,
            OSError,
            ImportError,
            gym.error.Error,
        ) as error:
            raise UserError(
                f"Cannot create {args.env} with {wanted} worlds ({describe(error)[:300]}).\n{hint}"
            ) from error
    worlds = getattr(getattr(env, "unwrapped", env), "num_envs", None)
    require(worlds, f"{args.env} takes num_envs, so it must be batched and have that attribute.")
    require(
        args.eval or worlds == wanted, f"{args.env} has {worlds} worlds. Pass --num-envs {worlds}."
    )

    obs = env.reset()[0]
    space, privileged = spaces_of(env, obs)[0], []
    if isinstance(space, gym.spaces.Dict) and (groups := space.keys() & {"policy", "actor"}):
        # Isaac Lab's and mjlab's other groups hold what a real robot could not sense.
        privileged = [f"{key} (not the policy's)" for key in space if key not in groups]
        space = gym.spaces.Dict({key: space[key] for key in groups})
    simulator = Batched(env, obs, observe(space), args)
    simulator.observation_space = space
    simulator.observe.left_out += privileged
    require(
        simulator.reset_worlds or not simulator.pauses,
        f"{args.env} cannot reset single worlds, which chunks need. Pass --replan 1.",
    )
    return simulator, f"a batched simulator on {simulator.device}, autoreset {simulator.mode.value}"
