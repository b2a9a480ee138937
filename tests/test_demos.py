"""Reading and recording demonstrations. The files are made up, in the published layouts."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import last_json, run_main

from algos import clone, fpo, ppo_mujoco
from shared.demos import Demonstrations
from shared.errors import UserError
from shared.formats.demo_files import read_demos

SHORT = ["--num-envs", 2, "--num-steps", 4, "--minibatch-size", 4, "--total-steps", 32]
RANGES = {"obs_min": [0, 5, -2], "obs_max": [10, 5, 2], "action_min": [-2], "action_max": [1]}


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py", reason="needs the hdf5 extra")


def dppo_files(**changes):
    arrays = {
        "states": np.array([[-1, -1, 0], [0, -1, 0], [1, -1, 1], [0, -1, 0], [0, -1, 0]], float),
        "actions": np.array([[-1], [0], [1], [-1], [1]], float),
        "traj_lengths": [3, 2],
    }
    for name, content in {"train.npz": arrays, "normalization.npz": RANGES}.items():
        content = {key: changes.get(key, value) for key, value in content.items()}
        np.savez(name, **{key: value for key, value in content.items() if value is not None})


def robomimic_file(h5py, **changes):
    sizes = {"object": 3, "robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}
    arrays = {}
    for demo in range(11):
        arrays[f"demo_{demo}/actions"] = np.full((2, 7), demo / 10)
        arrays[f"demo_{demo}/states"] = np.zeros((2, 32))
        arrays[f"demo_{demo}/obs/agentview_image"] = np.zeros((2, 4, 4, 3), np.uint8)
        for number, (key, size) in enumerate({**sizes, "robot0_joint_pos": 7}.items()):
            arrays[f"demo_{demo}/obs/{key}"] = np.full((2, size), number)
    with h5py.File("low_dim.hdf5", "w") as file:
        for name, values in (arrays | changes).items():
            if values is not None:
                file[f"data/{name}"] = values
        file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift", "type": 1})
        file["mask/train"] = np.array([b"demo_0"])


def load(**settings):
    return Demonstrations(clone.Args(**settings), torch.device("cpu"))


def test_without_an_environment_actions_past_one_are_scaled_by_their_range():
    dppo_files()
    demos = load(demos="train.npz")
    np.testing.assert_allclose(demos.interface.action_range, [[-2], [1]], atol=1e-5)
    assert demos.columns["action"].flatten().tolist() == pytest.approx([-1, 0, 1, -1, 1], abs=1e-5)


def test_npz_is_unscaled_then_fitted_to_the_bounds_and_chunked_within_episodes():
    dppo_files()
    columns = load(demos="train.npz", env="Pendulum", horizon=2).columns
    np.testing.assert_allclose(
        columns["raw_obs"][:3], [[0, 5, 0], [5, 5, 0], [10, 5, 2]], atol=1e-5
    )
    # The torques are -2, -0.5, 1 and -2, 1. Pendulum's bounds are -2 and 2.
    chunks = [[-1, -0.25], [-0.25, 0.5], [0.5, 0.5], [-1, 0.5], [0.5, 0.5]]
    np.testing.assert_allclose(columns["action"][..., 0], chunks, atol=1e-5)
    assert columns["executed"][:, 1].tolist() == [True, True, False, True, False]


def test_the_normalisation_file_can_be_named_or_declined():
    dppo_files()
    Path("normalization.npz").rename("ranges.npz")
    with pytest.raises(UserError, match=r"normalization\.npz is no npz file"):
        read_demos("train.npz", None, [])
    assert read_demos("train.npz", "ranges.npz", []).actions[0] == -2
    assert read_demos("train.npz", "none", []).actions[0] == -1


@pytest.mark.parametrize(
    ("changes", "env", "message"),
    [
        ({"states": None}, None, "no 'states'. It has: actions, traj_lengths"),
        ({"traj_lengths": None}, None, "no 'traj_lengths'"),
        ({"action_max": None}, None, "normalization.npz has no 'action_max'"),
        ({"obs_min": [0, 0]}, None, "obs_min has 2 values, not 3"),
        ({"obs_min": [11, 0, 0]}, None, "obs_min exceeds"),
        ({"traj_lengths": [3, 3]}, None, "traj_lengths adds up to 6"),
        ({"traj_lengths": [6, -1]}, None, "whole numbers"),
        ({"actions": np.zeros((4, 1))}, None, "actions 4"),
        ({"states": np.zeros((5, 1, 3))}, None, r"states has shape \(5, 1, 3\)"),
        ({"states": np.zeros((0, 3))}, None, r"states has shape \(0, 3\)"),
        ({"actions": [0, 0, np.nan, 0, 0]}, None, "actions has a NaN or infinity in row 2"),
        ({"actions": list("abcde")}, None, "not numbers"),
        ({"actions": np.array([{}] * 5)}, None, "Cannot read"),
        ({"states": np.full((5, 3), 20)}, None, "was not scaled"),
        ({}, "Hopper", r"does not fit Hopper: it observes {'obs': 11}, not {'obs': 3}"),
    ],
)
def test_a_faulty_npz_is_refused_by_name(changes, env, message):
    dppo_files(**changes)
    with pytest.raises(UserError, match=message):
        load(demos="train.npz", env=env)


@pytest.mark.parametrize("name", ["train.npz", "low_dim.hdf5"])
def test_missing_and_cut_files(name, h5py):
    with pytest.raises(UserError, match="not a file"):
        load(demos=name)
    dppo_files(), robomimic_file(h5py)
    Path(name).write_bytes(Path(name).read_bytes()[:300])
    with pytest.raises(UserError, match=name):
        load(demos=name)


def test_hdf5_episodes_come_in_numeric_order_and_keys_in_robomimics(h5py):
    robomimic_file(h5py)
    demos = read_demos("low_dim.hdf5", None, [])
    assert demos.actions[::2, 0].tolist() == [demo / 10 for demo in range(11)]
    assert demos.obs[0].tolist() == [1] * 3 + [2] * 4 + [3] * 2 + [0] * 3 and demos.env is None
    chosen = read_demos("low_dim.hdf5", None, ["robot0_joint_pos", "object"])
    assert chosen.obs[0].tolist() == [4] * 7 + [0] * 3


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({"demo_3/actions": None}, [], "data/demo_3 has no 'actions'"),
        ({"demo_4/obs/object": None}, [], "data/demo_4/obs has no 'object'"),
        ({"demo_5/obs/object": np.zeros((3, 3))}, [], r"demo_5 has object of shape \(3, 3\)"),
        ({"demo_6/actions": np.zeros((2, 6))}, [], r"demo_6 has actions of shape \(2, 6\)"),
        ({"demo_11/actions": np.zeros((2, 7))}, [], "demo_11 has no 'obs'"),
        ({}, ["objects"], "no 'objects'. It has: agentview_image, object"),
        ({"demo_0/obs/depth": np.zeros((2, 4, 4))}, ["depth"], r"depth has shape \(2, 4, 4\)"),
    ],
)
def test_a_faulty_hdf5_is_refused_by_name(changes, keys, message, h5py):
    robomimic_file(h5py, **changes)
    with pytest.raises(UserError, match=message):
        load(demos="low_dim.hdf5", obs_keys=keys)


def test_a_dict_environment_decides_the_order_of_the_keys(h5py):
    with h5py.File("a.h5", "w") as file:
        file["data/demo_0/actions"] = [[128.0]]
        file["data/demo_0/obs/side"], file["data/demo_0/obs/noise"] = [[1, 1]], [[2] * 7]
        file["data/demo_0/obs/extra"] = [[3]]
        file["data"].attrs["env_args"] = json.dumps({"env_name": "aim-medium-v2", "type": 2})
    with pytest.raises(UserError, match="recorded in aim-medium-v2"):
        load(demos="a.h5")
    columns = load(demos="a.h5", env="toy_envs:Aim-v0").columns
    assert columns["raw_obs"].tolist() == [[1] * 2 + [2] * 7] and columns["action"].item() == -0.5


@pytest.mark.parametrize("name", ["demos/a.npz", "a.hdf5"])
@pytest.mark.parametrize(("script", "flags"), [(ppo_mujoco, []), (fpo, ["--horizon", 3])])
def test_a_recording_obeys_the_environments_physics(name, script, flags, h5py, capsys):
    env = ["--env", "Pendulum", "--env-kwargs", "max_episode_steps=10"]
    run_main(script, *SHORT, *env, *flags, "--run-dir", "run")
    record = ["--eval", "--run-dir", "run", "--no-greedy", "--save-demos", name]
    run_main(script, *record, "--eval-episodes", 2)
    score = last_json(capsys.readouterr().out)["episodic_return"]
    demos = read_demos(name, None, [])
    assert demos.lengths.tolist() == [10, 10] and 0.3 < demos.actions.std() < 2
    assert (demos.env, demos.env_kwargs) == ("Pendulum", {"max_episode_steps": 10})

    pendulum, total = gym.make("Pendulum-v1").unwrapped, 0
    for t, ((cos, sin, speed), action) in enumerate(zip(demos.obs, demos.actions, strict=True)):
        pendulum.state = np.array([np.arctan2(sin, cos), speed])
        obs, reward, *_ = pendulum.step(action)
        total += reward
        if t % 10 < 9:
            np.testing.assert_allclose(obs, demos.obs[t + 1], atol=1e-4)
    assert total / 2 == pytest.approx(score, rel=1e-4)

    before = Path(name).read_bytes()
    with pytest.raises(UserError, match="exists already"):
        run_main(script, *record)
    assert Path(name).read_bytes() == before
