"""An environment server: text environments in worker processes, for trainers that dial in.

    python -m envs.serve --env miniwob --workers 8 --port 9000

Each connection gets a worker of its own, which is killed with all its children when the
connection ends. It needs no torch. The manual: docs/env_servers.md.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from typing import Any

import tyro
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection

from shared.errors import reported
from shared.flags import Count, Kwargs, Port, check_ranges
from shared.remote import wire
from shared.remote.sockets import KEY_VARIABLE, Listener
from shared.remote.wire import MAX_BYTES, BadMessage, expect, pack, unpack
from shared.text_envs.servers import GREETING, LIFELINE_VARIABLE
from shared.text_envs.tasks import TaskFlags, catalogue, class_options

ARGUMENTS: dict[str, dict[str, type]] = {"health": {}, "reset": {"seed": int}}
ARGUMENTS |= {"step": {"reply": str}, "open": {"env": str, "split": str}}
SILENCE_SECONDS = 120  # after which a trainer that answers no ping counts as gone


@dataclass
class Args:
    env: list[str]
    """Built-in names or module:Class. Trainers can ask for these and no others."""
    env_kwargs: Kwargs = field(default_factory=dict)
    """Options for the environments, as key=value pairs or a JSON object."""
    data: str | None = None
    """The environments' data."""
    eval_data: str | None = None
    """Their held-out data."""
    workers: Count = 8
    """The most worker processes, and so episodes, at one time."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs PLAINRL_KEY set."""
    port: Port = 9000
    """The port that trainers dial."""


class Worker:
    """envs/worker.py under envs/guardian.py, answering one connection."""

    def __init__(self, connection: ServerConnection) -> None:
        self.connection, self.busy = connection, False
        self.pipe, theirs = Pipe()
        command = [sys.executable, "-P", "-m", "envs.guardian", str(theirs.fileno())]
        environ = {k: v for k, v in os.environ.items() if k != KEY_VARIABLE}
        with theirs:
            self.guardian = subprocess.Popen(
                [*command, sys.executable, "-P", "-m", "envs.worker", str(theirs.fileno())],
                env=environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.replies = threading.Thread(target=self.pass_replies, daemon=True)
        self.replies.start()

    def ask(self, request: dict[str, Any]) -> None:
        self.busy = True
        with suppress(OSError):  # pass_replies will tell
            self.pipe.send_bytes(pack(request))

    def pass_replies(self) -> None:
        with suppress(ConnectionClosed):
            try:
                while True:
                    reply, self.busy = self.pipe.recv_bytes(MAX_BYTES), False
                    self.connection.send(reply)
            except (EOFError, ConnectionError):
                why = "the worker died"
                with suppress(subprocess.TimeoutExpired):
                    why += f" with exit status {self.guardian.wait(1)}"
            except OSError:
                why = f"the worker's reply was cut short or over {MAX_BYTES // 2**20} MiB"
            self.connection.send(pack({"error": why}))
            self.connection.close()

    def close(self) -> None:
        """An idle worker gets a moment to close its environment."""
        self.guardian.terminate() if self.busy else self.ask({"call": "close"})
        with suppress(subprocess.TimeoutExpired):
            self.guardian.communicate(timeout=8)  # closes its input, which is its cue
        with suppress(ProcessLookupError, PermissionError):  # in case the guardian itself was hit
            os.killpg(self.guardian.pid, signal.SIGKILL)
        self.guardian.wait()
        self.replies.join(3)
        self.pipe.close()


class Server:
    def __init__(self, args: Args) -> None:
        flags = TaskFlags(args.env, args.env_kwargs, args.data, eval_data=args.eval_data)
        about = catalogue(flags)
        self.hello = pack({"greeting": GREETING, "workers": args.workers, **about})
        splits = ("train", "validation") if about["held_out"] else ("train",)
        self.tasks = {
            (name.lower(), split): {"env": name, "options": json.dumps(options)}
            for split in splits
            for name, options in class_options(flags, split).items()
        }
        self.vacancies = threading.Semaphore(args.workers)

    def read(self, frame: bytes | str) -> dict[str, Any]:
        """The trainer chooses among our tasks. It names no class, option or path of its own."""
        message = unpack(frame)
        call = wire.field(message, "call", str)
        expect(call in ARGUMENTS, f"there is no call {call!r:.20}")
        given = {name: wire.field(message, name, kind) for name, kind in ARGUMENTS[call].items()}
        if call == "step" and "about" in message:
            given["about"] = wire.field(message, "about", str)
        if call == "open":
            key = given["env"].lower(), given["split"]
            expect(key in self.tasks, f"{key!r:.80} is not served here")
            given = self.tasks[key]
        return {"call": call, **given}

    def attend(self, connection: ServerConnection) -> None:
        with suppress(ConnectionClosed):
            try:
                connection.send(self.hello)
                first = self.read(connection.recv())
                expect(first["call"] == "open", "the first call must be open")
                # The worker that this one replaces may still be on its way out.
                expect(self.vacancies.acquire(timeout=10), "all the server's workers are taken")
                try:
                    with closing(Worker(connection)) as worker:
                        worker.ask(first)
                        for frame in connection:
                            worker.ask(self.read(frame))
                finally:
                    self.vacancies.release()
            except (BadMessage, OSError) as error:
                connection.send(pack({"error": str(error)}))


def main(args: Args) -> None:
    check_ranges(args)
    lifeline, server = os.environ.pop(LIFELINE_VARIABLE, None), Server(args)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    listener = Listener(server.attend, args.host, args.port, ping_timeout=SILENCE_SECONDS)
    with closing(listener):
        if lifeline:  # a trainer started us, and we end with it
            with socket.socket(fileno=int(lifeline)) as trainer, suppress(ConnectionError):
                trainer.send(str(listener.port).encode())
                trainer.recv(1)
        else:
            names = ", ".join(args.env)
            print(f"Serving {names} with {args.workers} workers on {listener.address}", flush=True)
            threading.Event().wait()


if __name__ == "__main__":
    with reported():
        main(tyro.cli(Args, description=__doc__.partition("\n")[0]))
