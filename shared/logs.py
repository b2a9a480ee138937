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
CLONE_LOSS = "losses/clone_loss"  # shown where there is no return to show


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
        with writing(self.folder):
            self.metrics.write(json.dumps(row) + "\n")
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

    def __init__(self, done: int, total: int, unit: str) -> None:
        self.first, self.total, self.unit = done, total, unit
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
        recent = row.get("charts/return_last_100", row.get("charts/episodic_return"))
        shown = "-" if recent is None else f"{recent:,.{0 if abs(recent) >= 100 else 2}f}"
        score = f"loss {row[CLONE_LOSS]:.3g}" if CLONE_LOSS in row else f"return {shown}"
        text = (
            f"step {row['step']:,}  {score}  {row['charts/SPS']:,.0f} {self.unit}/s  "
            f"{tqdm.format_interval(left)} left"
        )
        if not self.bar.disable:
            self.bar.set_description_str(text, refresh=False)
            self.bar.update(done - self.bar.n)
        elif now - self.printed >= 10 or done == self.total:
            print(f"{done / self.total:4.0%}  {text}", flush=True)
            self.printed = now

    def close(self) -> None:
        self.bar.close()
