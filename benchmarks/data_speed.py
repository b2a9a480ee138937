"""How long GRPO takes to start on a large --data file, against version 1.

    python benchmarks/data_speed.py

Times the whole command for one tiny iteration of SmolLM2-135M, so imports and loading count too.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro
from common import ROOT, print_table, released_checkout, save_results, warn_if_busy

TINY_RUN = ["--iterations=1", "--prompts=1", "--group-size=2", "--max-new-tokens=1"]


def write_rows(path: Path, count: int) -> None:
    """Generated questions, about as long as GSM8K's."""
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            sales = [rng.randrange(1000) for _ in range(5)]
            story = "".join(f"On another day the shop sells {x} loaves. " for x in sales)
            row = {"question": f"{story}How many does it sell in all?", "answer": sum(sales)}
            file.write(json.dumps(row) + "\n")


def seconds_to_run(checkout: str, data: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, f"{checkout}/algos/grpo_llm.py", "--data", str(data), *TINY_RUN]
        start, env = time.perf_counter(), os.environ | {"PYTHONPATH": checkout}
        subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def main(rows: int = 500_000, save: Path | None = None) -> None:
    warn_if_busy()
    results: list[dict[str, Any]] = []
    with released_checkout() as release:
        for count in (10, rows):
            write_rows(data := Path(release, "rows.jsonl"), count)
            today, released = (seconds_to_run(x, data) for x in (str(ROOT), release))
            results.append({"rows": count, "today": round(today), "released": round(released)})
    print_table(["Rows", "Seconds", "Version 1"], [list(row.values()) for row in results])
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
