"""cells.json, what is generated from it, and the coverage page in a real browser."""

import copy
import importlib
import inspect
import json
import shlex
import shutil
from pathlib import Path

import build_docs
import cells
import pytest
import run_cells
import tyro
from helpers import ROOT, rows, until

from shared.errors import UserError

SOURCE = cells.read()
CELLS = {cell["id"]: cell for cell in cells.all_cells(SOURCE)}


def test_nothing_generated_is_stale():
    assert not list(build_docs.stale(SOURCE)), "run python benchmarks/build_docs.py"


def test_a_changed_result_makes_the_page_the_picture_and_the_table_stale():
    changed = copy.deepcopy(SOURCE)
    changed["blocks"][0]["cells"][0]["runs"][0]["final"] += 500
    changed["blocks"][0]["cells"][0]["note"] = "<script>"
    files = {path.name: text for path, text in build_docs.stale(changed).items()}
    assert files.keys() == {"coverage.html", "coverage.svg", "benchmarks.md"}
    assert "&lt;script&gt;" in files["coverage.html"]


def test_an_excerpt_is_the_scripts_own_code():
    from algos import fpo

    assert inspect.getsource(fpo.gae) in build_docs.excerpt("algos/fpo.py", "gae")


def test_every_cell_is_listed():
    from envs import LANGUAGE_TASKS

    pairings = ("ppo", "fpo", "dppo-flow", "dppo-diffusion")
    tasks = ("hopper", "halfcheetah", "walker2d", "pusht")
    wanted = {f"{pairing}-{task}" for pairing in pairings for task in tasks}
    assert {cell["task"] for cell in CELLS.values()} >= LANGUAGE_TASKS.keys() - {"openenv"}
    wanted |= {f"{script}-{task}" for script in ("fpo", "dppo") for task in ("dots", "libero")}
    wanted |= {"dppo-pixels-pusht", "dppo-pixels-frozen-pusht"}
    others = ("ant", "humanoid", "compare", "pick_tool", "furuta", "pixels-doorkey")
    assert CELLS.keys() >= wanted | {f"ppo-{task}" for task in others}
    assert all([run["seed"] for run in c["runs"]] in (c["seeds"], []) for c in CELLS.values())


@pytest.mark.parametrize("name", CELLS)
def test_every_listed_command_parses(name):
    (train,) = (command for command in CELLS[name]["commands"] if command["stage"] == "train")
    assert f"--run-dir runs/cells/{name}-{{seed}}" in train["line"]
    for command in CELLS[name]["commands"]:
        assert {command[x] for x in command if x.endswith("python")} <= {*SOURCE["pythons"]}
        for line in filter(None, map(command.get, ("line", "client", "server"))):
            _, first, *flags = shlex.split(cells.filled(line, 1))
            path = flags.pop(0) if first == "-m" else first.removesuffix(".py").replace("/", ".")
            module = importlib.import_module(path.removeprefix("benchmarks."))
            if getattr(getattr(module, "Args", None), "__module__", "") != module.__name__:
                # Its flags are a function's parameters.
                named = {flag[2:].replace("-", "_"): 0 for flag in flags if flag.startswith("--")}
                inspect.signature(module.main).bind(**named)
            else:
                tyro.cli(module.Args, args=flags)


def test_figures_and_verdicts():
    cell = {"floor": 1100, "runs": [{"final": x} for x in (1000, 2000, 3000)]}
    assert (cells.figure(cell), cells.verdict(cell)) == ("2,000 ± 1,000", "1 of 3 under 1,100")
    cell = {"runs": [{"before": 0.5, "final": 0.55}]}
    assert (cells.figure(cell), cells.verdict(cell)) == ("0.50 → 0.55", "did not learn")
    assert (cells.figure({"runs": []}), cells.verdict({"runs": []})) == ("not run", "")


def test_a_gain_counts_only_beyond_two_of_its_standard_errors():
    def row(problem, step, won, split="validation"):
        turns = [{"span": [1, 2]}]
        about = {"text": f"{problem}{won}", "turns": turns, "source": None, "reward": step}
        return json.dumps({"split": split, "step": step, "success": bool(won), **about})

    # a gains 1, and is asked twice. b gains 0, by its last score. Training episodes do not count.
    scores = [("a", 0, 0), ("a", 0, 0), ("a", 9, 1), ("a", 9, 1), ("b", 0, 1), ("b", 5, 0)]
    scores += [("b", 9, 1), ("c", 0, 0, "train"), ("c", 9, 1, "train")]
    Path("episodes.jsonl").write_text("\n".join(row(*score) for score in scores))
    assert run_cells.error_of_gain(Path()) == pytest.approx(0.5)
    # One question about two pictures is two problems. Without the pictures it is too few.
    asked = [json.loads(row("a", *score)) for score in ((0, 0), (0, 1), (9, 1), (9, 1))]
    pictured = [x | {"images": 1, "problem": i % 2} for i, x in enumerate(asked)]
    Path("episodes.jsonl").write_text("\n".join(map(json.dumps, pictured)))
    assert run_cells.error_of_gain(Path()) == pytest.approx(0.5)
    Path("episodes.jsonl").write_text("\n".join(map(json.dumps, asked)))
    with pytest.raises(UserError, match="fewer than two problems"):
        run_cells.error_of_gain(Path())
    for error, verdict in ((0.14, ""), (0.16, "did not learn")):
        cell = {"runs": [{"before": 0.2, "final": 0.5, "error": error, "baseline": 0.25}]}
        assert cells.verdict(cell) == verdict
    shown = cells.further_figures(cell, {"baseline": "Random"})
    assert shown == {"Standard error of the gain": "0.16", "Random": "0.25"}


def test_every_seed_must_end_above_the_baseline_that_the_first_measured():
    runs = [{"before": 0.0, "final": final, "error": 0.05} for final in (0.6, 0.5, 0.4)]
    runs[0]["baseline"] = 0.5
    assert cells.verdict({"runs": runs}) == "2 of 3 did not learn"


def test_a_cell_trains_through_its_server(tiny, monkeypatch):
    sizes = "--iterations 1 --prompts 2 --group-size 2 --max-new-tokens 2 --eval-every 0"
    line = f"python algos/grpo_llm.py --model {tiny('qwen2')} --env compare {sizes} --run-dir run"
    command = {"line": f"{line} --env-servers 127.0.0.1:9000"}
    command["server"] = "python -m envs.serve --env compare --workers 2"
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    run_cells.execute(command, 1, {"main": {"setup": ""}})
    assert [row["charts/episodes"] for row in rows("run")] == [4]


def test_a_cell_is_run_once_and_its_results_come_from_its_folder(monkeypatch):
    sizes = "--num-envs 2 --num-steps 8 --minibatch-size 8 --total-steps 64"
    script, client = "python algos/fpo.py --env remote", "python -m envs.client --env TwoGoals"
    folder = "--run-dir runs/cells/toy-{seed}"
    train = {"stage": "train", "line": f"{script} {sizes} --seed {{seed}} {folder}"}
    after = {"stage": "after", "line": f"{script} --eval {folder}", "client": client}
    commands = [train | {"client": f"{client} --num-envs 2"}, after]
    toy = {"id": "toy", "seeds": [4], "commands": commands, "runs": []}
    block = {"curve": "charts/success_rate", "cells": [toy, toy | {"id": "big", "seeds": []}]}
    source = Path("cells.json")
    cells.write({"pythons": {"main": {"setup": ""}}, "blocks": [block]}, source)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    run_cells.main(source=source)
    (run,), unrun = (cell["runs"] for cell in cells.all_cells(cells.read(source)))
    logged = [
        [row["step"], round(row["charts/success_rate"], 3)] for row in rows("runs/cells/toy-4")
    ]
    assert (run["seed"], run["steps"], run["curve"], unrun) == (4, 64, logged, [])
    assert run["final"] == json.loads(Path("runs/cells/toy-4/cell.json").read_text())["final"]

    written = source.read_text()
    monkeypatch.setattr(run_cells, "execute", None)
    run_cells.main(("t*",), source=source)
    assert source.read_text() == written
    with pytest.raises(UserError, match="No cell is nothing"):
        run_cells.main(("nothing",), source=source)


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("miniwob", reason="needs the miniwob extra, for its browser")
    if not shutil.which("chromedriver"):
        pytest.skip("needs Chromium and its driver")
    from envs.agents.browser import Browser  # which can reach no host

    made = Browser()
    yield made.driver
    made.close()


def visit(browser, anchor="", width=1200):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.get("about:blank")
    browser.get((ROOT / "docs/coverage.html").as_uri() + anchor)


def found(browser, selector, value="e.textContent"):
    script = f"return [...document.querySelectorAll(arguments[0])].map(e => {value})"
    return browser.execute_script(script, selector)


def open_cells(browser):
    panels = found(browser, ".panel:not([hidden])", "e.id.slice(6)")
    assert panels == found(browser, "[aria-current]", "e.id.slice(4)")
    return panels


def test_clicks_show_a_cells_commands_and_mark_what_differs(browser):
    visit(browser)
    first = [block["cells"][0]["id"] for block in SOURCE["blocks"]]
    assert open_cells(browser) == first and not found(browser, ".panel mark")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []

    browser.find_element("id", "cov-fpo-hopper").click()
    assert open_cells(browser) == ["fpo-hopper", *first[1:]]
    assert browser.current_url.endswith("#cov-fpo-hopper")
    folder = "runs/cells/fpo-hopper-1"
    both = ["algos/fpo.py", "1", folder]  # PPO has other seeds
    assert found(browser, "#panel-fpo-hopper mark") == [*both, "algos/fpo.py", folder, *both, "16"]
    train, greedy, remote = CELLS["fpo-hopper"]["commands"]
    lines = train["line"], greedy["line"], remote["line"], remote["client"]
    assert found(browser, "#panel-fpo-hopper pre") == [cells.filled(x, 1) for x in lines]

    browser.find_element("id", "cov-fpo-walker2d").click()
    browser.back()
    until(lambda: open_cells(browser)[0] == "fpo-hopper", 10)
    assert found(browser, "#panel-fpo-hopper mark") == ["Hopper", folder, folder, folder, "Hopper"]


def test_a_link_opens_its_cell_and_a_phone_needs_no_sideways_scrolling(browser):
    visit(browser, "#cov-fpo-libero", width=360)
    assert "fpo-libero" in open_cells(browser)
    in_view = "e.getBoundingClientRect().top < innerHeight && e.getBoundingClientRect().bottom > 0"
    until(lambda: found(browser, "#panel-fpo-libero", in_view) == [True], 10)
    assert found(browser, "#cov-fpo-libero b") == ["not run"]
    for name in CELLS:
        browser.execute_script("document.getElementById(arguments[0]).click()", f"cov-{name}")
        assert found(browser, "html", "e.scrollWidth <= e.clientWidth") == [True], name
    assert all(found(browser, "a[href^='#']", "!!document.getElementById(e.hash.slice(1))"))
    visit(browser, "#cov-nothing")
    assert len(open_cells(browser)) == len(SOURCE["blocks"])


@pytest.mark.parametrize("clipboard", ["", "navigator.clipboard.writeText = null"])
def test_the_keyboard_reaches_a_command_and_copies_it(browser, clipboard):
    from selenium.webdriver import ActionChains, Keys

    visit(browser)
    browser.execute_script(clipboard)
    moves = [Keys.ARROW_RIGHT] * (2 if clipboard else 1)
    ActionChains(browser).send_keys(
        Keys.TAB, *moves, Keys.ENTER, Keys.TAB, Keys.TAB, Keys.ENTER
    ).perform()
    cell = SOURCE["blocks"][0]["cells"][len(moves)]
    assert open_cells(browser)[0] == cell["id"]
    until(lambda: "Copied" in found(browser, "button"), 10)
    browser.execute_script("document.body.appendChild(document.createElement('textarea')).focus()")
    ActionChains(browser).key_down(Keys.CONTROL).send_keys("v").key_up(Keys.CONTROL).perform()
    line = cells.filled(cell["commands"][0]["line"], cell["seeds"][0])
    assert found(browser, "textarea", "e.value") == [line]
