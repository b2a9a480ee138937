"""Memory per GPU for Qwen2.5 at three sizes. Calculated from their shapes: nothing is measured.

    python benchmarks/language_memory.py

Assumes bf16 compute, --activation-checkpointing and a reference model.
"""

import tyro
from common import print_table

MODELS = {  # parameters, layers, hidden size, MLP size, key-value heads x head size
    "0.5B": (0.494e9, 24, 896, 4864, 2 * 64),
    "3B": (3.09e9, 36, 2048, 11008, 2 * 128),
    "7B": (7.62e9, 28, 3584, 18944, 4 * 128),
}
VOCABULARY, LOGITS_BYTES = 152_064, 4 * 4 * 2**25  # four float32 copies of one chunk


def main(tokens: int = 4096, sample_batch_size: int = 32) -> None:
    """`tokens` is both the length of an episode and --micro-batch-tokens."""
    table = []
    for name, (parameters, layers, hidden, mlp, kv) in MODELS.items():
        for gpus in (1, 4, 8):
            trained = 16 * parameters / gpus  # float32 weights, gradients and Adam's two moments
            copies = 2 * 2 * parameters  # in bf16: the reference, and the weights that sample
            cache = 2 * sample_batch_size * tokens * layers * 2 * kv * 2  # twice, as turns change
            one_layer = tokens * (2 * 4 * mlp + 4 * 8 * hidden)
            embeddings = 2 * VOCABULARY * hidden * (2 + 4) * (gpus > 1)  # gathered, and gradient
            update = tokens * layers * hidden * 4 + one_layer + LOGITS_BYTES + embeddings
            parts = [trained, copies, max(cache, update)]
            table.append([name, gpus, *(f"{x / 1e9:.0f}" for x in [*parts, sum(parts)])])
    header = ["Model", "GPUs", "Weights and Adam", "bf16 copies", "Cache or update", "GB a GPU"]
    print_table(header, table)


if __name__ == "__main__":
    tyro.cli(main)
