"""An environment in a server's worker, with Instance's methods, and its outcomes on the wire."""

import socket
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from websockets.exceptions import ConnectionClosed

from shared.errors import UserError, printable
from shared.language.instance import EnvFailure, Outcome, Task
from shared.remote.wire import BadMessage, array, expect, field, pack, unpack

if TYPE_CHECKING:
    from shared.language.servers import Server


class Misconfigured(EnvFailure):
    """A UserError or ImportError in a worker: a mistake, if the task has never yet worked."""


def write_outcome(outcome: Outcome) -> dict[str, Any]:
    def plain(part: dict[str, Any]) -> dict[str, Any]:
        return {"image": np.asarray(part["image"])} if "image" in part else {"text": part["text"]}

    messages = [{**m, "content": list(map(plain, m["content"]))} for m in outcome.messages]
    return outcome._asdict() | {"messages": messages}


def read_outcome(reply: dict[str, Any]) -> Outcome:
    """Images arrive as pixels only: a server cannot make the trainer open a path or a URL."""

    def read_part(part: Any) -> dict[str, Any]:
        expect(isinstance(part, dict), "a message part is not a map")
        if "image" not in part:
            return {"type": "text", "text": field(part, "text", str)}
        pixels = array(part, "image", "u", None, None, 3)
        expect(pixels.size, "an image is empty")
        return {"type": "image", "image": Image.fromarray(pixels)}

    messages = []
    for message in field(reply, "messages", list):
        expect(isinstance(message, dict) and field(message, "role", str), "a message has no role")
        messages.append({**message, "content": [*map(read_part, field(message, "content", list))]})
    reward, ending = field(reply, "reward", float), field(reply, "ending", str)
    expect(abs(reward) < 1e38, "the reward is NaN or infinite")
    expect(ending in ("", "terminated", "truncated"), "the ending is unknown")
    success = field(reply, "success", bool | None)
    return Outcome(messages, field(reply, "prefill", str), reward, ending, success)


class Served:
    """One connection is one worker. The server kills the worker when the connection ends."""

    def __init__(self, server: "Server") -> None:
        self.server, self.stack = server, ExitStack()
        self.connection: Any = None
        self.interrupted = False

    def call(self, name: str, **arguments: Any) -> Any:
        try:
            if self.connection is None:
                self.connection = self.server.connect(self.stack)[0]
            if self.interrupted:
                raise EnvFailure("interrupted")
            with suppress(ConnectionClosed):  # the server's last words may still be there to read
                self.connection.send(pack({"call": name, **arguments}))
            reply = unpack(self.connection.recv())
            if "error" in reply:
                kind = Misconfigured if reply.get("mistake") is True else EnvFailure
                raise kind(printable(field(reply, "error", str)[:4000]))
            if name not in ("reset", "step"):
                return None
            outcome = read_outcome(reply)
            expect(outcome.messages or name == "step", "reset gave no messages")
            return outcome
        except BadMessage as error:
            raise EnvFailure(f"a malformed reply from {self.server.name}: {error}") from error
        except (ConnectionClosed, OSError, UserError) as error:
            raise EnvFailure(f"no connection to {self.server.name}: {error}") from error

    def open(self, task: Task) -> None:
        self.call("open", env=task.name, split=task.split)

    def check_health(self) -> None:
        self.call("health")

    def reset(self, seed: int) -> Outcome:
        return self.call("reset", seed=seed)

    def step(self, reply: str) -> Outcome:
        return self.call("step", reply=reply)

    def interrupt(self) -> None:
        """From another thread: end a call that hangs, without waiting for the server."""
        self.interrupted = True
        with suppress(OSError, AttributeError):
            self.connection.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.stack.close()
