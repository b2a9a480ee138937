"""LeRobot's data sets, versions 2 and 3: Parquet tables, with MP4 files for the cameras."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shared.errors import UserError, describe, import_extra, require
from shared.formats.video import frames_at
from shared.storage.files import read_json

INFO = "meta/info.json"
VERSIONS = ("v2.0", "v2.1", "v3.0")
TOLERANCE = 0.25  # of the time between two frames
# The observations that LeRobot's policies take, and its names for them in an environment.
STATES = {"observation.state": "agent_pos", "observation.environment_state": "environment_state"}


def is_hub_name(name: str) -> bool:
    """owner/name, unless it looks like a mistyped path."""
    is_file = re.search(r"(?i)\.(hdf5|h5|npz|zip|zarr)$", name) or Path(name).parent.is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not is_file


def download(name: str) -> Path:
    """The description comes first, so that another kind of data set is refused at once."""
    fetch = import_extra("huggingface_hub", "lerobot").snapshot_download
    try:
        folder = Path(fetch(name, repo_type="dataset", allow_patterns=[INFO]))
        if (folder / INFO).exists():
            wanted = ["meta/*", "data/*", "videos/*"]
            return Path(fetch(name, repo_type="dataset", allow_patterns=wanted))
        why = f"it has no {INFO}"
    except Exception as error:  # the Hub's client has many kinds, and so has the network under it
        why = describe(error)[:300]
    raise UserError(f"--demos {name} is no file here, and no LeRobot data set on the Hub ({why}).")


class DataSet:
    """Every row is checked to be where the list of episodes puts it."""

    def __init__(self, folder: Path) -> None:
        self.arrow, self.parquet, lines = (
            import_extra(f"pyarrow{part}", "lerobot") for part in ("", ".parquet", ".json")
        )
        self.folder, self.info = folder, read_json(folder / INFO)
        version, self.features = self.info.get("codebase_version"), self.info["features"]
        known = f"Those that can be read are {', '.join(VERSIONS)}."
        require(version in VERSIONS, f"{folder} has LeRobot's format {version!s:.20}. {known}")
        self.paths, self.is_v3 = sorted(folder.glob("data/*/*.parquet")), version == "v3.0"
        require(self.paths, f"{folder} has no Parquet files under data/.")
        if self.is_v3:
            lists = map(self.parquet.read_table, sorted(folder.glob("meta/episodes/*/*.parquet")))
        else:
            lists = map(lines.read_json, [folder / "meta/episodes.jsonl"])
        self.episodes = [row for table in lists for row in table.to_pylist()]
        self.episodes.sort(key=lambda episode: episode["episode_index"])
        self.lengths = np.array([episode["length"] for episode in self.episodes], np.int64)
        self.check_rows()

    def check_rows(self) -> None:
        episode, frame = (self.column(key)[:, 0] for key in ("episode_index", "frame_index"))
        listed = f"{self.folder} lists {self.lengths.sum():,} steps, and its tables have"
        require(
            self.lengths.sum() == len(frame) and self.lengths.all(),
            f"{listed} {len(frame):,}.\nA file is missing, or the recording was not finalised.",
        )
        wrong = episode != np.repeat([x["episode_index"] for x in self.episodes], self.lengths)
        wrong |= frame != np.concatenate([np.arange(length) for length in self.lengths])
        require(not wrong.any(), f"{self.folder}: row {wrong.argmax():,} is out of its order.")

    def usual_keys(self, env_keys: Sequence[str]) -> dict[str, str]:
        """The states and every camera, each by a short name such as state or wrist."""
        keys = {}
        for key, feature in self.features.items():
            if key in STATES or feature["dtype"] in ("video", "image"):
                short = re.sub(r"^observation\.(images\.)?", "", key)
                keys[STATES[key] if STATES.get(key) in env_keys else short] = key
        return keys

    def numbers(self, key: str) -> int:
        return int(self.lengths.sum()) * math.prod(self.features[key]["shape"])

    def batches(self, key: str, rows: int) -> Iterator[Any]:
        for path in self.paths:
            with self.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                require(key in file.schema_arrow.names, f"{path} has no column {key!r}.")
                yield from (batch[key] for batch in file.iter_batches(rows, columns=[key]))

    def column(self, key: str) -> np.ndarray:
        """[steps, values]"""
        blocks = []
        for values in self.batches(key, 2**16):
            rows, values = len(values), getattr(values, "storage", values)
            while hasattr(values, "value_lengths"):  # a list, maybe of lists
                sizes = values.value_lengths().unique()
                require(len(sizes) == 1, f"{self.folder}: the rows of {key} differ in length.")
                values = values.flatten()
            blocks.append(values.to_numpy(zero_copy_only=False).reshape(rows, -1))
        return np.vstack(blocks)

    def files(self, key: str) -> Iterator[bytes]:
        """Of a camera whose images lie in the tables, each as a PNG or JPEG file."""
        for images in self.batches(key, 64):
            yield from images.field("bytes").to_pylist()

    def frames(self, key: str) -> Iterator[np.ndarray]:
        """Of a camera in video files. The files and the times are checked before any is decoded."""
        period, places = 1 / self.info["fps"], []
        stamps = np.split(self.column("timestamp")[:, 0].astype(float), self.lengths.cumsum()[:-1])
        for episode, times in zip(self.episodes, stamps, strict=True):
            where = f"{self.folder}: episode {episode['episode_index']}"
            is_even = (abs(np.diff(times) - period) <= TOLERANCE * period).all()
            require(is_even, f"{where} has timestamps that are not 1 / fps apart.")
            if self.is_v3:  # a file holds several episodes
                start, stop = (episode[f"videos/{key}/{end}_timestamp"] for end in ("from", "to"))
                times = start + times
                require(times[-1] < stop - TOLERANCE * period, f"{where} outlasts its video {key}.")
            places.append((self.video_of(episode, key), times))
        for path, times in places:
            yield from frames_at(path, times, TOLERANCE * period)

    def video_of(self, episode: dict[str, Any], key: str) -> Path:
        if self.is_v3:
            names = {x: episode[f"videos/{key}/{x}"] for x in ("chunk_index", "file_index")}
        else:
            names = {"episode_index": episode["episode_index"]}
            names["episode_chunk"] = names["episode_index"] // self.info["chunks_size"]
        pattern = self.info["video_path"]
        is_plain = re.fullmatch(r"([^{}]|\{\w+(:0\dd)?\})*", pattern)  # format() can do much more
        name = Path(pattern.format(video_key=key, **names) if is_plain else "..")
        is_inside = not name.is_absolute() and ".." not in name.parts
        require(is_inside, f"{self.folder / INFO}: video_path must name files inside the data set.")
        require((self.folder / name).is_file(), f"{self.folder} lacks its video {name}.")
        return self.folder / name
