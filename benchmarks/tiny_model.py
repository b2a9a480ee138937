"""Small random language models: stand-ins where a benchmark is not about what they say."""

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def byte_tokenizer() -> hf.PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")


def save_tiny_model(folder: str) -> None:
    words = byte_tokenizer()
    config = hf.AutoConfig.for_model("qwen2", **TINY, vocab_size=len(words))
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)


def save_hybrid_model(folder: str) -> None:
    words, layers = byte_tokenizer(), ["linear_attention", "full_attention"]
    linear = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    config = hf.AutoConfig.for_model(
        "qwen3_5_text", **TINY, **linear, head_dim=64, layer_types=layers, vocab_size=len(words)
    )
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
