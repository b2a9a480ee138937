"""Messages as bytes: msgpack maps, with NumPy arrays written as PlugRL writes them. No pickle."""

import math
import re
from typing import Any

import msgpack
import numpy as np

MAX_BYTES = 64 * 2**20  # of one message
MAX_ITEMS = 2**16  # values in one message's maps and lists: a byte of these can cost a hundred
TYPE_STRING = re.compile(r"[<>|=](b1|[iu][1248]|f[248]|U[0-9]{1,7})")
KINDS = {"b": "boolean", "iu": "integer", "u": "uint8", "f": "float", "fiu": "numeric"}


class BadMessage(Exception):
    """The other side broke the protocol. That ends its connection and nothing else."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise BadMessage(complaint)


def encode(value: Any) -> dict[bytes, Any]:
    if not isinstance(value, np.ndarray | np.generic) or not TYPE_STRING.fullmatch(value.dtype.str):
        raise TypeError(f"{value!r:.60} cannot be sent")
    dtype = value.dtype.str
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": dtype}
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": dtype, b"shape": value.shape}


def pack(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=encode, unicode_errors="replace")


def decode(entries: dict[Any, Any]) -> Any:
    """The array or scalar that a map stands for, or else the map itself."""
    if b"__ndarray__" not in entries and b"__npgeneric__" not in entries:
        return entries
    name, data, shape = (entries.get(key) for key in (b"dtype", b"data", b"shape"))
    if not (isinstance(name, str) and TYPE_STRING.fullmatch(name)):
        raise BadMessage(f"the array type {name!r:.20} is not allowed")
    if b"__ndarray__" not in entries:
        expect(isinstance(data, int | float | str), "a scalar holds no plain value")
        return data
    if not (isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape)):
        raise BadMessage("an array's shape is not a list of sizes")
    expect(len(shape) <= 8, "an array has more than 8 axes")
    dtype, size = np.dtype(name), math.prod(shape)
    if not (isinstance(data, bytes) and len(data) == size * dtype.itemsize):
        raise BadMessage(f"an array's data is not the length that {name} {shape} takes")
    if dtype.kind == "U":
        expect(size <= MAX_ITEMS, "a text array is too long")
        data.decode("utf-32-be" if name[0] == ">" else "utf-32-le")  # NumPy would not check
        if not data:
            return np.zeros(shape, "U1")
    if dtype.kind == "b":
        expect(not data.translate(None, b"\0\1"), "a boolean is neither 0 nor 1")
    # astype copies, which makes the array writable, as torch wants it.
    return np.frombuffer(data, dtype).astype(dtype.newbyteorder("=")).reshape(shape)


def unpack(frame: bytes | str) -> dict[str, Any]:
    """Raises BadMessage, and nothing else, whatever `frame` holds."""
    expect(isinstance(frame, bytes), "a text frame arrived, and only binary ones are allowed")
    items = 0

    def counted(container: Any) -> Any:
        nonlocal items
        items += len(container) + 1
        expect(items <= MAX_ITEMS, "a message holds too many values outside arrays")
        return decode(container) if isinstance(container, dict) else container

    def refuse(*_: object) -> None:
        raise BadMessage("msgpack extension types are not allowed")

    hooks = {"object_hook": counted, "list_hook": counted, "ext_hook": refuse}
    limits = {"max_array_len": MAX_ITEMS, "max_map_len": MAX_ITEMS, "max_ext_len": 0}
    try:
        message = msgpack.unpackb(frame, **hooks, **limits)
    except (ValueError, TypeError, OverflowError) as error:
        raise BadMessage(f"unreadable message ({type(error).__name__})") from error
    expect(isinstance(message, dict), "a message is not a map")
    return message


def field(entries: dict[str, Any], key: str, kind: Any) -> Any:
    """`entries[key]`, which must be an instance of `kind`."""
    if key not in entries:
        raise BadMessage(f"{key!r:.40} is missing")
    if not isinstance(entries[key], kind):
        raise BadMessage(f"{key!r:.40} has the wrong type, {type(entries[key]).__name__}")
    return entries[key]


def array(entries: dict[str, Any], key: str, kinds: str, *shape: int | None) -> np.ndarray:
    """`entries[key]`, checked. `kinds` is a key of KINDS, and None in `shape` is any size."""
    values = field(entries, key, np.ndarray)
    if values.dtype.kind not in kinds or (kinds == "u" and values.itemsize > 1):
        raise BadMessage(f"{key!r:.40} must be {KINDS[kinds]}, not {values.dtype}")
    if values.shape != shape and not (
        values.ndim == len(shape)
        and all(size in (None, found) for size, found in zip(shape, values.shape, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise BadMessage(f"{key!r:.40} has shape {list(values.shape)}, not [{wanted}]")
    # The comparison is false for NaN, and for what float32 would turn into infinity.
    if values.dtype.kind == "f" and not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise BadMessage(f"{key!r:.40} holds a NaN or an infinity")
    return values
