"""Simulators that are batched already: the contract, and the adapters to it."""

from pathlib import Path

import pytest
import torch
from helpers import HostReads, last_json, rows, run_main

from algos import dppo, fpo, ppo_asymmetric
from algos import ppo_mujoco as ppo
from shared.errors import UserError
from shared.make_envs import make_envs

CPU = torch.device("cpu")
SIZES = ["--num-envs", 2, "--num-steps", 12, "--minibatch-size", 8, "--run-dir", "run"]
SIMULATORS = {
    "next step": ("user_envs:vector", {}),
    "next step, no partial reset": ("user_envs:vector", {"hidden": True}),
    "same step": ("user_envs:vector", {"mode": "SameStep"}),
    "disabled": ("user_envs:vector", {"mode": "Disabled"}),
    "vector entry point": ("user_envs:OnlyVector-v0", {}),
    "isaac": ("user_envs:Worlds", {}),
    "isaac by default": ("user_envs:IsaacLab", {}),
    "disabled, in tensors": ("user_envs:Worlds", {"like": "disabled"}),
    "sb3": ("user_envs:sb3", {}),
}


def collect(script, env, kwargs, **settings):
    args = script.Args(
        env=env, env_kwargs=kwargs, num_envs=2, num_steps=6, info_keys=["cost"], **settings
    )
    with make_envs(args) as envs:
        sizes = (envs.obs_size, envs.action_size, *[False] * (script is ppo))
        return script.rollout(script.Agent(*sizes, args), envs, args, CPU), envs.episode_stats()


@pytest.mark.parametrize("name", SIMULATORS)
def test_every_kind_gives_the_true_transitions(name):
    if name == "sb3":
        pytest.importorskip("stable_baselines3", reason="needs the bench extra")
    batch, stats = collect(ppo, *SIMULATORS[name])
    first_world = {key: values[:, 0].flatten().tolist() for key, values in batch.items()}
    assert first_world["raw_obs"] == [-100, 1, 2] * 2
    assert first_world["next_obs"] == first_world["info/cost"] == [1, 2, 3] * 2
    assert first_world["truncated"] == [False, False, True] * 2
    assert first_world["first"] == [True, False, False] * 2
    assert batch["reward"].eq(1).all() and not batch["terminated"].any()
    assert stats["charts/episodic_return"] == stats["charts/episodic_length"] >= 3


@pytest.mark.parametrize("name", ["next step", "same step", "disabled", "disabled, in tensors"])
def test_a_chunk_stops_where_its_episode_ends(name):
    batch, stats = collect(fpo, *SIMULATORS[name], horizon=2, replan=2)
    assert batch["raw_obs"][:, 0, 0].tolist() == [-100, 2] * 3
    assert batch["next_obs"][:, 0, 0].tolist() == [2, 3] * 3
    assert batch["executed"][:, 0].sum(1).tolist() == batch["reward"][:, 0].tolist() == [2, 1] * 3
    assert stats["charts/episodic_return"] == stats["charts/episodic_length"] >= 3


@pytest.mark.parametrize("name", ["next step, no partial reset", "isaac"])
def test_chunks_need_a_partial_reset(name):
    with pytest.raises(UserError, match="--replan 1"):
        collect(fpo, *SIMULATORS[name], horizon=2, replan=2)


def test_a_time_limit_without_a_final_observation_stops_training_but_no_score(capsys):
    run_main(ppo, "--env", "user_envs:Worlds", *SIZES, "--total-steps", 24)
    assert "Left out of the observation: critic" in capsys.readouterr().out
    run_main(ppo, "--eval", "--run-dir", "run", "--env-kwargs", "final=false")
    assert last_json(capsys.readouterr().out)["episodic_return"] == 3
    with pytest.raises(UserError, match=r"info\['final_obs'\]"):
        collect(ppo, "user_envs:Worlds", {"final": False})


@pytest.mark.parametrize("script", [ppo, fpo, dppo])
def test_a_rollout_on_tensors_reads_the_device_once(script):
    args = script.Args(env="user_envs:Worlds", num_envs=2, num_steps=50)
    with make_envs(args) as envs:
        agent = script.Agent(envs.obs_size, envs.action_size, *[False] * (script is ppo), args)
        with HostReads() as reads:
            script.rollout(agent, envs, args, CPU)
    assert reads.count == 1 and envs.steps == 100


@pytest.mark.parametrize("script", [ppo, dppo])
@pytest.mark.parametrize("name", ["next step, no partial reset", "isaac"])
def test_train_resume_and_evaluate(script, name, capsys):
    env, kwargs = SIMULATORS[name]
    flags = ["--env", env, "--env-kwargs", *(f"{k}={x}" for k, x in kwargs.items()), *SIZES]
    run_main(script, *flags, "--total-steps", 48, "--eval-every", 1)
    run_main(script, "--resume", "--run-dir", "run", "--total-steps", 72)
    assert [row["eval/episodic_return"] for row in rows("run")] == [3, 3, 3]
    run_main(script, "--eval", "--run-dir", "run")
    assert last_json(capsys.readouterr().out)["episodic_return"] == 3


def test_envpool_has_no_filler_steps_and_learns(capsys):
    pytest.importorskip("envpool", reason="needs the envpool extra")
    run_main(ppo, "--env", "envpool:CartPole-v1", "--total-steps", 30_720, "--run-dir", "run")
    first, *_, last = rows("run")
    assert last["step"] == 30_720 and last["charts/return_last_100"] > 100
    assert first["charts/episodic_return"] == first["charts/episodic_length"]
    run_main(ppo, "--eval", "--run-dir", "run", "--eval-episodes", 3)
    assert last_json(capsys.readouterr().out)["episodic_return"] > 100


def test_rsl_rls_interface_is_named_and_its_adapter_gives_the_transitions():
    with pytest.raises(UserError, match=r"--env-wrappers shared.simulators.batched:RslRl"):
        collect(ppo, "user_envs:legged", {})
    args = ppo_asymmetric.Args(
        env="user_envs:legged", env_wrappers=["shared.simulators.batched:RslRl"], num_envs=2
    )
    args.num_steps = 4
    with make_envs(args, critic=True) as envs:
        batch = ppo_asymmetric.rollout(ppo_asymmetric.Agent(1, 1, 2, args), envs, args, CPU)
    assert batch["raw_critic_obs"][:, 0, 0].tolist() == [100, -1, -2, 100]
    assert batch["next_critic_obs"][:3, 0, 0].tolist() == [-1, -2, -2]  # the one before the end
    assert batch["truncated"].nonzero().tolist() == [[2, 0]]
    assert batch["terminated"].nonzero().tolist() == [[3, 1]]


def test_sb3s_terminations_stay_terminations_and_its_normaliser_is_refused():
    pytest.importorskip("stable_baselines3", reason="needs the bench extra")
    batch, _ = collect(ppo, "user_envs:sb3", {"ending": "terminated"})
    assert batch["terminated"][:, 0].tolist() == [False, False, True] * 2
    assert not batch["truncated"].any()
    with pytest.raises(UserError, match="statistics of VecNormalize"):
        collect(ppo, "user_envs:sb3", {"normalized": True})


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled", "sb3"])
@pytest.mark.parametrize("by", ["info", "observation", "method"])
def test_no_illegal_action_is_taken_in_a_vector_environment(by, mode):
    if mode == "sb3":
        pytest.importorskip("stable_baselines3", reason="needs the bench extra")
    args = ppo.Args(env="user_envs:doors", env_kwargs={"by": by, "mode": mode}, num_envs=4)
    with make_envs(args) as envs:
        batch = ppo.rollout(ppo.Agent(envs.obs_size, 4, True, args), envs, args, CPU)
    assert batch["reward"].eq(1).all() and batch["terminated"].sum() > 40


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_normaliser_inside_a_vector_environment_is_refused(mode):
    with pytest.raises(UserError, match="statistics of NormalizeObservation"):
        collect(ppo, "user_envs:normalizing", {"mode": mode})


def test_a_simulator_that_opens_once_is_not_opened_again_for_a_score():
    with pytest.raises(UserError, match="opens once in a process"):
        run_main(ppo, "--env", "user_envs:IsaacLab", *SIZES, "--eval-every", 1)
    assert not Path("run").exists()


def test_a_critic_needs_its_own_final_observation():
    args = ppo_asymmetric.Args(env="user_envs:Worlds", num_envs=2)
    with make_envs(args, critic=True) as envs, pytest.raises(UserError, match="critic's group too"):
        envs.step(torch.zeros(2, 2))
