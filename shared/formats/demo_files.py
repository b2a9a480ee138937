"""Reading and writing demonstration files. docs/demonstrations.md has the four layouts."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from shared.errors import UserError, describe, import_extra, require, say, writing
from shared.storage.files import atomic_write, check_output
from shared.storage.secrets import without_secrets

RANGE_PADDING = 1e-6  # DPPO's, which keeps a constant column from dividing by zero
SCALED_LIMIT = 3  # a held-out split can pass 1 a little
ARM_KEYS = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
ROBOSUITE_TYPE, GYM_TYPE = 1, 2  # in robomimic's env_args
ZARR_MARKS = (".zgroup", "zarr.json")  # versions 2 and 3
MINARI_FILE = "main_data.hdf5"
DAMAGE = OSError, ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error


@dataclass
class Demos:
    """Episodes end to end, in the environment's own units."""

    obs: np.ndarray  # [steps, O]
    actions: np.ndarray  # [steps, A]; a discrete action is one column
    lengths: np.ndarray  # [episodes]
    env: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    version: str = ""  # of the simulator, where that changes what an observation means


def read_demos(
    name: str,
    normalization: str | None,
    obs_keys: list[str],
    env_keys: Sequence[str] = (),
    mask: str | None = None,
) -> Demos:
    """The format is told from the content, whatever the file is called."""
    path = Path(name)
    require(path.exists(), f"--demos {path} is not a file or a folder.")
    places = (path / "data" / MINARI_FILE, path / MINARI_FILE, path)
    minari = next((x for x in places if x.name == MINARI_FILE and x.is_file()), None)
    try:
        zipped, zarr = zipfile.is_zipfile(path), zarr_root(path)
        is_npz, is_robomimic = zipped and zarr is None, not (minari or zipped or path.is_dir())
        require(is_npz or not normalization, f"--normalization is for npz files, unlike {path}.")
        require(is_robomimic or not mask, f"--mask is for robomimic's files, unlike {path}.")
        if minari:
            return read_minari(minari, obs_keys, env_keys)
        if zarr is not None:
            return read_zarr(path, zarr, obs_keys)
        if is_npz:
            require(not obs_keys, f"--obs-keys is for HDF5 files and zarr, and {path} is an npz.")
            return read_npz(path, normalization)
        require(is_robomimic, f"--demos {path} is not a file, a zarr or a Minari dataset in HDF5.")
        is_archive = path.suffix.lower() in (".npz", ".zip")
        require(not is_archive, f"{path} is damaged, or is no archive.")
        return read_robomimic(path, obs_keys, env_keys, mask)
    except DAMAGE as error:
        raise UserError(f"Cannot read {path} as demonstrations ({describe(error)}).") from error


def entry(group: Any, key: str, where: object) -> Any:
    names = list(group) if hasattr(group, "keys") else []
    require(key in names, f"{where} has no {key!r}. It has: {', '.join(names[:12]) or 'nothing'}.")
    return group[key]


def table(group: Any, key: str, where: object, most_axes: int = 2) -> np.ndarray:
    """One of a group's arrays, checked, as [rows, columns] in float64."""
    array, where = np.asarray(entry(group, key, where)), f"{where}/{key}"
    require(array.dtype.kind in "fiub", f"{where} holds {array.dtype}, not numbers.")
    require(
        1 <= array.ndim <= most_axes and array.size,
        f"{where} has shape {array.shape}; it must be filled, with at most {most_axes} dimensions.",
    )
    rows = array.astype(np.float64).reshape(len(array), -1)
    finite = np.isfinite(rows).all(axis=1)
    require(finite.all(), f"{where} has a NaN or infinity in row {finite.argmin()}.")
    return rows


def side_by_side(group: Any, keys: Iterable[str], where: str, rows: int) -> np.ndarray:
    parts = {key: table(group, key, where) for key in keys}
    for key, part in parts.items():
        require(len(part) == rows, f"{where}/{key} has {len(part)} rows, and should have {rows}.")
    return np.hstack(list(parts.values()))


def end_to_end(episodes: dict[str, tuple[np.ndarray, np.ndarray]], **about: Any) -> Demos:
    """From each episode's observations and actions, by its place in the file."""
    obs, actions = zip(*episodes.values(), strict=True)
    for key, arrays in (("obs", obs), ("actions", actions)):
        for where, own in zip(episodes, arrays, strict=True):
            widths = f"is {own.shape[1]} wide, and earlier ones {arrays[0].shape[1]}"
            require(own.shape[1] == arrays[0].shape[1], f"{where}/{key} {widths}.")
    return Demos(np.vstack(obs), np.vstack(actions), np.array(list(map(len, actions))), **about)


def numbered(names: Iterable[Any], prefix: str, where: str) -> list[str]:
    found = [name for name in map(str, names) if re.fullmatch(rf"{prefix}_\d+", name)]
    require(found, f"{where} has no episodes named {prefix}_0, {prefix}_1 and so on.")
    return sorted(found, key=lambda name: int(name.rpartition("_")[2]))


def recorded_env(text: Any) -> dict[str, Any]:
    """The Gymnasium environment or the robosuite version that robomimic's `env_args` names."""
    with suppress(TypeError, ValueError, KeyError, AttributeError):  # it only supplies defaults
        about = json.loads(text)
        kind = about.get("type", about.get("env_type"))
        if kind == ROBOSUITE_TYPE:  # only files from before 1.5 can lack a version
            minor = ".".join((about.get("env_version") or "1.4").split(".")[:2])
            return {"version": f"robosuite {minor}"}
        if kind == GYM_TYPE:
            return {"env": str(about["env_name"]), "env_kwargs": dict(about.get("env_kwargs", {}))}
    return {}


def read_npz(path: Path, normalization: str | None) -> Demos:
    with np.load(path) as file:  # refuses pickles
        lengths = table(file, "traj_lengths", path, most_axes=1)[:, 0]
        obs, actions = table(file, "states", path), table(file, "actions", path)
        env, has_ranges = recorded_env(str(file.get("env_args"))), "obs_min" in file
    are_counts = (lengths >= 1).all() and (lengths % 1 == 0).all()
    require(are_counts, f"{path}: traj_lengths must be whole numbers of at least 1.")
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
        zipfile.is_zipfile(source),
        f"{path} needs the ranges that it was scaled by, and {source} is no npz file.\n"
        "Name it with --normalization, or pass --normalization none for unscaled data.",
    )

    def unscale(x: np.ndarray, name: str) -> np.ndarray:
        with np.load(source) as file:
            ends = {x: table(file, x, source, 1)[:, 0] for x in (f"{name}_min", f"{name}_max")}
        for key, end in ends.items():
            require(len(end) == len(x.T), f"{source}: {key} has {len(end)} values, not {len(x.T)}.")
        require(
            np.abs(x).max() < SCALED_LIMIT,
            f"{path} has {name} values of {np.abs(x).max():.3g}, so it was not scaled to [-1, 1] "
            f"by {source}.\nFor unscaled data, pass --normalization none.",
        )
        low, high = ends.values()
        require((low <= high).all(), f"{source}: {name}_min exceeds {name}_max.")
        return low + (x + 1) / 2 * (high - low + RANGE_PADDING)

    say(f"{path}: unscaling by the ranges in {source}")
    return Demos(unscale(obs, "obs"), unscale(actions, "action"), lengths.astype(np.int64), **env)


def read_robomimic(path: Path, keys: list[str], env_keys: Sequence[str], mask: str | None) -> Demos:
    episodes = {}
    with import_extra("h5py", "hdf5").File(path) as file:
        data = names = entry(file, "data", path)
        if mask:
            names = entry(entry(file, "mask", path), mask, f"{path}: mask")[:].astype(str)
        for name in numbered(names, "demo", f"{path}: {mask or 'data'}"):
            where, episode = f"{path}: data/{name}", entry(data, name, f"{path}: data")
            actions, seen = table(episode, "actions", where), entry(episode, "obs", where)
            require(hasattr(seen, "keys"), f"{where}/obs must be a group of named arrays.")
            keys = keys or default_keys(seen, where, env_keys)
            episodes[where] = side_by_side(seen, keys, f"{where}/obs", len(actions)), actions
        env = recorded_env(data.attrs.get("env_args"))
    say(f"{path}: the observation is {', '.join(keys)}")
    return end_to_end(episodes, **env)


def default_keys(group: Any, where: str, env_keys: Sequence[str]) -> list[str]:
    """Those of the environment's Dict, else robomimic's usual ones, else all but images."""
    two_arms = [key.replace("robot0", arm) for arm in ("robot0", "robot1") for key in ARM_KEYS]
    for usual in (env_keys, [*two_arms, "object"], [*ARM_KEYS, "object"]):
        if usual and all(key in group for key in usual):
            return list(usual)
    keys = sorted(key for key in group if getattr(group[key], "ndim", None) in (1, 2))
    require(keys, f"{where}/obs holds no vector observations, and images cannot be cloned from.")
    return keys


def read_minari(path: Path, obs_keys: list[str], env_keys: Sequence[str]) -> Demos:
    episodes = {}
    with import_extra("h5py", "hdf5").File(path) as file:
        for name in numbered(file, "episode", str(path)):
            where, group, keys = f"{path}: {name}", file[name], ["observations"]
            actions, seen = table(group, "actions", where), entry(group, "observations", where)
            if obs_keys or hasattr(seen, "keys"):  # a Dict
                group, keys = seen, list(obs_keys or env_keys or sorted(seen))
            # An episode's last observation follows its last action.
            episodes[where] = side_by_side(group, keys, where, len(actions) + 1)[:-1], actions
        about = dict(file.attrs)  # before version 0.5
    if (metadata := path.with_name("metadata.json")).exists():
        about = json.loads(metadata.read_bytes())
    spec = json.loads(about.get("env_spec") or "{}")
    return end_to_end(episodes, env=spec.get("id"), env_kwargs=spec.get("kwargs") or {})


def zarr_root(path: Path) -> str | None:
    """Where the top group lies in a folder or a zip file, which may hold the folder itself."""
    names = [mark for mark in ZARR_MARKS if (path / mark).exists()]
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if Path(name).name in ZARR_MARKS]
    return min((name.rpartition("/")[0] for name in names), key=len, default=None)


def read_zarr(path: Path, root: str, obs_keys: list[str]) -> Demos:
    zarr, store = import_extra("zarr", "zarr"), path
    with ExitStack() as stack:
        if path.is_file():
            store = stack.enter_context(zarr.storage.ZipStore(path, mode="r"))
        top = zarr.open_group(store, mode="r", path=root)
        data, where = entry(top, "data", path), f"{path}: data"
        actions = table(data, "action", where)
        obs = side_by_side(data, obs_keys or ["state"], where, len(actions))
        ends = table(entry(top, "meta", path), "episode_ends", f"{path}: meta", 1)[:, 0]
    lengths = np.diff(ends, prepend=0).astype(np.int64)
    rises = (lengths > 0).all() and ends[-1] == len(actions)
    require(rises, f"{path}: meta/episode_ends must rise to the number of rows in data/action.")
    return Demos(obs, actions, lengths)


# ---- Writing ----


def check_destination(path: Path) -> None:
    suffix = path.suffix.lower()
    require(suffix in (".npz", ".hdf5", ".h5"), f"--save-demos {path} must end in .npz or .hdf5.")
    check_output(path, "--save-demos")
    if suffix != ".npz":
        import_extra("h5py", "hdf5")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)


def write_demos(path: Path, demos: Demos, rewards: np.ndarray, terminated: np.ndarray) -> None:
    about = {"env_name": demos.env, "env_kwargs": demos.env_kwargs, "type": GYM_TYPE}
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
