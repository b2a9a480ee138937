"""What each of PPO's departures from the paper is worth: switch it off, and train on five tasks.

    python benchmarks/ablation.py

The defaults' returns are those of cells.json. Finished runs under runs/ablation are skipped and
others resumed, so empty it after changing the script.
"""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, variance
from typing import Any

import cells
import tyro
from common import print_table, save_results, train

from shared.errors import reported, require
from shared.hardware import cores

TASKS = ("Hopper", "HalfCheetah", "Walker2d", "Ant", "Humanoid")
PAPER = """--num-envs 1 --num-steps 2048 --minibatch-size 64 --epochs 10
    --optimizer adam --lr 3e-4 --critic-lr 3e-4 --std-lr 3e-4 --weight-decay 0 --gamma 0.99
    --gae-lambda 0.95 --replay 0 --no-layer-norm --exploration 0
    --min-advantage-std 0 --init-std 1"""
# Each departure, with the flags that switch it off.
DEPARTURES = {
    "SOAP": "--optimizer adam",
    "layer norms": "--no-layer-norm",
    "the critic's replay": "--replay 0",
    "those three together": "--optimizer adam --no-layer-norm --replay 0",
    "the entropy bonus": "--exploration 0 --min-advantage-std 0",
    "weight decay": "--weight-decay 0",
    "three rates": "--critic-lr 1.5e-3 --std-lr 1.5e-3",
    "our gamma and lambda": "--gamma 0.99 --gae-lambda 0.95",
    "low first noise": "--init-std 1",
    "all of these: the paper's PPO": PAPER,
}
Returns = dict[str, list[float]]  # by task, one for each seed


def change(returns: Returns, defaults: Returns) -> tuple[float, float]:
    """The mean over tasks of the relative change, and its standard error."""
    changes, variances = [], []
    for task, own in returns.items():
        usual = defaults[task]
        ratio = mean(own) / mean(usual)
        changes.append(ratio - 1)
        # A few seeds may agree by chance, so they count as at least as noisy as the defaults' are.
        noise = max(variance(own), variance(usual)) / len(own)
        variances.append((noise + ratio**2 * variance(usual) / len(usual)) / mean(usual) ** 2)
    return mean(changes), math.sqrt(sum(variances)) / len(variances)


def run(without: str, task: str, seed: int) -> dict[str, Any]:
    folder = Path("runs/ablation", re.sub(r"\W+", "_", without), f"{task}-{seed}")
    flags = ["--env", task, "--seed", seed, "--env-workers", 1, "--device", "cpu"]
    flags += DEPARTURES[without].split()
    final = train("ppo_mujoco", folder, *flags)[-1]["charts/return_last_100"]
    return {"without": without, "task": task, "seed": seed, "return": round(final)}


def main(seeds: tuple[int, ...] = (43, 44), save: Path | None = None) -> None:
    """Runs one job on each core."""
    by_id = {cell["id"]: cell["runs"] for cell in cells.all_cells(cells.read())}
    defaults = {task: [x["final"] for x in by_id[f"ppo-{task.lower()}"]] for task in TASKS}
    require(len(seeds) > 1, "A standard error needs at least two --seeds.")
    jobs = [(name, task, seed) for name in DEPARTURES for task in TASKS for seed in seeds]
    with ThreadPoolExecutor(cores()) as pool:
        results = list(pool.map(lambda job: run(*job), jobs))

    table = [["nothing", "", *(f"{mean(defaults[task]):,.0f}" for task in TASKS), "", ""]]
    for name, flags in DEPARTURES.items():
        own = [x for x in results if x["without"] == name]
        returns = {task: [x["return"] for x in own if x["task"] == task] for task in TASKS}
        steady = {task: x for task, x in returns.items() if task != "Humanoid"}
        changes = ("{:+.0%} ± {:.0%}".format(*change(x, defaults)) for x in (returns, steady))
        means = (f"{mean(x):,.0f}" for x in returns.values())
        table.append([name, "" if flags == PAPER else f"`{flags}`", *means, *changes])
    print_table(["Without", "Flags", *TASKS, "Change", "Change on the first four"], table)
    save_results(save, results)


if __name__ == "__main__":
    with reported():
        tyro.cli(main)
