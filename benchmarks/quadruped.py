"""The quadruped's results and ablations: train, export to ONNX, and play that in plain MuJoCo.

    python benchmarks/quadruped.py --save benchmarks/results/quadruped.json

Finished runs under runs/quadruped are kept, and others resumed. Go1 needs the envpool extra.
"""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tyro
from common import ROOT, print_table, run_script, save_results, train

SEEDS = (21, 22, 23)
FIXED_MODEL = {"masses": [1, 1], "frictions": [0.8, 0.8], "gains": [1, 1]}
VARIANTS: dict[str, dict[str, Any]] = {  # their --env-kwargs
    "defaults": {},
    "no-privileged-critic": {"privileged": False},
    "no-randomisation": FIXED_MODEL | {"push": 0},
    "go1": {},
}


def model_of(variant: str) -> Path:
    if variant != "go1":
        return ROOT / "envs/quadruped.xml"
    spec: Any = find_spec("envpool_assets_mujoco_large")
    return next(Path(spec.submodule_search_locations[0]).rglob("unitree_go1/scene.xml"))


def result(variant: str, seed: int) -> dict[str, Any]:
    folder, xml = Path(f"runs/quadruped/{variant}-{seed}"), model_of(variant)
    options = VARIANTS[variant] | ({"xml": str(xml)} if variant == "go1" else {})
    flags = ["--seed", seed, "--env-workers", 1, "--env-kwargs", json.dumps(options)]
    last, policy = train("ppo_asymmetric", folder, *flags)[-1], folder / "policy.onnx"
    run_script("ppo_asymmetric", "--eval", "--run-dir", folder, "--export", policy)
    player = [sys.executable, str(ROOT / "benchmarks/play_quadruped.py"), str(policy), str(xml)]
    played = json.loads(subprocess.check_output(player))
    run = {"run": variant, "seed": seed, "steps": last["step"], "seconds": round(last["seconds"])}
    return run | {"return": round(last["charts/return_last_100"])} | played


def main(
    variants: tuple[str, ...] = tuple(VARIANTS),
    seeds: tuple[int, ...] = SEEDS,
    save: Path | None = None,
) -> None:
    """Go1 runs on the first seed alone."""
    results = {
        x: [result(x, seed) for seed in seeds[: 1 if x == "go1" else None]] for x in variants
    }
    columns = {"linear": "{:.2f}", "angular": "{:.2f}", "survival": "{:.1%}", "seconds": "{}"}
    print_table(
        ["Run", *columns],
        [
            [
                name,
                *(" / ".join(form.format(x[key]) for x in runs) for key, form in columns.items()),
            ]
            for name, runs in results.items()
        ],
    )
    save_results(save, [run for runs in results.values() for run in runs])


if __name__ == "__main__":
    tyro.cli(main)
