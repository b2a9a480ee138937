"""Requests to stop a run: signals, and an output that nobody reads any more."""

import signal
import sys
import threading
from contextlib import ExitStack, redirect_stderr, redirect_stdout

from shared import ranks
from shared.errors import Output

# Ctrl-C and kill; then a closed terminal, and the warnings that Slurm sends before a time limit.
ALWAYS = [signal.SIGINT, signal.SIGTERM]
UNLESS_HANDLED = [x for x in signal.Signals if x.name in ("SIGHUP", "SIGUSR1", "SIGUSR2")]


class Stoppable:
    """Notes a request, so that the run can stop between iterations, where its state is whole."""

    def __init__(self) -> None:
        self.stop_signal = 0
        self.outputs: list[Output] = []

    def catch_signals(self, stack: ExitStack) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        unhandled = [x for x in UNLESS_HANDLED if signal.getsignal(x) == signal.SIG_DFL]
        for number in ALWAYS + unhandled:
            stack.callback(signal.signal, number, signal.signal(number, self.on_signal))
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            self.outputs.append(stream if isinstance(stream, Output) else Output(stream))
            stack.enter_context(redirect(self.outputs[-1]))
            stack.callback(self.outputs[-1].flush)

    def on_signal(self, number: int, _: object) -> None:
        if self.stop_signal and number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.stop_signal = number

    def asked_to_stop(self) -> int:
        """The signal that any rank got, or 0. A pipe whose reader has left counts as a Ctrl-C."""
        reader_left = any(output.reader_left for output in self.outputs)
        return max(ranks.gather(self.stop_signal or (signal.SIGINT if reader_left else 0)))
