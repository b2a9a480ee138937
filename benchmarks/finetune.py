"""Hopper from demonstrations: record a half-trained PPO, clone it, fine-tune with each trainer.

python benchmarks/finetune.py
"""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

import tyro
from common import PAIRINGS, POLICIES, print_table, read_metrics, run_script, save_results, train

from shared.hardware import cores


def score(script: str, folder: Path, *flags: Any) -> float:
    out = run_script(script, "--eval", "--run-dir", folder, "--eval-episodes", 20, *flags)
    return round(json.loads(out.splitlines()[-1])["episodic_return"])


def train_teacher(folder: Path, seed: int, enough: float) -> int:
    """PPO at a constant rate, until its last 100 episodes earn `enough`. Returns its steps."""
    flags = ["--no-anneal-lr", "--seed", seed, "--device", "cpu"]
    steps = read_metrics(folder)[-1]["step"] if folder.exists() else 163_840
    while True:
        last = train("ppo_mujoco", folder, *flags, "--total-steps", steps)[-1]
        if last["charts/return_last_100"] >= enough:
            return int(steps)
        steps += 10_240


def main(
    seeds: tuple[int, ...] = (1, 2, 3),
    teacher_return: float = 750,
    steps: int = 409_600,
    lr: float = 5e-4,
    folder: Path = Path("runs/finetune"),
    save: Path | None = None,
) -> None:
    """The first seed trains the teacher. Runs that `folder` holds already are reused."""
    one_core = ["--device", "cpu", "--env-workers", 1]
    teacher, demos = folder / "teacher", folder / "demos.npz"
    teacher_steps = train_teacher(teacher, seeds[0], teacher_return)
    record = [] if demos.exists() else ["--save-demos", demos]
    taught = score("ppo_mujoco", teacher, "--no-greedy", "--eval-episodes", 50, *record)

    def run(job: tuple[int, str]) -> list[dict[str, Any]]:
        seed, policy = job
        clone, results = folder / f"clone-{policy}-{seed}", []
        train("clone", clone, "--demos", demos, "--policy", policy, "--seed", seed, *one_core[:2])
        cloned = score("clone", clone)
        for pairing in (name for name, kind in POLICIES.items() if kind == policy):
            script, tuned = PAIRINGS[pairing][0], folder / f"{pairing}-{seed}"
            flags = ["--init-from", clone, "--total-steps", steps, "--lr", lr, "--seed", seed]
            training = round(train(script, tuned, *flags, *one_core)[-1]["charts/return_last_100"])
            scores = {"clone": cloned, "tuned": score(script, tuned), "training": training}
            results.append({"pairing": pairing, "seed": seed, **scores})
        return results

    with ThreadPoolExecutor(cores()) as pool:
        jobs = itertools.product(seeds, dict.fromkeys(POLICIES.values()))
        results = [result for group in pool.map(run, jobs) for result in group]

    def cell(pairing: str, key: str) -> str:
        x = [r[key] for r in results if r["pairing"] == pairing]
        return f"{mean(x):,.0f} ({' / '.join(f'{v:,}' for v in x)})"

    print(f"The demonstrations' mean return: {taught:,}, from a teacher of {teacher_steps:,} steps")
    print_table(
        ["Pairing", "Clone", "Fine-tuned", "Its last 100 training episodes"],
        [[name, *(cell(name, key) for key in ("clone", "tuned", "training"))] for name in POLICIES],
    )
    save_results(save, [{"demonstrations": taught, "teacher_steps": teacher_steps}, *results])


if __name__ == "__main__":
    tyro.cli(main)
