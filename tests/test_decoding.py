"""What a decoding step costs, the weights that it uses, and --compile."""

import functools
import random
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import rows, run_main
from test_language_model import chosen, gradient, load, own_log_probs, play
from test_model_families import FAMILIES, RL, begun, family, start, their_adapter
from test_recurrent import HYBRIDS
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from algos import grpo_llm
from shared.errors import UserError
from shared.language import attention, linear
from shared.language import policy as policy_module
from shared.language.episodes import Segment
from shared.language.model import LanguageModel
from shared.language.sampler import CompiledStep


class Operators(TorchDispatchMode):
    """Counts those that launch a kernel, which a view does not."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **kwargs or {})


def groups(lengths, size, seed=0):
    rng = random.Random(seed)
    return begun([x for n in lengths for x in [Segment(rng.choices(range(250), k=n))] * size])


def under_way(policy, episodes):
    policy.chat.stop_ids, sampler = set(), policy.sampler(0)
    sampler.admit(episodes)
    sampler.step(99), sampler.step(99)
    return sampler


def test_a_steps_operators_grow_with_neither_rows_nor_lora():
    def count(layers, episodes, **flags):
        family("llama", num_hidden_layers=layers)
        sampler = under_way(start(**flags), episodes)
        with Operators() as operators:
            sampler.step(99)
        return operators.count

    few = count(2, groups([20], 4))
    assert few == count(2, groups([20], 4), lora_rank=2)
    assert count(2, groups([20] * 16, 8)) <= few + 8  # the cache may grow in this step
    assert count(3, groups([20], 4)) - few <= 48  # for each layer
    assert count(2, groups(range(1, 500, 7), 1)) <= 2 * few


def test_a_groups_prompt_is_not_copied_for_each_row(monkeypatch):
    family("llama")
    sampler, keys, fused = under_way(start(), groups([400], 8)), [], attention.fused

    def counted(scale, q, k, v, mask):
        keys.append(k.shape[0] * k.shape[2])
        return fused(scale, q, k, v, mask)

    monkeypatch.setattr(attention, "fused", counted)
    sampler.step(99)
    assert len(keys) == 2 and max(keys) <= 400 * 8 // attention.BUNDLE + 8 * 2


# ---- --compile ----


def two_batches(policy):
    """Episodes come and go, and the weights move in between."""
    episodes = []
    for batch, size in enumerate((3, 9)):
        played = groups([1, 30, 70, 200], size, batch)
        policy.chat.stop_ids = set(range(8))
        for episode, reply in policy.sampler(batch).replies(played, 60):
            episode.add_reply(reply)
        episodes += played
        for weight in policy.parameters():
            weight.data += 0.02 * torch.randn(weight.shape, generator=torch.manual_seed(batch))
    return episodes


@pytest.mark.parametrize(
    ("name", "backend", "lora_rank"),
    [
        ("llama", "inductor", 2),
        ("gemma4_text", "eager", None),
        ("qwen3_5_text", "aot_eager", None),
        ("lfm2", "eager", None),
        ("granitemoehybrid", "eager", None),
    ],
)
def test_the_step_compiles_once_and_draws_the_same_tokens(name, backend, lora_rank, monkeypatch):
    shapes, call = [], CompiledStep.__call__

    def noted(step, inputs, layout, *caches):
        shapes.append(tuple(x.shape for (bucket,) in layout.plans.values() for x in bucket))
        return call(step, inputs, layout, *caches)

    monkeypatch.setattr(CompiledStep, "__call__", noted)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(linear, "LEAST_WEIGHTS", 0)
    family(name, **HYBRIDS.get(name, {}))
    torch.compiler.reset(), counters.clear()
    results = []
    for compile in (False, True):
        torch.manual_seed(0)
        results.append(two_batches(start(compile=compile, lora_rank=lora_rank)))
    for eager, compiled in zip(*results, strict=True):
        assert eager.tokens == compiled.tokens
        assert eager.log_probs == pytest.approx(compiled.log_probs, abs=1e-3)
    # PyTorch takes another kernel for a convolution on 16 rows or more.
    graphs = 2 if name in ("qwen3_5_text", "lfm2", "granitemoehybrid") else 1
    assert 1 <= counters["stats"]["unique_graphs"] <= graphs and not counters["graph_break"]
    assert len(shapes) > 60 and len(set(shapes)) <= 20  # CUDA graphs, for a size of the cache


def test_a_compiled_step_finds_its_weights_and_cache_where_they_were():
    family("llama")
    policy, addresses = start(compile=True, precision="bf16"), []
    for _ in range(2):
        sampler = policy.sampler(0)
        list(sampler.replies(groups([30], 2), 1))
        kept = [x for layer in sampler.cache.stores.tensors.values() for x in layer.values()]
        addresses.append([x.data_ptr() for x in (*kept, *sampler.model.buffers())])
    assert kept and addresses[0] == addresses[1]


def test_compile_is_refused_for_a_model_that_shares_no_batch():
    family("bloom", **FAMILIES["bloom"][0])
    with pytest.raises(UserError, match="--compile does not support Bloom"):
        start(compile=True)


def test_a_run_resumes_with_compile(tiny, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    run_main(grpo_llm, "--model", tiny("gpt_oss"), *RL, "--iterations", 1, "--run-dir", "run")
    torch.compiler.reset(), counters.clear()
    run_main(grpo_llm, "--resume", "--run-dir", "run", "--iterations", 3, "--compile")
    assert [row["checks/ratio_error"] < 1e-4 for row in rows("run")] == [True] * 3
    assert counters["stats"]["unique_graphs"] == 1


# ---- Weights ----


@pytest.mark.parametrize("settings", [{}, {"use_rslora": True}, {"use_dora": True}])
def test_lora_samples_from_merged_weights_and_leaves_the_trainers_alone(settings):
    their_adapter(target_modules=["q_proj", "down_proj"], **settings)
    policy, episodes = start("theirs", lora_rank=2), groups([9], 3)
    before = {name: x.clone() for name, x in policy.model.state_dict().items()}
    sampler = policy.sampler(0)
    assert any(hasattr(x, "lora_A") for x in sampler.model.modules()) == ("use_dora" in settings)
    for episode, reply in sampler.replies(episodes, 5):
        episode.add_reply(reply)
        expected = chosen(own_log_probs(policy, episode), episode)
        assert_close(torch.tensor(episode.log_probs), expected, atol=1e-4, rtol=0)
    assert_close(policy.model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_model_that_would_not_fit_twice_is_sampled_without_a_copy(lora_rank, monkeypatch):
    family("llama")
    policy = start(lora_rank=lora_rank)
    size, replies = sum(weight.nbytes for weight in policy.model.parameters()), []
    for total in (3 * size, 3 * size - 1):
        memory = functools.partial(SimpleNamespace, total=total)
        monkeypatch.setattr(linear.psutil, "virtual_memory", memory)
        sampler = policy.sampler(0)
        assert (sampler.model is policy.model) == (total < 3 * size)
        replies.append([(x.tokens, x.log_probs) for _, x in sampler.replies(groups([9], 3), 5)])
    assert_close(*replies, atol=1e-4, rtol=0)


def test_a_layer_that_has_left_the_cpu_does_not_call_onednn(monkeypatch):
    monkeypatch.setattr(linear, "onednn", lambda x, *_: pytest.fail(f"oneDNN on {x.device}"))
    layer = linear.FastLinear(400, 300).to("meta")
    assert layer(torch.empty(2, 400, device="meta")).shape == (2, 300)


@pytest.mark.parametrize(("name", "graphed"), [("llama", True), ("mixtral", False)])
def test_experts_stay_out_of_cuda_graphs(name, graphed, monkeypatch):
    monkeypatch.setattr("shared.language.sampler.compiled", lambda *_: "graphed")
    family(name, **FAMILIES[name][0])
    assert (CompiledStep(start().model).read == "graphed") == graphed


@pytest.mark.parametrize("kind", ["qwen2", "lfm2"])
def test_the_samplers_copies_are_freed_before_the_update(tiny, kind):
    _, _, policy = load(tiny, kind, precision="bf16", activation_checkpointing=True)
    sampler = under_way(policy, groups([9], 3))
    copies = [weakref.ref(tensor) for tensor, _ in sampler.view.copies]
    del sampler
    assert copies and all(copy() is None for copy in copies)


def test_under_lora_the_model_is_narrowed_before_it_moves(tiny, monkeypatch):
    moved, probe = [], policy_module.probe

    def noting(network, chat):
        moved.append(network.model.layers[0].mlp.up_proj.weight.dtype)
        return probe(network, chat)

    monkeypatch.setattr(policy_module, "probe", noting)
    _, _, policy = load(tiny, lora_rank=2, precision="bf16")
    assert moved == [torch.bfloat16] and policy.packs
    assert {weight.dtype for weight in policy.parameters()} == {torch.float32}


@pytest.mark.skipif(not linear.HAS_ONEDNN, reason="needs oneDNN on x86")
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"activation_checkpointing": True}])
def test_onednn_layers_give_the_same_samples_and_gradient(tiny, kind, settings, monkeypatch):
    monkeypatch.setattr(linear, "MKL_IS_SLOW", True)
    monkeypatch.setattr(linear, "FEW_ROWS", 0)
    results = []
    for least in (10**9, 0):
        monkeypatch.setattr(linear, "LEAST_WEIGHTS", least)
        torch.manual_seed(0)
        args, envs, policy = load(tiny, kind, **settings)
        assert any(type(x) is linear.FastLinear for x in policy.model.modules()) == (not least)
        assert any(x.is_mkldnn for x in policy.sampler(0).model.buffers()) == (not least)
        episodes = play(args, envs, policy)
        policy.log_probs(episodes, [0, 1, 2])[0].sum().backward()
        results.append(([(e.tokens, e.log_probs) for e in episodes], gradient(policy)))
    assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["linear", "transposed", "lora"])
def test_a_prepared_layer_equals_its_source_on_few_rows_and_on_many(kind, monkeypatch):
    monkeypatch.setattr(linear, "FEW_ROWS", 3)
    torch.manual_seed(0)
    layers = torch.nn.Sequential(
        (linear.Conv1D if kind == "transposed" else torch.nn.Linear)(400, 400)
    )
    if kind == "lora":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, layers)
    with torch.no_grad():
        prepared = linear.PreparedLinear(layers[0], torch.float32)
        for x in (torch.randn(1, count, 400) for count in (1, 3, 4, 40)):
            assert_close(prepared(x), layers(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_each_image_is_encoded_once_for_sampler_trainer_and_reference(tiny, kind, monkeypatch):
    args, envs, policy = load(tiny, kind, reference=True, kl_coef=0.1, env_kwargs={"images": True})
    tower, calls = type(policy.model.network.model.visual), []
    forward = tower.forward
    monkeypatch.setattr(tower, "forward", lambda *x, **y: calls.append(1) or forward(*x, **y))
    episodes = play(args, envs, policy)
    batch = grpo_llm.add_advantages(policy, episodes, args)
    assert grpo_llm.backward(policy, episodes, batch, args).abs().max() < 1e-4
    assert len(calls) == len({id(x["pixel_values"]) for e in episodes for x in e.images.values()})
    for episode, reference in zip(episodes, batch["reference_log_prob"], strict=True):
        expected = chosen(own_log_probs(policy, episode), episode)
        assert_close(reference[: len(expected)], expected, atol=2e-4, rtol=0)


def test_a_model_that_takes_no_features_is_given_the_pixels(tiny, monkeypatch):
    monkeypatch.delattr(LanguageModel, "encode")
    args, envs, policy = load(tiny, "qwen2_5_vl")
    assert policy.mode.sees_images and not policy.mode.takes_features
    for episode in play(args, envs, policy):
        expected = chosen(own_log_probs(policy, episode), episode)
        assert_close(torch.tensor(episode.log_probs), expected, atol=1e-4, rtol=0)
