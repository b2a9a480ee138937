"""shared.plot on made-up run folders."""

import json
from pathlib import Path

import pytest

from shared import plot
from shared.errors import UserError

pytest.importorskip("matplotlib", reason="needs the plot extra")


def folder(name, values, script="fpo", stride=10, **settings):
    path = Path("runs", name)
    path.mkdir(parents=True)
    config = {"run_id": name, "command": f"python algos/{script}.py", "env": "Hopper", "lr": 0.1}
    (path / "config.json").write_text(json.dumps(config | {"seed": name, "port": name} | settings))
    lines = [{"step": stride * (i + 1), "charts/episodic_return": x} for i, x in enumerate(values)]
    (path / "metrics.jsonl").write_text("".join(json.dumps(x) + "\r\n" for x in lines) + '{"step')


def table(capsys, **settings):
    plot.main(plot.Args([Path("runs")], **settings))
    return [line.strip("| ") for line in capsys.readouterr().out.splitlines() if line[:2] == "| "][
        1:
    ]


def test_seeds_are_grouped_and_compared_at_a_step_that_all_reached(capsys):
    folder("a", [0, 2, 4])
    folder("b", [4, 8], stride=20)
    folder("c", [1, 3], lr=0.2)
    folder("d", [7], script="dppo", env="$\\x|y$")
    folder("empty", [])
    assert table(capsys) == [
        "fpo --env Hopper --lr 0.1 | 2 | 30 | 5 | 1.414 | 4 to 6",
        "fpo --env Hopper --lr 0.2 | 1 | 20 | 3",
        "dppo --env $\\x\\|y$ | 1 | 10 | 7",
    ]
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert table(capsys, smooth=5)[1].endswith("| 20 | 2")


def test_mistakes_are_named(capsys):
    with pytest.raises(UserError, match="no folder runs"):
        table(capsys)
    folder("a", [1])
    with pytest.raises(UserError, match="charts/episodic_return"):
        table(capsys, metric="reward")
    with pytest.raises(UserError, match="Cannot write"):
        table(capsys, out=Path("a.doc"))
