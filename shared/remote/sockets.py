"""WebSocket connections and their guards: loopback by default, a shared key, a size limit."""

import hmac
import ipaddress
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect
from websockets.sync.server import ServerConnection, serve

from shared.errors import UserError, describe, require
from shared.remote.wire import MAX_BYTES

KEY_VARIABLE = "PLAINRL_KEY"  # not a flag, which ps and config.json would show
QUIET = logging.getLogger("plainrl.sockets")  # we report lost connections ourselves
QUIET.disabled = True
SETTINGS: dict[str, Any] = {"compression": None, "max_size": MAX_BYTES, "logger": QUIET}
# Pings keep routers from forgetting a quiet link. A late answer drops nobody.
SETTINGS |= {"ping_timeout": None, "close_timeout": 2, "max_queue": 4}
OPEN_FILES = 10_240  # macOS can refuse more, whatever its hard limit says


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

    def close(self) -> None:
        self.server.shutdown()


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
