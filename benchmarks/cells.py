"""cells.json, the one source of learning results: what each cell runs, and what its runs gave.

A cell's `commands` are in order. Each has a `stage`, a `line` and maybe a `client` or `server`.
`python`, `client_python` and `server_python` name their Python environments (default: main).
{seed} stands for the seed.

    prepare   makes the file or folder `makes`, unless that exists
    before    prints the score of the policy that training starts from
    train     leaves the run folder runs/cells/<id>-<seed>
    after     prints the trained policy's score; without it, the run's own metrics give that
    greedy    prints its score when it acts greedily, to stand beside the training return
    baseline  prints the score of something to compare with, once; the block's `baseline` names it
    remote    the same training as a trainer and a client; shown, but not run

A block's `score` is the key that counts in what is printed, and `also` may name a second.
"""

import json
import math
import re
import statistics
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "benchmarks/cells.json"
CLEAR_GAIN = 0.1  # in success: about two standard errors of a difference on 200 episodes
Cell = dict[str, Any]


def read(path: Path = SOURCE) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def write(source: dict[str, Any], path: Path = SOURCE) -> None:
    """Indented, but with each list of numbers on one line."""
    text = json.dumps(source, indent=1, ensure_ascii=False)
    text = re.sub(
        r"\[\n[-\d.,e\s\[\]]*\]", lambda numbers: json.dumps(json.loads(numbers[0])), text
    )
    draft = path.with_suffix(".tmp")
    draft.write_text(text + "\n", encoding="utf-8")
    draft.replace(path)


def all_cells(source: dict[str, Any]) -> list[Cell]:
    return [cell for block in source["blocks"] for cell in block["cells"]]


def filled(line: str, seed: int) -> str:
    return line.replace("{seed}", str(seed))  # not format(): a prefill may hold braces


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2f}"


def mean_of(cell: Cell, key: str) -> float:
    return statistics.mean(run[key] for run in cell["runs"])


def figure(cell: Cell) -> str:
    """The mean final figure, with the standard deviation over seeds and where it started."""
    if not (runs := cell["runs"]):
        return "not run"
    text = number(mean_of(cell, "final"))
    if len(runs) > 1:
        spread = statistics.stdev(run["final"] for run in runs)
        text += f" ± {spread:,.0f}" if mean_of(cell, "final") >= 10 else f" ± {spread:.2f}"
    return f"{number(mean_of(cell, 'before'))} → {text}" if "before" in runs[0] else text


def further_figures(cell: Cell, block: dict[str, Any]) -> dict[str, str]:
    """By title: the greedy score, a second measure, the gain's standard error, the baseline."""
    first: dict[str, Any] = next(iter(cell["runs"]), {})
    found = {}
    if "greedy" in first:
        found["Greedy"] = number(mean_of(cell, "greedy"))
    if "also_final" in first:
        means = (mean_of(cell, f"also_{key}") for key in ("before", "final"))
        found[block["also"]["title"]] = " → ".join(map(number, means))
    if "error" in first:
        found["Standard error of the gain"] = number(max(run["error"] for run in cell["runs"]))
    if "baseline" in first:
        found[block["baseline"]] = number(first["baseline"])
    return found


def verdict(cell: Cell) -> str:
    """Says so if runs stayed under the cell's `floor`, or did not learn.

    To learn is to gain two standard errors, and to end above the baseline if there is one.
    """
    runs, gain = cell["runs"], cell.get("clear_gain", CLEAR_GAIN)

    def passed(run: dict[str, Any]) -> bool:
        if "before" not in run:
            return run["final"] >= cell["floor"]
        gained = run["final"] - run["before"] >= (2 * run.get("error", 0) or gain) - 1e-9
        return gained and run["final"] > runs[0].get("baseline", -math.inf)

    failed = sum(not passed(run) for run in runs)
    if not failed:
        return ""
    fault = "did not learn" if "before" in runs[0] else f"under {cell['floor']:,}"
    return fault if failed == len(runs) else f"{failed} of {len(runs)} {fault}"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
