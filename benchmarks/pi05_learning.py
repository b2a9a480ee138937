"""Both pi0.5 scripts on Dots, through the env client: success before and after, and shuffled.

    python benchmarks/pi05_learning.py

The model is the tiny stand-in of pi05_clone.py. Finished runs in `folder` are reused.
"""

import itertools
import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pi05_clone
import tyro
from common import ROOT, print_table, run_script, save_results, train

SIZES = "--num-envs 64 --num-steps 8 --minibatch-size 128 --micro-batch-size 128 --epochs 2"
SIZES += " --total-steps 46080 --critic-lr 1e-3 --hidden-size 64 --gamma 0.95 --checkpoint-every 99"
SAMPLER = ["--replan", "3", "--denoise-steps", "4", "--device", "cpu", "--threads", "1"]
FLAGS = {"fpo_pi05": "--lr 1e-4 --noise-draws 4", "dppo_pi05": "--lr 1e-4"}


@contextmanager
def client(*flags: Any) -> Iterator[list[str]]:
    """Yields the flags by which a script meets it."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = ["--port", str(spare.getsockname()[1])]
    command = [sys.executable, "-m", "envs.client", "--env", "Dots", *port, *map(str, flags)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        try:
            yield port
        finally:
            process.kill()


def success(script: str, episodes: int, *flags: Any, shuffle: str | None = None) -> float:
    """Always from the same starts: --seed 0 is none of the training seeds."""
    with client("--env-kwargs", f"shuffle={shuffle}") as port:
        out = run_script(script, "--eval", "--eval-episodes", episodes, "--seed", 0, *port, *flags)
    return json.loads(out.splitlines()[-1])["success_rate"]


def main(
    scripts: tuple[str, ...] = tuple(FLAGS),
    seeds: tuple[int, ...] = (1, 2, 3),
    episodes: int = 200,
    folder: Path = Path("runs/pi05"),
    save: Path | None = None,
) -> None:
    """The first seed's runs are also scored with pictures or instructions shuffled."""
    clone = folder / "clone"
    if not clone.exists():
        pi05_clone.main(clone)
    before = success("fpo_pi05", episodes, "--model", clone, *SAMPLER)
    results: list[dict[str, Any]] = []
    for seed, script in itertools.product(seeds, scripts):
        run = folder / f"{script}-{seed}"
        flags = [*SAMPLER, *SIZES.split(), *FLAGS[script].split(), "--seed", str(seed)]
        with client("--num-envs", 64) as port:
            rows = train(script, run, "--model", clone, *flags, *port)
        result = {"script": script, "seed": seed, "flags": " ".join(flags), "clone": before}
        result["tuned"] = success(script, episodes, "--run-dir", run)
        for what in ("image", "instruction") if seed == seeds[0] else ():
            result[f"{what}_shuffled"] = success(script, episodes, "--run-dir", run, shuffle=what)
        result |= {"steps": rows[-1]["step"], "seconds": round(rows[-1]["seconds"])}
        results.append(result | {"curve": [round(row["charts/success_rate"], 2) for row in rows]})
        save_results(save, results)

    table = []
    for script in scripts:
        own = [r for r in results if r["script"] == script]
        shuffled = [own[0][f"{what}_shuffled"] for what in ("image", "instruction")]
        tuned = " / ".join(str(r["tuned"]) for r in own)
        table.append([script, before, tuned, *shuffled, max(r["seconds"] for r in own)])
    print_table(["Script", "Clone", "Tuned", "Other image", "Other instruction", "Seconds"], table)


if __name__ == "__main__":
    tyro.cli(main)
