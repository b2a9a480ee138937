"""Demonstration files: robomimic's HDF5 and DPPO's npz. docs/demonstrations.md has the layouts."""

import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from shared.errors import UserError, describe, import_extra, require
from shared.storage.files import atomic_write, check_output
from shared.storage.secrets import without_secrets

RANGES = ("obs_min", "obs_max", "action_min", "action_max")
RANGE_PADDING = 1e-6  # DPPO's, which keeps a constant column from dividing by zero
SCALED_LIMIT = 3  # a held-out split can pass 1 a little
ARM_KEYS = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
ROBOMIMIC_ROBOSUITE_TYPE, ROBOMIMIC_GYM_TYPE = 1, 2


@dataclass
class Demos:
    """Episodes end to end, in the environment's own units."""

    obs: np.ndarray  # [steps, O]
    actions: np.ndarray  # [steps, A]; a discrete action is one column
    lengths: np.ndarray  # [episodes]
    env: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    version: str = ""  # of the simulator, where that changes what an observation means


def numbers(values: Any, where: str, dims: tuple[int, ...] = (1, 2)) -> np.ndarray:
    array = np.asarray(values)
    require(array.dtype.kind in "fiub", f"{where} holds {array.dtype}, not numbers.")
    require(
        array.ndim in dims and array.size,
        f"{where} has shape {array.shape}; it must be filled and have "
        f"{' or '.join(map(str, dims))} dimensions.",
    )
    broken = np.argwhere(~np.isfinite(array))
    require(not len(broken), f"{where} has a NaN or infinity in row {broken[:1, 0].sum()}.")
    return array.astype(np.float64)


def table(values: Any, where: str) -> np.ndarray:
    array = numbers(values, where)
    return array.reshape(len(array), -1)


def entry(group: Any, key: str, where: object) -> Any:
    names = list(group) if hasattr(group, "keys") else []
    require(key in names, f"{where} has no {key!r}. It has: {', '.join(names[:12]) or 'nothing'}.")
    return group[key]


def recorded_env(text: Any) -> dict[str, Any]:
    """The Gymnasium environment or the robosuite version that robomimic's `env_args` names."""
    try:
        about = json.loads(text)
        kind = about.get("type", about.get("env_type"))
        if kind == ROBOMIMIC_ROBOSUITE_TYPE:  # only files from before 1.5 can lack a version
            minor = ".".join((about.get("env_version") or "1.4").split(".")[:2])
            return {"version": f"robosuite {minor}"}
        if kind == ROBOMIMIC_GYM_TYPE:
            return {"env": str(about["env_name"]), "env_kwargs": dict(about.get("env_kwargs", {}))}
    except (TypeError, ValueError, KeyError, AttributeError):
        pass  # it only supplies a default for --env
    return {}


def read_npz(path: Path, normalization: str | None) -> Demos:
    with np.load(path) as file:  # refuses pickles
        obs, actions = (table(entry(file, k, path), f"{path}: {k}") for k in ("states", "actions"))
        lengths = numbers(entry(file, "traj_lengths", path), f"{path}: traj_lengths", (1,))
        env = recorded_env(str(file.get("env_args")))
        has_ranges = "obs_min" in file
    require(
        (lengths >= 1).all() and (lengths % 1 == 0).all(),
        f"{path}: traj_lengths must be whole numbers of at least 1.",
    )
    require(
        len(obs) == len(actions) == lengths.sum(),
        f"{path}: states has {len(obs)} rows and actions {len(actions)}, while traj_lengths "
        f"adds up to {lengths.sum():.0f}. All three must agree.",
    )
    if normalization == "none":
        require(not has_ranges, f"{path} is scaled and holds its ranges. Drop --normalization.")
        return Demos(obs, actions, lengths.astype(np.int64), **env)

    source = Path(normalization or (path if has_ranges else path.with_name("normalization.npz")))
    require(
        source.is_file() and zipfile.is_zipfile(source),
        f"{path} needs the ranges that it was scaled by, and {source} is no npz file.\n"
        "Name it with --normalization, or pass --normalization none for unscaled data.",
    )
    with np.load(source) as file:
        ranges = {k: numbers(entry(file, k, source), f"{source}: {k}", (1,)) for k in RANGES}

    def unscale(x: np.ndarray, name: str) -> np.ndarray:
        for key in (f"{name}_min", f"{name}_max"):
            size = len(ranges[key])
            require(size == x.shape[1], f"{source}: {key} has {size} values, not {x.shape[1]}.")
        require(
            np.abs(x).max() < SCALED_LIMIT,
            f"{path} has {name} values of {np.abs(x).max():.3g}, so it was not scaled to [-1, 1] "
            f"by {source}.\nFor unscaled data, pass --normalization none.",
        )
        low, high = ranges[f"{name}_min"], ranges[f"{name}_max"]
        require((low <= high).all(), f"{source}: {name}_min exceeds {name}_max.")
        return low + (x + 1) / 2 * (high - low + RANGE_PADDING)

    print(f"{path}: unscaling by the ranges in {source}")
    return Demos(unscale(obs, "obs"), unscale(actions, "action"), lengths.astype(np.int64), **env)


def join_episodes(obs: dict[str, Any], actions: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Both go by each episode's place in its file. Returns them end to end, and the lengths."""
    for where in obs:
        rows = f"{len(obs[where])} rows, and actions {len(actions[where])}"
        require(len(obs[where]) == len(actions[where]), f"{where}/obs has {rows}.")
        for key, seen in (("obs", obs), ("actions", actions)):
            first, own = next(iter(seen.values())).shape[1], seen[where].shape[1]
            require(first == own, f"{where}/{key} is {own} wide, and earlier ones {first}.")
    lengths = np.array([len(episode) for episode in actions.values()])
    return np.concatenate([*obs.values()]), np.concatenate([*actions.values()]), lengths


def read_hdf5(
    path: Path, obs_keys: list[str], env_keys: Sequence[str], mask: str | None = None
) -> Demos:
    obs, actions = {}, {}
    with import_extra("h5py", "hdf5").File(path) as file:
        data = entry(file, "data", path)
        names = [name for name in data if re.fullmatch(r"demo_\d+", str(name))]
        require(names, f"{path}: data has no episodes named demo_0, demo_1 and so on.")
        if mask:
            names = entry(entry(file, "mask", path), mask, f"{path}: mask")[:].astype(str).tolist()
            require(names, f"{path}: mask/{mask} names no episodes.")
        for name in sorted(names, key=lambda name: int(name.removeprefix("demo_"))):
            where, episode = f"{path}: data/{name}", entry(data, name, f"{path}: data")
            actions[where] = table(entry(episode, "actions", where), f"{where}/actions")
            group = entry(episode, "obs", where)
            require(hasattr(group, "keys"), f"{where}/obs must be a group of named arrays.")
            obs_keys = obs_keys or default_keys(group, where, env_keys)
            parts = [table(entry(group, k, f"{where}/obs"), f"{where}/obs/{k}") for k in obs_keys]
            for key, part in zip(obs_keys, parts, strict=True):
                rows = f"{len(part)} rows, and actions {len(actions[where])}"
                require(len(part) == len(actions[where]), f"{where}/obs/{key} has {rows}.")
            obs[where] = np.concatenate(parts, axis=1)
        env = recorded_env(data.attrs.get("env_args"))
    demos = Demos(*join_episodes(obs, actions), **env)
    print(f"{path}: the observation is {', '.join(obs_keys)}")
    return demos


def default_keys(group: Any, where: str, env_keys: Sequence[str]) -> list[str]:
    """Those of the environment's Dict, else robomimic's usual ones, else all but images."""
    two_arms = [key.replace("robot0", arm) for arm in ("robot0", "robot1") for key in ARM_KEYS]
    for usual in (env_keys, [*two_arms, "object"], [*ARM_KEYS, "object"]):
        if usual and all(key in group for key in usual):
            return list(usual)
    keys = sorted(key for key in group if getattr(group[key], "ndim", None) in (1, 2))
    require(keys, f"{where}/obs holds no vector observations, and images cannot be cloned from.")
    return keys


def read_demos(
    name: str,
    normalization: str | None,
    obs_keys: list[str],
    env_keys: Sequence[str] = (),
    mask: str | None = None,
) -> Demos:
    """The format is told from the content, whatever the file is called."""
    from shared import demo_datasets

    path = Path(name)
    require(path.exists(), f"--demos {path} is not a file or a folder.")
    try:
        minari, zipped = demo_datasets.minari_file(path), zipfile.is_zipfile(path)
        root = demo_datasets.zarr_root(path) if zipped or path.is_dir() else None
        is_npz, is_robomimic = zipped and root is None, not (minari or zipped or path.is_dir())
        require(is_npz or not normalization, f"--normalization is for npz files, unlike {path}.")
        require(is_robomimic or not mask, f"--mask is for robomimic's files, unlike {path}.")
        if minari:
            return demo_datasets.read_minari(minari, obs_keys, env_keys)
        if root is not None:
            return demo_datasets.read_zarr(path, root, obs_keys)
        if is_npz:
            require(not obs_keys, f"--obs-keys is for HDF5 files and zarr, and {path} is an npz.")
            return read_npz(path, normalization)
        require(
            path.is_file(), f"--demos {path} is not a file, a zarr or a Minari dataset in HDF5."
        )
        require(
            path.suffix.lower() not in (".npz", ".zip"), f"{path} is damaged, or is no archive."
        )
        return read_hdf5(path, obs_keys, env_keys, mask)
    except (OSError, ValueError, EOFError, KeyError, RuntimeError, BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path} as demonstrations ({describe(error)}).") from error


def check_destination(path: Path) -> None:
    suffix = path.suffix.lower()
    require(suffix in (".npz", ".hdf5", ".h5"), f"--save-demos {path} must end in .npz or .hdf5.")
    check_output(path, "--save-demos")
    if suffix != ".npz":
        import_extra("h5py", "hdf5")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create the folder of {path} ({describe(error)}).") from error


def write_demos(path: Path, demos: Demos, rewards: np.ndarray, terminated: np.ndarray) -> None:
    about = {"env_name": demos.env, "env_kwargs": demos.env_kwargs, "type": ROBOMIMIC_GYM_TYPE}
    write = write_npz if path.suffix.lower() == ".npz" else write_hdf5
    with atomic_write(path) as file:
        write(file, demos, rewards, terminated, json.dumps(without_secrets(about)))


def write_npz(file: Any, demos: Demos, rewards: np.ndarray, ends: np.ndarray, about: str) -> None:
    """The ranges go in the same file, which therefore is its own normalisation file."""
    arrays: dict[str, Any] = {"rewards": rewards, "terminals": ends, "env_args": about}
    for key, name, x in (("states", "obs", demos.obs), ("actions", "action", demos.actions)):
        low, high = x.min(axis=0).astype(np.float64), x.max(axis=0).astype(np.float64)
        arrays[key] = (2 * (x - low) / (high - low + RANGE_PADDING) - 1).astype(np.float32)
        arrays[f"{name}_min"], arrays[f"{name}_max"] = low, high
    np.savez_compressed(file, traj_lengths=demos.lengths, **arrays)


def write_hdf5(file: Any, demos: Demos, rewards: np.ndarray, ends: np.ndarray, about: str) -> None:
    columns = {"obs/flat": demos.obs, "actions": demos.actions, "rewards": rewards, "dones": ends}
    with import_extra("h5py", "hdf5").File(file, "w") as root:
        data = root.create_group("data")
        data.attrs.update(total=len(rewards), env_args=about)
        for i, (length, stop) in enumerate(zip(demos.lengths, demos.lengths.cumsum(), strict=True)):
            data.create_group(f"demo_{i}").attrs["num_samples"] = length
            for name, values in columns.items():
                data[f"demo_{i}/{name}"] = values[stop - length : stop]
