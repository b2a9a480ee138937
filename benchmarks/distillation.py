"""Four ways to teach SmolLM2-135M a task, by held-out success against sampled tokens and time.

    python benchmarks/run_cells.py '*-reversal*'
    python benchmarks/distillation.py --plot docs/distillation.png

The cells train the teacher, a student by distillation, and two by GRPO: one untrained, and one that
has cloned 64 replies. This adds cloning alone. Times leave out loading and the held-out scores.
"""

import itertools
import json
import shlex
import time
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import cells
import tyro
from common import print_table, read_metrics, save_results, train

from algos import grpo_llm as grpo
from shared.cli import parse_args
from shared.errors import import_extra
from shared.hardware import init_torch
from shared.language.envs import TextEnvs
from shared.language.policy import Policy
from shared.language.reports import PHASES, save_episodes

RUNS = Path("runs/cells")
TEACHER = "grpo-reversal-teacher"
WARM = "GRPO after cloning 64 replies"
CELLS = {"GRPO": "grpo-reversal", WARM: "grpo-reversal-warm", "Distillation": "distill-reversal"}
CLONE_STEPS, CLONE_BATCH = (4, 8, 16, 32, 64), 16
GOOD = 0.9  # held-out success


class Point(NamedTuple):
    tokens: int  # sampled so far: by the student, or for cloning by the teacher
    seconds: float
    success: float


def rl_curve(rows: list[dict[str, float]]) -> list[Point]:
    tokens = itertools.accumulate(x["charts/episodes"] * x["charts/episodic_length"] for x in rows)
    seconds = itertools.accumulate(sum(x[f"time/{phase}"] for phase in PHASES) for x in rows)
    return [Point(0, 0, rows[0]["eval/initial_success_rate"])] + [
        Point(round(count), round(spent, 1), row["eval/success_rate"])
        for row, count, spent in zip(rows, tokens, seconds, strict=True)
        if "eval/success_rate" in row
    ]


def success_of(model: Path, task: grpo.Args) -> float:
    with TextEnvs(args := replace(task, model=str(model))) as envs:
        policy = Policy(args, envs.chat, init_torch(args), reference=False)
        return mean(bool(x.success) for x in grpo.held_out(policy, envs, envs.fill_in(args)))


def sample_replies(teacher: Path, task: grpo.Args, file: Path) -> tuple[float, float]:
    """One on each training problem. Returns the tokens and the seconds that a reply takes."""
    count, episodes = CLONE_STEPS[-1] * CLONE_BATCH, list[Any]()
    with TextEnvs(args := replace(task, model=str(teacher), group_size=1)) as envs:
        policy = Policy(args, envs.chat, init_torch(args), reference=False)
        args, start = envs.fill_in(args), time.perf_counter()
        while len(episodes) < count:
            episodes += itertools.chain(*grpo.sample_groups(policy, envs, 64, args))
        seconds = time.perf_counter() - start
    file.unlink(missing_ok=True)
    save_episodes(file, episodes, envs.chat, 1, "train")
    return mean(len(x.sampled) for x in episodes), seconds / len(episodes)


def clone_curve(teacher: Path, task: grpo.Args, folder: Path, lr: float) -> list[Point]:
    """One pass at a constant rate, scored on the way. Each reply is charged when it is used."""
    replies, points, training = folder.with_suffix(".jsonl"), [], 0.0
    tokens, sampling = sample_replies(teacher, task, replies)
    flags = ["--model", task.model, "--data", replies, "--lr", lr, "--no-anneal-lr"]
    flags += ["--batch-size", CLONE_BATCH, "--precision", task.precision, "--seed", task.seed]
    for done, steps in itertools.pairwise((0, *CLONE_STEPS)):
        new = train("clone_llm", folder, *flags, "--threads", 1, "--iterations", steps)[done:]
        training += (new[-1]["seconds"] - new[0]["seconds"]) * len(new) / (len(new) - 1)
        used, success = steps * CLONE_BATCH, success_of(folder / "model", task)
        points.append(Point(round(used * tokens), round(training + used * sampling, 1), success))
    return points


def cloned(seed: int, line: str, lr: float) -> list[Point]:
    """`line` is the GRPO student's command, which names the task and its held-out problems."""
    record = RUNS / f"clone-reversal-{seed}.json"
    if not record.exists():
        task = parse_args(grpo.Args, shlex.split(cells.filled(line, seed))[2:])
        task = replace(task, run_dir=None, threads=1, env_workers=16)
        teacher = RUNS / f"{TEACHER}-{seed}/model"
        record.write_text(json.dumps(clone_curve(teacher, task, record.with_suffix(""), lr)))
    return [Point(*x) for x in json.loads(record.read_bytes())]


def curves_of(seed: int, cloning: list[Point]) -> dict[str, Any]:
    curves = {name: rl_curve(read_metrics(RUNS / f"{x}-{seed}")) for name, x in CELLS.items()}
    tokens, seconds, _ = cloning[0]  # what the warm start took
    curves[WARM] = [Point(x + tokens, round(t + seconds, 1), y) for x, t, y in curves[WARM]]
    return {"seed": seed, **curves, "Cloning": [curves["GRPO"][0], *cloning]}


def first_at(curve: list[Point], success: float) -> Point | None:
    return next((x for x in curve if x.success >= success), None)


def summary(name: str, results: list[dict[str, Any]]) -> list[str]:
    """A row. The last share depends on how long GRPO ran; the cost of reaching GOOD does not."""
    ends = [result[name][-1] for result in results]
    good = [first_at(result[name], GOOD) for result in results]
    goals = [result[WARM][-1] for result in results]
    level = [first_at(x[name], goal.success) for x, goal in zip(results, goals, strict=True)]
    by_seed = [
        [f"{x.success:.2f}" for x in ends],
        [f"{x.tokens:,}" if x else "never" for x in good],
        [f"{x.seconds:.0f}" if x else "never" for x in good],
        [f"{x.tokens / y.tokens:.2f}" if x else "never" for x, y in zip(level, goals, strict=True)],
    ]
    return [name, f"{mean(x.tokens for x in ends):,.0f}", *map(" / ".join, by_seed)]


def draw(results: list[dict[str, Any]], names: list[str], file: Path) -> None:
    figure = import_extra("matplotlib.figure", "bench").Figure((9, 3.3), layout="constrained")
    titles = {"tokens": "Sampled tokens", "seconds": "Seconds of training on one core"}
    for axes, (measure, title) in zip(
        figure.subplots(1, 2, sharey=True), titles.items(), strict=True
    ):
        for (color, name), result in itertools.product(enumerate(names), results):
            x, y = zip(*((getattr(p, measure), p.success) for p in result[name]), strict=True)
            axes.plot(x, y, f"C{color}.-", lw=1, label=name if result is results[0] else None)
        axes.set(xlabel=title, ylim=(0, 1.02))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Held-out success")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(file, dpi=100)


def main(
    seeds: tuple[int, ...] = (),
    clone_lr: float = 1e-4,
    clone_only: bool = False,
    plot: Path | None = None,
    save: Path | None = None,
) -> None:
    """`seeds` are by default the cells' own."""
    cell = {x["id"]: x for x in cells.all_cells(cells.read())}[CELLS["GRPO"]]
    line, names = cell["commands"][0]["line"], [*CELLS, "Cloning"]
    clones = {seed: cloned(seed, line, clone_lr) for seed in seeds or cell["seeds"]}
    if clone_only:
        return
    results = [curves_of(*x) for x in clones.items()]
    titles = [
        "Method",
        "Sampled tokens",
        "Final success",
        f"Tokens to {GOOD}",
        f"Seconds to {GOOD}",
    ]
    titles.append("Share of warm GRPO's tokens to its final success")
    print_table(titles, [summary(name, results) for name in names])
    if plot:
        draw(results, names, plot)
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
