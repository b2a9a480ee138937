"""Every script trains, resumes and evaluates on a stand-in GPU that refuses what CUDA would."""

import importlib
import json
import shutil
from pathlib import Path

import camera_envs
import pytest
import torch
from helpers import ROOT, load_language, rows, run_main
from pretend_gpu import GPU, PretendGpu, on_gpu
from small_runs import FLAGS, RECORDED, run
from user_envs import Worlds

from algos import clone, grpo_llm, ppo_mujoco
from shared import hardware
from shared.errors import UserError
from shared.language.episodes import Episode, Segment
from shared.language.model import LanguageModel
from shared.language.policy import Policy

SIZES = "--num-envs 2 --num-steps 8 --minibatch-size 8 --total-steps 32 --eval-episodes 1"
SIBLING = "--num-envs 4 --num-steps 4 --total-steps 32 --eval-episodes 1"
LANGUAGE = "--env toy_tasks:Chatter --iterations 2 --prompts 2 --group-size 2 --eval-episodes 2"
CLONE = "--hidden-size 8 --minibatch-size 8 --total-steps 100 --eval-episodes 1 --threads 1"
CASES = FLAGS | {
    "ppo_mujoco masked": f"--env user_envs:Cards --eval-every 1 {SIZES}",
    "ppo_mujoco soap": f"--optimizer soap {SIZES}",
    "ppo_mujoco tensors": f"--env test_pretend_gpu:worlds {SIZES}",
    "ppo_asymmetric": f"--env robots:Busy --eval-every 1 {SIBLING}",
    "ppo_recurrent": f"--env user_envs:Cards --eval-every 1 {SIBLING}",
    "ppo_pixels": f"--env Dots --hidden-size 8 {SIZES}",
    "clone cameras": f"--demos beacon.hdf5 --env camera_envs:Beacon {CLONE} --holdout 0.3",
    "dppo_pixels": f"--init-from clone --critic-warmup 1 --threads 1 {SIZES}",
    "grpo_llm bf16 images": f"--model vision --precision bf16 --env-kwargs images=true {LANGUAGE}",
    "ppo_llm": f"--model qwen2 --kl-coef 0.1 --activation-checkpointing {LANGUAGE}",
    "distill_llm": f"--model qwen2 --teacher qwen2 --reward-coef 1 {LANGUAGE}",
    "clone_llm": "--model qwen2 --data a.jsonl --eval-data b.jsonl --iterations 2 --batch-size 2",
}


def worlds(num_envs):
    return Worlds(num_envs, device=GPU)


@pytest.fixture
def gpu(monkeypatch, tiny):
    shutil.copytree(RECORDED / "inputs", ".", dirs_exist_ok=True)
    shutil.copytree(tiny("qwen2_5_vl"), "vision")
    Path("a.jsonl").write_text(json.dumps({"question": "a", "answer": "b"}))
    Path("b.jsonl").write_text(json.dumps({"question": "c", "answer": "d"}))
    monkeypatch.setattr(hardware, "choose_device", lambda name: GPU)
    monkeypatch.setattr(torch.nn.utils.clip_grad, "_device_has_foreach_support", lambda _: True)
    with PretendGpu() as mode:
        yield mode


def test_every_script_has_a_case():
    assert {x.split()[0] for x in CASES} == {x.stem for x in (ROOT / "algos").glob("[a-z]*.py")}


@pytest.mark.parametrize("case", CASES)
def test_train_resume_and_evaluate(case, gpu, capsys):
    script = importlib.import_module(f"algos.{case.split()[0]}")
    if case in ("clone cameras", "dppo_pixels"):
        camera_envs.write_hdf5("beacon.hdf5")
        run(clone, *CASES["clone cameras"].split(), "--total-steps", 1, "--run-dir", "clone")
    run(script, *CASES[case].split(), "--run-dir", "run")
    config, before = json.loads(Path("run/config.json").read_text()), len(rows("run"))
    length = "iterations" if "llm" in case else "total_steps"
    run(script, "--resume", "--run-dir", "run", f"--{length}", 2 * config[length])
    run(script, "--eval", "--run-dir", "run")
    assert len(rows("run")) == 2 * before and gpu.reads
    assert "one at a time" not in capsys.readouterr().out


def test_a_decoding_step_reads_the_device_once(gpu):
    args, envs, _ = load_language(grpo_llm, "qwen2")
    policy, episodes = Policy(args, envs.chat, GPU, False), [Episode() for _ in range(5)]
    assert all(map(on_gpu, policy.parameters()))
    for length, episode in enumerate(episodes, 1):
        episode.add_segment(Segment([7] * length))
    envs.chat.stop_ids, gpu.reads = set(), 0
    assert len(list(policy.sampler(0).replies(episodes, 9))) == 5 and gpu.reads == 9


@pytest.mark.parametrize(("env", "per_step"), [("Pendulum", 1), ("test_pretend_gpu:worlds", 0)])
def test_a_control_step_reads_the_device_only_for_an_environment_on_the_host(gpu, env, per_step):
    reads = []
    for steps in (8, 24):
        args = ppo_mujoco.Args(env=env, num_envs=2, num_steps=steps)
        with ppo_mujoco.make_envs(args) as envs:
            agent, gpu.reads = (
                ppo_mujoco.Agent(envs.obs_size, envs.action_size, False, args).to(GPU),
                0,
            )
            ppo_mujoco.rollout(agent, envs, args, GPU)
        reads.append(gpu.reads)
    assert reads[1] - reads[0] == 16 * per_step


def test_planted_bugs_are_caught(gpu, monkeypatch):
    gae = ppo_mujoco.gae
    monkeypatch.setattr(ppo_mujoco, "gae", lambda *a: gae(*a) + torch.zeros(2))
    with pytest.raises(RuntimeError, match="same device"):
        run_main(ppo_mujoco, *SIZES.split())
    # In the start-up probe, such a bug must not pass for a model that cannot share a batch.
    monkeypatch.setattr(LanguageModel, "tensor", lambda _, values: torch.tensor(values).long())
    with pytest.raises(RuntimeError, match="device"):
        run_main(grpo_llm, "--model", "qwen2", *LANGUAGE.split())
    with pytest.raises(TypeError, match="numpy"):
        torch.zeros(1, device=GPU).exp().numpy()


def test_auto_leaves_a_gpu_that_this_build_cannot_use(monkeypatch, capsys):
    def no_kernels(*_, **__):
        raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernels)
    monkeypatch.setattr(hardware, "gpu_trouble", hardware.gpu_trouble.__wrapped__)
    assert hardware.choose_device("auto").type == "cpu" and "no kernel" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot use the GPU"):
        hardware.choose_device("cuda")


def test_a_containers_quota_limits_the_cores(monkeypatch):
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(hardware, "CPU_QUOTA", Path("cpu.max"))
    for text, count in [("250000 100000", 3), ("max 100000", 64)]:
        Path("cpu.max").write_text(text)
        assert hardware.cores() == count
