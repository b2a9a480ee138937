"""PPO's defaults on the five locomotion tasks: training return over the last 100 episodes.

python benchmarks/ppo_returns.py
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

import tyro
from common import print_table, save_results, train

from shared.hardware import cores

TARGETS = {"Hopper": 2500, "HalfCheetah": 4000, "Walker2d": 3200, "Ant": 2000, "Humanoid": 800}


def main(
    envs: tuple[str, ...] = tuple(TARGETS),
    seeds: tuple[int, ...] = (1, 2, 3),
    folder: Path = Path("runs/ppo_returns"),
    save: Path | None = None,
) -> None:
    """One run a core, each with one physics thread, which changes no result."""

    def run(job: tuple[str, int]) -> dict[str, Any]:
        env, seed = job
        flags = ["--env", env, "--seed", seed, "--device", "cpu", "--env-workers", 1]
        rows = train("ppo_mujoco", folder / f"{env}-{seed}", *flags)
        points = [row for row in rows[::-20][::-1] if "charts/return_last_100" in row]
        curve = [[row["step"], round(row["charts/return_last_100"])] for row in points]
        return {"env": env, "seed": seed, "return": curve[-1][1], "curve": curve}

    with ThreadPoolExecutor(cores()) as pool:
        results = list(pool.map(run, itertools.product(envs, seeds)))
    returns = {env: [r["return"] for r in results if r["env"] == env] for env in envs}
    print_table(
        ["Task", "Mean", f"Seeds {', '.join(map(str, seeds))}", "Target"],
        [
            [env, f"{mean(x):,.0f}", " / ".join(f"{v:,}" for v in x), f"{TARGETS.get(env, 0):,}"]
            for env, x in returns.items()
        ],
    )
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
