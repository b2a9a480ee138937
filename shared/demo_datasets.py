"""Demonstrations published as folders: Diffusion Policy's zarr and Minari's. See demo_files.py."""

import json
import re
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from shared.demo_files import Demos, entry, join_episodes, numbers, table
from shared.errors import import_extra, require

ZARR_MARKS = (".zgroup", "zarr.json")  # versions 2 and 3
MINARI_FILE = "main_data.hdf5"


def zarr_root(path: Path) -> str | None:
    """Where the top group lies in a folder or a zip file, which may hold the folder itself."""
    if path.is_dir():
        names = [mark for mark in ZARR_MARKS if (path / mark).exists()]
    else:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if Path(name).name in ZARR_MARKS]
    return min((name.rpartition("/")[0] for name in names), key=len, default=None)


def read_zarr(path: Path, root: str, obs_keys: list[str]) -> Demos:
    zarr = import_extra("zarr", "zarr")
    with ExitStack() as stack:
        store = (
            path if path.is_dir() else stack.enter_context(zarr.storage.ZipStore(path, mode="r"))
        )
        top = zarr.open_group(store, mode="r", path=root)

        def column(group: str, key: str) -> Any:
            return entry(entry(top, group, path), key, f"{path}: {group}")[:]

        keys = [*(obs_keys or ["state"]), "action"]
        *parts, actions = (table(column("data", key), f"{path}: data/{key}") for key in keys)
        ends = numbers(column("meta", "episode_ends"), f"{path}: meta/episode_ends", (1,))
    lengths = np.diff(ends, prepend=0).astype(np.int64)
    require(
        (lengths > 0).all() and {len(x) for x in (*parts, actions)} == {ends[-1]},
        f"{path}: meta/episode_ends must rise to the number of rows in {' and '.join(keys)}.",
    )
    return Demos(np.concatenate(parts, axis=1), actions, lengths)


def minari_file(path: Path) -> Path | None:
    """From a dataset's folder, its `data` folder, or the file in that."""
    places = (path / "data" / MINARI_FILE, path / MINARI_FILE, path)
    return next((x for x in places if x.name == MINARI_FILE and x.is_file()), None)


def read_minari(path: Path, obs_keys: list[str], env_keys: Sequence[str]) -> Demos:
    obs, actions = {}, {}
    with import_extra("h5py", "hdf5").File(path) as file:
        names = [name for name in file if re.fullmatch(r"episode_\d+", name)]
        require(names, f"{path} has no episodes named episode_0, episode_1 and so on.")
        for name in sorted(names, key=lambda name: int(name.removeprefix("episode_"))):
            where = f"{path}: {name}"
            actions[where] = table(entry(file[name], "actions", where), f"{where}/actions")
            seen = entry(file[name], "observations", where)
            if obs_keys or hasattr(seen, "keys"):  # a Dict
                keys = obs_keys or env_keys or sorted(seen)
                parts = [entry(seen, key, f"{where}/observations") for key in keys]
            else:
                parts = [seen]
            # An episode's last observation follows its last action.
            obs[where] = np.hstack([table(x, f"{where}/observations") for x in parts])[:-1]
        about = dict(file.attrs)  # before version 0.5
    if (metadata := path.with_name("metadata.json")).exists():
        about = json.loads(metadata.read_bytes())
    spec = json.loads(about.get("env_spec") or "{}")
    return Demos(*join_episodes(obs, actions), spec.get("id"), spec.get("kwargs") or {})
