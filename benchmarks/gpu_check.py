"""Every script briefly on CUDA: against the CPU, eager, compiled, and resumed on the CPU.

    python benchmarks/gpu_check.py

It downloads nothing: the models and the demonstrations are small random stand-ins.
`--device cpu` rehearses the check itself. The exit status is 1 if anything fails.
"""

import copy
import json
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers as hf
import tyro
from common import print_table, read_metrics
from language_memory import QWEN_3B, Setup, gigabytes
from pi05_clone import tiny_network, tiny_processor
from tiny_model import save_tiny_model

from algos import (
    clone,
    clone_llm,
    dppo,
    dppo_pi05,
    fpo,
    fpo_pi05,
    grpo_llm,
    ppo_llm,
    ppo_mujoco,
    ppo_pixels,
    reinforce_pp_llm,
)
from envs import client
from shared.errors import UserError
from shared.hardware import choose_device, compiled
from shared.language import loading
from shared.language.chat import Chat
from shared.language.envs import TextEnvs
from shared.language.episodes import Episode, Segment
from shared.language.policy import Policy
from shared.pi05.files import save_model

CPU = torch.device("cpu")


def compare(reference: list[Any], other: list[Any], tolerance: float) -> str:
    """Two lists of parameters, by the gradient that differs most."""
    floor = 1e-3 * max(p.grad.norm() for p in reference)  # some are zero but for rounding
    pairs = zip(reference, other, strict=True)
    gap = max((a.grad - b.grad.cpu()).norm() / (a.grad.norm() + floor) for a, b in pairs).item()
    assert gap < tolerance, f"a gradient differs from the CPU's by {gap:.1e}"
    return f"gradients within {gap:.0e} of the CPU's"


def control_gradient(device: torch.device, script: Any, loss: Callable, args: Any) -> str:
    with script.make_envs(args) as envs:
        discrete = [envs.discrete] if script is ppo_mujoco else []
        agent = script.Agent(envs.obs_size, envs.action_size, *discrete, args)
        batch = script.rollout(agent, envs, args, CPU)
    with torch.no_grad():  # away from the sampler, so that the clip has work to do
        for parameter in agent.actor.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    twin = copy.deepcopy(agent).to(device)
    loss_fn = compiled(loss, device) if args.compile else loss
    for model, where, function in [(agent, CPU, loss), (twin, device, loss_fn)]:
        moved = {name: x.to(where) for name, x in batch.items()}
        samples = script.add_advantages(model, moved, args)
        if script is dppo:
            samples = dppo.inner_process(model, samples, args)
        for part in range(4):  # new inputs each time, as a CUDA graph starts to be replayed
            model.zero_grad()
            minibatch = {name: x.flatten(0, 1).chunk(4)[part] for name, x in samples.items()}
            function(model, minibatch, args)[0].backward()
    return compare(list(agent.parameters()), list(twin.parameters()), 1e-3)


def language_gradient(device: torch.device, script: Any, args: Any) -> str:
    with TextEnvs(args) as envs:
        args = envs.fill_in(args)
        heads = {"value": ppo_llm.value_head} if script is ppo_llm else {}
        policies = [
            Policy(replace(args, precision="fp32"), envs.chat, CPU, reference=True, heads=heads),
            Policy(args, envs.chat, device, reference=True, heads=heads),
        ]
        groups = script.sample_groups(policies[1], envs, args.prompts, args)
    episodes = [episode for group in groups for episode in group]
    for number, episode in enumerate(episodes):  # a random model earns nothing of its own
        episode.rewards[-1] = number % 3
    for policy in policies:
        batch = script.add_advantages(policy, episodes, args)
        script.backward(policy, episodes, batch[0] if isinstance(batch, tuple) else batch, args)
    tolerance = 1e-3 if args.precision == "fp32" else 0.1
    return compare(policies[0].parameters(), policies[1].parameters(), tolerance)


def train_and_resume(script: Any, args: Any, length: str, tolerance: float) -> str:
    """Train on the device, go on for as long again on the CPU, then evaluate on the device."""
    with tempfile.TemporaryDirectory() as folder:
        args = replace(args, run_dir=folder)
        script.main(args)
        first = read_metrics(Path(folder))
        script.main(replace(args, resume=True, device="cpu", **{length: 2 * getattr(args, length)}))
        rows = read_metrics(Path(folder))
        few = {} if script is clone_llm else {"eval_episodes": 2}
        script.main(replace(args, eval=True, **few))
    error = max(row.get("checks/ratio_error", 0) for row in rows)  # cloning has no ratio
    assert len(rows) == 2 * len(first) and error < tolerance, f"ratio error {error:.1e}"
    here, cpu = (median(r["charts/SPS"] for r in part) for part in (first, rows[len(first) :]))
    return f"{here:,.0f}/s, then {cpu:,.0f}/s on the CPU; ratio error {error:.0e}"


def on_warp(args: Any) -> str:
    """Train with the physics on the device too, then evaluate in Gymnasium's own environment."""
    with tempfile.TemporaryDirectory() as folder:
        ppo_mujoco.main(replace(args, run_dir=folder))
        rows = read_metrics(Path(folder))
        ppo_mujoco.main(replace(args, run_dir=folder, eval=True, eval_episodes=2, physics="cpu"))
    error = max(row["checks/ratio_error"] for row in rows)
    assert error < 1e-3 and rows[-1]["charts/return_last_100"] > 0, f"ratio error {error:.1e}"
    return f"{median(row['charts/SPS'] for row in rows):,.0f}/s in {args.num_envs} worlds"


def at_full_size(device: torch.device, tiny: str) -> str:
    """A random model: the sampler's speed, a step's memory, and gradients at awkward lengths."""
    on_gpu, config = device.type == "cuda", hf.AutoConfig.from_pretrained(tiny)
    rows, context, reply = (32, 4096, 256) if on_gpu else (2, 256, 4)  # else only a rehearsal
    if on_gpu:
        sizes = {"num_attention_heads": 16, "num_key_value_heads": 2, "tie_word_embeddings": True}
        sizes |= {"hidden_size": QWEN_3B.hidden, "intermediate_size": QWEN_3B.mlp}
        config = hf.Qwen2Config(**sizes, num_hidden_layers=QWEN_3B.layers)  # type: ignore[arg-type]
        torch.cuda.empty_cache()

    def random_network(_: Any, __: Any, dtype: torch.dtype) -> Any:
        torch.manual_seed(0)
        with device:
            return hf.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)

    args = grpo_llm.Args(model=tiny, precision="bf16", activation_checkpointing=True, lr=1e-7)
    args = replace(args, micro_batch_tokens=context, max_context=context, entropy_coef=0.01)
    chat = Chat(tiny, {}, context)
    with (
        patch.object(loading, "load_network", random_network),
        patch.object(loading, "find_weights", return_value=([tiny], "")),
    ):
        policy = Policy(args, chat, device, reference=True)
    optimizer, chat.stop_ids = torch.optim.Adam(policy.parameters(), args.lr, fused=True), set()

    def played(lengths: list[int], reply: int) -> list[Episode]:
        episodes = [Episode() for _ in lengths]
        for episode, length in zip(episodes, lengths, strict=True):
            # With a first token in common, all but one of them attend through a mask.
            episode.add_segment(Segment([0, *torch.randint(200, (length - 1,)).tolist()]))
        for number, (episode, said) in enumerate(policy.sampler(0).replies(episodes, reply)):
            episode.add_reply(said)
            episode.rewards = [number % 2]
        return episodes

    def step(episodes: list[Episode]) -> dict[str, float]:
        batch = grpo_llm.add_advantages(policy, episodes, args)
        scalars = grpo_llm.update(policy, optimizer, episodes, batch, args)
        assert np.isfinite(scalars["losses/grad_norm"]), "a gradient is not finite"
        return scalars

    for pack in (64, 192, 320, 1088):  # cuDNN's masked attention has failed at 64 modulo 128
        if pack < context:
            step(played([pack - 1] * 2, 2))
    start = time.perf_counter()
    played([64] * 4 * rows, reply)
    speed = 4 * rows * reply / (time.perf_counter() - start)
    kl = step(played([context - reply] * rows, reply)[:4])["checks/sampler_kl"]
    peak = torch.cuda.max_memory_allocated(device) / 1e9 if on_gpu else 0
    table = sum(gigabytes(QWEN_3B, Setup(1, context, rows, context)))
    assert peak < 1.1 * table and kl < 0.05, f"{peak:.0f} GB of {table:.0f}, sampler_kl {kl:.1e}"
    return f"{speed:,.0f} tokens/s; {peak:.0f} GB, calculated {table:.0f}; sampler_kl {kl:.0e}"


def with_clients(script: Any, args: Any) -> str:
    """As train_and_resume, whose three runs each get a client."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        args = replace(args, port=spare.getsockname()[1])
    dots = client.Args("Dots", num_envs=args.num_envs, port=args.port)

    def main(args: Any) -> None:
        threading.Thread(target=client.main, args=[dots], daemon=True).start()
        script.main(args)

    return train_and_resume(SimpleNamespace(main=main), args, "total_steps", 1e-3)


def checks(device: torch.device, model: str, steps: int) -> dict[str, Callable[[], str]]:
    found: dict[str, Callable[[], str]] = {}
    script: Any
    chunks = {"horizon": 2, "replan": 2}
    cases: list[tuple[str, Any, Callable, dict[str, Any]]] = [
        ("ppo_mujoco, eager", ppo_mujoco, ppo_mujoco.ppo_loss, {}),
        ("ppo_mujoco, compiled", ppo_mujoco, ppo_mujoco.ppo_loss, {"compile": True}),
        ("ppo_mujoco, categorical", ppo_mujoco, ppo_mujoco.ppo_loss, {"env": "CartPole"}),
        ("fpo, eager", fpo, fpo.fpo_loss, chunks),
        ("fpo, compiled", fpo, fpo.fpo_loss, {"compile": True}),
        ("dppo, eager flow", dppo, dppo.dppo_loss, {"policy": "flow", **chunks}),
        ("dppo, compiled diffusion", dppo, dppo.dppo_loss, {"compile": True}),
    ]
    for name, script, loss, settings in cases:
        args = script.Args(total_steps=steps, device=str(device), **settings)
        found[f"{name}: gradient"] = partial(control_gradient, device, script, loss, args)
        found[f"{name}: run"] = partial(train_and_resume, script, args, "total_steps", 1e-3)
    args = ppo_pixels.Args(env="Dots", total_steps=steps // 4, device=str(device), epochs=1)
    found["ppo_pixels, eager: run"] = partial(
        train_and_resume, ppo_pixels, args, "total_steps", 1e-3
    )
    if find_spec("mujoco_warp"):
        worlds = 4096 if device.type == "cuda" else 4  # Warp is slow on a CPU
        args = ppo_mujoco.Args(env="Hopper", physics="warp", device=str(device), num_envs=worlds)
        args = replace(args, num_steps=16, minibatch_size=4 * worlds, total_steps=160 * worlds)
        found["ppo_mujoco, Warp: run"] = partial(on_warp, args)
    else:
        print("warning: --physics warp is not checked. It needs the warp extra.")
    demos, noise = f"{model}/noise.npz", np.random.default_rng(0).normal(size=(99, 14))
    np.savez(demos, states=noise[:, :11], actions=noise[:, 11:], traj_lengths=[99])
    for policy in ("gaussian", "flow", "diffusion"):
        args = clone.Args(demos=demos, normalization="none", env="Hopper", total_steps=200)
        args = replace(args, policy=policy, device=str(device))
        found[f"clone, {policy}: run"] = partial(train_and_resume, clone, args, "total_steps", 1e-3)
    for script in (grpo_llm, reinforce_pp_llm, ppo_llm):
        for precision, tolerance in (("fp32", 1e-3), ("bf16", 0.2)):
            name = f"{script.__name__.removeprefix('algos.')}, {precision}"
            args = script.Args(model=model, env=["compare", "pick_tool"], device=str(device))
            args = replace(args, iterations=3, eval_episodes=4, kl_coef=0.01, entropy_coef=0.01)
            args = replace(args, precision=precision, activation_checkpointing=precision == "bf16")
            found[f"{name}: gradient"] = partial(language_gradient, device, script, args)
            found[f"{name}: run"] = partial(train_and_resume, script, args, "iterations", tolerance)
    Path(model, "talk.jsonl").write_text(json.dumps({"question": "a", "answer": "b"}))
    args = clone_llm.Args(model=model, data=f"{model}/talk.jsonl", iterations=3, device=str(device))
    found["clone_llm, auto: run"] = partial(train_and_resume, clone_llm, args, "iterations", 1e-3)
    found["grpo_llm, Qwen2.5-3B's shape"] = partial(at_full_size, device, model)
    save_model(tiny_network(), tiny_processor(), Path(model, "pi05"))
    for script, precision in ((fpo_pi05, "fp32"), (fpo_pi05, "bf16"), (dppo_pi05, "bf16")):
        args = script.Args(model=f"{model}/pi05", precision=precision, replan=3)
        args = replace(args, device=str(device))
        args = replace(args, num_envs=4, num_steps=2, minibatch_size=8, total_steps=48, epochs=1)
        name = f"{script.__name__.removeprefix('algos.')}, {precision}"
        found[f"{name}: run"] = partial(with_clients, script, replace(args, eval_episodes=2))
    return found


def main(device: str = "cuda", steps: int = 20_480) -> None:
    """`steps` is the length of a control run."""
    try:
        chosen = choose_device(device)
    except UserError as error:
        sys.exit(f"error: {error}")
    table = []
    with tempfile.TemporaryDirectory() as model, redirect_stdout(sys.stderr):
        torch.manual_seed(0)
        save_tiny_model(model)
        for name, check in checks(chosen, model, steps).items():
            try:
                table.append([name, "ok", check()])
            except Exception as error:
                traceback.print_exc()
                table.append([name, "FAILED", repr(error)[:100]])
    print(torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else "A rehearsal on the CPU")
    print_table(["Check", "Result", "Detail"], table)
    sys.exit(any(row[1] != "ok" for row in table))


if __name__ == "__main__":
    tyro.cli(main)
