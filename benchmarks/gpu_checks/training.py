"""What the checks of all scripts share: comparing gradients, and a short run that is resumed."""

import gc
import importlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from common import read_metrics

from shared.hardware import choose_device, seed_generators

CPU = torch.device("cpu")


class Bench(NamedTuple):
    device: torch.device
    folder: Path  # for stand-ins and runs; it lasts as long as the command
    steps: int  # of a control run

    def prepare(self) -> None:
        """So that a check's result does not depend on which others were selected."""
        os.environ["XDG_STATE_HOME"] = str(self.folder)  # for the receipts that runs leave
        choose_device(str(self.device))
        torch.set_num_threads(1)
        seed_generators(0)
        torch.compiler.reset()
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)

    def script(self, name: str, **settings: Any) -> tuple[Any, Any]:
        """The module, and its Args for this device and a new run folder."""
        script = importlib.import_module(f"algos.{name}")
        run_dir = tempfile.mkdtemp(dir=self.folder)
        return script, script.Args(device=str(self.device), run_dir=run_dir, **settings)


def compare_gradients(reference: list[Any], other: list[Any], tolerance: float) -> str:
    """Two lists of parameters, by the gradient that differs most."""
    floor = 1e-3 * max(p.grad.norm() for p in reference)  # some are zero but for rounding
    pairs = zip(reference, other, strict=True)
    gaps = [(a.grad - b.grad.cpu()).norm() / (a.grad.norm() + floor) for a, b in pairs]
    gap = torch.stack(gaps).max().item()  # Python's max would pass over a NaN
    assert gap < tolerance, f"a gradient differs from the CPU's by {gap:.1e}"
    return f"gradients within {gap:.0e} of the CPU's"


def within(rows: list[dict[str, float]], limits: dict[str, float]) -> list[str]:
    """The largest value of each `checks/` metric, which must be under its limit."""
    found = []
    for name, limit in limits.items():
        values = [row.get(f"checks/{name}", torch.nan) for row in rows]  # a NaN is not logged
        worst = torch.tensor(values).max().item()
        assert worst < limit, f"{name} is {worst:.1e}, and the limit is {limit:g}"
        found.append(f"{name} {worst:.0e}")
    return found


def resume_on_cpu(main: Callable[[Any], None], args: Any, limits: dict[str, float]) -> str:
    """Go on with a finished run for as long again, uncompiled, and check all its rows."""
    first = read_metrics(Path(args.run_dir))
    length = "iterations" if hasattr(args, "iterations") else "total_steps"
    changes = {length: 2 * getattr(args, length), "resume": True, "device": "cpu"}
    if getattr(args, "compile", False):
        changes["compile"] = False
    main(replace(args, **changes))
    rows = read_metrics(Path(args.run_dir))
    assert len(rows) == 2 * len(first), f"{len(first)} rows, and {len(rows)} after the resume"
    here, cpu = (median(r["charts/SPS"] for r in part) for part in (first, rows[len(first) :]))
    return "; ".join([f"SPS {here:,.0f}, then {cpu:,.0f} on the CPU", *within(rows, limits)])


def train_and_resume(main: Callable[[Any], None], args: Any, limits: dict[str, float]) -> str:
    """Train on the device, resume on the CPU, then evaluate on the device."""
    main(args)
    detail = resume_on_cpu(main, args, limits)
    few = {"eval_episodes": 2} if hasattr(args, "eval_episodes") else {}
    main(replace(args, eval=True, **few))
    return detail
