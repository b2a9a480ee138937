"""robomimic from scripted demonstrations: clone, then fine-tune through the env client.

python benchmarks/robomimic.py --task Lift
"""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from common import PAIRINGS, POLICIES, ROOT, print_table, read_metrics, save_results

from envs.robomimic import SET_UP
from shared.errors import reported, require


@dataclass
class Recipe:
    demos: int
    noise: float
    clone: str  # flags
    time_limit: int  # in training, and for the headline score
    eval_limit: int  # evaluation plays on to this, to tell a faster policy from a surer one
    steps: int
    eval_episodes: int
    tuning: str  # flags


RECIPES = {
    "Lift": Recipe(
        demos=10,
        noise=0.2,
        clone="--total-steps 700",
        time_limit=50,
        eval_limit=100,
        steps=40_960,
        eval_episodes=200,
        tuning="--gamma 0.97 --gae-lambda 0.85 --lr 5e-4",
    ),
    "Square": Recipe(
        demos=40,
        noise=0.1,
        clone="--total-steps 6000 --hidden-size 128",
        time_limit=200,
        eval_limit=200,
        steps=20_480,
        eval_episodes=50,
        tuning="--gamma 0.99 --gae-lambda 0.9 --lr 1e-4",
    ),
}
TUNING = "--num-steps 256 --minibatch-size 256 --epochs 5 --critic-warmup 3"
OWN_FLAGS = {
    "ppo": "",
    "fpo": "--clip 0.05",
    "dppo-flow": "--finetune-steps 4 --noise-level 0.4",
    "dppo-diffusion": "--finetune-steps 4",
}
PYTHON = Path(os.environ.get("ROBOMIMIC_PYTHON", ROOT / ".venv-robomimic/bin/python"))
NUM_ENVS, DEMO_SEED, CURVE_POINTS = 4, 0, 10


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run(*commands: str, python: Path) -> dict[str, Any]:
    """Run a trainer and its client, or any one command. Returns them, and their wall time."""
    began, processes = time.monotonic(), []
    environ = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    try:
        for command in commands:
            words = shlex.split(command)
            if words[0] == "-m":
                words = [str(python), *words]
            else:
                words = [sys.executable, str(ROOT / words[0]), *words[1:]]
            processes.append(subprocess.Popen(words, env=environ, stdout=sys.stderr))
        # Each of the two would wait for the other if that failed.
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.2)
    finally:
        for process in processes:
            process.terminate()
    require(not any(codes), f"One of these failed, as shown above: {'; '.join(commands)}")
    seconds = round(time.monotonic() - began)
    return {"commands": [f"python {command}" for command in commands], "seconds": seconds}


def curve(folder: Path) -> list[tuple[float, float]]:
    """The step and the training episodes' success, for each tenth of the run."""
    points, rows = [], read_metrics(folder)
    for part in np.array_split(np.array(rows), min(CURVE_POINTS, len(rows))):
        wins = sum(row.get("charts/success_rate", 0) * row["charts/episodes"] for row in part)
        episodes = sum(row["charts/episodes"] for row in part)
        points += [(part[-1]["step"], round(wins / episodes, 3))] if episodes else []
    return points


def main(
    task: Literal["Lift", "Square"] = "Lift",
    pairings: tuple[str, ...] = tuple(PAIRINGS),
    seed: int = 1,
    folder: Path = Path("runs/robomimic"),
    python: Path = PYTHON,
    save: Path | None = None,
) -> None:
    """`python` is the one that has robosuite. What `folder` holds already is not run again."""
    require(python.exists(), f"There is no {python}. In the checkout, run: {SET_UP}")
    require(set(pairings) <= set(PAIRINGS), f"--pairings are among: {', '.join(PAIRINGS)}.")
    recipe, folder = RECIPES[task], folder / f"{task.lower()}-{seed}"
    folder.mkdir(parents=True, exist_ok=True)

    def at(name: str) -> str:
        return shlex.quote(str(folder / name))

    def once(name: str, *commands: str) -> dict[str, Any]:
        record = folder / f"{name}.json"
        if not record.exists():
            record.write_text(json.dumps(run(*commands, python=python)))
        return json.loads(record.read_text())

    def remote(name: str, trainer: str, time_limit: int, num_envs: int) -> dict[str, Any]:
        port, kwargs = free_port(), f"time_limit={time_limit} end_on_success=true"
        client = f"-m envs.client --env {task} --num-envs {num_envs} --env-kwargs {kwargs}"
        return once(name, f"{trainer} --env remote --port {port}", f"{client} --port {port}")

    def command(script: str, name: str) -> str:
        resume = " --resume" * (folder / name / "config.json").exists()
        return f"algos/{script}.py --run-dir {at(name)} --seed {seed} --device cpu{resume}"

    def score(script: str, name: str) -> dict[str, Any]:
        """The episodes are recorded, since their lengths give the success at either limit."""
        episodes = f"{name}-eval.npz"
        if not (folder / f"{name}-eval.json").exists():
            (folder / episodes).unlink(missing_ok=True)
        trainer = f"algos/{script}.py --eval --run-dir {at(name)} --no-greedy"
        trainer += f" --eval-episodes {recipe.eval_episodes} --save-demos {at(episodes)}"
        record = remote(f"{name}-eval", trainer, recipe.eval_limit, 1)
        with np.load(folder / episodes) as file:
            lengths = file["traj_lengths"]
            won = file["terminals"][lengths.cumsum() - 1]
        limits = (recipe.time_limit, recipe.eval_limit)
        success = {str(limit): float(np.mean(won & (lengths <= limit))) for limit in limits}
        return {"success": success, "episodes": len(lengths), **record}

    record = f"-m envs.robomimic_demos --env {task} --episodes {recipe.demos} --seed {DEMO_SEED}"
    demos = once("demos", f"{record} --noise {recipe.noise} --out {at('demos.hdf5')}")
    results: list[dict[str, Any]] = []
    for pairing in pairings:
        policy, script = POLICIES[pairing], PAIRINGS[pairing][0]
        clone = f"clone-{policy}"
        flags = f"--demos {at('demos.hdf5')} --policy {policy} {recipe.clone}"
        result = {"task": task, "pairing": pairing, "seed": seed, "demos": demos}
        result["cloning"] = once(clone, f"{command('clone', clone)} {flags}")
        result["clone"] = score("clone", clone)

        flags = f"--init-from {at(clone)} --total-steps {recipe.steps} --num-envs {NUM_ENVS}"
        flags += f" {TUNING} {recipe.tuning} {OWN_FLAGS[pairing]}".rstrip()
        training = remote(
            pairing, f"{command(script, pairing)} {flags}", recipe.time_limit, NUM_ENVS
        )
        points = curve(folder / pairing)
        result["training"] = training | {"steps": points[-1][0], "curve": points}
        results.append(result | {"tuned": score(script, pairing)})
        save_results(save, results)

    limits = sorted({recipe.time_limit, recipe.eval_limit})
    columns = [(stage, str(limit)) for limit in limits for stage in ("clone", "tuned")]
    print_table(
        [
            "Pairing",
            *(f"{stage}, in {limit} steps" for stage, limit in columns),
            "Steps",
            "Seconds",
        ],
        [
            [
                row["pairing"],
                *(f"{row[stage]['success'][limit]:.3f}" for stage, limit in columns),
                *(f"{row['training'][key]:,}" for key in ("steps", "seconds")),
            ]
            for row in results
        ],
    )


if __name__ == "__main__":
    with reported():
        tyro.cli(main)
