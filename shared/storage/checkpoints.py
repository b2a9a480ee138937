"""checkpoint.pt and best.pt: what they hold, and writing and loading them without running code."""

import copy
import functools
import io
import math
import pickle
import shutil
import uuid
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from shared import ranks
from shared.errors import UserError, describe, require, warn
from shared.storage.files import atomic_write, set_aside
from shared.storage.resuming import CHECKPOINT, open_config

FORMAT_VERSION = 1
BEST = "best.pt"
COPY_LIMIT = 2**22  # parameters; a part with more is too large to copy at every iteration
NUMPY = "numpy as tensor"  # the key under which an array is stored
PLACEHOLDER = "in the shards as"
PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device}
# What a run writes before its first iteration has ended, beside its TensorBoard files.
EARLY_FILES = {".lock", "config.json", CHECKPOINT, "metrics.jsonl", "transcripts.jsonl", "wandb"}
EARLY_FILES |= {"episodes.jsonl", "failed_batch.pt", "sampler_weights"}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def storable(state: Any, clone: bool, part: str) -> Any:
    """A copy of `state` that loads with weights_only=True. It shares its tensors unless `clone`."""
    kind = type(state)
    if kind in PLAIN:
        return state
    if isinstance(state, Tensor):
        return state.detach().clone() if clone else state
    if kind in (list, tuple, set):
        return kind([x if type(x) in PLAIN else storable(x, clone, part) for x in state])
    if kind in (dict, OrderedDict, Counter) and PLAIN.issuperset(map(type, flat_keys(state))):
        result = copy.copy(state)  # keeps what a module notes on its state_dict
        for key, value in state.items():
            result[key] = storable(value, clone, part)
        return result
    if isinstance(state, np.ndarray | np.generic) and state.dtype.kind in "biufc":
        return {NUMPY: torch.from_numpy(np.array(state)), "array": isinstance(state, np.ndarray)}
    raise UserError(
        f"The run's part {part!r} cannot be saved: it has the {kind.__name__} {state!r:.80}\n"
        "A state_dict may have tensors, numeric arrays, numbers and text, in lists and dicts."
    )


def flat_keys(state: dict) -> list[Any]:
    return [x for key in state for x in (key if type(key) is tuple else [key])]


def with_arrays(state: Any) -> Any:
    """Turn back into NumPy arrays what `storable` made tensors of."""
    if type(state) in (list, tuple):
        return type(state)(map(with_arrays, state))
    if isinstance(state, dict):
        if NUMPY in state:
            return state[NUMPY].numpy() if state["array"] else state[NUMPY].numpy()[()]
        for key, value in state.items():
            state[key] = with_arrays(value)
    return state


def write_checkpoint(folder: Path, checkpoint: dict[str, Any], name: str = CHECKPOINT) -> None:
    """Under torchrun, all ranks call this."""
    prefix = "shards-" if name == CHECKPOINT else "best-shards-"
    if ranks.world_size() > 1:
        checkpoint = checkpoint | write_shards(folder, prefix, checkpoint["state"])
    if ranks.rank() > 0:
        return
    with atomic_write(folder / name) as file:
        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)
    for earlier in folder.glob(prefix + "[0-9a-f]" * 8):
        if earlier.name != checkpoint.get("shards"):
            shutil.rmtree(earlier)


def verify(source: Path | IO[bytes]) -> None:
    """torch.save writes checksums, and torch.load does not look at them."""
    with zipfile.ZipFile(source) as archive:
        # It also compresses nothing, so a small file cannot stand for a huge one.
        if any(x.file_size > x.compress_size for x in archive.infolist()) or archive.testzip():
            raise zipfile.BadZipFile("wrong checksum or size")


def load_checkpoint(folder: Path, run_id: str, name: str = CHECKPOINT) -> dict[str, Any]:
    path = folder / name
    remedy = "Restore it from a copy, or start a new run."
    require(path.is_file(), f"The checkpoint {path} is missing. {remedy}")
    try:
        verify(path)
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
    if "shards" in checkpoint:
        place = folder / checkpoint["shards"]
        checkpoint["state"] = with_readers(checkpoint["state"], place)
    return checkpoint


def best_score(folder: Path, run_id: str, scored_on: Any = None) -> float:
    """The score to beat. `scored_on` are the settings under which two scores compare."""
    if not (path := folder / BEST).exists():
        return -math.inf
    try:
        best = load_checkpoint(folder, run_id, BEST)
        if best.get("scored_on", scored_on) == scored_on:
            return best["score"]
        why, aside = "was scored under other settings", "best.earlier.pt"
    except (UserError, KeyError):  # a copy of checkpoint.pt has no score
        why, aside = "is damaged or another run's", "best.damaged.pt"
    warn(f"{path} {why}. It is now {set_aside(path, aside)}, and the best starts afresh.")
    return -math.inf


def restore(checkpoint: dict[str, Any], parts: Mapping[str, Stateful]) -> None:
    for name, part in parts.items():
        if name not in checkpoint["state"] and part.state_dict() == {}:  # a new part, switched off
            continue
        try:
            part.load_state_dict(with_arrays(checkpoint["state"][name]))
        except (KeyError, RuntimeError, ValueError) as error:
            raise UserError(
                f"The checkpoint's {name} does not fit this script ({describe(error)[:300]}).\n"
                "Use the script and the environment that wrote it."
            ) from error


def is_unused(folder: Path) -> bool:
    """Whether it holds nothing, or only a run that ended before its first iteration did."""
    names = {path.name for path in folder.glob("*")} - {"config.json.tmp", f"{CHECKPOINT}.tmp"}
    if names <= {".lock"}:
        return True
    others = [name for name in names - EARLY_FILES if not name.startswith("events.out.tfevents.")]
    if others or any(log.stat().st_size for log in folder.glob("*.jsonl")):
        return False
    try:
        run_id = open_config(str(folder))["run_id"]
        return CHECKPOINT not in names or load_checkpoint(folder, run_id)["iteration"] == 0
    except UserError:
        return False


def check_unused(folder: Path) -> None:
    require(
        is_unused(folder),
        f"{folder} is not empty. Add --resume to continue it, or choose another --run-dir.",
    )


class Snapshots:
    """The parts' state as each iteration ends, since an error may come in mid-iteration.

    Large weights are not copied: they stand for themselves until an optimiser has `moved` them.
    """

    def __init__(self, parts: Mapping[str, Stateful], sizes: Mapping[str, int]) -> None:
        limit = COPY_LIMIT if ranks.world_size() == 1 else 0  # copying shards means sending them
        self.parts, self.large = parts, sorted(name for name in sizes if sizes[name] > limit)
        self.copies: dict[str, Any] = {}
        self.moved = False

    def present(self, names: Iterable[str], clone: bool = False) -> dict[str, Any]:
        return {name: storable(self.parts[name].state_dict(), clone, name) for name in names}

    def take(self) -> None:
        self.copies = self.present((x for x in self.parts if x not in self.large), clone=True)
        self.moved = False

    def latest(self) -> dict[str, Any] | None:
        return None if self.large and self.moved else self.copies | self.present(self.large)


# ---- Checkpoints too large for one rank ----
#
# Each rank writes its own shards, to a folder beside checkpoint.pt. That file holds the rest of the
# state, with a placeholder for each sharded tensor. The folder is in torch.distributed.checkpoint's
# format. We read it ourselves, since that module's reader runs any code in the index, which is a
# pickle, and looks at no checksum.


def replaced(state: Any, replace: Callable[[Any], Any]) -> Any:
    state = replace(state)
    return {key: replaced(x, replace) for key, x in state.items()} if type(state) is dict else state


def write_shards(folder: Path, prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    """All ranks call this. Returns the checkpoint's `state`, and its `shards` if there are any."""
    sharded: dict[str, Tensor] = {}

    def take_out(value: Any) -> Any:
        if not hasattr(value, "device_mesh"):
            return value
        sharded[key := str(len(sharded))] = value
        return {PLACEHOLDER: key}

    rest = replaced(dict(sorted(state.items())), take_out)
    if not sharded:
        return {"state": state}
    import torch.distributed.checkpoint as dcp

    # A new folder each time, so that the last checkpoint stays whole until this one is.
    path = folder / ranks.gather(prefix + uuid.uuid4().hex[:8])[0]
    try:
        dcp.save(sharded, checkpoint_id=path)
    except dcp.CheckpointException as error:
        shutil.rmtree(path, ignore_errors=True)
        cause = describe(next(iter(error.failures.values()))[0])[:200]
        raise UserError(f"Cannot write {path} ({cause}). Is the disk full?") from None
    return {"state": rest, "shards": path.name}


class Record:
    """Stands in for every class and function that the index names, and only keeps their data."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return Record


class Shards:
    """FSDP cuts a tensor along its first axis. Any number of ranks can read the pieces back."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @functools.cached_property
    def pieces(self) -> dict[str, dict[int, dict[str, Any]]]:
        """Where they are stored: by their tensor's key, and then by their first row."""
        index = IndexReader(io.BytesIO((self.folder / ".metadata").read_bytes())).load()
        pieces: dict[str, dict[int, dict[str, Any]]] = {}
        for piece, place in index.state["storage_data"].items():
            first_row = piece.state["offset"].arguments[0][0]
            pieces.setdefault(piece.state["fqn"], {})[first_row] = place.state
        return pieces

    def load(self, place: dict[str, Any]) -> Tensor:
        with (self.folder / Path(place["relative_path"]).name).open("rb") as file:
            file.seek(place["offset"])
            verify(content := io.BytesIO(file.read(place["length"])))
        content.seek(0)
        return torch.load(content, map_location="cpu", weights_only=True)

    @torch.no_grad()
    def read(self, key: str, like: Any) -> Tensor:
        """The saved tensor, or this rank's shard of it if `like` is sharded."""
        result = torch.empty_like(like)
        own, start = ranks.own_part(result), 0
        if hasattr(like, "device_mesh"):
            start = min(ranks.rank() * math.ceil(len(like) / ranks.world_size()), len(like))
        try:
            firsts = sorted(self.pieces[key])
            first = max(row for row in firsts if row <= start)
            wanted = [row for row in firsts if first <= row < max(start + len(own), first + 1)]
            rows = torch.cat([self.load(self.pieces[key][row]) for row in wanted])
            own.copy_(rows[start - first :][: len(own)].view_as(own))
        except Exception as error:  # what a broken file raises depends on where it is broken
            raise UserError(
                f"{self.folder} is missing or damaged ({describe(error)[:200]}). "
                "Restore it from a copy, or start a new run."
            ) from None
        return result


def with_readers(state: Any, folder: Path) -> Any:
    """Each placeholder becomes a function, which reads its tensor given one of that shape."""
    shards = Shards(folder)

    def lazily(value: Any) -> Any:
        is_placeholder = type(value) is dict and PLACEHOLDER in value
        return functools.partial(shards.read, value[PLACEHOLDER]) if is_placeholder else value

    return replaced(state, lazily)
