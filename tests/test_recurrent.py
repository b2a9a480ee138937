"""Hybrids share a batch, and still give their own log-probabilities and gradients."""

import random

import pytest
import torch
from test_model_families import EXPERTS, LINEAR, MIXED, begun, family, start
from torch.testing import assert_close

from shared.language import recurrent
from shared.language.episodes import Segment
from shared.language.recurrent import BLANK, Piece

HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = LINEAR | HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
ROUTED = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1}
GEMMA = MIXED | {"num_hidden_layers": 4, "layer_types": 2 * MIXED["layer_types"]}
GEMMA |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 272}
CONVOLVED = {"layer_types": ["conv", "full_attention"]}
HYBRIDS = {
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | ROUTED | {"shared_expert_intermediate_size": 16},
    "olmo_hybrid": DELTA,
    "lfm2": CONVOLVED,
    "lfm2_moe": CONVOLVED | ROUTED | {"num_dense_layers": 1},
    "granitemoehybrid": MAMBA | HYBRID | EXPERTS | {"shared_intermediate_size": 16},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "nemotron_h": NEMOTRON | {"layers_block_type": [*HYBRID["layer_types"], "mlp"]},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 16},
    "mamba": {},
    "jamba": ROUTED | {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gemma4_text": GEMMA | {"global_head_dim": 8, "num_kv_shared_layers": 2},
}


def play(policy, seed):
    """Two turns each. Groups share a prompt, all share its beginning, and episodes come late."""
    rng, sampler = random.Random(seed), policy.sampler(seed)
    system = rng.choices(range(250), k=20)
    prompts = [system + rng.choices(range(250), k=length) for length in (1, 12, 50)] + [[7]]
    episodes = begun([Segment(prompt) for prompt in 3 * prompts])
    waiting, playing = episodes[::-1], []
    while waiting or playing:
        playing += [waiting.pop() for _ in range(min(len(waiting), rng.randint(1, 5)))]
        for episode, reply in sampler.next_replies(playing, 6):
            episode.add_reply(reply)
            if len(episode.stops) == 2:
                episode.ending = "terminated"
                playing.remove(episode)
            else:
                episode.add_segment(Segment(rng.choices(range(250), k=rng.choice([0, 1, 5, 19]))))
    return episodes, sampler


def flat_gradient(network):
    return torch.cat([x.grad.flatten() for x in network.parameters() if x.grad is not None])


@pytest.mark.parametrize("name", HYBRIDS)
def test_log_probabilities_and_gradient_are_the_models_own(name):
    seed = len(name)
    own, policy = family(name, **HYBRIDS[name]), start(activation_checkpointing=seed % 2 == 0)
    assert policy.packs and policy.mode.resumes == (name not in ("mamba", "jamba"))
    episodes, sampler = play(policy, seed)
    assert sampler.states.size <= 4 * len(episodes)  # slots are used again
    scores = policy.log_probs(episodes, list(range(len(episodes))))[0]
    scores.sum().backward()
    for episode, scored in zip(episodes, scores, strict=True):
        tokens, places = torch.tensor([episode.tokens]), torch.tensor(episode.sampled)
        logits = own(input_ids=tokens, use_cache=False).logits[0, places - 1]
        expected = logits.log_softmax(-1)[range(len(places)), tokens[0, places]]
        assert_close(torch.tensor(episode.log_probs), expected.detach(), atol=3e-4, rtol=0)
        assert_close(scored[: len(places)], expected, atol=3e-4, rtol=0)
        expected.sum().backward()
    ours, theirs = flat_gradient(policy.model.network), flat_gradient(own)
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "falcon_h1", "nemotron_h", "mamba"])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_bf16_stays_near_float32(name, lora_rank):
    family(name, **HYBRIDS[name] | {"initializer_range": 0.02})
    policy = start(precision="bf16", lora_rank=lora_rank)
    episodes, _ = play(policy, 0)
    exact = start().all_outputs(episodes)["log_prob"]
    scores = policy.log_probs(episodes, list(range(len(episodes))))[0]
    scores.sum().backward()
    sampled = torch.tensor([x for episode in episodes for x in episode.log_probs])
    assert policy.packs and flat_gradient(policy.model.network).isfinite().all()
    assert (sampled - exact[exact != 0]).abs().mean() < 0.05 > (scores - exact).abs().mean()


def test_a_mixer_reads_a_groups_prompt_once_in_calls_that_do_not_grow(monkeypatch):
    family("qwen3_5_text", **DELTA)
    policy, calls, run = start(), [], recurrent.Schedule.run
    policy.args.micro_batch_tokens, policy.chat.stop_ids = 9999, set()

    def counted(schedule, *arguments):
        calls.append([call.places.numel() for call in schedule.calls])
        return run(schedule, *arguments)

    monkeypatch.setattr(recurrent.Schedule, "run", counted)
    group = begun([Segment(list(range(200)))] * 8)
    sampler = policy.sampler(0)
    for members in (group[:5], group[5:]):  # the others come after the first have had their turn
        for episode, reply in sampler.replies(members, 4):
            episode.add_reply(reply)
    assert sum(map(sum, calls)) <= 200 + 1 + 8 * 3
    calls.clear()
    policy.log_probs(group, list(range(8)))
    assert sum(map(sum, calls)) <= 200 + 8 * (recurrent.STRIDE + 4)

    calls.clear()
    episodes = begun([Segment([length] * length) for length in range(2, 100)] * 2)
    for episode, reply in policy.sampler(0).replies(episodes, 2):
        episode.add_reply(reply)
    policy.log_probs(episodes, list(range(len(episodes))))
    assert max(map(len, calls)) <= 12


@pytest.mark.parametrize("seed", range(20))
def test_batches_take_each_token_once_after_the_state_before_it(seed):
    """A state here is the tuple of the tokens that it has taken in."""
    rng, resumes = random.Random(seed), seed % 2 == 0
    expected, pieces, place = {BLANK: ()}, [], 0
    for target in range(1, 30):
        source, places = rng.choice([*expected]), range(place, place := place + rng.randint(1, 70))
        expected[target] = (*expected[source], *places)
        pieces.append(Piece(places, source, target))
    states = {BLANK: ()}
    for batch in recurrent.batches(pieces, resumes):
        (width,) = {len(piece.places) for piece in batch}
        assert resumes or width == 1 or {piece.source for piece in batch} == {BLANK}
        states |= {target: (*states[source], *places) for places, source, target in batch}
    assert states == expected


def test_an_episode_that_is_freed_during_a_step_leaves_no_state_behind(monkeypatch):
    own, policy = family("qwen3_5_text", **DELTA), start()
    policy.chat.stop_ids, sampler, held = set(), policy.sampler(0), begun([Segment([9] * 10)])
    list(sampler.replies(held, 2))
    keep = sampler.states.keep

    def then_collected(rows):  # as the garbage collector, or another thread, may do
        keep(rows)
        held.clear()

    monkeypatch.setattr(sampler.states, "keep", then_collected)
    ((episode, reply),) = sampler.replies(begun([Segment(list(range(100, 170)))]), 1)
    logits = own(input_ids=torch.tensor([episode.tokens]), use_cache=False).logits[0, -1]
    assert reply.log_probs == pytest.approx(logits.log_softmax(-1)[reply.tokens].tolist(), abs=3e-4)


@pytest.mark.parametrize(("name", "sizes"), [("mamba2", [4]), ("mamba", [2, 2])])
def test_a_micro_batch_counts_a_prompt_as_often_as_the_mixers_read_it(name, sizes):
    family(name, **HYBRIDS[name])
    policy, episodes = start(), begun([Segment(list(range(100)))] * 4)
    policy.args.micro_batch_tokens = 256
    for episode, reply in policy.sampler(0).replies(episodes, 4):
        episode.add_reply(reply)
    assert [len(part) for part in policy.micro_batches(episodes, [0, 1, 2, 3])] == sizes


@pytest.mark.parametrize("name", HYBRIDS)
def test_every_adapter_is_reached_by_the_gradient(name):
    pytest.importorskip("peft")
    family(name, **HYBRIDS[name])
    policy, episodes = start(lora_rank=2), begun([Segment(list(range(30)))])
    for episode, reply in policy.sampler(0).replies(episodes, 4):
        episode.add_reply(reply)
    policy.log_probs(episodes, [0])[0].sum().backward()
    assert [name for name, weight in policy.trainable.items() if weight.grad is None] == []
