"""TwoGoals: clone clumsy scripted throws at both goals, fine-tune, and see which goals are kept.

python benchmarks/two_goals.py --picture docs/two_goals.png
"""

import importlib
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from common import PAIRINGS, POLICIES, print_table, save_results

from envs.two_goals import GOALS, RADIUS
from shared.cli import parse_args
from shared.errors import import_extra
from shared.formats.demo_files import read_demos

TITLES = ["Gaussian, PPO", "Flow, FPO", "Flow, DPPO", "Diffusion, DPPO"]
SETTINGS = {
    "ppo": "--lr 1e-3",
    "fpo": "--lr 5e-4",
    "dppo-flow": "--lr 1e-3 --noise-level 0.3",
    "dppo-diffusion": "--lr 1e-3",
}
STAGES = ("cloned", "fine-tuned")


def run(name: str, *flags: Any) -> None:
    script = importlib.import_module(f"algos.{name}")
    script.main(parse_args(script.Args, [str(flag) for flag in flags]))


def throws(name: str, folder: Path) -> np.ndarray:
    """A thousand sampled actions of a trained policy."""
    record = ["--no-greedy", "--eval-episodes", 1000, "--save-demos", folder / "throws.npz"]
    run(name, "--eval", "--run-dir", folder, *record)
    return read_demos(str(folder / "throws.npz"), None, []).actions


def experiment(pairing: str, seed: int, steps: int, folder: Path) -> list[np.ndarray]:
    """The throws of the clone and of the fine-tuned policy."""
    policy, script = POLICIES[pairing], PAIRINGS[pairing][0]
    demos, clone, tuned = folder / "demos.npz", folder / "clone", folder / "tuned"
    aims = np.tile(GOALS, (1000, 1)) + np.random.default_rng(seed).normal(0, 0.25, (2000, 2))
    np.savez(demos, states=np.zeros((2000, 1)), actions=aims, traj_lengths=np.ones(2000))
    source = ["--demos", demos, "--normalization", "none", "--env", "TwoGoals", "--policy", policy]
    run("clone", *source, "--total-steps", 3000, "--lr", 1e-2, "--seed", seed, "--run-dir", clone)
    tuning = ["--init-from", clone, "--total-steps", steps, "--critic-warmup", 1]
    run(script, *tuning, *SETTINGS[pairing].split(), "--seed", seed, "--run-dir", tuned)
    return [throws("clone", clone), throws(script, tuned)]


def draw(actions: list[list[np.ndarray]], path: Path) -> None:
    plt = import_extra("matplotlib.pyplot", "bench")
    figure, axes = plt.subplots(2, len(actions), figsize=(10, 3.6), layout="constrained")
    for column, title, stages in zip(axes.T, TITLES, actions, strict=True):
        column[0].set_title(title)
        for axis, points in zip(column, stages, strict=True):
            for goal in GOALS:
                axis.add_patch(plt.Circle(goal, RADIUS, color="#cfe8cf"))
            axis.scatter(*points.T, s=4, color="#1f3b73", alpha=0.4, linewidths=0, zorder=2)
            axis.set(xlim=(-1.05, 1.05), ylim=(-0.7, 0.7), xticks=[], yticks=[], aspect=1)
    for axis, stage in zip(axes[:, 0], STAGES, strict=True):
        axis.set_ylabel(stage)
    figure.savefig(path, dpi=110)


def main(
    seeds: tuple[int, ...] = (1, 2, 3),
    steps: int = 51_200,
    picture: Path | None = None,
    save: Path | None = None,
) -> None:
    """The picture shows the first seed."""
    actions, results, table = {}, [], []
    for name in PAIRINGS:
        cells: list[list[str]] = [[], []]
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
                actions[name, seed] = experiment(name, seed, steps, Path(folder))
            for stage, points, cell in zip(STAGES, actions[name, seed], cells, strict=True):
                hits = (np.linalg.norm(points[:, None] - GOALS, axis=2) < RADIUS).mean(axis=0)
                results.append({"pairing": name, "seed": seed, "stage": stage, "hits": list(hits)})
                cell.append(f"{100 * hits[0]:.0f} + {100 * hits[1]:.0f}")
        table.append([name, *map(", ".join, cells)])
    print_table(["Hits in %, left + right, by seed", "Cloned", "Fine-tuned"], table)
    if picture:
        draw([actions[name, seeds[0]] for name in PAIRINGS], picture)
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
