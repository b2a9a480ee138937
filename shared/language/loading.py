"""Loading a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from shared.errors import UserError, describe, import_extra, require
from shared.flags import Adjustable, Count, Kwargs, Movable, Positive, Seconds
from shared.hardware import fingerprint
from shared.language.chat import Chat, adapter_base
from shared.storage.checkpoints import peek
from shared.storage.files import read_note, versions
from shared.text_envs.contract import checked_options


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
