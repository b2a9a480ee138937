"""`--eval` for the control scripts: play a trained policy, print its score, film or record it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shared.config import ADJUSTABLE, check_unchanged, is_remote, read_config
from shared.demo_files import Demos, check_destination, write_demos
from shared.pretrained import check_action_units
from shared.run import load_trained
from shared.vector_env import VectorEnv
from shared.video import filming


@torch.no_grad()
def evaluate(args: Any, envs: VectorEnv, agent: Any) -> dict[str, float]:
    """Score `agent.act`, which gives an action or a chunk of them, over whole episodes.

    They are played one after another: taking the first to end among parallel copies would favour
    the short ones.
    """
    config = read_config(args)
    check_unchanged(args, config, ADJUSTABLE | {"seed", "env_kwargs", "replan"})
    check_action_units(config, envs)
    checkpoint = load_trained(args, agent=agent)
    if "envs" in checkpoint["state"]:
        envs.check_name(checkpoint["state"]["envs"]["name"])
    if args.save_demos:
        check_destination(Path(args.save_demos))
    device = next(agent.parameters()).device
    record: list[tuple] = []

    def play_episode(film: Callable[[], object] = lambda: None) -> None:
        """One that a remote client does not see through from start to end leaves no trace."""
        steps, counted = [], len(envs.finished)
        while True:
            plan = agent.act(torch.as_tensor(envs.obs, device=device), args.greedy).cpu().numpy()
            for action in plan.swapaxes(0, 1)[: args.replan] if plan.ndim == 3 else [plan]:
                film()
                obs, outcome = envs.obs, envs.step(action)
                if args.save_demos:
                    taken = envs.action_map(action).reshape(1, -1)
                    steps.append((obs, taken, outcome["reward"], outcome["terminated"]))
                if not envs.lengths[0]:
                    record.extend(steps if len(envs.finished) > counted else [])
                    return

    if args.video:
        with filming(envs.simulator.envs[0], Path(args.run_dir, "video.mp4")) as film:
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
    result |= {"episodic_return_std": float(returns.std()), "step": checkpoint["step"]}
    print(json.dumps(result))
    return result
