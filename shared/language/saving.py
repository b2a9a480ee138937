"""Writing a policy as folders that transformers and peft load. All ranks must take part."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shared import ranks
from shared.errors import writing
from shared.hardware import fingerprint
from shared.language import loading
from shared.language.weights import for_saving
from shared.storage.files import lasting_name, publishing

if TYPE_CHECKING:
    from shared.language.policy import Policy


def fresh_copy(policy: "Policy", dtype: Any) -> tuple[Any, Any]:
    """The starting model on the CPU, and peft's handle on it if the policy has adapters."""
    network, rank = policy.load(dtype, merged=False), policy.args.lora_rank
    if not rank:
        return network, None
    from shared.language.large_models import add_lora

    with torch.random.fork_rng([]):  # new adapters draw random numbers
        return network, add_lora(network, rank, policy.adapter)


def base_for_adapter(policy: "Policy", folder: Path) -> tuple[str, str]:
    """The name and fingerprint of a whole model, which peft can load an adapter onto."""
    base, origin = Path(policy.folders[0]), policy.origin.partition(" with ")[0]
    if len(policy.folders) > 1 and not policy.adapter:  # it began with other adapters merged in
        base, network = folder.with_name("base"), policy.load(policy.stored_as, merged=True)
        origin = fingerprint(network)
        with publishing(base, step=0) as draft:
            network.save_pretrained(draft)
            policy.chat.processor.save_pretrained(draft)
    lasting = base.with_name(lasting_name(base)) if base.exists() and base.name else base
    base = lasting if lasting.is_symlink() else base
    return str(base.absolute()) if base.exists() else policy.folders[0], origin


def trained_weights(policy: "Policy") -> Iterator[tuple[str, Tensor]]:
    """Gathered one at a time. Only rank 0 gets their values."""
    return ((name, for_saving(weight)) for name, weight in policy.backbone.items())


def save_policy(policy: "Policy", folder: Path, adapter: Path | None, step: int) -> None:
    heads = {f"heads.{name}": for_saving(x) for name, x in policy.heads.state_dict().items()}
    weights = trained_weights(policy)
    with ExitStack() as stack:
        stack.callback(list, weights)  # the other ranks must not be left waiting to send theirs
        if ranks.rank() > 0:
            return
        is_sharded = ranks.world_size() > 1
        # They may have been moved or changed since the start.
        start = policy.args.model, policy.origin, policy.chat.vision, policy.stored_as
        policy.folders = loading.find_weights(*start)[0]
        policy.adapter = policy.adapter and policy.folders[1]
        network, lora = fresh_copy(policy, policy.stored_as)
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
            base, origin = base_for_adapter(policy, adapter)
            lora.peft_config["default"].base_model_name_or_path = base
            with publishing(adapter, step=step, base=origin) as draft:
                lora.save_pretrained(draft, save_embedding_layers=False)
        with publishing(folder, step=step) as draft:
            (lora.merge_and_unload() if lora else network).save_pretrained(
                draft, max_shard_size="5GB"
            )
            policy.chat.processor.save_pretrained(draft)
            if policy.chat.vision:  # a video processor with no file of its own reads this one
                policy.chat.processor.image_processor.save_pretrained(draft)
            if heads:
                torch.save(heads, draft / "heads.pt")
