"""The LIBERO client against the installed package's tasks and initial states.

Its meshes are a separate download, so a stand-in takes the place of the simulator itself.
"""

import importlib.util
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ENVIRON, finish, start_module

from envs import libero
from envs.hosted import Hosted
from shared.errors import UserError
from shared.simulators.gym_envs import Recipe

needs_libero = pytest.mark.skipif(
    not importlib.util.find_spec("libero"), reason="needs pip install --no-deps hf-libero"
)


class StandIn:
    """Takes the calls of LIBERO's OffScreenRenderEnv. A closing gripper succeeds."""

    def __init__(self, bddl_file_name, camera_heights, camera_widths, ignore_done):
        assert Path(bddl_file_name).is_file()
        self.calls, self.shape = [], (camera_heights, camera_widths, 3)

    def seed(self, seed):
        self.calls = ["seed"]

    def reset(self):
        self.calls.append("reset")

    def set_init_state(self, state):
        self.calls.append("state")
        self.state = state

    def step(self, action):
        self.calls.append(list(action))
        front, wrist = np.zeros((2, *self.shape), np.uint8)
        front[0, 0], wrist[0, -1] = 1, 2
        raw = {"agentview_image": front, "robot0_eye_in_hand_image": wrist}
        raw |= {"robot0_eef_pos": np.array([1, 2, 3]), "robot0_gripper_qpos": np.array([4, 5])}
        return raw | {"robot0_eef_quat": np.array([0, 1.0, 0, 0])}, 0, action[-1] > 0, {}

    def close(self):
        pass


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "libero_home"  # LIBERO reads it once, on import
    for name in libero.ASSET_FOLDERS:
        (folder / ".cache/libero/assets" / name).mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("LIBERO_CONFIG_PATH", raising=False)
    monkeypatch.setitem(
        sys.modules, "libero.libero.envs", SimpleNamespace(OffScreenRenderEnv=StandIn)
    )


@needs_libero
def test_missing_assets_are_named_and_nothing_is_asked(tmp_path):
    environ = ENVIRON | {"HOME": str(tmp_path), "LIBERO_CONFIG_PATH": str(tmp_path / "settings")}
    process = start_module(
        "envs.client", "--env", "LIBERO_10", env=environ, stdin=subprocess.DEVNULL
    )
    status, _, err = finish(process)
    assert status == 1 and "hf download" in err and "Traceback" not in err


@needs_libero
@pytest.mark.parametrize(
    ("suite", "limit"), [("spatial", 280), ("object", 280), ("goal", 300), ("10", 520), ("90", 400)]
)
def test_an_episode_as_the_trainer_gets_it(home, suite, limit):
    envs = Hosted(Recipe(f"libero_{suite}", {"task": 8, "size": 4}), 1, False)
    envs.reset([0])
    env, seen = envs.envs[0].unwrapped, envs.observation()
    assert env.sim.calls == ["seed", "reset", "state", *[[0, 0, 0, 0, 0, 0, -1]] * 10]
    assert seen["images"]["image"][0, -1, -1, 0] == 1 and seen["images"]["image2"][0, -1, 0, 0] == 2
    assert seen["states"]["state"][0] == pytest.approx([1, 2, 3, 0, np.pi, 0, 4, 5])
    assert seen["text"][0].replace(" ", "_") in env.tasks.get_task_names()[8] and seen["text"][0]

    waited, won = (envs.play(np.full((999, 1, 7), grip)) for grip in (-1.0, 1.0))
    assert (
        waited["info"]["plainrl_steps"] == limit and waited["truncated"] and not waited["rewards"]
    )
    assert won["terminated"] and won["rewards"] == 1 and won["info"]["episode"]["s"]
    with pytest.raises(UserError, match="one client for each"):
        libero.Goal()
    envs.close()


@needs_libero
def test_a_round_of_episodes_meets_each_initial_state_of_each_task_once(home, monkeypatch):
    env, met = libero.Spatial(task=[2, 5], size=2), []
    monkeypatch.setattr(libero, "gc", SimpleNamespace(collect=int))  # slow beside transformers
    for seed in [7, *[None] * 99, 7]:
        met.append((env.reset(seed=seed)[0]["task"], env.sim.state.tobytes()))
    assert len(set(met)) == 100 and met[0] == met[-1] and met[0][0] != met[1][0]
    env.close()
    with pytest.raises(UserError, match="tasks 0 to 9, not 10"):
        libero.Spatial(task=10)


def test_axis_angle():
    assert libero.axis_angle(np.array([0, 0, 0, 1.0])).tolist() == [0, 0, 0]
    turned = libero.axis_angle(np.array([np.sin(2), 0, 0, np.cos(2)]))
    assert turned == pytest.approx([4, 0, 0])
