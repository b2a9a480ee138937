"""PPO on 32 Hoppers in clients on loopback, against the same run through Gymnasium in-process.

python benchmarks/remote_speed.py
"""

import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
import tyro
from common import ROOT, print_table, save_results, train, warn_if_busy

NUM_ENVS = 32
ROUTES = {  # clients, and their flags
    "Gymnasium in the trainer": (0, []),
    "1 client, Gymnasium": (1, ["--no-fast-path"]),
    "2 clients, Gymnasium": (2, ["--no-fast-path"]),
    "32 clients, Gymnasium": (32, ["--no-fast-path"]),
    "1 client, batched MuJoCo": (1, []),
}


def run(steps: int, count: int, client_flags: list[str]) -> tuple[float, dict[str, Any]]:
    """The training loop's seconds, and the final weights."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    command = [sys.executable, "-m", "envs.client", "--env", "Hopper", "--port", port]
    command += ["--num-envs", str(NUM_ENVS // max(count, 1)), *client_flags]
    clients = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) for _ in range(count)]
    route = (
        ["--env", "remote", "--port", port] if count else ["--no-fast-path", "--env-workers", "1"]
    )
    try:
        with tempfile.TemporaryDirectory() as folder:
            sizes = ["--num-envs", NUM_ENVS, "--total-steps", steps, "--device", "cpu"]
            seconds = train("ppo_mujoco", Path(folder), *route, *sizes)[-1]["seconds"]
            return seconds, torch.load(Path(folder, "checkpoint.pt"))["state"]["agent"]
    finally:
        for client in clients:
            client.kill()
            client.wait()


def main(steps: int = 40_960, repeats: int = 3, save: Path | None = None) -> None:
    """The routes take turns, so that a change in the machine's speed hits all alike."""
    warn_if_busy()
    results: list[dict[str, Any]] = []
    first: dict[str, Any] = {}
    for _ in range(repeats):
        for name, route in ROUTES.items():
            seconds, weights = run(steps, *route)
            first = first or weights
            same = all(torch.equal(x, weights[key]) for key, x in first.items())
            results.append({"route": name, "seconds": round(seconds, 2), "same_weights": same})
    times = {name: [r["seconds"] for r in results if r["route"] == name] for name in ROUTES}
    base, table = median(next(iter(times.values()))), []
    for name, own in times.items():
        same = all(r["same_weights"] for r in results if r["route"] == name)
        spread = f"{min(own):.1f} to {max(own):.1f}"
        table.append([name, f"{median(own):.1f}", spread, f"{median(own) / base:.2f}x", same])
    print_table(["Route", "Seconds, median", "Range", "Against the first", "Same weights"], table)
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
