"""An environment server: text environments in worker processes, for trainers that dial in.

    python -m envs.serve --env miniwob --workers 8 --port 9000

Each connection gets a worker of its own, which is killed with all its children when the
connection ends. It needs no torch. The manual: docs/env_servers.md.
"""

import signal
import sys
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from websockets.exceptions import ConnectionClosed
from websockets.protocol import State
from websockets.sync.server import ServerConnection

from shared.errors import reported
from shared.flags import Count, Port, check_ranges, read_flags
from shared.processes import Child, ChildDied
from shared.remote import wire
from shared.remote.wire import BadMessage, Listener, expect, pack, unpack
from shared.text_envs.messages import ReplyText
from shared.text_envs.tasks import TaskFlags, catalogue, make_tasks
from shared.text_envs.workers import GREETING, json_object, start_worker

SILENCE_SECONDS = 120  # after which a trainer that answers no ping counts as gone


@dataclass(kw_only=True)
class Args(TaskFlags):
    env: list[str]
    """Built-in names or module:Class. Trainers can ask for these and no others."""
    workers: Count = 8
    """The most worker processes, and so episodes, at one time."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs PLAINRL_KEY set."""
    port: Port = 9000
    """The port that trainers dial."""


class Server:
    def __init__(self, args: Args) -> None:
        about = catalogue(args)
        self.greeting = pack({"greeting": GREETING, "workers": args.workers, **about})
        splits = ("train", "validation") if about["held_out"] else ("train",)
        tasks = [task for split in splits for task in make_tasks(args, split)]
        self.tasks = {(task.name.lower(), task.split): task for task in tasks}
        self.vacancies = threading.Semaphore(args.workers)

    def read(self, frame: bytes | str) -> list[Any]:
        """A method and its arguments. The trainer names no class, option or path of its own."""
        request = unpack(frame)
        match method := wire.field(request, "call", str):
            case "open":
                key = wire.field(request, "env", str).lower(), wire.field(request, "split", str)
                expect(key in self.tasks, f"{key!r:.80} is not served here")
                return [method, self.tasks[key]]
            case "check_health":
                return [method]
            case "reset":
                return [method, wire.field(request, "seed", int)]
            case "step":
                reply = ReplyText(wire.field(request, "reply", str))
                about = json_object(request, "about")
                vars(reply).update({x: about[x] for x in about.keys() & ReplyText.__annotations__})
                return [method, reply]
        raise BadMessage(f"there is no call {method!r:.20}")

    def relay(self, connection: ServerConnection, worker: Child, call: list[Any]) -> None:
        worker.send("answer", *call)
        while not worker.pipe.poll(0.1):
            if connection.state is not State.OPEN:  # the trainer has stopped waiting
                worker.kill()
        connection.send(worker.receive())

    def attend(self, connection: ServerConnection) -> None:
        with suppress(ConnectionClosed):
            try:
                connection.send(self.greeting)
                first = self.read(connection.recv())
                expect(first[0] == "open", "the first call must be open")
                # The worker that this one replaces may still be on its way out.
                expect(self.vacancies.acquire(timeout=10), "all the server's workers are taken")
                try:
                    with closing(start_worker()) as worker:
                        worker.receive()
                        self.relay(connection, worker, first)
                        for frame in connection:
                            self.relay(connection, worker, self.read(frame))
                finally:
                    self.vacancies.release()
            except (BadMessage, ChildDied, OSError) as error:
                connection.send(pack({"error": str(error)}))


def main(args: Args) -> None:
    check_ranges(args)
    server = Server(args)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    listener = Listener(server.attend, args.host, args.port, ping_timeout=SILENCE_SECONDS)
    with closing(listener):
        names = ", ".join(args.env)
        print(f"Serving {names} with {args.workers} workers on {listener.address}", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    with reported():
        main(read_flags(Args, about=__doc__.partition("\n")[0]))
