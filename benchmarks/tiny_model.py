"""A small random language model: a stand-in where a benchmark is not about what it says."""

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def byte_tokenizer() -> hf.PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")


def save_tiny_model(folder: str) -> None:
    tokenizer = byte_tokenizer()
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model("qwen2", **sizes)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
