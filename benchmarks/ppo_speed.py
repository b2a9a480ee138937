"""PPO on Hopper against Stable-Baselines3: steps per second, share of physics, and memory.

    python benchmarks/ppo_speed.py

Each figure times the whole training loop in a fresh process, without imports and set-up.
"""

import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import tyro
from common import (
    in_fresh_process,
    print_table,
    read_metrics,
    save_results,
    warn_if_busy,
)

from algos import ppo_mujoco as ppo
from shared.errors import import_extra
from shared.hardware import cores


def ours(steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        args = ppo.Args(total_steps=steps, run_dir=folder, device="cpu")
        envs: Any = ppo.make_envs(args)
        with patch.object(ppo, "make_envs", lambda _: envs):
            ppo.main(args)
        last = read_metrics(Path(folder))[-1]
    seconds = last["seconds"]
    return {"sps": last["step"] / seconds, "physics": envs.simulator.physics_seconds / seconds}


def timed(model: Any, steps: int) -> dict[str, float]:
    start = time.perf_counter()
    model.learn(steps)
    seconds = time.perf_counter() - start
    model.env.close()
    return {"sps": model.num_timesteps / seconds}


def sb3_at_our_settings(steps: int, threads: int, processes: bool) -> dict[str, float]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

    torch.set_num_threads(threads)
    args = ppo.Args()
    route: Any = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    envs = make_vec_env("Hopper-v5", args.num_envs, args.seed, **(route if processes else {}))
    network = {"net_arch": [args.hidden_size] * 2, "activation_fn": torch.nn.SiLU}
    model = PPO(
        "MlpPolicy",
        VecNormalize(envs, clip_obs=5.0, gamma=args.gamma),
        learning_rate=lambda left: args.lr * left,
        n_steps=args.num_steps,
        batch_size=args.minibatch_size,
        n_epochs=args.epochs,
        gamma=args.gamma,
        gae_lambda=args.gae_lambda,
        clip_range=args.clip,
        ent_coef=args.entropy_coef,
        vf_coef=args.value_coef / 2,  # its value loss has no factor of a half
        max_grad_norm=args.max_grad_norm,
        policy_kwargs={**network, "log_std_init": math.log(args.init_std)},
        seed=args.seed,
        device="cpu",
    )
    return timed(model, steps)


def sb3_at_its_defaults(steps: int) -> dict[str, float]:
    from stable_baselines3 import PPO

    return timed(PPO("MlpPolicy", "Hopper-v5", seed=1, device="cpu"), steps)


def side_by_side(steps: int) -> dict[str, float]:
    with ThreadPoolExecutor(2) as pool:
        pair = [pool.submit(in_fresh_process, ours, steps) for _ in range(2)]
        return {"sps": min(run.result()["sps"] for run in pair)}


def main(steps: int = 102_400, repeats: int = 3, save: Path | None = None) -> None:
    import_extra("stable_baselines3", "bench")
    warn_if_busy()
    jobs: dict[str, tuple] = {
        "plainrl": (ours, steps),
        "plainrl, the slower of two runs side by side": (side_by_side, steps),
        "SB3, our settings, 1 thread": (sb3_at_our_settings, steps, 1, False),
        "SB3, our settings, all threads": (sb3_at_our_settings, steps, cores(), False),
        "SB3, our settings, SubprocVecEnv": (sb3_at_our_settings, steps, 1, True),
        "SB3, its own defaults": (sb3_at_its_defaults, steps // 10),
    }
    results: list[dict[str, Any]] = [
        {"run": name, **in_fresh_process(*job)}
        for _ in range(repeats)
        for name, job in jobs.items()
    ]
    speeds = {name: [r["sps"] for r in results if r["run"] == name] for name in jobs}
    print_table(
        ["Hopper", "Steps/s, median", "Range", "plainrl is faster by"],
        [
            [name, f"{median(x):,.0f}", f"{min(x):,.0f} to {max(x):,.0f}", f"{ratio:.1f}x"]
            for name, x in speeds.items()
            for ratio in [median(speeds["plainrl"]) / median(x)]
        ],
    )

    lengths = [{"steps": n, **in_fresh_process(ours, n)} for n in (steps, 10 * steps)]
    print_table(
        ["Steps", "Steps/s", "Time in physics", "Peak memory"],
        [
            [f"{r['steps']:,}", f"{r['sps']:,.0f}", f"{r['physics']:.0%}", f"{r['peak_gb']:.2f} GB"]
            for r in lengths
        ],
    )
    save_results(save, results + lengths)


if __name__ == "__main__":
    tyro.cli(main)
