"""Episodes a second by --max-lag, when environments' latency has a heavy tail.

    python benchmarks/max_lag.py

The environment only sleeps (unreliable.Dawdle), and the model is a small random stand-in.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import tyro
from common import ROOT, print_table, save_results, train, warn_if_busy
from tiny_model import save_tiny_model


def main(
    lags: tuple[int, ...] = (0, 1, 2, 4),
    iterations: int = 21,
    least: float = 0.05,
    tail: float = 1.2,
    most: float = 10.0,
    seed: int = 1,
    save: Path | None = None,
) -> None:
    """A step takes `least` seconds times a Pareto variate of shape `tail`, up to `most`."""
    warn_if_busy()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "benchmarks")])
    flags: list[Any] = ["--env", "unreliable:Dawdle", "--env-workers", 32, "--seed", seed]
    flags += ["--env-kwargs", f"least={least}", f"tail={tail}", f"most={most}", "--eval-every", 0]
    flags += ["--prompts", 8, "--group-size", 4, "--iterations", iterations, "--threads", 1]
    results = []
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(seed)
        save_tiny_model(folder)
        for lag in lags:
            run = Path(folder, f"lag{lag}")
            first, *rows = train("grpo_llm", run, "--model", folder, *flags, "--max-lag", lag)
            trained = sum(row["charts/episodes"] for row in rows)  # the first starts the workers
            dropped = sum(row["generate/stale_episodes"] for row in rows)
            speed = trained / (rows[-1]["seconds"] - first["seconds"])
            results.append(
                {"max_lag": lag, "speed": speed, "dropped": dropped / (trained + dropped)}
            )
    base = results[0]["speed"]
    print_table(
        ["--max-lag", "Episodes trained on a second", "Against the first", "Dropped as stale"],
        [
            [r["max_lag"], f"{r['speed']:.1f}", f"{r['speed'] / base:.1f}x", f"{r['dropped']:.0%}"]
            for r in results
        ],
    )
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
