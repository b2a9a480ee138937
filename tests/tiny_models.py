"""Real architectures at toy sizes, with random weights and a byte-level tokenizer."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
SPECIAL += ["<|image_pad|>", "<|video_pad|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for p in m.content %}{% if p.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ p.text }}{% endif %}{% endfor %}"
    "{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SEEING = ("qwen2_5_vl", "qwen3_vl", "qwen3_5")
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}


def tokenizer(template=CHATML, special=SPECIAL, eos="<|im_end|>", **tokens):
    """Every byte is a token, and so is "ab": that text has two encodings."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, eos_token=eos, pad_token=eos, **tokens
    )


def config(kind, words):
    ids = {"vocab_size": len(words), "eos_token_id": words.eos_token_id, "bos_token_id": None}
    ids |= {"pad_token_id": None, "initializer_range": 0.15}
    if kind == "gpt2":  # learned positions, and dropout everywhere
        drop = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.5)
        return hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=512, **drop, **ids)
    if kind == "qwen2":
        return hf.Qwen2Config(**SMALL, **ids, attention_dropout=0.5, tie_word_embeddings=True)
    if kind == "gemma2":  # alternate layers have a window, and logits are capped
        return hf.Gemma2Config(**SMALL, **ids, sliding_window=9, final_logit_softcapping=2.0)
    if kind == "mistral":  # every layer has a window
        return hf.MistralConfig(**SMALL, **ids, sliding_window=9)
    if kind == "gpt_oss":  # attention sinks, which only its own eager attention has
        experts = {"num_local_experts": 2, "num_experts_per_tok": 1}
        return hf.GptOssConfig(**SMALL, **ids, **experts, sliding_window=9)
    if kind == "lfm2":  # has convolutions
        return hf.Lfm2Config(**SMALL, **ids, layer_types=["conv", "full_attention"])
    assert kind in SEEING
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start"}
    ids_of = {f"{k}_token_id": words.convert_tokens_to_ids(f"<|{v}|>") for k, v in names.items()}
    text, vision = {**SMALL, **ids, "rope_parameters": rope}, vision | {"out_hidden_size": 32}
    if kind == "qwen2_5_vl":
        vision["fullatt_block_indexes"] = [0]
    else:
        vision |= {"patch_size": 14, "num_position_embeddings": 16}
    if kind == "qwen3_vl":  # its decoder layers read the image encoder's too
        vision["deepstack_visual_indexes"] = [0]
    if kind == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    return hf.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **ids_of)


def save(kind, folder, seed=0):
    """Its generation settings are hostile, and list a second stop token and many more."""
    torch.manual_seed(seed)
    words, vision = tokenizer(), kind in SEEING
    builder = hf.AutoModelForImageTextToText if vision else hf.AutoModelForCausalLM
    model = builder.from_config(config(kind, words))
    stops = [words.eos_token_id, words.convert_tokens_to_ids("<|endoftext|>"), *range(100, 140)]
    model.generation_config = hf.GenerationConfig(
        do_sample=True, top_k=1, repetition_penalty=5.0, eos_token_id=stops
    )
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    if vision:
        hf.Qwen2VLImageProcessorPil(min_pixels=28 * 28, max_pixels=112 * 112).save_pretrained(
            folder
        )
    return str(folder)
