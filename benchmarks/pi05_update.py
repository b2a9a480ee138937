"""The cost of a pi0.5 update: time against the plain way, and memory at full size, calculated.

    python benchmarks/pi05_update.py

The timed model is a random stand-in with pi0.5's depth, token counts and proportions, but narrower.
"""

import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
import transformers as hf
import tyro
from common import print_table, save_results, warn_if_busy
from torch import Tensor

from algos import dppo_pi05, fpo_pi05
from shared.buffers import Batch
from shared.pi05.model import PROMPT_TOKENS, Backbone, Expert, model_inputs

CAMERAS, PICTURE, WORDS, ACTIONS = 2, 256, 48, 7  # as in LIBERO


def narrowed(factor: int) -> Any:
    settings = hf.PI05Config().to_dict()
    vlm = settings["vlm_config"]
    for part in (vlm["text_config"], vlm["vision_config"], settings["dit_config"]):
        part |= {
            k: part[k] // factor
            for k in ("hidden_size", "intermediate_size", "head_dim")
            if k in part
        }
    vlm["vision_config"]["projection_dim"] = vlm["projection_dim"] = 2048 // factor
    vlm["text_config"]["vocab_size"], vlm["vision_config"]["num_attention_heads"] = 1000, 2
    network = hf.PI05ForConditionalGeneration(hf.PI05Config.from_dict(settings)).eval()
    with torch.no_grad():  # or the expert's gates would be shut, and its gradients zero
        for name, parameter in network.model.dit.named_parameters():
            parameter.normal_(0, 0.1) if ".dense." in name else None
    return network


def random_minibatch(agent: Any, args: Any, size: int) -> Batch:
    shape, tokens = agent.actor.chunk_shape, torch.randint(1000, (size, PROMPT_TOKENS))
    tokens[:, WORDS:] = -1
    pictures = torch.randint(256, (CAMERAS, size, PICTURE, PICTURE, 3), dtype=torch.uint8)
    batch = {"tokens": tokens, **{f"images/{i}": x for i, x in enumerate(pictures)}}
    prefix, executed = agent.backbone(batch), torch.ones(size, args.replan, dtype=torch.bool)
    batch |= {"features": prefix.features, "executed": executed}
    batch |= {"advantage": torch.randn(size), "target": torch.randn(size)}
    with torch.no_grad():
        if isinstance(agent, dppo_pi05.Agent):
            chain, steps = agent.denoise(prefix)
            old = dppo_pi05.step_log_prob(steps, chain[:, 1:], executed, ACTIONS)
            return batch | {"chain": chain, "old_log_prob": old}
        batch |= {"action": torch.randn(size, *shape), "time": torch.rand(size, args.noise_draws)}
        batch["noise"] = torch.randn(size, args.noise_draws, *shape)
        return batch | {"old_loss": fpo_pi05.flow_loss(agent, prefix, batch)}


def timed(script: Any, network: Any, size: int, repeats: int) -> dict[str, Any]:
    """The script's own `backward`. The plain way calls the whole model for each draw or step."""
    args = script.Args()
    backbone, expert = Backbone(network, torch.float32, size), Expert(network)
    agent = script.Agent(SimpleNamespace(backbone=backbone, expert=expert), ACTIONS, args)
    minibatch = random_minibatch(agent, args, size)

    def whole_model(inputs: Batch, x: Tensor, t: Tensor) -> Tensor:
        calls = [network(**inputs, noise=x[:, m], timestep=t[:, m]) for m in range(x.shape[1])]
        return torch.stack([call.logits for call in calls], dim=1)

    ways = {"ours": (backbone, expert.forward)}
    ways["plain"] = (lambda obs: model_inputs(network.config, obs), whole_model)  # type: ignore[assignment]
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    gradients = {}
    for _ in range(repeats):
        for way in ways:
            agent.backbone, expert.forward = ways[way]  # type: ignore[method-assign]
            agent.zero_grad()
            start = time.perf_counter()
            script.backward(agent, minibatch, args)
            seconds[way].append(time.perf_counter() - start)
            gradients[way] = torch.cat([p.grad.flatten() for p in expert.parameters()])  # type: ignore[union-attr]
    gap = (gradients["ours"] - gradients["plain"]).norm() / gradients["plain"].norm()
    times = {way: round(median(own), 2) for way, own in seconds.items()}
    return {"script": script.__name__.removeprefix("algos."), **times, "gradient_gap": gap.item()}


def memory(script: Any) -> dict[str, float]:
    """In GB, at the script's defaults with a bf16 backbone, from the full model's shapes alone."""
    args = script.Args()
    with torch.device("meta"):
        network = hf.PI05ForConditionalGeneration(hf.PI05Config()).eval()
    frozen = sum(p.numel() for p in network.model.vlm.parameters())
    trained = sum(p.numel() for p in Expert(network).parameters())
    expert, (steps, values) = network.config.dit_config, Expert(network).chunk_shape
    points = getattr(args, "noise_draws", args.denoise_steps)
    tokens = CAMERAS * 256 + PROMPT_TOKENS + steps
    # What a layer keeps for the backward pass: keys and values for each head, attention weights
    # at worst, and about ten hidden-sized and four MLP-sized values a token.
    attention = expert.num_attention_heads * tokens * (2 * expert.head_dim + steps)
    layer = attention + steps * (10 * expert.hidden_size + 4 * expert.intermediate_size)
    sample = CAMERAS * PICTURE**2 * 3 + 4 * ((points + 1) * steps * values + 2 * 2048)
    sizes = {
        "backbone": 2 * frozen,
        "expert, gradients and AdamW": 16 * trained,
        "rollout and its shuffled copy": 2 * args.num_envs * args.num_steps * sample,
        "activations": 4 * args.micro_batch_size * points * expert.num_hidden_layers * layer,
    }
    return {
        name: round(size / 1e9, 1) for name, size in (sizes | {"all": sum(sizes.values())}).items()
    }


def main(factor: int = 8, size: int = 2, repeats: int = 3, save: Path | None = None) -> None:
    """Widths are divided by `factor`. `size` is the observations in the timed minibatch."""
    warn_if_busy()
    torch.manual_seed(0)
    network, scripts = narrowed(factor), (fpo_pi05, dppo_pi05)
    results: list[Any] = [
        timed(x, network, size, repeats) | {"calculated_gb": memory(x)} for x in scripts
    ]
    print_table(
        ["Script", "Plain, s", "Ours, s", "Faster by", "Gradients differ by"],
        [
            [
                r["script"],
                r["plain"],
                r["ours"],
                f"{r['plain'] / r['ours']:.1f}x",
                f"{r['gradient_gap']:.0e}",
            ]
            for r in results
        ],
    )
    parts = [
        [name, *(r["calculated_gb"][name] for r in results)] for name in results[0]["calculated_gb"]
    ]
    print_table(["GB at full size, calculated", *(r["script"] for r in results)], parts)
    save_results(save, results)


if __name__ == "__main__":
    tyro.cli(main)
