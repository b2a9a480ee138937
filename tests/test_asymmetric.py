"""ppo_asymmetric.py: its critic, its rate, its minibatches and its ranks, and the Quadruped."""

import inspect
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ENVIRON, ROOT, HostReads, checkpoint, last_json, rows, run_main, same_weights
from torch.testing import assert_close

from algos import ppo_asymmetric as script
from algos import ppo_mujoco as ppo
from algos import ppo_recurrent
from envs.quadruped import Quadruped
from shared.errors import UserError
from shared.make_envs import make_envs

CPU = torch.device("cpu")
BUSY = ["--env", "robots:Busy", "--num-envs", 4, "--num-steps", 8, "--env-workers", 1]


def collect(env, **settings):
    args = script.Args(env=env, **{"num_envs": 2, "num_steps": 8} | settings)
    with make_envs(args, critic=True) as envs:
        agent = script.Agent(envs.obs_size, envs.critic_size, envs.action_size, args)
        return args, agent, script.rollout(agent, envs, args, CPU)


@pytest.mark.parametrize("sibling", [script, ppo_recurrent])
def test_what_is_repeated_is_what_test_ppo_checks(sibling):
    for name in ("gae", "clipped_policy_loss", "linear"):
        assert inspect.getsource(getattr(sibling, name)) == inspect.getsource(getattr(ppo, name))


@pytest.mark.parametrize("workers", [1, 2])
def test_the_actor_sees_its_group_and_a_time_limit_bootstraps_from_the_critics(workers):
    args, agent, steps = collect("user_envs:Groups", gamma=0.5, gae_lambda=0, env_workers=workers)
    agent.value, steps["reward"] = lambda obs: obs[..., 0], 0 * steps["reward"]  # V = -t
    batch = script.add_advantages(agent, steps, args)
    assert batch["obs"][:4, 0].tolist() == [[0], [1], [2], [0]]
    assert batch["critic_obs"][:4, 0].tolist() == [[0, 5], [-1, 5], [-2, 5], [0, 5]]  # 7, clipped
    assert batch["target"][:4, 0].tolist() == [-0.5, -1, -1.5, -0.5]


def test_without_a_critic_group_the_critic_reads_the_policys():
    _, _, steps = collect("Pendulum")
    assert steps["raw_critic_obs"].equal(steps["raw_obs"])
    assert steps["next_critic_obs"].equal(steps["next_obs"])


def test_the_loss_and_the_kl_by_hand():
    args = script.Args(widths=[], init_std=2.0, entropy_coef=0.1, value_coef=3.0)
    agent = script.Agent(1, 1, 1, args)
    agent.actor, agent.critic = torch.nn.Identity(), torch.nn.Identity()
    log_prob = -math.log(2 * math.sqrt(2 * math.pi))  # of the mean, under a deviation of 2
    minibatch = {"obs": [[1.0]], "action": [[1.0]], "old_mean": [[0.0]], "old_log_std": [[0.0]]}
    minibatch |= {"old_log_prob": [log_prob - math.log(1.5)], "advantage": [2.0]}
    minibatch |= {"critic_obs": [[4.0]], "target": [1.0]}
    loss, parts = script.ppo_loss(agent, {k: torch.tensor(x) for k, x in minibatch.items()}, args)
    assert loss.item() == pytest.approx(-1.2 * 2 + 3 * 4.5 - 0.1 * (0.5 - log_prob))
    assert parts["kl"].item() == pytest.approx(math.log(2) + (1 + 1) / (2 * 4) - 0.5)


@pytest.mark.parametrize(
    ("lr", "kl", "expected"),
    [(3e-3, 0.021, 2e-3), (2e-3, 0.004, 3e-3), (1e-3, 0.019, 1e-3), (1e-3, 0.006, 1e-3),
     (9e-3, 0.0, 1e-2), (1e-5, 1.0, 1e-5)],
)  # fmt: skip
def test_the_rate_follows_the_kl(lr, kl, expected):
    assert script.steered(torch.tensor(lr), torch.tensor(kl), 0.01) == pytest.approx(expected)


@pytest.mark.parametrize(("desired", "rate"), [(1e9, 1e-2), (1e-12, 1e-5), (None, 1e-3)])
def test_an_update_steers_the_optimisers_own_rate(desired, rate):
    run_main(script, *BUSY, "--total-steps", 32, "--desired-kl", desired, "--run-dir", "run")
    (group,) = checkpoint("run")["state"]["optimizer"]["param_groups"]
    assert group["lr"].item() == pytest.approx(rate)


@pytest.mark.parametrize(
    ("flag", "wanted"), [("--anneal-kl", [0.5, 0.25]), ("--no-anneal-kl", [0.5] * 2)]
)
def test_the_desired_kl_falls_over_the_run(flag, wanted, monkeypatch):
    seen = []
    monkeypatch.setattr(script, "steered", lambda lr, _, desired: seen.append(desired) or lr)
    once = ["--epochs", 1, "--num-minibatches", 1]
    run_main(script, *BUSY, *once, "--total-steps", 64, "--desired-kl", 0.5, flag)
    assert seen == wanted


def test_an_epoch_has_each_sample_once_and_each_world_evenly():
    samples = torch.arange(12 * 5).view(12, 5)
    batch = {"advantage": samples, "obs": -samples[..., None]}
    pieces = list(script.minibatches(batch, script.Args(num_envs=5, num_steps=12)))
    assert sorted(torch.cat([x["advantage"] for x in pieces]).tolist()) == list(range(60))
    for piece in pieces:
        assert (piece["advantage"] % 5).bincount().tolist() == [3] * 5
        assert piece["obs"][:, 0].equal(-piece["advantage"])
    assert len((pieces[0]["advantage"] // 5).unique()) > 3  # the worlds are shuffled apart


def test_the_first_ratio_is_1_with_wide_noise_and_drifting_statistics():
    run_main(script, *BUSY, "--init-std", 5, "--total-steps", 160, "--run-dir", "run")
    assert max(row["checks/ratio_error"] for row in rows("run")) < 1e-5


def test_the_host_reads_nothing_that_grows_with_the_steps():
    counts = []
    for size in (1, 3):
        args = script.Args(env="user_envs:Worlds", env_kwargs={"final": "both"}, num_envs=2)
        args.num_steps, args.epochs = 8 * size, size
        with make_envs(args, critic=True) as envs:
            agent = script.Agent(1, 1, 2, args)
            optimizer = torch.optim.Adam(agent.parameters(), torch.tensor(1e-3), fused=True)
            with HostReads() as reads:
                batch = script.add_advantages(agent, script.rollout(agent, envs, args, CPU), args)
                script.update(agent, optimizer, batch, args, script.ppo_loss, left=1.0)
        counts.append(reads.count)
    assert counts[0] == counts[1] < 10


def test_it_learns_with_layers_of_the_given_widths(capsys):
    flags = "--env toy_envs:Aim-v0 --total-steps 20000 --num-envs 32 --num-steps 8 --widths 32 16 8"
    run_main(script, *flags.split(), "--run-dir", "run")
    weights = checkpoint("run")["state"]["agent"]
    assert [len(weights[f"critic.{i}.bias"]) for i in (0, 2, 4, 6)] == [32, 16, 8, 1]
    run_main(script, "--eval", "--run-dir", "run", "--eval-episodes", 30)
    assert rows("run")[0]["charts/success_rate"] < 0.3
    assert last_json(capsys.readouterr().out)["success_rate"] > 0.9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-minibatches 5", "must divide --num-steps"),
        ("--widths 8 0", "at least 1"),
        ("--env remote", "cannot train on --env remote"),
        ("--env CartPole", "Discrete action space"),
    ],
)
def test_bad_flags_leave_no_folder(flags, message):
    with pytest.raises(UserError, match=message):
        run_main(script, *flags.split())
    assert not list(Path().iterdir())


# ---- Ranks ----


def torchrun(name, *flags):
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend", "c10d"]
    command += ["--rdzv-conf", "store_type=file", "--nproc-per-node", 2, ROOT / f"algos/{name}.py"]
    environ = ENVIRON | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TMPDIR": os.getcwd()}
    words = list(map(str, [*command, *flags]))
    return subprocess.run(words, env=environ, capture_output=True, text=True, timeout=300)


def test_two_ranks_equal_one_process_and_resume_exactly(capsys):
    flags = [
        *BUSY,
        "--device",
        "cpu",
        "--eval-every",
        2,
        "--no-anneal-kl",
        "--env",
        "envs.furuta:Furuta",
    ]
    flags += ["--env-kwargs", "max_episode_steps=5", "--total-steps"]
    run_main(script, *flags, 128, "--run-dir", "one")
    for command in (
        [*flags, 128, "--run-dir", "two"],
        [*flags, 64, "--run-dir", "cut"],
        ["--resume", "--total-steps", 128, "--run-dir", "cut"],
    ):
        done = torchrun("ppo_asymmetric", *command)
        assert done.returncode == 0, done.stderr
    assert same_weights("two", "cut")
    one, two = (checkpoint(x)["state"] for x in ("one", "two"))
    for part in ("agent", "reward_normalizer"):
        assert_close(two[part], one[part], atol=2e-4, rtol=1e-3)
    for name in ("step", "charts/episodes", "charts/episodic_return", "charts/learning_rate"):
        ours, theirs = ([row[name] for row in rows(x)] for x in ("two", "one"))
        assert ours == pytest.approx(theirs, abs=1e-3)

    run_main(script, "--resume", "--total-steps", 160, "--run-dir", "cut")  # on one rank now
    assert "start afresh" in capsys.readouterr().out and rows("cut")[-1]["step"] == 160


def test_a_script_that_shares_no_gradients_refuses_torchrun():
    assert "only ppo_asymmetric.py runs under torchrun" in torchrun("ppo_mujoco").stderr


# ---- The quadruped ----


def test_the_quadruped_stands_and_its_frames_are_mujocos():
    robot = Quadruped(8, 1)
    robot.reset(list(range(8)))
    for _ in range(50):
        assert not robot.step(np.zeros((8, 12)), robot.nobody).terminated.any()
    assert robot.foot_heights().max() < 0.003 and len(np.unique(robot.body_mass[:, 1])) > 3
    robot.qpos[:, 3:7] = [math.cos(0.3), 0, math.sin(0.3), 0]  # its nose is 0.6 radians down
    assert robot.gravity()[0] == pytest.approx([math.sin(0.6), 0, -math.cos(0.6)])


def test_the_quadruped_steps_alike_under_warp():
    pytest.importorskip("mujoco_warp", reason="needs the warp extra")
    cpu, warp = (Quadruped(2, 1, warp=x, level=1.0, push_every=0.05) for x in (None, CPU))
    for robot in (cpu, warp):
        robot.start = lambda _, robot=robot: Quadruped.start(robot, robot.random)
        robot.reset([1, 2])
    for actions in torch.rand(5, 2, 12, generator=torch.manual_seed(0)) - 0.5:
        expected = cpu.step(actions.numpy(), cpu.nobody)
        with HostReads() as reads:
            found = warp.step(actions, warp.nobody)
        for ours, theirs in zip(found[:2], expected[:2], strict=True):
            assert_close(ours.double(), torch.tensor(theirs), atol=5e-3, rtol=1e-3)
        assert reads.count == 0


def test_the_plain_player_moves_the_robot_as_the_task_does():
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    from play_quadruped import Player

    run_main(script, "--num-envs", 8, "--total-steps", 8 * 24 * 3, "--run-dir", "run")
    run_main(script, "--eval", "--run-dir", "run", "--export", "a.onnx", "--eval-episodes", 1)
    player = Player("a.onnx", str(ROOT / "envs/quadruped.xml"))
    assert (player.rate, player.about["actuators"][0]) == (50, "FR_hip")
    player.command = np.array([0.5, 0.1, -0.3])
    first = {"qpos": player.model.key("home").qpos + np.r_[[0] * 7, [0.1] * 12]}
    first |= {"command": player.command[None], "drawn": np.ones((1, 3))}
    first |= {"last_action": np.zeros((1, 12)), "air_time": np.zeros((1, 4))}
    robot = Quadruped(1, 1, start=lambda _: first, events=lambda: None)
    robot.random.uniform = lambda *_: 0.0
    agent = script.Agent(robot.obs_size, robot.critic_size, 12, script.Args())
    agent.load_state_dict(checkpoint("run")["state"]["agent"])
    obs, steps = robot.reset([0]), player.steps(type("Fixed", (), {"uniform": lambda *_: 0.1}))
    for _ in range(20):
        action = agent.act(torch.tensor(obs[:, : robot.obs_size]).float(), True).detach()
        obs = robot.step(action.clamp(-1, 1).numpy(), robot.nobody).obs
        next(steps)
    assert action.abs().max() > 0.005
    np.testing.assert_allclose(player.data.qpos, robot.qpos[0], atol=1e-4)
