"""Where scalars go: metrics.jsonl, TensorBoard, optionally Weights & Biases, and the terminal."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from shared.errors import import_extra, writing
from shared.storage.files import cut_log, read_log
from shared.storage.secrets import SEEN

EVENTS, SUFFIX = "events.out.tfevents.*", ".plainrl"
# A row begins with the scalars whose names begin so. Counts of failures come last.
ORDER = ["step", "seconds", "charts/episodic_return", "charts/return", "charts/success_rate"]
ORDER += ["eval/", "rewards/", "charts/", "losses/", "checks/", "time/", "info/"]
# The progress line's words, each for the latest value of the first of its scalars that is logged.
SHOWN = {
    "return": ("charts/return_last_100", "charts/episodic_return"),
    "loss": ("losses/clone_loss",),
    "success": ("charts/success_rate",),
    "eval": ("eval/episodic_return", "eval/initial_episodic_return", "losses/held_out_loss"),
    "cut": ("charts/cut_replies",),
    "flat": ("charts/flat_groups", "charts/flat_batch"),
}
# Above these limits, which are far above what rounding gives, a run warns.
CHECKS = {
    "checks/ratio_error": (0.01, "not near 0. The update does not score what was drawn."),
    "checks/sampler_kl": (0.05, "not near 0. The sampler has another policy."),
}


class Logs:
    """Opens a run's logs as they stood at `step`, so that no step is ever logged twice."""

    def __init__(self, folder: Path, config: dict[str, Any], step: int) -> None:
        self.folder = folder
        cut_log(folder / "metrics.jsonl", step)
        rows = [row for _, row in read_log(folder / "metrics.jsonl")]
        self.origin = time.time() - (rows[-1]["seconds"] if rows else 0)
        self.other_hook, threading.excepthook = threading.excepthook, self.thread_failed
        with writing(folder):
            self.metrics = (folder / "metrics.jsonl").open("a", buffering=1)
            # Ours are rebuilt from metrics.jsonl. In format version 1 they may lack the suffix.
            ours = list(folder.glob(f"{EVENTS}{SUFFIX}")) or list(folder.glob(EVENTS))
            for events in ours:
                events.unlink()
            self.board = SummaryWriter(
                str(folder), max_queue=1000, flush_secs=10, filename_suffix=SUFFIX
            )
            for row in rows:
                self.plot(row)
        self.wandb = None
        if project := config.get("wandb_project"):
            self.wandb = import_extra("wandb", "wandb").init(
                project=project,
                name=folder.name,
                id=config["run_id"],
                resume="allow",
                config=config,
                dir=folder,
                # It would send the command line and the terminal's text, secrets included.
                settings={"x_disable_meta": True, "console": "off"} if SEEN else None,
            )

    def thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        """TensorBoard's writer raises its error again at the next write, where we report it."""
        if not type(failure.thread).__module__.startswith("tensorboard."):
            self.other_hook(failure)

    def plot(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if name not in ("step", "seconds"):
                self.board.add_scalar(name, value, row["step"], self.origin + row["seconds"])

    def write(self, row: dict[str, Any]) -> None:
        first = {name: row[name] for start in ORDER for name in row if name.startswith(start)}
        with writing(self.folder):
            self.metrics.write(json.dumps(first | row) + "\n")
            self.plot(row)
        if self.wandb:
            self.wandb.log(row, step=row["step"])

    def sync(self) -> None:
        with writing(self.folder):
            os.fsync(self.metrics.fileno())

    def close(self) -> None:
        for log in (self.metrics, self.board):
            with suppress(OSError):  # a row that could not be written has been reported
                log.close()
        threading.excepthook = self.other_hook
        if self.wandb:
            self.wandb.finish()


class Progress:
    """A bar on a terminal. Elsewhere, a plain line every ten seconds and at the end."""

    def __init__(self, done: int, total: int) -> None:
        self.first, self.total, self.unit = done, total, "steps"
        self.latest: dict[str, float] = {}
        self.began, self.printed = time.monotonic(), -float("inf")
        self.noted = self.began
        self.bar = tqdm(
            total=total,
            initial=done,
            bar_format="{percentage:3.0f}% |{bar}| {desc}{postfix}",
            dynamic_ncols=True,
            disable=not sys.stderr.isatty(),
        )

    def note(self, text: str) -> None:
        """How far the iteration under way has come."""
        now = time.monotonic()
        if not self.bar.disable:
            self.bar.set_postfix_str(text)
        elif now - max(self.printed, self.noted) >= 30:
            print(f"      {text}", flush=True)
            self.noted = now

    def show(self, done: int, row: dict[str, Any]) -> None:
        now = time.monotonic()
        left = (now - self.began) / max(done - self.first, 1) * (self.total - done)
        self.latest |= row
        words = [f"step {row['step']:,}"]
        for word, names in SHOWN.items():
            value = next((self.latest[name] for name in names if name in self.latest), None)
            if value is not None:
                words.append(f"{word} {value:,.0f}" if abs(value) >= 100 else f"{word} {value:.3g}")
        words += [f"{row['charts/SPS']:,.0f} {self.unit}/s", f"{tqdm.format_interval(left)} left"]
        text = "  ".join(words)
        if not self.bar.disable:
            self.bar.set_description_str(text, refresh=False)
            self.bar.update(done - self.bar.n)
        elif now - self.printed >= 10 or done == self.total:
            print(f"{done / self.total:4.0%}  {text}", flush=True)
            self.printed = now

    def close(self) -> None:
        self.bar.close()
