"""The two promises to each release: its programs keep working, and its run folders open whole."""

import ast
import importlib
import importlib.util
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import ROOT, checkpoint, rows, untimed
from small_runs import FLAGS, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from shared.language.sampler import TokenSampler
from shared.resuming import IMPLIED

RELEASE = "0f7fe72"  # format version 1
LONGER = {"clone": ("--total-steps", 400), "llm": ("--iterations", 4), "": ("--total-steps", 192)}
MAIN = ["ppo_mujoco", "fpo", "dppo", "grpo_llm", "reinforce_pp_llm"]
every_script = pytest.mark.parametrize("name", FLAGS)


@pytest.fixture(autouse=True)
def recorded_runs(scratch_folder):
    shutil.copytree(ROOT / "tests/released_runs", ".", dirs_exist_ok=True)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A checkout of the release."""
    folder = tmp_path_factory.mktemp("release")
    archive = ["git", "-C", ROOT, "archive", "-o", folder / "release.tar", RELEASE]
    if not shutil.which("git") or subprocess.run(archive, capture_output=True).returncode:
        pytest.skip(f"needs a git history that holds {RELEASE}")
    shutil.unpack_archive(folder / "release.tar", folder)
    return folder


@pytest.fixture(scope="session")
def rerun(release, tmp_path_factory):
    """The small runs as the release makes them on this machine, whose rounding is its own."""
    pytest.importorskip("peft", reason="needs the lora extra")
    folder = tmp_path_factory.mktemp("rerun")
    path = os.pathsep.join(str(release / part) for part in (".", "tests", "benchmarks"))
    command = [sys.executable, "-P", ROOT / "tests/small_runs.py"]
    subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": path}, check=True)
    return folder


def released_script(release, name):
    """It imports today's shared/."""
    spec = importlib.util.spec_from_file_location(f"released_{name}", release / f"algos/{name}.py")
    sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def evaluate_and_resume(script, name, capsys):
    if name == "grpo_llm":
        pytest.importorskip("peft", reason="needs the lora extra")
    longer = next(flags for ending, flags in LONGER.items() if name.endswith(ending))
    logs = {path.name: rows(name, path.name) for path in Path(name).glob("*.jsonl")}
    saved = checkpoint(name)

    run(script, "--eval", "--run-dir", name)
    score = json.loads(re.search(r"\{.*\}", capsys.readouterr().out)[0])
    assert score["step"] == saved["step"] and score["episodes"] > 1
    if "llm" in name:
        assert score["episodic_return"] == logs["metrics.jsonl"][-1]["eval/episodic_return"]

    run(script, "--resume", "--run-dir", name, *longer)
    for log, before in logs.items():
        after = rows(name, log)
        assert after[: len(before)] == before and len(after) > len(before)
    assert rows(name)[-1].keys() >= {key for key in logs["metrics.jsonl"][-1] if "losses" in key}
    assert checkpoint(name)["state"].keys() >= saved["state"].keys()
    plotted = EventAccumulator(name).Reload().Scalars("charts/SPS")
    assert [event.step for event in plotted] == [row["step"] for row in rows(name)]


@every_script
def test_a_released_run_is_evaluated_and_resumed(name, capsys):
    evaluate_and_resume(importlib.import_module(f"algos.{name}"), name, capsys)


@every_script
def test_a_released_script_runs_on_todays_shared(release, name, capsys):
    script = released_script(release, name)
    before = rows(name)
    evaluate_and_resume(script, name, capsys)
    run(script, *FLAGS[name].split(), "--run-dir", "new")
    assert len(rows("new")) == len(before) and rows("new")[0].keys() >= before[0].keys()


def draw_as_recorded(monkeypatch, path):
    """Continuous batching deals the random numbers out in another order, so replay the tokens."""
    unused, scripts = list(map(json.loads, path.read_text().splitlines())), {}
    draw = TokenSampler.draw

    def replay(sampler, hidden):
        if sampler.generator is None:
            yield from draw(sampler, hidden)
            return
        log_probs = sampler.model.next_token_log_probs(hidden)
        for episode, of_row in zip(list(sampler.under_way), log_probs, strict=True):
            so_far = sampler.rows[episode].tokens
            if episode not in scripts:
                scripts[episode] = next(x for x in unused if x[: len(so_far)] == so_far)
                unused.remove(scripts[episode])
            token = scripts[episode][len(so_far)]
            yield token, of_row[token].item()

    monkeypatch.setattr(TokenSampler, "draw", replay)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("name", MAIN)
def test_the_releases_settings_give_its_weights(release, rerun, name, copied, monkeypatch):
    script = released_script(release, name) if copied else importlib.import_module(f"algos.{name}")
    config = IMPLIED | json.loads((rerun / name / "config.json").read_text())
    settings = {x.name: config[x.name] for x in fields(script.Args) if x.name in config}
    part, tolerance = ("policy", 1e-5) if "llm" in name else ("agent", 0)
    if part == "policy":
        draw_as_recorded(monkeypatch, rerun / f"{name}.tokens")
    script.main(script.Args(**settings | {"run_dir": "new"}))
    ours, theirs = (checkpoint(folder)["state"][part] for folder in ("new", rerun / name))
    assert_close(ours.get("weights", ours), theirs.get("weights", theirs), atol=tolerance, rtol=0)
    for our_row, their_row in zip(untimed("new"), untimed(rerun / name), strict=True):
        assert {key: our_row[key] for key in their_row} == pytest.approx(their_row, abs=tolerance)


def released_definitions(release):
    for folder in ("algos", "shared", "envs"):
        for path in sorted((release / folder).rglob("[a-z]*.py")):
            module = ".".join(path.relative_to(release).with_suffix("").parts)
            yield from ((module, node) for node in ast.parse(path.read_text()).body)


def takes_the_arguments(function, released):
    """In the same order and under the same names, with defaults for any new ones."""
    names = [argument.arg for argument in released.args.args]
    today = inspect.signature(function)
    try:
        today.bind(*names, **{argument.arg: None for argument in released.args.kwonlyargs})
    except TypeError:
        return False
    known = [new for new in today.parameters if new in names or new == "self"]
    return all(name in known or name.startswith("_") for name in names)


def test_every_released_name_is_where_it_was(release):
    checked, broken = 0, []
    for module, node in released_definitions(release):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            names = [x.id for x in ast.walk(target) if isinstance(x, ast.Name)]
            broken += [
                (module, x) for x in names if not hasattr(importlib.import_module(module), x)
            ]
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            continue
        checked += 1
        found = getattr(importlib.import_module(module), node.name, None)
        if found is None or (
            isinstance(node, ast.FunctionDef) and not takes_the_arguments(found, node)
        ):
            broken.append((module, node.name))
        elif isinstance(node, ast.ClassDef):
            methods = [x.name for x in node.body if isinstance(x, ast.FunctionDef)]
            broken += [(module, node.name, x) for x in methods if not hasattr(found, x)]
    assert checked > 400 and broken == []


@every_script
def test_every_released_flag_is_still_taken(release, name):
    theirs, ours = released_script(release, name), importlib.import_module(f"algos.{name}")
    assert {x.name for x in fields(theirs.Args)} <= {x.name for x in fields(ours.Args)}
    first = [list(inspect.signature(script.Args).parameters)[:8] for script in (theirs, ours)]
    assert first[0] == first[1]


def test_patching_an_old_name_reaches_its_successor_and_can_be_undone(monkeypatch):
    from shared.text_envs import scheduler

    with monkeypatch.context() as patch:
        patch.setattr("shared.language.scheduler.BACK_OFF", 7)
        assert scheduler.BACK_OFF == 7
    assert scheduler.BACK_OFF == 0.2
