"""A training run's life: its folder, its checkpoints, stopping and resuming.

with Run(args, iterations, agent=agent, optimizer=optimizer) as run:
    for iteration in run:
        ...
        run.log(step, scalars)
"""

import itertools
import math
import re
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from tqdm import tqdm

from shared.checkpoints import CHECKPOINT, Stateful, load_checkpoint, restore, save_checkpoint
from shared.config import ADJUSTABLE, check_unchanged, read_config, write_config
from shared.errors import EnvironmentsGone, UserError, describe, import_extra, require
from shared.hardware import RandomState
from shared.logs import Logs, Progress


def check_unused(folder: Path) -> None:
    require(
        {path.name for path in folder.glob("*")} <= {".lock", "config.json.tmp"},
        f"{folder} is not empty. Add --resume to continue it, or choose another --run-dir.",
    )


def new_folder(args: Any) -> Path:
    """The folder for a new run. It holds nothing that could be overwritten."""
    if args.run_dir:
        folder = Path(args.run_dir)
        folder.mkdir(parents=True, exist_ok=True)
        check_unused(folder)
        return folder
    name = f"{Path(sys.argv[0]).stem} {args.env or ''} seed{args.seed} "
    name = re.sub(r"[^\w-]+", "_", name + time.strftime("%Y%m%d-%H%M%S"))[-150:]
    for copy in itertools.count(1):
        folder = Path("runs", name if copy == 1 else f"{name}_{copy}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder


class Run:
    """`parts` have state_dict and load_state_dict. They are what a checkpoint holds."""

    unit = "steps"
    ratio_tolerance = 1e-2  # far above float32 rounding, far below what a real mismatch gives

    def __init__(self, args: Any, iterations: int, **parts: Any) -> None:
        self.args, self.iterations, self.parts = args, iterations, {"rng": RandomState(), **parts}
        self.iteration = self.step = self.saved_step = 0
        self.seconds = 0.0
        self.save_every = max(1, iterations // 10)
        self.stop_signal = 0
        self.warned_at = -math.inf
        if hasattr(parts.get("envs"), "asked_to_stop"):  # remote ones may be waiting for a client
            parts["envs"].asked_to_stop = self.asked_to_stop

    def __enter__(self) -> Self:
        if self.args.wandb_project:
            import_extra("wandb", "wandb")
        earlier = read_config(self.args) if self.args.resume else {}
        check_unchanged(self.args, earlier, ADJUSTABLE)
        with ExitStack() as stack:
            try:
                self.folder = Path(self.args.run_dir) if earlier else new_folder(self.args)
                stack.enter_context(FileLock(self.folder / ".lock", timeout=0))
            except Timeout:
                raise UserError(f"Another process is training in {self.folder}.") from None
            except OSError as error:
                raise UserError(f"Cannot use the run folder ({describe(error)}).") from error
            self.catch_signals(stack)

            # A run that was killed before it opened its logs has only a config.json.
            begun = any((self.folder / name).exists() for name in (CHECKPOINT, "metrics.jsonl"))
            if begun:
                self.load(earlier["run_id"])
            self.config = write_config(self.folder, self.args, earlier)
            if not begun:
                self.save()
            self.logs = stack.enter_context(closing(Logs(self.folder, self.config, self.step)))
            resumed = f", resumed at step {self.step:,}" if earlier else ""
            print(f"Training on {self.args.device}. Run folder: {self.folder}{resumed}", flush=True)
            progress = Progress(self.iteration, self.iterations, self.unit)
            self.progress = stack.enter_context(closing(progress))
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self.cleanup:
            if isinstance(error, EnvironmentsGone):  # raised in a rollout, which moves no weight
                self.save()
                error.add_note(f"Saved at step {self.step:,}. To go on: {self.how_to()}")
                return
        if isinstance(error, UserError) and self.saved_step:
            error.add_note(f"The checkpoint of step {self.saved_step:,} is intact: {self.how_to()}")

    def how_to(self, action: str = "--resume") -> str:
        return f"{action} --run-dir {shlex.quote(str(self.folder))}"

    def catch_signals(self, stack: ExitStack) -> None:
        if threading.current_thread() is threading.main_thread():
            for stop in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, stop, signal.signal(stop, self.on_signal))

    def on_signal(self, number: int, _: object) -> None:
        """Stop between iterations, where the state is whole. A second Ctrl-C does not wait."""
        if self.stop_signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.stop_signal = number

    def __iter__(self) -> Iterator[int]:
        self.origin = time.perf_counter() - self.seconds
        while self.iteration < self.iterations:
            yield self.iteration
            self.iteration += 1
            stop, last = self.asked_to_stop(), self.iteration == self.iterations
            if stop or last or self.iteration % self.save_every == 0:
                self.save()
            if stop and not last:
                self.end(f"Stopped and saved at step {self.step:,}. To go on: {self.how_to()}")
                raise SystemExit(128 + stop)
        self.finish()

    def asked_to_stop(self) -> int:
        return self.stop_signal

    def finish(self) -> None:
        self.end(f"Finished at step {self.step:,}. To score the policy: {self.how_to('--eval')}")

    def end(self, message: str) -> None:
        self.progress.close()
        print(message, flush=True)

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        """Record this iteration. `step` counts from the start of the run."""
        broken = [name for name, value in scalars.items() if not math.isfinite(value)]
        require(not broken, f"Training diverged: NaN in {', '.join(broken[:3])}. Try a lower --lr.")
        seconds = time.perf_counter() - self.origin
        speed = (step - self.step) / (seconds - self.seconds)
        self.step, self.seconds = step, seconds
        row = {"step": step, "seconds": seconds, "charts/SPS": speed}
        row |= {name: x if isinstance(x, int) else float(x) for name, x in scalars.items()}
        self.logs.write(row)
        self.progress.show(self.iteration + 1, row)

        error = scalars.get("checks/ratio_error", 0.0)
        if error > self.ratio_tolerance and seconds - self.warned_at > 30:
            self.warned_at = seconds
            tqdm.write(
                f"warning: checks/ratio_error is {error:.3g} at step {step:,}, and should be near "
                "0. The update does not score actions as the sampler drew them.",
                file=sys.stderr,
            )

    def save(self) -> None:
        state = {}  # at iteration 0, the seed reproduces everything
        if self.iteration:
            self.logs.sync()  # the logs on disk must reach as far as the checkpoint does
            state = {name: part.state_dict() for name, part in self.parts.items()}
        position = {"iteration": self.iteration, "step": self.step, "seconds": self.seconds}
        save_checkpoint(self.folder, {"run_id": self.config["run_id"], **position, "state": state})
        self.saved_step = self.step

    def load(self, run_id: str) -> None:
        checkpoint = load_checkpoint(self.folder, run_id)
        self.iteration, self.seconds = checkpoint["iteration"], checkpoint["seconds"]
        self.step = self.saved_step = checkpoint["step"]
        require(
            self.iteration <= self.iterations,
            f"The run is already at step {self.step:,}, past the end you ask for. Raise it.",
        )
        if self.iteration:
            restore(checkpoint, self.parts)


def load_trained(args: Any, **parts: Stateful) -> dict[str, Any]:
    """Fill `parts` from the run in --run-dir, for evaluation. Returns its checkpoint."""
    config = read_config(args)
    checkpoint = load_checkpoint(Path(args.run_dir), config["run_id"])
    require(checkpoint["state"], f"{args.run_dir} has no trained weights yet. Use --resume.")
    restore(checkpoint, parts)
    return checkpoint
