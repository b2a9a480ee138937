"""The control scripts' defaults on MuJoCo: training return over the last 100 episodes.

python benchmarks/control_returns.py --pairing ppo
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import tyro
from common import PAIRINGS, print_table, save_results, train

from shared.hardware import cores

TARGETS = {
    "ppo": {"Hopper": 2500, "HalfCheetah": 4000, "Walker2d": 3200, "Ant": 2000, "Humanoid": 800},
    "fpo": {"Hopper": 2000, "HalfCheetah": 2000, "Walker2d": 1500},
    "dppo-flow": {"Hopper": 1500, "HalfCheetah": 1500, "Walker2d": 1500},
    "dppo-diffusion": {"Hopper": 1500, "HalfCheetah": 1500, "Walker2d": 1500},
}


def main(
    pairing: Literal["ppo", "fpo", "dppo-flow", "dppo-diffusion"] = "ppo",
    envs: tuple[str, ...] = (),
    seeds: tuple[int, ...] = (1, 2, 3),
    folder: Path = Path("runs/control_returns"),
    save: Path | None = None,
) -> None:
    """One run a core, each with one physics thread, which changes no result.

    Runs that `folder` holds already are reused, so empty it after changing a script.
    """
    targets, (script, *choice) = TARGETS[pairing], PAIRINGS[pairing]
    envs = envs or tuple(targets)

    def run(job: tuple[str, int]) -> dict[str, Any]:
        env, seed = job
        flags = [*choice, "--env", env, "--seed", seed, "--device", "cpu", "--env-workers", 1]
        rows = train(script, folder / f"{pairing}-{env}-{seed}", *flags)
        points = [row for row in rows[::-20][::-1] if "charts/return_last_100" in row]
        curve = [[row["step"], round(row["charts/return_last_100"])] for row in points]
        return {"env": env, "seed": seed, "return": curve[-1][1], "curve": curve}

    with ThreadPoolExecutor(cores()) as pool:
        results = list(pool.map(run, itertools.product(envs, seeds)))
    returns = {env: [r["return"] for r in results if r["env"] == env] for env in envs}
    print_table(
        ["Task", "Mean", f"Seeds {', '.join(map(str, seeds))}", "Target"],
        [
            [env, f"{mean(x):,.0f}", " / ".join(f"{v:,}" for v in x), f"{targets.get(env, 0):,}"]
            for env, x in returns.items()
        ],
    )
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
