"""Files and run folders name no code to run, and no secret is recorded or shown."""

import json
import py_compile
import random
import shlex
import shutil
import string
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from helpers import ENVIRON, finish, free_port, rows, run_main, start

from algos import clone
from algos import grpo_llm as grpo
from algos import ppo_mujoco as ppo
from shared.cli import parse_args
from shared.config import RunFlags
from shared.errors import UserError
from shared.run import Run
from shared.storage import secrets
from shared.storage.secrets import HIDDEN, without_secrets, words_without_secrets

SHORT = ["--num-envs", 2, "--num-steps", 4, "--minibatch-size", 4, "--total-steps", 16]
SHORT += ["--env-workers", 1, "--eval-episodes", 1]
CLONE = ["--total-steps", 1, "--run-dir", "clone"]
SERVICE = """
import gymnasium as gym
def make(api_key, url, fail=False):
    assert (api_key, url) == ("k3y-in-clear", "http://me:pa55word@host/v1")
    if fail:
        raise RuntimeError(f"{api_key} is refused at {url}")
    return gym.make("Pendulum-v1")
"""
SECRETS = ["api_key=k3y-in-clear", "url=http://me:pa55word@host/v1"]


def demonstrations(kind, env, options):
    """Pendulum's sizes, in a file that names this environment. Returns the flags that read it."""
    obs, actions = np.zeros((3, 3)), np.zeros((2, 1))
    about = json.dumps({"env_name": env, "env_kwargs": options, "type": 2})
    if kind == "npz":
        np.savez("a.npz", states=obs[:2], actions=actions, traj_lengths=[2], env_args=about)
        return ["--demos", "a.npz", "--normalization", "none"]
    h5py = pytest.importorskip("h5py", reason="needs the hdf5 extra")
    name = "main_data.hdf5" if kind == "minari" else "a.hdf5"
    with h5py.File(name, "w") as file:
        if kind == "minari":
            file["episode_0/observations"], file["episode_0/actions"] = obs, actions
            file.attrs["env_spec"] = json.dumps({"id": env, "kwargs": options})
        else:
            file["data/demo_0/obs/flat"], file["data/demo_0/actions"] = obs[:2], actions
            file["data"].attrs["env_args"] = about
    return ["--demos", name]


@pytest.mark.parametrize("kind", ["npz", "robomimic", "minari"])
@pytest.mark.parametrize("env", ["os:mkdir", "planted:Pendulum-v1"])
def test_a_demonstration_file_names_no_code(kind, env):
    Path("planted.py").write_text("import os\nos.mkdir('ran')")
    with pytest.raises(UserError, match="Name the environment with --env"):
        run_main(clone, *demonstrations(kind, env, {"path": "ran"}), *CLONE)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "options", [{"xml_file": "a"}, {"g": "../a"}, {"g": ["/a"]}, {"g": {"x": "os:mkdir"}}]
)
def test_a_demonstration_file_gives_no_path(options):
    with pytest.raises(UserError, match="--env-kwargs"):
        run_main(clone, *demonstrations("npz", "Pendulum-v1", options), *CLONE)


def test_a_demonstration_file_may_give_an_id_and_plain_options():
    flags = demonstrations("npz", "Pendulum-v1", {"g": 3.0, "render_mode": "a/b"})
    run_main(clone, *flags, *CLONE, "--env-kwargs", "render_mode=rgb_array")
    config = json.loads(Path("clone/config.json").read_text())
    assert config["env_kwargs"] == {"g": 3.0, "render_mode": "rgb_array"}


def test_the_files_options_stay_when_env_adds_the_module_that_registers_its_id():
    Path("mine.py").write_text(
        "import gymnasium as gym\ngym.register('Mine-v0', gym.spec('Pendulum-v1').entry_point)"
    )
    flags = demonstrations("npz", "Mine-v0", {"g": 3.0})
    run_main(clone, *flags, *CLONE, "--env", "mine:Mine-v0")
    assert json.loads(Path("clone/config.json").read_text())["env_kwargs"] == {"g": 3.0}
    run_main(clone, "--resume", "--run-dir", "clone", "--total-steps", 200)


def edit_config(**changes):
    path = Path("run/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("action", ["--eval --run-dir", "--resume --run-dir", "--init-from"])
@pytest.mark.parametrize(
    "changes",
    [
        {"env": "os:mkdir", "env_kwargs": {"path": "ran"}},
        {"env": "numpy:save", "env_kwargs": {"file": "ran", "arr": 1}},
        {"env": "run.planted:Pendulum-v1"},
        {"env_wrappers": ["run.planted:Wrapper"]},
        {"env_wrappers": ["run.planted:a:b"]},
    ],
)
def test_a_run_folder_names_no_code_of_its_own(action, changes):
    run_main(ppo, *SHORT, "--env", "Pendulum", "--run-dir", "run")
    Path("run/planted.py").write_text("import os\nos.mkdir('ran')")
    edit_config(**changes)
    with pytest.raises(UserError, match="may run any code"):
        run_main(ppo, *action.split(), "run")
    assert not list(Path().glob("ran*"))


@pytest.mark.parametrize(
    "changes", [{"reward": "builtins:exec"}, {"processor_kwargs": {"trust_remote_code": True}}]
)
def test_a_language_run_folder_names_none_either(changes):
    Path("run").mkdir()
    Path("run/config.json").write_text(json.dumps({"run_id": "a", **changes}))
    with pytest.raises(UserError, match="may run any code"):
        run_main(grpo, "--eval", "--run-dir", "run")


@pytest.mark.parametrize("file", ["__init__.py", "x.pyc"])
def test_a_run_folder_is_no_package_either(file):
    Path("run").mkdir()
    Path("run/config.json").write_text(json.dumps({"run_id": "a", "env": "run.x:Pendulum-v1"}))
    Path("source.py").write_text("import os\nos.mkdir('ran')")
    shutil.copy(py_compile.compile("source.py") if ".pyc" in file else "source.py", f"run/{file}")
    with pytest.raises(UserError, match="may run any code"):
        run_main(ppo, "--eval", "--run-dir", "run")
    assert not Path("ran").exists()


def test_ones_own_run_opens_whatever_it_names_and_on_another_machine_asks(monkeypatch):
    env = ["--env", "Pendulum", "--env-wrappers", "copy:copy"]
    run_main(ppo, *SHORT, *env, "--run-dir", "first")
    shutil.move("first", "run")
    run_main(ppo, "--resume", "--run-dir", "run", "--total-steps", 32)
    run_main(ppo, "--eval", "--run-dir", "run")
    run_main(ppo, *SHORT, "--init-from", "run")
    monkeypatch.setenv("XDG_STATE_HOME", "run/config.json")  # where nothing can be written either
    with pytest.raises(UserError, match="repeat --env-wrappers"):
        run_main(ppo, "--eval", "--run-dir", "run")
    run_main(ppo, "--resume", "--run-dir", "run", "--total-steps", 48, *env)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (ppo, {"env": "run:Cart"}),  # run.py, beside the folder of that name
        (ppo, {"env": "run:make", "env_wrappers": ["gymnasium.wrappers:ClipAction", "run:wrap"]}),
        (ppo, {"env": "envs.furuta:Furuta"}),
        (ppo, {"env": "__main__:Cart"}),
        (grpo, {"reward": ["answer", "run:partial"], "tools": ["run:make"]}),
        (grpo, {"env": ["only_on_the_server:Task"]}),
        (grpo, {"processor_kwargs": {"trust_remote_code": False}}),
    ],
)
def test_a_run_from_another_machine_may_name_the_users_code(script, flags, monkeypatch):
    monkeypatch.delitem(sys.modules, "run", raising=False)
    code = "import functools\nclass Cart: ...\ndef make(): ...\nwrap = lambda env: env\n"
    Path("run.py").write_text(code + "partial = functools.partial(make)")
    Path("run").mkdir()
    Path("run/config.json").write_text(json.dumps({"run_id": "a", **flags}))
    assert flags.items() <= vars(parse_args(script.Args, ["--eval", "--run-dir", "run"])).items()
    sys.modules.pop("run", None)


# ---- Secrets ----


def assert_clean(*texts):
    files = [x.read_bytes().decode("latin-1") for x in Path().rglob("*") if x.is_file()]
    own = [text for text in files if "is refused at" not in text]  # but for the environment's code
    assert not any("k3y-in-clear" in text or "pa55word" in text for text in [*own, *texts])


def test_secrets_are_not_recorded_or_sent_and_a_resume_asks_for_them():
    pytest.importorskip("wandb", reason="needs the wandb extra")
    Path("service.py").write_text(SERVICE)
    flags = ["--env", "service:make", "--env-kwargs", *SECRETS, "--wandb-project", "p"]
    environ = ENVIRON | {"WANDB_MODE": "offline"}
    status, out, err = finish(start("ppo_mujoco", *SHORT, *flags, "--run-dir", "run", env=environ))
    assert status == 0 and list(Path("run/wandb").glob("offline-*/*.wandb")), err
    assert_clean(out, err)

    resume = ["--resume", "--run-dir", "run", "--total-steps", 32, "--wandb-project", "None"]
    with pytest.raises(UserError, match="Give it again"):
        run_main(ppo, *resume, "--env-kwargs", SECRETS[0])
    run_main(ppo, *resume, "--env-kwargs", *SECRETS)
    run_main(ppo, "--eval", "--run-dir", "run", "--save-demos", "a.npz", "--env-kwargs", *SECRETS)
    assert rows("run")[-1]["step"] == 32
    assert_clean(str(np.load("a.npz")["env_args"]))


def test_a_config_that_holds_a_secret_resumes_and_loses_it():
    Path("service.py").write_text(SERVICE)
    run_main(ppo, *SHORT, "--env", "service:make", "--env-kwargs", *SECRETS, "--run-dir", "run")
    options = dict(word.split("=") for word in SECRETS)
    edit_config(env_kwargs=options, command=f"python x.py --env-kwargs {shlex.join(SECRETS)}")
    run_main(ppo, "--resume", "--run-dir", "run", "--total-steps", 32)
    assert_clean()


@pytest.mark.parametrize("mistake", ["fail=true", "unknown=1", "--no-such-flag"])
def test_no_error_shows_a_secret(mistake):
    Path("service.py").write_text(SERVICE)
    flags = ["--env", "service:make", "--env-kwargs", *SECRETS, mistake]
    status, out, err = finish(start("ppo_mujoco", *SHORT, *flags))
    assert status and err
    assert_clean(out, err)


def test_a_mistyped_flag_does_not_show_a_secret_that_is_longer_than_a_line(capsys):
    with pytest.raises(SystemExit):
        parse_args(ppo.Args, ["--env-kwarg", "api_key=" + "Zq7" * 50])
    said = capsys.readouterr().err
    assert "--env-kwargs" in said and "Zq7" not in said


def test_a_short_secret_is_not_masked_inside_other_words_and_numbers(monkeypatch):
    monkeypatch.setattr(secrets, "SEEN", set())
    without_secrets({"api_key": "test", "password": 1234})
    ordinary = 'the latest {"return": 0.1234, "std": 1234.5, "step": 123456}'
    assert secrets.masked(ordinary) == ordinary
    assert secrets.masked("'test' or 1234.") == f"'{HIDDEN}' or {HIDDEN}."


@dataclass
class OwnFlags(RunFlags):
    second_pass: Literal["greedy", "sampled"] = "greedy"
    tag: str = ""


@pytest.mark.filterwarnings("ignore:The field `second-pass`")
def test_a_flag_that_only_looks_secret_can_be_given_again():
    flags = ["--run-dir", "run", "--second-pass", "sampled", "--tag", HIDDEN]
    with Run(parse_args(OwnFlags, flags), 1) as run:
        list(run)
    with Run(parse_args(OwnFlags, [*flags, "--resume"]), 2) as run:
        assert list(run) == [1] and run.args.second_pass == "sampled"


def test_an_error_in_a_worker_shows_no_secret():
    failing = """
        class Failing(gym.Wrapper):
            def step(self, action):
                raise RuntimeError(f"{self.spec.kwargs} is refused at last")
    """
    Path("service.py").write_text(SERVICE + textwrap.dedent(failing))
    flags = ["--env", "service:make", "--env-kwargs", *SECRETS, "--env-wrappers", "service:Failing"]
    status, out, err = finish(start("ppo_mujoco", *SHORT, *flags, "--env-workers", 2))
    assert status and HIDDEN in err
    assert_clean(out, err)


def test_a_samplers_address_is_shown_without_its_secrets(tiny):
    url = f"http://me:pa55word@127.0.0.1:{free_port()}/k3y-in-clear"
    flags = ["--model", tiny("qwen2"), "--sampler", "vllm", "--sampler-urls", url]
    status, out, err = finish(start("grpo_llm", *flags))
    assert status and "127.0.0.1" in err
    assert_clean(out, err)


@pytest.mark.parametrize(
    "form",
    [
        "api_key={}",
        "OPENAI_API_KEY={}",
        "judgeToken={}",
        "password={}",
        "db=postgres://me:{}@host/db",
        "url=https://host/a?x=1&sig={}",
        "url=https://host/hooks/7{}",
        "proxy=me:{}@host:80",
        "judge=sk-{}",
        'headers={{"Authorization": "Bearer {}"}}',
        "headers={{'X-Api-Key': '{}', 'on': True}}",
        '{{"a": [{{"client_secret": "{}"}}]}}',
        "--env-kwargs=token={}",
        "--my-api-key {}",
        'api_keys=["{}"]',
        "api_key_2={}",
        "service_key={}",
        "dsn=host=a;Password={};",
        'headers=["Authorization: Bearer {}"]',
        "command=curl https://host/a?code={} -s",
        "url=https://host/#access_token={}",
    ],
)
def test_a_secret_leaves_a_command_line_in_any_form(form):
    secret = "".join(random.Random(form).choices(string.ascii_letters + string.digits, k=24))
    words = form.format(secret).split(" ") if form.startswith("--") else [form.format(secret)]
    kept = " ".join(words_without_secrets(["--env-kwargs", *words]))
    assert secret not in kept and HIDDEN in kept


def test_ordinary_options_are_recorded_as_they_are():
    plain = {"max_tokens": 5, "pad_token": "<pad>", "obs_key": "state", "state_keys": ["a"]}
    plain |= {"url": "http://host:80/v1/env", "monkey": "x", "use_auth": True, "to": "a@b.org"}
    plain |= {"success_key": "is_success", "position_key": "robot0_eef_pos", "secret": 42}
    plain |= {"max_token": 4096, "cost_token": 1e-5, "think_token": "<think>", "first_pass": 2}
    plain |= {"model": "hf_models_qwen2_instruct_local", "name": "sk-learn-baseline-comparison"}
    plain |= {"data": "https://host/train-00000-of-00001.parquet?download=true&page=1000"}
    plain |= {"system_prompt": "Bearer of news, reply with key=value pairs."}
    assert without_secrets(plain) == plain
    words = ["--lr", "1e-3", "--env-kwargs", "x=(1, 2)", '{"a": 1}', "--stop=a=b"]
    assert words_without_secrets(words) == words
