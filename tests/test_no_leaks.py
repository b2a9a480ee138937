"""Files and run folders name no code to run, and no secret is recorded or shown."""

import json
import random
import shlex
import string
from pathlib import Path

import numpy as np
import pytest
from helpers import ENVIRON, finish, free_port, rows, run_main, start

from algos import clone
from algos import grpo_llm as grpo
from algos import ppo_mujoco as ppo
from shared.errors import UserError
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
    assert without_secrets(plain) == plain
    words = ["--lr", "1e-3", "--env-kwargs", "x=(1, 2)", '{"a": 1}', "--stop=a=b"]
    assert words_without_secrets(words) == words
