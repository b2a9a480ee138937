"""Loading, cloning and acting with cameras, on a small and a large data set, against LeRobot.

    python benchmarks/camera_speed.py --lerobot-python PATH

That Python needs lerobot 0.4. It writes the data sets, and both sides read the same files.
"""

import copy
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import tyro
from common import in_fresh_process, print_table, save_results, warn_if_busy

from algos import clone
from shared.demos import Demonstrations
from shared.hardware import cores
from shared.optimizers import Soap
from shared.simulators.spaces import as_seen

# Cameras, height, width and steps.
SETS = {"one camera, 96 x 96": (1, 96, 96, 10_000), "two, 480 x 640": (2, 480, 640, 2_000)}
JOBS = ("first pass", "later passes", "cloning", "acting")


def per_second(function: Callable[[], object], count: int) -> float:
    function()
    start = time.perf_counter()
    for _ in range(count):
        function()
    return count / (time.perf_counter() - start)


def ours(folder: str, height: int, width: int) -> dict[str, float]:
    """Steps of the data a second, or for acting decisions a second, from the cameras' own size."""
    args, start = clone.Args(demos=folder, hidden_size=256, horizon=8), time.perf_counter()
    demos = Demonstrations(args, torch.device("cpu"))
    steps, seconds = len(demos.rows) + len(demos.held_out["action"]), time.perf_counter() - start
    agent, batch = (
        clone.make_agent(demos, args, True),
        args.minibatch_size // args.samples_per_image,
    )
    average, optimizer = copy.deepcopy(agent), Soap(agent.named_parameters())
    image = torch.zeros(1, height, width, 3, dtype=torch.uint8)

    @torch.no_grad()
    def act() -> None:
        images = {name: as_seen(image, args.image_size) for name in demos.cameras}
        agent.act(images | {"state": torch.zeros(1, 2)}, greedy=False)

    def train() -> None:
        clone.update(agent, average, optimizer, demos, range(32), args)

    drawing = batch * per_second(lambda: demos.draw(batch), 200)
    return {
        "first pass": steps / (seconds + steps / drawing),
        "later passes": drawing,
        "cloning": 32 * batch * per_second(train, 2),
        "acting": per_second(act, 500),
        "parameters": sum(x.numel() for k, x in agent.named_parameters() if "critic" not in k),
    }


def main(lerobot_python: Path, repeats: int = 3, save: Path | None = None) -> None:
    def peer(*job: Any) -> dict[str, float]:
        command = [lerobot_python, Path(__file__).with_name("lerobot_peer.py"), json.dumps(job)]
        return json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1])

    def theirs(folder: str, cameras: int, height: int, width: int) -> dict[str, float]:
        loads = [peer("load", folder, workers) for workers in (0, cores())]
        small = as_seen(torch.zeros(1, height, width, 3), clone.Args.image_size).shape[2:]
        return max(loads, key=lambda x: x["first pass"]) | peer("policy", cameras, *small)

    warn_if_busy()
    results: list[dict[str, Any]] = []
    for title, (cameras, height, width, steps) in SETS.items():
        with tempfile.TemporaryDirectory() as parent:
            peer("write", folder := f"{parent}/set", cameras, height, width, steps)
            pairs = [
                (
                    in_fresh_process(ours, folder, height, width),
                    theirs(folder, cameras, height, width),
                )
                for _ in range(repeats)
            ]
        rows = []
        for job in JOBS:
            own, other = (median(run[job] for run in side) for side in zip(*pairs, strict=True))
            rows.append([job, f"{own:,.0f}", f"{other:,.1f}", f"{own / other:.1f}x"])
        print_table([title, "plainrl, per second", "LeRobot", "plainrl is faster by"], rows)
        for own_run, other_run in pairs:
            results += [{"table": title, "run": "plainrl", **own_run}]
            results += [{"table": title, "run": "LeRobot", **other_run}]
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
