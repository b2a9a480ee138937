"""Runs a worker, and kills all that it started once it ends, or once its server is gone.

    python -m envs.guardian FD COMMAND...

This is a process of its own because the worker may be hung or stopped just then. The server holds
the other end of standard input, which closes however the server ends.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 3  # for the worker to close its environment


def reap(worker: int) -> int | None:
    """Collect the children that have ended. Returns the worker's status, if it is one of them."""
    status = None
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                status = os.waitstatus_to_exitcode(ended[1])
    return status


def main(pipe: int, command: list[str]) -> int:
    if sys.platform == "linux":  # orphans become our children, so not even a daemon gets away
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    deadlines = [float("inf")]
    signal.signal(signal.SIGTERM, lambda *_: deadlines.append(0))
    worker = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[pipe])
    os.close(pipe)

    watched = [sys.stdin]
    while (status := reap(worker.pid)) is None and time.monotonic() < min(deadlines):
        if select.select(watched, [], [], 0.1)[0]:
            watched = []
            deadlines.append(time.monotonic() + GRACE_SECONDS)
    while children := psutil.Process().children(recursive=True):  # one may fork meanwhile
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        time.sleep(0.01)
        reap(worker.pid)
    return 128 - status if status and status < 0 else status or 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
