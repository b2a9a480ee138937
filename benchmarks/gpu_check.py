"""Every script briefly on CUDA: against the CPU, eager, compiled, and resumed on the CPU.

    python benchmarks/gpu_check.py --only main --save gpu.md

It downloads nothing: the models and the demonstrations are random stand-ins. The exit status
is 0 only if a check passed and none failed. docs/gpu_check.md describes the groups.
"""

import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tyro
from gpu_checks import control, full_size, language, stand_ins, waits
from gpu_checks.runner import Check, report, run_checks, select
from gpu_checks.training import Bench

from shared.errors import UserError, require
from shared.hardware import choose_device

CHUNKS = {"horizon": 2, "replan": 2}
PRECISIONS = ("fp32", "bf16")


@dataclass
class Args:
    only: tuple[str, ...] = ()
    """Groups or names of checks, with wildcards as in 'fpo.*'. Default: all."""
    list: bool = False
    """Print the selected checks, and run none."""
    device: str = "cuda"
    """cuda or cuda:N. cpu rehearses the checks themselves."""
    save: Path | None = None
    """Append each row to this file too, as its check ends."""
    log: Path | None = None
    """Append all that the checks print to this file. Only a failed one's last lines are shown."""
    timeout: float = 480.0
    """Seconds after which a check has failed."""
    steps: int = 20_480
    """The length of a control run."""


def all_checks(bench: Bench) -> list[Check]:
    """In the order that they run. Nothing is built until then."""
    checks: list[Check] = []

    def add(group: str, name: str, check: Callable[..., str], *given: Any, **settings: Any) -> None:
        checks.append(Check(group, name, partial(check, bench, *given, **settings)))

    def both(group: str, name: str, module: Any, *given: Any, **settings: Any) -> None:
        """For the script that the name begins with."""
        script = name.partition(".")[0]
        add(group, f"{name}.gradient", module.gradient, script, *given, **settings)
        add(group, f"{name}.run", module.run, script, *given, **settings)

    both("main", "ppo_mujoco", control)
    both("main", "ppo_mujoco.categorical", control, env="CartPole")
    both("main", "fpo", control, **CHUNKS)
    both("main", "dppo.flow", control, policy="flow", **CHUNKS)
    both("main", "dppo.diffusion", control, policy="diffusion")
    for script in ("grpo_llm", "reinforce_pp_llm"):
        for precision in PRECISIONS:
            both("main", f"{script}.{precision}", language, precision)

    for precision in PRECISIONS:
        both("scripts", f"ppo_llm.{precision}", language, precision)
    add("scripts", "distill_llm.run", language.distill)
    add("scripts", "clone_llm.run", language.clone)
    add("scripts", "ppo_pixels.run", control.pixels)
    add("scripts", "dppo_pixels.run", control.cameras)
    add("scripts", "ppo_asymmetric.run", control.run, "ppo_asymmetric", num_envs=32)
    add("scripts", "ppo_recurrent.run", control.run, "ppo_recurrent")
    for policy in ("gaussian", "flow", "diffusion"):
        add("scripts", f"clone.{policy}.run", control.clone, policy)
    for script, precision in (("fpo_pi05", "fp32"), ("fpo_pi05", "bf16"), ("dppo_pi05", "bf16")):
        add("scripts", f"{script}.{precision}.run", control.pi05, script, precision)

    for script in ("ppo_mujoco", "fpo", "dppo"):
        both("compile", f"{script}.compiled", control, compile=True)
    for script, precision in (
        ("grpo_llm", "fp32"),
        ("reinforce_pp_llm", "bf16"),
        ("ppo_llm", "bf16"),
    ):
        name = f"{script}.compiled.{precision}.run"
        add("compile", name, language.run, script, precision, compile=True)
    add("compile", "ppo_pixels.compiled.run", control.pixels, compile=True)

    few = {"prompts": 2, "group_size": 4}
    models: dict[str, dict[str, Any]] = {
        "lora": {"lora_rank": 4},
        "images": {"kind": "qwen2_5_vl", "env": [f"{stand_ins.__name__}:Pictures"], **few},
        "hybrid": {"kind": "qwen3_5", **few},
    }
    for group, settings in models.items():
        for precision in PRECISIONS:
            both(group, f"grpo_llm.{group}.{precision}", language, precision, **settings)

    worlds = stand_ins.worlds_on(bench.device)
    for script in ("ppo_mujoco", "fpo", "dppo"):
        add("tensors", f"{script}.tensors.run", control.run, script, **worlds)
        add("tensors", f"{script}.tensors.waits", waits.control, script, True)
    add("tensors", "ppo_mujoco.host.waits", waits.control, "ppo_mujoco", False)
    add("tensors", "grpo_llm.decoding.waits", waits.decoding)

    add("torchrun", "grpo_llm.torchrun.fp32.run", language.sharded, "grpo_llm", "fp32")
    name = "ppo_llm.torchrun.bf16.run"
    add("torchrun", name, language.sharded, "ppo_llm", "bf16", shard_checkpoints="True")

    for task in ("Hopper", "Ant"):
        add("warp", f"warp.{task.lower()}.steps", control.warp_steps, f"{task}-v5")
    add("warp", "ppo_asymmetric.warp.run", control.quadruped)
    add("warp", "ppo_mujoco.warp.run", control.on_warp)

    add("3b", "3b.eager.speed", full_size.speed)
    add("3b", "3b.eager.update", full_size.update)
    add("3b", "3b.compiled.speed", full_size.speed, compile=True)
    return checks


def title(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "A rehearsal on the CPU"
    return f"{name}, with torch {torch.__version__} and Python {sys.version.split()[0]}\n"


def main(args: Args) -> int:
    """Returns the exit status."""
    require(0 < args.timeout <= 86_400, "--timeout must be above 0, and at most a day.")
    with tempfile.TemporaryDirectory() as folder:
        device = choose_device("cpu" if args.list else args.device)
        bench = Bench(device, Path(folder), args.steps)
        checks = select(all_checks(bench), args.only)
        if args.list:
            print(*(f"{check.group:<10}{check.name}" for check in checks), sep="\n")
            return 0
        for path in filter(None, (args.save, args.log)):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.open("a").close()
            except OSError as error:
                raise UserError(f"Cannot write to {path} ({error}).") from error
        report(title(device), args.save)
        log = args.log or Path(folder, "log")
        return run_checks(checks, log, args.save, args.timeout, bench.prepare)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    try:
        sys.exit(main(tyro.cli(Args, description=__doc__.partition("\n")[0])))
    except UserError as error:
        sys.exit(f"error: {error}")
