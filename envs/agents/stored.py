"""Corpora too large for each process to hold: read row by row once, then shared from the disk."""

import gzip
import hashlib
import json
import mmap
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from envs.agents.data import cache_folder
from shared.errors import UserError, describe, import_extra
from shared.text_envs.tables import Row, read_rows

LARGE = 2**25  # bytes, from which a file is streamed, and what is made from it is kept on disk


def is_large(file: str | None) -> bool:
    return bool(file) and os.path.isfile(str(file)) and os.path.getsize(str(file)) >= LARGE


def stream_rows(file: str, expected: tuple[str, ...]) -> Iterator[Row]:
    """As read_rows, but a large JSON or JSON Lines file, gzipped or not, is never held whole."""
    if not (is_large(file) and {".json", ".jsonl"} & set(Path(file.lower()).suffixes)):
        yield from read_rows(file, expected)
        return
    ijson = import_extra("ijson", "search")
    try:
        with gzip.open(file) if file.lower().endswith(".gz") else open(file, "rb") as source:
            start = source.read(4096)
            source.seek(skipped := len(start) - len(start.lstrip(b"\xef\xbb\xbf \r\n\t")))
            where = "item" if start[skipped:].startswith(b"[") else ""
            records = ijson.items(source, where, multiple_values=True, use_float=True)
            for number, record in enumerate(tqdm(records, f"Reading {file}", delay=1), 1):
                yield Row(record, f"{file}, row {number}")
    except (OSError, EOFError, TypeError, ValueError, ijson.JSONError) as error:
        raise UserError(f"Cannot read {file} ({describe(error)[:200]}).") from error


def built_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """Other processes wait for the first, and the folder appears only when it is whole."""
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            draft = folder.with_suffix(".tmp")
            draft.mkdir(exist_ok=True)
            build(draft)
            draft.rename(folder)
    return folder


class Stored(Sequence):
    """A list of JSON values in the cache folder, made again if one of `files` changes."""

    def __init__(
        self, files: list[str], values: Callable[[], Iterable], revive: Callable = lambda x: x
    ) -> None:
        def write(draft: Path) -> None:
            ends = array("q", [0])
            with (draft / "values").open("wb") as file:
                for value in values():
                    ends.append(ends[-1] + file.write(json.dumps(value).encode()))
                file.write(b"\n")  # an empty file cannot be mapped
            np.save(draft / "ends.npy", ends)

        stamps = [(os.path.abspath(x), os.stat(x).st_size, os.stat(x).st_mtime_ns) for x in files]
        name = f"rows-{hashlib.sha256(ascii(stamps).encode()).hexdigest()[:24]}"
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
