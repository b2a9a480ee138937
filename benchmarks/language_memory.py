"""Memory per GPU for a language run. Calculated from the models' shapes: nothing is measured.

    python benchmarks/language_memory.py

Assumes bf16 compute, --activation-checkpointing, and every episode as long as it may be.
"""

from typing import NamedTuple

import tyro
from common import print_table


class Shape(NamedTuple):
    parameters: float
    layers: int
    hidden: int
    mlp: int
    kv: int  # key-value heads x head size
    vocabulary: int = 152_064


class Setup(NamedTuple):
    gpus: int
    max_context: int = 4096
    sample_batch_size: int = 32
    micro_batch_tokens: int = 4096
    reference: bool = True
    builtin_sampler: bool = True


QWEN_3B, QWEN_7B = Shape(3.09e9, 36, 2048, 11008, 256), Shape(7.62e9, 28, 3584, 18944, 512)
MODELS = {
    "Qwen2.5-0.5B": Shape(0.494e9, 24, 896, 4864, 128),
    "Qwen2.5-3B": QWEN_3B,
    "Qwen2.5-VL-3B": QWEN_3B._replace(parameters=3.75e9),
    "Qwen2.5-7B": QWEN_7B,
    "Qwen2.5-VL-7B": QWEN_7B._replace(parameters=8.29e9),
    "Llama-3.1-8B": Shape(8.03e9, 32, 4096, 14336, 1024, 128_256),
}
LOGITS_BYTES = 4 * 4 * 2**25  # four float32 copies of one chunk
CARD, RESERVE = 85.0, 6.0  # GB: an "80 GB" card has 79.6 GiB; CUDA and fragmentation take some


def gigabytes(model: Shape, setup: Setup) -> list[float]:
    """Weights and Adam, bf16 copies, and the larger of what sampling and the update need."""
    trained = 16 * model.parameters / setup.gpus  # float32 weights, gradients and two moments
    copies = 2 * model.parameters * (setup.reference + setup.builtin_sampler)
    tokens = max(setup.micro_batch_tokens, setup.max_context)  # an episode goes through whole
    per_token = 2 * 4 * model.mlp + 4 * 8 * model.hidden  # in one layer

    # The cache has a quarter to spare, and one layer's keys and values are looked up at a time.
    cache = (
        setup.sample_batch_size * setup.max_context * (1.25 * model.layers + 2) * 2 * model.kv * 2
    )
    sampling = (cache + 4 * setup.micro_batch_tokens * per_token) * setup.builtin_sampler
    # One rank casts every weight to bf16. Several gather the embeddings and their gradient.
    whole = 2 * model.parameters if setup.gpus == 1 else 12 * model.vocabulary * model.hidden
    update = tokens * (model.layers * model.hidden * 4 + per_token) + LOGITS_BYTES + whole
    return [x / 1e9 for x in (trained, copies, max(sampling, update))]


def main(tokens: int = 4096, sample_batch_size: int = 32) -> None:
    """`tokens` is both --max-context and --micro-batch-tokens."""
    table = []
    for name in ("Qwen2.5-0.5B", "Qwen2.5-3B", "Qwen2.5-7B"):
        for gpus in (1, 4, 8):
            setup = Setup(gpus, tokens, sample_batch_size, tokens)
            parts, served = (
                gigabytes(MODELS[name], setup._replace(builtin_sampler=x)) for x in (True, False)
            )
            table.append([name, gpus, *(f"{x:.0f}" for x in [*parts, sum(parts), sum(served)])])
    header = ["Model", "GPUs", "Weights and Adam", "bf16 copies", "Cache or update", "GB a GPU"]
    print_table([*header, "With vLLM"], table)


if __name__ == "__main__":
    tyro.cli(main)
