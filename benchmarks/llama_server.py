"""llama.cpp as a peer: a Llama model in float32, behind a `llama-server` on loopback."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import torch
import transformers as hf

from shared.errors import import_extra
from shared.hardware import cores


def write_gguf(name: str, path: Path) -> None:
    """llama.cpp's file format."""
    gguf = import_extra("gguf", "bench")
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    # Only ids are compared. The server refuses a reply that is not UTF-8, so these are ASCII.
    writer.add_token_list([f"t{i}" for i in range(config.vocab_size)])
    writer.add_token_merges(["t 1"])
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.requires_grad_(False).named_parameters():
        if "q_proj" in key or "k_proj" in key:  # its RoPE pairs neighbours, not halves
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(
    program: str, model: str, rows: int, context: int, *flags: str
) -> Iterator[Callable[[list[int], int], int]]:
    """Gives a call that samples a reply of a given length, and returns the tokens drawn."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    http = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, trust_env=False)

    def reply(prompt: list[int], length: int) -> int:
        settings = {"samplers": ["temperature"], "temperature": 1.0, "ignore_eos": True}
        answer = http.post("/completion", json={"prompt": prompt, "n_predict": length, **settings})
        assert answer.is_success, answer.text
        return answer.json()["tokens_predicted"]

    def is_ready() -> bool:
        with suppress(httpx2.ConnectError):
            return http.get("/health").is_success
        return False

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, path := Path(folder, "model.gguf"))
        command = [program, "--model", path, "--host", "127.0.0.1", "--port", port, "--log-disable"]
        command += ["--parallel", rows, "--ctx-size", rows * context, "--threads", cores()]
        command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--cache-ram", 0, *flags]
        server = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
        try:
            while not is_ready():
                assert server.poll() is None, f"{program} has stopped"
                time.sleep(0.2)
            yield reply
        finally:
            server.kill()
            server.wait()
