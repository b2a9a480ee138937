"""Writing checkpoint.pt, so that a crash never leaves half a file, and what is written loads."""

import copy
import os
import shutil
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import torch

from shared.errors import UserError, writing

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.pt"
NUMPY = "numpy as tensor"  # the key under which an array is stored
PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def storable(state: Any, clone: bool) -> Any:
    """A copy of `state` that loads with weights_only=True. It shares its tensors unless `clone`."""
    kind = type(state)
    if kind in PLAIN:
        return state
    if isinstance(state, torch.Tensor):
        return state.detach().clone() if clone else state
    if kind in (list, tuple, set):
        return kind([x if type(x) in PLAIN else storable(x, clone) for x in state])
    if kind in (dict, OrderedDict, Counter) and PLAIN.issuperset(map(type, flat_keys(state))):
        result = copy.copy(state)  # keeps what a module notes on its state_dict
        for key, value in state.items():
            result[key] = storable(value, clone)
        return result
    if isinstance(state, np.ndarray | np.generic) and state.dtype.kind in "biufc":
        return {NUMPY: torch.from_numpy(np.array(state)), "array": isinstance(state, np.ndarray)}
    raise UserError(
        f"A checkpoint cannot hold this {kind.__name__}: {state!r:.80}\n"
        "A state_dict may have tensors, numeric arrays, numbers and text, in lists and dicts."
    )


def flat_keys(state: dict) -> list[Any]:
    return [x for key in state for x in (key if type(key) is tuple else [key])]


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """The file appears under its name only once it is whole and on disk."""
    draft = path.with_name(path.name + ".tmp")
    try:
        with writing(path, Exception):  # torch.save reports a full disk as RuntimeError
            with draft.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a draft folder, which replaces `path` once it is whole."""
    draft = path.with_name(path.name + ".tmp")
    try:
        with writing(path, Exception):  # safetensors and tokenizers have errors of their own
            yield draft
            shutil.rmtree(path, ignore_errors=True)
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_checkpoint(folder: Path, checkpoint: dict[str, Any], name: str = CHECKPOINT) -> None:
    with atomic_write(folder / name) as file:
        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)
    for shards in folder.glob("shards-" + "[0-9a-f]" * 8) if name == CHECKPOINT else ():
        if shards.name != checkpoint.get("shards"):  # those of the checkpoint before
            shutil.rmtree(shards)
