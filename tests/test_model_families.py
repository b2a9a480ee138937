"""Whatever the family, a model gets its own log-probabilities or is refused. Once it is trained,
transformers and peft alone give our logits, and stop where we do."""

import json
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers as hf
from helpers import ENVIRON, run_main
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from algos import clone_llm, grpo_llm
from shared.errors import UserError
from shared.language import attention
from shared.language.episodes import Episode, Segment
from shared.language.loading import ModelFlags, load_chat
from shared.language.policy import Policy
from shared.storage import files
from shared.text_envs.messages import images_of, tidy

WINDOW = 48  # longer than the prompts of the trial at start-up
TEXT = tiny_models.SMALL | {"vocab_size": 272, "initializer_range": 0.15}
TEXT |= {"bos_token_id": None, "eos_token_id": 259, "pad_token_id": 257}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
LONG = {"rope_parameters": LONG, "original_max_position_embeddings": 128}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}

FAMILIES = {  # and whether episodes share a row
    "llama": ({"sliding_window": WINDOW}, True),  # a setting that Llama does not read
    "llama, dynamic": (DYNAMIC | {"max_position_embeddings": 128}, True),
    "mistral": (MIXED, True),  # nor does Mistral read layer_types
    "qwen3": (MIXED | {"use_sliding_window": True}, True),
    "gemma3_text": (MIXED, True),
    "cohere2": (MIXED, True),
    "granite": ({"logits_scaling": 3.0, "attention_multiplier": 0.2}, True),
    "mixtral": (EXPERTS | {"sliding_window": WINDOW}, True),
    "phi3": (LONG, True),
    "deepseek_v3": (LATENT, True),
    "deepseek_v32": (LATENT | {"index_topk": WINDOW, "index_head_dim": 16}, False),
    "qwen3_5_text": (LINEAR | {"layer_types": ["linear_attention", "full_attention"]}, True),
    "mamba": ({}, True),
    "bloom": ({}, False),
}


def write(config, folder="model", builder=hf.AutoModelForCausalLM, words=None):
    network = builder.from_config(config)
    for weight in network.parameters():  # some begin as zeros, which would hide a difference
        weight.data += 0.05 * torch.randn_like(weight)
    network.save_pretrained(folder)
    (words or tiny_models.tokenizer()).save_pretrained(folder)
    return builder.from_pretrained(folder)


def family(name, **settings):
    return write(hf.AutoConfig.for_model(name.partition(",")[0], **TEXT | settings))


def start(model="model", **flags):
    args = ModelFlags(model=model, micro_batch_tokens=20, **flags)
    return Policy(args, load_chat(args), torch.device("cpu"), reference=False)


@torch.no_grad()
def assert_own_log_probs(policy, own, episodes, inputs=lambda _: {}):
    for episode, reply in policy.sampler(0).replies(episodes, 8):
        episode.add_reply(reply)
    policy.args.micro_batch_tokens = 9999
    for episode, scored in zip(episodes, policy.all_outputs(episodes)["log_prob"], strict=True):
        tokens, places = torch.tensor([episode.tokens]), torch.tensor(episode.sampled)
        logits = own(**inputs(episode) | {"input_ids": tokens}).logits[0, places - 1]
        logits[:, policy.model.placeholders] = -torch.inf
        expected = logits.log_softmax(-1)[range(len(places)), tokens[0, places]]
        assert_close(torch.tensor(episode.log_probs), expected, atol=2e-4, rtol=0)
        assert_close(scored[: len(places)], expected, atol=2e-4, rtol=0)


def begun(segments):
    episodes = [Episode() for _ in segments]
    for episode, segment in zip(episodes, segments, strict=True):
        episode.add_segment(segment)
    return episodes


@pytest.mark.parametrize("name", FAMILIES)
def test_sampler_and_trainer_give_the_models_own_log_probabilities(name):
    settings, packs = FAMILIES[name]
    own, policy = family(name, **settings), start()
    assert policy.packs == packs
    prompts = [Segment([5, 6, *torch.randint(250, (n,)).tolist()]) for n in (20, 44, 123)]
    assert_own_log_probs(policy, own, begun(prompts))


def test_a_turn_may_end_on_an_id_that_the_tokenizer_lacks():
    family("llama")
    chat, messages = start().chat, tidy([{"role": "user", "content": "More."}])
    assert chat.decode([271]) == ""
    assert chat.observation(messages, "", 271).tokens == chat.observation(messages, "", 5).tokens


def test_no_episode_passes_the_length_at_which_rope_changes():
    family("phi3", **LONG)
    assert start().chat.max_context == 128
    with pytest.raises(UserError, match="Pass --max-context 128"):
        start(max_context=129)
    family("llama", **DYNAMIC, max_position_embeddings=128)
    with pytest.raises(UserError, match="--max-context exceeds"):
        start(max_context=129)


@pytest.mark.parametrize("name", ["openai-gpt", "modernbert-decoder"], ids=["no cache", "a head"])
def test_a_model_that_we_do_not_reproduce_is_refused(name):
    family(name, bos_token_id=257)
    with pytest.raises(UserError, match="not supported"):
        start()


# ---- Pictures whose tokens see each other ----

MARKS = {"boi_token": "<|vision_start|>", "eoi_token": "<|vision_end|>"}
MARKS |= {"image_token": "<|image_pad|>", "audio_token": "<|video_pad|>"}
MARKS |= {"boa_token": "<|vision_start|>", "eoa_token": "<|vision_end|>"}
SIGHT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIGHT |= {"num_attention_heads": 2, "patch_size": 4}


def marking(mark):
    """Gemma's templates write one mark for a picture, which its processor expands."""
    template = re.sub(r"<.vision_start.*vision_end.>", MARKS[mark], tiny_models.CHATML)
    return tiny_models.tokenizer(template, extra_special_tokens=MARKS)


def gemma3():
    words, ids = marking("boi_token"), {"boi_token_index": 260, "eoi_token_index": 261}
    parts = {"text_config": TEXT | MIXED, "vision_config": SIGHT | {"image_size": 16}}
    config = hf.Gemma3Config(**parts, **ids, image_token_index=262, mm_tokens_per_image=16)
    pictures = hf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = hf.Gemma3Processor(pictures, words, words.chat_template, image_seq_length=16)
    return write(config, builder=hf.AutoModelForImageTextToText, words=processor)


def gemma4():
    text = TEXT | MIXED | {"global_head_dim": 8, "use_bidirectional_attention": "vision"}
    text |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 272}
    text |= {"num_hidden_layers": 4, "layer_types": 2 * MIXED["layer_types"]}
    sight = SIGHT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64}
    ids = {"boi_token_id": 260, "eoi_token_id": 261, "image_token_id": 262, "video_token_id": 263}
    config = hf.Gemma4Config(text_config=text, vision_config=sight, **ids, audio_token_id=265)
    own = write(config, builder=hf.AutoModelForImageTextToText, words=marking("image_token"))
    parts = {"image_processor": hf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)}
    parts["feature_extractor"] = hf.Gemma4AudioFeatureExtractor()
    settings = {name: json.loads(part.to_json_string()) for name, part in parts.items()}
    settings["video_processor"] = {"video_processor_type": "Gemma4VideoProcessor"}
    settings["processor_class"] = "Gemma4Processor"
    Path("model/processor_config.json").write_text(json.dumps(settings))
    return own


@pytest.mark.parametrize(("make", "two_way"), [(gemma3, "all"), (gemma4, "sliding")])
@pytest.mark.parametrize("block", [7, 1024])
def test_gemma_reads_pictures_as_its_own_forward_pass_does(make, two_way, block, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", block)
    own, policy = make(), start()
    assert policy.mode[:3] == (True, True, two_way)
    pictures = [Image.effect_noise(size, 80).convert("RGB") for size in [(30, 30), (60, 20)]]
    a, b = ({"type": "image", "image": picture} for picture in pictures)
    contents = [[a, {"type": "text", "text": "Which? " * 5}, b], [b, a], "None."]
    prompts = [tidy([{"role": "user", "content": content}]) for content in contents]
    segments = [policy.chat.prompt(messages, "") for messages in prompts]
    episodes = begun([*segments, segments[0]])

    def inputs(episode):
        messages = prompts[episodes.index(episode) % 3]
        if not (images := images_of(messages)):
            return {}
        text, kinds = policy.chat.opening(messages), (torch.tensor([episode.tokens]) == 262).long()
        made = policy.chat.processor(text=[text], images=[images], return_tensors="pt")
        return {k: kinds if "type_ids" in k else x for k, x in made.items() if "mask" not in k}

    assert_own_log_probs(policy, own, episodes, inputs)


def test_gemma_4_trains_on_pictures_and_its_saved_model_loads_again(monkeypatch):
    gemma4()
    task = [*RL, "--env-kwargs", "images=true", "--precision", "bf16"]
    trained(grpo_llm, monkeypatch, "--model", "model", *task)
    assert start("run/model").mode[:3] == (True, True, "sliding")


# ---- Saved models ----


def base_model(tied, dtype):
    """It ends its texts with <|endoftext|>, and transformers would not save its settings anew."""
    config = hf.LlamaConfig(**TEXT | {"eos_token_id": 257, "tie_word_embeddings": tied})
    words = tiny_models.tokenizer(template=None, eos="<|endoftext|>")
    write(config, "drawn", words=words).to(dtype).save_pretrained("model")
    words.save_pretrained("model")
    Path("model/generation_config.json").write_text('{"eos_token_id": 257, "temperature": 0.6}')


def loaded_alone(run, lora, vision=False):
    builder = hf.AutoModelForImageTextToText if vision else hf.AutoModelForCausalLM
    networks = {f"{run}/model": builder.from_pretrained(f"{run}/model")}
    if lora:
        peft = pytest.importorskip("peft", reason="needs the lora extra")
        builder = peft.AutoPeftModel if vision else peft.AutoPeftModelForCausalLM
        networks[f"{run}/adapter"] = builder.from_pretrained(f"{run}/adapter", dtype=torch.float32)
    return networks


def trained(script, monkeypatch, *flags):
    made = []
    monkeypatch.setattr(script, "Policy", lambda *x, **y: made.append(Policy(*x, **y)) or made[0])
    run_main(script, *flags, "--iterations", 2, "--lr", 0.01, "--threads", 1, "--run-dir", "run")
    return made[0]


RL = ["--env", "toy_tasks:Chatter", "--prompts", 2, "--group-size", 3, "--eval-every", 0]


@pytest.mark.parametrize("script", [grpo_llm, clone_llm])
@pytest.mark.parametrize("lora", [[], ["--lora-rank", 2]], ids=["whole", "lora"])
@pytest.mark.parametrize(("tied", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_base_model_tuned_under_a_borrowed_template(script, lora, tied, dtype, monkeypatch):
    base_model(tied, dtype)
    Path("a.jsonl").write_text('{"prompt": "Hello", "completion": "Hi"}\n')
    borrowed = ["--processor-kwargs", json.dumps({"chat_template": tiny_models.CHATML})]
    task = RL if script is grpo_llm else ["--data", "a.jsonl", "--batch-size", 1]
    policy = trained(script, monkeypatch, "--model", "model", *borrowed, *task, *lora)
    messages = [{"role": "user", "content": "Hello"}]
    tokens = torch.tensor([policy.chat.prompt(tidy(messages), "").tokens])
    assert policy.chat.stop_ids == {257, 259}
    for folder, network in loaded_alone("run", lora).items():
        words = hf.AutoTokenizer.from_pretrained(folder)
        inputs = words.apply_chat_template(messages, add_generation_prompt=True)
        assert inputs["input_ids"] == tokens[0].tolist()
        assert_close(network(tokens).logits, policy.model.network(tokens).logits, atol=1e-4, rtol=0)
        for stop in policy.chat.stop_ids:
            said = network.generate(tokens, max_new_tokens=4, sequence_bias=[[[stop], 99.0]])
            assert said[0, tokens.shape[1] :].tolist() == [stop]
        again = start(folder).chat
        assert (again.stop_ids, again.processor.chat_template) == ({257, 259}, tiny_models.CHATML)


@pytest.mark.parametrize("lora", [[], ["--lora-rank", 2]], ids=["whole", "lora"])
def test_a_saved_vision_model_that_was_published_in_bf16(lora, monkeypatch):
    gemma3().bfloat16().save_pretrained("bf16")
    shutil.copytree("bf16", "model", dirs_exist_ok=True)
    task = [*RL, "--env-kwargs", "images=true"]
    policy = trained(grpo_llm, monkeypatch, "--model", "model", *task, *lora)
    picture = {"type": "image", "image": Image.new("RGB", (9, 9))}
    messages = tidy([{"role": "user", "content": [picture]}])
    for folder, network in loaded_alone("run", lora, vision=True).items():
        processor = hf.AutoProcessor.from_pretrained(folder)
        text = [policy.chat.opening(messages)]
        pixels = processor(text=text, images=[images_of(messages)], return_tensors="pt")

        def inputs(episode, pixels=pixels["pixel_values"]):
            kinds = (torch.tensor([episode.tokens]) == 262).long()
            return {"pixel_values": pixels, "token_type_ids": kinds}

        assert_own_log_probs(policy, network, begun([policy.chat.prompt(messages, "")]), inputs)


def their_adapter(**settings):
    peft = pytest.importorskip("peft", reason="needs the lora extra")
    base_model(True, torch.float32)
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    adapted = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained("model"), config)
    adapted.save_pretrained("theirs", save_embedding_layers=False)
    return adapted


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_of_two_tied_embeddings(layer, rank):
    tokens, adapted = torch.arange(9)[None], their_adapter(target_modules=["q_proj", layer])
    policy = start("theirs", lora_rank=rank)
    policy.save_pretrained(Path("saved"))
    for network in (policy.model.network, hf.AutoModelForCausalLM.from_pretrained("saved")):
        assert_close(network(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rank", [None, 2])
def test_an_adapter_whose_weights_have_no_place_is_refused(rank):
    their_adapter(target_modules=["q_proj"])
    weights = load_file(path := "theirs/adapter_model.safetensors")
    save_file({k.replace(".layers", ".text.layers"): x.clone() for k, x in weights.items()}, path)
    with pytest.raises(UserError, match="missing adapter keys"):
        start("theirs", lora_rank=rank)


@pytest.mark.parametrize("part", ["model", "adapter"])
def test_damaged_weights_are_found_and_changed_ones_have_a_way_in(tiny, part):
    pytest.importorskip("peft", reason="needs the lora extra")
    start(tiny("qwen2"), lora_rank=2).save_pretrained(Path("model"), Path("adapter"))
    (path,), note = Path(part).glob("*.safetensors"), Path(part, "plainrl.json")
    path.write_bytes(path.read_bytes()[:-3] + b"\1\0\0")
    with pytest.raises(UserError, match=rf'(?s){path} is missing or damaged.*delete "sha256"'):
        start(part)
    settings = json.loads(note.read_text())
    note.write_text(note.read_text()[:-9])
    with pytest.raises(UserError, match=f"Cannot read {note}"):
        start(part)
    del settings["sha256"]
    note.write_text(json.dumps(settings))
    assert start(part).packs


# ---- Limits ----


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('{"a": ' + "[" * 600 + "]" * 600 + "}", "nested"),
        ("[" * 100_000, "Recursion"),
        ('{"a": ' + "9" * 5000 + "}", "digits"),
        ("[]", "object"),
    ],
    ids=range(4),
)
def test_settings_past_a_limit_are_refused(text, why):
    Path("config.json").write_text(text)
    with pytest.raises(UserError, match=why):
        run_main(grpo_llm, "--eval", "--run-dir", ".")
    with pytest.raises(UserError, match=why):
        start(".")


def test_a_logs_odd_lines_are_left_out():
    odd = ['{"step": "2"}', '{"step": Infinity}', '{"step": NaN}', "[" * 100_000, "3"]
    Path("log").write_text("\n".join(['{"step": 1}', *odd, '{"step": 2}']))
    assert [number for number, _ in files.read_log(Path("log"))] == [1, 7]


def test_an_adapter_that_is_its_own_base_is_refused():
    Path("adapter_config.json").write_text('{"base_model_name_or_path": "."}')
    with pytest.raises(UserError, match="lead to no whole model"):
        start(".")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_huge_claims_and_files_are_refused_under_a_cap_on_memory(tiny):
    claims = {"deep": {"num_hidden_layers": 10**9}, "wide": {"intermediate_size": 10**9}}
    for name in (*claims, "config", "tokenizer"):
        path = Path(shutil.copytree(tiny("mistral"), name), "config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | claims.get(name, {})))
    for path in ("config/config.json", "tokenizer/tokenizer.json", "log"):
        with open(path, "ab") as file:
            file.truncate(2**34)  # a hole, which takes no room
    code = """if True:
        from pathlib import Path
        from shared.errors import UserError
        from shared.language.loading import ModelFlags, load_chat, load_network
        from shared.storage import files, resuming
        def load(name): load_chat(ModelFlags(model=name)), load_network([name], False, "auto")
        def read(name): list(files.read_log(Path(name)))
        cases = [(load, x) for x in ("deep", "wide", "tokenizer")]
        for call, name in [*cases, (resuming.open_config, "config"), (read, "log")]:
            try:
                call(name)
            except UserError as error:
                print(error)
    """

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))

    command = [sys.executable, "-c", code]
    said = subprocess.check_output(command, env=ENVIRON, preexec_fn=cap, text=True, timeout=300)
    causes = ["the limit is 4,096", "asks for", "over 536,870,912", "over 16,777,216", "passes"]
    assert all(x in line for x, line in zip(causes, said.splitlines(), strict=True)), said
