"""`--init-from`: the settings and weights that a run takes from another, with their checks."""

from pathlib import Path
from typing import Any

from torch import nn

from shared.errors import require
from shared.flags import flag, is_remote
from shared.normalizers import ObservationNormalizer
from shared.pretrained import FinetuneFlags
from shared.storage.checkpoints import CHECKPOINT, load_checkpoint
from shared.storage.resuming import check_types, open_config
from shared.vector_env import VectorEnv

SHAPE = {"hidden_size": 1, "horizon": 1, "depth": 2}  # as taken where a script has no such flag
SAMPLER = ("policy", "replan", "denoise_steps", "init_std", "min_std", "noise_level")
TRAINERS = {"gaussian": "ppo_mujoco.py", "flow": "fpo.py or dppo.py", "diffusion": "dppo.py"}


def policy_kind(settings: dict[str, Any]) -> str:
    """ppo_mujoco.py and fpo.py train one kind each, and so have no --policy."""
    return settings.get("policy", "flow" if "denoise_steps" in settings else "gaussian")


def source_config(args: FinetuneFlags) -> dict[str, Any]:
    config = open_config(str(args.init_from), "--init-from")
    require("hidden_size" in config, f"{args.init_from} holds no control policy to start from.")
    check_types({name: config[name] for name in SHAPE if name in config}, args, args.init_from)
    return SHAPE | config | {"policy": policy_kind(config)}


def inherited_defaults(args: FinetuneFlags) -> dict[str, Any]:
    """What a fine-tuning run's flags default to. `args` holds the script's usual defaults."""
    config = source_config(args)
    names = [name for name in (*SHAPE, *SAMPLER) if hasattr(args, name) and name in config]
    if config["policy"] == "gaussian":  # so that copy_policy, not the parser, refuses it
        names = [name for name in names if name not in ("policy", "denoise_steps")]
    env = {"env": config["env"] or "", "env_kwargs": config["env_kwargs"]}
    env |= {"env_wrappers": config.get("env_wrappers", [])} if hasattr(args, "env_wrappers") else {}
    own = dict(args.finetune_defaults)
    steps = config.get("replan") or config["horizon"]  # in a decision
    own |= {name: round(x**steps, 4) for name, x in getattr(args, "finetune_discounts", {}).items()}
    inherited = {name: config[name] for name in names}
    if "denoise_steps" in own:  # a flow can be sampled in more steps than its source took
        inherited["denoise_steps"] = max(own["denoise_steps"], config.get("denoise_steps", 0))
    return own | inherited | env


def check_action_units(config: dict[str, Any], envs: VectorEnv) -> None:
    """A policy cloned without an environment took its actions' bounds to be -1 and 1."""
    space = envs.action_map
    known = config["env"] and not ("demos" in config and is_remote(config["env"]))
    require(
        known or not (space.discrete or space.centre.any() or (space.radius != 1).any()),
        f"The policy was cloned without --env, and {envs.name}'s actions do not span [-1, 1].\n"
        f"Clone it again with --env {envs.name}.",
    )


def copy_policy(args: FinetuneFlags, envs: VectorEnv, agent: nn.Module) -> None:
    """Copy in the policy and its observation statistics. The critic starts afresh."""
    own = str(args.run_dir)
    resumed = args.resume and Path(own, CHECKPOINT).exists()
    if resumed and load_checkpoint(Path(own), open_config(own)["run_id"])["state"]:
        return  # the run has weights of its own by now, and the source may be gone
    source, config = str(args.init_from), source_config(args)
    theirs, ours = config["policy"], policy_kind(vars(args))
    require(
        theirs == ours,
        f"{source} holds a {theirs} policy, and this run would train a {ours} one.\n"
        f"Fine-tune it with {TRAINERS.get(theirs)}, or clone a {ours} policy.",
    )
    check_action_units(config, envs)
    state = load_checkpoint(Path(source), config["run_id"])["state"]
    require("agent" in state, f"{source} has no trained weights yet. Resume it first.")
    envs.check_version(state)
    saved = state["agent"]
    fixed = list(SHAPE)  # the weights fit nothing else
    if any(name.startswith("base.") for name in saved):  # two networks, sharing the steps out
        fixed += ["trained_denoise_steps", "denoise_steps"]
    elif ours == "diffusion":  # it knows only the noise levels of its own schedule
        fixed += ["denoise_steps"]
    for name in fixed:
        value = config.get(name, 1)
        require(
            getattr(args, name, SHAPE.get(name)) == value,
            f"The policy in {source} needs {flag(name)} {value}, in a script that has that flag.",
        )

    weights = agent.state_dict()
    for name, fresh in weights.items():
        if name.startswith("critic."):
            continue
        value = saved.get(name, saved.get(name.replace("base.", "actor.", 1)))
        found = "missing" if value is None else list(value.shape)
        require(
            found == list(fresh.shape),
            f"The policy in {source} does not fit {args.env}: its {name} is {found}, not "
            f"{list(fresh.shape)}.\nThe observations and actions must be those it was trained on.",
        )
        weights[name] = value
    require(("log_std" in saved) == ("log_std" in weights), f"{source} has continuous actions.")
    agent.load_state_dict(weights)
    for module in agent.modules():
        if isinstance(module, ObservationNormalizer):
            module.unscale_constant_features()
    rollout = args.num_envs * args.num_steps * vars(args).get("replan", 1)
    if args.total_steps < (warmup := args.critic_warmup * rollout) + rollout:
        print(f"warning: --critic-warmup takes {warmup:,} steps: the policy will not change.")
