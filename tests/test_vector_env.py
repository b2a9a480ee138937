"""Finding environments, mapping spaces, and the routes that step them."""

import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from algos.ppo_mujoco import Args
from shared.errors import UserError
from shared.make_envs import make_envs
from shared.simulators.gym_envs import find_env_id
from shared.simulators.spaces import ActionMap, ObservationMap, part_of


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Hopper", "Hopper-v5"),
        ("hALFcheetah", "HalfCheetah-v5"),
        ("hopper-v4", "Hopper-v4"),
        ("cartpole", "CartPole-v1"),
        ("toy_envs:Aim-v0", "Aim-v0"),
    ],
)
def test_names_resolve(name, expected):
    assert find_env_id(name) == expected


def test_actions_are_scaled_and_clipped_per_dimension():
    huge = np.finfo(np.float32).max
    low, high = np.float32([[0, -np.inf], [0, -huge]]), np.float32([[512, np.inf], [np.inf, huge]])
    actions = np.float32([[0.5, 7, 3, 2], [-3, -7, -3, -2]])
    mapped = ActionMap.of(spaces.Box(low, high))(actions)
    np.testing.assert_array_equal(mapped, [[[384, 7], [3, 2]], [[0, -7], [0, -2]]])
    assert actions[1, 0] == -3


def test_integer_actions():
    assert ActionMap.of(spaces.Discrete(3, start=-1))(np.array([0, 2])).tolist() == [-1, 1]
    assert ActionMap.of(spaces.Box(0, 10, (1,), np.int64))(np.array([[0.38]])).tolist() == [[7]]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_no_filler_steps_and_final_observations_survive(workers, ending):
    args = Args(
        env="toy_envs:Counter", env_kwargs={"ending": ending}, num_envs=3, env_workers=workers
    )
    with make_envs(args) as envs:
        seen = [(envs.obs, envs.step(np.zeros((3, 2)))) for _ in range(9)]
        stats = envs.episode_stats()
        assert "charts/episodic_return" not in envs.episode_stats()
    assert [obs[2, 0] for obs, _ in seen] == [-100, 1, 2] * 3
    assert [step["next_obs"][2, 0] for _, step in seen] == [1, 2, 3] * 3
    assert [step["reward"][2] for _, step in seen] == [1] * 9
    assert [step[ending][2] for _, step in seen] == [False, False, True] * 3
    assert [step["first"][2] for _, step in seen] == [True, False, False] * 3
    assert all(stats.pop(f"time/{name}") > 0 for name in ("environments", "acting", "update"))
    assert stats == {
        "charts/episodes": 9,
        "charts/episodic_return": 3,
        "charts/episodic_length": 3,
        "charts/return_last_100": 3,
    }


def test_all_three_routes_give_the_same_steps(capsys):
    actions, results = np.random.default_rng(0).normal(size=(60, 5, 3)), []
    for route, settings in {
        "batched MuJoCo": {},
        "Gymnasium in this process": {"fast_path": False, "env_workers": 1},
        "Gymnasium in 2 worker processes": {"fast_path": False, "env_workers": 2},
    }.items():
        with make_envs(Args(num_envs=5, **settings)) as envs:
            results.append([envs.step(action) for action in actions])
        assert route in capsys.readouterr().out
    np.testing.assert_equal(results[0], results[1])
    np.testing.assert_equal(results[0], results[2])


def test_another_model_file_takes_gymnasiums_route(capsys):
    with make_envs(Args(env="Walker2d", env_kwargs={"xml_file": "walker2d.xml"}, num_envs=1)):
        assert "does not take xml_file" in capsys.readouterr().out


def test_every_environment_of_every_seed_starts_differently():
    def starts(seed, **settings):
        with make_envs(
            Args(env="Pendulum", seed=seed, num_envs=4, env_workers=1, **settings)
        ) as envs:
            return {obs.tobytes() for obs in envs.obs}

    assert starts(1) == starts(1)
    assert len(starts(1) | starts(2) | starts(1, eval=True)) == 9


def test_discrete_observations_become_one_hot():
    with make_envs(Args(env="FrozenLake", num_envs=2, env_workers=1)) as envs:
        np.testing.assert_array_equal(envs.obs, np.eye(16)[[0, 0]])


@pytest.mark.parametrize(("part", "name"), [("observation", "Text"), ("action", "Text")])
def test_unsupported_spaces_are_refused_by_name(part, name):
    with pytest.raises(UserError, match=f"space {name} is not supported"):
        make_envs(Args(env="toy_envs:Spaces", env_kwargs={part: True}))


def test_evaluation_cuts_an_endless_episode():
    assert gym.spec(find_env_id("CliffWalking")).max_episode_steps is None
    with make_envs(Args(env="CliffWalking", eval=True)) as envs:
        assert [envs.step(np.array([0]))["truncated"][0] for _ in range(10_000)][-1]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_a_chunk_stops_where_its_episode_ends(workers, ending):
    args = Args(
        env="toy_envs:Counter", env_kwargs={"ending": ending}, num_envs=2, env_workers=workers
    )
    with make_envs(args) as envs:
        envs.step(np.zeros((2, 2)), paused=np.array([True, False]))  # the second is a step ahead
        chunk = envs.step_chunk(np.zeros((2, 4, 2)))
    assert chunk["executed"].tolist() == [[1, 1, 1, 0], [1, 1, 0, 0]]
    assert chunk["reward"].tolist() == [3, 2] and chunk["first"].tolist() == [True, False]
    assert chunk["next_obs"].tolist() == [[3], [3]] and envs.obs.tolist() == [[-100], [-100]]
    assert chunk[ending].all() and not (chunk["terminated"] & chunk["truncated"]).any()
    assert envs.steps == 6 and envs.episode_stats()["charts/episodic_length"] == 3


@pytest.mark.parametrize("env", ["Hopper", "Walker2d", "HalfCheetah", "Ant", "Humanoid"])
def test_chunks_are_the_same_on_the_fast_path(env):
    outcomes = []
    for fast_path in (True, False):
        args = Args(
            env=env,
            env_kwargs={"max_episode_steps": 23},
            num_envs=3,
            env_workers=1,
            fast_path=fast_path,
        )
        with make_envs(args) as envs:
            envs.step(np.zeros((3, envs.action_size)), paused=np.array([True, False, False]))
            chunks = np.random.default_rng(0).normal(size=(14, 3, 4, envs.action_size))
            outcomes.append([envs.step_chunk(chunk) | {"obs": envs.obs} for chunk in chunks])
    assert any(len(set(chunk["executed"].sum(1))) > 1 for chunk in outcomes[0])
    for fast, plain in zip(*outcomes, strict=True):
        for name in fast:
            np.testing.assert_allclose(fast[name], plain[name], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (spaces.Box(0, 512, (2, 1)), [[0.5, -7], [0.25, 1]]),
        (spaces.Box(0, 10, (1,), np.int64), [[0.38], [3]]),
        (spaces.Discrete(3, start=-1), [0, 2]),
        (spaces.MultiDiscrete([4, 2], start=[-1, 5]), [[3, 0], [0, 1]]),
        (spaces.MultiBinary(2), [[1, 0], [0, 1]]),
    ],
)
def test_tensors_become_the_same_actions_as_arrays(space, actions):
    action_map, actions = ActionMap.of(space), torch.tensor(actions)
    mapped = action_map.to("cpu")(actions).numpy()
    np.testing.assert_array_equal(mapped, action_map(actions.numpy()), strict=True)
    assert all(space.contains(action) for action in mapped)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_observations_are_flattened_as_gymnasium_does(kind):
    grid = spaces.MultiDiscrete([[4, 2], [3, 200]], np.uint8, start=[[1, 0], [5, 50]])
    inner = spaces.Tuple([spaces.Box(0, 9, (2, 2)), spaces.MultiBinary(3), grid])
    space = spaces.Dict(side=spaces.Discrete(3, start=-1), inner=inner, seed=0)
    rows, observe = [space.sample() for _ in range(5)], ObservationMap(space)
    batch = {path: kind(np.array([part_of(row, path) for row in rows])) for path in observe.parts}
    assert observe(batch).tolist() == [spaces.flatten(space, row).tolist() for row in rows]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_chunk_carries_every_part_of_a_structured_observation(workers):
    args = Args(env="toy_envs:Gallery", num_envs=2, env_workers=workers)
    with make_envs(args, structured=True) as envs:
        envs.step(np.zeros((2, 2)), paused=np.array([True, False]))
        reached = envs.step_chunk(np.zeros((2, 2, 2)))["next_obs"]
    assert reached["x"].tolist() == [[2], [3]] and envs.obs["x"].tolist() == [[2], [-100]]
    assert reached["eye"].dtype == np.uint8 and reached["eye"][:, 0, 0, 0].tolist() == [2, 3]


@pytest.mark.parametrize("env", ["toy_envs:Counter", "user_envs:Worlds"])
def test_time_is_shared_out_between_acting_and_the_environments(env, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def slow_step(*arguments):
        now[0] += 1
        return step(*arguments)

    with make_envs(Args(env=env, num_envs=2, env_workers=1)) as envs:
        step, envs.simulator.step = envs.simulator.step, slow_step
        for _ in range(2):
            now[0] += 1000  # an update
            envs.step(np.zeros((2, 2)))
            now[0] += 10
            envs.step(np.zeros((2, 2)))
            now[0] += 10
            envs.step_chunk(np.zeros((2, 1, 2)))
            now[0] += 1000
            stats = envs.episode_stats()
            assert (stats["time/environments"], stats["time/acting"]) == (3, 20)
        assert "time/acting" not in envs.scoring_copy().episode_stats()


def test_the_scoring_copy_starts_as_eval_does_and_closes_with_the_others():
    args, closed = Args(env="Pendulum", num_envs=2, env_workers=1), []
    with make_envs(args) as envs, make_envs(Args(env="Pendulum", eval=True)) as single:
        copy = envs.scoring_copy()
        np.testing.assert_array_equal(copy.obs, single.obs)
        copy.step(np.zeros((1, 1)))
        assert envs.scoring_copy() is copy and (envs.steps, copy.steps) == (0, 1)
        copy.simulator.close = lambda: closed.append(True)
    assert closed


def test_a_nan_on_a_device_is_refused_before_the_rollout_ends():
    with make_envs(Args(env="user_envs:Worlds", num_envs=2, num_steps=2)) as envs:
        envs.simulator.task.show = lambda: {"policy": torch.tensor([[0], [torch.nan]])}
        envs.step(torch.zeros(2, 2))
        with pytest.raises(UserError, match=r"NaN or infinite observation or reward \(copy 1"):
            envs.step(torch.zeros(2, 2))
