"""What a Robot gives a task, on both engines."""

import copy

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from helpers import HostReads, last_json, rows, run_main, same_weights, untimed
from robots import BOXES, DRAGGER, Busy, Given, Slider, Unstable
from torch.testing import assert_close

from algos import dppo, fpo, ppo_asymmetric
from algos import ppo_mujoco as ppo
from envs.furuta import Furuta
from envs.mujoco_batch import TASKS
from envs.robot import PER_WORLD
from shared.errors import UserError
from shared.make_envs import make_envs

CPU = torch.device("cpu")
SIZES = ["--num-envs", 2, "--num-steps", 12, "--minibatch-size", 8, "--run-dir", "run"]


@pytest.fixture(params=["cpu", "warp"])
def engine(request):
    """The `warp` argument of a Robot."""
    if request.param == "warp":
        pytest.importorskip("mujoco_warp", reason="needs the warp extra")
        return CPU


def step(robot, action=0.0, paused=()):
    """One step with this action in all worlds, as NumPy arrays."""
    size = robot.action_space.shape[0] if robot.action_space else robot.model.nu
    actions = robot.array(np.full((robot.num_envs, size), action))
    outcome = robot.step(actions, robot.array([i in paused for i in range(robot.num_envs)]))
    return outcome._make(x if x is None else np.asarray(x) for x in outcome)


# ---- Fields for each world ----


@pytest.mark.parametrize(
    ("given", "speeds"),
    [
        ({"body_mass": [[0, 4.0], [0, 2.0]]}, [0.025, 0.05]),
        ({"body_mass": [0, 4.0]}, [0.025, 0.025]),
        ({"qfrc_applied": [[2.0], [-1.0]]}, [0.3, 0]),
    ],
)
def test_what_start_gives_reaches_the_physics(engine, given, speeds):
    robot = Given(2, 1, warp=engine, rows=given)
    robot.reset([1, 2])
    assert step(robot, 1.0).obs[:, 1] == pytest.approx(speeds, abs=1e-6)


@pytest.mark.parametrize("name", PER_WORLD)
def test_a_world_moves_as_a_model_with_its_field_does(engine, name):
    own = getattr(mujoco.MjModel.from_xml_string(DRAGGER), name)
    robot = Given(2, 1, warp=engine, text=DRAGGER, rows={name: [own, 1.7 * own]})
    robot.reset([1, 2])
    found = [step(robot, 1.0).obs for _ in range(4)][-1]
    model = copy.copy(robot.model)
    getattr(model, name)[:] *= 1.7
    mujoco.mj_setConst(model, data := mujoco.MjData(model))
    data.ctrl = 1
    mujoco.mj_step(model, data, 40)
    error = np.abs(found - [*data.qpos, *data.qvel]).max(axis=1)
    assert error[1] < (1e-3 if engine else 1e-9) and error[0] > 10 * error[1] + 1e-4


def write_mass(self):
    self.model.body("world").mass = 4


def write_state(self):
    self.data.qpos[:] = 7


@pytest.mark.parametrize(
    ("method", "mistake", "message"),
    [
        ("start", write_mass, "has changed self.model"),
        ("events", write_mass, "has changed self.model"),
        ("start", write_state, "start must not write self.data"),
        ("events", lambda self: setattr(self, "qvel", self.qvel + 1), "Replacing qvel"),
        ("events", lambda self: setattr(self.data, "xfrc_applied", 1), "Replacing xfrc_applied"),
        ("events", lambda self: setattr(self, "body_mass", 1), "Replacing body_mass"),
        ("events", lambda self: setattr(self, "dof_damping", 1), "Replacing dof_damping"),
        ("start", lambda self: {"xpos": 0}, "start gives xpos"),
        ("start", lambda self: {"geom_size": 1}, "start gives geom_size"),
        ("start", lambda self: {"body_mass": np.ones((2, 1))}, r"has shape \(2,\), not \(1,\)"),
        ("observe", lambda self: self.qpos[:, 0], r"observe must give \[N, size\]"),
        ("observe", lambda self: {"critic": self.qpos}, "policy group"),
        ("control", lambda self: np.ones((2, 3)), r"control must give \[N, 1\]"),
    ],
)
def test_a_write_that_would_do_nothing_is_an_error(method, mistake, message):
    def wrong(self, *_):
        return {} if (result := mistake(self)) is None else result

    with pytest.raises(UserError, match=message):
        type("Task", (Given,), {method: wrong})(2, 1, rows={"body_mass": [0, 1.0]})


def test_a_later_write_to_the_model_stops_the_run():
    robot = Slider(2, 1, curriculum=lambda progress: progress > 0.5 and write_mass(robot))
    robot.between_rollouts(0.6)
    with pytest.raises(UserError, match=r"has changed self\.model"):
        robot.between_rollouts(0.7)


def test_an_attribute_keeps_its_type_and_a_metric_may_be_one_number():
    robot = Given(2, 1, ["level"], rows={"index": [2, 0]}, metrics=lambda _: {"level": 0.3})
    assert np.array([1, 2, 3])[robot.index].tolist() == [3, 1]
    assert step(robot).info.tolist() == [[0.3], [0.3]]
    assert Busy.as_gymnasium().step(np.zeros(2))[4]["level"] == 1


# ---- Randomness, history and pauses ----


def test_step_noise_has_the_right_moments_and_no_correlation():
    robot, draws = Slider(500, 1), []
    for _ in range(10):  # two episodes
        step(robot)
        uniform = (robot.random.uniform([0, 1], [1, 3]) - [0.5, 2]) / [1, 2] * 12**0.5
        draws.append(np.hstack([uniform, robot.random.normal(2), robot.random.normal()[:, None]]))
    columns = np.hstack(draws)
    assert abs(columns.mean()) < 0.02 and abs(columns.std() - 1) < 0.02
    assert np.abs(np.cov(columns.T) - np.eye(50)).max() < 0.25
    assert np.abs(columns[:, 0::5]).max() < 3**0.5 and np.abs(columns[:, 2::5]).max() > 3
    assert len(np.unique(columns)) > 0.99 * columns.size


def test_a_worlds_noise_follows_its_seed_alone_and_is_the_same_on_each_engine(engine):
    noise = []
    for robot, seeds in ((Slider(1, 1), [8]), (Slider(3, 1, warp=engine), [7, 8, 9])):
        robot.reset(seeds)
        step(robot)
        noise.append(np.asarray(robot.random.normal(4)))
    assert noise[1][1] == pytest.approx(noise[0][0], abs=1e-5)
    assert np.abs(noise[1][0] - noise[0][0]).max() > 0.1


def test_the_history_is_oldest_first_and_starts_with_its_first_frame_repeated(engine):
    robot = Slider(1, 1, warp=engine, history_length=3, max_episode_steps=3)
    robot.reset([1])
    steps = [step(robot, 1.0) for _ in range(4)]
    speeds = [x.obs[0, 1::2] for x in steps] + [steps[2].next_obs[0, 1::2]]
    expected = [[0, 0, 1], [0, 1, 2], [0, 0, 0], [0, 0, 1], [1, 2, 3]]
    np.testing.assert_allclose(speeds, 0.1 * np.array(expected), atol=1e-6)


def test_a_paused_world_is_as_if_the_step_had_not_been():
    robot, twin = Busy(2, 1, level=1), Busy(2, 1, level=1)
    first = robot.reset([3, 4]), twin.reset([3, 4])
    assert (step(robot, 2.0, paused=[1]).obs[1] == first[0][1]).all() and not robot.last[1].any()
    for _ in range(8):
        for ours, theirs in zip(step(robot, 1.0)[:3], step(twin, 1.0)[:3], strict=True):
            np.testing.assert_array_equal(ours[1], theirs[1])


def test_a_paused_world_under_warp_starts_with_no_leftover():
    pytest.importorskip("mujoco_warp", reason="needs the warp extra")
    robot = Busy(2, 1, warp=CPU)
    robot.reset([1, 2])
    robot.life[:] = 9
    step(robot, 2.0, paused=[1])
    assert robot.last.tolist() == [[2, 2], [0, 0]] and robot.elapsed.tolist() == [1, 0]


# ---- Divergence, and Warp's limits ----


def test_a_diverged_world_ends_its_episode_and_earns_nothing(engine):
    robot = Unstable(8, 1, warp=engine)
    first = np.asarray(robot.reset(list(range(8))))
    outcome, moved = step(robot), first[:, 0] != 0
    assert 0 < moved.sum() < 8 and np.isfinite(outcome.obs).all()
    assert outcome.diverged.tolist() == outcome.terminated.tolist() == moved.tolist()
    assert outcome.reward.tolist() == (~moved).tolist()
    np.testing.assert_array_equal(outcome.next_obs, first)
    robot.between_rollouts(0.0)


@pytest.mark.parametrize("route", ["--fast-path", "--no-fast-path"])
def test_diverged_episodes_are_counted_in_training_and_in_a_score(route, capsys):
    run_main(ppo, "--env", "robots:Unstable", *SIZES, "--num-envs", 8, "--total-steps", 96, route)
    (row,) = rows("run")
    assert row["charts/diverged_episodes"] == row["charts/episodes"] > 0
    run_main(ppo, "--eval", "--run-dir", "run", "--eval-episodes", 20)
    score = last_json(capsys.readouterr().out)
    assert score["episodic_return"] == 50 * (20 - score["diverged_episodes"]) / 20 < 50


def test_warp_says_that_it_replaces_pgs_and_stops_when_it_lacks_room():
    pytest.importorskip("mujoco_warp", reason="needs the warp extra")
    with pytest.raises(UserError, match=r"out of room \(NEFC.*\n.*njmax \(now 64\)"):
        Slider(1, 1, warp=CPU, text=BOXES, frame_skip=1).between_rollouts(0.0)
    robot = Slider(1, 1, warp=CPU, text=BOXES, frame_skip=1, njmax=96)
    robot.between_rollouts(0.0)
    assert "Newton" in robot.route and robot.model.opt.solver == mujoco.mjtSolver.mjSOL_PGS


# ---- In a run ----


def test_a_restored_robot_goes_on_exactly(engine):
    robot, twin = Busy(3, 1, warp=engine, level=0.7), Busy(3, 1, warp=engine)
    robot.reset([5, 6, 7])
    for _ in range(7):
        step(robot, 1.0)
    assert twin.restore(copy.deepcopy(robot.snapshot())) and twin.taken == robot.taken
    for _ in range(9):
        np.testing.assert_equal(step(twin, -1.0), step(robot, -1.0))


def test_a_run_resumes_exactly_and_logs_each_term_and_level(engine, monkeypatch):
    flags = ["--env", "robots:Busy", "--num-envs", 4, "--num-steps", 4, "--total-steps", 64]
    flags += ["--info-keys", "level", "--device", "cpu", *["--physics", "warp"] * bool(engine)]
    run_main(ppo_asymmetric, *flags, "--run-dir", "whole", "--eval-every", 2)
    rollout = ppo_asymmetric.rollout
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ppo_asymmetric, "rollout", lambda *a: 1 / (a[1].steps - 32) and rollout(*a))
        run_main(ppo_asymmetric, *flags, "--run-dir", "cut", "--eval-every", 2)
    run_main(ppo_asymmetric, "--resume", "--run-dir", "cut")
    assert same_weights("whole", "cut") and untimed("whole") == untimed("cut")
    assert [row["info/level"] for row in rows("cut")] == [0, 0.25, 0.5, 0.75]
    assert [row.get("eval/info/level") for row in rows("cut")] == [None, 1, None, 1]
    assert all(row["info/reward/near"] < 0 and row["info/reward/effort"] < 0 for row in rows("cut"))


@pytest.mark.parametrize("route", [["--env-workers", 1], ["--env-workers", 2]])
def test_all_of_it_is_the_same_through_gymnasium(route):
    flags = ["--env", "robots:Busy", "--num-envs", 4, "--num-steps", 8, "--total-steps", 96]
    run_main(ppo_asymmetric, *flags, "--run-dir", "fast")
    run_main(ppo_asymmetric, *flags, "--run-dir", "plain", "--no-fast-path", *route)
    assert same_weights("fast", "plain") and untimed("fast") == untimed("plain")


def test_a_level_that_the_task_raises_itself_is_saved_and_fixed_in_scores(capsys):
    flags = ["--env", "robots:Climbing", *SIZES[:-2], "--no-anneal-lr", "--eval-every", 1]
    run_main(ppo, *flags, "--total-steps", 96, "--run-dir", "whole")
    run_main(ppo, *flags, "--total-steps", 48, "--run-dir", "cut")
    run_main(ppo, "--resume", "--total-steps", 96, "--run-dir", "cut")
    returns = [[row["charts/episodic_return"] for row in rows(x)] for x in ("whole", "cut")]
    assert returns[0] == returns[1] == sorted(set(returns[0]))
    run_main(ppo, "--eval", "--run-dir", "cut")
    score = last_json(capsys.readouterr().out)
    assert {row["eval/episodic_return"] for row in rows("cut")} == {score["episodic_return"]}
    assert score["episodic_return_std"] == 0


def test_a_curriculums_dicts_words_and_limits_are_its_own_and_saved_and_views_stay_live(engine):
    flags = ["--env", "robots:Staged", "--info-keys", "spread", "hard", "gap", "--eval-every", 1]
    flags += ["--device", "cpu", *["--physics", "warp"] * bool(engine)]
    run_main(ppo, *flags, *SIZES, "--total-steps", 48)
    run_main(ppo, "--resume", "--run-dir", "run", "--total-steps", 72)
    names = ("info/spread", "info/hard", "charts/episodic_length", "info/gap", "eval/info/gap")
    found = [[row[name] for name in names] for row in rows("run")]
    assert found == [[0, 0, 2, 0, 0], [0.5, 1, 4, 0, 0], [1, 1, 6, 0, 0]]


def test_two_equal_arrays_are_two_arrays(engine):
    robot = Slider(2, 1, warp=engine)
    hits, misses = robot.array([0.0, 0.0]), robot.array([0.0, 0.0])
    hits += 1
    assert not misses.any()


def test_moving_a_simple_bodys_centre_of_mass_names_the_remedy():
    with pytest.raises(UserError, match='simple="false"'):
        Given(2, 1, rows={"body_ipos": [[0, 0, 0], [0.1, 0, 0]]})


def test_the_reward_is_the_sum_of_its_terms_and_actions_span_the_tasks_own_space():
    with make_envs(ppo.Args(env="robots:Busy", num_envs=3)) as envs:
        outcome = envs.step(torch.tensor([[1.0, -1.0]] * 3))
        assert (envs.action_size, envs.obs_size, envs.critic_size) == (2, 9, 4)
    assert outcome["info/reward/effort"] == pytest.approx([-0.4] * 3)
    assert outcome["reward"] == pytest.approx(outcome["info/reward/near"] - 0.4)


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
