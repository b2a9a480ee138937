"""What a release is promised: its run folders open whole, copies of its scripts keep running, its
settings give its weights, and its flags, public names and commands stay."""

import ast
import dataclasses
import functools
import html
import importlib
import importlib.util
import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import tyro
from helpers import ROOT, checkpoint, rows, untimed
from small_runs import EVERY_RUN, MODELS, RECORDED, RUNS, run, script_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import algos
from algos import ppo_mujoco as ppo
from shared.cli import parse_args
from shared.language.policy import Policy
from shared.storage.resuming import is_provenance, open_config

pytestmark = pytest.mark.filterwarnings("ignore:.* found in sys.modules")  # runpy's

RELEASES = ["0f7fe72", "2737d59"]
LATEST = RELEASES[-1]
FOLDERS = [f"{x}/{path.name}" for x in RELEASES for path in sorted((RECORDED / x).iterdir())]
SCRIPTS = [name for name in RUNS if name == script_of(name)]
# Two ranks draw other episodes than one does, and a new run on an adapter need not merge it.
REPEATED = [x for x in EVERY_RUN if x not in ("ppo_llm-shards", "grpo_llm-second_stage")]


def lay_out(release):
    """A release's runs, with the models and data that they name, in the test's own folder."""
    for folder in ("inputs", release):
        shutil.copytree(RECORDED / folder, ".", dirs_exist_ok=True)


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def open_run(folder):
    release, name = folder.split("/")
    lay_out(release)
    if config_of(name).get("lora_rank"):
        pytest.importorskip("peft", reason="needs the lora extra")
    return name


def todays_script(name):
    return importlib.import_module(f"algos.{script_of(name)}")


@pytest.fixture(autouse=True)
def forget_the_reward_module():
    """Other tests have a my_reward.py of their own."""
    sys.modules.pop("my_reward", None)
    yield
    sys.modules.pop("my_reward", None)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A checkout of the latest release."""
    folder = tmp_path_factory.mktemp("release")
    archive = ["git", "-C", ROOT, "archive", "-o", folder / "release.tar", LATEST]
    if not shutil.which("git") or subprocess.run(archive, capture_output=True).returncode:
        pytest.skip(f"needs a git history that holds {LATEST}")
    shutil.unpack_archive(folder / "release.tar", folder)
    return folder


@functools.cache
def copied_script(release, name):
    """The release's script, importing today's shared/."""
    name = script_of(name)
    spec = importlib.util.spec_from_file_location(f"copied_{name}", release / f"algos/{name}.py")
    sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
    trainers = ("ppo_mujoco", "fpo", "dppo") if name == "clone" else ()  # it imports their networks
    with mock.patch.dict(vars(algos), {x: copied_script(release, x) for x in trainers}):
        spec.loader.exec_module(script)
    return script


# ---- Run folders ----


def score(script, capsys, *flags):
    capsys.readouterr()
    run(script, "--eval", *flags)
    return json.loads(re.search(r"^\{.*\}", capsys.readouterr().out, re.MULTILINE)[0])


def check_evaluation(script, name, capsys):
    """The scores are those that the release logged, as far as another machine's rounding allows."""
    result, last = score(script, capsys, "--run-dir", name), rows(name)[-1]
    assert result["step"] == checkpoint(name)["step"]
    assert result["loss"] > 0 if name.startswith("clone_llm") else result["episodes"] > 1
    if "eval/episodic_return" in last:
        assert result["episodic_return"] == pytest.approx(last["eval/episodic_return"], rel=1e-3)
    if name == "clone_llm":
        assert result["loss"] == pytest.approx(last["losses/held_out_loss"], rel=1e-5)
    if Path(name, "best.pt").exists():
        best = torch.load(Path(name, "best.pt"), weights_only=True)
        result = score(script, capsys, "--run-dir", name, "--best")
        assert result["step"] == best["step"]
        assert result["episodic_return"] == pytest.approx(best["score"], rel=1e-3)


def check_resume(script, name):
    logs = {path.name: rows(name, path.name) for path in Path(name).glob("*.jsonl")}
    saved, length = checkpoint(name), "iterations" if "llm" in name else "total_steps"
    twice = ("--" + length.replace("_", "-"), 2 * config_of(name)[length])
    run(script, "--resume", "--run-dir", name, *twice)
    for log, before in logs.items():
        after = rows(name, log)
        assert after[: len(before)] == before and len(after) > len(before)
    assert rows(name)[-1].keys() >= {key for key in logs["metrics.jsonl"][-1] if "losses" in key}
    assert checkpoint(name)["iteration"] == len(rows(name)) == 2 * saved["iteration"]
    assert checkpoint(name)["state"].keys() >= saved["state"].keys()
    plotted = EventAccumulator(name).Reload().Scalars("charts/SPS")
    assert [event.step for event in plotted] == [row["step"] for row in rows(name)]


def test_the_latest_release_is_recorded_whole_and_names_no_machine(release):
    assert {path.name for path in (RECORDED / LATEST).iterdir()} == set(RUNS)
    assert {path.stem for path in (release / "algos").glob("[a-z]*.py")} == set(SCRIPTS)
    for pattern in ("*/best.pt", "*/shards-*/.metadata", "*/episodes.jsonl", *MODELS):
        assert any((RECORDED / LATEST).glob(pattern)), pattern
    for path in filter(Path.is_file, RECORDED.rglob("*")):
        assert not re.search(rb"/(tmp|home|root|work|Users)/", path.read_bytes()), path


@pytest.mark.parametrize(
    ("sizes", "decay", "exploration"),
    [((11, 3), 0, 0.1), ((17, 6), 0, 0.05), ((105, 8), 0.2, 0.0375), (None, 0, 0.1)],
)
def test_a_released_ppo_run_keeps_what_its_tasks_size_gave_it(sizes, decay, exploration, capsys):
    """The release divided its bonus by max(A, A * A / 3), and today's script divides it by A."""
    name, args = open_run(f"{LATEST}/ppo_mujoco"), ppo.Args(layer_norm=False)
    weights = ppo.Agent(*sizes, False, args).state_dict() if sizes else {}
    torch.save({"state": {"agent": weights}}, Path(name, "checkpoint.pt"))
    config = open_config(name, flags=vars(args))
    assert (config["weight_decay"], config["exploration"]) == pytest.approx((decay, exploration))
    assert ("has no weights" in capsys.readouterr().err) == (sizes is None)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_released_run_is_evaluated_and_resumed(folder, capsys):
    name = open_run(folder)
    check_evaluation(todays_script(name), name, capsys)
    check_resume(todays_script(name), name)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_copied_script_evaluates_and_resumes_its_run(release, name, capsys):
    open_run(f"{LATEST}/{name}")
    check_evaluation(copied_script(release, name), name, capsys)
    check_resume(copied_script(release, name), name)


@pytest.mark.parametrize("model", MODELS)
def test_a_released_model_or_adapter_scores_as_its_run_did(model, capsys):
    name = open_run(f"{LATEST}/{Path(model).parent}")
    flags = ["--model", model, "--env", "toy_tasks:Chatter", "--eval-episodes", 3]
    result = score(todays_script(name), capsys, *flags)
    assert result["episodic_return"] == pytest.approx(rows(name)[-1]["eval/episodic_return"])


@pytest.mark.parametrize("trainer", ["fpo", "dppo"])
@pytest.mark.parametrize("version", RELEASES)
def test_a_released_clone_is_fine_tuned(version, trainer):
    lay_out(version)
    flags = [*RUNS[f"{trainer}-tuned"].split(), "--critic-warmup", 3]  # only the critic learns
    run(todays_script(trainer), *flags, "--run-dir", "new")
    ours, theirs = (checkpoint(folder)["state"]["agent"] for folder in ("new", "clone"))
    policy = [key for key in theirs if key.startswith("actor.")]
    assert policy and all(torch.equal(ours[key], theirs[key]) for key in policy)


# ---- Weights and metrics ----


@pytest.fixture(scope="session")
def rerun(release, tmp_path_factory):
    """The small runs as the release makes them on this machine, whose rounding is its own."""
    pytest.importorskip("peft", reason="needs the lora extra")
    folder = tmp_path_factory.mktemp("rerun")
    path = os.pathsep.join([str(release), str(release / "tests")])
    command = [sys.executable, "-P", ROOT / "tests/small_runs.py", *REPEATED]
    subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": path}, check=True)
    return folder


def as_flags(settings):
    """The command line that gives these values."""
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list):
            yield from (f"--{flag}", *value)
        else:
            yield from (f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value))


def settings_of(folder):
    """Every flag of the script that wrote it, and what today's script needs to do the same."""
    fields = dataclasses.fields(todays_script(Path(folder).name).Args)
    defaults, saved = {field.name: field.default for field in fields}, config_of(folder)
    config = open_config(str(folder), flags=defaults)
    needed = [*saved, *(name for name in config.keys() - saved if config[name] != defaults[name])]
    return {name: config[name] for name in needed if not is_provenance(name)}


@pytest.fixture
def noisy():
    """Masks of a language model's weights whose first gradient is not 0, but under Adam's epsilon.

    Adam multiplies such a gradient's rounding by lr / epsilon, so any new order of sums shows.
    """
    masks = {}

    def note(optimizer, *_):
        if attach.called and not masks:
            for name, weight in attach.call_args.args[0].trainable.items():
                if weight.grad is not None:
                    masks[name] = (weight.grad != 0) & (
                        weight.grad.abs() < optimizer.defaults["eps"]
                    )

    spy = mock.patch.object(Policy, "attach", autospec=True, side_effect=Policy.attach)
    with spy as attach, register_optimizer_step_pre_hook(note):
        yield masks


@pytest.mark.parametrize("which", ["today", "copied"])
@pytest.mark.parametrize("name", REPEATED)
def test_the_releases_settings_give_its_weights_and_metrics(
    release, rerun, name, which, noisy, monkeypatch
):
    if "pixels" in name:  # the release gave a task that is not Gymnasium's larger seeds too
        monkeypatch.setattr("shared.simulators.gym_envs.seed_limit", lambda _: 2**32)
    shutil.copytree(RECORDED / "inputs", ".", dirs_exist_ok=True)
    for source in ("clone", "clone-gaussian", "clone-diffusion", "grpo_llm"):
        Path(source).symlink_to(rerun / source)
    if which == "copied":  # its defaults are the release's
        script, flags = copied_script(release, name), EVERY_RUN[name].split()
    else:
        script, flags = todays_script(name), as_flags(settings_of(rerun / name))
    run(script, *flags, "--device", "cpu", "--run-dir", "new")

    ours, theirs = (checkpoint(folder)["state"] for folder in ("new", rerun / name))
    if "llm" in name:
        tolerance, ours, theirs = 1e-5, ours["policy"]["weights"], theirs["policy"]["weights"]
        assert sum(x.sum() for x in noisy.values()) <= 0.005 * sum(map(torch.numel, ours.values()))
        assert_close(ours, theirs, atol=10 * tolerance, rtol=0)  # the noisy ones too
        ours |= {key: torch.where(mask, theirs[key], ours[key]) for key, mask in noisy.items()}
    else:
        tolerance, ours, theirs = 0, ours["agent"], theirs["agent"]
    assert_close(ours, theirs, atol=tolerance, rtol=0)
    for our_row, their_row in zip(untimed("new"), untimed(rerun / name), strict=True):
        shared_part = {key: our_row.get(key) for key in their_row}  # rows may gain keys
        assert shared_part == pytest.approx(their_row, abs=tolerance, rel=tolerance)


# ---- Flags and names ----


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_released_flag_is_still_taken(name):
    lay_out(LATEST)
    settings = settings_of(name)
    args = parse_args(todays_script(name).Args, list(as_flags(settings)))
    assert {flag: getattr(args, flag) for flag in settings} == settings


# What the table of public names says in words.
IN_WORDS = {
    "the types above": "`Count` `Whole` `Positive` `Weight` `Fraction` `Adjustable` `PerCall` "
    "`Movable`",
    "what the scripts call of `TextEnvs`": "`TextEnvs` with `start` `start_held_out` `playing` "
    "`receive` `ready` `send` `finish` `fill_in` `episode_stats` `print_score`",
}


def defined_in(body):
    """The public names that a module's source defines, each class followed by its own."""
    for node in body:
        if isinstance(node, ast.Assign):
            yield node.targets[0].id
        elif isinstance(node, ast.AnnAssign):
            yield node.target.id
        elif isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            yield node.name
            if isinstance(node, ast.ClassDef):
                yield from (f"{node.name}.{member}" for member in defined_in(node.body))


def public_names(root):
    """(module, name) for the table's rows, where a semicolon ends each module's names."""
    section = (root / "docs/architecture.md").read_text().split("\n## Public names")[1]
    for left, right in re.findall(r"^\| (`.*?) \| (.*) \|$", section.split("\n## ")[0], re.M):
        modules = re.findall(r"`(.+?)`", left)
        package = modules[0].rpartition(".")[0]
        for words, names in IN_WORDS.items():
            right = right.replace(words, names)
        groups = [right] * len(modules) if right == "all" else right.split(";")
        for module, group in zip(modules, groups, strict=True):
            module = package + module if module.startswith(".") else module
            if group.strip() == "all":
                source = (root / f"{module.replace('.', '/')}.py").read_text()
                yield from ((module, name) for name in defined_in(ast.parse(source).body))
            owner = ""  # as in: `Run` with `log` and `save`, `load_trained`
            for joint, name, has_members in re.findall(r"( and )?`(\w+)`( with)?", group):
                yield module, owner + name
                owner = f"{name}." if has_members else "" if joint else owner


def is_there(module, name):
    name, _, member = name.partition(".")
    found = vars(importlib.import_module(module)).get(name)
    if found is None or not member:
        return found is not None
    declared = [inspect.get_annotations(base) for base in found.__mro__]  # fields with no default
    return hasattr(found, member) or any(member in fields for fields in declared)


@pytest.mark.parametrize("which", ["today", "released"])
def test_each_public_name_is_in_the_module_that_the_manual_says(which, request):
    names = list(public_names(ROOT if which == "today" else request.getfixturevalue("release")))
    assert {("shared.run", "Run.log"), ("shared.run", "load_trained")} < set(names)
    assert len(names) > 60 and [name for name in names if not is_there(*name)] == []


# ---- Commands ----

RELEASED_FLAGS = {
    "shared.plot": "metric out smooth",
    "shared.language.report": "out every",
    "shared.language.demo": "env env-kwargs data eval-data split seed human run-dir model prefill "
    "processor-kwargs temperature max-new-tokens max-turns max-context device threads",
    "envs.client": "env env-kwargs num-envs host port wait fast-path seed replan env-wrappers",
    "envs.serve": "env env-kwargs data eval-data workers host port",
    "envs.robomimic_demos": "env out episodes noise seed",
}


def run_module(module, *flags):
    """As `python -m` does, but without importing torch again."""
    with mock.patch.object(sys, "argv", [module, *map(str, flags)]):
        runpy.run_module(module, run_name="__main__", alter_sys=True)


def documented_commands(root):
    pages = [root / "README.md", *(root / "docs").glob("*.md"), *(root / "docs").glob("*.html")]
    text = html.unescape("".join(page.read_text() for page in pages)).replace("\\\n", "")
    return set(re.findall(r"python -m ((?:shared|envs)\.[\w.]+)([^`\n;&<]*)", text))


@pytest.mark.parametrize("module", RELEASED_FLAGS)
def test_a_command_keeps_its_flags_and_takes_the_documented_ones(release, module, capsys):
    commands = documented_commands(release) | documented_commands(ROOT)
    assert {name for name, _ in commands} == set(RELEASED_FLAGS)
    parse = tyro.cli

    class Parsed(BaseException):
        pass

    def parse_and_leave(target, **options):
        if inspect.isfunction(target):  # which tyro would call
            target = functools.wraps(target)(lambda *_, **__: None)
        parse(target, **options)
        raise Parsed

    lines = [shlex.split(flags, comments=True) for name, flags in commands if name == module]
    with mock.patch.object(tyro, "cli", side_effect=parse_and_leave) as parser:
        # --help comes first: a command that got past this parser would start for real.
        with pytest.raises(SystemExit) as exited:
            run_module(module, "--help")
        assert exited.value.code == 0 and parser.called
        for flags in lines:
            with pytest.raises(Parsed):
                run_module(module, *flags)
    offered = re.findall(r"--([\w-]+)", capsys.readouterr().out)
    assert set(RELEASED_FLAGS[module].split()) <= set(offered)


def test_the_report_shows_released_episodes():
    lay_out(LATEST)
    run_module("shared.language.report", "grpo_llm")
    page = Path("grpo_llm/report.html").read_text()
    shown, _ = json.JSONDecoder().raw_decode(page, page.index('{"run":'))
    saved = rows("grpo_llm", "episodes.jsonl")
    assert [(x["text"], x["reward"]) for x in shown["rows"]] == [
        (x["text"], x["reward"]) for x in saved
    ]


@pytest.mark.parametrize("version", RELEASES)
def test_released_runs_are_plotted(version, capsys):
    pytest.importorskip("matplotlib", reason="needs the plot extra")
    lay_out(version)
    run_module("shared.plot", "grpo_llm", "reinforce_pp_llm")
    out = capsys.readouterr().out
    for name in ("grpo_llm", "reinforce_pp_llm"):
        assert f"| {rows(name)[-1]['charts/episodic_return']:.5g} |" in out
    assert Path("curves.png").exists()


@pytest.mark.parametrize("version", RELEASES)
def test_the_demo_plays_a_released_run(version, capsys):
    run_module("shared.language.demo", "--run-dir", open_run(f"{version}/grpo_llm"))
    assert "ended by: terminated" in capsys.readouterr().out
