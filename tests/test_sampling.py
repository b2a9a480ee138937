"""Continuous batching, the KV cache, long episodes and importance weights."""

import random

import pytest
import torch
from helpers import load_language, sample
from test_language_model import chosen, count_tokens, gradient, load, own_log_probs, play
from torch.testing import assert_close

from algos import grpo_llm as grpo
from algos import ppo_llm, reinforce_pp_llm
from shared.language import attention
from shared.language.episodes import Episode, Segment
from shared.language.policy import Policy
from shared.language.sampler import TokenSampler

SCRIPTS = pytest.mark.parametrize("script", [grpo, reinforce_pp_llm, ppo_llm])


def episode_of(tokens):
    episode = Episode()
    episode.add_segment(Segment(tokens))
    return episode


def test_a_finished_row_is_refilled_at_once(tiny, monkeypatch):
    settings = {"prompts": 6, "group_size": 4, "sample_batch_size": 5, "max_new_tokens": 30}
    args, envs, policy = load(tiny, env_kwargs={"turns": 1}, max_turns=1, **settings)
    busy, step = [], TokenSampler.step

    def counting(sampler, *arguments):
        busy.extend([len(sampler.under_way)] * bool(envs.scheduler.waiting))
        return step(sampler, *arguments)

    monkeypatch.setattr(TokenSampler, "step", counting)
    episodes = play(args, envs, policy)
    assert set(busy) == {5} and len({len(episode.sampled) for episode in episodes}) > 5


def test_a_groups_long_prompt_is_computed_and_stored_once_in_chunks(tiny):
    _, _, policy = load(tiny, micro_batch_tokens=16)
    prompt = random.Random(0).choices(range(90), k=400)
    shapes, sampler = count_tokens(policy), policy.sampler(0)
    replies = list(sampler.replies([episode_of(prompt) for _ in range(8)], 1))
    assert len(replies) == 8 and sum(x.numel() for x in shapes) == 400 and len(shapes) == 7
    assert 400 <= sampler.cache.stores.size <= 1.25 * 400 + 64


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("seed", range(3))
def test_episodes_that_come_and_go_get_the_plain_forward_passs_numbers(
    tiny, kind, seed, monkeypatch
):
    monkeypatch.setattr(attention, "BLOCK", 7)
    _, _, policy = load(tiny, kind, micro_batch_tokens=5)
    rng, sampler, playing, done = random.Random(seed), policy.sampler(seed), [], []
    assert policy.packs
    while len(done) < 12:
        if len(playing) < 5:
            playing.append(episode_of(rng.choices([3, 4], k=rng.choice([1, 2, 9, 40, 140]))))
        if rng.random() < 0.05:
            playing.pop(0)  # withdrawn in mid-reply
        for episode, reply in sampler.next_replies(playing, 9):
            episode.add_reply(reply)
            episode.add_segment(Segment(rng.choices([3, 4], k=rng.choice([0, 1, 30]))))
            if len(episode.stops) == 2:
                episode.ending = "terminated"
                playing.remove(episode), done.append(episode)
    for episode in done:
        expected = chosen(own_log_probs(policy, episode), episode)
        assert_close(torch.tensor(episode.log_probs), expected, atol=1e-4, rtol=0)
    assert sampler.cache.stores.size < 1100  # slots are used again


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "qwen2_5_vl"])
def test_long_branches_have_the_plain_forward_passs_gradient(tiny, kind, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 20)
    args, envs, policy = load(tiny, kind, micro_batch_tokens=10_000, activation_checkpointing=True)
    episodes = play(args, envs, policy)
    batch = grpo.add_advantages(policy, episodes, args)
    grpo.backward(policy, episodes, batch, args)
    ours = gradient(policy)
    for episode, advantage in zip(episodes, batch["advantage"][:, 0], strict=True):
        loss = -advantage * chosen(own_log_probs(policy, episode), episode).sum()
        (loss / batch["mask"].sum()).backward()
    assert_close(ours, gradient(policy), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", ["qwen2", "lfm2"])
def test_an_episode_that_a_script_edits_between_turns_is_read_again(tiny, kind):
    _, _, policy = load(tiny, kind)
    sampler, episode = policy.sampler(0), episode_of(list(range(10, 40)))
    for edit in (False, True):
        episode.tokens[5] += edit
        ((_, reply),) = sampler.replies([episode], 4)
        episode.add_reply(reply)
    expected = chosen(own_log_probs(policy, episode), episode)[-len(reply.tokens) :]
    assert_close(torch.tensor(reply.log_probs), expected, atol=1e-4, rtol=0)


def test_attention_calls_do_not_grow_with_the_number_of_episodes(tiny, monkeypatch):
    _, _, policy = load(tiny)
    calls, fused, counts = [], attention.fused, []
    monkeypatch.setattr(attention, "fused", lambda *x: calls.append(1) or fused(*x))
    for prompts in (2, 40):
        episodes = [episode_of([prompt] * 20) for prompt in range(prompts) for _ in range(2)]
        list(policy.sampler(0).replies(episodes, 1))
        for i, episode in enumerate(episodes):
            for _ in range(5):
                episode.add_sample(i, 0.0)
        policy.log_probs(episodes, list(range(len(episodes))))
        counts.append(len(calls)), calls.clear()
    assert counts[0] == counts[1]


@SCRIPTS
def test_importance_weights_and_checks_by_hand(script):
    trainer, sampler = torch.tensor([[[0.2, 0.5, 0.9, 0.1]], [[0.4, 0.5, 0.1, 0.9]]]).log()
    batch = {"old_log_prob": trainer, "sampler_log_prob": sampler}
    assert script.importance_weights(batch, 2.0)[0].tolist() == pytest.approx([0.5, 1, 2, 1 / 9])
    batch |= {"mask": torch.ones(1, 4).bool(), "fresh": torch.tensor([[1, 1, 0, 0]]).bool()}
    checks = script.checks(torch.zeros(1, 4), batch)
    assert checks["checks/sampler_kl"] == pytest.approx((0.5 - 1 + 0.693147) / 2, abs=1e-5)


@pytest.mark.parametrize("script", [grpo, reinforce_pp_llm])
def test_old_log_probabilities_are_scored_again_only_where_they_can_differ(tiny, script):
    args, envs, policy = load(tiny, script=script, kl_coef=0.0)
    episodes = play(args, envs, policy)

    def batch_of():
        batch = script.add_advantages(policy, episodes, args)
        return batch if script is grpo else batch[0]

    shapes = count_tokens(policy)
    exact = batch_of()
    assert not shapes
    episodes[0].stale = 1
    episodes[0].log_probs[0] += 0.5  # as if older weights had liked it more
    lagging = batch_of()
    assert_close(lagging["old_log_prob"], exact["old_log_prob"], atol=1e-4, rtol=0)
    exact["advantage"][0, 0] *= 0.60653
    assert_close(lagging["advantage"], exact["advantage"], atol=1e-3, rtol=0)


def test_a_full_batch_gives_up_no_reply_under_way(tiny, monkeypatch):
    _, envs, policy = load_language(grpo, tiny("qwen2"), max_lag=2, max_new_tokens=20)
    samplers, make = [], Policy.sampler
    monkeypatch.setattr(Policy, "sampler", lambda *a: samplers.append(make(*a)) or samplers[-1])
    sample(policy, envs, 4, 2)
    assert envs.groups and not samplers[0].under_way
