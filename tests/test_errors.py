"""A user's mistake ends in a line or two that names it, and nothing is lost."""

import importlib
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, finish, rows, run_main, start

from algos import ppo_mujoco as ppo
from shared.cli import launch, parse_args
from shared.errors import UserError
from shared.storage.checkpoints import write_checkpoint

SIZES = ["--num-envs", 2, "--num-steps", 8, "--minibatch-size", 8, "--total-steps", 160]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env Hoper", "Did you mean Hopper-v5"),
        ("--env Hopper-v9", "Did you mean Hopper"),
        ("--env nowhere:Thing-v0", "Cannot import 'nowhere'"),
        ("--env-kwargs wings=2", "wings"),
        ("--env-kwargs wings", "key=value"),
        ("--num-envs 5 --num-steps 13 --minibatch-size 64", "divides 65"),
        ("--env-kwargs healthy_z_range=(0.7,", "Cannot read"),
        ("--minibatch-size 1", "at least 2"),
        ("--total-steps 10", "less than one rollout"),
        ("--num-envs 0", "--num-envs must be at least 1"),
        ("--gamma 1.5", "--gamma must be between 0 and 1"),
        ("--lr nan", "--lr must be above 0"),
        ("--target-kl -1", "--target-kl must be above 0"),
        ("--seed -1", "--seed"),
        ("--device cuda:99", "needs a GPU"),
        ("--device tpu", "Unknown --device"),
        ("--resume", "need --run-dir"),
        ("--eval --run-dir nowhere", "holds no run"),
        ("--video", "needs --eval"),
    ],
)
def test_bad_flags_leave_no_folder(flags, message):
    with pytest.raises(UserError, match=message) as caught:
        run_main(ppo, *flags.split())
    assert str(caught.value).count("\n") <= 1 and not list(Path().iterdir())


def test_a_mistake_shows_no_traceback():
    status, _, err = finish(start("ppo_mujoco", "--env", "Hoper"))
    assert status == 1 and err.startswith("error: ") and err.count("\n") == 1


@pytest.mark.parametrize(
    "words", [['{"a": false, "b": [1, 2], "c": "x=y"}'], ["a=False", "b=[1,2]", "c=x=y"]]
)
def test_env_kwargs_as_json_or_pairs(words):
    args = parse_args(ppo.Args, ["--env-kwargs", *words])
    assert args.env_kwargs == {"a": False, "b": [1, 2], "c": "x=y"}


def test_options_are_the_same_when_a_run_is_opened_again():
    kwargs = ["--env-kwargs", "healthy_z_range=(0.7,inf)", "ctrl_cost_weight=2"]
    run_main(ppo, *SIZES, *kwargs, "--run-dir", "run")
    again = parse_args(ppo.Args, ["--eval", "--run-dir", "run", "--env-kwargs", "frame_skip=2"])
    assert parse_args(ppo.Args, kwargs).env_kwargs | {"frame_skip": 2} == again.env_kwargs
    assert again.env_kwargs["healthy_z_range"] == [0.7, torch.inf]


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"pip install -e \"\.\[wandb\]\""):
        run_main(ppo, *SIZES, "--wandb-project", "p")


@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        ("reward", 1, "NaN or infinite reward"),
        ("observation", 1, "NaN or infinite observation"),
        ("exit", 2, r"worker died \(exit code 3\)"),
        ("raise", 2, "the gearbox broke"),
    ],
)
def test_a_failing_environment_leaves_the_last_checkpoint(fault, workers, message):
    flags = ["--env", "toy_envs:Counter", "--env-kwargs", f"fault={fault}", "fault_at=43"]
    with pytest.raises(UserError, match=message) as caught:
        run_main(ppo, *SIZES, *flags, "--env-workers", workers, "--run-dir", "run")
    assert checkpoint("run")["step"] == 80 and "step 80 is intact" in caught.value.__notes__[0]
    run_main(ppo, "--resume", "--run-dir", "run", "--env-workers", 1)
    assert [row["step"] for row in rows("run")] == list(range(16, 161, 16))


def flip_a_weight(path):
    weights = checkpoint(path.parent)["state"]["agent"]["actor.3.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes([weights[0] ^ 1]) + weights[1:]))


def edit(**changes):
    return lambda path: torch.save(checkpoint(path.parent) | changes, path)


def edit_config(**changes):
    def damage(path):
        config = path.with_name("config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (flip_a_weight, "damaged"),
        (Path.unlink, "missing"),
        (lambda path: torch.save({"weight": torch.ones(2)}, path), "not a plainrl checkpoint"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "not a plainrl checkpoint"),
        (edit(format_version=99), "format version 99"),
        (edit(run_id="other"), "another run"),
        (edit_config(hidden_size=7), "does not fit"),
        (edit_config(flow_steps=10), "another script"),
        (lambda path: path.with_name("config.json").write_text("{"), "Cannot read"),
    ],
)
def test_damaged_and_foreign_runs_are_refused_untouched(damage, message):
    run_main(ppo, *SIZES, "--env", "CartPole", "--run-dir", "run")
    damage(Path("run/checkpoint.pt"))
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    for mode in ("--resume", "--eval"):
        with pytest.raises(UserError, match=message):
            run_main(ppo, mode, "--run-dir", "run")
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--resume --env Acrobot", "has --env CartPole, not Acrobot"),
        ("--eval --env Acrobot", "has --env CartPole, not Acrobot"),
        ("--resume --gamma 0.5", "has --gamma"),
        ("--resume --env CartPole-v0", "it runs CartPole-v0, not CartPole-v1"),
        ("--resume --total-steps 32", "already at step 160"),
    ],
)
def test_a_run_cannot_be_resumed_as_something_else(flags, message):
    run_main(ppo, *SIZES, "--env", "CartPole", "--run-dir", "run")
    with pytest.raises(UserError, match=message):
        run_main(ppo, *flags.split(), "--run-dir", "run")


def test_divergence_is_reported():
    with pytest.raises(UserError, match="lower --lr"):
        run_main(ppo, *SIZES, "--lr", 1e30)


LANGUAGE = "--micro-batch-tokens --sample-batch-size --max-context"
LANGUAGE += " --activation-checkpointing --lora-rank"


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("ppo_mujoco", "--num-envs --num-steps --minibatch-size --replay"),
        ("dppo_pi05", "--micro-batch-size --num-envs --num-steps --minibatch-size"),
        ("clone", "--minibatch-size"),
        ("grpo_llm", LANGUAGE),
        ("clone_llm", LANGUAGE.replace("--sample-batch-size", "")),
    ],
)
@pytest.mark.parametrize("kind", [MemoryError, torch.OutOfMemoryError])
def test_out_of_memory_names_the_scripts_own_flags(script, flags, kind, monkeypatch):
    def main(_):
        error = kind("Tried to allocate 2 GiB")
        error.add_note("The checkpoint is intact")
        raise error

    monkeypatch.setattr("shared.cli.parse_args", lambda _: None)
    with pytest.raises(SystemExit) as caught:
        launch(main, importlib.import_module(f"algos.{script}").Args)
    cause, advice, note = str(caught.value).splitlines()
    assert cause.startswith("error: Out of memory") and "2 GiB" in cause and "intact" in note
    assert re.findall(r"--[\w-]+", advice) == flags.split()


def test_only_the_cpu_allocators_runtime_error_is_out_of_memory(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ppo_mujoco.py"])
    with pytest.raises(SystemExit, match="error: Out of memory"):
        launch(lambda _: torch.empty(2**60, dtype=torch.uint8), ppo.Args)
    with pytest.raises(RuntimeError, match="negative dimension"):
        launch(lambda _: torch.empty(-1), ppo.Args)


def test_a_failed_save_keeps_the_old_checkpoint(monkeypatch):
    write_checkpoint(Path(), {"step": 1})

    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(UserError, match="No space left"):
        write_checkpoint(Path(), {"step": 3})
    assert checkpoint(".")["step"] == 1 and len(list(Path().iterdir())) == 1
