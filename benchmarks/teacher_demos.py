"""Record an actor of the RL Baselines3 Zoo, as demonstrations to clone.

    python benchmarks/teacher_demos.py --teacher Hopper_ppo_policy.npz --out hopper.npz

The teacher's file holds its three layers (w0, b0 to w2, b2, each w as [inputs, outputs]), its
`activation`, its `log_std`, and its observation statistics (obs_mean, obs_std, obs_clip).
"""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tyro

from shared.errors import reported
from shared.formats.demo_files import Demos, check_destination, write_demos
from shared.simulators.gym_envs import make_env

ACTIVATIONS: dict[str, Callable] = {"tanh": np.tanh, "relu": lambda x: x.clip(min=0)}


def mean_action(actor: dict[str, np.ndarray], obs: np.ndarray) -> np.ndarray:
    x = (obs - actor["obs_mean"]) / (actor["obs_std"] + 1e-6)
    x = x.clip(-actor["obs_clip"], actor["obs_clip"])
    for layer in "01":
        x = ACTIVATIONS[str(actor["activation"])](x @ actor[f"w{layer}"] + actor[f"b{layer}"])
    return x @ actor["w2"] + actor["b2"]


def main(teacher: Path, out: Path, env: str = "Hopper", episodes: int = 50, seed: int = 0) -> None:
    check_destination(out)
    actor, task, rng = dict(np.load(teacher)), make_env(env, {}), np.random.default_rng(seed)
    steps, lengths = list[tuple](), list[int]()
    for episode in range(episodes):
        obs, ended, start = task.reset(seed=seed + episode)[0], False, len(steps)
        while not ended:
            action = rng.normal(mean_action(actor, obs), np.exp(actor["log_std"])).clip(-1, 1)
            next_obs, reward, terminated, truncated, _ = task.step(action)
            steps.append((obs, action, reward, terminated))
            obs, ended = next_obs, terminated or truncated
        lengths.append(len(steps) - start)
    observations, actions, rewards, ends = map(np.array, zip(*steps, strict=True))
    write_demos(out, Demos(observations, actions, np.array(lengths), env), rewards, ends)
    print(json.dumps({"episodic_return": rewards.sum() / episodes}))


if __name__ == "__main__":
    with reported():
        tyro.cli(main)
