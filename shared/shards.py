"""Checkpoints too large for one rank: each writes its own shards, to a folder beside checkpoint.pt.

That file holds the rest of the state, with a placeholder for each sharded tensor. Any number of
ranks can read the folder back, since torch.distributed.checkpoint cuts the tensors anew.
"""

import functools
import itertools
import shutil
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from shared import ranks
from shared.errors import UserError, describe

PLACEHOLDER = "in the shards as"


def replaced(state: Any, replace: Callable[[Any], Any]) -> Any:
    state = replace(state)
    return {key: replaced(x, replace) for key, x in state.items()} if type(state) is dict else state


def write_shards(folder: Path, state: dict[str, Any]) -> dict[str, Any]:
    """All ranks call this. Returns the checkpoint's `state`, and its `shards` if there are any."""
    sharded: dict[str, Tensor] = {}
    numbers = map(str, itertools.count())

    def set_aside(value: Any) -> Any:
        if not hasattr(value, "device_mesh"):
            return value
        sharded[key := next(numbers)] = value
        return {PLACEHOLDER: key}

    rest = replaced(dict(sorted(state.items())), set_aside)
    if not sharded:
        return {"state": state}
    # A new folder each time, so that the last checkpoint stays whole until this one is.
    name = ranks.gather(f"shards-{uuid.uuid4().hex[:8]}")[0]
    try:
        dcp.save(sharded, checkpoint_id=folder / name)
    except CheckpointException as error:
        shutil.rmtree(folder / name, ignore_errors=True)
        raise UserError(
            f"Cannot write {folder / name} ({cause(error)}). Is the disk full?"
        ) from None
    return {"state": rest, "shards": name}


def cause(error: CheckpointException) -> str:
    return describe(next(iter(error.failures.values()))[0])[:200]


def read_into(reader: Any, key: str, like: Tensor) -> Tensor:
    """The saved tensor, or this rank's shard of it if `like` is sharded."""
    target = {key: torch.empty_like(like)}
    try:
        with warnings.catch_warnings(action="ignore"):  # that it reads without the other ranks
            dcp.load(target, storage_reader=reader, no_dist=True)
    except CheckpointException as error:
        raise UserError(f"{reader.path} is missing or damaged ({cause(error)}).") from None
    return target[key]


def with_readers(state: Any, folder: Path) -> Any:
    """Each placeholder becomes a function, which reads its tensor given one of that shape."""
    reader: Any = dcp.FileSystemReader(folder)
    reader.read_metadata = functools.cache(reader.read_metadata)

    def lazily(value: Any) -> Any:
        is_placeholder = type(value) is dict and PLACEHOLDER in value
        return functools.partial(read_into, reader, value[PLACEHOLDER]) if is_placeholder else value

    return replaced(state, lazily)
