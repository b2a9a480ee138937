"""Reaching the `envs.serve` programs that run workers: those of `--env-servers`, or one's own."""

import importlib.util
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from websockets.exceptions import ConnectionClosed

from shared.errors import UserError, printable, require
from shared.flags import flag
from shared.remote.sockets import KEY_VARIABLE, address, dial, parse_address, shared_key
from shared.remote.wire import BadMessage, expect, field, unpack
from shared.storage.secrets import without_secrets
from shared.text_envs.tasks import LIMITS, data_identity
from shared.text_envs.threads import HostingFlags
from shared.text_envs.workers import WorkerEnv

GREETING = "plainrl text environments, version 1"
SETTINGS = ("options", "data", "eval_data")
LIFELINE_VARIABLE = "PLAINRL_LIFELINE"  # a socket: the server ends when its other end closes


class Server:
    def __init__(self, host: str, port: int, key: str) -> None:
        self.host, self.port, self.key, self.name = host, port, key, address(host, port)
        self.envs: list[str] = []  # that it serves
        self.settings: list[str] = []  # as it first gave them
        self.workers = 0  # that this rank may use
        self.failures, self.rests_until = 0, 0.0  # after failing to open a worker

    def connect(self, stack: ExitStack) -> tuple[Any, dict[str, Any]]:
        """A connection, and the greeting that it began with."""
        connection = dial(stack, self.host, self.port, self.key)
        hello = unpack(connection.recv(10))
        expect(hello.get("greeting") == GREETING, "it is not this version of envs.serve")
        same = self.settings in ([], [hello.get(name) for name in SETTINGS])
        expect(same, "it has been started again with other options or data")
        return connection, hello

    def worker(self) -> WorkerEnv:
        return WorkerEnv(self)

    def close(self) -> None:
        pass


class OwnServer(Server):
    """Started when first needed and again if it dies. It cannot outlive this process."""

    def __init__(self, args: HostingFlags, workers: int) -> None:
        super().__init__("127.0.0.1", 0, secrets.token_hex(16))
        self.name, self.envs, self.workers = "the local server", args.env, workers
        found = None
        with suppress(ImportError):
            found = importlib.util.find_spec("envs.serve")
        require(found, "Worker processes need plainrl's envs/, which cannot be imported here.")
        self.flags = ["--env", *args.env, "--env-kwargs", json.dumps(args.env_kwargs)]
        for name in ("data", "eval_data"):
            if path := getattr(args, name):
                self.flags.append(f"{flag(name)}={path}")
        self.flags += ["--workers", str(workers), "--port", "0"]
        self.process: subprocess.Popen | None = None
        self.lock, self.closed = threading.Lock(), False

    def start(self) -> None:
        self.lifeline, theirs = socket.socketpair()
        environ = {**os.environ, KEY_VARIABLE: self.key, LIFELINE_VARIABLE: str(theirs.fileno())}
        with theirs:  # in its own session, or a Ctrl-C would end it before the iteration does
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "envs.serve", *self.flags],
                env=environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        if not (port := self.lifeline.recv(16)):
            raise ConnectionError("it did not start; its error is above")
        self.port = int(port)

    def connect(self, stack: ExitStack) -> tuple[Any, dict[str, Any]]:
        with self.lock:
            if not self.closed and (self.process is None or self.process.poll() is not None):
                self.start()
        return super().connect(stack)

    def close(self) -> None:
        self.closed = True
        if self.process:
            self.lifeline.close()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            self.process.kill()  # its workers' guardians then clear up
            self.process.wait()


def read_hello(server: Server) -> dict[str, Any]:
    try:
        with ExitStack() as stack:
            hello = server.connect(stack)[1]
        for name in field(hello, "limits", dict):
            own = field(hello["limits"], name, dict)
            hello["limits"][name] = {limit: field(own, limit, int) for limit in LIMITS}
        field(hello, "workers", int), field(hello, "held_out", bool)
        server.settings = [field(hello, name, str) for name in SETTINGS]
        expect(isinstance(json.loads(field(hello, "options", str)), dict), "it has no options")
    except (BadMessage, ValueError) as error:
        raise UserError(f"--env-servers {server.name}: {error}.") from error
    return hello


def greet_servers(args: HostingFlags, rank: int, world: int) -> tuple[list[Server], dict[str, Any]]:
    """Those that answer within --env-timeout, and their catalogue. The ranks share the workers."""
    places = dict.fromkeys(parse_address(x) for word in args.env_servers for x in word.split(","))
    silent, hellos = [Server(*place, shared_key()) for place in places], {}
    deadline, told = time.monotonic() + args.env_timeout, False
    while silent and not (told and time.monotonic() > deadline):
        for server in list(silent):
            with suppress(OSError, ConnectionClosed):
                hellos[server] = read_hello(server)
                silent.remove(server)
        names = ", ".join(server.name for server in silent)
        if silent and not told:
            print(f"Waiting for {names}", flush=True)
            told = True
        if silent:
            time.sleep(0.2)
    require(hellos, f"No server answers at {names}. Start one there: python -m envs.serve")
    if silent:
        print(f"warning: going on without {names}, where no server answers", file=sys.stderr)

    catalogue: dict[str, Any] = {"limits": {}, "held_out": True}
    turn = 0  # of the rank that gets the next worker
    for server, hello in hellos.items():
        options = json.loads(hello["options"])
        for key, value in without_secrets(args.env_kwargs).items():
            require(
                key in options and options[key] == value,
                f"{server.name} was not started with {key}={value}. Give it the same --env-kwargs.",
            )
        for name in ("data", "eval_data"):
            own = getattr(args, name)
            catalogue.setdefault(name, data_identity(own) if own else hello[name])
            same = hello[name] == catalogue[name]
            require(same, f"{server.name} has other {flag(name)}. Give it the same.")
        theirs = {str(name).lower(): limits for name, limits in hello["limits"].items()}
        server.envs = [name for name in args.env if name.lower() in theirs]
        server.workers = len(range((rank - turn) % world, hello["workers"], world))
        turn += hello["workers"]
        catalogue["limits"] |= {name: theirs[name.lower()] for name in server.envs}
        catalogue["held_out"] &= hello["held_out"]
    for name in args.env:
        served = [str(env) for hello in hellos.values() for env in hello["limits"]]
        offered = printable(", ".join(dict.fromkeys(served)))
        require(name in catalogue["limits"], f"No server has --env {name}. They have: {offered}.")
        kinds = {hello["options"] for server, hello in hellos.items() if name in server.envs}
        require(len(kinds) == 1, f"The servers of {name} differ in their --env-kwargs.")
        require(
            any(server.workers for server in hellos if name in server.envs),
            f"The servers of {name} have fewer workers than there are ranks. Raise --workers.",
        )
    return list(hellos), catalogue
