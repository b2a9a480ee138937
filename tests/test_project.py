"""The project's shape: copying a script, and installing the package."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, rows

from algos import grpo_llm, ppo_mujoco

SHORT = ["--num-envs", "2", "--num-steps", "8", "--minibatch-size", "8", "--total-steps", "32"]
SOURCES = ["algos", "shared", "envs"]


def run(*command, **environ):
    environ = {**os.environ, "PYTHONPATH": "", **environ}
    done = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def copy(*folders, to="."):
    for folder in folders:
        shutil.copytree(ROOT / folder, Path(to, folder), ignore=shutil.ignore_patterns("*.pyc"))


def test_plumbing_is_typed_by_its_flags_and_rewrites_none(tiny):
    for path in (ROOT / "shared").rglob("*.py"):
        assert not re.search(r"(?<!\*)\bargs: Any[,)]", path.read_text()), path
    for script, args in [
        (ppo_mujoco, ppo_mujoco.Args(total_steps=2048)),
        (grpo_llm, grpo_llm.Args(model=tiny("qwen2"), iterations=1, eval_episodes=1)),
    ]:
        before = repr(args)
        script.main(args)
        assert repr(args) == before


def test_a_copy_runs_beside_the_users_own_envs_package():
    copy("shared")
    shutil.copy(ROOT / "algos/ppo_mujoco.py", "mine.py")
    Path("envs").mkdir()
    Path("envs/__init__.py").touch()
    shutil.copy(ROOT / "tests/toy_envs.py", "envs/toys.py")

    # -S keeps Python from finding the checkout through its editable install.
    mine = [sys.executable, "-S", "mine.py", *SHORT]
    packages = {"PYTHONPATH": os.pathsep.join(site.getsitepackages())}
    out = run(*mine, "--env", "hopper", **packages)
    assert "Hopper-v5 x 2: Gymnasium" in out and "batched MuJoCo cannot be imported" in out
    for name in ("mujoco_batch.py", "robot.py", "cpu_physics.py"):
        shutil.copy(ROOT / "envs" / name, "envs")
    assert "batched MuJoCo on" in run(*mine, "--env", "hopper", **packages)
    own = ["--env", "envs.toys:Aim-v0", "--env-workers", "2", "--run-dir", "own"]
    run(*mine, *own, **packages)
    assert rows("own")[-1]["step"] == 32


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_outside_the_checkout(source, tmp_path):
    copy(*SOURCES, to="clone")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "clone")
    pip = [sys.executable, "-m", "pip", "-q"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        run(*pip, "wheel", *offline, "./clone", "-w", "dist")
        (package,) = Path("dist").glob("plainrl-*.whl")
    else:
        git = ["git", "-C", "clone", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        run(*git, "init"), run(*git, "add", "."), run(*git, "commit", "-m", "test")
        package = f"git+{(tmp_path / 'clone').as_uri()}"
    run(*pip, "install", *offline, "--target", "site", str(package))
    shutil.rmtree("clone")

    installed = {"PYTHONPATH": str(tmp_path / "site")}
    where = run(sys.executable, "-c", "import shared; print(shared.__file__)", **installed)
    assert where.startswith(installed["PYTHONPATH"])
    module = [sys.executable, "-m", "algos.ppo_mujoco", *SHORT]
    assert "batched MuJoCo on" in run(*module, "--env", "Hopper", **installed)
    Path("envs").mkdir()  # the user's own, without an __init__.py
    shutil.copy(ROOT / "tests/toy_envs.py", "envs/toys.py")
    assert "Finished" in run(*module, "--env", "envs.toys:Aim-v0", **installed)
