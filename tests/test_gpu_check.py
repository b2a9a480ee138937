"""benchmarks/gpu_check.py: its selection, rows and exit status, and a rehearsal on the CPU."""

import os
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import gpu_check
import psutil
import pytest
import torch
import toy_checks
from gpu_checks import full_size, language, runner, training, waits
from helpers import ENVIRON, ROOT, until

from algos import ppo_mujoco
from shared.errors import UserError

BENCH = training.Bench(training.CPU, Path("."), 4096)
CHECKS = gpu_check.all_checks(BENCH)
GROUPS = list(dict.fromkeys(check.group for check in CHECKS))


def saved_rows():
    """Group, name, result, seconds and detail."""
    lines = Path("rows").read_text().splitlines()
    return [x[2:-2].split(" | ") for x in lines if x.startswith("| ")][2:]


def scripts_of(checks):
    return {check.name.partition(".")[0] for check in checks}


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_main_scripts_come_first_and_every_script_comes():
    later = ["scripts", "compile", "lora", "images", "hybrid", "tensors", "torchrun", "warp", "3b"]
    assert ["main", *later] == GROUPS
    main = runner.select(CHECKS, ["main"])
    assert main == CHECKS[: len(main)] and not any("compile" in x.run.keywords for x in main)
    assert scripts_of(main) == {"ppo_mujoco", "fpo", "dppo", "grpo_llm", "reinforce_pp_llm"}
    assert scripts_of(CHECKS) >= {path.stem for path in (ROOT / "algos").glob("[a-z]*.py")}
    assert len({check.name for check in CHECKS} | {*GROUPS}) == len(CHECKS) + len(GROUPS)
    manual = (ROOT / "docs/gpu_check.md").read_text()
    assert all(f"| `{group}` |" in manual for group in GROUPS)


def test_selection_by_group_name_and_wildcard(capsys):
    only = ("warp", "clone.f*", "fpo.run", "*.warp.*")
    assert gpu_check.main(gpu_check.Args(only=only, list=True)) == 0
    listed = capsys.readouterr().out.split()[1::2]
    assert listed == ["fpo.run", "clone.flow.run", *(x.name for x in CHECKS if x.group == "warp")]
    assert runner.select(CHECKS, []) == CHECKS


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"only": ("main", "mian")}, "No check matches 'mian'"),
        ({"save": Path(".")}, "Cannot write"),
        ({"timeout": 0}, "--timeout"),
    ],
)
def test_bad_flags_are_refused_before_any_check(settings, why):
    with pytest.raises(UserError, match=why):
        gpu_check.main(gpu_check.Args(device="cpu", **settings))


def test_no_kind_of_failure_stops_the_later_checks(capsys):
    names = ["passes", "lacks_an_extra", "passes", "fails", "exits", "dies", "passes"]
    assert toy_checks.run(*names) == 1
    _, shown, results, seconds, details = zip(*saved_rows(), strict=True)
    assert list(shown) == names and min(map(float, seconds)) >= 0
    assert results == ("ok", "skipped", "ok", "FAILED", "FAILED", "FAILED", "ok")
    assert details[1] == "no_such_module is missing: install the such extra"
    assert details[3] == "ValueError: a / b c" and details[5].endswith("status 7")
    assert details[0] == details[2] != details[6]  # a new process, but only after a failure
    out, err = capsys.readouterr()
    assert out == Path("rows").read_text() and "3 ok, 3 failed, 1 skipped" in out
    assert "Traceback" in err and "chatter" not in out + err
    assert Path("log").read_text().count("chatter") == 3


@pytest.mark.parametrize(
    ("names", "status"), [(["passes", "lacks_an_extra"], 0), (["lacks_an_extra"], 1), ([], 1)]
)
def test_success_needs_a_check_that_passed(names, status):
    assert toy_checks.run(*names) == status


def test_a_check_that_hangs_fails_and_shows_where(capsys):
    assert toy_checks.run("hangs", "passes", timeout=5) == 1
    assert [row[2] for row in saved_rows()] == ["FAILED", "ok"]
    assert "in hangs" in capsys.readouterr().err and has_ended(int(Path("pid").read_text()))


def test_a_killed_run_leaves_its_rows_and_no_process():
    Path("rows").write_text("earlier\n")
    paths = os.pathsep.join([ENVIRON["PYTHONPATH"], str(ROOT / "benchmarks")])
    environ = ENVIRON | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": ""}
    command = [sys.executable, toy_checks.__file__, "passes", "hangs"]
    with open("out", "w") as out, subprocess.Popen(command, env=environ, stdout=out) as process:
        try:
            until(lambda: Path("pid").exists() and Path("pid").read_text())
        finally:
            process.kill()
    assert [row[1:3] for row in saved_rows()] == [["passes", "ok"]]
    assert Path("rows").read_text() == "earlier\n" + Path("out").read_text()
    until(lambda: has_ended(int(Path("pid").read_text())), 30)


def test_too_few_or_too_small_gpus_are_a_skip(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (24e9, 24e9))
    bench = BENCH._replace(device=torch.device("cuda", 0))
    with pytest.raises(runner.Skip, match="needs 2 GPUs, and PyTorch sees 1"):
        language.sharded(bench, "grpo_llm", "fp32")
    with pytest.raises(runner.Skip, match="the GPU has 24"):
        full_size.update(bench)


def test_the_resume_on_the_cpu_compiles_nothing():
    calls = []

    def main(args):
        calls.append((args.device, args.compile))
        with open("metrics.jsonl", "a") as file:
            print('{"charts/SPS": 1}', file=file)

    training.train_and_resume(main, ppo_mujoco.Args(device="cuda", compile=True, run_dir="."), {})
    assert calls == [("cuda", True), ("cpu", False), ("cuda", True)]


def test_a_nan_does_not_pass():
    with pytest.raises(AssertionError, match="ratio_error is nan"):  # the logs leave one out
        training.within([{"checks/ratio_error": 0.0}, {}], {"ratio_error": 1.0})
    good, bad = (SimpleNamespace(grad=torch.tensor([x])) for x in (1.0, torch.nan))
    with pytest.raises(AssertionError, match="by nan"):
        training.compare_gradients([good, good], [good, bad], 1.0)


def test_waits_are_counted_by_call_and_judged_by_step():
    def waiting(name):
        def call():
            warnings.warn(waits.WARNING, stacklevel=1)
            return torch.zeros(1)

        call.__name__ = name
        return lambda: torch.overrides.handle_torch_function(call, ())

    def count(steps):
        calls = [waiting("item"), *[waiting("as_tensor"), waiting("cpu")] * steps]
        return waits.count_waits(lambda: [call() for call in calls], training.CPU)

    short, long = count(waits.SHORT), count(waits.LONG)
    assert short == {"item": 1, "upload": 8, "cpu": 8}
    assert waits.per_step(short, long, 1, True) == "a step waits for 1 reads (cpu) and 1 uploads"
    for case in [(short, long, 0, True), (short, long, 1, False), (Counter(), Counter(), 1, True)]:
        with pytest.raises(AssertionError):
            waits.per_step(*case)


@pytest.mark.parametrize("group", GROUPS)
def test_a_rehearsal_on_the_cpu(group):
    if extra := {"lora": "peft", "warp": "mujoco_warp"}.get(group):
        pytest.importorskip(extra, reason=f"needs the {group} extra")
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--device=cpu", "--steps=4096"]
    command += ["--only", group, "--save", "rows"]
    done = subprocess.run(command, env=ENVIRON, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    names = [check.name for check in runner.select(CHECKS, [group])]
    expected = [[name, "skipped" if name.endswith(".waits") else "ok"] for name in names]
    assert [row[1:3] for row in saved_rows()] == expected
