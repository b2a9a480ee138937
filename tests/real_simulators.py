"""Run by test_real_simulators.py, in a simulator's own Python environment."""

import json
import sys

import gymnasium as gym
import torch

from algos import ppo_asymmetric as script
from shared.make_envs import make_envs

BUILT = []


def mjlab(num_envs, task="Mjlab-Cartpole-Balance", rsl_rl=False):
    import mjlab.tasks  # noqa: F401
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_env_cfg

    cfg = load_env_cfg(task)
    cfg.scene.num_envs, cfg.episode_length_s = num_envs, 0.2499
    env = ManagerBasedRlEnv(cfg, "cpu")
    return RslRlVecEnvWrapper(env) if rsl_rl else env


def maniskill(num_envs, auto_reset=True, ends_by=None):
    """`ends_by` is a key of its info, which turns true at the third step."""
    import mani_skill.envs  # noqa: F401
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    env = gym.make("PickCube-v1", num_envs=num_envs, render_backend="none", max_episode_steps=5)
    if ends_by:
        evaluate, task = env.unwrapped.evaluate, env.unwrapped
        task.evaluate = lambda: evaluate() | {ends_by: task.elapsed_steps == 3}
    return ManiSkillVectorEnv(env, auto_reset=auto_reset)


def count_builds():
    from mani_skill.envs.sapien_env import BaseEnv

    build = BaseEnv.__init__
    BaseEnv.__init__ = lambda self, *a, **k: BUILT.append(1) or build(self, *a, **k)


def collect(env, num_envs, kwargs):
    BUILT.clear()
    args = script.Args(env=env, env_kwargs=kwargs, num_envs=num_envs, num_steps=12)
    with make_envs(args, critic=True) as envs:
        agent = script.Agent(envs.obs_size, envs.critic_size, envs.action_size, args)
        batch = script.rollout(agent, envs, args, torch.device("cpu"))
    found = {x: batch[x][:, 0].nonzero().flatten().tolist() for x in ("terminated", "truncated")}
    for name, (before, after) in {
        "jumps": ("raw_obs", "next_obs"),
        "critic_jumps": ("raw_critic_obs", "next_critic_obs"),
    }.items():
        found[name] = (batch[before][1:] != batch[after][:-1]).any(2)[:, 0].nonzero()[:, 0].tolist()
    found["stands"] = (batch["raw_obs"] == batch["next_obs"]).all(2)[:, 0].nonzero()[:, 0].tolist()
    return found | {"route": envs.simulator.route, "built": len(BUILT)}


if __name__ == "__main__":
    if "maniskill" in sys.prefix:
        count_builds()
    print(json.dumps([collect(*case) for case in json.loads(sys.argv[1])]))
