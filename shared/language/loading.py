"""Loading a model, and finding out by trial what it can do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from shared.errors import UserError, describe, import_extra, require
from shared.flags import Adjustable, Count, Kwargs, Movable, Positive, Seconds
from shared.hardware import fingerprint
from shared.language.chat import Chat, adapter_base
from shared.language.episodes import Episode
from shared.language.kv_cache import PagedCache, Row
from shared.language.model import LanguageModel
from shared.storage.checkpoints import peek
from shared.storage.files import read_note, versions
from shared.text_envs.contract import checked_options
from shared.text_envs.messages import images_of, tidy


@dataclass
class ModelFlags:
    model: Movable[str] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face name or a folder, of a whole model or of a LoRA adapter."""
    processor_kwargs: Kwargs = field(default_factory=dict)
    """Options for the model's tokenizer or image processor, such as max_pixels=200704."""
    _: KW_ONLY
    system_prompt: str | None = None
    """A system message for each problem that has none of its own."""
    template_kwargs: Kwargs = field(default_factory=dict)
    """Options for the chat template, such as enable_thinking=false."""
    stop: list[str] = field(default_factory=list)
    """A reply also ends with the token that completes one of these strings."""
    max_context: Count | None = None
    """Most tokens in an episode. Default: the model's limit."""
    temperature: Positive = 1.0
    """Divides the logits, in sampling and in training alike."""
    lora_rank: Count | None = None
    """Train LoRA adapters of this rank instead of all weights."""
    precision: Adjustable[Literal["auto", "fp32", "bf16"]] = "auto"
    """Of the compute; weights stay float32. auto is bf16 on a GPU that has it."""
    micro_batch_tokens: Adjustable[Count] = 1024
    """Tokens in one forward pass. Changes memory and speed, never the gradient."""
    sampler: Adjustable[Literal["builtin", "vllm"]] = "builtin"
    """Who samples: this process, or the `vllm serve` processes at --sampler-urls."""
    sampler_urls: Adjustable[list[str]] = field(default_factory=list)
    """Their addresses, such as http://127.0.0.1:8000. They must see the run folder."""
    sampler_timeout: Adjustable[Seconds] = 600.0
    """Seconds that a server may take over a reply, or that all of them may be down."""
    shard_checkpoints: Adjustable[bool | None] = None
    """Under torchrun, each rank saves its own shards. Default: from 250M trained parameters."""
    activation_checkpointing: Adjustable[bool] = False
    """Recompute activations in the backward pass, to save memory."""


def load_chat(args: ModelFlags) -> Chat:
    return Chat(
        args.model,
        args.processor_kwargs,
        args.max_context,
        checked_options(vars(args) | {"tools": ()}),
    )


@contextmanager
def loading(model: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each file format has its own errors
        raise UserError(f"Cannot load --model {model} ({describe(error)[:300]}).") from error


def load_network(folders: list[str], vision: bool, dtype: Any) -> Any:
    """A whole model on the CPU, and adapters to merge into it. A vision tower is frozen."""
    loader: Any = AutoModelForImageTextToText if vision else AutoModelForCausalLM
    with loading(folders[0]):
        network, report = loader.from_pretrained(folders[0], dtype=dtype, output_loading_info=True)
    missing = sorted(report["missing_keys"])
    require(not missing, f"--model {folders[0]} has no weights for {', '.join(missing[:3])}.")
    for adapter in folders[1:]:
        with loading(adapter):
            adapted = import_extra("peft", "lora").PeftModel.from_pretrained(network, adapter)
            network = adapted.merge_and_unload()
    network.requires_grad_(not vision)
    network.get_decoder().requires_grad_(True)
    network.get_output_embeddings().requires_grad_(True)
    return network


def find_weights(model: str, origin: str, vision: bool, dtype: Any) -> tuple[list[str], str]:
    """The folders for load_network, and their fingerprint, which must be `origin` if there is one.

    A run that has gone on since then has moved them to another folder.
    """
    for place in versions(model):
        if base := adapter_base(place):
            folders, found = find_weights(base, base_origin(place), vision, dtype)
            with loading(place):
                weights = import_extra("peft", "lora").load_peft_weights(place, "cpu")
            folders.append(place)
            found = f"{found} with {fingerprint(nn.ParameterList(weights.values()))}"
        else:
            folders, found = [place], fingerprint(load_network([place], vision, "auto"))
        if origin in ("", found):
            return folders, found
        if len(origin) == 64 and fingerprint(load_network(folders, vision, dtype))[:64] == origin:
            return folders, found  # format version 1 has a shorter one, of the merged weights
    raise UserError(
        f"{model} no longer holds the weights that this run or adapter started from.\n"
        "Point --model, or the adapter's base_model_name_or_path, at a copy of the original."
    )


def base_origin(adapter: str) -> str:
    """The fingerprint of an adapter's base. One without a note has it in its run's checkpoint."""
    if note := read_note(adapter):
        return note.get("base", "")
    is_a_runs = Path(adapter).name in ("adapter", "adapter-step-unknown")
    return peek(Path(adapter).parent, "policy").get("origin", "") if is_a_runs else ""


@torch.no_grad()
def matches_own_forward(model: LanguageModel, chat: Chat, contents: list[Any]) -> bool:
    """Whether scoring these prompts together gives what the model's own forward gives each."""
    episodes, expected = [], []
    for content in contents:
        messages = tidy([{"role": "user", "content": content}])
        episode = Episode()
        episode.add_segment(model.place(chat.prompt(messages, "")))
        episode.add_sample(chat.encode("Yes")[0], 0.0)
        episodes.append(episode)

        inputs = {"input_ids": torch.tensor([episode.tokens[:-1]])}
        if images := images_of(messages):
            text = {"text": [chat.opening(messages)], "add_special_tokens": False}
            inputs = chat.processor(**text, images=[images], return_tensors="pt")
        inputs = {name: x.to(model.device) for name, x in inputs.items()}
        logits = model.network(**inputs, use_cache=False).logits[0, -1] / model.temperature
        logits[model.placeholders] = -torch.inf
        expected.append(logits.log_softmax(-1)[episode.tokens[-1]])
    try:
        results = [model(tuple(episodes))[0]]
        if len(episodes) > 1:  # the sampler's way too
            rows = [Row(e.tokens[:-1], e.positions[:-1], e.images) for e in episodes]
            hidden = PagedCache(model, budget=len(rows[0].tokens) - 1).read(rows)
            results.append(model.next_token_log_probs(hidden)[:, episodes[0].tokens[-1]])
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        if re.search("(?i)device|cuda|memory|allocate", str(error)):  # not the model's doing
            raise
        print(f"{type(model.network).__name__} refuses a trial pass ({describe(error)[:200]}).")
        return False
    return all((x - torch.stack(expected)).abs().max() < 2e-3 / model.temperature for x in results)


def probe(network: Any, chat: Chat) -> tuple[bool, bool]:
    """Whether episodes can be packed, and whether images work. Measured in float32."""
    model, texts = LanguageModel(network, 1.0, torch.float32), ["One two three four.", "Five?"]
    packs = model.packs and matches_own_forward(model, chat, texts)
    require(
        packs or matches_own_forward(model, chat, texts[:1]),
        f"{type(network).__name__} computes its logits in a way that is not supported.",
    )
    model.sees_images = chat.vision
    image = [{"type": "image", "image": Image.radial_gradient("L").resize((112, 112))}]
    return packs, chat.vision and matches_own_forward(model, chat, [image])
