"""On-policy distillation against TRL's DistillationTrainer: seconds a step and peak memory.

    python benchmarks/distill_speed.py --gsm8k train.jsonl

Both sides get the same student, teacher and precision, and the same prompts in the same order.
Both descend the reverse KL: TRL over the whole vocabulary, and we at the sampled token.
TRL's activation checkpointing is off, which is its faster setting. GSM8K is as in grpo_speed.py.
"""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import tyro
from common import in_fresh_process, print_table, read_metrics, save_results, warn_if_busy
from grpo_speed import theirs, trl_options, trl_rows, workloads

from algos import distill_llm as distill
from shared.errors import import_extra

BATCH = 16


def ours(args: distill.Args) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        distill.main(replace(args, run_dir=folder))
        first, *timed = read_metrics(Path(folder))
    return {
        "seconds": (timed[-1]["seconds"] - first["seconds"]) / len(timed),
        "tokens": mean(row["charts/episodic_length"] for row in timed),
    }


def trl_trainer(args: distill.Args, folder: str) -> Any:
    """It has no groups, so each prompt is repeated."""
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer

    rows = [row for row in trl_rows(args) for _ in range(args.group_size)]
    teacher = {"dtype": "bfloat16" if args.precision == "bf16" else "float32"}
    config = DistillationConfig(folder, teacher_model_init_kwargs=teacher, **trl_options(args))
    return DistillationTrainer(args.model, args.teacher, config, Dataset.from_list(rows))


def main(gsm8k: Path | None = None, steps: int = 3, save: Path | None = None) -> None:
    """`steps` are timed, after one that warms up."""
    import_extra("trl", "bench")
    warn_if_busy()
    base = distill.Args(lr=1e-6, iterations=steps + 1, device="cpu")
    results: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        works = workloads(base, Path(folder), gsm8k)
        for (work, args), group in itertools.product(works.items(), (4, 1)):
            args = replace(args, prompts=BATCH // group, group_size=group)
            sides = {"TRL": in_fresh_process(theirs, args, trl_trainer)}
            sides["plainrl"] = in_fresh_process(ours, args)
            results.append({"work": work, "group_size": group, **sides})

    table = []
    for result in results:
        peer, own = result["TRL"], result["plainrl"]
        row = [result["work"], str(result["group_size"])]
        for key in ("seconds", "peak_gb", "tokens"):
            row.append(f"{peer[key]:.1f} / {own[key]:.1f}")
        table.append([*row, f"{peer['seconds'] / own['seconds']:.1f}x"])
    measures = [f"{x}, TRL / plainrl" for x in ("Seconds a step", "Peak GB", "Tokens a reply")]
    print_table(["Work", "Group size", *measures, "Faster by"], table)
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
