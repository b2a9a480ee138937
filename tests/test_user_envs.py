"""If gym.make builds it and it steps, it trains: wrappers, spaces, masks, info and workers."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
import user_envs
from helpers import (
    background,
    checkpoint,
    finish,
    free_port,
    last_json,
    rows,
    run_main,
    same_weights,
    start,
    until,
    untimed,
)
from torch.testing import assert_close

from algos import dppo, fpo
from algos import ppo_mujoco as ppo
from envs import client
from shared.errors import UserError
from shared.make_envs import make_envs
from shared.simulators import gym_envs

SIZES = ["--num-envs", 4, "--num-steps", 12, "--minibatch-size", 16, "--total-steps", 48 * 3]
routes = pytest.mark.parametrize("route", ["here", "workers", "client"])


def train(env, *flags, route="here", kwargs=None, script=ppo, folder="run"):
    pairs = [f"{key}={value}" for key, value in (kwargs or {}).items()]
    where = ["--env", env, "--env-kwargs", *pairs, "--env-workers", 1 + (route == "workers")]
    if route == "client":
        where = ["--env", "remote", "--port", port := free_port()]
        background(client.main, client.Args(env, kwargs or {}, 4, port=port, wait=1))
    run_main(script, *SIZES, *where, "--run-dir", folder, *flags)
    return rows(folder)


@pytest.mark.parametrize("how", ["function", "spec", "flag", "make_env", "method"])
def test_a_changed_hopper_is_what_is_trained_on_and_scored(how, monkeypatch, capsys):
    def edited(*arguments):
        env = make_env(*arguments)
        if how == "make_env":
            return user_envs.Punish(env)
        env.unwrapped._get_rew = lambda *_: (-1.0, {})
        return env

    make_env = gym_envs.make_env
    if how in ("make_env", "method"):
        monkeypatch.setattr(gym_envs, "make_env", edited)
    env = {"function": "user_envs:WrappedHopper", "spec": "user_envs:SpecHopper"}.get(how, "Hopper")
    last = train(env, *["--env-wrappers", "user_envs:Punish"] * (how == "flag"))[-1]
    run_main(ppo, "--eval", "--run-dir", "run", "--eval-episodes", 2)
    score = last_json(capsys.readouterr().out)
    assert last["charts/return_last_100"] < 0
    assert score["episodic_return"] == -score["episodic_length"]


def test_an_edited_attribute_of_hopper_reaches_the_fast_path():
    env = gym.make("Hopper-v5")
    env.unwrapped._healthy_reward = 50.0
    batch = gym_envs.batched_version(env, 1, 1)
    batch.reset([0])
    assert batch.step(np.zeros((1, 3)), np.array([False])).reward[0] == pytest.approx(50, abs=0.5)


def test_wrappers_with_lambdas_and_arrays_train_alike_on_every_route():
    for route in ("here", "workers", "client"):
        train("user_envs:rescaled", route=route, folder=route)
    assert same_weights("here", "workers") and same_weights("here", "client")


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("route", ["here", "client"])
def test_multi_discrete_and_multi_binary_actions_learn(binary, route):
    more = ["--total-steps", 48 * 100, "--lr", 0.003]
    log = train("user_envs:Switches", *more, kwargs={"binary": binary}, route=route)
    assert log[0]["charts/episodic_return"] < 2 and log[-1]["charts/return_last_100"] > 2.8
    assert max(row["checks/ratio_error"] for row in log) < 1e-4


def test_a_multi_discrete_policy_by_hand():
    agent = ppo.Agent(1, 5, True, ppo.Args(), choices=[3, 2])
    output = torch.tensor([[1.0, 2, 5, 1, 3]]).log()
    mask = torch.tensor([[True, True, False, True, True]])
    assert_close(
        agent.policy(output).log_prob(torch.tensor([[2, 0]])).exp(), torch.tensor([5 / 32])
    )
    policy = agent.policy(output, mask)
    assert_close(policy.log_prob(torch.tensor([[1, 1]])).exp(), torch.tensor([2 / 3 * 3 / 4]))
    entropy = -sum(p * np.log(p) for p in (1 / 3, 2 / 3, 1 / 4, 3 / 4))
    assert policy.mode.tolist() == [[1, 1]] and policy.entropy().item() == pytest.approx(entropy)


@pytest.mark.parametrize(
    ("by", "route"),
    [
        ("info", "here"),
        ("method", "here"),
        ("obs", "here"),
        ("info", "workers"),
        ("info", "client"),
    ],
)
def test_only_legal_actions_are_taken(by, route, capsys):
    log = train("user_envs:Cards", "--entropy-coef", 0.1, kwargs={"by": by}, route=route)
    assert all(r["charts/episodic_return"] == 5 and r["checks/ratio_error"] < 1e-5 for r in log)
    env = ["--env", "user_envs:Cards", "--env-kwargs", f"by={by}"]
    run_main(ppo, "--eval", "--run-dir", "run", *env)
    assert last_json(capsys.readouterr().out)["episodic_return"] == 5


@routes
@pytest.mark.parametrize("script", [ppo, fpo])
def test_info_reaches_the_rollout_and_the_logs(route, script, monkeypatch, capsys):
    batches, rollout = [], script.rollout
    monkeypatch.setattr(script, "rollout", lambda *a: batches.append(rollout(*a)) or batches[-1])
    flags = ["--info-keys", "cost", "bonus", "cots", *["--horizon", 2] * (script is fpo)]
    row = train("user_envs:Costly", *flags, route=route, script=script)[0]
    assert (row["info/cost"], row["info/bonus"]) == (2, 7) and "info/cots" not in row
    assert "has had info/cots" in capsys.readouterr().err
    cost, bonus = ([1, 2, 3], [0, 0, 7]) if script is ppo else ([3, 3, 3], [0, 7, 0])
    assert batches[0]["info/cost"][:3, 0].tolist() == cost
    assert batches[0]["info/bonus"][:3, 0].tolist() == bonus


@pytest.mark.parametrize("key", ["x_velocity", "reward_ctrl"])
def test_hoppers_info_is_the_same_with_and_without_the_fast_path(key):
    fast = train("Hopper", "--info-keys", key, folder="fast")
    plain = train("Hopper", "--info-keys", key, "--no-fast-path")
    assert [row[f"info/{key}"] for row in fast] == pytest.approx([r[f"info/{key}"] for r in plain])


@pytest.mark.parametrize("count", [1, 2])
def test_an_environment_that_opens_once_in_a_process(count, monkeypatch):
    monkeypatch.setattr(user_envs.Exclusive, "opened_in", None)
    sizes = ["--num-envs", count, "--num-steps", 48 // count, "--eval-every", 2]
    assert train("user_envs:Exclusive", *sizes)[-1]["eval/episodic_return"] == 3


def test_an_environment_on_the_global_generators_repeats_in_workers():
    for folder in ("one", "other"):
        train("user_envs:Unseeded", route="workers", folder=folder)
    assert untimed("one") == untimed("other")


def test_workers_make_an_environment_that_only_the_script_has_registered(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Scripted-v0", lambda: gym.make("Pendulum-v1"))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with make_envs(ppo.Args(env=spec.id, num_envs=2, env_workers=2)) as envs:
        assert "2 worker processes" in envs.simulator.route and envs.obs.shape == (2, 3)


def test_text_is_left_out_of_an_observation_and_said_so(capsys):
    train("toy_envs:Gallery", kwargs={"words": True})
    assert "Left out of the observation: task (Text)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ("user_envs:OldReset", "", r"reset must .* return \(obs, info\)"),
        ("user_envs:BareReset", "", r"reset must .* return \(obs, info\)"),
        ("user_envs:BareReset", "--env-workers 2", r"reset must .* return \(obs, info\)"),
        ("user_envs:Spot", "", "ppo_pixels.py"),
        ("user_envs:Costly", "--info-keys v", "not a single number"),
        ("CartPole", "--env-wrappers Nothing", "takes module:Class"),
        ("CartPole", "--physics warp", "needs a batched MuJoCo task"),
        ("remote", "--eval-every 1", "needs the environment here"),
        ("CartPole", "--best", "needs --eval"),
    ],
)
def test_mistakes_are_named(env, flags, message):
    with pytest.raises(UserError, match=message):
        train(env, *flags.split())


def test_flow_policies_refuse_multi_discrete_actions():
    with pytest.raises(UserError, match="needs a Box"):
        make_envs(dppo.Args(env="user_envs:Switches", num_envs=1), continuous=True)


@pytest.mark.parametrize("killed", [False, True])
def test_a_hung_worker_is_timed_out_and_nothing_is_left_running(killed):
    flags = ["--env", "user_envs:Stuck", "--env-workers", 2, "--env-timeout", 99 if killed else 1]
    process = start("ppo_mujoco", *SIZES, *flags, "--run-dir", "run")
    until(lambda: Path("pids").exists() and Path("pids").read_text())
    if killed:
        os.kill(process.pid, signal.SIGKILL)
    status, _, err = finish(process)
    if not killed:
        assert status == 1 and "--env-timeout" in err and 'user_envs.py", line' in err
        assert checkpoint("run")["iteration"] == 1

    def gone(pid):
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"

    until(lambda: all(gone(int(pid)) for pid in Path("pids").read_text().split()), 20)
