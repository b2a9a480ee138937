"""PPO against Stable-Baselines3, and against SBX fed by envpool: steps/s, and time to a return.

    python benchmarks/ppo_speed.py

Each figure times the whole training loop in a fresh process, without imports, set-up and compiling.
"""

import itertools
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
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

GOALS = {"Hopper": 2500, "Walker2d": 3000}  # the mean return of the latest 100 episodes
PEERS = {"SB3": "SB3", "SBX + envpool": "SBX"}
PATIENCE = 10  # a peer is stopped once it has taken this many times as long as plainrl
# What the peers have too, with the rate and the lambda that suit Adam.
EQUAL = ppo.Args(optimizer="adam", replay=0, layer_norm=False, weight_decay=0.0, std_lr=None)
EQUAL = replace(EQUAL, lr=1.2e-3, gae_lambda=0.9)


def ours(args: ppo.Args, env: str, steps: int, workers: int | None = None) -> dict[str, float]:
    return loop_speed(ppo, replace(args, env=env, total_steps=steps, env_workers=workers))


def peer(library: str, env: str, steps: int) -> dict[str, float]:
    from peers import make_peer

    return peer_speed(make_peer(library, f"{env}-v5", 1, EQUAL).learn(4096), steps)


def our_time_to_goal(env: str, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        ppo.main(ppo.Args(env=env, seed=seed, run_dir=folder, device="cpu"))
        rows = read_metrics(Path(folder))
    best = 0.0
    for row in rows:
        best = max(best, row.get("charts/return_last_100", 0))
        if best >= GOALS[env]:
            break
    return {"seconds": row["seconds"], "steps": row["step"], "best return": best}


def peers_time_to_goal(
    library: str, env: str, seed: int, args: ppo.Args | None, limit: float
) -> dict[str, float]:
    """Within a million steps and `limit` seconds. Its first iteration, which compiles, is free."""
    from peers import make_peer

    model = make_peer(library, f"{env}-v5", seed, args)
    bonus, rollout = model.ent_coef, model.n_steps * model.n_envs
    best, start = 0.0, math.inf

    def goes_on(*_: Any) -> bool:
        nonlocal best, start
        if model.num_timesteps > rollout:
            start = min(start, time.perf_counter())
        if model.num_timesteps % rollout == 0 and model.ep_info_buffer:
            best = max(best, mean(float(x["r"]) for x in model.ep_info_buffer))
            model.ent_coef = bonus * max(0, 1 - model.num_timesteps / EQUAL.total_steps)  # as ours
        return best < GOALS[env] and time.perf_counter() - start < limit

    model.learn(EQUAL.total_steps, goes_on)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "steps": model.num_timesteps, "best return": best}


def steps_per_second(steps: int, repeats: int) -> list[dict[str, Any]]:
    results = []
    for env, count in (("Hopper", steps), ("Ant", steps // 2), ("Humanoid", steps // 2)):
        jobs: dict[str, tuple] = {"plainrl": (ours, EQUAL, env, count)}
        jobs |= {name: (peer, library, env, count) for name, library in PEERS.items()}
        jobs["plainrl's defaults"] = ours, ppo.Args(), env, count
        results += compare_speeds(env, jobs, repeats)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            jobs = {
                "plainrl": (ours, EQUAL, "Hopper", steps),
                "--env-workers 1": (ours, EQUAL, "Hopper", steps, 1),
            }
            return results + compare_speeds("Hopper beside a busy process", jobs, repeats)
        finally:
            busy.kill()


def race(env: str, seed: int) -> Iterator[dict[str, Any]]:
    """Each peer runs at our settings, then at its defaults for as long as those could still win."""
    own = in_fresh_process(our_time_to_goal, env, seed)
    yield {"run": "plainrl", "settings": "defaults", **own}
    for name, library in PEERS.items():
        limit = PATIENCE * own["seconds"]
        for settings, args in (("ours", EQUAL), ("defaults", None)):
            result = in_fresh_process(peers_time_to_goal, library, env, seed, args, limit)
            yield {"run": name, "settings": settings, **result}
            if result["best return"] >= GOALS[env]:
                limit = result["seconds"]


def best_times(results: list[dict[str, Any]], env: str, name: str) -> str:
    """For each seed, the time of the quickest run that reached the goal."""
    own = [x for x in results if (x["env"], x["run"]) == (env, name)]
    words = []
    for _, runs in itertools.groupby(own, lambda x: x["seed"]):
        times = [x["seconds"] for x in runs if x["best return"] >= GOALS[env]]
        words.append(f"{min(times):.0f}" if times else "not reached")
    return " / ".join(words)


def time_to_goal(seeds: int) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    columns = ["seconds", "steps", "best return"]
    for env, seed in itertools.product(GOALS, range(1, seeds + 1)):
        runs = [{"env": env, "seed": seed, **run} for run in race(env, seed)]
        table = [[x["run"], x["settings"], *(f"{x[k]:,.0f}" for k in columns)] for x in runs]
        title = f"{env} to {GOALS[env]:,}, seed {seed}"
        print_table([title, "Settings", *map(str.capitalize, columns)], table)
        results += runs
    table = [[env, *(best_times(results, env, x) for x in ("plainrl", *PEERS))] for env in GOALS]
    print_table(["Seconds by seed", "plainrl", *PEERS], table)
    return results


def main(
    steps: int = 81_920, repeats: int = 3, to_goal: bool = False, save: Path | None = None
) -> None:
    """--to-goal times the way to a return instead, which takes an hour or two."""
    import_extra("stable_baselines3", "bench"), import_extra("sbx", "sbx")
    warn_if_busy()
    save_results(save, time_to_goal(repeats) if to_goal else steps_per_second(steps, repeats))


if __name__ == "__main__":
    tyro.cli(main)
