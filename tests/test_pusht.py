"""Push-T against gym-pusht itself, and the formats in which demonstrations are published."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import background, checkpoint, free_port, last_json, rows, run_main, same_weights

from algos import clone, dppo, dppo_pixels
from envs import client, pusht
from shared.demos import Demonstrations
from shared.errors import UserError
from shared.formats.demo_files import read_demos

gym_pusht = pytest.importorskip("gym_pusht", reason="needs the pusht extra")
zarr = pytest.importorskip("zarr", reason="needs the pusht extra")
from envs.pusht_batch import PixelBatch, PushTBatch, coverage  # noqa: E402


def shove(obs, rng):
    """Towards the block's stem, unsteadily."""
    return np.clip([0, 0.3] - 0.6 * obs[..., 4:6] + rng.normal(0, 0.3, 2), -1, 1).astype("f4")


def test_whole_episodes_of_the_batch_are_gym_pushts():
    seeds, rng = [3, 4, 5], np.random.default_rng(0)
    batch, singles = (
        PushTBatch(3, 300, ["coverage", "score"]),
        [gym.make("gym_pusht/PushT-v0") for _ in seeds],
    )
    obs, states = (
        batch.reset(seeds),
        [env.reset(seed=x)[0] for env, x in zip(singles, seeds, strict=True)],
    )
    best, starts, endings = np.zeros(3), np.array(states), 0
    for t in range(420):
        np.testing.assert_allclose(batch.state, states, atol=1e-6)
        actions, paused = shove(obs, rng), np.arange(3) == (t % 7 == 0) - 1
        targets = batch.targets(actions)
        step = batch.step(actions, paused)
        for i in np.flatnonzero(~paused):
            states[i], score, terminated, truncated, info = singles[i].step(targets[i])
            best[i], obs = max(best[i], score), step.obs
            assert step.info[i, 0] == pytest.approx(info["coverage"], abs=1e-6)
            assert (step.terminated[i], step.truncated[i]) == (terminated, truncated)
            if truncated:
                assert step.info[i, 1] == pytest.approx(best[i], abs=1e-6)
                states[i], endings = singles[i].reset()[0], endings + 1
    assert endings == 3 and best.max() > 0.1 and np.abs(starts - states).min() > 0


def test_coverage_near_the_goal_and_what_it_pays():
    rng, world = np.random.default_rng(0), pusht.PushT().world
    world.reset(seed=0)
    goal = np.array([0, 0, 256, 256, np.pi / 4])
    states = goal + rng.normal(size=(300, 5)) * [0, 0, 1, 1, 0.01] * rng.choice(
        [0, 1, 5, 50], (300, 1)
    )
    for state, ours in zip(states, coverage(states), strict=True):
        world.block.angle, world.block.position = state[4], tuple(state[2:4])
        assert ours == pytest.approx(
            world._get_coverage(), abs=1e-4 if (state == goal).all() else 1e-7
        )
    paid = pusht.rules.reward_for(np.array([0, 0.5, 0.9, 0.95, 0.951, 1]))
    assert (
        paid[0] == -1 and (np.diff(paid[:5]) > 0).all() and paid[3] <= 1e-9 and paid[4] == paid[5]
    )


def record(path, version=2):
    """Scripted episodes in the publishers' layout. Returns them as the task saw and took them."""
    env, rng, ours, theirs = pusht.PushT(), np.random.default_rng(0), [], []
    for seed in range(4):
        obs, _ = env.reset(seed=seed)
        for _ in range(20):
            action = shove(obs, rng) / 2
            (
                ours.append([*obs, *action]),
                theirs.append([*env.state[0], *env.target(action)]),
            )
            obs = env.step(action)[0]
    top = zarr.open_group(path, mode="w", zarr_format=version)
    top["data/state"], top["data/action"] = np.float32(theirs)[:, :5], np.float32(theirs)[:, 5:]
    top["meta/episode_ends"] = np.arange(20, 81, 20)
    return np.array(ours)


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_is_read_zipped_or_not_and_converted_to_what_the_task_shows(version):
    ours = record("a.zarr", version)
    (
        shutil.make_archive("inside", "zip", "a.zarr"),
        shutil.make_archive("whole", "zip", ".", "a.zarr"),
    )
    for name in ("a.zarr", "inside.zip", "whole.zip"):
        demos = read_demos(name, None, [])
        converted = pusht.PushT().convert_demos(demos.obs, demos.actions, demos.lengths)
        np.testing.assert_allclose(np.hstack(converted), ours, atol=1e-4)
    with pytest.raises(UserError, match="has no 'keypoint'"):
        read_demos("a.zarr", None, ["keypoint"])
    zarr.open_group("a.zarr")["meta/episode_ends"] = np.array([20, 99])
    with pytest.raises(UserError, match="episode_ends must rise"):
        read_demos("a.zarr", None, [])


def test_the_recipe_runs_on_either_route_and_scores_by_sampling_too(capsys):
    record("a.zarr")
    flags = "--demos a.zarr --env PushT --horizon 8 --replan 4 --total-steps 200 --holdout 0.25"
    run_main(clone, *flags.split(), "--run-dir", "clone")
    state = checkpoint("clone")["state"]
    assert all("losses/held_out_loss" in row for row in rows("clone"))
    assert (
        "actor.net.6.weight" in state["agent"] and state["agent"]["normalizer.moments.count"] == 60
    )
    assert not torch.equal(*(state[x]["actor.net.0.weight"] for x in ("agent", "learner")))

    flags = "--init-from clone --num-envs 2 --num-steps 4 --minibatch-size 8 --critic-warmup 1"
    flags += " --total-steps 96 --env-kwargs max_episode_steps=10"
    run_main(dppo, *flags.split(), "--run-dir", "fast")
    run_main(dppo, *flags.split(), "--run-dir", "plain", "--no-fast-path")
    assert "batched Push-T" in capsys.readouterr().out
    returns = [
        [row[key] for row in rows(x) if (key := "charts/episodic_return") in row]
        for x in ("fast", "plain")
    ]
    assert returns[0] and returns[0] == pytest.approx(returns[1], abs=1e-4)
    run_main(dppo, "--eval", "--run-dir", "fast", "--eval-episodes", 2)
    assert last_json(capsys.readouterr().out).keys() >= {
        "info/score",
        "sampled_info/score",
        "sampled_success_rate",
    }


def test_the_average_and_the_held_out_loss_leave_the_learner_alone():
    record("a.zarr")
    flags = ["--demos", "a.zarr", "--env", "PushT", "--holdout", 0.25, "--total-steps", 200]
    run_main(clone, *flags, "--run-dir", "averaged")
    run_main(clone, *flags, "--run-dir", "again")
    run_main(clone, *flags, "--ema-decay", 0, "--run-dir", "plain")
    learner, plain = (
        checkpoint("averaged")["state"]["learner"],
        checkpoint("plain")["state"]["agent"],
    )
    assert all(torch.equal(x, plain[name]) for name, x in learner.items())
    assert same_weights("averaged", "again")
    slow, fast = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)
    for step, expected in [(0, 1.0), (10, 0.5), (10**6, 0.01)]:
        slow.weight.data[:], fast.weight.data[:] = 0, 1
        clone.move_average(slow, fast, step, 0.99)
        assert slow.weight.item() == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore")
def test_a_dataset_that_minari_wrote(monkeypatch):
    minari = pytest.importorskip("minari", reason="needs the test extra")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    obs = [np.random.default_rng(n).uniform(-1, 1, (n + 1, 3)).astype("f4") for n in range(2, 14)]
    ends = [
        {"rewards": [0.0] * (len(x) - 1)}
        | dict.fromkeys(["terminations", "truncations"], [False] * (len(x) - 1))
        for x in obs
    ]
    episodes = [
        EpisodeBuffer(observations=x, actions=x[:-1, :1], **rest)
        for x, rest in zip(obs, ends, strict=True)
    ]
    minari.create_dataset_from_buffers("swing-v0", episodes, env="Pendulum-v1")
    for name in ("swing-v0", "swing-v0/data", "swing-v0/data/main_data.hdf5"):
        demos = read_demos(name, None, [])
        assert demos.env == "Pendulum-v1" and demos.lengths.tolist() == list(range(2, 14))
        assert (demos.obs == np.concatenate([x[:-1] for x in obs])).all()
        assert (demos.actions == demos.obs[:, :1]).all()
    run_main(clone, "--demos", "swing-v0", "--total-steps", 1, "--run-dir", "clone")


def test_a_robomimic_mask_and_version():
    h5py = pytest.importorskip("h5py", reason="needs the hdf5 extra")
    with h5py.File("a.hdf5", "w") as file:
        for i in range(3):
            file[f"data/demo_{i}/actions"] = file[f"data/demo_{i}/obs/x"] = np.full((2, 1), i / 4)
        file["mask/train"], file["mask/odd"] = (
            np.array([b"demo_2", b"demo_0"]),
            np.array([b"demo_7"]),
        )
        file["data"].attrs["env_args"] = json.dumps({"type": 1, "env_version": "1.5.1"})
    demos = read_demos("a.hdf5", None, [], mask="train")
    assert (
        demos.obs[:, 0].tolist() == [0, 0, 0.5, 0.5] and demos.interface.version == "robosuite 1.5"
    )
    for mask, message in [("valid", "has no 'valid'. It has: odd, train"), ("odd", "no 'demo_7'")]:
        with pytest.raises(UserError, match=message):
            run_main(clone, "--demos", "a.hdf5", "--mask", mask)


# ---- From pixels ----


def test_the_batch_shows_and_does_what_gym_pusht_does():
    batch, single, rng = PixelBatch(1, 300, []), pusht.PushTPixels(), np.random.default_rng(0)
    ours, theirs, unlike = batch.reset([5]), single.reset(seed=5)[0], []
    for _ in range(320):
        shown = batch.drawn(ours)
        assert theirs in single.observation_space and shown.keys() == {"pixels", "pusher"}
        np.testing.assert_allclose(shown["pusher"][0], theirs["pusher"], atol=1e-6)
        unlike.append((shown["pixels"][0] != theirs["pixels"]).any(-1).sum())
        way = batch.state[0, 2:4] - batch.state[0, :2]
        action = np.clip(way / 300 + rng.normal(0, 0.3, 2), -1, 1)
        step = batch.step(action[None], np.zeros(1, bool))
        ours, (theirs, reward, *ends, _) = step.obs, single.step(action)
        assert step.reward[0] == pytest.approx(reward, abs=1e-5) and any(ends) == step.truncated[0]
        theirs = single.reset()[0] if any(ends) else theirs
    assert np.median(unlike) == 0 and max(unlike) < 9  # of 9,216: its marks on contacts


def test_a_pixel_action_takes_nothing_from_the_block():
    batch = PixelBatch(4, 300, [])
    batch.reset([0, 1, 2, 3])
    moves = batch.targets(np.tile([0.3, 0], (4, 1))) - batch.state[:, :2]
    np.testing.assert_allclose(moves, [[15 * np.sinh(0.99), 0]] * 4)


def test_demonstrations_are_drawn_as_the_task_showed_them_and_replay_in_it():
    record("a.zarr")
    args = clone.Args(demos="a.zarr", env="PushTPixels", holdout=0)
    demos, env = Demonstrations(args, torch.device("cpu")), pusht.PushTPixels()
    images = demos.cameras["images/pixels"][list(range(80))].movedim(1, -1).numpy()
    for row, image in enumerate(images):
        if row % 20 == 0:
            obs = env.reset(seed=row // 20)[0]
        np.testing.assert_allclose(demos.columns["raw_obs"][row], obs["pusher"], atol=1e-2)
        assert (image != obs["pixels"]).any(-1).sum() < 10
        obs = env.step(demos.columns["action"][row, 0].numpy())[0]


def test_the_pixel_recipe_trains_the_same_weights_here_and_through_a_client(capsys):
    record("a.zarr")
    flags = "--demos a.zarr --env PushTPixels --horizon 8 --replan 4 --minibatch-size 8"
    run_main(clone, *flags.split(), "--total-steps", 2, "--threads", 1, "--run-dir", "clone")
    flags = "--init-from clone --num-envs 2 --num-steps 40 --minibatch-size 40 --critic-warmup 1"
    flags, port = [*flags.split(), "--total-steps", 640, "--threads", 1], free_port()
    run_main(dppo_pixels, *flags, "--run-dir", "here")
    assert "batched Push-T" in capsys.readouterr().out and rows("here")[-1]["charts/episodes"] == 2
    serving = background(client.main, client.Args("PushTPixels", port=port, num_envs=2, wait=1))
    run_main(dppo_pixels, *flags, "--env", "remote", "--port", port, "--run-dir", "there")
    serving.result(60)
    assert same_weights("here", "there")
    run_main(dppo_pixels, "--eval", "--no-greedy", "--eval-episodes", 1, "--run-dir", "here")
    assert last_json(capsys.readouterr().out)["episodic_length"] == 300
