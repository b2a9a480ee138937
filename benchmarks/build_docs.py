"""Generate the coverage page, its still, and the docs' result tables and code excerpts.

    python benchmarks/build_docs.py

In Markdown, it fills what lies between <!-- table: BLOCK --> or <!-- code: FILE NAME... --> and the
next <!-- end -->. With --check it writes nothing, and fails if anything is stale.
"""

import ast
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import cells
import jinja2
import tyro
from cells import ROOT, Cell, duration, number

CHART = 160, 56  # a curve's width and height
STAGES = {"prepare": "Prepare", "before": "Score the start", "train": "Train", "after": "Score"}
STAGES |= {"greedy": "Score it greedily"}
STAGES |= {"baseline": "Score the baseline", "remote": "Or train through a client"}


def chart(cell: Cell, block: dict[str, Any]) -> dict[str, Any]:
    """A polyline for each seed, and the height of the published figure. A task has one scale."""
    curves = [run["curve"] for run in cell["runs"]]
    peers = [other for other in block["cells"] if other["task"] == cell["task"]]
    values = [y for other in peers for run in other["runs"] for _, y in run["curve"]]
    values += [other.get("published", {}).get("value", 0) for other in peers]
    low, high, (width, height) = min(0, *values), max(1, *values), CHART
    end = max((curve[-1][0] for curve in curves), default=1)

    def level(y: float) -> str:
        return f"{height * (high - y) / (high - low):.1f}"

    lines = [" ".join(f"{width * x / end:.1f},{level(y)}" for x, y in curve) for curve in curves]
    published = cell.get("published", {}).get("value")
    return {"lines": lines, "published": published and level(published), "top": number(high)}


def peer(cell: Cell) -> str:
    """A published figure has a `value` only where it measures what ours does."""
    if not (published := cell.get("published")):
        return ""
    return f"{'published' if 'value' in published else 'other setting'}: {published['figure']}"


def shown(source: dict[str, Any]) -> list[dict[str, Any]]:
    """The blocks, with all that the templates print."""
    blocks = []
    for block in source["blocks"]:
        rows: dict[str, list[Cell]] = {}
        for cell in block["cells"]:
            seed, commands = next(iter(cell["seeds"]), 1), []
            for command in cell["commands"]:
                others = [(x, x, f"{x}_python") for x in ("client", "server") if x in command]
                for side, line, python in [
                    ("trainer" if others else "", "line", "python"),
                    *others,
                ]:
                    title = STAGES[command["stage"]] + (f": {side}" if side else "")
                    text = cells.filled(command[line], seed)
                    commands.append((title, command.get(python, "main"), text))
            name = cell["method" if block["rows"] == "task" else "task"]
            view = {"figure": cells.figure(cell), "verdict": cells.verdict(cell), "name": name}
            view |= {"peer": peer(cell), "further": cells.further_figures(cell, block)}
            view = cell | view | {"chart": chart(cell, block), "commands": commands}
            rows.setdefault(cell[block["rows"]], []).append(view)
        blocks.append(block | {"rows": rows})
    return blocks


def table(block: dict[str, Any]) -> str:
    rows = []
    for cell in (cell for cell in block["cells"] if cell["runs"]):
        runs, result = cell["runs"], filter(None, [cells.figure(cell), cells.verdict(cell)])
        row = {
            "Task": cell["task"],
            "Method": f"[{cell['method']}](coverage.html#cov-{cell['id']})",
        }
        row["Result"] = ", ".join(result)
        if any(len(other["runs"]) > 1 for other in block["cells"]):
            row["By seed"] = " / ".join(number(run["final"]) for run in runs)
        row |= cells.further_figures(cell, block)
        row["Steps"] = f"{max(run['steps'] for run in runs):,}"
        rows.append(row | {"Slowest run": duration(max(run["seconds"] for run in runs))})
    titles = list(max(rows, key=len, default=["Task"]))
    lines = [titles, ["---"] * len(titles), *([row.get(x, "") for x in titles] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def excerpt(file: str, *names: str) -> str:
    """Functions of a script as they stand in it. Agent.act names a method."""
    text, parts = (ROOT / file).read_text(), []
    for name in names:
        node: Any = ast.parse(text)
        for part in name.split("."):
            node = {getattr(child, "name", None): child for child in node.body}[part]
        first = min(x.lineno for x in (node, *node.decorator_list))
        parts.append(textwrap.dedent("\n".join(text.splitlines()[first - 1 : node.end_lineno])))
    return "```python\n" + "\n\n\n".join(parts) + "\n```"


def generated(source: dict[str, Any]) -> dict[Path, str]:
    """What each file should hold."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT / "benchmarks/templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"number": number, "duration": duration}
    files = {
        ROOT / "docs" / name: templates.get_template(name).render(source, blocks=shown(source))
        for name in ("coverage.html", "coverage.svg")
    }

    def fill(marker: re.Match) -> str:
        blocks = {block["id"]: block for block in source["blocks"]}
        body = table(blocks[marker[3]]) if marker[2] == "table" else excerpt(*marker[3].split())
        return f"{marker[1]}\n\n{body}\n\n<!-- end -->"

    for page in (ROOT / "docs").glob("*.md"):
        pattern = r"(?ms)^(<!-- (table|code): ([^\n]*) -->).*?<!-- end -->"
        files[page] = re.sub(pattern, fill, page.read_text(encoding="utf-8"))
    return files


def stale(source: dict[str, Any]) -> dict[Path, str]:
    def holds(path: Path, text: str) -> bool:
        return path.exists() and path.read_text(encoding="utf-8") == text

    return {path: text for path, text in generated(source).items() if not holds(path, text)}


def main(check: bool = False) -> None:
    files = stale(cells.read())
    if check and files:
        sys.exit(f"Stale: {', '.join(x.name for x in files)}. Run python benchmarks/build_docs.py")
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    tyro.cli(main)
