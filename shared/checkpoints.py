"""Writing and reading checkpoint.pt, so that a crash never leaves half a file."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Protocol

import torch

from shared.errors import UserError, describe, require

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.pt"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """The file appears under its name only once it is whole and on disk."""
    draft = path.with_name(path.name + ".tmp")
    try:
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError
        raise UserError(f"Cannot write {path} ({describe(error)}). Is the disk full?") from error
    finally:
        draft.unlink(missing_ok=True)


def is_finite(state: Any) -> bool:
    if isinstance(state, dict):
        return all(map(is_finite, state.values()))
    return not torch.is_tensor(state) or bool(state.isfinite().all())


def save_checkpoint(folder: Path, checkpoint: dict[str, Any]) -> None:
    require(is_finite(checkpoint), "Training diverged: the weights hold NaN. Try a lower --lr.")
    with atomic_write(folder / CHECKPOINT) as file:
        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)


def load_checkpoint(folder: Path, run_id: str) -> dict[str, Any]:
    path = folder / CHECKPOINT
    remedy = "Restore it from a copy, or start a new run."
    require(path.is_file(), f"The checkpoint {path} is missing. {remedy}")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load would not notice a flipped bit
            if archive.testzip():
                raise zipfile.BadZipFile("wrong checksum")
        large = path.stat().st_size > 2**30
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=large)
    except Exception as error:  # what a broken file raises depends on where it is broken
        raise UserError(
            f"{path} is damaged or not a plainrl checkpoint ({type(error).__name__}). {remedy}"
        ) from error
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    require(isinstance(version, int), f"{path} is not a plainrl checkpoint. {remedy}")
    require(
        version == FORMAT_VERSION,
        f"{path} has format version {version}; this plainrl reads {FORMAT_VERSION}. Upgrade it.",
    )
    require(
        checkpoint.get("run_id") == run_id,
        f"{path} is a checkpoint of another run than the config.json beside it. {remedy}",
    )
    return checkpoint


def restore(checkpoint: dict[str, Any], parts: dict[str, Stateful]) -> None:
    for name, part in parts.items():
        try:
            part.load_state_dict(checkpoint["state"][name])
        except (KeyError, RuntimeError, ValueError) as error:
            raise UserError(
                f"The checkpoint's {name} does not fit this script ({describe(error)[:300]}).\n"
                "Use the script and the environment that wrote it."
            ) from error
