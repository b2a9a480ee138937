"""PPO against Stable-Baselines3, and against SBX fed by envpool: steps/s, and time to a return.

    python benchmarks/ppo_speed.py

Each figure times the whole training loop in a fresh process, without imports, set-up and compiling.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

import tyro
from common import (
    compare_speeds,
    in_fresh_process,
    loop_speed,
    peer_speed,
    print_table,
    read_metrics,
    save_results,
    warn_if_busy,
)

from algos import ppo_mujoco as ppo
from shared.errors import import_extra

GOAL = 2500  # the mean return of the latest 100 episodes
PEERS = {"SB3": "SB3", "SBX + envpool": "SBX"}


def ours(env: str, steps: int, workers: int | None = None) -> dict[str, float]:
    return loop_speed(ppo, ppo.Args(env=env, total_steps=steps, env_workers=workers))


def peer(library: str, env: str, steps: int) -> dict[str, float]:
    from peers import make_peer

    return peer_speed(make_peer(library, f"{env}-v5", 1).learn(4096), steps)


def our_time_to_goal(seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        ppo.main(ppo.Args(seed=seed, run_dir=folder, device="cpu"))
        rows = read_metrics(Path(folder))
    best = 0.0
    for row in rows:
        best = max(best, row.get("charts/return_last_100", 0))
        if best >= GOAL:
            break
    return {"seconds": row["seconds"], "steps": row["step"], "best return": best}


def peers_time_to_goal(library: str, seed: int) -> dict[str, float]:
    """At the Zoo's settings, for at most its million steps."""
    from peers import make_peer

    model, best = make_peer(library, "Hopper-v5", seed, tuned=True), 0.0

    def short_of_goal(*_: Any) -> bool:
        nonlocal best
        if model.num_timesteps % model.n_steps == 0 and model.ep_info_buffer:
            best = max(best, mean(float(x["r"]) for x in model.ep_info_buffer))
        return best < GOAL

    start = time.perf_counter()
    model.learn(1_000_000, short_of_goal)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "steps": model.num_timesteps, "best return": best}


def steps_per_second(steps: int, repeats: int) -> list[dict[str, Any]]:
    results = []
    for env, count in (("Hopper", steps), ("Ant", steps // 2), ("Humanoid", steps // 2)):
        jobs: dict[str, tuple] = {"plainrl": (ours, env, count)}
        jobs |= {name: (peer, library, env, count) for name, library in PEERS.items()}
        results += compare_speeds(env, jobs, repeats)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            jobs = {
                "plainrl": (ours, "Hopper", steps),
                "--env-workers 1": (ours, "Hopper", steps, 1),
            }
            return results + compare_speeds("Hopper beside a busy process", jobs, repeats)
        finally:
            busy.kill()


def time_to_goal(seeds: int) -> list[dict[str, Any]]:
    jobs: dict[str, tuple] = {"plainrl": (our_time_to_goal,)}
    jobs |= {name: (peers_time_to_goal, library) for name, library in PEERS.items()}
    results = [
        {"run": name, "seed": seed, **in_fresh_process(*job, seed)}
        for name, job in jobs.items()
        for seed in range(1, seeds + 1)
    ]
    columns = ["seed", "seconds", "steps", "best return"]
    table = [[x["run"], *(f"{x[name]:,.0f}" for name in columns)] for x in results]
    print_table([f"Hopper to {GOAL:,}", *map(str.capitalize, columns)], table)
    return results


def main(
    steps: int = 81_920, repeats: int = 3, to_goal: bool = False, save: Path | None = None
) -> None:
    """--to-goal times the way to a return instead, which takes over two hours."""
    import_extra("stable_baselines3", "bench"), import_extra("sbx", "sbx")
    warn_if_busy()
    save_results(save, time_to_goal(repeats) if to_goal else steps_per_second(steps, repeats))


if __name__ == "__main__":
    tyro.cli(main)
