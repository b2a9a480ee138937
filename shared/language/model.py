"""A transformers model behind the few calls that sampling and scoring share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shared.errors import require
from shared.language import attention, fast_linear
from shared.language.episodes import Episode, Position, Segment
from shared.language.packing import Pack, join_images

LOGITS_PER_CHUNK = 2**25  # 134 MB in float32
MOST_MASKED = 2048  # tokens in a pack that attends through one mask, of their number squared


class LanguageModel(nn.Module):
    def __init__(self, network: Any, temperature: float, precision: torch.dtype) -> None:
        super().__init__()
        self.network = network.eval()  # for good: dropout would make sampling and scoring differ
        self.temperature, self.precision = temperature, precision
        self.config = network.config.get_text_config()
        self.rope_index = getattr(network.base_model, "get_rope_index", None)  # Qwen-VL has one
        kinds = set(getattr(self.config, "layer_types", None) or ())
        # Recurrent and convolutional layers ignore attention masks, so rows cannot be packed.
        self.packs = kinds <= {"full_attention", "sliding_attention"}
        self.sees_images = False
        attention.install(network)
        fast_linear.install(network)
        self.heads = nn.ModuleDict()  # a script's own, each from [S, H] to [S, any width]
        # A sampled placeholder would be read as part of an image, so its probability is zero.
        ids = [getattr(network.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        self.placeholders = [i for i in ids if i is not None and i < self.config.vocab_size]

    @property
    def device(self) -> torch.device:
        return self.network.device

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.precision == torch.bfloat16)

    def place(self, segment: Segment) -> Segment:
        """Give a segment's images their positions, for a model that lays them out in a grid."""
        if segment.images:
            require(self.sees_images, f"Images are not supported for {self.config.model_type}.")
        if segment.images and self.rope_index:
            tokens = torch.tensor([segment.tokens])
            kinds = (tokens == self.network.config.image_token_id).int()
            grid = segment.images["image_grid_thw"]
            positions, _ = self.rope_index(tokens, mm_token_type_ids=kinds, image_grid_thw=grid)
            segment.positions = [(t, h, w) for t, h, w in positions[:, 0].T.tolist()]
        return segment

    def attention_mask(self, visible: Tensor, queries: Tensor, keys: Tensor) -> Any:
        """From `visible` [N, Q, K] and the tokens' indices in their episodes, [N, Q] and [K]."""

        def additive(allowed: Tensor) -> Tensor:
            return torch.where(allowed[:, None], 0.0, -torch.inf).to(self.precision)

        window = getattr(self.config, "sliding_window", None)
        kinds = getattr(self.config, "layer_types", None)
        if not window or (kinds and "sliding_attention" not in kinds):
            return additive(visible)
        near = additive(visible & (queries[..., None] - keys < window))
        return {"full_attention": additive(visible), "sliding_attention": near} if kinds else near

    def read(
        self,
        tokens: list[list[int]],
        positions: list[list[Position]],
        images: list[dict[str, Tensor]],
        mask: Any = None,
        cache: Any = None,
    ) -> Tensor:
        """One forward pass without the output layer. Returns the hidden states, [N, Q, H]."""
        axes = self.tensor(positions).permute(2, 0, 1)
        with self.autocast():
            return self.network.base_model(
                input_ids=self.tensor(tokens),
                position_ids=axes if self.rope_index else axes[0],
                attention_mask=mask,
                use_cache=cache is not None,
                **({} if cache is None else {"cache": cache}),
                **join_images(images, self.device),
            ).last_hidden_state

    def read_pack(self, pack: Pack, cache: Any = None) -> Tensor:
        """[L, H]. A pack of one episode needs no mask, which allows faster attention kernels."""
        mask = None
        if len(pack.tokens) > MOST_MASKED and self.packs and cache is None:
            mask = attention.Branches(self.config, pack.paths, self.device).as_mask()
        elif len(pack.paths) > 1:
            depths = self.tensor(pack.depths)
            mask = self.attention_mask(pack.visible(self.device)[None], depths[None], depths)
        return self.read([pack.tokens], [pack.positions], pack.images, mask, cache)[0]

    def next_token_log_probs(self, hidden: Tensor) -> Tensor:
        """[..., H] -> [..., V]: the one distribution that is both sampled from and trained."""
        with self.autocast():
            logits = self.network.get_output_embeddings()(hidden).float()
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        scale = (getattr(self.config, "logit_scale", None) or 1) / self.temperature
        scale /= getattr(self.config, "logits_scaling", None) or 1
        if scale != 1:
            logits = logits * scale
        if self.placeholders:  # not -inf: the entropy would multiply it by zero
            logits = logits.index_fill(-1, self.tensor(self.placeholders), -1e9)
        return logits.log_softmax(dim=-1)

    def pick(self, hidden: Tensor, rows: Tensor, tokens: Tensor, entropy: bool) -> Tensor:
        """[2, S]: each token's log-probability at its row of `hidden`, and the entropy."""
        log_probs = self.next_token_log_probs(hidden)
        chosen = log_probs[rows, tokens]
        spread = -(log_probs.exp() * log_probs).sum(-1)[rows] if entropy else -chosen.detach()
        return torch.stack([chosen, spread])

    def token_scores(self, hidden: Tensor, rows: Tensor, tokens: Tensor, entropy: bool) -> Tensor:
        """`pick`, without ever holding the logits of all tokens."""
        size = max(1, LOGITS_PER_CHUNK // self.config.vocab_size)
        if len(hidden) <= size:
            return self.pick(hidden, rows, tokens, entropy)
        scores = torch.zeros(2, len(tokens), device=self.device)
        for number, chunk in enumerate(hidden.split(size)):
            # Recomputed in the backward pass, so one chunk's logits exist at a time.
            here = rows // size == number
            arguments = (chunk, rows[here] % size, tokens[here], entropy)
            scores[:, here] = checkpoint(self.pick, *arguments, use_reentrant=False)
        return scores

    def forward(self, episodes: tuple[Episode, ...], entropy: bool = False) -> Tensor:
        """A column for each sampled token: its log-probability, the entropy, the heads' outputs.

        Without `entropy`, the second row is its one-sample estimate and has no gradient.
        """
        pack, sources, tokens = Pack(episodes, drop_last=True), [], []
        for episode, path in zip(episodes, pack.paths, strict=True):
            # The shift by one: token i was sampled from the hidden state of token i - 1.
            sources += [path[i - 1] for i in episode.sampled]
            tokens += [episode.tokens[i] for i in episode.sampled]
        places, rows = self.tensor(sources).unique(return_inverse=True)  # a shared prefix, once
        hidden = self.read_pack(pack)[places]
        scores = self.token_scores(hidden, rows, self.tensor(tokens), entropy)
        with self.autocast():
            extra = [head(hidden).float().reshape(len(hidden), -1) for head in self.heads.values()]
        return torch.cat([scores, *(outputs[rows].T for outputs in extra)])
