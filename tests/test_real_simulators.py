"""ManiSkill and mjlab themselves, on a CPU, each in the Python environment that .ci/run makes."""

import json
import subprocess

import pytest
from helpers import ENVIRON, ROOT, last_json, rows


def python_of(simulator):
    """A function that runs a file there, and returns the JSON of its last line."""
    folder = ROOT / f".venv-{simulator}"
    if not folder.exists():
        pytest.skip(f"needs {folder.name}, with envs/requirements/{simulator}.txt")
    driver = ":".join(map(str, folder.glob("mesa/share/vulkan/icd.d/lvp*")))
    if simulator == "maniskill" and not driver:
        pytest.skip("needs conda-forge's Vulkan driver in .venv-maniskill/mesa: see .ci/run")

    def run(file, *words):
        command = list(map(str, [folder / "bin/python", ROOT / file, *words]))
        environ = ENVIRON | {"VK_ICD_FILENAMES": driver}
        done = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    return run


def train_and_score(run, *flags):
    flags = [*flags, "--num-steps", 12, "--device", "cpu", "--eval-episodes", 2, "--eval-every", 1]
    run("algos/ppo_asymmetric.py", *flags, "--total-steps", 48, "--run-dir", "run")
    score = last_json(run("algos/ppo_asymmetric.py", "--eval", "--run-dir", "run"))
    last = rows("run")[-1]
    assert last["step"] == 48 and last["checks/ratio_error"] < 1e-5
    assert last["charts/episodic_length"] == score["episodic_length"] == 5
    assert last["eval/episodic_return"] > 0 and score["episodic_return"] > 0


def test_maniskill():
    run, made = python_of("maniskill"), "real_simulators:maniskill"
    by_id = "mani_skill.envs:PickCube-v1", 1, {"render_backend": "none", "max_episode_steps": 5}
    options = [{}, {"auto_reset": False}, {"ends_by": "success"}, {"ends_by": "fail"}]
    cases = [by_id, *[(made, 1, x) for x in options]]
    results = last_json(run("tests/real_simulators.py", json.dumps(cases)))
    ends = [([], [4, 9])] * 3 + [([], [2, 5, 8, 11]), ([2, 5, 8, 11], [])]
    assert [(x["terminated"], x["truncated"]) for x in results] == ends
    assert [x["jumps"] for x in results] == [[4, 9]] * 3 + [[2, 5, 8]] * 2  # true final ones
    assert all(x["built"] == 1 and "ManiSkill adapter" in x["route"] for x in results)
    train_and_score(run, "--env", by_id[0], "--env-kwargs", json.dumps(by_id[2]), "--num-envs", 1)


def test_mjlab_itself_and_behind_its_rsl_rl_wrapper():
    run, made = python_of("mjlab"), "real_simulators:mjlab"
    cases = [(made, 2, {}), (made, 2, {"rsl_rl": True})]
    own, wrapped = last_json(run("tests/real_simulators.py", json.dumps(cases)))
    assert "Mjlab adapter" in own["route"] and "RslRl adapter" in wrapped["route"]
    for found in (own, wrapped):
        assert found["truncated"] == found["jumps"] == found["critic_jumps"] == [4, 9]
    assert (own["stands"], wrapped["stands"]) == ([], [4, 9])  # rsl_rl keeps no final observation
    train_and_score(run, "--env", made, "--num-envs", 2)
