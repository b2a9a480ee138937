"""Cloning scripted demonstrations, and fine-tuning the result with --init-from."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, last_json, rows, run_main, same_weights, sizes
from torch.testing import assert_close

from algos import clone, dppo, fpo
from algos import ppo_mujoco as ppo
from shared.cli import parse_args
from shared.errors import UserError
from shared.formats.demo_files import read_demos

SIZES = ["--num-envs", 2, "--num-steps", 4, "--minibatch-size", 4]
PAIRINGS = [("gaussian", ppo), ("flow", fpo), ("flow", dppo), ("diffusion", dppo)]


def demos(obs, actions, *lengths):
    np.savez("demos.npz", states=obs, actions=actions, traj_lengths=lengths or [len(obs)])
    return ["--demos", "demos.npz", "--normalization", "none"]


def brief_clone(policy, *flags):
    rng = np.random.default_rng(0)
    source = demos(rng.normal(3, 2, (40, 3)), rng.uniform(-2, 2, (40, 1)))
    settings = ["--env", "Pendulum", "--policy", policy, "--total-steps", 20, "--hidden-size", 8]
    run_main(clone, *source, *settings, *flags, "--run-dir", "clone")
    return checkpoint("clone")["state"]["agent"]


@pytest.mark.parametrize("policy", ["flow", "diffusion"])
def test_an_oracle_has_no_loss(policy):
    agent = clone.make_agent(sizes(1, 2), clone.Args(policy=policy, horizon=3), cameras=False)
    action = torch.randn(50, 3, 2)
    agent.actor.forward = lambda obs, x, t: (x - action) / t[:, None, None]
    loss = getattr(clone, f"{policy}_loss")
    minibatch = {"action": action.clone(), "executed": torch.arange(3).expand(50, 3) < 2}
    minibatch["action"][:, 2] += 1  # past the end of its episode
    assert loss(agent, torch.zeros(50, 1), minibatch) < 1e-8
    minibatch["action"][:, 1] += 1
    assert loss(agent, torch.zeros(50, 1), minibatch) > 0.1


@pytest.mark.parametrize("policy", ["gaussian", "flow", "diffusion"])
def test_only_a_gaussian_falls_between_two_modes(policy):
    source = demos(np.zeros((100, 1)), [[-0.6, 0], [0.6, 0]] * 50, *[1] * 100)
    settings = ["--env", "TwoGoals", "--policy", policy, "--total-steps", 2500]
    run_main(clone, *source, *settings, "--run-dir", "run")
    play = ["--no-greedy", "--eval-episodes", 200, "--save-demos", "played.npz"]
    run_main(clone, "--eval", "--run-dir", "run", *play)
    x = read_demos("played.npz", None, []).actions[:, 0]
    between = np.mean(np.abs(x) < 0.3)
    # A perfect denoiser leaves 0.23 there after the four steps of DDPM.
    assert 0.3 < np.mean(x > 0) < 0.7 and (between > 0.33) == (policy == "gaussian")


def test_a_categorical_policy_is_cloned(capsys):
    obs = np.random.default_rng(0).normal(0, [1, 1, 0.1, 0.5], (500, 4))
    source = demos(obs, (obs[:, 2] + 0.3 * obs[:, 3] > 0).astype(int))
    with pytest.raises(UserError, match="--policy gaussian"):
        run_main(clone, *source, "--env", "CartPole")
    settings = ["--env", "CartPole", "--policy", "gaussian", "--total-steps", 250]
    run_main(clone, *source, *settings, "--run-dir", "run")
    run_main(clone, "--eval", "--run-dir", "run", "--eval-episodes", 2)
    assert last_json(capsys.readouterr().out)["episodic_return"] > 150
    assert [row["step"] for row in rows("run")] == [100, 200, 250]


def test_cloning_resumes_on_the_same_data_only(monkeypatch):
    flags = [*demos(np.eye(3), np.eye(3)), "--total-steps", 300, "--hidden-size", 8]
    run_main(clone, *flags, "--run-dir", "whole")
    update = clone.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(clone, "update", lambda *a: 1 / (a[4].start - 200) and update(*a))
        run_main(clone, *flags, "--run-dir", "cut")
    Path("demos.npz").rename("moved.npz")
    demos(np.eye(3), -np.eye(3))
    with pytest.raises(UserError, match="other data"):
        run_main(clone, "--resume", "--run-dir", "cut")
    run_main(clone, "--resume", "--run-dir", "cut", "--demos", "moved.npz")
    assert same_weights("whole", "cut")
    with pytest.raises(UserError, match="Pass --env"):
        run_main(clone, "--eval", "--run-dir", "cut")


@pytest.mark.parametrize(("policy", "script"), PAIRINGS)
def test_fine_tuning_warms_the_critic_up_and_keeps_the_statistics(policy, script):
    cloned = brief_clone(policy)
    start = ["--init-from", "clone", "--critic-warmup", 2, "--run-dir", "run"]
    run_main(script, *SIZES, *start, "--total-steps", 16)
    warm = checkpoint("run")["state"]["agent"]
    for name, value in warm.items():
        if not name.startswith("critic."):
            assert_close(value, cloned[name.replace("base.", "actor.")], atol=0, rtol=0)
    assert warm["critic.4.bias"] != 0 and any("base." in name for name in warm) == (script is dppo)
    config = json.loads(Path("run/config.json").read_text())
    assert (config["env"], config["hidden_size"]) == ("Pendulum", 8)
    assert config["lr"] < script.Args.lr / 5 and config["gae_lambda"] >= 0.95
    assert config.items() >= script.Args.finetune_defaults.items()

    shutil.rmtree("clone")
    run_main(script, "--resume", "--run-dir", "run", "--total-steps", 32)
    run_main(script, "--eval", "--run-dir", "run", "--eval-episodes", 1)
    tuned = checkpoint("run")["state"]["agent"]
    moved = {name.split(".")[0] for name in warm if not warm[name].equal(tuned[name])}
    assert moved - {"log_std"} == {"actor", "critic"}
    assert [row["charts/learning_rate"] > 0 for row in rows("run")] == [False, False, True, True]
    assert max(row["checks/ratio_error"] for row in rows("run")) < 1e-4


@pytest.mark.parametrize(
    ("cloned", "flags", "steps"), [(4, [], 10), (12, [], 12), (12, ["--denoise-steps", "3"], 3)]
)
def test_fpo_fine_tunes_in_at_least_ten_steps_unless_told(cloned, flags, steps):
    source = [*demos(np.eye(3), [0.8] * 3), "--env", "Pendulum", "--denoise-steps", cloned]
    run_main(clone, *source, "--total-steps", 1, "--run-dir", "clone")
    assert parse_args(fpo.Args, ["--init-from", "clone", *flags]).denoise_steps == steps


def test_a_clone_without_an_environment_plays_only_where_its_units_hold(capsys):
    source = demos(np.eye(3), [0.8] * 3)
    run_main(clone, *source, "--policy", "gaussian", "--total-steps", 5, "--run-dir", "clone")
    with pytest.raises(UserError, match="Pass --env"):
        run_main(ppo, "--init-from", "clone")
    for script, flags in [(ppo, ["--init-from"]), (clone, ["--eval", "--run-dir"])]:
        with pytest.raises(UserError, match="Clone it again with --env "):
            run_main(script, *flags, "clone", "--env", "Pendulum")

    source = demos(np.eye(11), np.zeros((11, 3)))
    settings = ["--policy", "gaussian", "--total-steps", 100, "--lr", 0.1, "--run-dir", "unit"]
    run_main(clone, *source, *settings)
    run_main(clone, "--eval", "--run-dir", "unit", "--env", "Hopper", "--eval-episodes", 1)
    run_main(ppo, "--init-from", "unit", "--env", "Hopper", *SIZES, "--total-steps", 40)
    assert "the policy will not change" in capsys.readouterr().err
    assert checkpoint("unit")["state"]["agent"]["log_std"].exp().min() > 0.099


def test_options_are_inherited_only_with_their_environment():
    brief_clone("flow", "--env-kwargs", "g=5")
    for flags, expected in [("--env-kwargs a=1", {"g": 5, "a": 1}), ("--env Hopper", {})]:
        assert parse_args(fpo.Args, ["--init-from", "clone", *flags.split()]).env_kwargs == expected


def test_a_fine_tuned_dppo_run_is_continued_with_both_its_networks():
    brief_clone("flow", "--horizon", 2)
    short = [*SIZES, "--total-steps", 32]
    run_main(
        dppo,
        *short,
        "--init-from",
        "clone",
        "--critic-warmup",
        0,
        "--min-std",
        0.02,
        "--run-dir",
        "one",
    )
    run_main(dppo, *short, "--init-from", "one", "--run-dir", "two")
    assert json.loads(Path("two/config.json").read_text())["min_std"] == 0.02
    one, two = (checkpoint(name)["state"]["agent"] for name in ("one", "two"))
    assert not one["base.net.0.weight"].equal(one["actor.net.0.weight"])
    assert all(two[name].equal(x) for name, x in one.items() if not name.startswith("critic."))
    for script, flags in [(fpo, []), (dppo, ["--trained-denoise-steps", 1])]:
        with pytest.raises(UserError, match="needs --trained-denoise-steps"):
            run_main(script, *short, "--init-from", "one", *flags)


@pytest.mark.parametrize(
    ("policy", "script", "flags", "message"),
    [
        ("diffusion", fpo, "", "holds a diffusion policy"),
        ("flow", ppo, "", "holds a flow policy"),
        ("gaussian", dppo, "", "Fine-tune it with ppo_mujoco.py"),
        ("flow", dppo, "--policy diffusion", "holds a flow policy"),
        ("flow", fpo, "--hidden-size 9", "needs --hidden-size 8"),
        ("diffusion", dppo, "--denoise-steps 9", "needs --denoise-steps"),
        ("flow", fpo, "--horizon 2", "needs --horizon 1"),
        ("gaussian", ppo, "--env Hopper", "does not fit Hopper"),
        ("flow", fpo, "--init-from nowhere", "Check --init-from"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(policy, script, flags, message):
    brief_clone(policy)
    with pytest.raises(UserError, match=message):
        run_main(script, "--init-from", "clone", *flags.split(), "--run-dir", "run")
    assert not Path("run").exists()


def test_a_feature_that_the_demonstrations_never_vary_is_harmless():
    obs = np.random.default_rng(0).normal(size=(40, 3))
    obs[:, 1] = 0.8
    source = demos(obs, obs[:, :1])
    run_main(clone, *source, "--env", "Pendulum", "--total-steps", 1, "--run-dir", "clone")
    agent = clone.make_agent(sizes(3, 1), clone.Args(), cameras=False)
    agent.load_state_dict(checkpoint("clone")["state"]["agent"])
    assert agent.normalizer(torch.tensor([0, 0.801, 0]))[1].item() == pytest.approx(1e-3, abs=1e-6)
