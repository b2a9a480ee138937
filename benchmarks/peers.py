"""The PPOs that ours is timed against: Stable-Baselines3, and SBX (its JAX twin) fed by envpool."""

import math
from importlib import import_module
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from algos import ppo_mujoco as ppo

# RL Baselines3 Zoo's tuned settings for Hopper, which it recommends for both libraries.
ZOO = {"n_steps": 512, "batch_size": 32, "n_epochs": 5, "learning_rate": 9.80828e-05}
ZOO |= {"gamma": 0.999, "gae_lambda": 0.99, "ent_coef": 0.00229519, "clip_range": 0.2}
ZOO |= {"vf_coef": 0.835671, "max_grad_norm": 0.7}


class Pool(VecEnv):
    """An envpool task as SB3 wants it: reset within the step, with the last observation kept."""

    def __init__(self, env: str, count: int, seed: int) -> None:
        import envpool

        self.pool = envpool.make_gymnasium(env, num_envs=count, seed=seed)
        super().__init__(count, self.pool.observation_space, self.pool.action_space)

    def reset(self) -> Any:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        obs, reward, terminated, truncated, _ = self.pool.step(self.actions)
        infos: list[dict] = [{"TimeLimit.truncated": x} for x in truncated & ~terminated]
        for i in np.flatnonzero(done := terminated | truncated):
            infos[i]["terminal_observation"] = obs[i].copy()
            obs[i] = self.pool.reset(np.array([i]))[0]
        return obs, reward, done, infos

    def get_attr(self, *_: Any, **__: Any) -> list[None]:
        return [None] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = get_attr  # type: ignore[assignment]


def make_peer(library: str, env: str, seed: int, tuned: bool = False) -> Any:
    """`library` is SB3 or SBX. It gets our settings, or if `tuned` the Zoo's."""
    args, is_sbx = ppo.Args(), library == "SBX"
    if is_sbx:
        linen = import_module("flax.linen")
        trainer, relu, silu = import_module("sbx").PPO, linen.relu, linen.silu
    else:
        trainer, relu, silu = PPO, torch.nn.ReLU, torch.nn.SiLU
        torch.set_num_threads(1)  # a second does not help it

    count = 1 if tuned else args.num_envs
    envs = VecMonitor(Pool(env, count, seed)) if is_sbx else make_vec_env(env, count, seed)
    settings: dict[str, Any] = ZOO
    network = {
        "net_arch": [256, 256],
        "activation_fn": relu,
        "log_std_init": -2,
        "ortho_init": False,
    }
    if not tuned:
        settings = {"n_steps": args.num_steps, "batch_size": args.minibatch_size}
        settings |= {"n_epochs": args.epochs, "learning_rate": args.lr, "clip_range": args.clip}
        settings |= {"gamma": args.gamma, "gae_lambda": args.gae_lambda}
        settings |= {"vf_coef": args.value_coef / 2}  # its value loss has no factor of a half
        network = {"net_arch": [args.hidden_size] * 2, "activation_fn": silu}
        network["log_std_init"] = math.log(args.init_std)
    normalized = VecNormalize(envs, gamma=settings["gamma"])
    settings = settings | {"policy_kwargs": network, "seed": seed, "device": "cpu"}
    return trainer("MlpPolicy", normalized, **settings)
