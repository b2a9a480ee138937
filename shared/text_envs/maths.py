"""Whether two pieces of LaTeX have one value: math-verify, held to limits on time and memory."""

import functools
import logging
import os
import resource
import signal
from contextlib import suppress

import psutil

from shared.processes import ChildDied, Children

CPU_SECONDS, MEMORY = 4, 2**29  # for one comparison; a tower of powers would take any amount


class Checker:
    """Lives in a child process, which the limits kill."""

    def __init__(self) -> None:
        logging.getLogger("math_verify").setLevel(logging.CRITICAL)
        self.verify(r"\frac{1}{2}", "x")  # the parser loads on first use
        limit = psutil.Process().memory_info().vms + MEMORY
        with suppress(ValueError):  # macOS has no such limit
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    def verify(self, expected: str, given: str) -> bool:
        import math_verify

        def parse(latex: str) -> list:
            only_latex = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
            once = {"extraction_mode": "first_match", "parsing_timeout": None}
            return math_verify.parse(f"\\boxed{{{latex}}}", only_latex, **once)

        # Not its own time limits, which cannot interrupt one long multiplication. This one kills.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        equal = math_verify.verify(parse(expected), parse(given), timeout_seconds=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        return bool(equal)


CHECKERS = Children(min(os.cpu_count() or 1, 4), Checker)


@functools.lru_cache(maxsize=4096)
def same_value(expected: str, given: str) -> bool:
    try:
        return CHECKERS.call("verify", expected, given)
    except ChildDied:
        return False
