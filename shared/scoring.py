"""`--eval` for the control scripts: play a policy, print its score, film or record it."""

import copy
import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shared.errors import require
from shared.flags import is_remote, marked
from shared.hardware import RandomState
from shared.make_envs import RecordingFlags, make_envs
from shared.run import load_trained, run_training
from shared.vector_env import VectorEnv


def evaluate(args: RecordingFlags, envs: VectorEnv, agent: Any) -> dict[str, float]:
    if not run_training(agent):
        return score(args, envs, agent, load_agent(args, envs, agent))
    with ExitStack() as stack:  # training must go on as if this had not happened
        stack.callback(RandomState().load_state_dict, RandomState().state_dict())
        if run_training(envs):
            require(not is_remote(args.env), "Remote environments cannot be scored while training.")
            args = copy.copy(args)
            args.eval = True
            envs = stack.enter_context(make_envs(args))
        return score(args, envs, agent, load_trained(args, agent=agent)["step"])


def load_agent(args: RecordingFlags, envs: VectorEnv, agent: Any) -> int:
    """Returns the checkpoint's step."""
    from shared.init_from import check_action_units
    from shared.resuming import check_unchanged, read_config

    config = read_config(args)
    check_unchanged(args, config, marked(args, "adjustable") | {"seed", "env_kwargs", "replan"})
    check_action_units(config, envs)
    checkpoint = load_trained(args, agent=agent)
    if "envs" in checkpoint["state"]:
        envs.check_name(checkpoint["state"]["envs"]["name"])
    return checkpoint["step"]


@torch.no_grad()
def score(args: RecordingFlags, envs: VectorEnv, agent: Any, step: int) -> dict[str, float]:
    """Episodes are played one after another.

    Taking the first to end among parallel copies would favour the short ones.
    """
    if args.save_demos:
        from shared.demo_files import Demos, check_destination, write_demos

        check_destination(Path(args.save_demos))
    device, replan = next(agent.parameters()).device, getattr(args, "replan", None)
    record: list[tuple] = []

    def play_episode(film: Callable[[], object] = lambda: None) -> None:
        """One that a remote client does not see through from start to end leaves no trace."""
        steps, counted = [], len(envs.finished)
        while True:
            plan = agent.act(torch.as_tensor(envs.obs, device=device), args.greedy).cpu().numpy()
            is_chunk = plan.ndim == 3  # [1, H, A]
            for action in plan.swapaxes(0, 1)[:replan] if is_chunk else [plan]:
                film()
                obs, outcome = envs.obs, envs.step(action)
                if args.save_demos:
                    taken = envs.action_map(action).reshape(1, -1)
                    steps.append((obs, taken, outcome["reward"], outcome["terminated"]))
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
    result |= {"episodic_return_std": float(returns.std()), "step": step}
    print(json.dumps(result))
    return result
