"""`--init-from`: the settings and weights that a run takes from another, usually from a clone."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from shared.config import RunFlags
from shared.errors import require, warn
from shared.flags import Whole, flag, is_remote
from shared.normalizers import ObservationNormalizer
from shared.simulators.spaces import Interface
from shared.storage.checkpoints import CHECKPOINT, load_checkpoint
from shared.storage.resuming import Config, check_types, open_config, peek
from shared.vector_env import VectorEnv

# The flags that shape a policy's weights, each with its value in a script that lacks it.
SHAPE: Config = {"hidden_size": 1, "horizon": 1, "depth": 2, "layer_norm": False}
SAMPLER = ("policy", "replan", "denoise_steps", "init_std", "min_std", "noise_level")
TRAINERS = {"gaussian": "ppo_mujoco.py", "flow": "fpo.py or dppo.py", "diffusion": "dppo.py"}


@dataclass(kw_only=True)
class FinetuneFlags:
    """Starting from another run's policy."""

    init_from: str | None = None
    """Fine-tune the policy in this run folder, with more careful defaults: see docs/clone.md."""
    critic_warmup: Whole = 20
    """With --init-from, the first iterations, in which only the critic learns."""
    finetune_defaults: ClassVar[dict] = {}  # a script's own, in place of its usual defaults


def policy_kind(settings: Config) -> str:
    """ppo_mujoco.py and fpo.py train one kind each, and so have no --policy."""
    return settings.get("policy", "flow" if "denoise_steps" in settings else "gaussian")


def inherited_defaults(args: FinetuneFlags) -> Config:
    """The script's `finetune_defaults`, and the source's own policy and environment."""
    source = open_config(str(args.init_from), "--init-from")
    require("hidden_size" in source, f"{args.init_from} holds no control policy to start from.")
    check_types({name: source[name] for name in SHAPE if name in source}, args, args.init_from)
    source = SHAPE | source | {"policy": policy_kind(source), "env": source["env"] or ""}
    # A Gaussian has no sampler to hand down. Where a script needs one, load_pretrained refuses it.
    sampler = ("init_std",) if source["policy"] == "gaussian" else SAMPLER
    names = {*SHAPE, *sampler, "env", "env_kwargs", "env_wrappers", "all_groups", "image_size"}
    names &= vars(args).keys()
    defaults = args.finetune_defaults | {name: source[name] for name in names if name in source}
    replan = vars(args).get("replan") or source.get("replan") or source["horizon"]
    for name, discount in getattr(args, "finetune_discounts", {}).items():
        defaults[name] = round(discount**replan, 4)
    if least := args.finetune_defaults.get("denoise_steps"):  # a flow may take more steps
        defaults["denoise_steps"] = max(least, defaults["denoise_steps"])
    return defaults


def known_interface(args: RunFlags) -> Interface:
    """That of the policy which this command will load, if any. It is checked once it is loaded."""
    own = args.run_dir if args.resume or args.eval else None
    folders = filter(None, (own, getattr(args, "init_from", None)))
    parts = (peek(folder, part) for folder in folders for part in ("envs", "demos"))
    return Interface.stored(next(filter(None, parts), {}))


def hand_over(config: Config, state: dict[str, Any], envs: VectorEnv, same_task: bool) -> None:
    """Hold the environments to the interface in a checkpoint's `state`."""
    learned = Interface.stored(state.get("envs", state.get("demos", {})))
    remedy = "Give the --env, --env-kwargs and --env-wrappers that it learned with."
    if not same_task:
        remedy += " Only a gymnasium.RewardWrapper may differ."
    if not config["env"] or ("demos" in config and is_remote(config["env"])):
        remedy = f"Clone it again with --env {envs.name}, or run it where it was recorded."
        if not learned.action_range:
            learned.actions = f"{envs.action_size} in [-1, 1]"  # it was cloned without any bounds
    envs.adopt(learned, remedy, same_task)


def load_pretrained(args: FinetuneFlags, envs: Any, agent: nn.Module) -> None:
    """With --init-from, copy in the policy and its observation statistics, but not the critic."""
    folder, own = args.init_from, SHAPE | vars(args)
    if not folder:
        return
    run = own["run_dir"]
    resumed = own["resume"] and Path(run, CHECKPOINT).exists()
    if resumed and load_checkpoint(Path(run), open_config(run)["run_id"])["state"]:
        return  # the run has weights of its own by now, and the source may be gone
    source = SHAPE | open_config(folder, "--init-from")
    state = load_checkpoint(Path(folder), source["run_id"])["state"]
    require("agent" in state, f"{folder} has no trained weights yet. Resume it first.")
    theirs, ours = policy_kind(source), policy_kind(own)
    sees = bool(state.get("envs", state.get("demos", {})).get("cameras"))
    require(
        sees == bool(envs.interface.cameras) and not (sees and theirs == "gaussian"),
        f"{folder} holds a {theirs} policy {'with' if sees else 'without'} cameras.\n"
        "dppo_pixels.py fine-tunes a flow or diffusion policy that has them, and only such a one.",
    )
    require(
        theirs == ours,
        f"{folder} holds a {theirs} policy, and this run would train a {ours} one.\n"
        f"Fine-tune it with {'its own --policy' if sees else TRAINERS.get(theirs)}, or clone a "
        f"{ours} policy.",
    )
    hand_over(source, state, envs, same_task=False)

    saved, fixed = state["agent"], list(SHAPE)  # the weights fit no other values of these flags
    if sees:  # a clone keeps its encoder in the normaliser's place
        saved = {re.sub(r"^normalizer\.", "encoder.", name): x for name, x in saved.items()}
        fixed += ["image_size"]
    if any(name.startswith("base.") for name in saved):  # two networks, sharing the steps out
        fixed += ["trained_denoise_steps", "denoise_steps"]
    elif ours == "diffusion":  # it knows only the noise levels of its own schedule
        fixed += ["denoise_steps"]
    for name in fixed:
        value = source.get(name)
        switch = flag(name if value else f"no_{name}")
        words = switch if isinstance(value, bool) else f"{flag(name)} {value}"
        needs = f"The policy in {folder} needs {words}"
        require(own.get(name) == value, f"{needs}, in a script that has that flag.")

    weights = {name: x for name, x in agent.state_dict().items() if not name.startswith("critic.")}
    for name, fresh in weights.items():
        weights[name] = saved.get(name, saved.get(name.replace("base.", "actor.", 1)))
        found = "missing" if weights[name] is None else list(weights[name].shape)
        require(
            found == list(fresh.shape),
            f"The policy in {folder} does not fit {own['env']}: its {name} is {found}, not "
            f"{list(fresh.shape)}.\nThe observations and actions must be those it was trained on.",
        )
    require(("log_std" in saved) == ("log_std" in weights), f"{folder} has continuous actions.")
    agent.load_state_dict(weights, strict=False)
    for module in agent.modules():
        if isinstance(module, ObservationNormalizer):
            module.unscale_constant_features()
    rollout = own["num_envs"] * own["num_steps"] * (own.get("replan") or own["horizon"])
    warmup = args.critic_warmup * rollout
    if own["total_steps"] < warmup + rollout:
        warn(f"--critic-warmup takes {warmup:,} steps: the policy will not change.")
