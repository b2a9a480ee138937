"""Hopper from demonstrations: record a half-trained PPO, clone it, fine-tune with each trainer.

python benchmarks/finetune.py
"""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tyro
from common import PAIRINGS, POLICIES, print_table, run_script, save_results, train

from shared.hardware import cores


def score(script: str, folder: Path, *flags: Any) -> float:
    out = run_script(script, "--eval", "--run-dir", folder, "--eval-episodes", 20, *flags)
    return round(json.loads(out.splitlines()[-1])["episodic_return"])


def main(
    seeds: tuple[int, ...] = (1,),
    teacher_steps: int = 204_800,
    steps: int = 1_024_000,
    folder: Path = Path("runs/finetune"),
    save: Path | None = None,
) -> None:
    """The first seed trains the teacher. Runs that `folder` holds already are reused."""
    one_core = ["--device", "cpu", "--env-workers", 1]
    teacher, demos = folder / "teacher", folder / "demos.npz"
    train("ppo_mujoco", teacher, "--total-steps", teacher_steps, "--seed", seeds[0], *one_core)
    record = [] if demos.exists() else ["--save-demos", demos]
    taught = score("ppo_mujoco", teacher, "--no-greedy", "--eval-episodes", 50, *record)

    def run(job: tuple[int, str]) -> list[dict[str, Any]]:
        seed, policy = job
        clone, results = folder / f"clone-{policy}-{seed}", []
        train("clone", clone, "--demos", demos, "--policy", policy, "--seed", seed, *one_core[:2])
        cloned = score("clone", clone)
        for pairing in (name for name, kind in POLICIES.items() if kind == policy):
            script, tuned = PAIRINGS[pairing][0], folder / f"{pairing}-{seed}"
            flags = ["--init-from", clone, "--total-steps", steps, "--seed", seed, *one_core]
            flags += [] if script == "fpo" else ["--lr", 5e-4]  # FPO can break a clone at that
            training = round(train(script, tuned, *flags)[-1]["charts/return_last_100"])
            scores = {"clone": cloned, "tuned": score(script, tuned), "training": training}
            results.append({"pairing": pairing, "seed": seed, **scores})
        return results

    with ThreadPoolExecutor(cores()) as pool:
        jobs = itertools.product(seeds, ("flow", "diffusion", "gaussian"))
        results = [result for group in pool.map(run, jobs) for result in group]

    def cell(pairing: str, key: str) -> str:
        x = [r[key] for r in results if r["pairing"] == pairing]
        return " / ".join(f"{v:,}" for v in x)

    print(f"The demonstrations' mean return: {taught:,}")
    print_table(
        ["Pairing", "Clone", "Fine-tuned", "Its last 100 training episodes"],
        [[name, *(cell(name, key) for key in ("clone", "tuned", "training"))] for name in POLICIES],
    )
    save_results(save, [{"demonstrations": taught}, *results])


if __name__ == "__main__":
    tyro.cli(main)
