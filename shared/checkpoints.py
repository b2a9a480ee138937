"""Writing checkpoint.pt, so that a crash never leaves half a file, and what is written loads."""

import copy
import shutil
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from shared.errors import UserError
from shared.storage.files import atomic_write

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


def write_checkpoint(folder: Path, checkpoint: dict[str, Any], name: str = CHECKPOINT) -> None:
    with atomic_write(folder / name) as file:
        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)
    for shards in folder.glob("shards-" + "[0-9a-f]" * 8) if name == CHECKPOINT else ():
        if shards.name != checkpoint.get("shards"):  # those of the checkpoint before
            shutil.rmtree(shards)
