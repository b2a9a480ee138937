"""What the benchmarks share: fresh processes, run folders, tables and saved results."""

import json
import multiprocessing
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

from shared.hardware import cores

ROOT = Path(__file__).resolve().parent.parent
VERSION_1, RELEASE = "0f7fe72", "2737d59"
PACKAGES = ("torch", "gymnasium", "mujoco", "transformers", "stable-baselines3", "trl")
PAIRINGS = {  # a policy with its algorithm: the script, then its flags
    "ppo": ["ppo_mujoco"],
    "fpo": ["fpo"],
    "dppo-flow": ["dppo", "--policy", "flow"],
    "dppo-diffusion": ["dppo", "--policy", "diffusion"],
}
POLICIES = {"ppo": "gaussian", "fpo": "flow", "dppo-flow": "flow", "dppo-diffusion": "diffusion"}


def measured(function: Callable[..., dict], *arguments: Any) -> dict[str, float]:
    with redirect_stdout(sys.stderr):
        result = function(*arguments)
    unit = 1 if sys.platform == "darwin" else 1024
    return result | {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}


def in_fresh_process(function: Callable[..., dict], *arguments: Any) -> dict[str, float]:
    """The function's result, with the peak resident memory of the process that ran it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measured, function, *arguments).result()


def loop_speed(script: Any, args: Any) -> dict[str, float]:
    """Steps per second of one of our control scripts."""
    with tempfile.TemporaryDirectory() as folder:
        script.main(replace(args, run_dir=folder, device="cpu"))
        last = read_metrics(Path(folder))[-1]
    return {"sps": last["step"] / last["seconds"]}


def peer_speed(model: Any, steps: int) -> dict[str, float]:
    """The same for a model of Stable-Baselines3 or SBX."""
    start = time.perf_counter()
    model.learn(steps)
    seconds = time.perf_counter() - start
    model.env.close()
    return {"sps": model.num_timesteps / seconds}


def compare_speeds(title: str, jobs: dict[str, tuple], repeats: int) -> list[dict[str, Any]]:
    """Run each (function, *arguments) in turn, and print a table against the first."""
    results: list[dict[str, Any]] = [
        {"table": title, "run": name, **in_fresh_process(*job)}
        for _ in range(repeats)
        for name, job in jobs.items()
    ]
    speeds = {name: [r["sps"] for r in results if r["run"] == name] for name in jobs}
    first = next(iter(jobs))
    print_table(
        [title, "Steps/s, median", "Range", f"{first} is faster by"],
        [
            [name, f"{median(x):,.0f}", f"{min(x):,.0f} to {max(x):,.0f}", f"{ratio:.1f}x"]
            for name, x in speeds.items()
            for ratio in [median(speeds[first]) / median(x)]
        ],
    )
    return results


@contextmanager
def released_checkout(commit: str = VERSION_1) -> Iterator[str]:
    """A release's code, from the git history."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield folder


def run_script(script: str, *flags: Any) -> str:
    command = [sys.executable, str(ROOT / "algos" / f"{script}.py"), *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def train(script: str, folder: Path, *flags: Any) -> list[dict[str, float]]:
    """A run's metrics. If the folder holds a run already, that is finished instead."""
    resume = ["--resume"] if (folder / "config.json").exists() else []
    run_script(script, *flags, "--run-dir", folder, *resume)
    return read_metrics(folder)


def read_metrics(folder: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def machine() -> dict[str, Any]:
    cpu = platform.processor()
    with suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t :")
    versions = {}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    describe = ["git", "-C", str(ROOT), "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(describe, capture_output=True, text=True).stdout.strip()
    return {"cpu": cpu, "cores": cores(), "commit": commit, **versions}


def warn_if_busy() -> None:
    if os.getloadavg()[0] > 0.5 * cores():
        print("warning: this machine has been busy, and timings need an idle one", file=sys.stderr)


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def save_results(path: Path | None, results: list[dict[str, Any]]) -> None:
    """As JSON, one result a line."""
    print(machine())
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = ",\n".join(map(json.dumps, results))
        path.write_text(f'{{"machine": {json.dumps(machine())}, "results": [\n{lines}\n]}}\n')
