"""Run the cells of cells.json, and write what their run folders hold into it and into the docs.

    python benchmarks/run_cells.py ppo-hopper 'fpo-*'

Finished runs under runs/cells are skipped and others resumed, so empty it after changing a script.
"""

import fnmatch
import json
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import build_docs
import cells
import numpy as np
import tyro
from cells import ROOT, Cell, filled
from common import machine, read_metrics
from filelock import FileLock

from shared.errors import reported, require

CURVE_POINTS = 25
SCORING = ("before", "after", "greedy")  # the stages that print a score for every seed


def words_of(line: str, python: str, pythons: dict[str, Any]) -> list[str]:
    """The checkout's files are named in full, so that the runs can go in any folder."""
    path = ROOT / pythons[python].get("path", sys.executable)
    require(path.exists(), f"There is no {path}. In the checkout, run: {pythons[python]['setup']}")
    _, first, *rest = shlex.split(line)
    return [str(path), first if first == "-m" else str(ROOT / first), *rest]


def execute(command: dict[str, Any], seed: int, pythons: dict[str, Any], *more: str) -> str:
    """Run a command, with its client or server if it has one. Returns what it printed."""
    python = command.get("python", "main")
    lines = [[*words_of(filled(command["line"], seed), python, pythons), *more]]
    with socket.create_server(("127.0.0.1", 0)) as spare:  # so that cells can run side by side
        port = str(spare.getsockname()[1])
    for side, flags in (
        ("client", ["--port", port]),
        ("server", ["--env-servers", f"127.0.0.1:{port}"]),
    ):
        if side in command:
            python = command.get(f"{side}_python", "main")
            lines[0] += flags
            lines.append([*words_of(filled(command[side], seed), python, pythons), "--port", port])
    with ExitStack() as stack:
        output = stack.enter_context(tempfile.TemporaryFile("w+"))
        processes: list[subprocess.Popen] = []
        for line in lines:
            process = subprocess.Popen(line, stdout=subprocess.DEVNULL if processes else output)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        # A trainer would wait for ever for a client that has failed.
        while processes[0].poll() is None and not any(process.poll() for process in processes):
            time.sleep(0.1)
        require(processes[0].poll() == 0, f"This failed, as shown above: {shlex.join(lines[0])}")
        output.seek(0)
        return output.read()


def thinned(rows: list[dict[str, float]], metric: str) -> list[list[float]]:
    """The last step and the mean value of each of CURVE_POINTS stretches."""
    points = np.array([(row["step"], row[metric]) for row in rows if metric in row])
    parts = np.array_split(points, min(CURVE_POINTS, len(points)))
    return [[int(part[-1, 0]), rounded(part[:, 1].mean())] for part in parts]


def rounded(value: float) -> float:
    return round(value) if abs(value) >= 10 else round(float(value), 3)


def error_of_gain(folder: Path) -> float:
    """The standard error of the gain in held-out success. Episodes on one problem count as one."""
    wins: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in map(json.loads, (folder / "episodes.jsonl").read_bytes().splitlines()):
        if row["split"] == "validation":
            prompt = row["text"][: row["turns"][0]["span"][0]]
            picture = row["problem"] if row.get("images") else None  # the text does not show it
            wins[repr((prompt, picture, row["source"]))][row["step"]].append(bool(row["success"]))
    gains = [np.mean(x[max(x)]) - np.mean(x[0]) for x in wins.values() if len(x) > 1]
    require(len(gains) > 1, f"{folder} scored fewer than two problems both before and after.")
    return float(np.std(gains, ddof=1) / len(gains) ** 0.5)


def run(cell: Cell, seed: int, block: dict[str, Any], pythons: dict[str, Any], extra: str) -> Any:
    folder = Path(f"runs/cells/{cell['id']}-{seed}")
    record = folder / "cell.json"
    measures = {"": block.get("score", "success_rate"), "also_": block.get("also", {}).get("score")}
    if not record.exists():
        about, scores = machine(), dict[str, Any]()
        for command in cell["commands"]:
            stage = command["stage"]
            if stage == "prepare" and not Path(filled(command["makes"], seed)).exists():
                execute(command, seed, pythons)
            elif stage == "train":
                resume = ["--resume"] * (folder / "config.json").exists()
                execute(command, seed, pythons, *resume, *shlex.split(extra))
            elif stage in SCORING or (stage, seed) == ("baseline", cell["seeds"][0]):
                score = json.loads(execute(command, seed, pythons).splitlines()[-1])
                name = "final" if stage == "after" else stage
                scores |= {x + name: rounded(score[k]) for x, k in measures.items() if k in score}
        hardware = f"{about['cpu']}, {about['cores']} core{'s' * (about['cores'] > 1)}"
        record.write_text(json.dumps({**scores, "hardware": hardware, "commit": about["commit"]}))

    rows, result = read_metrics(folder), json.loads(record.read_text())
    for prefix, name in measures.items():  # a language run scores itself
        if f"eval/initial_{name}" in rows[0]:
            result[f"{prefix}before"] = rounded(rows[0][f"eval/initial_{name}"])
            result[f"{prefix}final"] = rounded(rows[-1][f"eval/{name}"])
    if "final" not in result:
        result["final"] = rounded(rows[-1][block["final"]])
    if (folder / "episodes.jsonl").exists():
        result["error"] = rounded(error_of_gain(folder))
    result |= {"steps": rows[-1]["step"], "seconds": round(rows[-1]["seconds"])}
    return {"seed": seed, **result, "curve": thinned(rows, block["curve"])}


def main(
    patterns: Annotated[tuple[str, ...], tyro.conf.Positional] = ("*",),
    extra: str = "",
    source: Path = cells.SOURCE,
) -> None:
    """`patterns` are cells' ids. Add flags that change no result as --extra="--env-workers 1"."""
    content = cells.read(source)
    ids = [cell["id"] for cell in cells.all_cells(content)]
    for pattern in patterns:
        require(fnmatch.filter(ids, pattern), f"No cell is {pattern}. There are: {', '.join(ids)}")
    for block in content["blocks"]:
        for cell in block["cells"]:
            if not any(fnmatch.fnmatch(cell["id"], pattern) for pattern in patterns):
                continue
            if not cell["seeds"]:
                print(f"{cell['id']}: skipped, as it lists no seeds in {source.name}")
                continue
            # All seeds are replaced at once, so a cell never mixes two versions of a script.
            cell["runs"] = [run(cell, x, block, content["pythons"], extra) for x in cell["seeds"]]
            print(f"{cell['id']}: {cells.figure(cell)}", flush=True)
            with FileLock("runs/cells/.lock"):  # another runner may be at work on other cells
                latest = cells.read(source)
                {x["id"]: x for x in cells.all_cells(latest)}[cell["id"]]["runs"] = cell["runs"]
                cells.write(latest, source)
                if source == cells.SOURCE:
                    build_docs.main()


if __name__ == "__main__":
    with reported():
        tyro.cli(main)
