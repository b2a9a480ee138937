"""Environments in worker processes, as a trainer sees them, and their outcomes on the wire."""

import json
import socket
import time
from collections import Counter
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from websockets.exceptions import ConnectionClosed

from shared.errors import UserError, printable
from shared.remote.wire import BadMessage, array, expect, field, pack, unpack
from shared.text_envs.contract import EnvFailure, Misconfigured, Outcome, Task, checked_options
from shared.text_envs.messages import ReplyText
from shared.text_envs.threads import EnvThread, HostingFlags, ThreadPool

if TYPE_CHECKING:
    from shared.text_envs.servers import Server


def write_outcome(outcome: Outcome) -> dict[str, Any]:
    def plain(part: dict[str, Any]) -> dict[str, Any]:
        return {"image": np.asarray(part["image"])} if "image" in part else {"text": part["text"]}

    messages = [{**m, "content": list(map(plain, m["content"]))} for m in outcome.messages]
    as_json = {"info": json.dumps(outcome.info), "options": json.dumps(outcome.options)}
    return outcome._asdict() | {"messages": messages, **as_json}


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
    try:
        options = checked_options(json_object(reply, "options"))
    except (UserError, TypeError) as error:
        raise BadMessage(str(error)) from None
    prefill, info = field(reply, "prefill", str), json_object(reply, "info")
    return Outcome(messages, prefill, reward, ending, success, info, options)


def json_object(message: dict[str, Any], key: str) -> dict[str, Any]:
    """Empty if absent, as it is from the other side of version 1."""
    try:
        value = json.loads(field(message, key, str) if key in message else "{}")
    except (ValueError, RecursionError):
        value = None
    expect(isinstance(value, dict), f"the {key} is not a JSON object")
    return value


def read_reply(request: dict[str, Any]) -> ReplyText:
    reply, about = ReplyText(request["reply"]), json_object(request, "about")
    vars(reply).update({x: about[x] for x in about.keys() & ReplyText.__annotations__})
    return reply


class WorkerEnv:
    """CheckedEnv's methods, over a connection. The server kills the worker when that ends."""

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
        return self.call("step", reply=str(reply), about=json.dumps(getattr(reply, "__dict__", {})))

    def interrupt(self) -> None:
        """From another thread: end a call that hangs, without waiting for the server."""
        self.interrupted = True
        with suppress(OSError, AttributeError):
            self.connection.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.stack.close()


class WorkerPool(ThreadPool):
    """Shares the servers' workers out among the tasks that do not run in this process."""

    def __init__(self, args: HostingFlags, servers: list["Server"]) -> None:
        super().__init__(args)
        self.servers = servers

    def take(self, task: Task, avoid: "Server | None", wanted: set[Task]) -> EnvThread | None:
        """None while all workers are busy. The server to `avoid` has just failed this episode."""
        if task.make:
            return super().take(task, avoid, wanted)
        servers = self.choose_servers(task, avoid)
        idle = [thread for thread in self.idle if thread.server in servers]
        thread = next((thread for thread in idle if thread.task is task), None)
        if thread is None and self.room(roomiest := max(servers, key=self.room)) > 0:
            self.threads.append(EnvThread(roomiest, self.args))
            return self.threads[-1]
        if thread := thread or self.spare(task, idle, wanted):
            self.idle.remove(thread)
        return thread

    def spare(self, task: Task, idle: list[EnvThread], wanted: set[Task]) -> EnvThread | None:
        """An idle environment to close for `task`. They are slow to make, so not just any."""
        held = Counter(thread.meant_for for thread in self.threads)
        for thread in idle:
            if thread.task not in wanted or held[thread.task] > held[task] + 1:
                return thread
        return idle[0] if idle and not held[task] else None

    def room(self, server: "Server") -> int:
        return server.workers - sum(thread.server is server for thread in self.threads)

    def choose_servers(self, task: Task, avoid: "Server | None") -> list["Server"]:
        """A server that is down would use up episodes' retries, so others go first."""
        able = [server for server in self.servers if task.name in server.envs and server.workers]
        awake = [server for server in able if server.rests_until < time.monotonic()] or able
        return [server for server in awake if server is not avoid] or awake

    def give_back(self, thread: EnvThread) -> None:
        super().give_back(thread)
        if thread.server:
            thread.server.failures = 0

    def discard(self, thread: EnvThread, busy: bool) -> None:
        super().discard(thread, busy)
        if (server := thread.server) and thread.phase == "start-up":
            server.failures = min(server.failures + 1, 5)
            server.rests_until = time.monotonic() + 2**server.failures

    def close(self) -> None:
        super().close()
        for server in self.servers:
            server.close()
