"""A training run's life: its folder, its logs, its checkpoints, stopping and resuming.

with Run(args, iterations, agent=agent, optimizer=optimizer) as run:
    for iteration in run:
        ...
        run.log(step, scalars)

However that block ends, the iterations that it finished are saved. Under torchrun every rank
runs it, and rank 0 alone writes to the folder and the terminal.
"""

import math
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from shared import ranks
from shared.checkpoints import CHECKPOINT, Stateful, write_checkpoint
from shared.config import RunFlags, make_folder, write_config
from shared.errors import UserError, describe, import_extra, require, warn
from shared.flags import marked
from shared.logs import Logs, Progress
from shared.parts import Parts
from shared.signals import Stoppable

SAVE_SECONDS = 120  # the most that a kill can lose, beside the iteration under way
SAVE_SHARE = 0.05  # but saving by time takes at most this share of the run
CURRENT: ContextVar["Run | None"] = ContextVar("the run under way", default=None)


class Run(Stoppable):
    """`parts` have state_dict and load_state_dict. They are what a checkpoint holds."""

    folder: Path
    config: dict[str, Any]
    unit = "steps"  # of the speed in the progress line
    ratio_tolerance = 1e-2  # far above float32 rounding, far below what a real mismatch gives

    def __init__(self, args: RunFlags, iterations: int, **parts: Any) -> None:
        super().__init__()
        self.args, self.iterations, self.parts = args, iterations, Parts(parts)
        self.save_every = getattr(args, "checkpoint_every", None) or max(1, iterations // 10)
        self.leader = ranks.rank() == 0
        self.iteration = self.saved_iteration = 0  # finished, and in the checkpoint
        self.step = self.saved_step = 0  # as last logged, and in the checkpoint
        self.seconds = 0.0
        self.row: dict[str, float] = {}  # logged in this iteration, and written as it ends
        self.counts: Counter[str] = Counter()  # that the parts made since the last row
        self.finished = self.position()  # as the last iteration ended
        self.update_logged = False  # whether run.log has come since the last optimiser step
        self.ended = False
        self.save_at = time.monotonic() + SAVE_SECONDS
        self.warned_at: dict[str, float] = {}

    # ---- Starting ----

    def __enter__(self) -> Self:
        if self.args.wandb_project:
            import_extra("wandb", "wandb")
        self.parts.snapshot()  # refuses now what could not be saved later
        with ExitStack() as stack:
            self.catch_signals(stack)
            if self.leader:
                self.open_folder(stack)
            opened = (self.folder, self.config, self.iteration) if self.leader else None
            self.folder, self.config, done = next(filter(None, ranks.gather(opened)))
            if done and not self.leader:
                self.load(self.config["run_id"])
            for optimizer in self.parts.optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self.before_optimizer_step))
            for part in self.parts.attached:
                part.attach(self)
            stack.callback(CURRENT.reset, CURRENT.set(self))
            self.origin = time.perf_counter() - self.seconds
            self.cleanup = stack.pop_all()
        return self

    def open_folder(self, stack: ExitStack) -> None:
        earlier = {}
        if self.args.resume:
            from shared import resuming

            earlier = resuming.read_config(self.args)
        try:
            self.folder = make_folder(self.args)
            if not earlier:
                self.require_unused()
            stack.enter_context(FileLock(self.folder / ".lock", timeout=0))
        except Timeout:
            raise UserError(f"Another process is training in {self.folder}.") from None
        except OSError as error:
            raise UserError(f"Cannot use the run folder ({describe(error)}).") from error

        if earlier and not resuming.is_unused(self.folder):
            resuming.check_unchanged(self.args, earlier, marked(self.args, "adjustable"))
            self.load(earlier["run_id"])
            self.config = write_config(self.folder, self.args, earlier)
        else:
            (self.folder / CHECKPOINT).unlink(missing_ok=True)  # of a run that never got going
            self.config = write_config(self.folder, self.args, {})
            self.write(self.position(), {})  # at iteration 0, the seed reproduces everything
        self.logs = stack.enter_context(closing(Logs(self.folder, self.config, self.step)))
        resumed = f", resumed at step {self.step:,}" if earlier else ""
        self.say(f"Training on {self.config['device']}. Run folder: {self.folder}{resumed}")
        self.progress = Progress(self.iteration, self.iterations, self.unit)
        stack.callback(self.progress.close)

    def require_unused(self) -> None:
        if any(self.folder.iterdir()):
            from shared.resuming import check_unused

            check_unused(self.folder)

    def load(self, run_id: str) -> None:
        from shared.resuming import load_checkpoint, restore

        checkpoint = load_checkpoint(self.folder, run_id)
        self.iteration = self.saved_iteration = checkpoint["iteration"]
        self.step = self.saved_step = checkpoint["step"]
        self.seconds = checkpoint["seconds"]
        self.finished = self.position()
        require(
            self.iteration <= self.iterations,
            f"The run is already at step {self.step:,}, past the end you ask for. Raise it.",
        )
        if self.iteration:
            restore(checkpoint, self.parts)

    # ---- Each iteration ----

    def __iter__(self) -> Iterator[int]:
        while self.iteration < self.iterations:
            yield self.iteration
            self.end_iteration()
            stop, last = self.asked_to_stop(), self.iteration == self.iterations
            overdue = any(ranks.gather(time.monotonic() > self.save_at))
            if stop or last or overdue or self.iteration % self.save_every == 0:
                self.save()
            if stop and not last:
                self.end(f"Stopped and saved at step {self.step:,}. To go on: {self.how_to()}")
                raise SystemExit(128 + stop)
        self.finish()

    def is_due(self, every: int) -> bool:
        """Whether this iteration is a multiple of `every`, or the last. Never, if that is 0."""
        number = self.iteration + 1
        return every > 0 and (number % every == 0 or number == self.iterations)

    def before_optimizer_step(self, *_: object) -> None:
        self.parts.moved, self.update_logged = True, False

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        """`step` counts from the start of the run. Calls with the same step make one row."""
        if self.row and step != self.row["step"]:
            self.write_row()
        self.row |= {"step": step}
        self.row |= {name: x if isinstance(x, int) else float(x) for name, x in scalars.items()}
        self.update_logged = self.parts.moved

    def write_row(self) -> None:
        logged, self.row = self.row, {}
        step, seconds = int(logged["step"]), time.perf_counter() - self.origin
        speed = (step - self.step) / (seconds - self.seconds)
        row = {"step": step, "seconds": seconds, "charts/SPS": speed, **self.counts, **logged}
        for name in [name for name, value in row.items() if not math.isfinite(value)]:
            self.warn(name, f"{name} is {row.pop(name)} at step {step:,}, and is not logged.")
        if (error := row.get("checks/ratio_error", 0.0)) > self.ratio_tolerance:
            self.warn(
                "checks/ratio_error",
                f"checks/ratio_error is {error:.3g} at step {step:,}, and should be near 0. "
                "The update does not score actions as the sampler drew them.",
            )
        if (kl := row.get("checks/sampler_kl", 0.0)) > 0.05:  # far above what bf16 rounding gives
            self.warn("kl", f"checks/sampler_kl is {kl:.3g}: the sampler has another policy.")
        if self.leader:
            self.logs.write(row)
            self.progress.show(min(self.iteration + 1, self.iterations), row)
        self.step, self.seconds, self.counts = step, seconds, Counter()

    def warn(self, topic: str, text: str) -> None:
        """At most once in 30 seconds for each topic."""
        if time.monotonic() - self.warned_at.get(topic, -math.inf) > 30:
            self.warned_at[topic] = time.monotonic()
            warn(text)

    def end_iteration(self) -> None:
        self.update_logged = False  # if anything fails here, the iteration is not finished
        require(self.parts.finite(), "Training diverged: the weights hold NaN. Try a lower --lr.")
        for part in self.parts.attached:
            self.counts.update(part.end_iteration())
        if self.row:
            self.write_row()
        self.parts.snapshot()
        self.iteration += 1
        self.finished = self.position()

    # ---- Saving and ending ----

    def position(self) -> dict[str, Any]:
        return {"iteration": self.iteration, "step": self.step, "seconds": self.seconds}

    def save(self) -> None:
        """Write a checkpoint of the parts as they are now."""
        began = time.monotonic()
        self.write(self.position(), self.parts.state() if self.iteration else {})
        self.save_at = began + max(SAVE_SECONDS, (time.monotonic() - began) / SAVE_SHARE)

    def write(self, position: dict[str, Any], state: dict[str, Any]) -> None:
        content: dict[str, Any] = {"state": state}
        if state and ranks.world_size() > 1:
            from shared.shards import write_shards

            content = write_shards(self.folder, state)
        if self.leader:
            if state:
                self.logs.sync()  # the logs on disk must reach as far as the checkpoint does
            write_checkpoint(self.folder, {"run_id": self.config["run_id"], **position, **content})
        self.saved_iteration, self.saved_step = position["iteration"], position["step"]

    def save_finished(self) -> None:
        """From the middle of an iteration, save the ones before it, if they can still be had."""
        if self.iteration > self.saved_iteration and (state := self.parts.state_at_snapshot()):
            self.write(self.finished, state)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self.cleanup:
            if self.ended:
                if self.row:  # logged after the loop
                    self.write_row()
            elif error:
                self.rescue(error)
            else:  # the script has left its loop early
                if self.parts.moved or self.row:
                    self.end_iteration()
                self.save_finished()
                self.finish()

    def rescue(self, error: BaseException) -> None:
        # Each part is told. Ranks can save together only if the error met them working apart.
        apart = [part.interrupt(error) for part in self.parts.attached]
        if ranks.world_size() == 1 or any(apart):
            if not isinstance(error, ranks.RankFailed):
                ranks.gather(ranks.RankFailed(f"Rank {ranks.rank()} failed: {describe(error)}"))
            try:
                if self.update_logged:
                    self.end_iteration()
                self.save_finished()
                if self.iteration and not self.parts.moved:
                    self.write_models()
            except UserError as second:  # a full disk, say, which must not hide the first error
                if str(second) != str(error):
                    error.add_note(str(second))
            ranks.leave()
        if self.saved_iteration:
            error.add_note(f"The checkpoint of step {self.saved_step:,} is intact: {self.how_to()}")

    def finish(self) -> None:
        self.end(f"Finished at step {self.step:,}. To score the policy: {self.how_to('--eval')}")

    def end(self, message: str) -> None:
        self.ended = True
        if self.leader:
            self.progress.close()
        self.write_models()
        self.say(message)
        ranks.leave()

    def write_models(self) -> None:
        for part in self.parts.attached:
            if part.write_model(self.folder / "model", self.step):
                self.say(f"from_pretrained loads the model from {self.folder / 'model'}")

    def say(self, message: str) -> None:
        if self.leader:
            print(message, flush=True)

    def how_to(self, action: str = "--resume") -> str:
        return f"{action} --run-dir {shlex.quote(str(self.folder))}"


def run_training(part: object) -> Run | None:
    """The run under way, if this is one of its parts."""
    run = CURRENT.get()
    return run if run and any(part is own for own in run.parts.values()) else None


def load_trained(args: RunFlags, **parts: Stateful) -> dict[str, Any]:
    """Fill `parts` from the run in --run-dir, and return its checkpoint.

    Inside a training loop they are newer than any checkpoint, and are left as they are.
    """
    from shared.resuming import load_checkpoint, read_config, restore

    if run := next(filter(None, map(run_training, parts.values())), None):
        return {"step": run.row.get("step", run.step), "state": {}}
    config = read_config(args)
    checkpoint = load_checkpoint(Path(str(args.run_dir)), config["run_id"])
    require(checkpoint["state"], f"{args.run_dir} has no trained weights yet. Use --resume.")
    restore(checkpoint, parts)
    return checkpoint
