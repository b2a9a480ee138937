"""`--eval` for the control scripts: play a trained policy, print its score, perhaps film it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shared.config import ADJUSTABLE, check_unchanged, read_config
from shared.run import load_trained
from shared.vector_env import VectorEnv
from shared.video import filming


@torch.no_grad()
def evaluate(args: Any, envs: VectorEnv, agent: Any) -> dict[str, float]:
    """Score `agent.best_action` over whole episodes, played one after another.

    Taking the first episodes to end among parallel copies would favour the short ones.
    """
    check_unchanged(args, read_config(args), ADJUSTABLE | {"seed", "env_kwargs"})
    step = load_trained(args, agent=agent)
    device = next(agent.parameters()).device

    def play(episodes: int, film: Any = None) -> None:
        while len(envs.finished) < episodes:
            if film:
                film()
            action = agent.best_action(torch.as_tensor(envs.obs, device=device))
            envs.step(action.cpu().numpy())

    if args.video:
        with filming(envs.simulator.envs[0], Path(args.run_dir, "video.mp4")) as film:  # type: ignore[attr-defined]
            play(1, film)
    play(args.eval_episodes)

    spread = float(np.std([episode_return for episode_return, _, _ in envs.finished]))
    result = {name.removeprefix("charts/"): x for name, x in envs.episode_stats().items()}
    del result["return_last_100"]
    result |= {"episodic_return_std": spread, "step": step}
    print(json.dumps(result))
    return result
