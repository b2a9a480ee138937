"""LIBERO's five suites, observed as lerobot's pi0.5 expects. They need a Python environment of
their own: see docs/pi05.md.
"""

import gc
import importlib.util
import json
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from shared.errors import UserError, describe, require

INSTALL = "pip install -r envs/requirements/libero.txt && pip install --no-deps hf-libero==0.1.4"
DOWNLOAD = (
    "hf download lerobot/libero-assets --repo-type dataset --local-dir ~/.cache/libero/assets"
)
ASSET_FOLDERS = ["articulated_objects", "stable_scanned_objects", "turbosquid_objects"]
ASSET_FOLDERS += ["stable_hope_objects", "scenes"]
CAMERAS = {"image": "agentview_image", "image2": "robot0_eye_in_hand_image"}
IDLE_STEPS, IDLE = 10, [0, 0, 0, 0, 0, 0, -1]  # with the gripper open, while objects settle
FOLDERS = {"benchmark_root": "", "bddl_files": "bddl_files", "init_states": "init_files"}
FOLDERS |= {"datasets": "../datasets", "assets": "assets"}

OPEN: "weakref.WeakSet[Libero]" = weakref.WeakSet()


def import_libero() -> Path:
    """Returns its folder. Without a config.yaml, the import would ask on standard input."""
    found = importlib.util.find_spec("libero")
    if not (found and found.submodule_search_locations):
        raise UserError(f"LIBERO is not installed. In an environment of its own, run:\n{INSTALL}")
    root = Path(found.submodule_search_locations[0], "libero")
    folder = Path(os.environ.get("LIBERO_CONFIG_PATH", "~/.libero")).expanduser()
    if not (folder / "config.yaml").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
            json.dump({key: str(root / name) for key, name in FOLDERS.items()}, draft)  # is YAML
        os.replace(draft.name, folder / "config.yaml")  # whole, as several clients may start now
    importlib.import_module("libero.libero")
    return root


def check_assets(root: Path) -> None:
    """LIBERO's own download, when it fails, only warns and then dies on a missing mesh."""
    folder = root / "assets" if (root / "assets").exists() else Path.home() / ".cache/libero/assets"
    require(
        all((folder / name).is_dir() for name in ASSET_FOLDERS),
        f"LIBERO's meshes and scenes are not in {folder}. To fetch them:\n{DOWNLOAD}",
    )


def axis_angle(quaternion: np.ndarray) -> np.ndarray:
    """From (x, y, z, w). The angle runs to 2 pi, as in the data that the models learned from."""
    w = np.clip(quaternion[3], -1, 1)
    sine = np.sqrt(1 - w * w)
    return quaternion[:3] / sine * 2 * np.arccos(w) if sine > 1e-10 else np.zeros(3)


class Libero(gym.Env):
    """The chosen tasks take turns, and go through their fixed initial states from a seeded place.

    So 50 episodes a task meet each state once. Success pays 1 and ends the episode.
    """

    suite: str
    usual_limit: int
    action_space = spaces.Box(-1.0, 1.0, (7,), np.float32)

    def __init__(
        self, task: int | list[int] | None = None, time_limit: int | None = None, size: int = 256
    ) -> None:
        """`task` counts from 0, and the default is all of the suite. `size` is the pictures'."""
        require(
            not any(other.sim for other in OPEN),  # robosuite would draw one's scene for the other
            "LIBERO draws wrong pictures with two scenes in a process. Leave out --num-envs, and "
            "start one client for each environment.",
        )
        root = import_libero()
        self.tasks = importlib.import_module("libero.libero.benchmark").get_benchmark(self.suite)()
        every = list(range(self.tasks.get_num_tasks()))
        chosen = every if task is None else task if isinstance(task, list) else [task]
        require(
            chosen and all(type(number) is int and number in every for number in chosen),
            f"{self.suite} has tasks 0 to {every[-1]}, not {task}.",
        )
        check_assets(root)
        rounds = zip(*map(self.tasks.get_task_init_states, chosen), strict=False)
        self.starts = [start for states in rounds for start in zip(chosen, states, strict=True)]
        self.time_limit, self.size = time_limit or self.usual_limit, size
        picture = spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.observation_space = spaces.Dict(
            {
                **dict.fromkeys(CAMERAS, picture),
                "state": spaces.Box(-np.inf, np.inf, (8,), np.float32),
                "task": spaces.Text(200, charset="abcdefghijklmnopqrstuvwxyz "),
            }
        )
        self.sim: Any = None
        self.position = 0
        OPEN.add(self)
        self.load(chosen[0])  # so that a broken installation shows before a trainer is dialled

    def load(self, task: int) -> None:
        self.close()
        try:
            self.sim = importlib.import_module("libero.libero.envs").OffScreenRenderEnv(
                bddl_file_name=self.tasks.get_task_bddl_file_path(task),
                camera_heights=self.size,
                camera_widths=self.size,
                ignore_done=True,
            )
        except (FileNotFoundError, ValueError) as error:
            cause = f"LIBERO cannot build its scene ({describe(error)[:200]})."
            raise UserError(f"{cause}\nIf a file is missing, run: {DOWNLOAD}") from error
        except (ImportError, AttributeError, RuntimeError) as error:
            raise UserError(
                f"LIBERO cannot start ({describe(error)[:200]}).\n"
                "Check its packages, and without a GPU install libosmesa6 and set MUJOCO_GL=osmesa."
            ) from error
        self.task = task

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        if seed is not None:
            self.position = int(self.np_random.integers(len(self.starts)))
        task, state = self.starts[self.position % len(self.starts)]
        self.position += 1
        if task != self.task:
            self.load(task)
        self.sim.seed(int(self.np_random.integers(2**32)))  # furniture is not part of the state
        self.sim.reset()
        raw = self.sim.set_init_state(state)
        for _ in range(IDLE_STEPS):
            raw = self.sim.step(IDLE)[0]
        self.steps = 0
        return self.observe(raw), {}

    def observe(self, raw: dict[str, np.ndarray]) -> dict[str, Any]:
        state = (
            raw["robot0_eef_pos"],
            axis_angle(raw["robot0_eef_quat"]),
            raw["robot0_gripper_qpos"],
        )
        return {
            **{name: raw[key][::-1, ::-1].copy() for name, key in CAMERAS.items()},  # half a turn
            "state": np.concatenate(state, dtype=np.float32),
            "task": self.tasks.get_task(self.task).language,
        }

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        raw, _, done, _ = self.sim.step(action)  # done means success, and nothing else
        self.steps += 1
        won, late = bool(done), self.steps >= self.time_limit
        return self.observe(raw), float(won), won, late, {"success": won}

    def close(self) -> None:
        with suppress(AttributeError):  # none is open
            self.sim.close()
        self.sim = None
        gc.collect()  # its OpenGL context must go before the next one is made


class Spatial(Libero):
    suite, usual_limit = "libero_spatial", 280


class Object(Libero):
    suite, usual_limit = "libero_object", 280


class Goal(Libero):
    suite, usual_limit = "libero_goal", 300


class Ten(Libero):
    suite, usual_limit = "libero_10", 520


class Ninety(Libero):
    suite, usual_limit = "libero_90", 400
