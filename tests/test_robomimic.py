"""The robomimic tasks. What needs robosuite runs in its own Python, as it does for a user."""

import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import ENVIRON, ROOT, free_port, rows, run_main, same_weights

from algos import clone, fpo
from envs import robomimic, robomimic_demos
from shared.errors import UserError

PYTHON = Path(os.environ.get("ROBOMIMIC_PYTHON", ROOT / ".venv-robomimic/bin/python")).absolute()
needs_robosuite = pytest.mark.skipif(
    not PYTHON.exists(), reason=f"no {PYTHON}: see docs/robomimic.md, or set ROBOMIMIC_PYTHON"
)
PRELUDE = """
import numpy as np
from envs.robomimic import *
from envs.robomimic_demos import lift, play, square

def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except UserError as error:
        return str(error)
    raise AssertionError("accepted")
"""


def run(*arguments):
    done = subprocess.run(
        [PYTHON, *arguments], env=ENVIRON, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


def check(code):
    run("-c", PRELUDE + textwrap.dedent(code))


@needs_robosuite
def test_steps_agree_with_robosuites_own_and_the_scripts_succeed():
    check("""
        rng = np.random.default_rng(0)
        for task, script, size, limit in (
            (Lift, lift, 10, 300), (Square, square, 14, 400), (Can, None, 14, 300)
        ):
            env = task(end_on_success=True)
            assert env.observation_space["object"].shape == (size,) and env.time_limit == limit
            # Only the objects that the task leaves out are kept from colliding.
            model = env.task.sim.model
            solid = {model.body_id2name(x) for x in model.geom_bodyid[model.geom_contype > 0]}
            used = {Lift: "cube_main", Square: "SquareNut_main", Can: "Can_main"}[task]
            assert {name for name in solid if name.endswith("_main")} == {used}
            actions = rng.uniform(-1.5, 1.5, (10, 7))
            if script:  # up to a lifted cube, or a grasped nut
                actions = play(env, script, 0.05, np.random.default_rng(4))["actions"][:50]
            seed = int(np.random.default_rng(4).integers(2**63))
            env.reset(seed=seed)
            ours = [env.step(action) for action in actions]
            assert ours[-1][1:3] == (task is Lift, task is Lift)

            env.reset(seed=seed)
            for observable in env.task._observables.values():  # as robosuite's reset leaves them
                observable.reset()
            env.task._update_observables(force=True)
            for i, (action, (obs, reward, *_)) in enumerate(zip(actions, ours)):
                theirs, their_reward, *_ = env.task.step(action.astype(float))
                theirs["object"] = theirs["object-state"]
                if theirs["object"][10:] @ obs["object"][10:] < 0:  # q and -q are one rotation
                    theirs["object"][10:] *= -1
                slack = 1e-5 if i < 15 else 1e-2  # a grasp amplifies the solver's tolerance
                for key in obs:
                    np.testing.assert_allclose(obs[key], theirs[key], atol=slack, err_msg=key)
                assert reward == their_reward
    """)


@needs_robosuite
def test_starts_endings_and_cameras():
    check("""
        from types import SimpleNamespace

        np.random.seed(1)
        one = Lift(time_limit=3, cameras="agentview", image_size=48)
        np.random.seed(2)
        other = Lift(cameras=["frontview", "agentview"], image_size=48)
        assert list(one.observation_space) == [*ARM_KEYS, "object", "agentview_image"]
        assert one.task.cube.size == other.task.cube.size

        # The starts follow from the first seed, whatever else happens in between.
        starts = [one.reset(seed=5)[0], one.reset()[0], one.reset()[0]]
        assert len({start["object"].tobytes() for start in starts}) == 3
        for seed, start in zip((5, None, None), starts):
            before = np.random.get_state()[1].copy()
            obs, _ = other.reset(seed=seed)
            assert (np.random.get_state()[1] == before).all()
            assert all((obs[key] == start[key]).all() for key in start)
            np.random.rand(1000), other.step(np.ones(7)), one.reset()
        assert (other.reset(seed=6)[0]["object"] != starts[0]["object"]).any()

        obs, _ = one.reset(seed=5)
        assert obs in one.observation_space and obs["agentview_image"].shape == (48, 48, 3)
        assert [one.step(np.zeros(7))[2:4] for _ in range(3)] == [(0, 0), (0, 0), (0, 1)]

        # A red cube that is lifted rises in the picture. Its success outlasts a drop.
        def cube_row(image):
            red, green, _ = image.astype(int).transpose(2, 0, 1)
            return np.nonzero((red > 80) & (red > 2 * green))[0].mean()

        obs, cameras, other.cameras = other.reset(seed=5)[0], other.cameras, []
        first, rewards = cube_row(obs["agentview_image"]), []
        for action in lift(obs):
            latest, reward, terminated, truncated, info = other.step(action)
            obs.update(latest), rewards.append(reward)
            assert not terminated and not truncated and info["success"] == any(rewards)
            if sum(rewards) == 8:
                break
        other.cameras = cameras
        assert cube_row(other.observe()["agentview_image"]) < first - 2
        other.cameras = []
        *_, (_, reward, _, _, info) = [other.step(np.r_[np.zeros(6), -1]) for _ in range(15)]
        assert reward == 0 and info["success"]
        other.reset()
        assert not other.step(np.zeros(7))[4]["success"]

        assert "7 finite" in refusal(one.step, np.full(7, np.nan))
        assert "7 finite" in refusal(one.step, np.zeros(6))
        options = one.task.sim._render_context_offscreen
        options.vopt = SimpleNamespace(geomgroup=np.broadcast_to(1, 6))  # as under NumPy 2
        assert "numpy==1.26.4" in refusal(one.check_cameras)
        one.cameras = ["selfie"]
        assert "no camera 'selfie'" in refusal(one.check_cameras)
    """)


@needs_robosuite
def test_record_clone_and_fine_tune_through_the_client():
    h5py = pytest.importorskip("h5py", reason="needs the hdf5 extra")
    run("-m", "envs.robomimic_demos", "--env", "lift", "--episodes", "2", "--out", "lift.hdf5")
    with h5py.File("lift.hdf5") as file:
        demos = list(file["data"].values())
        assert file["data"].attrs["total"] == sum(len(demo["actions"]) for demo in demos)
        for demo in demos:
            assert demo["rewards"][:].tolist() == [0] * (demo.attrs["num_samples"] - 1) + [1]
            assert (demo["obs/object"][1:] == demo["next_obs/object"][:-1]).all()
    run_main(clone, "--demos", "lift.hdf5", "--total-steps", 50, "--horizon", 2, "--run-dir", "c")

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    flags = ["--env", "Lift", "--port", port, "--env-kwargs", "time_limit=8"]
    client = subprocess.Popen([PYTHON, "-m", "envs.client", *flags], env=ENVIRON)
    try:
        sizes = "--num-envs 1 --num-steps 8 --minibatch-size 8 --total-steps 32 --critic-warmup 1"
        where = ["--env", "remote", "--port", port, "--client-wait", 120, "--run-dir", "tuned"]
        run_main(fpo, "--init-from", "c", *sizes.split(), *where)
        assert client.wait(60) == 0
    finally:
        client.kill()
    names = ("step", "charts/episodic_length", "charts/success_rate")
    assert [[row[name] for name in names] for row in rows("tuned")] == [[16, 8, 0], [32, 8, 0]]
    assert not same_weights("c", "tuned")


def test_without_robosuite_the_error_gives_the_documented_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "robosuite", None)
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    with pytest.raises(UserError, match="need robosuite") as error:
        robomimic.Lift()
    assert robomimic.SET_UP in str(error.value)
    assert robomimic.SET_UP in (ROOT / "docs/robomimic.md").read_text()


@pytest.mark.parametrize(
    "options", [{"time_limit": 0}, {"image_size": 8.5}, {"end_on_success": "no"}, {"cameras": 1}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UserError, match=f"^{next(iter(options))} must be"):
        robomimic.Lift(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "Can"}, "no script for Can"),
        ({"episodes": 0}, "--episodes"),
        ({"noise": float("nan")}, "--noise"),
        ({"seed": -1}, "--seed"),
        ({"out": Path("old.hdf5")}, "exists already"),
        ({"out": Path("nowhere/new.hdf5")}, "no folder nowhere"),
    ],
)
def test_the_recorder_refuses_bad_flags(options, message):
    Path("old.hdf5").write_text("precious")
    with pytest.raises(UserError, match=message):
        robomimic_demos.main(**{"env": "Lift", "out": Path("new.hdf5"), **options})
    assert Path("old.hdf5").read_text() == "precious"


NEWER = ROOT / ".venv-robomimic-1.5/bin/python"


@pytest.mark.skipif(not NEWER.exists(), reason=f"no {NEWER}: see docs/robomimic.md")
def test_robosuite_1_5_records_plays_and_refuses_a_policy_from_1_4():
    h5py = pytest.importorskip("h5py", reason="needs the hdf5 extra")
    code = """if True:
        from pathlib import Path
        from envs import robomimic, robomimic_demos
        robomimic_demos.main("Square", Path("square.hdf5"), episodes=1, noise=0.02)
        robomimic_demos.main("Lift", Path("new.hdf5"), episodes=1)
        one, other = robomimic.Can(), robomimic.Can()
        resets = one.reset(seed=1), other.reset(seed=1), one.reset(seed=2)
        starts = [obs["object"].tolist() for obs, _ in resets]
        assert starts[0] == starts[1] != starts[2]
    """
    subprocess.run([NEWER, "-c", code], env=ENVIRON, check=True, timeout=600)
    shutil.copy("new.hdf5", "old.hdf5")
    with h5py.File("old.hdf5", "r+") as file:
        file["data"].attrs["env_args"] = file["data"].attrs["env_args"].replace("1.5.2", "1.4.1")

    def score(name):
        run_main(clone, "--demos", f"{name}.hdf5", "--total-steps", 1, "--run-dir", name)
        flags = [
            "--env",
            "Lift",
            "--env-kwargs",
            "time_limit=2",
            "--port",
            str(port := free_port()),
        ]
        with subprocess.Popen([NEWER, "-m", "envs.client", *flags], env=ENVIRON):
            run_main(clone, "--eval", "--run-dir", name, "--env", "remote", "--port", port)

    score("new")
    with pytest.raises(UserError, match=r"runs on robosuite 1\.5.*not robosuite 1\.4"):
        score("old")
