"""Writing a policy as folders that transformers and peft load. All ranks must take part."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shared import ranks
from shared.checkpoints import atomic_folder
from shared.errors import writing
from shared.language import loading
from shared.language.weights import for_saving

if TYPE_CHECKING:
    from shared.language.policy import Policy


def fresh_copy(policy: "Policy", dtype: Any) -> tuple[Any, Any]:
    """The starting model on the CPU, and peft's handle on it if the policy has adapters."""
    network, rank = loading.load_network(policy.args, policy.chat, dtype), policy.args.lora_rank
    if not rank:
        return network, None
    from shared.language.large_models import add_lora

    with torch.random.fork_rng([]):  # new adapters draw random numbers
        lora = add_lora(network, rank)
    base = Path(policy.args.model)
    name = str(base.absolute()) if base.exists() else policy.args.model
    lora.peft_config["default"].base_model_name_or_path = name
    return network, lora


def trained_weights(policy: "Policy") -> Iterator[tuple[str, Tensor]]:
    """Gathered one at a time. Only rank 0 gets their values."""
    return ((name, for_saving(weight)) for name, weight in policy.backbone.items())


def save_policy(policy: "Policy", folder: Path, adapter: Path | None) -> None:
    heads = {f"heads.{name}": for_saving(x) for name, x in policy.heads.state_dict().items()}
    weights = trained_weights(policy)
    with ExitStack() as stack:
        stack.callback(list, weights)  # the other ranks must not be left waiting to send theirs
        if ranks.rank() > 0:
            return
        is_sharded = ranks.world_size() > 1
        network, lora = fresh_copy(policy, "auto" if is_sharded else torch.float32)
        if is_sharded:  # no rank need hold the whole of it in float32
            from shared.language.large_models import on_disk

            with writing(folder, Exception):
                folder.parent.mkdir(parents=True, exist_ok=True)
                scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=folder.parent))
                for name, weight in network.named_parameters():
                    weight.data = on_disk(weight.data, Path(scratch, name))
        for name, values in weights:
            network.get_parameter(name).data.copy_(values)

        if lora and adapter:
            with atomic_folder(adapter) as draft:
                lora.save_pretrained(draft, save_embedding_layers=False)
        with atomic_folder(folder) as draft:
            (lora.merge_and_unload() if lora else network).save_pretrained(
                draft, max_shard_size="5GB"
            )
            policy.chat.processor.save_pretrained(draft)
            if policy.chat.vision:  # a video processor with no file of its own reads this one
                policy.chat.processor.image_processor.save_pretrained(draft)
            if heads:
                torch.save(heads, draft / "heads.pt")
