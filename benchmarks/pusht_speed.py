"""Push-T's batched version against gym-pusht, on random actions and one core.

python benchmarks/pusht_speed.py
"""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro
from common import compare_speeds, save_results, warn_if_busy

from envs.pusht import TIME_LIMIT
from envs.pusht_batch import PushTBatch


def batched(worlds: int) -> dict[str, float]:
    batch, rng = PushTBatch(worlds, TIME_LIMIT, ()), np.random.default_rng(0)
    batch.reset(list(range(worlds)))
    start, steps = time.perf_counter(), 5 * TIME_LIMIT
    for _ in range(steps):
        batch.step(rng.uniform(-1, 1, (worlds, 2)), np.zeros(worlds, bool))
    return {"sps": worlds * steps / (time.perf_counter() - start)}


def package(episodes: int) -> dict[str, float]:
    env, rng = gym.make("gym_pusht:gym_pusht/PushT-v0"), np.random.default_rng(0)
    start = time.perf_counter()
    for seed in range(episodes):
        env.reset(seed=seed)
        for _ in range(TIME_LIMIT):
            env.step(rng.uniform(0, 512, 2))
    return {"sps": episodes * TIME_LIMIT / (time.perf_counter() - start)}


def main(worlds: int = 32, repeats: int = 3, save: Path | None = None) -> None:
    warn_if_busy()
    jobs: dict[str, tuple] = {"PushT": (batched, worlds), "gym-pusht": (package, 16)}
    save_results(save, compare_speeds(f"{worlds} worlds", jobs, repeats))


if __name__ == "__main__":
    tyro.cli(main)
