"""The model that a language script trains, its frozen reference, and their log-probabilities."""

import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shared.errors import require
from shared.language import loading, ranks
from shared.language.chat import Chat
from shared.language.episodes import Episode, Segment
from shared.language.model import LanguageModel
from shared.language.packing import split_by_tokens


class Policy:
    """Weights are float32 whatever the precision of the compute, so that small steps count."""

    def __init__(self, args: Any, chat: Chat, device: torch.device, reference: bool) -> None:
        self.args, self.chat, self.device = args, chat, device
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        bf16 = args.precision == "bf16" or (args.precision == "auto" and native)
        self.precision = torch.bfloat16 if bf16 else torch.float32
        sharded = ranks.world_size() > 1

        network = loading.load_network(args, chat, torch.float32)
        self.origin = loading.fingerprint(network)
        self.packs, self.sees_images = loading.probe(network.to(device), chat)
        if not self.packs:
            print(f"{type(network).__name__} cannot share rows: episodes run one at a time.")
        self.lora = loading.add_lora(network, args.lora_rank) if args.lora_rank else None
        if self.lora and not sharded:
            loading.narrow_frozen_weights(network, self.precision)
        if args.activation_checkpointing:
            loading.checkpoint_activations(network)
        self.model = self.sampling_model = self.wrap(network)

        if sharded:  # ranks sample from whole copies, so that none waits for another
            loading.shard(self.model, device)
            self.sampling_model = self.frozen_copy()
            if args.lora_rank:
                self.lora = loading.add_lora(self.sampling_model.network, args.lora_rank)
        # With LoRA, the reference is the same model with its adapters switched off.
        self.reference = self.frozen_copy() if reference and not self.lora else None
        self.trainable = {n: p for n, p in network.named_parameters() if p.requires_grad}

    def wrap(self, network: Any) -> LanguageModel:
        model = LanguageModel(network, self.args.temperature, self.precision)
        model.packs, model.sees_images = self.packs, self.sees_images
        return model

    def frozen_copy(self) -> LanguageModel:
        network = loading.load_network(self.args, self.chat, self.precision)
        return self.wrap(network.requires_grad_(False).to(self.device))

    def parameters(self) -> list[Tensor]:
        return list(self.trainable.values())

    def clip_gradients(self, max_norm: float) -> Tensor:
        """Returns the gradient's length before clipping, over all shards."""
        return ranks.whole(torch.nn.utils.clip_grad_norm_(self.parameters(), max_norm))

    @torch.no_grad()
    def for_sampling(self) -> LanguageModel:
        if self.sampling_model is not self.model:
            for name, parameter in self.trainable.items():
                self.sampling_model.network.get_parameter(name).copy_(ranks.whole(parameter))
        return self.sampling_model

    def micro_batches(self, episodes: list[Episode], rows: list[int]) -> Iterator[list[int]]:
        """This rank's share of `rows`, in pieces that fit in memory.

        Sharded ranks must make the same number of passes, so a piece may be empty.
        """
        budget = self.args.micro_batch_tokens if self.packs else 0
        pieces, world = split_by_tokens(episodes, rows, budget), ranks.world_size()
        pieces += [[]] * (-len(pieces) % world)
        yield from pieces[ranks.rank() :: world]

    def log_probs(
        self, episodes: list[Episode], rows: list[int], entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropies at the sampled tokens of `rows`, both [len(rows), T].

        The entropy is exact and has a gradient only if asked for. Otherwise it is estimated.
        """
        scores = self.score(self.model, episodes, rows, entropy)
        return scores[0], scores[1]

    def score(
        self, model: LanguageModel, episodes: list[Episode], rows: list[int], entropy: bool
    ) -> Tensor:
        idle = Episode()  # gives an empty piece a pass to make
        idle.add_segment(Segment([0]))
        idle.add_sample(0, 0.0)
        flat = model(tuple(episodes[row] for row in rows) or (idle,), entropy)
        lengths = model.tensor([len(episodes[row].sampled) for row in rows])
        width = max(len(episode.sampled) for episode in episodes)
        mask = torch.arange(width, device=self.device) < lengths[:, None]
        scores = flat.new_zeros(2, *mask.shape)
        scores[:, mask] = flat if rows else flat[:, :0]
        return scores

    @torch.no_grad()
    def reference_log_probs(self, episodes: list[Episode]) -> Tensor:
        """[N, T] under the model as it was before any training."""
        assert self.reference or self.lora, "this Policy was built without a reference"
        model = self.reference or self.sampling_model
        width = max(len(episode.sampled) for episode in episodes)
        log_probs = torch.zeros(len(episodes), width, device=self.device)
        with self.lora.disable_adapter() if self.lora else nullcontext():
            for rows in self.micro_batches(episodes, list(range(len(episodes)))):
                log_probs[rows] = self.score(model, episodes, rows, False)[0]
        return ranks.sum_over_ranks(log_probs)

    def state_dict(self) -> dict[str, Any]:
        weights = {name: ranks.for_saving(p) for name, p in self.trainable.items()}
        return {"origin": self.origin, "weights": weights}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(
            state["origin"] == self.origin,
            f"{self.args.model} no longer holds the weights that this run started from.\n"
            "Point --model at a copy of the original.",
        )
        for name, parameter in self.trainable.items():
            parameter.copy_(ranks.shaped_like(parameter, state["weights"][name]))

    def save_pretrained(self, folder: Path) -> None:
        """A whole float32 model with its tokenizer, and with any LoRA weights merged in."""
        weights = self.state_dict()["weights"]
        if ranks.rank() > 0:
            return
        network = loading.load_network(self.args, self.chat, torch.float32)
        lora = loading.add_lora(network, self.args.lora_rank) if self.args.lora_rank else None
        for name, values in weights.items():
            network.get_parameter(name).data = values
        draft = folder.with_name(folder.name + ".tmp")
        (lora.merge_and_unload() if lora else network).save_pretrained(draft)
        self.chat.processor.save_pretrained(draft)
        if self.chat.vision:  # a video processor with no file of its own reads this one
            self.chat.processor.image_processor.save_pretrained(draft)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
