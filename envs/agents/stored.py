"""Corpora too large for each process to hold: read row by row once, then shared from the disk."""

import hashlib
import json
import mmap
import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from envs.agents.data import cache_folder, stamps
from shared.text_envs.tables import Row, read_rows, stream_rows

LARGE = 2**25  # bytes, from which a file is streamed, and what is made from it is kept on disk


def is_large(file: str | None) -> bool:
    return bool(file) and os.path.isfile(str(file)) and os.path.getsize(str(file)) >= LARGE


def corpus_rows(file: str, expected: tuple[str, ...], encoding: str | None) -> Iterable[Row]:
    """As read_rows, but a large JSON or JSON Lines file in UTF-8 is never held whole."""
    streams = is_large(file) and {".json", ".jsonl"} & set(Path(file.lower()).suffixes)
    return stream_rows(file) if streams and not encoding else read_rows(file, expected, encoding)


def built_once(path: Path, build: Callable[[Path], object]) -> Path:
    """Other processes wait for the first, and the file or folder appears only when it is whole."""
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            build(draft := path.with_suffix(".tmp"))
            draft.rename(path)
    return path


class Stored(Sequence):
    """A list of JSON values in the cache folder, made again if its `sources` change."""

    def __init__(self, sources: list, values: Iterable, revive: Callable = lambda x: x) -> None:
        """`values` should be lazy, since it is not read if the cache has them."""

        def write(draft: Path) -> None:
            draft.mkdir(exist_ok=True)
            ends = array("q", [0])
            with (draft / "values").open("wb") as file:
                for value in values:
                    ends.append(ends[-1] + file.write(json.dumps(value).encode()))
                file.write(b"\n")  # an empty file cannot be mapped
            np.save(draft / "ends.npy", ends)

        name = f"rows-{hashlib.sha256(ascii(stamps(sources)).encode()).hexdigest()[:24]}"
        self.folder, self.revive = built_once(cache_folder() / name, write), revive
        self.ends = np.load(self.folder / "ends.npy", mmap_mode="r")
        with (self.folder / "values").open("rb") as file:
            self.bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return [self[i] for i in place]
        return self.revive(json.loads(self.bytes[self.ends[place] : self.ends[place + 1]]))
