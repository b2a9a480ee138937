"""ppo_pixels.py on Pong against Stable-Baselines3's CnnPolicy, and its memory on colour images.

    python benchmarks/pixel_speed.py

Each figure times the whole training loop in a fresh process, without imports and set-up.
"""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from common import (
    compare_speeds,
    in_fresh_process,
    loop_speed,
    peer_speed,
    save_results,
    warn_if_busy,
)

from algos import ppo_pixels as ppo
from shared.errors import import_extra


class Noise(gym.Env):
    """A stand-in for a colour camera."""

    observation_space = gym.spaces.Box(0, 255, (96, 96, 3), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return self.observation_space.sample(), float(action), False, False, {}


def ours(env: str, steps: int) -> dict[str, float]:
    return loop_speed(ppo, ppo.Args(env=env, total_steps=steps))


def pong() -> gym.Env:
    return gym.wrappers.AtariPreprocessing(
        gym.make(ppo.Args.env, frameskip=1), grayscale_newaxis=True
    )


def sb3(steps: int, processes: bool) -> dict[str, float]:
    from stable_baselines3 import PPO
    from stable_baselines3.common import vec_env

    args, makers = ppo.Args(), [pong] * ppo.Args.num_envs
    envs = vec_env.SubprocVecEnv(makers, "fork") if processes else vec_env.DummyVecEnv(makers)
    model = PPO(
        "CnnPolicy",
        vec_env.VecNormalize(vec_env.VecFrameStack(envs, args.frame_stack), norm_obs=False),
        learning_rate=lambda left: args.lr * left,
        n_steps=args.num_steps,
        batch_size=args.minibatch_size,
        n_epochs=args.epochs,
        ent_coef=args.entropy_coef,
        vf_coef=args.value_coef / 2,  # its value loss has no factor of a half
        seed=args.seed,
        device="cpu",
    )
    return peer_speed(model, steps)


def main(steps: int = 6144, repeats: int = 3, save: Path | None = None) -> None:
    import_extra("stable_baselines3", "bench"), import_extra("ale_py", "atari")
    warn_if_busy()
    jobs: dict[str, tuple] = {
        "plainrl": (ours, ppo.Args.env, steps),
        "SB3": (sb3, steps, False),
        "SB3, SubprocVecEnv": (sb3, steps, True),
    }
    results = compare_speeds("Pong", jobs, repeats)
    colour = in_fresh_process(ours, "pixel_speed:Noise", 3072)
    print(f"Peak memory on 96 x 96 x 3 images: {colour['peak_gb']:.2f} GB")
    save_results(save, [*results, {"table": "96 x 96 x 3", **colour}])


if __name__ == "__main__":
    tyro.cli(main)
