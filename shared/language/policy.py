"""The model that a language script trains, its frozen reference, and their log-probabilities."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shared import ranks
from shared.errors import import_extra, require, say
from shared.hardware import compute_dtype
from shared.language import loading
from shared.language.chat import Chat
from shared.language.episodes import Batch, Episode, Segment
from shared.language.loading import ModelFlags
from shared.language.model import LanguageModel, probe, split_by_tokens
from shared.language.sampler import BaseSampler, TokenSampler
from shared.language.weights import NamedOptimizerState, for_saving, shaped_like
from shared.run import Run, RunPart
from shared.storage.checkpoints import peek
from shared.storage.files import read_note

LARGE = 250_000_000  # trained parameters, from which ranks save their own shards
PREFILL_FACTOR = 4  # a prefill keeps no activations, so it takes this many --micro-batch-tokens


class Policy(RunPart):
    """Weights are float32 whatever the precision of the compute, so that small steps count."""

    def __init__(
        self,
        args: ModelFlags,
        chat: Chat,
        device: torch.device,
        reference: bool,
        heads: Mapping[str, Callable[[int], nn.Module]] | None = None,
        run_dir: str | None = None,
    ) -> None:
        """Each of `heads` makes a module for hidden states of a given size. See `outputs`."""
        self.args, self.chat, self.device = args, chat, device
        self.precision = compute_dtype(args.precision, device)
        self.servers: Any = None
        if args.sampler == "vllm" or args.sampler_urls:  # a wrong server is refused before the wait
            from shared.language.saving import fresh_copy
            from shared.language.vllm import VllmSampler

            require(args.sampler == "vllm", "--sampler-urls goes with --sampler vllm.")
            copy = functools.partial(fresh_copy, self, self.precision)
            urls, timeout = args.sampler_urls, args.sampler_timeout
            self.servers = VllmSampler(urls, timeout, args.model, chat, copy)
        self.find_start(run_dir)
        network = self.load(self.stored_as, merged=False)
        if ranks.world_size() > 1:
            from shared.language.large_models import computing_in_float32

            with computing_in_float32(network):
                self.packs, self.sees_images = probe(network, chat)
        else:
            self.packs, self.sees_images = probe(network.to(device), chat)
        if not self.packs:
            print(f"{type(network).__name__} cannot share a batch: episodes run one at a time.")
        self.model = self.sampling_model = self.wrap(network)

        self.heads, self.widths = self.model.heads, {"log_prob": 1, "entropy": 1}
        hidden = torch.zeros(2, network.get_output_embeddings().weight.shape[1], device=device)
        for name, make in (heads or {}).items():
            self.heads[name] = make(hidden.shape[1]).to(device).eval()
            self.widths[name] = self.heads[name](hidden)[0].numel()

        self.lora: Any = None
        if args.lora_rank or args.activation_checkpointing or ranks.world_size() > 1:
            self.fit_in_memory()
        # Ranks sample from whole copies, so that none waits for another. In bf16, a copy also
        # saves casting every weight again at every token.
        casts = self.precision != torch.float32 and not self.lora
        if not self.servers and (casts or ranks.world_size() > 1):
            self.sampling_model = self.frozen_copy(merged=False)
            if self.lora:
                from shared.language.large_models import add_lora

                self.lora = add_lora(self.sampling_model.network, args.lora_rank or 0, self.adapter)
        chat.place = self.sampling_model.place
        # With new adapters, the reference is the same model with those switched off.
        needs_copy = reference and (self.adapter or not self.lora)
        self.reference = self.frozen_copy(merged=True) if needs_copy else None
        self.backbone = {n: p for n, p in network.named_parameters() if p.requires_grad}
        self.trainable = self.backbone | dict(self.heads.named_parameters("heads"))
        asked = getattr(args, "shard_checkpoints", None)
        self.in_shards = (
            sum(map(torch.numel, self.parameters())) >= LARGE if asked is None else asked
        )

    def find_start(self, run_dir: str | None) -> None:
        """Settle which weights the policy starts from: those of its run, if that has begun."""
        args = self.args
        if getattr(args, "resume", False) or getattr(args, "eval", False):
            run_dir = getattr(args, "run_dir", None)
        saved = peek(run_dir, "policy") if run_dir else {}
        self.saved_origin = saved.get("origin", "")
        # Under torchrun it stays as published, and on the CPU, until it is sharded.
        self.stored_as = "auto" if ranks.world_size() > 1 else torch.float32
        self.folders, self.origin = loading.find_weights(
            args.model, self.saved_origin, self.chat.vision, self.stored_as
        )
        if step := read_note(self.folders[-1]).get("step"):
            say(f"{self.folders[-1]} holds the weights of its run's step {step:,}.")
        continues = bool(args.lora_rank) and len(self.folders) == 2
        if continues:
            config = import_extra("peft", "lora").PeftConfig.from_pretrained(self.folders[1])
            same_rank = config.peft_type == "LORA" and config.r == args.lora_rank
            continues = saved.get("continues_adapter", False) if saved else same_rank
        self.adapter = self.folders[1] if continues else None  # that training goes on with

    def load(self, dtype: Any, merged: bool) -> Any:
        """The starting model on the CPU. Unless `merged`, without the adapter to go on with."""
        folders = self.folders[:1] if self.adapter and not merged else self.folders
        return loading.load_network(folders, self.chat.vision, dtype)

    def fit_in_memory(self) -> None:
        from shared.language import large_models

        args, network, sharded = self.args, self.model.network, ranks.world_size() > 1
        if args.lora_rank:
            self.lora = large_models.add_lora(network, args.lora_rank, self.adapter)
            if ranks.rank() == 0:
                print(large_models.describe_lora(network), flush=True)
            if not sharded:
                large_models.narrow_frozen_weights(network, self.precision)
        if args.activation_checkpointing:
            large_models.checkpoint_activations(network)
        if sharded:
            large_models.shard(self.model, self.device)

    def wrap(self, network: Any) -> LanguageModel:
        model = LanguageModel(network, self.args.temperature, self.precision)
        model.packs, model.sees_images = self.packs, self.sees_images
        return model

    def frozen_copy(self, merged: bool) -> LanguageModel:
        network = self.load(self.precision, merged)
        return self.wrap(network.requires_grad_(False).to(self.device))

    def parameters(self) -> list[Tensor]:
        """Those of `backbone` and of `heads`."""
        return list(self.trainable.values())

    def clip_gradients(self, max_norm: float) -> Tensor:
        """Returns the gradient's length before clipping, over all shards."""
        return ranks.whole(torch.nn.utils.clip_grad_norm_(self.parameters(), max_norm))

    def sampler(self, seed: int | None) -> BaseSampler:
        """One with the present weights, good until they move. Without a seed it is greedy."""
        if self.servers:
            self.servers.serve(self.model, self.backbone, seed)
            return self.servers
        generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        budget = PREFILL_FACTOR * self.args.micro_batch_tokens
        sampler = TokenSampler(self.sampling_model, self.chat, generator, budget)
        if self.sampling_model is not self.model:
            sampler.load_weights((name, ranks.whole(p)) for name, p in self.backbone.items())
        return sampler

    # ---- Scoring the sampled tokens ----

    def micro_batches(self, episodes: list[Episode], rows: list[int]) -> Iterator[list[int]]:
        """This rank's share of `rows`, in micro-batches that fit in memory.

        Sharded ranks must make the same number of forward passes, so one may be empty.
        """
        budget = self.args.micro_batch_tokens if self.packs else 0
        pieces = split_by_tokens(episodes, rows, budget)
        while len(pieces) % ranks.world_size():
            pieces.append([])
        yield from pieces[ranks.rank() :: ranks.world_size()]

    def outputs(self, episodes: list[Episode], rows: list[int], entropy: bool = False) -> Batch:
        """`log_prob`, `entropy` and each head's output at the sampled tokens, [len(rows), T].

        A head sees the hidden state that a token was sampled from. One with several outputs adds
        an axis. The entropy is exact and has a gradient only if asked for, and else is estimated.
        """
        return self.by_name(self.score(self.model, episodes, rows, entropy))

    def log_probs(
        self, episodes: list[Episode], rows: list[int], entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The first two of `outputs`."""
        outputs = self.outputs(episodes, rows, entropy)
        return outputs["log_prob"], outputs["entropy"]

    def all_outputs(self, episodes: list[Episode]) -> Batch:
        """`outputs` for every episode, on every rank, without a gradient."""
        return self.by_name(self.score_all(self.model, episodes, sum(self.widths.values())))

    def reference_log_probs(self, episodes: list[Episode]) -> Tensor:
        """[N, T] under the model as it was before any training."""
        assert self.reference or self.lora, "this Policy was built without a reference"
        with nullcontext() if self.reference else self.lora.disable_adapter():
            return self.score_all(self.reference or self.sampling_model, episodes, 1)[0]

    def by_name(self, scores: Tensor) -> Batch:
        parts = zip(self.widths, scores.split(list(self.widths.values())), strict=True)
        return {name: x[0] if len(x) == 1 else x.movedim(0, -1) for name, x in parts}

    def score(
        self, model: LanguageModel, episodes: list[Episode], rows: list[int], entropy: bool
    ) -> Tensor:
        """LanguageModel.forward's rows, each as [len(rows), T]."""
        idle = Episode()  # gives an empty micro-batch a forward pass to make
        idle.add_segment(Segment([0]))
        idle.add_sample(0, 0.0)
        flat = model(tuple(episodes[row] for row in rows) or (idle,), entropy)
        lengths = model.tensor([len(episodes[row].sampled) for row in rows])
        width = max(len(episode.sampled) for episode in episodes)
        mask = torch.arange(width, device=self.device) < lengths[:, None]
        scores = flat.new_zeros(len(flat), *mask.shape)
        scores[:, mask] = flat if rows else flat[:, :0]
        return scores

    @torch.no_grad()
    def score_all(self, model: LanguageModel, episodes: list[Episode], count: int) -> Tensor:
        """The first `count` of `score`'s rows, for all episodes."""
        width = max(len(episode.sampled) for episode in episodes)
        scores = torch.zeros(count, len(episodes), width, device=self.device)
        for rows in self.micro_batches(episodes, list(range(len(episodes)))):
            scores[:, rows] = self.score(model, episodes, rows, False)[:count]
        return ranks.sum_over_ranks(scores)

    # ---- As a part of a run ----

    def attach(self, run: Run) -> None:
        if self.servers:
            self.servers.home = run.folder / "sampler_weights"
        if self.precision != torch.float32:  # rounding depends on a micro-batch's shape
            run.limits["checks/ratio_error"] = 1.0

    def end_iteration(self) -> dict[str, int]:
        return self.servers.end_iteration() if self.servers else {}

    def for_checkpoint(self, optimizer: torch.optim.Optimizer) -> NamedOptimizerState:
        return NamedOptimizerState(optimizer, self.trainable, self.in_shards)

    def state_dict(self) -> dict[str, Any]:
        tensors = self.trainable | dict(self.heads.named_buffers("heads"))
        weights = {name: for_saving(x, self.in_shards) for name, x in tensors.items()}
        return {"origin": self.origin, "continues_adapter": bool(self.adapter), "weights": weights}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        require(
            state["origin"] in (self.origin, self.origin[:64], self.saved_origin),
            f"{self.args.model} no longer holds the weights that this run started from.\n"
            "Point --model at a copy of the original.",
        )
        for name, x in (self.trainable | dict(self.heads.named_buffers("heads"))).items():
            x.copy_(shaped_like(x, state["weights"][name]))

    def write_model(self, folder: Path, step: int) -> bool:
        self.save_pretrained(folder, folder.with_name("adapter"), step)
        return True

    def save_pretrained(self, folder: Path, adapter: Path | None = None, step: int = 0) -> None:
        """A whole float32 model with its tokenizer, any LoRA weights merged in, and heads.pt.

        Those weights also go to the folder `adapter`, by themselves.
        """
        from shared.language.saving import save_policy

        save_policy(self, folder, adapter, step)
