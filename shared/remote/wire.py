"""Messages and the WebSocket connections that carry them, for control and text alike.

A message is a msgpack map, with NumPy arrays written as PlugRL writes them. There is no pickle.
A connection is guarded by loopback or a shared key, and by a limit on size.
"""

import hmac
import ipaddress
import logging
import math
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import msgpack
import numpy as np
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect
from websockets.sync.server import ServerConnection, serve

from shared.errors import UserError, describe, require

MAX_BYTES = 64 * 2**20  # of one message
MAX_ITEMS = 2**16  # values in one message's maps and lists: a byte of these can cost a hundred
TYPE_STRING = re.compile(r"[<>|=](b1|[iu][1248]|f[248]|U[0-9]{1,7})")
KINDS = {"b": "boolean", "iu": "integer", "u": "uint8", "f": "float", "fiu": "numeric"}
KINDS |= {"bfiu": "boolean or numeric"}
KEY_VARIABLE = "PLAINRL_KEY"  # not a flag, which ps and config.json would show
QUIET = logging.getLogger("plainrl.sockets")  # we report lost connections ourselves
QUIET.disabled = True
SETTINGS: dict[str, Any] = {"compression": None, "max_size": MAX_BYTES, "logger": QUIET}
# Pings keep routers from forgetting a quiet link. A late answer drops nobody.
SETTINGS |= {"ping_timeout": None, "close_timeout": 2, "max_queue": 4}
OPEN_FILES = 10_240  # macOS can refuse more, whatever its hard limit says


# ---- Messages ----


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


# ---- Connections ----


def shared_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    require(key.isascii() and key.isprintable(), f"{KEY_VARIABLE} must be plain ASCII text.")
    return key


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_address(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit(text if "://" in text else f"ws://{text}")
        if parts.scheme == "ws" and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UserError(f"{text!r} is not an address. Write host:port, such as 127.0.0.1:9000.")


def raise_open_file_limit() -> None:
    """A connection takes four descriptors, and a shell's soft limit is often 256 or 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


class PatientSocket(socket.socket):
    """websockets stops serving for good at an error in accept, as when descriptors run out."""

    def accept(self) -> tuple[socket.socket, Any]:
        while True:
            try:
                return super().accept()
            except OSError:
                if self.fileno() < 0:  # closed, which is how a server is stopped
                    raise
                time.sleep(0.1)  # connections that never shake hands are dropped in 10 s


class Listener:
    """Calls `handler` with each connection that passes the guards, on a thread of its own."""

    def __init__(
        self, handler: Callable[[ServerConnection], None], host: str, port: int, **settings: Any
    ) -> None:
        self.key = shared_key()
        raise_open_file_limit()
        try:
            family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            require(
                self.key or ipaddress.ip_address(place[0]).is_loopback,
                f"Other machines can reach --host {host}, so it needs a shared key.\n"
                f"Set {KEY_VARIABLE} to the same secret on both sides.",
            )
            bound = socket.create_server(place, family=family, backlog=1024)
            listening = PatientSocket(fileno=bound.detach())
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"Cannot listen on {address(host, port)} ({describe(error)}).\n"
                "Choose another --port or --host."
            ) from error
        self.port = listening.getsockname()[1]
        self.address = address(host, self.port)
        self.server = serve(
            handler, sock=listening, process_request=self.guard, **SETTINGS | settings
        )
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def guard(self, connection: ServerConnection, request: Any) -> Any:
        if self.key:
            given = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
            allowed = hmac.compare_digest(given, f"Api-Key {self.key}".encode())
        else:  # a web page can dial loopback too, but its browser then names the page's origin
            ours = {f"http://{host}:{self.port}" for host in ("127.0.0.1", "localhost", "[::1]")}
            allowed = set(request.headers.get_all("Origin")) <= ours
        return None if allowed else connection.respond(HTTPStatus.UNAUTHORIZED, "Wrong key.\n")

    def close(self, code: int = 1001, reason: str = "") -> None:
        """Closes the connections too, and waits for their handlers."""
        self.server.shutdown(code=code, reason=reason)


def dial(
    stack: ExitStack, host: str, port: int, key: str, headers: dict[str, str] | None = None
) -> ClientConnection:
    """A connection that `stack` closes. Raises ConnectionError if nobody answers."""
    headers = {**(headers or {}), **({"Authorization": f"Api-Key {key}"} if key else {})}
    where = address(host, port)
    raise_open_file_limit()
    try:
        opening = connect(f"ws://{where}", additional_headers=headers, proxy=None, **SETTINGS)
        return stack.enter_context(opening)
    except (OSError, EOFError, ValueError, WebSocketException) as error:
        if isinstance(error, InvalidStatus) and error.response.status_code == 401:
            raise UserError(
                f"{where} refuses the key. Set {KEY_VARIABLE} to the same secret on both sides."
            ) from error
        raise ConnectionError(f"{where} does not answer ({describe(error)})") from error
