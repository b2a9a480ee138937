"""The batched tasks against Gymnasium's own, over whole episodes and the resets between them."""

import gymnasium as gym
import numpy as np
import pytest

from envs.mujoco_batch import TASKS

OPTIONS = {"forward_reward_weight": 2.0, "ctrl_cost_weight": 0.3, "reset_noise_scale": 0.02}
OPTIONS |= {"exclude_current_positions_from_observation": False, "max_episode_steps": 40}
CASES = [(name, {}, 1010) for name in TASKS] + [(name, OPTIONS, 130) for name in TASKS]
CASES += [
    ("Hopper-v5", {"terminate_when_unhealthy": False, "healthy_reward": 3, "frame_skip": 2}, 1010),
    ("Hopper-v5", {"healthy_state_range": [-3, 3]}, 100),
    ("Walker2d-v5", {"healthy_angle_range": [-0.1, 0.1], "healthy_z_range": [1.2, 2]}, 100),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "main_body": "aux_1"}, 300),
    ("Humanoid-v5", {"include_cvel_in_observation": False, "contact_cost_range": [0, 0.01]}, 100),
]


@pytest.mark.parametrize(("name", "kwargs", "steps"), CASES)
def test_parity_with_gymnasium(name, kwargs, steps):
    seeds, rng = [5, 6, 7], np.random.default_rng(0)
    theirs = [gym.make(name, **kwargs) for _ in seeds]
    ours = TASKS[name](gym.make(name, **kwargs), len(seeds), threads=2)
    starts = [env.reset(seed=seed)[0] for env, seed in zip(theirs, seeds, strict=True)]
    np.testing.assert_array_equal(ours.reset(seeds), starts)

    space, episodes = theirs[0].action_space, np.zeros(len(seeds))
    for _ in range(steps):
        actions = rng.uniform(space.low, space.high, (len(seeds), *space.shape)).astype(np.float32)
        next_obs, reward, terminated, truncated, _, obs, *_ = ours.step(
            actions, np.zeros(len(actions), bool)
        )
        for i, env in enumerate(theirs):
            expected, expected_reward, *ends, _ = env.step(actions[i])
            np.testing.assert_array_equal(next_obs[i], expected)
            assert reward[i] == pytest.approx(expected_reward, abs=1e-9)
            assert [terminated[i], truncated[i]] == ends
            episodes[i] += any(ends)
            np.testing.assert_array_equal(obs[i], env.reset()[0] if any(ends) else expected)
    assert episodes.any() and (steps < 1000 or episodes.all())


@pytest.mark.parametrize("name", TASKS)
def test_a_restored_batch_continues_identically(name):
    first, second = (TASKS[name](gym.make(name, max_episode_steps=30), 3, n) for n in (1, 2))
    first.reset([1, 2, 3]), second.reset([4, 5, 6])
    actions = np.random.default_rng(0).uniform(-0.4, 0.4, (60, 3, first.model.nu))
    paused = np.zeros(3, bool)
    for action in actions[:20]:
        first.step(action, paused)
    assert second.restore(first.snapshot())
    for action in actions[20:]:
        np.testing.assert_equal(first.step(action, paused), second.step(action, paused))
