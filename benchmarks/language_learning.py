"""Both language scripts at their defaults on the built-in tasks: held-out success, and time.

python benchmarks/language_learning.py
"""

import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro
from common import print_table, save_results, train, warn_if_busy


def main(
    scripts: tuple[str, ...] = ("grpo_llm", "reinforce_pp_llm"),
    envs: tuple[str, ...] = ("compare", "pick_tool"),
    seeds: tuple[int, ...] = (1, 2, 3),
    save: Path | None = None,
) -> None:
    """The time is that of the whole command, with loading, scoring and saving."""
    warn_if_busy()
    results: list[dict[str, Any]] = []
    for env, script, seed in itertools.product(envs, scripts, seeds):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            rows = train(script, Path(folder), "--env", env, "--seed", seed)
            seconds = time.perf_counter() - start
        results.append(
            {
                "script": script,
                "env": env,
                "seed": seed,
                "before": rows[0]["eval/initial_success_rate"],
                "after": rows[-1]["eval/success_rate"],
                "seconds": round(seconds),
                "curve": [round(row["charts/success_rate"], 2) for row in rows],
            }
        )
        print(results[-1], flush=True)

    table = []
    for (script, env), group in itertools.groupby(results, lambda r: (r["script"], r["env"])):
        runs = list(group)
        after = " / ".join(f"{run['after']:.2f}" for run in runs)
        slowest = max(run["seconds"] for run in runs)
        table.append([script, env, f"{runs[0]['before']:.2f}", after, f"{slowest} s"])
    print_table(["Script", "Task", "Before", "After, by seed", "Slowest run"], table)
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
