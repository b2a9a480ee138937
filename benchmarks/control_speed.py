"""FPO and DPPO against our PPO on Hopper: time per step, where it goes, and memory.

    python benchmarks/control_speed.py

Each figure times the whole training loop in a fresh process, without imports and set-up.
"""

import importlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import tyro
from common import PAIRINGS, in_fresh_process, print_table, read_metrics, save_results, warn_if_busy

from shared.cli import parse_args


def profile(pairing: str, steps: int) -> dict[str, float]:
    """Microseconds per environment step."""
    name, *choice = PAIRINGS[pairing]
    script: Any = importlib.import_module(f"algos.{name}")
    spent: defaultdict[str, float] = defaultdict(float)

    def timed(function: Callable) -> Callable:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spent[function.__name__] += time.perf_counter() - start
            return result

        return call

    with tempfile.TemporaryDirectory() as folder:
        flags = [*choice, "--total-steps", str(steps), "--run-dir", folder, "--device", "cpu"]
        args = parse_args(script.Args, flags)
        envs = script.make_envs(args)
        script.make_envs = lambda *_, **__: envs
        script.rollout, script.update = timed(script.rollout), timed(script.update)
        script.main(args)
        last = read_metrics(Path(folder))[-1]
    physics = envs.simulator.physics_seconds
    seconds = {"total": last["seconds"], "physics": physics, "update": spent["update"]}
    seconds["sampling"] = spent["rollout"] - physics
    return {part: 1e6 * x / last["step"] for part, x in seconds.items()}


def main(steps: int = 102_400, repeats: int = 3, save: Path | None = None) -> None:
    warn_if_busy()
    results: list[dict[str, Any]] = [
        {"pairing": pairing, **in_fresh_process(profile, pairing, steps)}
        for _ in range(repeats)
        for pairing in PAIRINGS
    ]

    def middle(pairing: str, key: str) -> float:
        return median(r[key] for r in results if r["pairing"] == pairing)

    table = []
    for name in PAIRINGS:
        total = middle(name, "total")
        shares = [f"{middle(name, part) / total:.0%}" for part in ("physics", "sampling", "update")]
        ratio, memory = total / middle("ppo", "total"), middle(name, "peak_gb")
        table.append([name, f"{total:.0f}", f"{ratio:.1f}x", *shares, f"{memory:.2f} GB"])
    header = ["Pairing", "µs a step", "Against PPO", "Physics", "Sampling", "Update", "Peak memory"]
    print_table(header, table)
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
