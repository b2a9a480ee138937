"""Reading a pi0.5 as transformers or lerobot saves it, and writing one for from_pretrained."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoTokenizer, PI05Config, PI05ForConditionalGeneration
from transformers.utils import cached_file, logging

from shared.errors import UserError, describe, require
from shared.hardware import fingerprint
from shared.pi05.inputs import Processor
from shared.storage.files import publishing, versions

LEROBOT_TOKENIZER = "google/paligemma-3b-pt-224"  # its checkpoints hold none
LEROBOT_SETTINGS = ["chunk_size", "max_action_dim", "num_inference_steps"]
LEROBOT_SETTINGS += ["min_period", "max_period"]
LEROBOT_RANGES = {"QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
LEROBOT_RANGES |= {"MIN_MAX": ("min", "max"), "MEAN_STD": ("mean", "std")}


def find_file(model: str, name: str) -> str | None:
    try:
        return cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load --model {model} ({describe(error)[:300]}).\n"
            "Give a Hugging Face model's name, or a folder."
        ) from error


def read_json(path: str | None) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes()) if path else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({describe(error)}).") from error
    require(isinstance(content, dict), f"{path} must hold a JSON object.")
    return content


def read_config(model: str) -> PI05Config:
    settings = read_json(find_file(model, "config.json"))
    if settings.get("model_type") != "pi05":
        settings = lerobot_settings(model, settings)
    try:
        return PI05Config.from_dict(settings)
    except Exception as error:  # its checks raise classes of their own
        raise UserError(f"{model} has a faulty config.json ({describe(error)[:300]}).") from error


def lerobot_settings(model: str, settings: dict[str, Any]) -> dict[str, Any]:
    require(settings.get("type") == "pi05", f"--model {model} has no config.json of a pi0.5.")
    usual = {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
    for name, value in (usual | {"use_relative_actions": False}).items():
        require(settings.get(name, value) == value, f"{model}: only {name}={value} is supported.")
    return {name: settings[name] for name in LEROBOT_SETTINGS if name in settings}


def lerobot_statistics(model: str) -> dict[str, Any]:
    """From the normaliser of its preprocessor, under PI05Processor's names."""
    statistics = {}
    for step in read_json(find_file(model, "policy_preprocessor.json")).get("steps", []):
        if step.get("registry_name") == "normalizer_processor" and step.get("state_file"):
            path = find_file(model, step["state_file"])
            require(path, f"--model {model} lacks its {step['state_file']}.")
            tensors, modes = load_file(str(path)), step["config"]["norm_map"]
            for ours, key, kind in (
                ("state", "observation.state", "STATE"),
                ("actions", "action", "ACTION"),
            ):
                names = ("mean", "std") if modes.get(kind) == "MEAN_STD" else ("q01", "q99")
                for name, theirs in zip(
                    names, LEROBOT_RANGES.get(modes.get(kind), ()), strict=False
                ):
                    if f"{key}.{theirs}" in tensors:
                        statistics[f"{ours}_{name}"] = tensors[f"{key}.{theirs}"].tolist()
    return statistics


def load_processor(model: str, tokenizer: str | None, normalization: str | None) -> Processor:
    own = model if find_file(model, "tokenizer_config.json") else LEROBOT_TOKENIZER
    statistics = read_json(normalization or find_file(model, "processor_config.json"))
    try:
        statistics = statistics or lerobot_statistics(model)
    except (SafetensorError, LookupError, AttributeError) as error:
        raise UserError(f"Cannot read the normaliser of {model} ({describe(error)}).") from error
    try:
        words = AutoTokenizer.from_pretrained(tokenizer or own)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the tokenizer {tokenizer or own} ({describe(error)[:300]}).\n"
            "If it is gated, accept its licence and log in. Or name a copy with --tokenizer."
        ) from error
    require(words.bos_token_id is not None, f"The tokenizer {tokenizer or own} has no BOS token.")
    return Processor(words, statistics)


def load_network(model: str) -> PI05ForConditionalGeneration:
    """In float32. Every weight must be in the file, and every weight in the file must be used."""
    logging.disable_progress_bar()
    options: Any = {"dtype": torch.float32, "output_loading_info": True}
    try:
        loaded: Any = PI05ForConditionalGeneration.from_pretrained(
            model, config=read_config(model), ignore_mismatched_sizes=True, **options
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot load the weights of {model} ({describe(error)[:300]}).") from error
    network, report = loaded
    for fault in ("missing", "unexpected", "mismatched"):
        names = sorted(map(str, report[f"{fault}_keys"]))
        require(not names, f"{model} has {len(names)} {fault} weights, such as {names[:2]}.")
    return network.eval()


def load_original(model: str, origin: str) -> PI05ForConditionalGeneration:
    """The weights with that fingerprint, if any. A run that has gone on since has moved them."""
    for network in map(load_network, versions(model)):
        if fingerprint(network).startswith(origin):
            return network
    raise UserError(
        f"{model} no longer holds the weights that this run started from. Point --model at a copy."
    )


def save_model(
    network: PI05ForConditionalGeneration, processor: Processor, folder: Path, step: int = 0
) -> None:
    statistics = processor.state.statistics | processor.actions.statistics
    with publishing(folder, step=step) as draft:
        network.save_pretrained(draft)
        processor.tokenizer.save_pretrained(draft)
        (draft / "processor_config.json").write_text(json.dumps(statistics, indent=2) + "\n")
