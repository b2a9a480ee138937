"""Random models and scripted environments, so that the checks download nothing."""

import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import transformers as hf
from language_memory import QWEN_3B
from pi05_clone import tiny_network, tiny_processor
from tiny_model import TINY, byte_tokenizer, save_hybrid_model, save_tiny_model
from torch import Tensor

from gpu_checks.training import CPU
from shared.pi05.model import save_model

# ---- Models ----

NO_IDS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
VISION_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
VISION_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
VISION_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def save_vision_model(folder: str) -> None:
    words = byte_tokenizer()
    words.add_tokens(list(VISION_TOKENS.values()), special_tokens=True)
    words.chat_template = VISION_TEMPLATE
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [8, 12, 12]}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    config = hf.AutoConfig.for_model(
        "qwen2_5_vl",
        text_config={**TINY, **NO_IDS, "vocab_size": len(words), "rope_parameters": rope},
        vision_config={**vision, "out_hidden_size": 128, "fullatt_block_indexes": [1]},
        **{f"{k}_token_id": words.convert_tokens_to_ids(x) for k, x in VISION_TOKENS.items()},
    )
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    hf.Qwen2VLImageProcessorPil(min_pixels=28 * 28, max_pixels=112 * 112).save_pretrained(folder)


def save_3b(folder: str, narrow: bool, device: torch.device) -> None:
    """6 GB in bf16, drawn on the device, which is quicker. A narrow one has the same vocabulary."""
    sizes = {"hidden_size": QWEN_3B.hidden, "intermediate_size": QWEN_3B.mlp}
    sizes |= {"num_hidden_layers": QWEN_3B.layers}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 2}
    config = hf.AutoConfig.for_model("qwen2", **TINY if narrow else sizes, tie_word_embeddings=True)
    with device:
        network = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def model(home: Path, kind: str, device: torch.device = CPU) -> str:
    """The folder of such a model, which the first check to ask for it writes."""
    savers = {
        "qwen2": save_tiny_model,
        "qwen2_5_vl": save_vision_model,
        "qwen3_5": save_hybrid_model,
        "pi05": lambda folder: save_model(tiny_network(), tiny_processor(), Path(folder)),
        "3b": lambda folder: save_3b(folder, False, device),
        "narrow 3b": lambda folder: save_3b(folder, True, device),
    }
    if not (home / kind).exists():
        draft = Path(tempfile.mkdtemp(dir=home), "model")  # a killed check leaves no half of one
        torch.manual_seed(0)
        savers[kind](str(draft))
        draft.rename(home / kind)
    torch.manual_seed(0)  # whether it was there or not
    return str(home / kind)


# ---- Environments ----


class Pictures:
    """Two turns, each with a picture of noise, in one of two shapes."""

    max_new_tokens, max_turns = 4, 2

    def show(self) -> list[dict[str, Any]]:
        image = self.rng.integers(0, 255, (56, self.rng.choice([56, 112]), 3), np.uint8)
        content = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
        return [{"role": "user", "content": content}]

    def reset(self, *, seed: int) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        self.rng, self.turn = np.random.default_rng(seed), 0
        return self.show(), {}

    def step(self, reply: str) -> tuple[list[dict[str, Any]], float, bool, bool, dict[str, Any]]:
        self.turn += 1
        return self.show(), float(sum(map(ord, reply)) % 2), self.turn == 2, False, {}


class Worlds(gym.Env):
    """Points to steer to the origin. It gives and takes tensors on its device, and reads none."""

    def __init__(self, num_envs: int = 1, device: str = "cpu") -> None:
        self.num_envs = num_envs
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.single_action_space = gym.spaces.Box(-1, 1, (2,))
        self.observation_space = gym.vector.utils.batch_space(
            self.single_observation_space, num_envs
        )
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.place = torch.ones(num_envs, 2, device=device)
        self.age = torch.zeros(num_envs, device=device)
        self.limit = 5 + torch.arange(num_envs, device=device) % 3

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tensor, dict]:
        self.place, self.age = torch.ones_like(self.place), torch.zeros_like(self.age)
        return self.place, {}

    def step(self, action: Tensor) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        assert action.device == self.place.device, f"the action is on {action.device}"
        reached, late = self.place + 0.2 * action, self.age + 1 >= self.limit
        self.place, self.age = reached.masked_fill(late[:, None], 1), (self.age + 1) * ~late
        reward = -reached.square().sum(1)
        return self.place, reward, torch.zeros_like(late), late, {"final_obs": reached}


def worlds_on(device: torch.device) -> dict[str, Any]:
    """A control script's settings for Worlds."""
    return {"env": f"{__name__}:Worlds", "env_kwargs": {"device": str(device)}}
