"""A pi0.5 as transformers or lerobot saves it: its weights, its tokenizer and its statistics."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from shared.errors import UserError, describe, require
from shared.hardware import fingerprint
from shared.storage.files import publishing, versions

PROMPT_TOKENS = 200  # lerobot's limit, without the pictures' tokens
BIN_EDGES = np.linspace(-1, 1, 257)[:-1]
LEROBOT_TOKENIZER = "google/paligemma-3b-pt-224"  # its checkpoints hold none
LEROBOT_FEATURES = [("state", "observation.state", "STATE"), ("actions", "action", "ACTION")]
LEROBOT_PAIRS = {"QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
LEROBOT_PAIRS |= {"MIN_MAX": ("min", "max"), "MEAN_STD": ("mean", "std")}


class Scale:
    """Maps the quantiles of a model's data to -1 and 1, or its mean and deviation to 0 and 1."""

    def __init__(self, statistics: dict[str, Any], name: str) -> None:
        """`statistics` has PI05Processor's names, such as state_q01. `name` is state or actions."""
        quantiles, moments = (f"{name}_q01", f"{name}_q99"), (f"{name}_mean", f"{name}_std")
        ranged = all(statistics.get(key) is not None for key in quantiles)
        self.statistics = {key: statistics.get(key) for key in (quantiles if ranged else moments)}
        remedy = f"Give --normalization a JSON file with lists under {quantiles} or {moments}."
        with reading(f"the statistics of the {name}", remedy):
            first, second = np.array(list(self.statistics.values()), np.float64)
        self.centre = (first + second) / 2 if ranged else first
        radius = (second - first) / 2 if ranged else second
        require(first.ndim == 1, f"The model has no lists of statistics for the {name}.\n{remedy}")
        sound = np.isfinite(self.centre + radius).all() and (radius >= 0).all()
        require(sound, f"The statistics of the {name} hold a NaN or a negative spread.")
        self.radius, self.size = np.maximum(radius, 1e-8), len(first)

    def apply(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) / self.radius

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values * self.radius + self.centre


class Processor:
    state_width = 0  # a shorter state is padded to this with zeros, after scaling

    def __init__(self, tokenizer: Any, statistics: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.state, self.actions = Scale(statistics, "state"), Scale(statistics, "actions")

    def prompt(self, text: str, state: np.ndarray) -> str:
        """pi0.5 has no input for the state: it reads it as numbers from -1 to 255."""
        scaled = np.pad(self.state.apply(state), (0, max(self.state_width - self.state.size, 0)))
        numbers = " ".join(map(str, np.digitize(scaled, BIN_EDGES) - 1))
        task = text.strip().replace("_", " ").replace("\n", " ")
        return f"Task: {task}, State: {numbers};\nAction: "

    def tokens(self, texts: list[str], states: np.ndarray) -> torch.Tensor:
        """[N, PROMPT_TOKENS], filled up with -1. An instruction's special tokens stay text."""
        plain = {"add_special_tokens": False, "split_special_tokens": True}
        rows = self.tokenizer(list(map(self.prompt, texts, states)), **plain)["input_ids"]
        tokens = np.full((len(rows), PROMPT_TOKENS), -1, np.int32)
        for row, ids, text in zip(tokens, rows, texts, strict=True):
            long = f"The instruction {text!r:.60} and the state take over {PROMPT_TOKENS} tokens."
            require(len(ids) < PROMPT_TOKENS, long)
            row[: len(ids) + 1] = [self.tokenizer.bos_token_id, *ids]
        return torch.from_numpy(tokens)


@contextmanager
def reading(what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library raises classes of its own
        raise UserError(f"Cannot read {what} ({describe(error)[:300]}). {remedy}") from error


def find_file(model: str, name: str) -> str | None:
    with reading(f"--model {model}", "Give a Hugging Face model's name, or a folder."):
        return transformers.utils.cached_file(
            model, name, _raise_exceptions_for_missing_entries=False
        )


def read_json(path: str | None) -> dict[str, Any]:
    with reading(str(path)):
        content = json.loads(Path(path).read_bytes()) if path else {}
    require(isinstance(content, dict), f"{path} must hold a JSON object.")
    return content


def read_config(model: str) -> Any:
    settings = read_json(find_file(model, "config.json"))
    if settings.get("model_type") != "pi05":  # then lerobot wrote it
        require(settings.get("type") == "pi05", f"--model {model} has no config.json of a pi0.5.")
        usual = {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
        for name, only in (usual | {"use_relative_actions": False}).items():
            require(settings.get(name, only) == only, f"{model}: only {name}={only} is supported.")
        kept = ("chunk_size", "max_action_dim", "num_inference_steps", "min_period", "max_period")
        settings = {name: settings[name] for name in kept if name in settings}
    with reading(f"the config.json of {model}"):
        return transformers.PI05Config.from_dict(settings)


def lerobot_statistics(model: str) -> Iterator[tuple[str, list[float]]]:
    """From the normaliser of its preprocessor, under PI05Processor's names."""
    for step in read_json(find_file(model, "policy_preprocessor.json")).get("steps", []):
        if step.get("registry_name") == "normalizer_processor" and step.get("state_file"):
            path = find_file(model, step["state_file"])
            require(path, f"--model {model} lacks its {step['state_file']}.")
            tensors, modes = load_file(str(path)), step["config"]["norm_map"]
            for name, key, kind in LEROBOT_FEATURES:
                pair = ("mean", "std") if modes.get(kind) == "MEAN_STD" else ("q01", "q99")
                for ours, theirs in zip(pair, LEROBOT_PAIRS.get(modes.get(kind), ()), strict=False):
                    if f"{key}.{theirs}" in tensors:
                        yield f"{name}_{ours}", tensors[f"{key}.{theirs}"].tolist()


def load_processor(model: str, tokenizer: str | None, normalization: str | None) -> Processor:
    statistics = read_json(normalization or find_file(model, "processor_config.json"))
    with reading(f"the normaliser of {model}"):
        statistics = statistics or dict(lerobot_statistics(model))
    name = tokenizer or (model if find_file(model, "tokenizer_config.json") else LEROBOT_TOKENIZER)
    remedy = "If it is gated, accept its licence and log in. Or name a copy with --tokenizer."
    with reading(f"the tokenizer {name}", remedy):
        words = transformers.AutoTokenizer.from_pretrained(name)
    require(words.bos_token_id is not None, f"The tokenizer {name} has no BOS token.")
    return Processor(words, statistics)


def load_network(model: str) -> Any:
    """In float32. Every weight must be in the file, and every weight in the file must be used."""
    transformers.logging.disable_progress_bar()
    load: Any = transformers.PI05ForConditionalGeneration.from_pretrained
    reported = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with reading(f"the weights of {model}"):
        network, report = load(model, config=read_config(model), dtype=torch.float32, **reported)
    for fault in ("missing", "unexpected", "mismatched"):
        names = sorted(map(str, report[f"{fault}_keys"]))
        require(not names, f"{model} has {len(names)} {fault} weights, such as {names[:2]}.")
    return network.eval()


def load_original(model: str, origin: str) -> Any:
    """The weights with that fingerprint, if any. A run that has gone on since has moved them."""
    for network in map(load_network, versions(model)):
        if fingerprint(network).startswith(origin):
            return network
    raise UserError(f"{model} no longer holds this run's first weights. Point --model at a copy.")


def save_model(network: Any, processor: Processor, folder: Path, step: int = 0) -> None:
    statistics = processor.state.statistics | processor.actions.statistics
    with publishing(folder, step=step) as draft:
        network.save_pretrained(draft)
        processor.tokenizer.save_pretrained(draft)
        (draft / "processor_config.json").write_text(json.dumps(statistics, indent=2) + "\n")
