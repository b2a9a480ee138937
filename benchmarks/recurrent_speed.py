"""ppo_recurrent.py against sb3-contrib's RecurrentPPO, at equal settings.

    python benchmarks/recurrent_speed.py

Each figure times the whole training loop in a fresh process, without imports and set-up.
"""

from pathlib import Path
from typing import Any

import torch
import tyro
from common import compare_speeds, loop_speed, peer_speed, save_results, warn_if_busy

from algos import ppo_recurrent as ppo
from shared.errors import import_extra
from shared.simulators.gym_envs import make_env

SB3_SIZES = {
    "num_envs": 8,
    "num_steps": 128,
    "num_minibatches": 8,
    "epochs": 10,
    "hidden_size": 256,
}
SETTINGS: dict[str, dict[str, Any]] = {
    "our defaults": {},
    "sb3-contrib's sizes": SB3_SIZES,
    "Hopper": {"env": "Hopper"},
    # Few sequences hold an episode's start, so the peer can use torch's fused LSTM for the others.
    "HalfCheetah, sb3-contrib's sizes": {"env": "HalfCheetah", **SB3_SIZES},
}


def ours(settings: dict[str, Any], rollouts: int, threads: int) -> dict[str, float]:
    args = ppo.Args(**settings, threads=threads)
    args.total_steps = rollouts * args.num_envs * args.num_steps
    return loop_speed(ppo, args)


def sb3(settings: dict[str, Any], rollouts: int, threads: int) -> dict[str, float]:
    """One LSTM for the actor and the critic, which is its quickest layout and ours."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    args = ppo.Args(**settings)
    torch.set_num_threads(threads)
    layout = {"lstm_hidden_size": args.hidden_size, "net_arch": [args.hidden_size]}
    model = RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(DummyVecEnv([lambda: make_env(args.env, {})] * args.num_envs)),
        learning_rate=lambda left: args.lr * left,
        n_steps=args.num_steps,
        batch_size=args.minibatch_size,
        n_epochs=args.epochs,
        gae_lambda=args.gae_lambda,
        ent_coef=args.entropy_coef,
        vf_coef=args.value_coef / 2,  # its value loss has no factor of a half
        policy_kwargs=layout | {"shared_lstm": True, "enable_critic_lstm": False},
        seed=args.seed,
        device="cpu",
    )
    return peer_speed(model, rollouts * args.num_envs * args.num_steps)


def main(repeats: int = 3, save: Path | None = None) -> None:
    import_extra("sb3_contrib", "bench")
    warn_if_busy()
    results = []
    for title, settings in SETTINGS.items():
        rollouts = 8 if "epochs" in settings else 40
        jobs: dict[str, tuple] = {"plainrl": (ours, settings, rollouts, 1)}
        jobs |= {f"RecurrentPPO, {x} threads": (sb3, settings, rollouts, x) for x in (1, 2)}
        results += compare_speeds(title, jobs, repeats)
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
