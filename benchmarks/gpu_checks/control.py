"""The checks of the control scripts."""

import copy
import socket
import threading
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from common import read_metrics

from envs import client
from envs.mujoco_batch import TASKS
from gpu_checks import stand_ins
from gpu_checks.runner import need
from gpu_checks.training import CPU, Bench, compare_gradients, train_and_resume, within
from shared.hardware import compiled
from shared.simulators.gym_envs import make_env
from shared.simulators.spaces import ObservationMap

LIMITS = {"ratio_error": 1e-3}
LOSSES = {"ppo_mujoco": "ppo_loss", "fpo": "fpo_loss", "dppo": "dppo_loss"}


def gradient(bench: Bench, name: str, **settings: Any) -> str:
    """One rollout's gradient on the device, against the CPU's, which is never compiled."""
    script, args = bench.script(name, **settings)
    with script.make_envs(args) as envs:
        discrete = [envs.discrete] if name == "ppo_mujoco" else []
        agent = script.Agent(envs.obs_size, envs.action_size, *discrete, args)
        batch = script.rollout(agent, envs, args, CPU)
    with torch.no_grad():  # away from the sampler, so that the clip has work to do
        for parameter in agent.actor.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    twin, loss = copy.deepcopy(agent).to(bench.device), getattr(script, LOSSES[name])
    loss_fn = compiled(loss, bench.device) if args.compile else loss
    for model, where, function in [(agent, CPU, loss), (twin, bench.device, loss_fn)]:
        moved = {key: x.to(where) for key, x in batch.items()}
        samples = script.add_advantages(model, moved, args)
        if name == "dppo":
            samples = script.inner_process(model, samples, args)
        exploration = [torch.tensor(0.01, device=where)] if name == "ppo_mujoco" else []
        for part in range(4):  # new inputs each time, as a CUDA graph starts to be replayed
            model.zero_grad()
            minibatch = {key: x.flatten(0, 1).chunk(4)[part] for key, x in samples.items()}
            function(model, minibatch, args, *exploration)[0].backward()
    return compare_gradients(list(agent.parameters()), list(twin.parameters()), 1e-3)


def run(bench: Bench, name: str, **settings: Any) -> str:
    script, args = bench.script(name, **{"total_steps": bench.steps} | settings)
    return train_and_resume(script.main, args, LIMITS)


def pixels(bench: Bench, **settings: Any) -> str:
    return run(bench, "ppo_pixels", env="Dots", total_steps=bench.steps // 4, epochs=1, **settings)


def clone(bench: Bench, policy: str) -> str:
    demos, noise = bench.folder / "noise.npz", np.random.default_rng(0).normal(size=(99, 14))
    np.savez(demos, states=noise[:, :11], actions=noise[:, 11:], traj_lengths=[99])
    data = {"demos": str(demos), "normalization": "none", "env": "Hopper"}
    script, args = bench.script("clone", policy=policy, total_steps=200, **data)
    return train_and_resume(script.main, args, {})  # cloning has no ratio


def cameras(bench: Bench) -> str:
    """A clone of random images, then its fine-tuning with the encoder."""
    need("h5py", "hdf5")
    import h5py

    rng, demos = np.random.default_rng(0), bench.folder / "noise.hdf5"
    with h5py.File(demos, "w") as file, make_env("Dots", {}) as env:
        file["data/demo_0/actions"] = rng.uniform(-1, 1, (99, gym.spaces.flatdim(env.action_space)))
        for path, space in ObservationMap(env.observation_space).parts.items():
            file[f"data/demo_0/obs/{path[0]}"] = [space.sample() for _ in range(99)]
        keys = list(file["data/demo_0/obs"])
    script, args = bench.script(
        "clone", demos=str(demos), obs_keys=keys, env="Dots", total_steps=20
    )
    script.main(args := replace(args, run_dir=str(bench.folder / "clone")))
    sizes = {"num_envs": 8, "num_steps": 32, "minibatch_size": 128, "critic_warmup": 1}
    settings = {"init_from": args.run_dir, "env": "Dots", "total_steps": 1024}
    return run(bench, "dppo_pixels", **sizes | settings)


def pi05(bench: Bench, name: str, precision: str) -> str:
    """The training, the resume and the evaluation each get a client."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    sizes = {"num_envs": 4, "num_steps": 2, "minibatch_size": 8, "total_steps": 48, "epochs": 1}
    model = stand_ins.model(bench.folder, "pi05")
    script, args = bench.script(
        name, model=model, precision=precision, port=port, replan=3, eval_episodes=2, **sizes
    )
    dots = client.Args("Dots", num_envs=args.num_envs, port=port)

    def main(args: Any) -> None:
        threading.Thread(target=client.main, args=[dots], daemon=True).start()
        script.main(args)

    return train_and_resume(main, args, LIMITS)


def on_warp(bench: Bench) -> str:
    """Train with the physics on the device too, then evaluate in Gymnasium's own environment."""
    need("mujoco_warp", "warp")
    worlds = 4096 if bench.device.type == "cuda" else 4  # Warp is slow on a CPU
    sizes = {"num_steps": 16, "minibatch_size": 4 * worlds, "total_steps": 160 * worlds}
    script, args = bench.script(
        "ppo_mujoco", env="Hopper", physics="warp", num_envs=worlds, **sizes
    )
    script.main(args)
    rows = read_metrics(Path(args.run_dir))
    script.main(replace(args, eval=True, eval_episodes=2, physics="cpu"))
    assert rows[-1]["charts/return_last_100"] > 0, "the episodes earned nothing"
    speed = median(row["charts/SPS"] for row in rows)
    return "; ".join([f"{speed:,.0f} steps/s in {worlds} worlds", *within(rows, LIMITS)])


def quadruped(bench: Bench) -> str:
    """Randomised models on Warp. A run that is resumed there goes on with its episodes."""
    need("mujoco_warp", "warp")
    worlds = 4096 if bench.device.type == "cuda" else 2
    script, args = bench.script(
        "ppo_asymmetric", physics="warp", num_envs=worlds, total_steps=4 * 24 * worlds
    )
    script.main(args)
    script.main(replace(args, resume=True, total_steps=2 * args.total_steps))
    rows = read_metrics(Path(args.run_dir))
    assert not any("charts/diverged_episodes" in row for row in rows), "worlds diverged"
    speed = median(row["charts/SPS"] for row in rows)
    return "; ".join([f"{speed:,.0f} steps/s in {worlds} worlds", *within(rows, LIMITS)])


def warp_steps(bench: Bench, task: str) -> str:
    """Two short episodes of random actions. Each step begins in the state of MuJoCo on the CPU.

    Rounding can make a contact begin one substep later, so a few steps may differ.
    """
    need("mujoco_warp", "warp")
    worlds, gaps = 256 if bench.device.type == "cuda" else 4, []
    cpu, warp = (TASKS[task](gym.make(task), worlds, 1, warp=x) for x in (None, bench.device))
    for robot in (cpu, warp):
        robot.max_episode_steps = 10
        robot.reset(list(range(worlds)))
    for actions in 0.4 * torch.rand(20, worlds, cpu.model.nu) - 0.2:
        for name in ("qpos", "qvel", *cpu.kept):
            getattr(warp, name)[:] = torch.tensor(getattr(cpu, name))
        expected = torch.tensor(np.column_stack(cpu.step(actions.numpy(), cpu.nobody)[:4]))
        found = torch.column_stack(warp.step(actions.to(bench.device), warp.nobody)[:4]).cpu()
        gaps.append(((found - expected).abs() / (1 + expected.abs())).amax(1))
    close = torch.cat(gaps) < 5e-3
    detail = f"{close.sum()} of {len(close)} steps are within 5e-3 of the CPU's"
    assert close.float().mean() > 0.99, detail
    return detail
