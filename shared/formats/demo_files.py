"""Reading and writing demonstration files. docs/demonstrations.md has the five layouts."""

import io
import itertools
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from shared.errors import UserError, describe, import_extra, require, say, writing
from shared.formats import lerobot
from shared.simulators import spaces
from shared.simulators.spaces import MALFORMED, ActionMap, Interface
from shared.storage.files import atomic_write, check_output
from shared.storage.secrets import without_secrets

BYTES_PER_NUMBER = 32  # of memory, in the copies that cloning makes of it
RANGE_PADDING = 1e-6  # DPPO's, which keeps a constant column from dividing by zero
SCALED_LIMIT = 3  # a held-out split can pass 1 a little
ARM_KEYS = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
ROBOSUITE_TYPE, GYM_TYPE = 1, 2  # in robomimic's env_args
ZARR_MARKS = (".zgroup", "zarr.json")  # versions 2 and 3
MINARI_FILE = "main_data.hdf5"
DAMAGE: Any = (
    *MALFORMED,
    OSError,
    EOFError,
    RuntimeError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)
DAMAGE += LookupError, ArithmeticError, Image.DecompressionBombError
BLOCK_NUMBERS = 2**22  # of images, read at once


@dataclass
class Camera:
    """Images that are read only as `blocks` is, so that they need not fit in memory."""

    shape: tuple[int, ...]  # [steps, ...]
    blocks: Iterable[np.ndarray]  # bytes, some steps at a time


Parts = dict[str, np.ndarray | Camera]  # of an observation, by name


@dataclass
class Demos:
    """Episodes end to end, in the environment's own units."""

    obs: np.ndarray  # [steps, O], with discrete parts one-hot
    actions: np.ndarray  # [steps, A]; a discrete action is one column
    lengths: np.ndarray  # [episodes]
    env: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    interface: Interface = field(default_factory=Interface)
    cameras: dict[str, Camera] = field(default_factory=dict)


def read_demos(
    name: str,
    normalization: str | None,
    obs_keys: list[str],
    env_keys: Sequence[str] = (),
    mask: str | None = None,
    free_bytes: float = math.inf,
    files: ExitStack | None = None,
) -> Demos:
    """The format is told from the content. The cameras can be read until `files` is closed."""
    path = Path(name)
    if not path.exists() and lerobot.is_hub_name(name):
        path = lerobot.download(name)
    require(path.exists(), f"--demos {path} is not a file or a folder.")
    renamed = {key.partition("=")[0]: key.rpartition("=")[2] for key in obs_keys}
    require(len(renamed) == len(obs_keys), "--obs-keys has a name twice.")
    places = (path / "data" / MINARI_FILE, path / MINARI_FILE, path)
    minari = next((x for x in places if x.name == MINARI_FILE and x.is_file()), None)
    with reading(path), ExitStack() as own:
        reader = Reader(path, renamed, env_keys, free_bytes / BYTES_PER_NUMBER, files or own)
        zipped, zarr = zipfile.is_zipfile(path), zarr_root(path)
        is_npz, is_robomimic = zipped and zarr is None, not (minari or zipped or path.is_dir())
        require(is_npz or not normalization, f"--normalization is for npz files, unlike {path}.")
        require(is_robomimic or not mask, f"--mask is for robomimic's files, unlike {path}.")
        if minari:
            return reader.minari(minari)
        if zarr is not None:
            return reader.zarr(zarr)
        if is_npz:
            return reader.npz(normalization)
        if (path / lerobot.INFO).is_file():
            return reader.lerobot()
        kinds = "a zarr, a LeRobot data set or a Minari dataset in HDF5"
        require(is_robomimic, f"--demos {path} is not a file, {kinds}.")
        require(path.suffix.lower() not in (".npz", ".zip"), f"{path} is damaged, or no archive.")
        return reader.robomimic(mask)


@contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise UserError(f"Cannot read {path} as demonstrations ({describe(error)}).") from error


@dataclass
class Reader:
    path: Path
    obs_keys: dict[str, str]  # the file's key for each of the policy's names
    env_keys: Sequence[str]  # the parts of the environment's observation
    limit: float  # on the numbers that it reads
    files: ExitStack
    numbers: int = 0  # so far

    # ---- Arrays ----

    def check_room(self, more: int, where: str) -> None:
        count, room = self.numbers + more, f"there is memory for {self.limit:,.0f}. Keep fewer"
        require(count <= self.limit, f"With {where}, the file has {count:,} numbers, and {room}.")

    def array(self, group: Any, key: str, where: object) -> Any:
        """zarr and HDF5 read nothing yet. An npz unpacks an array as soon as it is named."""
        if isinstance(group, np.lib.npyio.NpzFile) and group.zip and key in group:
            self.check_room(group.zip.getinfo(f"{key}.npy").file_size // 8, f"{where}/{key}")
        return entry(group, key, where)

    def table(self, group: Any, key: str, where: object, most_axes: int = 2) -> np.ndarray:
        """One of a group's arrays, checked, as [rows, columns] in float64."""
        array, where = self.array(group, key, where), f"{where}/{key}"
        require(hasattr(array, "dtype"), f"{where} is a group. Name its arrays in --obs-keys.")
        require(array.dtype.kind in "fiub", f"{where} holds {array.dtype}, not numbers.")
        shape, chunks = tuple(array.shape), getattr(array, "chunks", None) or ()
        rule = f"it must be filled, with at most {most_axes} dimensions"
        require(1 <= len(shape) <= most_axes and all(shape), f"{where} has shape {shape}; {rule}.")
        self.check_room(max(math.prod(shape), math.prod(chunks)), where)
        self.numbers += math.prod(shape)
        if not isinstance(array, np.ndarray):
            self.check_stored(array, where)
        rows = np.asarray(array[...], np.float64).reshape(shape[0], -1)
        finite = (np.abs(rows) <= np.finfo(np.float32).max).all(axis=1)
        require(finite.all(), f"{where} has a NaN or infinity in row {finite.argmin()}.")
        return rows

    def part(self, group: Any, key: str, where: object, most_axes: int = 2) -> np.ndarray | Camera:
        """Of an observation: a camera, or else a table."""
        array, place = entry(group, key, where), f"{where}/{key}"
        if not holds_images(array):
            return self.table(group, key, where, most_axes)
        require(array.dtype.kind in "fiu" and all(array.shape), f"{place} holds no images.")
        size, least = math.prod(array.shape[1:]), (array.chunks or [1])[0]
        self.check_room(size * least * array.dtype.itemsize // 8, f"a chunk of {place}")
        self.check_stored(array, place)
        return Camera(array.shape, in_blocks(array, least * max(1, BLOCK_NUMBERS // size // least)))

    def check_stored(self, array: Any, where: str) -> None:
        """HDF5 and zarr both read zeros where a chunk is missing, and say nothing."""
        chunks = getattr(array, "shards", None) or array.chunks or array.shape
        grid = [math.ceil(size / chunk) for size, chunk in zip(array.shape, chunks, strict=True)]
        if not hasattr(array, "metadata"):  # HDF5
            found = array.id.get_num_chunks() if array.chunks else array.id.get_storage_size()
            require(found >= math.prod(grid), f"{where} was never written in full. Record again.")
            return
        codecs = str(array.metadata.to_dict() | {"attributes": None})
        require("pickle" not in codecs.lower(), f"{where} is a pickle, which could run any code.")
        top = zipfile.Path(self.path) if self.path.is_file() else self.path
        for index in np.ndindex(*grid):
            require(
                (top / array.path / array.metadata.encode_chunk_key(index)).exists(),
                f"{where} lacks its chunk at row {index[0] * chunks[0]:,}. Copy the zarr again.\n"
                "If those rows really are all 0, write it with write_empty_chunks.",
            )

    def keys_in(self, group: Any, *usual: Sequence[str]) -> dict[str, str]:
        """--obs-keys, or else the environment's or the first of the `usual` that it has all of."""
        found = (keys for keys in (self.env_keys, *usual) if keys and all(k in group for k in keys))
        return self.obs_keys or {key: key for key in next(found, ())}

    def mention_cameras(self, group: Any, keys: dict[str, str]) -> None:
        others = [x for x in group if x not in keys.values() and holds_images(group[x])]
        if others and not self.obs_keys:
            say(f"Left out, unless --obs-keys names them: the images in {', '.join(others)}")

    # ---- Formats ----

    def zarr(self, root: str) -> Demos:
        zarr, path, store = import_extra("zarr", "zarr"), self.path, self.path
        if path.is_file():
            members = self.files.enter_context(zipfile.ZipFile(path)).infolist()
            self.check_room(max(x.file_size for x in members) // 8, f"a chunk of {path}")
            store = self.files.enter_context(zarr.storage.ZipStore(path, mode="r"))
        top = zarr.open_group(store, mode="r", path=root)
        data, where = entry(top, "data", path), f"{path}: data"
        actions = self.table(data, "action", where)
        keys = self.keys_in(data) or {"state": "state"}
        self.mention_cameras(dict(data.arrays()), keys)
        parts = {name: self.part(data, key, where, most_axes=3) for name, key in keys.items()}
        ends = self.table(entry(top, "meta", path), "episode_ends", f"{path}: meta", 1)
        lengths = np.diff(ends[:, 0], prepend=0)
        rule = "meta/episode_ends must rise to the number of rows in data/action"
        require(are_lengths(lengths, len(actions)), f"{path}: {rule}.")
        return replace(joined([(where, parts, actions)]), lengths=lengths.astype(np.int64))

    def robomimic(self, mask: str | None) -> Demos:
        path, episodes = self.path, list[Any]()
        two_arms = [key.replace("robot0", arm) for arm in ("robot0", "robot1") for key in ARM_KEYS]
        file = self.files.enter_context(import_extra("h5py", "hdf5").File(path))
        data = listed = entry(file, "data", path)
        if mask:
            listed = entry(entry(file, "mask", path), mask, f"{path}: mask")
            self.check_room(listed.nbytes, f"{path}: mask/{mask}")
            listed = listed[:].astype(str)
        for name in numbered(listed, "demo", f"{path}: {mask or 'data'}"):
            where, episode = f"{path}: data/{name}", entry(data, name, f"{path}: data")
            actions, seen = self.table(episode, "actions", where), entry(episode, "obs", where)
            require(hasattr(seen, "keys"), f"{where}/obs must be a group of named arrays.")
            if not episodes:
                chosen = self.keys_in(seen, [*two_arms, "object"], [*ARM_KEYS, "object"])
                keys = chosen or {k: k for k in sorted(seen) if getattr(seen[k], "ndim", 1) < 3}
                require(keys, f"{where}/obs holds no vectors. Name its images in --obs-keys.")
                self.mention_cameras(seen, keys)
            parts = {name: self.part(seen, key, f"{where}/obs") for name, key in keys.items()}
            episodes.append((where, parts, actions))
        demos = joined(episodes)
        demos.interface.has_order = bool(chosen)
        return with_env_args(demos, data.attrs.get("env_args"))

    def lerobot(self) -> Demos:
        data, where = lerobot.DataSet(self.path), str(self.path)
        usual, parts = data.usual_keys(self.env_keys), Parts()
        keys = {name: usual.get(x, x) for name, x in self.keys_in(data.features).items()} or usual
        require(keys, f"{where} has no observation.state and no camera. Name --obs-keys.")
        for name, key in keys.items():
            kind = entry(data.features, key, where)["dtype"]
            if kind in ("video", "image"):
                frames = data.frames(key) if kind == "video" else map(decoded, data.files(key))
                parts[name] = camera_of(frames, data.lengths.sum())
            else:
                self.check_room(data.numbers(key), f"{where}/{key}")
                parts[name] = self.table({key: data.column(key)}, key, where)
        self.check_room(data.numbers("action"), f"{where}/action")
        actions = self.table({"action": data.column("action")}, "action", where)
        return replace(joined([(where, parts, actions)]), lengths=data.lengths)

    def minari(self, path: Path) -> Demos:
        metadata, episodes = path.with_name("metadata.json"), []  # since version 0.5
        file = self.files.enter_context(import_extra("h5py", "hdf5").File(path))
        about = json.loads(metadata.read_bytes()) if metadata.exists() else dict(file.attrs)
        space = json.loads(about.get("observation_space", "{}"))
        leaves = dict(minari_leaves(space or {"type": "Box"}, "observations"))
        # By the names that an environment gives them. Minari's for a Tuple are _index_0 on.
        named = {re.sub(r"/_index_(\d+)(?=/|$)", r"/\1", x): x for x in leaves}
        places = {name.partition("/")[2] or "obs": x for name, x in named.items()}
        if keys := self.keys_in(places):
            places = {name: entry(places, key, path) for name, key in keys.items()}
        for name in numbered(file, "episode", str(path)):
            where = f"{path}: {name}"
            parts = {
                k: self.minari_part(file[name], x, leaves[x], where) for k, x in places.items()
            }
            episodes.append((where, parts, self.table(file[name], "actions", where)))
        return with_minari_specs(joined(episodes), about)

    def minari_part(self, episode: Any, key: str, space: Any, where: str) -> np.ndarray | Camera:
        """Without the episode's last observation, which follows its last action."""
        shape = tuple(space.get("shape", ()))
        is_large = math.prod(shape) >= spaces.MOST_FLAT_PIXELS  # a smaller one may be a board
        if not (space.get("dtype") == "uint8" and is_large and is_picture(shape, np.uint8)):
            rows = self.table(episode, key, where, most_axes=8)[:-1]
            return self.encoded(rows, space, f"{where}/{key}")
        array = entry(episode, key, where)
        self.check_stored(array, f"{where}/{key}")
        frames = (array[row] for row in range(len(array) - 1))
        # Minari may store each as a JPEG file.
        return camera_of(frames if array.ndim > 2 else map(decoded, frames), len(array) - 1)

    def encoded(self, rows: np.ndarray, space: dict[str, Any], where: str) -> np.ndarray:
        """One-hot, if that space of Minari's is discrete."""
        if space["type"] not in ("Discrete", "MultiDiscrete"):
            return rows
        counts, starts = np.ravel(space.get("nvec") or space["n"]), np.ravel(space["start"])
        legal = ((rows % 1 == 0) & (starts <= rows) & (rows < starts + counts)).all(axis=1)
        require(legal.all(), f"{where} is none of its choices in row {legal.argmin()}.")
        self.check_room(size := len(rows) * sum(counts.tolist()), f"{where} as one-hot")
        self.numbers += size
        return spaces.one_hot(rows.astype(np.int64), counts, starts)

    def npz(self, normalization: str | None) -> Demos:
        path = self.path
        require(not self.obs_keys, f"--obs-keys is for HDF5 and zarr, and {path} is an npz.")
        with np.load(path) as file:  # refuses pickles
            lengths = self.table(file, "traj_lengths", path, most_axes=1)[:, 0]
            obs, actions = self.table(file, "states", path), self.table(file, "actions", path)
            about = self.array(file, "env_args", path).item() if "env_args" in file else None
            has_ranges = "obs_min" in file
        require(
            len(obs) == len(actions) and are_lengths(lengths, len(obs)),
            f"{path}: states has {len(obs)} rows and actions {len(actions)}, while traj_lengths "
            f"adds up to {lengths.sum():.0f}. They must agree, in whole numbers of at least 1.",
        )
        if normalization == "none":
            require(not has_ranges, f"{path} is scaled and holds its ranges. Drop --normalization.")
        else:
            usual = path if has_ranges else path.with_name("normalization.npz")
            source = Path(normalization or usual)
            say(f"{path}: unscaling by the ranges in {source}")
            obs = self.unscaled(obs, "obs", source)
            actions = self.unscaled(actions, "action", source)
        demos = Demos(obs, actions, lengths.astype(np.int64))
        demos.interface.observation = {"obs": obs.shape[1]}
        return with_env_args(demos, about)

    def unscaled(self, x: np.ndarray, name: str, source: Path) -> np.ndarray:
        require(
            zipfile.is_zipfile(source),
            f"{self.path} needs the ranges that it was scaled by, and {source} is no npz file.\n"
            "Name it with --normalization, or pass --normalization none for unscaled data.",
        )
        with np.load(source) as file:
            ends = {k: self.table(file, k, source, 1)[:, 0] for k in (f"{name}_min", f"{name}_max")}
        for key, end in ends.items():
            require(len(end) == len(x.T), f"{source}: {key} has {len(end)} values, not {len(x.T)}.")
        require(
            np.abs(x).max() < SCALED_LIMIT,
            f"{self.path} has {name} values of {np.abs(x).max():.3g}, so it was not scaled to "
            f"[-1, 1] by {source}.\nFor unscaled data, pass --normalization none.",
        )
        low, high = ends.values()
        require((low <= high).all(), f"{source}: {name}_min exceeds {name}_max.")
        return low + (x + 1) / 2 * (high - low + RANGE_PADDING)


def entry(group: Any, key: str, where: object) -> Any:
    if hasattr(group, "keys") and key in group:
        return group[key]
    names = list(group)[:12] if hasattr(group, "keys") else []
    raise UserError(f"{where} has no {key!r}. It has: {', '.join(names) or 'nothing'}.")


def are_lengths(lengths: np.ndarray, rows: int) -> bool:
    return bool((lengths >= 1).all() and (lengths % 1 == 0).all() and lengths.sum() == rows)


def numbered(names: Iterable[Any], prefix: str, where: str) -> list[str]:
    found = [name for name in map(str, names) if re.fullmatch(rf"{prefix}_\d+", name)]
    require(found, f"{where} has no episodes named {prefix}_0, {prefix}_1 and so on.")
    return sorted(found, key=lambda name: int(name.rpartition("_")[2]))


def joined(episodes: list[tuple[str, Parts, np.ndarray]]) -> Demos:
    """From each episode's place in the file, the parts of its observations, and its actions."""
    _, first_parts, first_actions = episodes[0]
    sizes = {key: x.shape[1:] for key, x in (first_parts | {"actions": first_actions}).items()}
    for where, parts, actions in episodes:
        for key, x in (parts | {"actions": actions}).items():
            shape = len(actions), *sizes[key]
            require(x.shape == shape, f"{where} has {key} of shape {x.shape}, not {shape}.")
    say(f"The observation is {', '.join(first_parts)}")
    actions = np.vstack([actions for *_, actions in episodes])
    lengths = np.array([len(actions) for *_, actions in episodes])
    demos, columns = Demos(np.zeros(0), actions, lengths), [np.zeros((len(actions), 0))]
    for key, first in first_parts.items():
        each: Any = [parts[key] for _, parts, _ in episodes]
        if isinstance(first, Camera):
            blocks = itertools.chain(*(x.blocks for x in each))
            demos.cameras[key] = Camera((len(actions), *sizes[key]), blocks)
            demos.interface.cameras[key] = list(sizes[key])
        else:
            columns.append(np.vstack(each))
            demos.interface.observation[key] = sizes[key][0]
    return replace(demos, obs=np.hstack(columns))


# ---- Images ----


def is_picture(shape: Sequence[int], dtype: Any) -> bool:
    """Of one step's array. With two axes it is grey, if it is bytes and larger than a board."""
    is_large = dtype == np.uint8 and math.prod(shape) >= spaces.MOST_FLAT_PIXELS
    return len(shape) == 3 or (len(shape) in (2, 4) and is_large)


def holds_images(array: Any) -> bool:
    return hasattr(array, "dtype") and is_picture((array.shape or ())[1:], array.dtype)


def in_blocks(array: Any, rows: int) -> Iterator[np.ndarray]:
    """Diffusion Policy stores bytes as floats."""
    for start in range(0, array.shape[0], rows):
        block = array[start : start + rows]
        with np.errstate(invalid="ignore"):
            pixels = block.astype(np.uint8, copy=False)
        require(
            pixels is block or (pixels == block).all(),
            f"The images in {array.name} are not whole numbers from 0 to 255. Store them as uint8.",
        )
        yield pixels


def decoded(content: Any) -> np.ndarray:
    image = Image.open(io.BytesIO(content), formats=["PNG", "JPEG"])
    require(image.mode in ("L", "RGB", "RGBA"), f"An image is {image.mode}, not grey or RGB bytes.")
    return np.array(image)


def camera_of(frames: Iterator[np.ndarray], steps: int) -> Camera:
    first = next(frames, np.zeros(0))
    return Camera((int(steps), *first.shape), (x[None] for x in itertools.chain([first], frames)))


# ---- Archives ----


def zarr_root(path: Path) -> str | None:
    """Where the top group lies in a folder or a zip file, which may hold the folder itself."""
    if not zipfile.is_zipfile(path):
        return "" if any((path / mark).exists() for mark in ZARR_MARKS) else None
    with zipfile.ZipFile(path) as archive:
        groups = {x.parent for x in map(PurePosixPath, archive.namelist()) if x.name in ZARR_MARKS}
    roots = sorted("/".join(x.parts) for x in groups if groups.isdisjoint(x.parents))
    require(len(roots) < 2, f"{path} holds several zarrs: {', '.join(roots[:12])}. Unpack one.")
    return next(iter(roots), None)


# ---- What a file says of its environment ----


def with_env_args(demos: Demos, text: Any) -> Demos:
    """robomimic's `env_args`, to which our own recordings add their interface."""
    about = json.loads(text or "{}")
    kind = about.get("type", about.get("env_type"))
    own = Interface.stored(about.get("interface", {}))
    if sum(own.observation.values()) == demos.obs.shape[1] and not demos.cameras:
        demos.interface = replace(own, action_range=None)
    if kind == ROBOSUITE_TYPE:  # only files from before 1.5 can lack a version
        minor = ".".join((about.get("env_version") or "1.4").split(".")[:2])
        demos.interface.version = f"robosuite {minor}"
    if kind == GYM_TYPE:
        demos.env, demos.env_kwargs = about.get("env_name"), dict(about.get("env_kwargs") or {})
    return demos


def with_minari_specs(demos: Demos, about: dict[str, Any]) -> Demos:
    names = ("env_spec", "eval_env_spec", "action_space")
    spec, scored, acted = (json.loads(about.get(name) or "{}") for name in names)
    scored = scored or spec  # the mazes were collected in one endless episode
    demos.env, demos.env_kwargs = scored.get("id"), dict(scored.get("kwargs") or {})
    demos.interface.time_limit = int(scored.get("max_episode_steps") or 0)
    if "low" in acted:
        demos.interface.actions = ActionMap(np.array(acted["low"]), np.array(acted["high"])).units()
    elif acted:
        require(acted["type"] == "Discrete", f"{acted['type']} actions cannot be cloned.")
        demos.interface.actions = ActionMap(choices=acted["n"], start=acted["start"]).units()
    if "additional_wrappers" in spec:
        demos.interface.wrappers = []
        for wrapper in spec["additional_wrappers"]:
            text = spaces.wrapper_text(wrapper["name"], wrapper["entry_point"], wrapper["kwargs"])
            if wrapper["name"] not in spaces.IDLE_WRAPPERS:
                demos.interface.wrappers.append(text)
            if re.match(r"gymnasium\.wrappers\.\w+_reward:", wrapper["entry_point"]):
                demos.interface.reward_wrappers.append(text)
    return demos


def minari_leaves(space: dict[str, Any], place: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The parts of Minari's JSON for a space, by their place in an episode. Text is left out."""
    inner = space.get("subspaces", {})
    if space["type"] == "Tuple":
        inner = {f"_index_{i}": part for i, part in enumerate(inner)}
    elif space["type"] not in ("Dict", "Text"):
        yield place, space
    for key, part in inner.items():
        yield from minari_leaves(part, f"{place}/{key}")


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
    text = json.dumps(without_secrets(about) | {"interface": vars(demos.interface)})
    write = write_npz if path.suffix.lower() == ".npz" else write_hdf5
    with atomic_write(path) as file:
        write(file, demos, rewards, terminated, text)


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
