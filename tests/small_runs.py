"""One small run of each released script, by whichever plainrl comes first on the path.

tests/released_runs holds what version 1 wrote, less the TensorBoard files, which are rebuilt on a
resume, and with --model made relative. To record a release, in an empty folder:

    PYTHONPATH=RELEASE:RELEASE/tests:RELEASE/benchmarks python tests/small_runs.py
"""

import importlib
import shutil
from pathlib import Path

import torch
from helpers import background, free_port, run_main

from envs import client

CONTROL = "--num-envs 4 --num-steps 8 --minibatch-size 16 --hidden-size 8 --total-steps 96"
LANGUAGE = "--model qwen2 --env toy_tasks:Chatter --prompts 4 --group-size 3 --iterations 2"
LANGUAGE += " --eval-episodes 3 --eval-every 1 --lr 1e-3 --threads 1"
PI05 = "--model pi05 --num-envs 3 --num-steps 4 --minibatch-size 6 --replan 3 --denoise-steps 2"
PI05 += " --hidden-size 8 --epochs 1 --threads 1 --total-steps 72 --eval-episodes 2"
FLAGS = {
    "ppo_mujoco": CONTROL,
    "fpo": CONTROL,
    "dppo": CONTROL,
    "clone": "--demos demos.npz --hidden-size 8 --minibatch-size 8 --total-steps 200",
    "grpo_llm": f"{LANGUAGE} --lora-rank 2",
    "reinforce_pp_llm": LANGUAGE,
    "fpo_pi05": PI05,
    "dppo_pi05": PI05,
}


def run(script, *flags):
    """A pi0.5 script gets a client to play with."""
    if script.__name__.endswith("pi05"):
        port = free_port()
        background(client.main, client.Args("Dots", port=port, num_envs=3, wait=1))
        flags = (*flags, "--port", port)
    run_main(script, *flags)


def noting_tokens(add_advantages, path):
    def noting(policy, episodes, args):
        with path.open("a") as file:
            file.writelines(f"{episode.tokens}\n" for episode in episodes)
        return add_advantages(policy, episodes, args)

    return noting


def record():
    import tiny_models
    from pi05_clone import tiny_network, tiny_processor

    from shared.pi05.files import save_model

    tiny_models.save("qwen2", "qwen2")
    torch.manual_seed(0)
    save_model(tiny_network(8), tiny_processor(), Path("pi05"))
    for name, flags in FLAGS.items():
        script = importlib.import_module(f"algos.{name}")
        if name.endswith("llm"):
            script.add_advantages = noting_tokens(script.add_advantages, Path(f"{name}.tokens"))
        run(script, *flags.split(), "--run-dir", name)
        if name == "ppo_mujoco":
            run(script, "--eval", "--run-dir", name, "--save-demos", "demos.npz")
        shutil.rmtree(Path(name, "model"), ignore_errors=True)  # no script reads it back


if __name__ == "__main__":
    record()
