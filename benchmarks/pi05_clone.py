"""A tiny pi0.5 of the real architecture, cloned on Dots: a stand-in for the published weights.

    python benchmarks/pi05_clone.py --out runs/dots_clone

All its weights are trained. In place of pretraining, the backbone also learns to say where the dots
are. The demonstrations are scripted, and slow enough that many would miss the task's time limit:
that is the room left for fine-tuning.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
import tyro
from tokenizers import Tokenizer, models, pre_tokenizers

from envs.dots import COLOURS, SIZE, Dots
from shared.buffers import Batch
from shared.pi05.model import Backbone, Expert, Processor, model_inputs, save_model

CHUNK, PADDED, DRAWS = 4, 4, 2
NUMBERS = [str(number) for number in range(-1, 256)]
WORDS = ["<pad>", "<bos>", "<unk>", "<image>", "Task", "State", "Action", ":", ",", ";"]
WORDS += ["touch", "the", "dot", *COLOURS, *NUMBERS]


def tiny_processor() -> Processor:
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    split = [
        pre_tokenizers.WhitespaceSplit(),
        *(pre_tokenizers.Split(x, "isolated") for x in ":,;"),
    ]
    core.pre_tokenizer = pre_tokenizers.Sequence(split)
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "unk_token": "<unk>"}
    statistics = {"state_q01": [-1, -1], "state_q99": [1, 1]}
    statistics |= {"actions_mean": [0, 0], "actions_std": [0.5, 0.5]}  # type: ignore[list-item]
    return Processor(hf.PreTrainedTokenizerFast(tokenizer_object=core, **special), statistics)


def tiny_network(width: int = 48) -> Any:
    both = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 1}
    both |= {"head_dim": 16, "hidden_size": width, "intermediate_size": 2 * width}
    vision: Any = {"model_type": "siglip_vision_model", "image_size": SIZE, "patch_size": 8}
    vision |= {"hidden_size": width, "intermediate_size": width, "vision_use_head": False}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"model_type": "gemma", "vocab_size": len(WORDS), **both}
    vlm: Any = {"model_type": "paligemma", "text_config": text, "vision_config": vision}
    vlm |= {"projection_dim": width, "image_token_id": WORDS.index("<image>")}
    sizes: Any = {"chunk_size": CHUNK, "max_action_dim": PADDED, "min_period": 0.25}
    config = hf.PI05Config(vlm_config=vlm, dit_config={"model_type": "gemma", **both}, **sizes)
    network: Any = hf.PI05ForConditionalGeneration(config)
    with torch.no_grad():
        for module in network.modules():  # the usual 0.02 is meant for far wider layers
            if isinstance(module, torch.nn.Linear):
                module.weight.normal_(0, 0.7 / math.sqrt(module.in_features))
        # A new expert's gates are all shut, so it would not see its observation.
        for name, parameter in network.model.dit.named_parameters():
            if name.endswith("dense.bias"):
                parameter[2 * width :] = 1
        # Neighbouring numbers start with similar embeddings, as a pretrained model's have.
        embedding = network.get_input_embeddings().weight.normal_(0, width**-0.5)
        angles = torch.linspace(-2, 2, len(NUMBERS))[:, None] * torch.randn(width)
        embedding[-len(NUMBERS) :] = (angles + 2 * math.pi * torch.rand(width)).sin() / width**0.5
    return network


def demonstrations(processor: Processor, episodes: int, pace: float, seed: int) -> Batch:
    env, rng, rows, places = Dots(time_limit=40), np.random.default_rng(seed), [], []
    env.reset(seed=seed)
    for _ in range(episodes):
        seen, actions, ended = [env.reset()[0]], [], False
        own = pace * rng.uniform(0.5, 1.5)
        while not ended:
            actions.append(env.scripted_action(rng, own))
            obs, _, terminated, truncated, _ = env.step(actions[-1])
            seen.append(obs)
            ended = terminated or truncated
        actions += actions[-1:] * CHUNK
        for t in rng.choice(len(seen) - 1, 2):  # new layouts teach more than further steps do
            rows.append((seen[t], np.array(actions[t : t + CHUNK])))
            places.append(
                [*env.dots.flat, *env.dots[env.goal], *env.dots[env.goal] - seen[t]["state"]]
            )
    texts, states = [obs["task"] for obs, _ in rows], np.array([obs["state"] for obs, _ in rows])
    chunks = torch.tensor(processor.actions.apply(np.array([chunk for _, chunk in rows])))
    return {
        "tokens": processor.tokens(texts, states),
        "images/image": torch.tensor(np.array([obs["image"] for obs, _ in rows])),
        "actions": torch.nn.functional.pad(chunks.float(), (0, PADDED - 2)),
        "places": torch.tensor(places, dtype=torch.float32),
    }


def main(
    out: Path, steps: int = 2000, episodes: int = 10_000, pace: float = 0.45, seed: int = 0
) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    processor, network = tiny_processor(), tiny_network()
    data = demonstrations(processor, episodes, pace, seed)
    backbone, expert = Backbone(network, torch.float32, 0), Expert(network)
    finder = torch.nn.Linear(backbone.feature_size, data["places"].shape[1])
    parameters = [*network.requires_grad_().parameters(), *finder.parameters()]
    optimizer, losses = torch.optim.AdamW(parameters, fused=True), []
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 100, 1, 2 * (1 - step / steps))
        rows = torch.randint(len(data["tokens"]), (64,))
        batch = {name: values[rows] for name, values in data.items()}
        prefix = backbone.read(model_inputs(network.config, batch))
        action, t = batch["actions"][:, None], torch.rand(len(rows), DRAWS).sqrt()
        noise = torch.randn(*t.shape, CHUNK, PADDED)
        velocity = expert(prefix, torch.lerp(action, noise, t[..., None, None]), t)
        flow = (velocity - (noise - action)).square().mean()
        finding = (finder(prefix.features) - batch["places"]).square().mean()
        optimizer.zero_grad()
        (flow + 3 * finding).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        losses.append([flow.item(), finding.item()])
        if len(losses) % 200 == 0:
            print(f"step {len(losses)}: losses {np.mean(losses[-200:], 0).round(3)}", flush=True)
    save_model(network, processor, out)
    print(f"{sum(p.numel() for p in network.parameters()):,} parameters, saved in {out}")


if __name__ == "__main__":
    tyro.cli(main)
