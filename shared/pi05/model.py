"""The pi0.5 model: its two halves, and its files as transformers or lerobot saves them.

A frozen backbone reads an observation once, and the action expert denoises from that reading.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from shared.buffers import Batch
from shared.errors import UserError, describe, require
from shared.hardware import fingerprint
from shared.storage.files import check_weights, publishing, read_json, versions

PROMPT_TOKENS = 200  # lerobot's limit, without the pictures' tokens
BIN_EDGES = np.linspace(-1, 1, 257)[:-1]
LEROBOT_TOKENIZER = "google/paligemma-3b-pt-224"  # its checkpoints hold none
LEROBOT_FEATURES = [("state", "observation.state", "STATE"), ("actions", "action", "ACTION")]
LEROBOT_PAIRS = {"QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
LEROBOT_PAIRS |= {"MIN_MAX": ("min", "max"), "MEAN_STD": ("mean", "std")}
LEROBOT_KEPT = ["chunk_size", "max_action_dim", "max_state_dim", "num_inference_steps"]
LEROBOT_KEPT += ["min_period", "max_period"]
LEROBOT_USUAL: dict[str, Any] = {}
LEROBOT_USUAL |= {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
LEROBOT_USUAL |= {"n_obs_steps": 1, "image_resolution": [224, 224], "tokenizer_max_length": 200}
# Of its own training and serving, details of options that must be off, and what we read elsewhere.
LEROBOT_UNUSED = (
    r"(optimizer|scheduler|compile|time_sampling|pretrained|memory)_\w+|\w+_features|type|device"
    "|dtype|use_amp|push_to_hub|repo_id|private|tags|license|trust_remote_code|n_action_steps"
    "|gradient_checkpointing|freeze_vision_encoder|train_expert_only|rtc_config|empty_cameras"
    "|relative_exclude_joints|action_feature_names|normalization_mapping|text_tokenizer_name"
)
LEROBOT_STEPS = r"(rename_observations|to_batch|(un)?normalizer|\w*tokenizer|device)_processor\w*"
PICTURES = "observation.images."
UNSUPPORTED = "That makes another policy than transformers' pi0.5. Choose a --model without it."


# ---- Networks ----


class Prefix(NamedTuple):
    """What the backbone made of B observations."""

    keys: Tensor  # [B, layers, heads, L, size]
    values: Tensor
    mask: Tensor  # [B, L]
    features: Tensor  # [B, F]: the mean of its last outputs, for a critic


def pixel_values(images: Tensor, size: int) -> Tensor:
    """uint8 [B, height, width, 3] -> [B, 3, size, size] in [-1, 1], centred on black.

    This is lerobot's way, which trained the published weights. PI0ImageProcessor's differs.
    """
    pixels = images.permute(0, 3, 1, 2) / 255
    if pixels.shape[2:] != (size, size):
        height, width = (side * size // max(pixels.shape[2:]) for side in pixels.shape[2:])
        pixels = F.interpolate(pixels, (height, width), mode="bilinear")
        left, top = (size - width) // 2, (size - height) // 2
        pixels = F.pad(pixels, (left, size - width - left, top, size - height - top))
    return 2 * pixels - 1


def model_inputs(config: Any, obs: Batch, trim: bool = True) -> Batch:
    """From `tokens` and `images/<camera>` to the arguments that the model itself takes."""
    vision, tokens = config.vlm_config.vision_config, obs["tokens"].long()
    cameras = [x for name, x in obs.items() if name.startswith("images/")]
    pixels = torch.stack([pixel_values(x, vision.image_size) for x in cameras], dim=1)
    if trim:
        tokens = tokens[:, : int((tokens >= 0).sum(1).max())]
    patches = len(cameras) * (vision.image_size // vision.patch_size) ** 2
    ids = F.pad(tokens, (patches, 0), value=config.vlm_config.image_token_id)
    return {
        "input_ids": ids.clamp(min=0),
        "attention_mask": (ids >= 0).long(),
        "pixel_values": pixels,
        "pixel_attention_mask": pixels.new_ones(pixels.shape[:2], dtype=torch.bool),
    }


class Backbone:
    """Not a module: it is never trained, and a checkpoint holds only its fingerprint."""

    def __init__(self, network: Any, precision: torch.dtype, batch_size: int) -> None:
        self.origin, self.model = fingerprint(network), network.model
        self.precision, self.batch_size = precision, batch_size
        # As in lerobot, the vision tower, the norms and RoPE's buffers stay float32.
        for name, parameter in self.model.vlm.requires_grad_(False).named_parameters():
            if name.startswith("language_model.") and "norm" not in name:
                parameter.data = parameter.data.to(precision)
        self.feature_size = network.config.vlm_config.text_config.hidden_size

    @torch.no_grad()
    def __call__(self, obs: Batch) -> Prefix:
        if self.precision == torch.float32:
            return self.read(model_inputs(self.model.config, obs))
        # bf16 rounds differently for each shape, and by more than a ratio's clip. So sampling and
        # training both read batches of one shape, and see the same prefix.
        inputs, count = model_inputs(self.model.config, obs, trim=False), len(obs["tokens"])
        padded = math.ceil(count / self.batch_size) * self.batch_size
        rows = torch.arange(padded).clamp(max=count - 1)  # the last row fills the last batch up
        batches = ({k: x[i] for k, x in inputs.items()} for i in rows.split(self.batch_size))
        fields = zip(*map(self.read, batches), strict=True)
        return Prefix(*(torch.cat(parts)[:count] for parts in fields))

    def read(self, inputs: Batch) -> Prefix:
        mask, pixels = inputs["attention_mask"], inputs["pixel_values"]
        ids, cameras = inputs["input_ids"], inputs["pixel_attention_mask"]
        out = self.model.vlm(
            inputs_embeds=self.model.embed_prefix(ids, pixels, cameras),
            attention_mask=mask,
            position_ids=mask.cumsum(-1) - 1,
            token_type_ids=torch.zeros_like(mask),  # one block, whose tokens all see each other
            use_cache=True,
        )
        features = (out.last_hidden_state.float() * mask[..., None]).sum(1) / mask.sum(1)[:, None]
        keys = torch.stack([layer.keys for layer in out.cache.layers], dim=1)
        values = torch.stack([layer.values for layer in out.cache.layers], dim=1)
        return Prefix(keys.float(), values.float(), mask, features)

    def state_dict(self) -> dict[str, Any]:
        return {"origin": self.origin}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(self.origin.startswith(state["origin"]), "This run started from another --model.")


class Expert(nn.Module):
    """The trained half, always in float32: in bf16, steps of 1e-5 would move few weights."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        names = ("embed_action_time", "model.dit", "action_out_proj")
        self.parts = nn.ModuleList(map(network.get_submodule, names))
        self.run = network.forward
        self.chunk_shape = network.config.chunk_size, network.config.max_action_dim

    def forward(self, prefix: Prefix, x: Tensor, t: Tensor) -> Tensor:
        """The velocity, noise - action, at M points an observation: [B, M, H, D] and [B, M]."""
        draws, cache = x.shape[1], transformers.DynamicCache()
        # A new cache each time, because the model appends the chunk to the one that it is given.
        for layer in range(prefix.keys.shape[1]):
            keys = prefix.keys[:, layer].repeat_interleave(draws, 0)
            cache.update(keys, prefix.values[:, layer].repeat_interleave(draws, 0), layer)
        noise, mask = x.flatten(0, 1), prefix.mask.repeat_interleave(draws, 0)
        out = self.run(noise=noise, timestep=t.flatten(), attention_mask=mask, cache=cache)
        return out.logits.view_as(x)


# ---- Weights, tokenizer and statistics ----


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


def settings_in(model: str, name: str) -> dict[str, Any]:
    path = find_file(model, name)
    return read_json(path) if path else {}


def read_config(model: str) -> Any:
    settings = settings_in(model, "config.json")
    if settings.get("model_type") != "pi05":  # then lerobot wrote it
        require(settings.get("type") == "pi05", f"--model {model} has no config.json of a pi0.5.")
        settings = from_lerobot(model, settings)
    with reading(f"the config.json of {model}"):
        return transformers.PI05Config.from_dict(settings)


def from_lerobot(model: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Each setting is followed, or leaves the policy as it is, or is refused."""
    steps = lerobot_steps(model)
    others = {k: x for k, x in settings.items() if not re.fullmatch(LEROBOT_UNUSED, k)}
    kept = {name: others.pop(name) for name in LEROBOT_KEPT if name in others}
    for name, value in others.items():
        is_usual = value == LEROBOT_USUAL[name] if name in LEROBOT_USUAL else not value
        require(is_usual, f"{model} has {name} = {value!r:.60} in config.json. {UNSUPPORTED}")
    for name, step in steps.items():
        is_known = re.fullmatch(LEROBOT_STEPS, name) or step["config"].get("enabled") is False
        require(is_known, f"{model} has the step {name:.60} in a processor. {UNSUPPORTED}")
        scaling = step["config"].get("norm_map", {}).get("VISUAL", "IDENTITY")
        require(scaling == "IDENTITY", f"{model} scales its pictures by {scaling}. {UNSUPPORTED}")
    renamed = steps.get("rename_observations_processor", {}).get("config", {}).get("rename_map", {})
    features = [x for x in settings.get("input_features") or () if x.startswith(PICTURES)]
    names = [name for x in features for name in (x, *(k for k in renamed if renamed[k] == x))]
    return kept | {"cameras": [name.removeprefix(PICTURES) for name in names]}


def lerobot_steps(model: str) -> dict[str, Any]:
    """What it does before and after the network, by name."""
    files = [settings_in(model, f"policy_{side}processor.json") for side in ("pre", "post")]
    with reading(f"the processors of {model}"):
        steps = [{"config": {}} | step for file in files for step in file.get("steps", [])]
        return {step.get("registry_name") or step["class"]: step for step in steps}


def lerobot_statistics(model: str) -> Iterator[tuple[str, list[float]]]:
    """From its normalisers, under PI05Processor's names."""
    steps = lerobot_steps(model)
    inward = steps.get("normalizer_processor", {})
    outward = steps.get("unnormalizer_processor", inward)
    for step, (name, key, kind) in zip((inward, outward), LEROBOT_FEATURES, strict=True):
        if step.get("state_file"):
            path = find_file(model, step["state_file"])
            require(path, f"--model {model} lacks its {step['state_file']}.")
            tensors, mode = load_file(str(path)), step["config"]["norm_map"].get(kind)
            pair = ("mean", "std") if mode == "MEAN_STD" else ("q01", "q99")
            for ours, theirs in zip(pair, LEROBOT_PAIRS.get(mode, ()), strict=False):
                if f"{key}.{theirs}" in tensors:
                    yield f"{name}_{ours}", tensors[f"{key}.{theirs}"].tolist()


def load_processor(model: str, tokenizer: str | None, normalization: str | None) -> Processor:
    own = settings_in(model, "processor_config.json")
    statistics = read_json(normalization) if normalization else own
    with reading(f"the normaliser of {model}"):
        statistics = statistics or dict(lerobot_statistics(model))
    named = settings_in(model, "config.json").get("text_tokenizer_name", LEROBOT_TOKENIZER)
    name = tokenizer or (model if find_file(model, "tokenizer_config.json") else named)
    remedy = "If it is gated, accept its licence and log in. Or name a copy with --tokenizer."
    with reading(f"the tokenizer {name}", remedy):
        words = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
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
    # Earlier lerobots stored the embedding only as the lm_head that was tied to it. From 0.5 both
    # are there, and only the embedding is trained. transformers would take the lm_head.
    if path := find_file(model, "model.safetensors"):
        with safe_open(path, "pt") as file:
            for name in filter(re.compile("paligemma.model.*embed_tokens").search, file.keys()):
                network.get_input_embeddings().weight.data = file.get_tensor(name).float()
    return network.eval()


def load_original(model: str, origin: str) -> Any:
    """The weights with that fingerprint, if any. A run that has gone on since has moved them."""
    for place in versions(model):
        if fingerprint(network := load_network(place)).startswith(origin):
            check_weights(place)
            return network
    raise UserError(f"{model} no longer holds this run's first weights. Point --model at a copy.")


def save_model(network: Any, processor: Processor, folder: Path, step: int = 0) -> None:
    statistics = processor.state.statistics | processor.actions.statistics
    with publishing(folder, step=step) as draft:
        network.save_pretrained(draft)
        processor.tokenizer.save_pretrained(draft)
        (draft / "processor_config.json").write_text(json.dumps(statistics, indent=2) + "\n")
