"""However a run ends, and however its script was edited, its finished iterations are saved."""

import hashlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ENVIRON,
    ROOT,
    checkpoint,
    finish,
    last_json,
    rows,
    run_main,
    same_weights,
    start,
    until,
    untimed,
    wait_for_rows,
)
from torch.testing import assert_close

from algos import grpo_llm as grpo
from algos import ppo_mujoco as ppo
from shared.config import RunFlags
from shared.errors import UserError
from shared.remote.wire import dial
from shared.run import Run

SIZES = ["--num-envs", 4, "--num-steps", 8, "--minibatch-size", 16]
CONTROL = [*SIZES, "--total-steps", 32 * 8, "--checkpoint-every", 100]
ENDLESS = [*SIZES, "--total-steps", 10**8, "--run-dir", "run"]
CONTROL_LOG = "                run.log(envs.steps, {"
LANGUAGE_LOG = "                run.log(iteration + 1, {**envs.episode_stats(), **scalars})\n"


def language(model, *more):
    sizes = ["--prompts", 2, "--group-size", 3, "--iterations", 4, "--eval-episodes", 2]
    return ["--model", model, "--env", "toy_tasks:Chatter", *sizes, "--lr", 0.01, *more]


def edited(name, *changes):
    """A user's copy of a script, imported."""
    text = (ROOT / f"algos/{name}.py").read_text()
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path("mine.py").write_text(text)
    spec = importlib.util.spec_from_file_location("mine", "mine.py")
    sys.modules["mine"] = script = importlib.util.module_from_spec(spec)
    exec(compile(text, "mine.py", "exec"), vars(script))
    return script


def before(line, code):
    return line, textwrap.indent(code, " " * 16) + "\n" + line


def policy_weights(folder):
    return checkpoint(folder)["state"]["policy"]["weights"]


# ---- Signals and pipes ----


@pytest.mark.parametrize("stop", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
def test_a_closed_terminal_or_a_warning_from_slurm_saves(stop, tmp_path):
    process = start("ppo_mujoco", *ENDLESS)
    wait_for_rows(process, tmp_path / "run", 3)
    process.send_signal(stop)
    assert finish(process)[0] == 128 + stop
    assert checkpoint("run")["step"] == rows("run")[-1]["step"]


def test_a_run_under_nohup_outlives_its_terminal(tmp_path):
    def nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    process = start("ppo_mujoco", *ENDLESS, preexec_fn=nohup)
    wait_for_rows(process, tmp_path / "run", 1)
    process.send_signal(signal.SIGHUP)
    wait_for_rows(process, tmp_path / "run", len(rows("run")) + 20)
    process.terminate()
    assert finish(process)[0] == 128 + signal.SIGTERM


@pytest.mark.parametrize("ctrl_c", [True, False], ids=["tee", "head"])
def test_a_pipe_whose_reader_has_left_saves(ctrl_c, tmp_path):
    process = start("ppo_mujoco", *ENDLESS, stderr=subprocess.STDOUT)
    wait_for_rows(process, tmp_path / "run", 3)
    process.stdout.close()
    if ctrl_c:
        process.send_signal(signal.SIGINT)
    assert process.wait(120) == 130
    assert checkpoint("run")["step"] == rows("run")[-1]["step"]


# ---- Errors in the user's code ----


@pytest.mark.parametrize("workers", [1, 2])
def test_a_control_environment_that_raises_keeps_the_finished_iterations(workers):
    env = ["--env", "toy_envs:Counter", "--env-kwargs", "fault=raise", "fault_at=44"]
    process = start("ppo_mujoco", *CONTROL, *env, "--env-workers", workers, "--run-dir", "run")
    status, _, err = finish(process)
    assert status == 1 and "toy_envs.py" in err and "the gearbox broke" in err
    assert checkpoint("run")["iteration"] == len(rows("run")) == 5


def test_a_reward_that_raises_shows_its_frames_and_the_run_resumes_to_the_same_end(tiny):
    reward = """
        import os
        calls = []
        def score(reply, row):
            calls.append(1)
            if len(calls) > 13 and os.path.exists("broken"):
                raise ValueError("cannot read \\x1b[2J" + reply)
            return len(reply.encode()) % 3
    """
    Path("my_reward.py").write_text(textwrap.dedent(reward))
    Path("a.csv").write_text("question\nx\ny\nz\n")
    flags = language(tiny("qwen2"), "--env", "--data", "a.csv", "--reward", "my_reward:score")
    flags += ["--max-new-tokens", 4, "--threads", 1]
    run_main(grpo, *flags, "--run-dir", "whole")
    Path("broken").touch()
    status, _, err = finish(start("grpo_llm", *flags, "--run-dir", "run"))
    assert status == 1 and 'my_reward.py", line 7, in score' in err and "shared/" not in err
    assert "\x1b" not in err and "\\x1b[2J" in err
    assert checkpoint("run")["iteration"] == 2 and Path("run/model/config.json").exists()
    Path("broken").unlink()
    run_main(grpo, "--resume", "--run-dir", "run")
    assert_close(policy_weights("run"), policy_weights("whole"), atol=0, rtol=0)


def test_an_error_in_mid_update_saves_the_weights_from_before_it():
    run_main(ppo, *CONTROL, "--run-dir", "whole")
    mine = edited("ppo_mujoco", before(CONTROL_LOG, "assert iteration != 5"))
    with pytest.raises(AssertionError):
        run_main(mine, *CONTROL, "--run-dir", "run")
    assert checkpoint("run")["iteration"] == 5
    run_main(ppo, "--resume", "--run-dir", "run")
    assert same_weights("run", "whole") and untimed("run") == untimed("whole")


@pytest.mark.parametrize("again", [[], ["--resume"]])
def test_a_run_that_failed_before_its_first_iteration_starts_again(again):
    env = ["--env", "toy_envs:Counter", "--env-workers", 1, "--run-dir", "run", "--env-kwargs"]
    with pytest.raises((RuntimeError, UserError), match="gearbox"):
        run_main(ppo, *CONTROL, *env, "fault=raise", "fault_at=2")
    run_main(ppo, *CONTROL, *env, "fault_at=0", *again)
    assert len(rows("run")) == 8


# ---- Ordinary edits ----


def test_break_saves_and_writes_the_model(tiny):
    stop = "                if iteration == 2:\n                    break\n"
    run_main(edited("grpo_llm", (LANGUAGE_LOG, LANGUAGE_LOG + stop)), *language(tiny("qwen2")))
    (folder,) = Path("runs").iterdir()
    assert checkpoint(folder)["step"] == rows(folder)[-1]["step"] == 3
    assert (folder / "model/config.json").exists()


def test_evaluate_inside_the_loop_changes_no_training(capsys):
    run_main(ppo, *CONTROL, "--run-dir", "whole")
    mine = edited("ppo_mujoco", before(CONTROL_LOG, "evaluate(args, envs, agent)"))
    run_main(mine, *CONTROL, "--eval-episodes", 2, "--run-dir", "run")
    assert same_weights("run", "whole") and untimed("run") == untimed("whole")
    assert capsys.readouterr().out.count('"episodic_return"') == 8


def test_logging_seldom_changes_neither_training_nor_evaluation(tiny):
    flags = language(tiny("qwen2"), "--eval-every", 3, "--threads", 1)
    run_main(grpo, *flags, "--run-dir", "whole")
    seldom = "                if iteration % 2:\n    " + LANGUAGE_LOG
    run_main(edited("grpo_llm", (LANGUAGE_LOG, seldom)), *flags, "--run-dir", "run")
    assert_close(policy_weights("run"), policy_weights("whole"), atol=0, rtol=0)
    scores = [[r.get("eval/episodic_return") for r in rows(x)] for x in ("run", "whole")]
    assert scores[0] == scores[1] and scores[0][2] is not None
    assert [row.get("charts/episodes") for row in rows("run")] == [None, 12, None, 12]


def test_a_nan_metric_and_an_infinite_buffer_are_no_divergence(capsys):
    mask = 'self.register_buffer("mask", torch.tensor(-math.inf))\n        self.normalizer = '
    metric = before(CONTROL_LOG, 'scalars["mine"] = math.nan if iteration else 2.0')
    mine = edited("ppo_mujoco", ("self.normalizer = ", mask), metric)
    run_main(mine, *CONTROL, "--run-dir", "run")
    assert [row.get("mine") for row in rows("run")] == [2.0] + [None] * 7
    assert "mine is nan" in capsys.readouterr().err


def test_a_scripts_own_flag_can_be_adjustable(capsys):
    flags = "    noise: Adjustable[float] = 0.0\n    fixed: float = 0.0\n    num_envs: Count"
    mine = edited("ppo_mujoco", ("    num_envs: Count", flags))
    run_main(mine, *CONTROL, "--run-dir", "run")
    run_main(mine, "--eval", "--run-dir", "run", "--noise", 1, "--eval-episodes", 1)
    assert last_json(capsys.readouterr().out)["episodes"] == 1
    with pytest.raises(UserError, match="--fixed 0"):
        run_main(mine, "--eval", "--run-dir", "run", "--fixed", 1)


def test_an_extra_part_and_optimiser_group_resume_in_a_language_run(tiny):
    optimizer = "torch.optim.Adam(policy.parameters(), args.lr, fused=True)\n"
    extra = "        extra = torch.nn.Linear(1, 1)\n"
    extra += '        optimizer.add_param_group({"params": extra.parameters(), "lr": 0.1})\n'
    scalars = "                scalars = update("
    mine = edited(
        "grpo_llm",
        (optimizer, optimizer + extra),
        ("envs=envs) as run", "envs=envs, extra=extra) as run"),
        before(scalars, "extra(torch.ones(1)).square().sum().backward()"),
    )
    flags = language(tiny("qwen2"), "--threads", 1)
    run_main(mine, *flags, "--run-dir", "whole")
    run_main(mine, *flags, "--iterations", 2, "--run-dir", "run")
    half = checkpoint("run")["state"]["extra"]
    run_main(mine, "--resume", "--iterations", 4, "--run-dir", "run")
    assert same_weights("run", "whole", "extra")
    assert not half["bias"].equal(checkpoint("run")["state"]["extra"]["bias"])


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_numpy_values_in_a_part_come_back_as_they_were():
    state = {"a": np.arange(6, dtype=np.uint8).reshape(2, 3), "b": [np.float64(0.1), (np.True_,)]}
    with Run(RunFlags(run_dir="run"), 1, mine=Holder(state)) as run:
        list(run)
    loaded = Holder(None)
    with Run(RunFlags(run_dir="run", resume=True), 1, mine=loaded):
        np.testing.assert_array_equal(loaded.state["a"], state["a"], strict=True)
        assert repr(loaded.state["b"]) == repr(state["b"])


def test_a_part_that_could_not_be_loaded_is_refused_before_any_training():
    with pytest.raises(UserError, match=r"'mine' cannot be saved.*PosixPath"):
        Run(RunFlags(run_dir="run"), 1, mine=Holder({"file": Path()})).__enter__()
    assert not Path("run").exists()


def test_a_subclass_that_passes_its_options_on_gets_the_split(tiny):
    subclass = """
        from toy_tasks import Counting
        class Mine(Counting):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
            def step(self, reply):
                return [], self.split == "validation", True, False, {}
    """
    Path("my_subclass.py").write_text(textwrap.dedent(subclass))
    task = ["--env", "my_subclass:Mine", "--data", "notes", "--iterations", 1, "--run-dir", "run"]
    run_main(grpo, *language(tiny("qwen2"), *task))
    (row,) = rows("run")
    assert (row["charts/episodic_return"], row["eval/episodic_return"]) == (0, 1)


# ---- The machine ----


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_logs_is_a_message():
    with pytest.raises(UserError, match="disk full"), Run(RunFlags(run_dir="run"), 3) as run:
        for iteration in run:
            if iteration == 1:
                os.dup2(os.open("/dev/full", os.O_WRONLY), run.logs.metrics.fileno())
            run.log(iteration + 1, {"x": 1})
    assert checkpoint("run")["iteration"] == 1


def test_a_full_disk_under_the_model_is_a_message_and_the_checkpoint_stays(tiny, monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(28, "No space left on device")

    model = tiny("qwen2")
    monkeypatch.setattr("transformers.PreTrainedModel.save_pretrained", fill_the_disk)
    with pytest.raises(UserError, match="No space left"):
        run_main(grpo, *language(model, "--iterations", 1, "--run-dir", "run"))
    assert checkpoint("run")["iteration"] == 1 and not list(Path("run").glob("model*"))


@pytest.mark.parametrize("change", [{"lr": "fast"}, {"num_envs": 2.5}, {"env_kwargs": []}])
def test_a_mistyped_value_in_the_config_is_named(change):
    run_main(ppo, *CONTROL, "--run-dir", "run")
    config = Path("run/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=f"config.json has {next(iter(change))}"):
        run_main(ppo, "--resume", "--run-dir", "run")


def test_a_listener_serves_again_after_running_out_of_descriptors():
    code = """
        import resource, sys
        from shared.remote.wire import Listener
        listener = Listener(lambda connection: connection.send("here"), "127.0.0.1", 0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
        print(listener.port, flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", textwrap.dedent(code)]

    def answers():
        # A connection takes several descriptors, so one that is accepted behind the idle ones
        # can still be dropped. The clients dial again, and so does this.
        with suppress(ConnectionError), ExitStack() as stack:
            return dial(stack, "127.0.0.1", port, "").recv(30) == "here"

    with subprocess.Popen(command, env=ENVIRON, **pipes) as server:
        port = int(server.stdout.readline())
        with ExitStack() as idle:
            for _ in range(200):
                idle.enter_context(socket.create_connection(("127.0.0.1", port)))
            time.sleep(1)
        until(answers, seconds=60)


def test_the_config_names_the_commit_and_the_script():
    mine = edited("ppo_mujoco")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "mine.py"], ["commit", "-m", "test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    run_main(mine, *CONTROL, "--run-dir", "run")
    config = json.loads(Path("run/config.json").read_text())
    assert config["script_sha256"] == hashlib.sha256(Path("mine.py").read_bytes()).hexdigest()
    assert config["git_commit"] == subprocess.getoutput("git rev-parse HEAD")
    assert torch.__version__.startswith(config["torch_version"])
