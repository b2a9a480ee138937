"""Simulators that are batched already, and Robots on both engines."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import last_json, rows, run_main, same_weights
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from algos import dppo, fpo
from algos import ppo_mujoco as ppo
from envs.furuta import Furuta
from envs.mujoco_batch import TASKS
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


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "nonzero")
        self.count += function.__name__ in reads
        return function(*args, **kwargs or {})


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


# ---- Robots ----


def test_a_robot_trains_alike_batched_and_through_gymnasium_and_resumes(capsys):
    flags = ["--env", "envs.furuta:Furuta", "--env-kwargs", "arm_limit=0.5", *SIZES[:-2]]
    flags += ["--info-keys", "height", "--no-anneal-lr", "--total-steps"]
    run_main(fpo, *flags, 24 * 8, "--run-dir", "fast")
    assert "batched MuJoCo on" in capsys.readouterr().out
    run_main(fpo, *flags, 24 * 8, "--run-dir", "plain", "--no-fast-path")
    run_main(fpo, *flags, 24 * 3, "--run-dir", "resumed")
    run_main(fpo, "--resume", "--run-dir", "resumed", "--total-steps", 24 * 8)
    assert same_weights("fast", "plain") and same_weights("fast", "resumed")
    assert sum(row["charts/episodes"] for row in rows("fast")) > 2


class Reaching(Furuta):
    """Keeps a goal for each world, and reads a derived field."""

    max_episode_steps = 3

    def start(self, random):
        return super().start(random) | {"goal": random.uniform(-1, 1, 3)}

    def observe(self):
        return self.xp.concatenate([self.goal, self.data.xpos[:, 2], self.qpos[:, :1]], axis=1)


def test_a_robots_own_attributes_and_derived_fields_follow_its_episodes():
    robot, twin = Reaching(2, 1), Reaching(2, 1)
    obs = [robot.reset([1, 2])]
    robot.step(np.zeros((2, 1)), np.array([False, True]))
    assert twin.restore(robot.snapshot())
    for _ in range(2):
        obs.append(robot.step(np.ones((2, 1)), np.zeros(2, bool)).obs)
        np.testing.assert_equal(twin.step(np.ones((2, 1)), np.zeros(2, bool)).obs, obs[-1])
    assert (obs[2][:, :3] == obs[0][:, :3]).all(1).tolist() == [False, True]
    assert obs[2][0, 4] == pytest.approx(0.085 * np.sin(obs[2][0, 6]))  # fresh after the reset


def test_a_first_observation_that_is_a_field_of_the_physics_stays_as_it_was():
    class Bare(Furuta):
        def observe(self):
            return self.data.qpos

    robot = Bare(2, 1)
    first = robot.reset([1, 2])
    before = first.tolist()
    robot.step(np.ones((2, 1)), np.zeros(2, bool))
    assert first.tolist() == before != robot.data.qpos.tolist()


def test_a_robots_mistakes_are_named():
    with pytest.raises(UserError, match="no option wings"):
        Furuta(2, 1, wings=2)
    with pytest.raises(UserError, match="Cannot load"):
        Furuta(2, 1, xml="missing.xml")
    with pytest.raises(UserError, match=r"must give \[N, size\]"):
        Furuta(2, 1, reward=lambda action: action)


@pytest.mark.parametrize("task", ["Furuta", "Hopper-v5"])
def test_warp_agrees_with_the_cpu(task):
    pytest.importorskip("mujoco_warp", reason="needs the warp extra")
    cpu, warp = (
        Furuta(3, 1, warp=x) if task == "Furuta" else TASKS[task](gym.make(task), 3, 1, warp=x)
        for x in (None, CPU)
    )
    for robot in (cpu, warp):
        robot.max_episode_steps = 10
        robot.reset([1, 2, 3])
    for name in ("qpos", "qvel", *cpu.kept):
        getattr(warp, name)[:] = torch.tensor(getattr(cpu, name))
    for actions in torch.rand(10, 3, cpu.model.nu) - 0.5:
        expected = cpu.step(actions.numpy(), np.zeros(3, bool))
        with HostReads() as reads:
            found = warp.step(actions, torch.zeros(3, dtype=bool))
        for ours, theirs in zip(found[:4], expected[:4], strict=True):
            assert_close(ours.double(), torch.tensor(theirs).double(), atol=5e-3, rtol=1e-3)
        assert reads.count == 0
    assert found.truncated.all() and not warp.elapsed.any() and found.obs.ne(found.next_obs).any()


def test_a_few_updates_on_warp_then_a_score_on_the_cpu(capsys):
    pytest.importorskip("mujoco_warp", reason="needs the warp extra")
    env = ["--env", "envs.furuta:Furuta", "--env-kwargs", "max_episode_steps=5", "--horizon", 2]
    run_main(dppo, *env, *SIZES, "--physics", "warp", "--device", "cpu", "--total-steps", 96)
    assert [row["charts/episodic_length"] for row in rows("run")] == [5, 5]
    run_main(dppo, "--eval", "--run-dir", "run")
    out = capsys.readouterr().out
    assert "MuJoCo Warp on cpu" in out and last_json(out)["episodic_length"] == 5


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(("env", "limit"), [("envs.furuta:Furuta", 260), ("PushT", 310)])
def test_a_longer_time_limit_replaces_a_tasks_own(env, limit, fast_path):
    if env == "PushT":
        pytest.importorskip("gym_pusht", reason="needs the pusht extra")
    kwargs = {"max_episode_steps": limit}
    args = ppo.Args(env=env, env_kwargs=kwargs, num_envs=1, env_workers=1, fast_path=fast_path)
    with make_envs(args) as envs:
        ends = [envs.step(torch.zeros(1, envs.action_size))["truncated"] for _ in range(limit)]
    assert [bool(x[0]) for x in ends] == [False] * (limit - 1) + [True]
