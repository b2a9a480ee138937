"""Demonstrations and policies carry their interface, and every hand-over compares it."""

import json
import random
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from handover_envs import Mirror, Reach, to_goal
from helpers import background, checkpoint, free_port, rows, run_main

from algos import clone, dppo, fpo
from algos import ppo_mujoco as ppo
from envs import client
from shared.cli import parse_args
from shared.demos import Demonstrations, in_order
from shared.errors import UserError
from shared.formats.demo_files import read_demos
from shared.simulators.spaces import Interface

h5py = pytest.importorskip("h5py", reason="needs the hdf5 extra")
minari = pytest.importorskip("minari", reason="needs the test extra")
pytestmark = pytest.mark.filterwarnings("ignore")

REACH = ["--env", "handover_envs:Reach"]
SHORT = ["--num-envs", 2, "--num-steps", 4, "--minibatch-size", 4, "--total-steps", 16]
SHORT += ["--env-workers", 1]
CLONE = ["--policy", "gaussian", "--total-steps", 150, "--run-dir", "clone"]
SWAPPED = ["--env-kwargs", "keys=goal position"]


@pytest.fixture(autouse=True)
def minari_folder(scratch_folder, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))


def stacked(steps):
    if isinstance(steps[0], dict):
        return {key: stacked([x[key] for x in steps]) for key in steps[0]}
    return (
        tuple(map(stacked, zip(*steps, strict=True)))
        if type(steps[0]) is tuple
        else np.array(steps)
    )


def collect(env, policy=None, episodes=2, **options):
    """What Minari's DataCollector writes. That class itself needs JAX."""
    buffers = []
    env.action_space.seed(0)
    for seed in range(episodes):
        seen, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            action = policy(seen[-1]) if policy else env.action_space.sample()
            obs, *outcome, _ = env.step(action)
            seen.append(obs), steps.append((action, *outcome))
        columns = zip(
            ("actions", "rewards", "terminations", "truncations"), stacked(steps), strict=True
        )
        buffers.append(
            minari.data_collector.EpisodeBuffer(observations=stacked(seen), **dict(columns))
        )
    minari.create_dataset_from_buffers("set-v0", buffers, env=env, **options)


def reach_hdf5(position="position", goal="goal"):
    x, target = np.random.default_rng(0).uniform(-1, 1, (2, 300, 1))
    with h5py.File("a.hdf5", "w") as file:
        file[f"data/demo_0/obs/{position}"], file[f"data/demo_0/obs/{goal}"] = x, target
        file["data/demo_0/actions"] = to_goal({"position": x, "goal": target})
    return np.hstack([x, target])


def load(demos="set-v0", **settings):
    return Demonstrations(clone.Args(demos=demos, **settings), torch.device("cpu"))


def register(monkeypatch, make):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", make))
    return "Mine-v0"


def last_score(capsys):
    """A client in this process may print after it."""
    return json.loads(re.findall(r"\{.*\}", capsys.readouterr().out)[-1])


def score(capsys, *flags, script=clone, run="clone"):
    run_main(script, "--eval", "--run-dir", run, "--eval-episodes", 4, *flags)
    return last_score(capsys)


def from_client(env, *flags, **settings):
    """The flags of a trainer that this client will dial."""
    port = free_port()
    background(client.main, client.Args(env, port=port, wait=1, **settings))
    return "--env", "remote", "--port", port, *flags


# ---- The order of an observation's parts ----


@pytest.mark.parametrize("source", ["set-v0", "a.hdf5"])
def test_a_clone_without_an_environment_gets_its_keys_in_its_own_order(source, capsys):
    collect(Reach(), to_goal, 30) if source == "set-v0" else reach_hdf5()
    run_main(clone, "--demos", source, *CLONE)
    here = score(capsys, *REACH)
    assert here["success_rate"] == 1 and score(capsys, *REACH, *SWAPPED) == here
    assert score(capsys, *from_client(REACH[1])) == pytest.approx(here)
    with pytest.raises(UserError, match=r"it observes {'speed': 1, 'goal': 1}, not"):
        score(capsys, *REACH, "--env-kwargs", "keys=speed goal")


def test_that_order_lasts_through_fine_tuning_resuming_exporting_and_recording(capsys):
    reach_hdf5()
    run_main(clone, "--demos", "a.hdf5", *CLONE)
    tuning = [*SHORT, "--num-steps", 16, "--total-steps", 32, "--eval-every", 1, "--run-dir", "run"]
    run_main(ppo, "--init-from", "clone", *REACH, *tuning, "--eval-episodes", 2)
    run_main(ppo, "--resume", "--run-dir", "run", "--total-steps", 64)
    for name in ("charts/success_rate", "eval/success_rate"):
        assert [row[name] for row in rows("run")] == [1, 1]
    score(capsys, "--export", "a.pt2", "--save-demos", "b.npz", script=ppo, run="run")
    played = read_demos("b.npz", None, [])
    assert list(played.interface.observation) == ["goal", "position"]
    goal, position = played.obs.T
    assert np.corrcoef(goal - position, played.actions[:, 0])[0, 1] > 0.8
    policy, shown = torch.export.load("a.pt2").module(), np.stack([position, goal], axis=1)
    np.testing.assert_allclose(policy(torch.tensor(shown).float()), played.actions, atol=1e-4)


def test_obs_keys_are_matched_by_name_and_else_by_place():
    env, expected = REACH[1], reach_hdf5().astype("f4")
    assert (
        load("a.hdf5", env=env, obs_keys=["goal", "position"]).columns["raw_obs"].numpy()
        == expected
    ).all()
    reach_hdf5(position="x")
    assert (
        load("a.hdf5", env=env, obs_keys=["x", "goal"]).columns["raw_obs"].numpy() == expected
    ).all()
    for keys in ([], ["goal", "x"]):
        with pytest.raises(UserError, match=r"{'position': 1, 'goal': 1}, not {'goal'"):
            load("a.hdf5", env=env, obs_keys=keys)


def test_named_arrays_have_no_order_of_their_own_for_a_flat_observation():
    expected, flat = reach_hdf5().astype("f4"), {"env": REACH[1], "env_kwargs": {"flat": True}}
    with pytest.raises(UserError, match="no --obs-keys ordered goal, position"):
        load("a.hdf5", **flat)
    ordered = load("a.hdf5", obs_keys=["position", "goal"], **flat)
    assert (ordered.columns["raw_obs"].numpy() == expected).all()


def test_parts_that_are_matched_by_place_must_have_the_sizes_of_that_place(monkeypatch):
    def make():
        env = Reach()
        sizes = {"position": 1, "goal": 2}
        env.observation_space = gym.spaces.Dict(
            [(key, gym.spaces.Box(-9, 9, (size,))) for key, size in sizes.items()]
        )
        return env

    with h5py.File("a.hdf5", "w") as file:
        file["data/demo_0/obs/x"], file["data/demo_0/obs/y"] = np.ones((5, 1)), np.ones((5, 2))
        file["data/demo_0/actions"] = np.zeros(5)
    env = register(monkeypatch, make)
    assert load("a.hdf5", env=env, obs_keys=["x", "y"]).obs_size == 3
    with pytest.raises(UserError, match=r"not {'y': 2, 'x': 1}"):
        load("a.hdf5", env=env, obs_keys=["y", "x"])


def test_one_named_part_is_no_flat_vector():
    goal, position, flat = (Interface(observation={x: 2}) for x in ("goal", "position", "obs"))
    assert "it observes {'position': 2}" in goal.difference(position)
    assert not goal.difference(flat) and not flat.difference(goal)


@pytest.mark.parametrize("flags", [[], [*REACH, "--obs-keys", "goal", "position"]])
def test_a_clone_that_began_with_another_order_resumes_in_it(flags, monkeypatch, capsys):
    """Release 2737d59 sorted the keys of a Minari set, and took --obs-keys as they were given."""
    collect(Reach(), to_goal, 30)
    with monkeypatch.context() as patch:
        patch.setattr("shared.demos.ordered", lambda x, *_: in_order(x, {"goal": 1, "position": 1}))
        patch.setattr(Demonstrations, "state_dict", lambda x: {"digest": x.digest, "version": ""})
        run_main(clone, "--demos", "set-v0", *CLONE, *flags)
    for steps in (250, 350):
        run_main(clone, "--resume", "--run-dir", "clone", "--total-steps", steps)
    assert list(checkpoint("clone")["state"]["demos"]["observation"]) == ["goal", "position"]
    assert score(capsys, *REACH)["success_rate"] == 1


def test_any_order_of_any_parts_is_undone():
    rng = random.Random(0)
    for _ in range(200):
        sizes = {f"{rng.choice('abc')}/{i}": rng.randint(1, 4) for i in range(rng.randint(2, 6))}
        one, other = (rng.sample(list(sizes), len(sizes)) for _ in range(2))
        shown, wanted = (Interface(observation={k: sizes[k] for k in x}) for x in (one, other))
        flat = [np.array([f"{k}{i}" for k in x for i in range(sizes[k])]) for x in (one, other)]
        order = shown.columns(wanted)
        assert not wanted.difference(shown)
        assert (flat[1] == (flat[0] if order is None else flat[0][order])).all()
        shown.observation[one[0]] += 1
        shown.observation[one[1]] -= 1
        assert "it observes" in wanted.difference(shown)


# ---- Minari ----


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make("FrozenLake-v1", is_slippery=False),
        lambda: gym.make("Blackjack-v1"),
        lambda: wrappers.FlattenObservation(gym.make("Blackjack-v1")),
        lambda: wrappers.FrameStackObservation(gym.make("CartPole-v1"), 3),
        lambda: wrappers.TimeAwareObservation(gym.make("CartPole-v1"), flatten=False),
        lambda: wrappers.ReshapeObservation(gym.make("CartPole-v1"), (2, 2)),
        lambda: wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")),
    ],
)
def test_a_minari_set_is_flattened_as_its_environment_is(make, capsys, monkeypatch):
    env, expected = make(), []

    def policy(obs):
        expected.append(gym.spaces.flatten(env.observation_space, obs))
        return len(expected) % 2

    collect(env, policy)
    named = None  # without wrappers, the file's own id will do
    if read_demos("set-v0", None, []).interface.wrappers:
        with pytest.raises(UserError, match=r"its wrappers are \[\], not"):
            load()
        named = register(monkeypatch, make)
    demos = load(env=named)
    assert demos.discrete and demos.action_size == env.action_space.n
    np.testing.assert_allclose(demos.columns["raw_obs"], expected, rtol=1e-6)
    run_main(clone, "--demos", "set-v0", *CLONE, "--total-steps", 1, "--env", demos.env)
    assert score(capsys)["episodes"] == 4


def test_a_clone_is_held_to_the_options_of_minaris_wrappers(capsys, monkeypatch):
    def make(low=0.0, high=1.0):
        return wrappers.RescaleAction(gym.make("Pendulum-v1", max_episode_steps=7), low, high)

    collect(make(), lambda obs: np.float32([0.75]), 40)
    with pytest.raises(UserError, match=r"not .*RescaleAction.*\n.*name a function in --env"):
        load()
    env = register(monkeypatch, make)
    with pytest.raises(UserError, match=r"'min_action': -1.0.* not .*'min_action': 0.0"):
        load(env=env, env_kwargs={"low": -1})
    assert load(env=env, env_kwargs={"high": 1}).columns["action"].unique().tolist() == [0.5]
    run_main(clone, "--demos", "set-v0", *CLONE, "--env", env)
    assert score(capsys, "--save-demos", "a.npz")["episodic_length"] == 7
    assert read_demos("a.npz", None, []).actions.mean() == pytest.approx(0.75, abs=0.02)


def test_minaris_time_limit_goes_on_to_the_clone_and_its_fine_tuning(capsys):
    collect(gym.make("Pendulum-v1", max_episode_steps=7))
    run_main(clone, "--demos", "set-v0", *CLONE, "--total-steps", 1)
    assert score(capsys)["episodic_length"] == 7
    run_main(ppo, "--init-from", "clone", *SHORT, "--run-dir", "run")
    assert checkpoint("run")["state"]["envs"]["time_limit"] == 7


def test_minaris_environment_for_evaluation_is_the_clones():
    scored = gym.make("Pendulum-v1", max_episode_steps=3)
    collect(gym.make("Pendulum-v1", max_episode_steps=9), eval_env=scored)
    assert load().env_kwargs == {"max_episode_steps": 3}


def test_a_recordings_options_go_to_its_environment_by_any_name(monkeypatch, capsys):
    collect(gym.make(register(monkeypatch, REACH[1]), keys="goal position", max_episode_steps=4))
    options = {"max_episode_steps": 4, "keys": "goal position"}
    for name in (None, "mine", "handover_envs:Mine", "handover_envs:Reach"):
        assert load(env=name).env_kwargs == options
    monkeypatch.setitem(gym.registry, "Other-v0", gym.envs.registration.EnvSpec("Other-v0", Reach))
    assert load(env="Other").env_kwargs == {}
    assert "Mine-v0, and is cloned for Other-v0, without the recording's" in capsys.readouterr().out
    monkeypatch.setitem(gym.registry, "Mine-v1", gym.envs.registration.EnvSpec("Mine-v1", Reach))
    assert load(env="Mine").env_kwargs == options
    assert "recorded in Mine-v0, and is cloned for Mine-v1\n" in capsys.readouterr().out


def test_minaris_own_reward_wrappers_are_not_needed():
    collect(wrappers.ClipReward(gym.make("Pendulum-v1", max_episode_steps=3), -1, 0))
    assert load().env == "Pendulum-v1"


def test_a_minari_sets_images_are_cameras_and_its_keys_keep_their_names():
    def add_image(obs):
        return {"joint_index_1": obs, "camera": np.zeros((32, 32, 3), np.uint8)}

    env = gym.make("Pendulum-v1", max_episode_steps=3)
    parts = {
        "joint_index_1": env.observation_space,
        "camera": gym.spaces.Box(0, 255, (32, 32, 3), "u1"),
    }
    collect(wrappers.TransformObservation(env, add_image, gym.spaces.Dict(parts)))
    assert read_demos("set-v0", None, []).interface.cameras == {"camera": [32, 32, 3]}
    seen = read_demos("set-v0", None, ["joint_index_1"]).interface.observation
    assert seen == {"joint_index_1": 3}


def test_minaris_bounds_must_be_the_clones():
    collect(Reach(bound=4.0), lambda obs: np.float32([1]))
    assert load(env=REACH[1], env_kwargs={"bound": 4}).columns["action"].unique() == 0.25
    assert load().interface.actions == "1 in [-4, 4]"
    with pytest.raises(UserError, match=r"actions are 1 in \[-1, 1\], not 1 in \[-4, 4\]"):
        load(env=REACH[1])


@pytest.mark.parametrize(
    ("name", "place", "options"),
    [
        ("mkdir", "os", {"path": "ran"}),
        ("ClipAction", "planted", {}),
        ("ClipAction", "gymnasium.wrappers", {}),
    ],
)
def test_no_wrapper_that_a_file_names_is_applied(name, place, options):
    collect(gym.make("Pendulum-v1", max_episode_steps=2))
    Path("planted.py").write_text("import os\nos.mkdir('ran')")
    about = json.loads((path := Path("set-v0/data/metadata.json")).read_text())
    wrapper = {"name": name, "entry_point": f"{place}:{name}", "kwargs": options}
    spec = json.loads(about["env_spec"]) | {"additional_wrappers": [wrapper]}
    path.write_text(json.dumps(about | {"env_spec": json.dumps(spec)}))
    with pytest.raises(UserError, match="its wrappers are"):
        load()
    assert not Path("ran").exists()


def test_files_that_no_environment_could_play_are_refused():
    collect(wrappers.NormalizeObservation(gym.make("CartPole-v1")))
    with pytest.raises(UserError, match="statistics moved"):
        load(env_wrappers=["gymnasium.wrappers:NormalizeObservation"])
    about = json.dumps({"type": 2, "env_name": "HalfCheetah-v5"})
    np.savez("a.npz", states=np.eye(17), actions=np.eye(17, 6), traj_lengths=[17], env_args=about)
    with pytest.raises(UserError, match="recorded in HalfCheetah-v5, not Walker2d"):
        load("a.npz", normalization="none", env="Walker2d")


def test_a_minari_observation_outside_its_choices_is_refused():
    collect(gym.make("FrozenLake-v1"))
    with h5py.File("set-v0/data/main_data.hdf5", "r+") as file:
        file["episode_1/observations"][0] = 16
    with pytest.raises(UserError, match="episode_1/observations is none of its choices in row 0"):
        load()


def test_an_action_is_clipped_if_it_is_out_by_at_most_its_range():
    np.savez("a.npz", states=np.eye(3), actions=[6, 1, -3], traj_lengths=[3])
    actions = load("a.npz", normalization="none", env="Pendulum").columns["action"]
    assert actions.flatten().tolist() == [1, 0.5, -1]
    np.savez("a.npz", states=np.eye(3), actions=[0, -6.1, 0], traj_lengths=[3])
    with pytest.raises(UserError, match="row 1 is past a bound by more than its whole range"):
        load("a.npz", normalization="none", env="Pendulum")
    collect(gym.make("Pendulum-v1", max_episode_steps=2), lambda obs: np.float32([9]))
    assert load().columns["action"].unique() == 1  # this file states its bounds


def test_a_clone_resumes_in_the_environment_that_its_file_named(monkeypatch):
    reach_hdf5()
    with h5py.File("a.hdf5", "r+") as file:
        about = {"type": 2, "env_name": register(monkeypatch, Reach)}
        file["data"].attrs["env_args"] = json.dumps(about)
    run_main(clone, "--demos", "a.hdf5", *CLONE, "--total-steps", 50)
    run_main(clone, "--resume", "--run-dir", "clone", "--total-steps", 101)
    assert checkpoint("clone")["state"]["optimizer"]["state"][0]["step"] == 101
    assert rows("clone")[-1]["step"] == 101


# ---- Our own recordings and runs ----


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5"])
def test_a_recording_keeps_its_wrappers(name, capsys):
    for run, wrapper in enumerate(
        ["gymnasium.wrappers:TimeAwareObservation", "handover_envs:Mirror"]
    ):
        env = ["--env", "Pendulum", "--env-kwargs", "max_episode_steps=5"]
        run_main(ppo, *SHORT, *env, "--env-wrappers", wrapper, "--run-dir", run)
        score(capsys, "--save-demos", f"{run}{name}", script=ppo, run=run)
        with pytest.raises(UserError, match=rf"wrappers are \[\], not .*{wrapper.split(':')[1]}"):
            load(f"{run}{name}")
        assert load(f"{run}{name}", env_wrappers=[wrapper]).env_kwargs == {"max_episode_steps": 5}


def test_a_flat_recording_knows_its_parts(capsys):
    run_main(ppo, *SHORT, *REACH, "--run-dir", "run")
    score(capsys, "--save-demos", "a.npz", script=ppo, run="run")
    one, other = (
        load("a.npz", env=REACH[1], env_kwargs=x) for x in ({}, {"keys": "goal position"})
    )
    assert one.columns["raw_obs"].equal(other.columns["raw_obs"].flip(1))


@pytest.mark.parametrize("action", ["--eval --run-dir", "--resume --run-dir", "--init-from"])
@pytest.mark.parametrize(
    ("edited", "message"),
    [
        (lambda: Reach(bound=2.0), r"its actions are 1 in \[-2, 2\], not 1 in \[-1, 1\]"),
        (lambda: Reach("speed goal"), "it observes {'speed'"),
        (lambda: Mirror(Reach()), r"its wrappers are \['Mirror'\], not \[\]"),
    ],
)
def test_an_environment_that_was_edited_since_is_refused(action, edited, message, monkeypatch):
    run_main(ppo, *SHORT, "--env", register(monkeypatch, Reach), "--run-dir", "run")
    gym.registry["Mine-v0"].entry_point = edited
    with pytest.raises(UserError, match=message):
        run_main(ppo, *action.split(), "run", "--env-workers", 1)


def test_the_user_may_choose_another_time_limit_and_fine_tune_on_another_reward(capsys):
    run_main(ppo, *SHORT, "--env", "Pendulum", "--run-dir", "run")
    shorter = ["--env-kwargs", "max_episode_steps=3"]
    assert score(capsys, *shorter, script=ppo, run="run")["episodic_length"] == 3
    run_main(ppo, "--init-from", "run", *SHORT, "--env-wrappers", "handover_envs:Halve")


def test_fine_tuning_elsewhere_names_the_options_that_stay_behind(capsys):
    run_main(ppo, *SHORT, "--env", "Pendulum", "--env-kwargs", "g=3", "--run-dir", "run")
    assert parse_args(ppo.Args, ["--init-from", "run", "--env", "mine:Swing"]).env_kwargs == {}
    assert "mine:Swing does not get the options of Pendulum: g" in capsys.readouterr().err


def test_a_run_moves_between_a_client_and_this_machine_with_its_wrappers(capsys):
    there = {"env_wrappers": ["handover_envs:Mirror"], "num_envs": 2}
    here = ["--env", "Pendulum", "--env-wrappers", "handover_envs:Mirror"]
    resume = ["--resume", "--run-dir", "run", "--total-steps"]
    run_main(ppo, *from_client("Pendulum", *SHORT, **there), "--run-dir", "run")
    with pytest.raises(UserError, match=r"its wrappers are \[\], not \['Mirror'\]"):
        score(capsys, *from_client("Pendulum"), script=ppo, run="run")
    assert score(capsys, *here, script=ppo, run="run")["episodes"] == 4
    run_main(ppo, *resume, 24, *here)
    assert rows("run")[-1]["step"] == 24

    run_main(ppo, *SHORT, *here, "--run-dir", "local")
    run_main(ppo, *resume, 24, "--run-dir", "local", *from_client("Pendulum", **there))
    assert rows("local")[-1]["step"] == 24


@pytest.mark.parametrize("script", [fpo, dppo])
def test_the_discounts_follow_the_replan_of_the_new_run(script):
    reach_hdf5()
    flags = ["--horizon", 8, "--replan", 4, "--total-steps", 1, "--run-dir", "clone"]
    run_main(clone, "--demos", "a.hdf5", *REACH, *flags)
    for given, expected in {
        "": (0.9723, 0.8145),
        "--replan 1": (0.993, 0.95),
        "--replan 8 --gamma 0.5": (0.5, 0.6634),
    }.items():
        args = parse_args(script.Args, ["--init-from", "clone", *given.split()])
        assert (args.gamma, args.gae_lambda) == expected


# ---- Scores ----


@pytest.mark.parametrize(("reward", "returns"), [(1, [4, 1, 4]), (-1, [-4, -4, -4])])
def test_an_episode_that_kills_its_client_fails_and_gains_nothing(reward, returns, capsys):
    run_main(ppo, *SHORT, "--env", "handover_envs:Toll", "--run-dir", "run")
    port = free_port()

    def clients():
        def host(**options):
            options |= {"reward": reward}
            client.main(client.Args("handover_envs:Toll", options, port=port, wait=1))

        with pytest.raises(RuntimeError, match="crashed"):
            host(fails_at=6)
        host()

    done = background(clients)
    run_main(
        ppo, "--eval", "--run-dir", "run", "--env", "remote", "--port", port, "--eval-episodes", 3
    )
    done.result(30)
    result = last_score(capsys)
    assert (result["episodes"], result["lost_episodes"]) == (3, 1)
    assert result["success_rate"] == pytest.approx(2 / 3)
    assert result["episodic_return"] == pytest.approx(np.mean(returns))


def test_a_local_failure_gives_no_score_and_a_cut_episode_is_counted(capsys, monkeypatch):
    run_main(ppo, *SHORT, "--env", "handover_envs:Toll", "--run-dir", "run")
    with pytest.raises(RuntimeError, match="crashed"):
        score(capsys, "--env-kwargs", "fails_at=6", script=ppo, run="run")
    assert "episodic_return" not in capsys.readouterr().out
    for module in ("shared.vector_env", "shared.simulators.gym_envs"):
        monkeypatch.setattr(f"{module}.EVAL_TIME_LIMIT", 20)
    run_main(ppo, *SHORT, "--env", "handover_envs:Endless", "--run-dir", "endless")
    cut = [score(capsys, script=ppo, run=run)["cut_episodes"] for run in ("run", "endless")]
    assert cut == [0, 4]
