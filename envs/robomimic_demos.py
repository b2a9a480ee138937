"""Scripted demonstrations of Lift and Square, in robomimic's HDF5 layout.

    .venv-robomimic/bin/python -m envs.robomimic_demos --env Lift --episodes 10 --out lift.hdf5

A script is a generator of actions. It reads `obs`, which is updated in place between them.
"""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from envs.robomimic import Lift, Observation, Robomimic, Square, import_robosuite
from shared.errors import UserError, describe, reported, require

Script = Callable[[Observation], Iterator[np.ndarray]]

OPEN, CLOSE = -1.0, 1.0
POSITION_GAIN, TURN_GAIN = 15.0, 2.0
UP = np.array([0.0, 0.0, 1.0])
PEG = np.array([0.23, 0.1, 0.0])  # on the floor below it; its top is at a height of 0.95
HANDLE = 0.054  # from the nut's centre, along its x axis
MAX_FAILURES = 20  # in a row
ROBOMIMIC_ROBOSUITE_TYPE = 1


def yaw(quat: np.ndarray) -> float:
    """The heading of a body's x axis. Quaternions are x, y, z, w."""
    x, y, z, w = quat
    return math.atan2(2 * (x * y + z * w), 1 - 2 * (y * y + z * z))


def turn_to(obs: Observation, heading: float) -> np.ndarray:
    """The rotation vector, for small angles, that points the hand down with this heading."""
    target = np.array([math.cos(heading / 2), math.sin(heading / 2), 0.0])  # and w = 0
    xyz, w = obs["robot0_eef_quat"][:3], obs["robot0_eef_quat"][3]
    return math.copysign(2, target @ xyz) * (w * target - np.cross(target, xyz))


def reach(
    obs: Observation, gap: Callable[[], np.ndarray], heading: float, grip: float, within: float
) -> Iterator[np.ndarray]:
    """Move the hand along `gap` until that is shorter than `within`, and turn it to `heading`."""
    while np.linalg.norm(gap()) > within or np.linalg.norm(turn_to(obs, heading)) > 0.1:
        yield np.r_[POSITION_GAIN * gap(), TURN_GAIN * turn_to(obs, heading), grip]


def grasp(obs: Observation, spot: Callable[[], np.ndarray], heading: float) -> Iterator[np.ndarray]:
    yield from reach(obs, lambda: spot() + 0.06 * UP - obs["robot0_eef_pos"], heading, OPEN, 0.015)
    yield from reach(obs, lambda: spot() - obs["robot0_eef_pos"], heading, OPEN, 0.01)
    for _ in range(8):
        yield np.r_[np.zeros(6), CLOSE]


def lift(obs: Observation) -> Iterator[np.ndarray]:
    heading = math.remainder(yaw(obs["object"][3:7]), math.pi / 2)
    yield from grasp(obs, lambda: obs["object"][:3], heading)
    while True:
        yield np.r_[0.6 * UP, np.zeros(3), CLOSE]


def square(obs: Observation) -> Iterator[np.ndarray]:
    start = yaw(obs["object"][3:7])
    handle = HANDLE * np.array([math.cos(start), math.sin(start), 0.0])
    heading = math.remainder(start, math.pi)
    yield from grasp(obs, lambda: obs["object"][:3] + handle, heading)

    # Square the nut with the peg. A handle on the far side of it would be out of reach.
    goal = math.copysign(math.pi if abs(start) > 0.75 * math.pi else math.pi / 2, start)
    heading = yaw(obs["robot0_eef_quat"]) + math.remainder(goal - yaw(obs["object"][3:7]), math.tau)
    while obs["object"][2] < 0.93:
        yield np.r_[UP, TURN_GAIN * turn_to(obs, heading), CLOSE]
    yield from reach(obs, lambda: PEG + 0.99 * UP - obs["object"][:3], heading, CLOSE, 0.005)
    while True:
        gap = (PEG - obs["object"][:3]) * (1 - UP)
        yield np.r_[POSITION_GAIN * gap - 0.4 * UP, TURN_GAIN * turn_to(obs, heading), CLOSE]


TASKS: dict[str, tuple[type[Robomimic], Script]] = {
    "lift": (Lift, lift),
    "square": (Square, square),
}


def for_script(env: Robomimic, obs: Observation) -> Observation:
    """robosuite 1.5 gives the nut's own pose last, and 1.4 first."""
    is_reordered = isinstance(env, Square) and not env.is_old
    return obs | {"object": np.roll(obs["object"], 7 * is_reordered)}


def play(
    env: Robomimic, script: Script, noise: float, rng: np.random.Generator
) -> dict[str, np.ndarray] | None:
    """One episode's arrays, under their names in the file, or None if it failed."""
    obs, _ = env.reset(seed=int(rng.integers(2**63)))
    rows: list[dict[str, Any]] = []
    shown = for_script(env, obs)
    for planned in script(shown):
        action = (planned.clip(-1, 1) + rng.normal(0, noise, 7)).clip(-1, 1).astype(np.float32)
        row = {"states": env.task.sim.get_state().flatten(), "actions": action}
        row |= {f"obs/{key}": x for key, x in obs.items()}
        next_obs, reward, terminated, truncated, _ = env.step(action)
        row |= {f"next_obs/{key}": x for key, x in next_obs.items()}
        rows.append(row | {"rewards": reward, "dones": int(terminated)})
        if terminated:
            return {name: np.array([row[name] for row in rows]) for name in rows[0]}
        if truncated:
            break
        obs = next_obs
        shown.update(for_script(env, obs))
    return None


def write(path: Path, env: Robomimic, episodes: list[dict[str, np.ndarray]]) -> None:
    import h5py

    about = {"env_name": env.robosuite_name, "env_kwargs": env.settings}
    about["env_version"] = import_robosuite().__version__
    with h5py.File(path, "x") as file:  # x refuses a file that has appeared meanwhile
        data = file.create_group("data")
        data.attrs["total"] = sum(len(episode["actions"]) for episode in episodes)
        data.attrs["env_args"] = json.dumps(about | {"type": ROBOMIMIC_ROBOSUITE_TYPE})
        for i, episode in enumerate(episodes):
            demo = data.create_group(f"demo_{i}")
            demo.attrs["num_samples"] = len(episode["actions"])
            demo.attrs["model_file"] = env.task.sim.model.get_xml()
            demo.update(episode)


def main(env: str, out: Path, episodes: int = 10, noise: float = 0.1, seed: int = 1) -> None:
    """Record a script's successful episodes, each up to its first successful step.

    Args:
        env: Lift or Square.
        out: The HDF5 file to make.
        episodes: Successful episodes to record.
        noise: Standard deviation of the Gaussian noise on every action, which is recorded too.
        seed: Seeds the starts and the noise.
    """
    require(env.lower() in TASKS, f"There is no script for {env}. Choose --env Lift or Square.")
    require(episodes > 0, f"--episodes must be at least 1, not {episodes}.")
    require(0 <= noise < math.inf, f"--noise must be 0 or more, not {noise}.")
    require(seed >= 0, f"--seed must be 0 or more, not {seed}.")
    require(not out.exists(), f"{out} exists already. Choose another --out.")
    require(out.parent.is_dir(), f"There is no folder {out.parent} to put --out in.")
    task, script = TASKS[env.lower()]
    rng, tries, failures = np.random.default_rng(seed), 0, 0
    kept: list[dict[str, np.ndarray]] = []
    with task(end_on_success=True) as simulator:
        while len(kept) < episodes:
            episode = play(simulator, script, noise, rng)
            kept += [episode] if episode else []
            tries, failures = tries + 1, 0 if episode else failures + 1
            require(failures < MAX_FAILURES, f"{failures} episodes in a row failed. Lower --noise.")
        try:
            write(out, simulator, kept)
        except OSError as error:
            raise UserError(f"Cannot write {out} ({describe(error)}).") from error
    steps = sum(len(episode["actions"]) for episode in kept)
    print(f"{out}: {episodes} scripted episodes, {steps:,} steps, from {tries} tries")


if __name__ == "__main__":
    with reported():
        tyro.cli(main)
