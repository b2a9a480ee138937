"""Calling a function on the main thread of another process, where signals and limits work."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from shared.errors import UserError
from shared.text_envs.contract import EnvFailure, explain

PATIENCE = 0.25  # seconds that a call waits for a free process, before another is started


class ProcessDied(EnvFailure):
    pass


class Subprocesses:
    """Starts processes one at a time, for as long as calls have to wait. They end with this one."""

    def __init__(self, most: int, prepare: Callable[[], object]) -> None:
        """Each new process calls `prepare` first."""
        self.most, self.prepare, self.count = most, prepare, 0
        self.idle: queue.LifoQueue[tuple[subprocess.Popen, Connection]] = queue.LifoQueue()
        self.first_in_line = threading.Lock()

    def start(self) -> tuple[subprocess.Popen, Connection]:
        pipe, theirs = Pipe()
        with theirs:  # in its own session, or a Ctrl-C would end it before the iteration does
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.count += 1
        try:
            self.ask(process, pipe, self.prepare)
        except ProcessDied as error:
            raise UserError(f"Cannot start a process for the reward: {error}.") from None
        return process, pipe

    def take(self) -> tuple[subprocess.Popen, Connection]:
        with self.first_in_line:
            while True:
                with suppress(queue.Empty):
                    return self.idle.get(timeout=PATIENCE if self.count else 0)
                if self.count < self.most:
                    return self.start()

    def ask(self, process: subprocess.Popen, pipe: Connection, call: Callable[[], Any]) -> Any:
        try:
            pipe.send(call)
            result, error = pipe.recv()
            if error:
                raise UserError(error)
        except BaseException as error:
            self.count -= 1
            process.kill()
            process.communicate()
            pipe.close()
            if isinstance(error, EOFError | ConnectionError):
                raise ProcessDied(f"its process ended with status {process.returncode}") from None
            raise
        return result

    def call(self, function: Callable[[], Any]) -> Any:
        """`function` is pickled. An exception in it comes back as a UserError with its frames."""
        worker = self.take()
        result = self.ask(*worker, function)
        self.idle.put(worker)
        return result


def leave_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def serve(pipe: Connection) -> None:
    threading.Thread(target=leave_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while request := pipe.recv():
            try:
                pipe.send((request(), None))
            except Exception as error:
                pipe.send((None, explain(error)))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
