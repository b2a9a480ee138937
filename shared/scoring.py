"""`--eval` for the control scripts: play a policy, print its score, film or record it."""

import copy
import inspect
import json
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shared.errors import UserError, require, warn
from shared.flags import is_remote, marked
from shared.hardware import RandomState, seed_generators
from shared.make_envs import RecordingFlags
from shared.pretrained import check_action_units
from shared.run import load_trained, run_training
from shared.storage.checkpoints import load_checkpoint, restore, storable, write_checkpoint
from shared.storage.files import set_aside
from shared.storage.resuming import check_unchanged, read_config
from shared.vector_env import VectorEnv

BEST = "best.pt"


def headline(result: dict[str, float], prefix: str) -> dict[str, float]:
    kept = ("episodic_return", "success_rate", "info")
    return {prefix + name: x for name, x in result.items() if name.partition("/")[0] in kept}


def evaluate(args: RecordingFlags, envs: VectorEnv, agent: Any) -> dict[str, float]:
    if run := run_training(agent):
        result = score_in_training(args, envs, agent) | {"step": run.row.get("step", run.step)}
    else:
        step = load_agent(args, envs, agent)
        if args.export:
            from shared.export import export

            export(args, envs, agent, read_config(args)["run_id"])
        result = score(args, envs, agent) | {"step": step}
        # Denoising from zero can be far worse than sampling, for a policy with several modes.
        if args.greedy and hasattr(agent, "denoise_steps") and not is_remote(args.env):
            result |= sampled_score(args, envs, agent)
    print(json.dumps(result))
    return result


def sampled_score(args: RecordingFlags, envs: VectorEnv, agent: Any) -> dict[str, float]:
    """From the same starts."""
    args = copy.copy(args)
    args.greedy, args.video, args.save_demos = False, False, None
    envs.restart()
    return headline(score(args, envs, agent), "sampled_")


def score_in_training(args: RecordingFlags, envs: VectorEnv, agent: Any) -> dict[str, float]:
    """On a separate environment, from the same starts each time. Training is none the wiser."""
    with ExitStack() as stack:
        stack.callback(RandomState().load_state_dict, RandomState().state_dict())
        seed_generators(args.seed)
        if run_training(envs):
            envs = envs.scoring_copy()
            seed_generators(args.seed)
            envs.restart()
        return score(args, envs, agent)


def keep_best(args: RecordingFlags, envs: VectorEnv, agent: Any) -> dict[str, float]:
    run, result = run_training(agent), score_in_training(args, envs, agent)
    assert run, "hand the agent to Run, as one of its parts"
    mine = {"run_id": run.config["run_id"], "step": envs.steps, "score": result["episodic_return"]}
    path, best = run.folder / BEST, {}
    try:
        best = load_checkpoint(run.folder, mine["run_id"], BEST) if path.exists() else {}
    except UserError:
        aside = set_aside(path, "best.damaged.pt")
        warn(f"{path} is damaged or another run's. It is now {aside}, and the best starts afresh.")
    if mine["score"] >= best.get("score", -math.inf):
        state = {"agent": storable(agent.state_dict(), False, "agent")}
        write_checkpoint(run.folder, mine | {"state": state}, BEST)
    return headline(result, "eval/")


def load_agent(args: RecordingFlags, envs: VectorEnv, agent: Any) -> int:
    """Returns the checkpoint's step."""
    config = read_config(args)
    check_unchanged(args, config, marked(args, "adjustable") | {"seed", "env_kwargs", "replan"})
    check_action_units(config, envs)
    checkpoint = load_trained(args, agent=agent)
    envs.check_version(checkpoint["state"])
    if "envs" in checkpoint["state"]:
        envs.check_name(checkpoint["state"]["envs"]["name"])
    if args.best:
        folder = Path(str(args.run_dir))
        require((folder / BEST).exists(), f"{folder} has no {BEST}. Train with --eval-every.")
        checkpoint = load_checkpoint(folder, config["run_id"], BEST)
        restore(checkpoint, {"agent": agent})
    return checkpoint["step"]


def legal_actions(envs: VectorEnv, agent: Any, device: torch.device) -> list[torch.Tensor]:
    """The last argument of `agent.act`, if the environment has a mask and the agent takes one."""
    if envs.action_mask is None or "mask" not in inspect.signature(agent.act).parameters:
        return []
    return [torch.as_tensor(envs.action_mask, device=device)]


@torch.no_grad()
def score(args: RecordingFlags, envs: VectorEnv, agent: Any) -> dict[str, float]:
    """Episodes are played one after another.

    Taking the first to end among parallel copies would favour the short ones.
    """
    if args.save_demos:
        from shared.formats.demo_files import Demos, check_destination, write_demos

        check_destination(Path(args.save_demos))
    device, replan = next(agent.parameters()).device, getattr(args, "replan", None)
    record: list[list[np.ndarray]] = []

    def play_episode(film: Callable[[], object] = lambda: None) -> None:
        """One that a remote client does not see through from start to end leaves no trace."""
        steps, counted = [], len(envs.finished)
        while True:
            obs = (
                envs.obs if isinstance(envs.obs, dict) else torch.as_tensor(envs.obs, device=device)
            )
            plan = agent.act(obs, args.greedy, *legal_actions(envs, agent, device)).cpu().numpy()
            is_chunk = plan.ndim == 3  # [1, H, A]
            for action in plan.swapaxes(0, 1)[:replan] if is_chunk else [plan]:
                film()
                obs, outcome = envs.obs, envs.step(action)
                if args.save_demos:
                    taken = envs.action_map(action).reshape(len(action), -1)
                    row = obs, taken, outcome["reward"], outcome["terminated"]
                    if outcome.get("valid", [True])[0]:
                        steps.append([torch.as_tensor(x[:1]).cpu().numpy() for x in row])
                if not envs.lengths[0]:
                    record.extend(steps if len(envs.finished) > counted else [])
                    return

    if args.video:
        from shared.video import filming

        with filming(envs.simulator.envs[0], Path(str(args.run_dir), "video.mp4")) as film:
            play_episode(film)
    while len(envs.finished) < args.eval_episodes:
        play_episode()

    returns, lengths, _ = map(np.array, zip(*envs.finished, strict=True))
    if args.save_demos:
        obs, actions, rewards, terminated = map(np.concatenate, zip(*record, strict=True))
        source = (envs.name, {}) if is_remote(args.env) else (args.env, args.env_kwargs)
        demos = Demos(obs, actions, lengths, *source)
        write_demos(Path(args.save_demos), demos, rewards, terminated)
        print(f"Recorded {len(lengths):,} episodes in {args.save_demos}")

    result = {name.removeprefix("charts/"): x for name, x in envs.episode_stats().items()}
    del result["return_last_100"]
    return result | {"episodic_return_std": float(returns.std())}
