"""The functions of the two language scripts against worked answers."""

from types import SimpleNamespace

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from algos import grpo_llm as grpo
from algos import reinforce_pp_llm as reinforce
from shared.language.episodes import Episode, Segment


def episode(gaps, reward, problem=0):
    """None stands for an observation token. The reference gives every token log-probability 0."""
    made = Episode(rewards=[reward], problem=problem)
    for gap in [None, *gaps]:
        made.add_segment(Segment([1])) if gap is None else made.add_sample(2, gap)
    return made


def reinforce_advantages(episodes, **settings):
    width = max(len(e.sampled) for e in episodes)
    zeros = torch.zeros(len(episodes), width)
    policy = SimpleNamespace(device="cpu", reference_log_probs=lambda _: zeros)
    batch, flat = reinforce.add_advantages(policy, episodes, reinforce.Args(**settings))
    return batch["advantage"], flat


def test_group_advantages():
    for reward in tensor([[1.0, 0, 0, 0], [101, 100, 100, 100]]):
        scaled, centred = (grpo.group_advantages(reward, scale) for scale in (True, False))
        assert_close(scaled, tensor([1.5, -0.5, -0.5, -0.5]), atol=1e-3, rtol=0)
        assert_close(centred, tensor([0.75, -0.25, -0.25, -0.25]))
        assert_close(reinforce.subtract_group_mean(reward), centred)


def test_a_group_that_lost_episodes_is_compared_among_the_rest():
    rewards = [(7, 1.0), (7, 0.0), (7, 2.0), (8, 50.0), (9, 100.0), (9, 104.0)]
    episodes = [episode([0.0], reward, problem) for problem, reward in rewards]
    args, expected = grpo.Args(scale_by_std=False), tensor([0.0, -1, 1, 0, -2, 2])
    batch = grpo.add_advantages(SimpleNamespace(device="cpu"), episodes, args)
    assert_close(batch["advantage"][:, 0], expected)
    whitened = reinforce_advantages(episodes, group_baseline=True)[0][:, 0]
    assert_close(whitened, expected / (10 / 6) ** 0.5)


@pytest.mark.parametrize("size", range(1, 17))
def test_flat_groups_give_exact_zeros(size):
    for reward in tensor([[0.35], [0.7], [1e6 + 0.1]]).repeat(1, size):
        assert not grpo.group_advantages(reward, True).any()
        assert not reinforce.subtract_group_mean(reward).any()


@pytest.mark.parametrize(
    ("reduction", "short", "long"),
    [("token", 1 / 4, 1 / 4), ("episode", 1 / 2, 1 / 6), ("constant", 1 / 20, 1 / 20)],
)
def test_reductions(reduction, short, long):
    args = grpo.Args(reduction=reduction, max_new_tokens=5, max_turns=2)
    weights = grpo.token_weights(tensor([[1, 0, 0], [1, 1, 1]]).bool(), args)
    assert_close(weights, tensor([[short, 0, 0], [long] * 3]))


def test_asymmetric_clip():
    batch = {"mask": torch.ones(1, 4).bool(), "old_log_prob": torch.zeros(1, 4)}
    batch["advantage"] = tensor([[1.0, 1, -1, -1]])
    log_prob = tensor([[1.25, 1.5, 0.5, 1.5]]).log()
    dapo = grpo.token_loss(log_prob, 0 * log_prob, batch, grpo.Args(clip_high=0.28))
    assert_close(dapo, tensor([[-1.25, -1.28, 0.8, 1.5]]))
    for script in (grpo, reinforce):
        plain = script.token_loss(log_prob, torch.ones(1, 4), batch, script.Args(entropy_coef=0.1))
        assert_close(plain, tensor([[-1.2, -1.2, 0.8, 1.5]]) - 0.1)


@pytest.mark.parametrize(
    ("script", "settings", "forward"),
    [
        (grpo, {"kl_estimator": "k3"}, False),
        (grpo, {"kl_estimator": "k2"}, True),
        (reinforce, {"kl_in": "loss"}, True),
    ],
)
def test_which_kl_the_loss_follows_on_three_tokens(script, settings, forward):
    logits = tensor([[0.3, -1.0, 0.8]], requires_grad=True)
    p, q = logits.log_softmax(-1), tensor([[0.2, 0.5, 0.3]]).log()
    batch = {"mask": torch.ones(1, 3).bool(), "advantage": torch.zeros(1, 3)}
    batch |= {"old_log_prob": p.detach(), "reference_log_prob": q}
    loss = script.token_loss(p, 0 * q, batch, script.Args(kl_coef=1.0, **settings))
    expected_loss = (p.detach().exp() * loss).sum()
    kl, reverse = (p.exp() * (p - q)).sum(), (q.exp() * (q - p)).sum()
    exact = torch.autograd.grad(kl if forward else reverse, logits, retain_graph=True)
    assert_close(torch.autograd.grad(expected_loss, logits), exact)
    assert forward or expected_loss.item() == pytest.approx(kl.item(), abs=1e-6)


@pytest.mark.parametrize(("script", "settings"), [(grpo, {}), (reinforce, {"kl_in": "loss"})])
@pytest.mark.parametrize("junk", [100.0, -100.0, torch.inf, torch.nan])
def test_masked_entries_count_for_nothing_and_huge_ratios_stay_finite(script, settings, junk):
    args, results = script.Args(kl_coef=0.1, entropy_coef=0.1, **settings), []
    for filler in (0.0, junk):
        log_prob = tensor([[-1.0, 0, -100, filler]], requires_grad=True)
        batch = {
            "mask": tensor([[True, True, True, False]]),
            "old_log_prob": tensor([[-1.0, -100, 0, -filler]]),
            "reference_log_prob": tensor([[-2.0, -100, 0, filler]]),
            "advantage": tensor([[1.0, -1, 1, filler]]),
        }
        loss = script.token_loss(log_prob, tensor([[1, 1, 1, filler]]), batch, args).sum()
        results.append([loss, *torch.autograd.grad(loss, log_prob)])
    assert_close(*results)
    assert results[0][1].isfinite().all()


def test_reinforce_returns_cross_observations_and_are_whitened_together():
    episodes = [episode([0.1, 0.2, None, None, 0.3], 1.0), episode([0.1, 0.1, 0.1], 0.0)]
    advantage, flat = reinforce_advantages(episodes, kl_coef=0.1)
    expected = tensor([[0.9724, 0.9929, 1.0340], [-1.0203, -0.9998, -0.9792]])
    assert_close(advantage, expected, atol=1e-4, rtol=0)
    assert not flat


def test_token_returns_ignore_what_is_masked():
    mask, penalty = tensor([[1, 1, 0, 0, 1]]).bool(), tensor([[0.01, 0.02, 7, torch.nan, 0.03]])
    returns = reinforce.token_returns(tensor([1.0]), penalty, mask)
    assert_close(returns, tensor([[0.94, 0.95, 0, 0, 0.97]]))


@pytest.mark.parametrize("seed", range(5))
def test_whitening_counts_tokens_and_not_padding(seed):
    torch.manual_seed(seed)
    returns, mask = 3 * torch.randn(5, 7) + 2, torch.rand(5, 7) < 0.6
    white = reinforce.whiten(returns, mask)
    assert_close(torch.std_mean(white[mask], correction=0), (tensor(1.0), tensor(0.0)))
    assert not white[~mask].any()


def test_kl_in_the_loss_stays_out_of_the_returns():
    episodes = [episode([0.5, 0.2], 1.0), episode([0.1, 0.9], 0.0)]
    advantage, _ = reinforce_advantages(episodes, kl_coef=0.1, kl_in="loss")
    assert_close(advantage, tensor([[1.0, 1], [-1, -1]]))


def test_group_baseline_removes_a_problems_difficulty():
    episodes = [episode([0.0], x, i // 2) for i, x in enumerate((1.0, 0.0, 107.0, 100.0))]
    advantage, _ = reinforce_advantages(episodes, group_baseline=True, group_size=2)
    assert_close(advantage.flatten(), tensor([0.5, -0.5, 3.5, -3.5]) / 2.5)


def test_a_flat_batch_does_not_magnify_the_kl_penalty():
    episodes = [episode([0.1], 0.7), episode([0.3], 0.7), episode([0.2], 0.7)]
    advantage, flat = reinforce_advantages(episodes, kl_coef=0.1)
    assert flat and not advantage.any()
