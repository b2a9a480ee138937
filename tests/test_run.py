"""The run folder: what it holds, and stopping and resuming at awkward moments."""

import json
import os
import signal
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import (
    ENVIRON,
    checkpoint,
    finish,
    last_json,
    rows,
    run_main,
    same_weights,
    start,
    untimed,
    wait_for_rows,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from algos import ppo_mujoco as ppo
from shared import run as run_module
from shared.cli import parse_args
from shared.config import RunFlags
from shared.errors import UserError
from shared.storage import resuming

SIZES = ["--num-envs", 4, "--num-steps", 32, "--minibatch-size", 32]
LONG, SHORT = [*SIZES, "--total-steps", 128 * 60], [*SIZES, "--total-steps", 128 * 3]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A Hopper run that nothing interrupted."""
    folder = tmp_path_factory.mktemp("whole")
    run_main(ppo, *LONG, "--run-dir", folder)
    return folder


def board(folder):
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def test_config_metrics_and_tensorboard_agree(whole):
    config = json.loads((whole / "config.json").read_text())
    expected = {field.name for field in fields(ppo.Args)} | {"command", "torch_version"}
    assert expected <= config.keys() and config["num_envs"] == 4
    log, scalars = rows(whole), board(whole)
    assert [row["step"] for row in log] == list(range(128, 128 * 61, 128))
    assert scalars.keys() == {name for row in log for name in row} - {"step", "seconds"}
    for name, events in scalars.items():
        values = {row["step"]: row[name] for row in log if name in row}
        assert {event.step: event.value for event in events} == pytest.approx(values, rel=1e-5)
    assert all(("charts/episodic_return" in row) == (row["charts/episodes"] > 0) for row in log)


def test_the_seed_decides_the_weights_and_the_route_does_not(whole):
    run_main(ppo, *LONG, "--run-dir", "same", "--no-fast-path")
    run_main(ppo, *LONG, "--run-dir", "other", "--seed", 2)
    assert same_weights(whole, "same") and not same_weights(whole, "other")


@pytest.mark.parametrize(
    ("stop", "after"),
    [(signal.SIGKILL, 1), (signal.SIGKILL, 15), (signal.SIGINT, 8), (signal.SIGTERM, 8)],
)
def test_a_stopped_run_resumes_to_the_same_end(whole, tmp_path, stop, after):
    folder = tmp_path / "run"
    process = start("ppo_mujoco", *LONG, "--run-dir", folder)
    wait_for_rows(process, folder, after)
    process.send_signal(stop)
    status, out, err = finish(process)
    if stop == signal.SIGKILL:
        with (folder / "metrics.jsonl").open("a") as log:  # as if killed in mid-write
            log.write('{"step": 99')
        (folder / "checkpoint.pt.tmp").write_bytes(b"PK half")
    else:
        assert status == 128 + stop and "--resume" in out and "Traceback" not in err
        assert checkpoint(folder)["step"] == rows(folder)[-1]["step"]
    assert checkpoint(folder)["iteration"] < 60

    run_main(ppo, "--resume", "--run-dir", folder)
    assert same_weights(whole, folder) and untimed(whole) == untimed(folder)
    assert [e.step for e in board(folder)["charts/SPS"]] == [row["step"] for row in rows(whole)]
    seconds = [row["seconds"] for row in rows(folder)]
    assert seconds == sorted(seconds)


def test_a_run_killed_before_its_first_checkpoint_resumes(whole):
    Path("run").mkdir()
    Path("run/config.json").write_bytes((whole / "config.json").read_bytes())
    run_main(ppo, "--resume", "--run-dir", "run")
    assert same_weights(whole, "run")


def test_a_migration_that_renames_a_flag_lets_a_stored_run_resume(monkeypatch):
    flags = [*SHORT, "--no-anneal-lr", "--exploration", 0, "--gamma", 0.9]
    run_main(ppo, *flags, "--run-dir", "unbroken", "--total-steps", 128 * 5)
    run_main(ppo, *flags, "--run-dir", "run")
    path = Path("run/config.json")
    path.write_text(path.read_text().replace('"gamma"', '"discount"'))
    resume = ["--resume", "--run-dir", "run", "--total-steps", 128 * 5]
    with pytest.raises(UserError, match="has no --discount"):
        run_main(ppo, *resume)

    def rename(config, *_):
        return {"gamma" if name == "discount" else name: x for name, x in config.items()}

    monkeypatch.setattr(resuming, "MIGRATIONS", [*resuming.MIGRATIONS, rename])
    assert parse_args(ppo.Args, ["--eval", "--run-dir", "run"]).gamma == 0.9
    run_main(ppo, *resume)
    config = json.loads(path.read_text())
    assert config["gamma"] == 0.9 and "discount" not in config and same_weights("run", "unbroken")


def test_checkpoints_come_every_tenth(monkeypatch):
    saved = []
    monkeypatch.setattr(
        run_module.checkpoints, "write_checkpoint", lambda _, c: saved.append(c["iteration"])
    )
    run_main(ppo, *SIZES, "--total-steps", 128 * 25)
    assert saved == [*range(0, 25, 2), 25]


def test_a_gymnasium_run_can_be_extended_and_says_what_is_not_restored(capsys):
    run_main(ppo, *SHORT, "--env", "CartPole", "--run-dir", "run")
    Path("run").rename("moved")
    run_main(ppo, "--resume", "--run-dir", "moved", "--total-steps", 128 * 5)
    assert "start afresh" in capsys.readouterr().out
    assert [row["step"] for row in rows("moved")] == [128, 256, 384, 512, 640]
    assert checkpoint("moved")["state"]["agent"]["normalizer.moments.count"] == 640
    assert json.loads(Path("moved/config.json").read_text())["total_steps"] == 640


def test_new_runs_never_overwrite(monkeypatch):
    monkeypatch.setattr(run_module.time, "strftime", lambda _: "now")
    run_main(ppo, *SHORT), run_main(ppo, *SHORT)
    first, _ = Path("runs").iterdir()
    before = (first / "checkpoint.pt").read_bytes()
    with pytest.raises(UserError, match="not empty"):
        run_main(ppo, *SHORT, "--run-dir", first)
    assert (first / "checkpoint.pt").read_bytes() == before


def test_one_trainer_per_folder_and_no_worker_outlives_it(tmp_path):
    flags = [*SIZES, "--env", "CartPole", "--env-workers", 2, "--run-dir", "run"]
    process = start("ppo_mujoco", *flags)
    try:
        wait_for_rows(process, tmp_path / "run", 1)
        children = psutil.Process(process.pid).children()
        with pytest.raises(UserError, match="Another process"):
            run_main(ppo, "--resume", "--run-dir", "run", "--env-workers", 1)
    finally:
        process.kill()
    finish(process)
    _, alive = psutil.wait_procs(children, timeout=5)
    assert len(children) >= 2 and all(child.status() == "zombie" for child in alive)


def test_ctrl_c_reaches_the_workers_too_and_still_saves(tmp_path):
    flags = [*SIZES, "--env", "CartPole", "--env-workers", 2, "--run-dir", "run"]
    process = start("ppo_mujoco", *flags, start_new_session=True)
    wait_for_rows(process, tmp_path / "run", 2)
    os.killpg(process.pid, signal.SIGINT)
    status, _, err = finish(process)
    assert status == 130 and "Traceback" not in err
    assert checkpoint("run")["step"] == rows("run")[-1]["step"]


def test_evaluation_repeats_in_a_new_process_and_changes_nothing(whole, capsys, monkeypatch):
    before, agents = {path: path.read_bytes() for path in whole.iterdir()}, []
    evaluate = ppo.evaluate
    monkeypatch.setattr(ppo, "evaluate", lambda *a: agents.append(a[2]) or evaluate(*a))
    run_main(ppo, "--eval", "--run-dir", whole)
    status, out, _ = finish(start("ppo_mujoco", "--eval", "--run-dir", whole))
    assert status == 0 and last_json(out) == last_json(capsys.readouterr().out)
    assert last_json(out)["episodes"] == 10
    saved = checkpoint(whole)["state"]["agent"]
    assert saved["normalizer.moments.count"] == 128 * 60
    assert all(x.equal(saved[name]) for name, x in agents[0].state_dict().items())
    assert before == {path: path.read_bytes() for path in whole.iterdir()}


@pytest.mark.parametrize("env", ["toy_envs:FarHopper-v0", "CartPole"])
def test_video_without_a_display(env, monkeypatch):
    ffmpeg = pytest.importorskip("imageio_ffmpeg", reason="needs the video extra")
    run_main(ppo, *SHORT, "--env", env, "--run-dir", "run")
    monkeypatch.delitem(ENVIRON, "DISPLAY", raising=False)
    status, out, err = finish(start("ppo_mujoco", "--eval", "--video", "--run-dir", "run"))
    if "needs OpenGL" in err and not os.environ.get("CI"):
        pytest.skip("needs EGL or OSMesa")
    assert status == 0 and "episodic_return" in last_json(out), err
    _, *frames = ffmpeg.read_frames("run/video.mp4")
    assert len(frames) >= 3 and frames[0] != frames[-1]
    red, _, blue = np.frombuffer(frames[-1], np.uint8).reshape(-1, 3).T.astype(int)
    assert (red > blue + 40).sum() > 200  # the robot and the pole are brown, and in the picture


def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(capsys, monkeypatch):
    run_main(ppo, *SHORT)
    out, err = capsys.readouterr()
    assert "\r" not in out + err and all(word in out for word in ("return", "steps/s", "left"))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run_main(ppo, *SHORT)
    assert "\r100% |" in capsys.readouterr().err


def log_rows(*logged):
    with run_module.Run(RunFlags(run_dir="run"), len(logged)) as run:
        for iteration in run:
            run.log(iteration + 1, {"charts/SPS": 1200, **logged[iteration]})


@pytest.mark.parametrize(
    ("first", "last", "words"),
    [
        (
            {"charts/episodic_return": 1.0, "eval/episodic_return": 987.6},
            {"charts/episodic_return": 2.0, "charts/return_last_100": 1234.5},
            "return 1,234  eval 988",
        ),
        (
            {"eval/initial_episodic_return": 0.125, "charts/success_rate": 0.0},
            {"charts/flat_groups": 0.75, "charts/cut_replies": 1 / 3, "charts/success_rate": 0.5},
            "success 0.5  eval 0.125  cut 0.333  flat 0.75",
        ),
        (
            {"eval/initial_episodic_return": 0.125},
            {"eval/episodic_return": 0.25, "charts/flat_batch": 1},
            "eval 0.25  flat 1",
        ),
        ({}, {"losses/held_out_loss": 0.2, "losses/clone_loss": 0.1}, "loss 0.1  eval 0.2"),
    ],
)
def test_the_progress_line_has_the_latest_of_each_figure(first, last, words, capsys):
    log_rows(first, last)
    assert f"100%  step 2  {words}  1,200 steps/s  00:00 left\n" in capsys.readouterr().out


def test_a_row_has_the_return_first_and_counts_of_failures_last():
    names = ["charts/episodic_return", "charts/return_last_100", "charts/success_rate"]
    names += ["eval/success_rate", "rewards/answer", "charts/SPS", "losses/entropy"]
    names += ["checks/ratio_error", "time/update", "info/height", "generate/env_timeouts"]
    log_rows(dict.fromkeys(reversed(names), 0))
    assert list(rows("run")[0]) == ["step", "seconds", *names]


def test_wandb_gets_the_same_scalars(monkeypatch):
    pytest.importorskip("wandb", reason="needs the wandb extra")
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setitem(ENVIRON, name, value)
    status, _, err = finish(start("ppo_mujoco", *SHORT, "--wandb-project", "p", "--run-dir", "run"))
    assert status == 0, err
    (record,) = Path("run/wandb").glob("offline-*/*.wandb")
    for row in rows("run"):
        assert repr(row["losses/value_loss"])[:12].encode() in record.read_bytes()
