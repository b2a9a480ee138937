"""From `--env` to a VectorEnv: the flags, and the choice of the route that steps it.

The back ends are imported where they are chosen: a trainer of remote environments needs no
Gymnasium, and a trainer of local ones no sockets.
"""

import math
import random
import resource
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import psutil
import torch
from torch.utils._pytree import tree_map_only

from shared import flags, pretrained, ranks
from shared.config import RunFlags
from shared.errors import UserError, require, say
from shared.flags import Adjustable, Count, Kwargs, PerCall, Port, Seconds, Whole, flag, is_remote
from shared.hardware import RandomState, choose_device, cores_per_rank
from shared.simulators.spaces import MOST_FLAT_PIXELS, ActionMap, ObservationMap, is_image
from shared.storage.checkpoints import CHECKPOINT, check_unused, load_checkpoint
from shared.storage.resuming import open_config
from shared.vector_env import EVAL_SEED_OFFSET, Simulator, VectorEnv, first_seeds

MAX_PROCESSES = 16  # unless asked for more
SIZES = ["num_envs", "num_steps", "minibatch_size", "hidden_size", "depth", "horizon"]
SIZES += ["noise_draws", "denoise_steps", "trained_denoise_steps", "replay"]


@dataclass(kw_only=True)
class RemoteFlags(RunFlags):
    """Clients, with --env remote."""

    host: Adjustable[str] = "127.0.0.1"
    """With --env remote, the address to listen on. Any but loopback needs PLAINRL_KEY set."""
    port: Adjustable[Port] = 8000
    """With --env remote, the port that clients dial."""
    client_wait: Adjustable[Seconds] = 300.0
    """Seconds to wait for a lost client's replacement, before saving and stopping."""


@dataclass(kw_only=True)
class EnvFlags(RemoteFlags):
    """The environment."""

    env: str = "Hopper"
    """A short name, a Gymnasium id, module:Id or module:Class, or remote to wait for clients."""
    env_kwargs: Kwargs = field(default_factory=dict)
    """Options for the environment, as key=value pairs or a JSON object."""
    env_timeout: Adjustable[Seconds | None] = None
    """Seconds that a step may take, kept by stepping in workers. Else 60, if there are any."""
    eval_episodes: Adjustable[Count] = 10
    """Episodes that --eval plays."""
    greedy: Adjustable[bool] = True
    """With --eval, take the likeliest action, or denoise from zero, instead of sampling."""

    # Not flags here, but plumbing reads them: a script that has a use for one declares it.
    num_envs, num_steps, total_steps, info_keys = 1, 1, 0, list[str]()


@dataclass(kw_only=True)
class RecordingFlags(EnvFlags):
    """Wrappers, exports and recordings."""

    env_wrappers: list[str] = field(default_factory=list)
    """Gymnasium wrappers to put around the environment, each as module:Class, innermost first."""
    all_groups: bool = False
    """Show the actor all of a Gymnasium environment's Dict, even if that has a policy group."""
    export: PerCall[str | None] = None
    """With --eval, write the policy to this .pt2 or .onnx file."""
    video: PerCall[bool] = False
    """With --eval, film the first episode."""
    save_demos: PerCall[str | None] = None
    """With --eval, record the episodes in this .npz or .hdf5 file, for clone.py."""

    best = False  # a flag only in ControlFlags, whose runs keep a best policy


@dataclass(kw_only=True)
class ControlFlags(RecordingFlags):
    """Stepping and scoring while training."""

    fast_path: Adjustable[bool] = True
    """Step a task that has a batched version as one batch instead of through Gymnasium."""
    physics: Adjustable[Literal["cpu", "warp"]] = "cpu"
    """The engine under a batched MuJoCo task. warp runs on --device."""
    env_workers: Adjustable[Count | None] = None
    """Threads or processes that step the environments. Default: all cores, where that pays."""
    info_keys: Adjustable[list[str]] = field(default_factory=list)
    """Numbers from the environment's info that reach the rollout and the logs, as info/<key>."""
    eval_every: Adjustable[Whole] = 0
    """Iterations between scores on a separate environment, which keep the best policy. 0: never."""
    best: PerCall[bool] = False
    """With --eval, take that policy instead of the latest."""

    inherited_defaults = pretrained.inherited_defaults  # cli.py asks for them, under --init-from


def make_envs(
    args: RecordingFlags,
    continuous: bool = False,
    structured: bool = False,
    critic: bool = False,
    among_ranks: bool = False,
    pixels: bool = False,
) -> VectorEnv:
    """The environments for training, or with `--eval` a single one.

    `structured` observations keep their parts: `envs.obs[name]` is a uint8 image or a flat vector.
    So do those of `pixels`, which may also be remote. PixelEnvs reads both kinds.
    With `critic`, an observation's group of that name is read too, as `envs.critic_obs`.
    A script that shares its gradients asks for the environments to be shared out `among_ranks`.
    """
    if (count := ranks.world_size()) > 1:
        require(among_ranks, "Of the control scripts, only ppo_asymmetric.py runs under torchrun.")
        require(
            not (args.eval or is_remote(args.env)), "Run --eval and --env remote without torchrun."
        )
        require(args.num_envs % count == 0, f"--num-envs must be a multiple of the {count} ranks.")
        args = replace(args, num_envs=args.num_envs // count)  # type: ignore[call-arg]
    check_memory(args, 1, 1)  # before any world is built, and so before the sizes are known
    if is_remote(args.env):
        refusal = "This script cannot train on --env remote. Name the environment."
        require(not (structured or critic), refusal)  # a client sends the policy's group alone
        require(not args.video, "--video needs the environment here. Name it in --env.")
        if isinstance(args, ControlFlags) and not args.eval:
            for name in ("env_wrappers", "physics", "eval_every"):
                unset = getattr(args, name) == getattr(ControlFlags(), name)
                require(unset, f"{flag(name)} needs the environment here, not --env remote.")
        envs = remote_envs(args, 1 if args.eval else chunk_length(args), pixels)
    else:
        envs = local_envs(args, structured or pixels, critic)
    if continuous and envs.discrete:
        envs.close()
        raise UserError(
            f"{envs.name} has a Discrete action space, and this policy needs a Box.\n"
            f"Use {'ppo_pixels' if pixels else 'ppo_mujoco'}.py."
        )
    if envs.discrete and not (args.eval or args.resume):
        flags.warn_if_changed(args, "init_std", "on discrete actions")
        if getattr(args, "std_lr", None):  # None is the default under --init-from
            flags.warn_if_changed(args, "std_lr", "on discrete actions")
    return envs


def timeout(args: EnvFlags) -> float:
    return args.env_timeout or 60.0


def chunk_length(args: EnvFlags) -> int:
    """The steps in a decision. Only a script with chunks has these flags."""
    return getattr(args, "replan", None) or getattr(args, "horizon", 1)


def free_bytes(device: torch.device | None = None) -> float:
    if device and device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = [psutil.virtual_memory().available]
    if (own := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
        limits.append(own - psutil.Process().memory_info().vms)
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limits)


def require_room(size: float, what: str, remedy: str, device: torch.device | None = None) -> None:
    free = free_bytes(device)
    needs = f"{what} would take {min(size, 1e30) / 1e9:,.1f} GB"
    require(size < free, f"{needs}, and only {free / 1e9:.1f} GB are free.\n{remedy}")


def check_memory(args: EnvFlags, obs_size: int, action_size: int) -> None:
    """Refuse flags whose product cannot fit. This is a lower bound, so what fits is let through."""
    given = {name: x for name, x in vars(args).items() if name in SIZES and type(x) is int}
    lacking = dict.fromkeys(SIZES, 1) | {"replay": 0}  # for a script without some of these flags
    n = SimpleNamespace(**lacking | given)
    chunk, hidden = n.horizon * action_size, n.depth * n.hidden_size
    passes = n.noise_draws * n.trained_denoise_steps
    networks = 4 * n.hidden_size * (obs_size + chunk + hidden)  # with gradients and Adam's moments
    observations = (4 + 2 * n.replay) * obs_size
    rollout = n.num_envs * n.num_steps * (observations + 2 * passes * (chunk + n.hidden_size))
    update = n.minibatch_size * (obs_size + 2 * passes * (chunk + hidden))
    objects = 1000 * (n.num_steps + n.depth + n.denoise_steps)  # Python's, for each step and layer
    if not args.eval:
        remedy = f"Lower one of {', '.join(f'{flag(k)} {x}' for k, x in given.items() if x > 1)}."
        size = 4 * (networks + rollout + update) + objects
        require_room(size, "Training", remedy, choose_device(args.device))


def remote_envs(args: EnvFlags, replan: int, pixels: bool = False) -> Any:
    """A RemoteEnv, once its clients have all come. With `pixels`, `obs` has the states alone."""
    from shared.remote.lobby import Lobby
    from shared.remote.remote_env import RemoteEnv

    # The clients get their seeds before the run is opened, so look at its folder now.
    folder, steps = Path(str(args.run_dir)), 0
    if args.resume and (folder / CHECKPOINT).exists():
        state = load_checkpoint(folder, open_config(str(folder))["run_id"])["state"]
        steps = state["envs"]["steps"] if "envs" in state else 0
    elif args.run_dir and not (args.resume or args.eval):
        check_unused(folder)
    count = 1 if args.eval else args.num_envs
    seeds = first_seeds(args.seed + EVAL_SEED_OFFSET * args.eval, steps, count)
    address, options = (args.host, args.port), args.env_kwargs
    lobby = Lobby(address, timeout(args), seeds, replan, args.info_keys, options, pixels)
    return RemoteEnv(lobby, args.client_wait, scoring=args.eval)


class RankEnvs(VectorEnv):
    """One rank's share of the environments. Steps, episodes and checkpoints are of all ranks."""

    def seeds(self) -> list[int]:
        if self.scoring:
            return super().seeds()
        seeds = first_seeds(self.seed, self.steps, self.num_envs * ranks.world_size())
        return ranks.share(torch.tensor(seeds), 0).tolist()

    def reset(self) -> None:
        """Environments may draw from the global generators, so those must differ by rank."""
        if not self.scoring:
            random.seed(seed := self.seeds()[0])
            np.random.seed(seed)
            if self.device:  # otherwise torch's is the script's alone, and stays as in one process
                torch.manual_seed(seed)
        super().reset()

    def count(self, reward: Any, steps: Any, *rest: Any) -> None:
        super().count(reward, steps, *rest)
        self.steps += 0 if self.scoring else int(steps.sum()) * (ranks.world_size() - 1)

    def episode_stats(self) -> dict[str, float]:
        if not self.scoring:
            self.read_device()
            finished, diverged = zip(*ranks.gather((self.finished, self.diverged)), strict=True)
            self.finished, self.diverged = [x for own in finished for x in own], sum(diverged)
        return super().episode_stats()

    def state_dict(self) -> dict[str, Any]:
        own = tree_map_only(torch.Tensor, torch.Tensor.cpu, super().state_dict())
        first, *others = ranks.gather(own | {"rng": RandomState().state_dict()})
        return first | {"other_ranks": others}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """With another number of ranks, the first one's worlds do not fit, and start afresh."""
        shares = [state, *state.get("other_ranks", ())]
        if len(shares) == ranks.world_size():
            state = shares[ranks.rank()]
            RandomState().load_state_dict(state["rng"])
        super().load_state_dict(state)


def local_envs(args: RecordingFlags, structured: bool, critic: bool) -> VectorEnv:
    from shared.simulators.gym_envs import (
        Recipe,
        interface_of,
        refuse_moving_statistics,
        seed_limit,
    )
    from shared.simulators.workers import Workers

    kwargs = args.env_kwargs | ({"render_mode": "rgb_array"} if args.video else {})
    recipe = Recipe(args.env, kwargs, args.env_wrappers, args.info_keys, structured)
    recipe.all_groups, recipe.critic = args.all_groups, critic

    def open_single() -> Any:
        return open_first(replace(recipe, scoring=True), 1, args.seed + EVAL_SEED_OFFSET)

    def open_another() -> Simulator:
        try:
            return open_single()
        except Exception:  # it may open only once in a process
            if first.device:  # a batched simulator, which no worker can hold
                raise
            return Workers(replace(first.recipe, scoring=True), 1, 1, timeout(args))

    if isinstance(args, ControlFlags) and not args.eval:
        seed = args.seed + ranks.rank() * args.num_envs
        first = open_first(recipe, args.num_envs, seed, args.env_workers or 0)
        if not args.resume:
            refuse_moving_statistics(first.env)
        require(
            not (args.eval_every and getattr(first, "opens_once", False)),
            f"{args.env} opens once in a process, and --eval-every needs a second copy.\n"
            "Score the run with --eval, in another process.",
        )
        if not (structured or args.resume):
            refuse_images(args.env, first.observe)
        if not structured:
            check_memory(args, first.observe.size, ActionMap.of(first.action_space).size)
        simulator = choose_route(args, first)
    else:
        simulator = first = open_single()
        refuse_moving_statistics(first.env)
        require(not (args.video and first.device), "--video cannot film a batched simulator.")

    interface = interface_of(first.env, args.env, first.observe, first.action_space)
    envs = (RankEnvs if ranks.world_size() > 1 else VectorEnv)(
        simulator=simulator,
        name=str(interface.name),
        seed=args.seed,
        obs_size=first.observe.size,
        action_map=ActionMap.of(first.action_space),
        observation_space=first.observe.space,
        action_space=first.action_space,
        interface=interface,
        can_reorder=not structured,
        info_keys=first.info_keys,
        quiet_keys=getattr(first.task, "info_keys", ()),
        rollout_length=args.num_steps,
        seed_limit=seed_limit(first.task),
        total_steps=args.total_steps,
        scoring=first.recipe.scoring,
        make_single=open_another,
    )
    if not envs.scoring:
        say(f"{envs.name} x {envs.num_envs}: {simulator.route}")
        if first.observe.left_out:
            say(f"Left out of the observation: {', '.join(first.observe.left_out)}")
    return envs


def open_first(recipe: Any, worlds: int, seed: int, threads: int = 0) -> Any:
    """One copy in this process, unless `--env` names a batched simulator. Then all its worlds."""
    from shared.simulators.gym_envs import InProcess, takes_num_envs

    env = None if takes_num_envs(recipe.name) else recipe.make()
    if env is None or hasattr(env.unwrapped, "single_action_space"):
        from shared.simulators.batched import open_batched

        return open_batched(recipe, env, worlds, seed, threads)
    keys = [*recipe.info_keys, *getattr(env.unwrapped, "info_keys", ())]  # a task may add its own
    return InProcess([env], replace(recipe, info_keys=list(dict.fromkeys(keys))))


def refuse_images(name: str, observe: ObservationMap) -> None:
    for space in filter(is_image, observe.parts.values()):
        require(
            math.prod(space.shape) <= MOST_FLAT_PIXELS or space.high.max() < 255,  # a board
            f"{name} shows images of shape {space.shape}, and this script learns from states. "
            "Use algos/ppo_pixels.py, or for a clone algos/dppo_pixels.py.\n"
            "To flatten them all the same: --env-wrappers gymnasium.wrappers:FlattenObservation",
        )


def choose_route(args: ControlFlags, first: Any) -> Simulator:
    """What steps the environments in training. `first`, from `open_first`, is used or closed."""
    from shared.simulators.gym_envs import InProcess, batched_version
    from shared.simulators.workers import Workers, workers_pay_off

    # 1. A simulator that is batched already.
    if not isinstance(first, InProcess):
        require(args.physics == "cpu", f"--physics warp cannot run the batched {args.env}.")
        first.pauses = chunk_length(args) > 1
        require(
            first.resets_by_mask or not first.pauses,
            f"{args.env} cannot reset single worlds, which chunks need. Pass --replan 1.",
        )
        return first

    # 2. The fast path: a batched version of the task.
    count, workers = args.num_envs, min(args.env_workers or cores_per_rank(), args.num_envs)
    recipe, copies = first.recipe, first.envs
    reads_groups = args.all_groups and "critic" in first.observe.sizes  # a Robot keeps them apart
    fast: Simulator | str = "the fast path is off"  # or why there is none
    is_structured = getattr(first.task, "batch_has_images", False)  # any other batch is flat
    if args.fast_path and recipe.structured == is_structured and not reads_groups:
        warp = {"warp": choose_device(args.device)} if args.physics == "warp" else {}
        fast = batched_version(copies[0], count, workers, info_keys=first.info_keys, **warp)
    if not isinstance(fast, str):
        first.close()
        return fast
    require(args.physics == "cpu", f"--physics warp needs a batched MuJoCo task, but {fast}.")
    note = "" if recipe.structured else f" ({fast})"

    # 3. Copies of it, here or in workers. A time limit can only be kept from outside the process.
    workers = workers if args.env_workers else min(workers, MAX_PROCESSES)
    apart = bool(args.env_workers and workers > 1) or args.env_timeout is not None
    before = psutil.Process().memory_info().rss
    try:
        copies += [recipe.make()] if count > 1 else []
    except Exception:
        workers, apart, note = count, True, f", as it opens only once in a process{note}"
    each = max(psutil.Process().memory_info().rss - before, 4000)  # a small one may not show
    require_room(each * (count - 2), f"{count:,} copies of {args.env}", "Lower --num-envs.")
    if not apart and workers > 1:
        with copies.pop() as spare:
            generators = RandomState().state_dict()
            apart = workers_pay_off(spare, count, workers, args.total_steps)
            RandomState().load_state_dict(generators)
    if apart:
        for copy in copies:
            copy.close()
        simulator: Simulator = Workers(recipe, count, workers, timeout(args))
    else:
        simulator = InProcess(copies + [recipe.make() for _ in range(count - len(copies))], recipe)
    simulator.route += note
    return simulator
