"""Selecting checks, running them in a process that may die, and reporting each as it ends."""

import faulthandler
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from shared.errors import require

OK, FAILED, SKIPPED = "ok", "FAILED", "skipped"
LOG_LINES = 40  # of a failed check's output
MAX_DETAIL = 300


class Check(NamedTuple):
    group: str
    name: str
    run: Callable[[], str]  # gives the row's detail, or raises. It must be picklable


class Skip(Exception):
    """The check cannot run here, for this reason."""


def need(module: str, extra: str) -> None:
    if not find_spec(module):
        raise Skip(f"{module} is missing: install the {extra} extra")


def select(checks: list[Check], patterns: Sequence[str]) -> list[Check]:
    """In their own order. A pattern is a group or a name, and may have wildcards."""

    def matches(check: Check, pattern: str) -> bool:
        return fnmatchcase(check.group, pattern) or fnmatchcase(check.name, pattern)

    groups = ", ".join(dict.fromkeys(check.group for check in checks))
    for pattern in patterns:
        require(
            any(matches(check, pattern) for check in checks),
            f"No check matches {pattern!r}. --list shows the names, and the groups are {groups}.",
        )
    return [x for x in checks if not patterns or any(matches(x, pattern) for pattern in patterns)]


# ---- The process that runs them ----


def kill_family(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        head = psutil.Process(pid)
        for process in [*head.children(recursive=True), head]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def end_with_parent() -> None:
    """A killed run must not leave a check behind that holds the GPU."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    kill_family(os.getpid())


def serve(pipe: Any, log: Path, prepare: Callable[[], object] | None) -> None:
    with log.open("ab") as file:  # by descriptor, for the sake of C libraries and child processes
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    threading.Thread(target=end_with_parent, daemon=True).start()
    faulthandler.enable()
    for check, deadline in iter(pipe.recv, None):
        print(f"---- {check.name} ----", flush=True)
        faulthandler.dump_traceback_later(max(deadline - time.time() - 1, 0.1))  # where it hangs
        try:
            if prepare:
                prepare()
            outcome = OK, check.run()
        except Skip as reason:
            outcome = SKIPPED, str(reason)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            outcome = FAILED, f"{type(error).__name__}: {error}"
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        pipe.send(outcome)


class Worker:
    """Replaced after each failure: once a CUDA kernel has failed, so does every later call."""

    def __init__(self, log: Path, timeout: float, prepare: Callable[[], object] | None) -> None:
        self.log, self.timeout, self.prepare = log, timeout, prepare
        self.process: Any = None
        self.idle = False

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, self.log, self.prepare))
        process.start()
        theirs.close()
        self.process = process

    def run(self, check: Check) -> tuple[str, str]:
        """The result and its detail."""
        if not self.process:
            self.start()
        outcome, self.idle = (FAILED, f"no result within --timeout {self.timeout:g}"), False
        try:
            self.pipe.send((check, time.time() + self.timeout))
            if self.pipe.poll(self.timeout):
                outcome, self.idle = self.pipe.recv(), True
        except (EOFError, OSError):
            self.process.join(5)
            outcome = FAILED, f"its process died with status {self.process.exitcode}"
        if outcome[0] == FAILED:
            self.close()
        return outcome

    def close(self) -> None:
        if self.process:
            if self.idle:  # it may end by itself, and clean up
                with suppress(OSError):
                    self.pipe.send(None)
                self.process.join(10)
            if self.process.is_alive():
                kill_family(self.process.pid)
            self.process.join()
            self.pipe.close()
            self.process = None


# ---- Reporting ----


def report(line: str, save: Path | None) -> None:
    if save:
        with save.open("a") as file:
            print(line, file=file)
    print(line, flush=True)


def row(*cells: str) -> str:
    one_line = (" ".join(cell.replace("|", "/").split())[:MAX_DETAIL] for cell in cells)
    return f"| {' | '.join(one_line)} |"


def show_end(log: Path, start: int) -> None:
    with log.open("rb") as file:
        file.seek(start)
        lines = file.read().decode(errors="replace").splitlines()
    print(*lines[-LOG_LINES:], sep="\n", file=sys.stderr, flush=True)


def run_checks(
    checks: list[Check],
    log: Path,
    save: Path | None = None,
    timeout: float = 480.0,
    prepare: Callable[[], object] | None = None,
) -> int:
    """Returns the exit status. What they print goes to `log`, and `prepare` runs before each."""
    counts, began = Counter[str](), time.perf_counter()
    log.touch()
    report(row("Group", "Check", "Result", "Seconds", "Detail") + "\n" + row(*["---"] * 5), save)
    with closing(Worker(log, timeout, prepare)) as worker:
        for check in checks:
            start, logged = time.perf_counter(), log.stat().st_size
            result, detail = worker.run(check)
            seconds = f"{time.perf_counter() - start:.1f}"
            report(row(check.group, check.name, result, seconds, detail), save)
            counts[result] += 1
            if result == FAILED:
                show_end(log, logged)
    summary = f"{counts[OK]} ok, {counts[FAILED]} failed, {counts[SKIPPED]} skipped"
    report(f"\n{summary}, in {time.perf_counter() - began:.0f} s\n", save)
    return int(counts[FAILED] > 0 or counts[OK] == 0)
