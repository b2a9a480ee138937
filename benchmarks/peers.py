"""The PPOs that ours is timed against: Stable-Baselines3, and SBX (its JAX twin) fed by envpool."""

import math
from importlib import import_module
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from algos.ppo_mujoco import Args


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


def make_peer(library: str, env: str, seed: int, args: Args | None) -> Any:
    """`library` is SB3 or SBX. It gets our `args`, or else keeps its defaults.

    Either way it gets normalisers, which both libraries advise for MuJoCo.
    """
    if library == "SBX":
        trainer, silu = import_module("sbx").PPO, import_module("flax.linen").silu
        envs: VecEnv = VecMonitor(Pool(env, args.num_envs if args else 1, seed))
    else:
        trainer, silu = PPO, torch.nn.SiLU
        envs = make_vec_env(env, args.num_envs if args else 1, seed)
        torch.set_num_threads(1)  # a second does not help it
    if args is None:
        return trainer("MlpPolicy", VecNormalize(envs), seed=seed, device="cpu")

    network = {"net_arch": [args.hidden_size] * 2, "activation_fn": silu, "ortho_init": True}
    return trainer(
        "MlpPolicy",
        VecNormalize(envs, gamma=args.gamma),
        n_steps=args.num_steps,
        batch_size=args.minibatch_size,
        n_epochs=args.epochs,
        learning_rate=lambda left: args.lr * left,
        clip_range=args.clip,
        gamma=args.gamma,
        gae_lambda=args.gae_lambda,
        vf_coef=args.value_coef / 2,  # its value loss has no factor of a half
        ent_coef=args.exploration / math.prod(envs.action_space.shape or ()),
        policy_kwargs=network | {"log_std_init": math.log(args.init_std)},
        seed=seed,
        device="cpu",
    )
