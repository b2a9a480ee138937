"""Stable-Baselines3's PPO with nothing set but the task, for the cells to stand beside.

    python benchmarks/sb3_defaults.py --env CartPole

Prints the mean return of its last 100 training episodes.
"""

import json
from statistics import mean

import gymnasium as gym
import torch
import tyro

from shared.errors import import_extra, reported
from shared.simulators.gym_envs import make_env


def main(env: str, steps: int = 1_000_000, seed: int = 1) -> None:
    torch.set_num_threads(1)
    task = make_env(env, {})
    if isinstance(task.observation_space, gym.spaces.Dict):
        task = gym.wrappers.FlattenObservation(task)
    model = import_extra("stable_baselines3", "bench").PPO(
        "MlpPolicy", task, seed=seed, device="cpu"
    )
    model.learn(steps)
    print(json.dumps({"episodic_return": mean(float(x["r"]) for x in model.ep_info_buffer)}))


if __name__ == "__main__":
    with reported():
        tyro.cli(main)
