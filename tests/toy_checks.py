"""Checks for the runner of benchmarks/gpu_check.py. Without torch, its process starts quickly."""

import os
import sys
import time
from pathlib import Path

from gpu_checks.runner import Check, need, run_checks


def passes():
    print("chatter")
    return f"in {os.getpid()}"


def fails():
    raise ValueError("a | b\nc")


def exits():
    sys.exit(0)


def dies():
    os._exit(7)


def lacks_an_extra():
    need("no_such_module", "such")


def hangs():
    Path("pid").write_text(f"{os.getpid()}\n")
    time.sleep(600)


def run(*names, **options):
    checks = [Check("toy", name, globals()[name]) for name in names]
    return run_checks(checks, Path("log"), Path("rows"), **options)


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
