"""Taking a policy away: --eval-every, the best policy, and --export."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, last_json, rows, run_main, same_weights
from robots import Busy, Filtered

from algos import dppo, fpo, ppo_asymmetric, ppo_pixels, ppo_recurrent
from algos import ppo_mujoco as ppo
from shared.errors import UserError
from shared.simulators.gym_envs import make_env
from shared.vector_env import EVAL_SEED_OFFSET, first_seeds

SIZES = ["--num-envs", 2, "--num-steps", 32, "--minibatch-size", 32, "--total-steps", 64 * 6]
SIZES += ["--eval-episodes", 2, "--env-workers", 1]
PLAYER = """
import json, sys
sys.modules["shared"] = sys.modules["algos"] = None
import gymnasium as gym, numpy as np
file, name, seed, chunked = json.loads(sys.argv[1])
if file.endswith("onnx"):
    sys.modules["torch"] = None
    import onnxruntime
    session = onnxruntime.InferenceSession(file)
    policy = lambda obs: session.run(None, {"obs": obs})[0]
else:
    import torch
    module = torch.export.load(file).module()
    policy = lambda obs: module(torch.tensor(obs)).numpy()
env, total = gym.make(name), 0
for episode in range(2):
    obs, ended = env.reset(seed=None if episode else seed)[0], False
    while not ended:
        plan = policy(np.float32([obs]))
        for action in plan[0] if chunked else plan:
            assert env.action_space.contains(action)
            obs, reward, *ends, _ = env.step(action)
            total, ended = total + reward, any(ends)
            if ended:
                break
assert len(policy(np.float32([obs] * 5))) == 5
print(total / 2)
"""


@pytest.mark.parametrize("script", [ppo, fpo, dppo])
def test_scoring_changes_no_training_and_keeps_the_best(script, capsys):
    flags = [*SIZES, "--lr", 0.02, "--run-dir"]
    run_main(script, *flags, "plain")
    with pytest.raises(UserError, match="Train with --eval-every"):
        run_main(script, "--eval", "--best", "--run-dir", "plain")
    run_main(script, *flags, "run", "--eval-every", 1)
    assert same_weights("plain", "run")
    best = max(rows("run"), key=lambda row: row["eval/episodic_return"])
    for more, row in (([], rows("run")[-1]), (["--best"], best)):
        run_main(script, "--eval", "--run-dir", "run", *more)
        score = last_json(capsys.readouterr().out)
        assert (score["step"], score["episodic_return"]) == (
            row["step"],
            row["eval/episodic_return"],
        )
    assert ("sampled_episodic_return" in score) == (script is not ppo)


def test_a_resumed_run_keeps_a_better_earlier_policy():
    run_main(ppo, *SIZES, "--eval-every", 1, "--run-dir", "run")
    best = torch.load("run/best.pt") | {"score": 1e9}
    torch.save(best, "run/best.pt")
    run_main(ppo, "--resume", "--run-dir", "run", "--total-steps", 64 * 8)
    assert torch.load("run/best.pt")["step"] == best["step"]
    run_main(ppo, "--resume", "--run-dir", "run", "--total-steps", 64 * 9, "--no-greedy")
    assert [torch.load(f"run/{x}.pt")["step"] for x in ("best.earlier", "best")] == [
        best["step"],
        64 * 9,
    ]


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
@pytest.mark.parametrize(
    ("script", "env", "more"),
    [
        (ppo, "Pendulum-v1", []),
        (ppo, "CartPole-v1", []),
        (fpo, "Pendulum-v1", ["--horizon", 3, "--replan", 2]),
        (dppo, "Pendulum-v1", ["--trained-denoise-steps", 2]),
    ],
)
def test_an_exported_policy_earns_evals_return_without_the_project(
    script, env, more, suffix, capsys
):
    if suffix == "onnx":
        pytest.importorskip("onnxruntime", reason="needs onnxruntime and the onnx extra")
    run_main(script, *SIZES, "--env", env, *more, "--lr", 0.01, "--run-dir", "run")
    run_main(script, "--eval", "--run-dir", "run", "--export", f"policy.{suffix}")
    (seed,) = first_seeds(1 + EVAL_SEED_OFFSET, 0, 1)
    task = json.dumps([f"policy.{suffix}", env, seed, "--horizon" in more])
    played = subprocess.run([sys.executable, "-c", PLAYER, task], capture_output=True, text=True)
    assert played.returncode == 0, played.stderr
    expected = last_json(capsys.readouterr().out)["episodic_return"]
    assert float(played.stdout) == pytest.approx(expected, rel=1e-3)


def exported(script, env, *flags):
    run_main(script, *SIZES, "--env", env, *flags, "--run-dir", "run")
    run_main(script, "--eval", "--run-dir", "run", "--export", "policy.pt2")
    return torch.export.load("policy.pt2").module()


def test_an_exported_policy_takes_a_mask():
    mask = torch.eye(5, dtype=bool)[[3, 0, 4]]
    assert exported(ppo, "user_envs:Cards")(torch.zeros(3, 2), mask).tolist() == [3, 0, 4]


def test_an_exported_policy_gives_multi_discrete_actions():
    actions = exported(ppo, "user_envs:Switches")(torch.eye(9))
    assert actions.shape == (9, 3) and actions[:, 2].ge(5).all() and actions[:, 0].lt(3).all()


def test_an_exported_sampling_policy_draws_fresh_noise():
    policy = exported(dppo, "Pendulum-v1", "--no-greedy")
    assert not policy(torch.zeros(3, 3)).equal(policy(torch.zeros(3, 3)))


def test_an_exported_pixel_policy_takes_the_environments_own_frames():
    more = ["--frame-stack", 2, "--total-steps", 2560, "--lr", 1e-3, "--hidden-size", 32]
    policy, frames = exported(ppo_pixels, "user_envs:Spot", *more), torch.ones(2, 2, 40, 40, 3)
    frames[:, 0] = 0
    frames[0, 0, :20] = frames[1, 0, 20:] = 255
    assert policy(frames).tolist() == [0, 1]


def test_another_suffix_is_refused():
    run_main(ppo, *SIZES, "--run-dir", "run")
    with pytest.raises(UserError, match=r"\.pt2 or \.onnx"):
        run_main(ppo, "--eval", "--run-dir", "run", "--export", "policy.pt")
    assert not Path("policy.pt").exists()


def opened(script, suffix, *flags):
    """The export of a short run, as a function of named arrays, and its metadata."""
    if suffix == "onnx":
        runtime = pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    run_main(script, "--num-envs", 4, "--eval-episodes", 2, *flags, "--run-dir", "run")
    run_main(script, "--eval", "--run-dir", "run", "--export", f"policy.{suffix}")
    if suffix == "onnx":
        session = runtime.InferenceSession("policy.onnx")
        about = json.loads(session.get_modelmeta().custom_metadata_map["metadata"])
    else:
        module = torch.export.load("policy.pt2", extra_files=(files := {"metadata": ""})).module()
        about = json.loads(files["metadata"])

    def policy(**given):
        given = {name: np.float32(given[name]) for name in about["inputs"]}
        if suffix == "onnx":
            return dict(zip(about["outputs"], session.run(about["outputs"], given), strict=True))
        outputs = module(*map(torch.tensor, given.values()))
        return dict(zip(about["outputs"], map(torch.Tensor.numpy, outputs), strict=True))

    return policy, about


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_exported_memory_earns_evals_return(suffix, capsys):
    policy, about = opened(ppo_recurrent, suffix, "--env", "Pendulum", "--total-steps", 1280)
    assert about["inputs"] == {"obs": [3], "memory": [64]} and about["control_rate"] == 20
    env, returns = make_env("Pendulum", {}), []
    for forgets in (False, True):
        total, seed = 0, first_seeds(1 + EVAL_SEED_OFFSET, 0, 1)[0]
        for episode in range(2):
            obs, memory = env.reset(seed=None if episode else seed)[0], np.zeros((1, 64))
            for _ in range(200):
                out = policy(obs=[obs], memory=memory * (not forgets))
                (obs, reward, *_), memory = env.step(out["action"][0]), out["next_memory"]
                total += reward
        returns.append(total / 2)
    expected = pytest.approx(last_json(capsys.readouterr().out)["episodic_return"], rel=1e-4)
    assert returns[0] == expected and returns[1] != expected


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_a_robots_export_takes_the_actors_inputs_and_gives_the_actuators(suffix):
    policy, about = opened(ppo_asymmetric, suffix, "--env", "robots:Busy", "--total-steps", 192)
    assert about["inputs"] == {"obs": [9]} and about["outputs"] == ["action", "ctrl"]
    assert about["observation"] == {"position": 1, "last": 2} and about["history_length"] == 3
    assert (about["control_rate"], about["actuators"]) == (10, ["push"])
    agent = ppo_asymmetric.Agent(9, 4, 2, ppo_asymmetric.Args())
    agent.load_state_dict(checkpoint("run")["state"]["agent"])
    out = policy(obs=(obs := torch.randn(5, 9)))
    assert out["action"] == pytest.approx(2 * agent.act(obs, True).detach().clamp(-1, 1), abs=1e-5)
    assert out["ctrl"] == pytest.approx(Busy(5, 1).control(out["action"]))


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
@pytest.mark.parametrize("task", ["robots:Filtered", "robots:InPlace"])
def test_what_control_reads_and_keeps_goes_in_and_out(task, suffix):
    policy, about = opened(ppo_asymmetric, suffix, "--env", task, "--total-steps", 192)
    assert list(about["inputs"]) == ["obs", "target", "qpos", "qvel"]
    robot = Filtered(3, 1)
    obs, target = robot.reset([1, 2, 3]), robot.target
    for _ in range(10):
        out = policy(obs=obs, target=target, qpos=robot.qpos, qvel=robot.qvel)
        obs, target = robot.step(out["action"], robot.nobody).obs, out["next_target"]
        assert out["ctrl"] == pytest.approx(robot.ctrl, abs=1e-5)


def test_an_exported_chunk_has_the_controls_of_each_step():
    flags = ["--env", "robots:Busy", "--horizon", 3, "--num-steps", 4, "--minibatch-size", 16]
    out = opened(fpo, "pt2", *flags, "--total-steps", 48)[0](obs=np.ones((5, 9)))
    assert out["ctrl"].shape == (5, 3, 1)
    assert out["ctrl"][:, 2] == pytest.approx(Busy(5, 1).control(out["action"][:, 2]))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("Noisy", "control cannot be exported.*random"),
        ("Counting", "export's ctrl is not"),
        ("Delayed", "ctrl is not what"),
    ],
)
def test_a_control_that_a_file_cannot_hold_is_refused(task, message):
    with pytest.raises(UserError, match=message):
        exported(ppo, f"robots:{task}")
    assert not Path("policy.pt2").exists()


def test_a_memory_outside_the_state_is_scored_rightly_and_its_export_refused(monkeypatch):
    firsts = []

    def act(self, raw_obs, greedy, first):
        firsts.append(first)
        self.sum = raw_obs[:, :1] + vars(self).get("sum", 0.0) * ~first[:, None]
        return 0.01 * self.sum

    monkeypatch.setattr(ppo.Agent, "act", act)
    with pytest.raises(UserError, match=r"action is not the policy's|cannot be exported"):
        exported(ppo, "Pendulum-v1")
    assert torch.cat(firsts[:400]).nonzero().flatten().tolist() == [0, 200]
    assert not Path("policy.pt2").exists()
