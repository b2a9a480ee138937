"""ppo_llm.py against worked answers, and what it needs of episodes and heads."""

import inspect
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import checkpoint, load_language, rows, run_main, sample, untimed
from torch import tensor
from torch.testing import assert_close

from algos import grpo_llm, ppo_llm, ppo_mujoco, reinforce_pp_llm
from shared.language.episodes import Episode, Reply, Segment, stack_episodes

HEADS = {"value": ppo_llm.value_head}


def episode(*turns):
    """Each turn is its number of tokens and its reward. An observation comes before each."""
    made = Episode()
    for length, reward in turns:
        made.add_segment(Segment([1] * 3))
        made.add_reply(Reply([2] * length, [-1.0] * length, "", "stop"))
        made.add_reward(reward, {"length": length})
    return made


def advantages(episodes, value, **settings):
    policy = SimpleNamespace(device="cpu", all_outputs=lambda _: {"value": value})
    policy.reference_log_probs = lambda _: torch.full_like(value, -1.5)
    args = ppo_llm.Args(normalize_advantages=False, **settings)
    return ppo_llm.add_advantages(policy, episodes, args)


def flags(model, *more):
    sizes = ["--prompts", 6, "--eval-episodes", 3, "--iterations", 2, "--threads", 1]
    return ["--model", model, "--env", "toy_tasks:Chatter", *sizes, "--run-dir", "run", *more]


def test_the_siblings_share_their_turn_loop():
    for name in ("play", "sample_groups", "held_out"):
        scripts = (grpo_llm, reinforce_pp_llm, ppo_llm)
        assert len({inspect.getsource(getattr(script, name)) for script in scripts}) == 1


def test_an_episode_knows_its_turns_and_the_batch_each_tokens():
    episodes = [episode((2, 1.0), (1, 5.0), (3, 7.0)), episode((1, 9.0))]
    assert episodes[0].turns[1] == ([2], "stop", 5.0, {"length": 1})
    batch = stack_episodes(episodes, "cpu")
    assert batch["turn"].tolist() == [[0, 0, 1, 2, 2, 2], [0] * 6]
    reward = ppo_llm.token_rewards(batch["turn_reward"], batch["turn"], batch["mask"])
    assert reward.tolist() == [[0, 1, 5, 0, 0, 7], [9, 0, 0, 0, 0, 0]]


def test_gae_by_hand_across_an_observation():
    episodes = [episode((2, 1.0), (1, 2.0)), episode((1, 4.0))]
    value = tensor([[1.0, 2, 4], [1, torch.nan, 99]])
    batch = advantages(episodes, value, gamma=0.5, gae_lambda=0.5)
    # The TD errors are 0 + 1 - 1, 1 + 2 - 2 and 2 - 4, and each adds a quarter of the next sum.
    assert_close(batch["advantage"], tensor([[0.125, 0.5, -2], [3, 0, 0]]))
    assert_close(batch["target"][0], tensor([1.125, 2.5, 2]))


def test_a_reward_reaches_earlier_turns_and_no_later_one():
    batch = advantages([episode((1, 1.0), (2, 10.0), (1, 0.0))], torch.zeros(1, 4), gae_lambda=1)
    assert batch["advantage"].tolist() == [[11, 10, 10, 0]]


def test_the_kl_penalty_is_a_reward_at_each_token():
    batch = advantages([episode((2, 1.0))], torch.zeros(1, 2), gae_lambda=1, kl_coef=0.2)
    assert_close(batch["advantage"], tensor([[0.8, 0.9]]))


@pytest.mark.parametrize("seed", range(5))
def test_gae_is_that_of_the_control_script(seed):
    torch.manual_seed(seed)
    reward, value = torch.randn(2, 3, 7)
    lengths = torch.randint(1, 8, (3, 1))
    mask, last = torch.arange(7) < lengths, (torch.arange(7) == lengths - 1).T
    expected = ppo_mujoco.gae(reward.T, value.T, value.roll(-1, 1).T, last, last, 0.9, 0.8).T
    assert_close(ppo_llm.gae(reward, value, mask, 0.9, 0.8), expected * mask)


@pytest.mark.parametrize("junk", [0.0, 100.0, torch.inf, torch.nan])
def test_the_loss_by_hand_whatever_the_padding_holds(junk):
    outputs = {"log_prob": tensor([[1.5, 0.5, junk]]).log(), "value": tensor([[1.0, 3, junk]])}
    inputs = [x.requires_grad_() for x in outputs.values()]
    batch = {"mask": tensor([[True, True, False]]), "old_log_prob": tensor([[0, 0, -junk]])}
    batch |= {"advantage": tensor([[2.0, 1, junk]]), "target": tensor([[3.0, 3, junk]])}
    args = ppo_llm.Args(value_coef=0.5, entropy_coef=0.1)
    loss = ppo_llm.token_loss(outputs | {"entropy": tensor([[1, 1, junk]])}, batch, args)
    assert_close(loss, tensor([[-2.4 + 1 - 0.1, -0.5 - 0.1, 0]]))
    gradients = torch.cat(torch.autograd.grad(loss.sum(), inputs))
    assert_close(gradients, tensor([[0, -0.5, 0], [-1, 0, 0]]))


def test_a_value_belongs_to_the_state_before_its_token(tiny):
    heads = {"state": lambda _: torch.nn.Identity()}
    _, envs, policy = load_language(ppo_llm, tiny("qwen2"), heads=heads)
    with envs:
        episodes = [e for group in sample(policy, envs, 3, 2) for e in group]
    for states, e in zip(policy.all_outputs(episodes)["state"], episodes, strict=True):
        hidden = policy.model.network.base_model(tensor([e.tokens])).last_hidden_state[0]
        assert_close(states[: len(e.sampled)], hidden[tensor(e.sampled) - 1], atol=1e-4, rtol=0)


def test_micro_batches_change_no_gradient_and_the_head_is_clipped_with_the_rest(tiny):
    gradients, episodes = [], None
    for tokens in (1, 10_000):
        torch.manual_seed(0)
        settings = {"heads": HEADS, "micro_batch_tokens": tokens, "temperature": 0.6}
        args, envs, policy = load_language(ppo_llm, tiny("qwen2"), **settings)
        torch.nn.init.normal_(policy.heads["value"][1].weight)
        with envs:
            episodes = episodes or ppo_llm.rollout(policy, envs, args)
        batch = ppo_llm.add_advantages(policy, episodes, args)
        assert ppo_llm.backward(policy, episodes, batch, args).abs().max() < 1e-4
        gradients.append(torch.cat([p.grad.flatten() for p in policy.parameters()]))
    assert_close(*gradients, atol=1e-4, rtol=1e-3)
    head = policy.heads["value"][1].weight.grad.clone()
    norm = policy.clip_gradients(0.01)
    assert_close(policy.heads["value"][1].weight.grad, head * 0.01 / norm)


@pytest.mark.parametrize("more", [[], ["--lora-rank", 2, "--kl-coef", 0.1]])
def test_four_iterations_equal_two_and_two_and_the_head_is_written(tiny, more):
    common = flags(tiny("gpt2"), "--eval-every", 2, "--lr", 1e-3, *more)
    run_main(ppo_llm, *common, "--iterations", 4, "--run-dir", "whole")
    run_main(ppo_llm, *common)
    run_main(ppo_llm, "--resume", "--run-dir", "run", "--iterations", 4)
    ours, theirs = (checkpoint(x)["state"]["policy"]["weights"] for x in ("run", "whole"))
    assert_close(ours, theirs, atol=0, rtol=0)
    assert untimed("run") == untimed("whole")
    head = torch.load(Path("run/model/heads.pt"))["heads.value.1.weight"]
    assert head.any() and head.equal(ours["heads.value.1.weight"])


def test_credit_reaches_the_first_turn(tiny):
    task = ["--env", "toy_tasks:FirstTurnCounts", "--prompts", 32, "--iterations", 25]
    run_main(ppo_llm, *flags(tiny("qwen2"), *task, "--lr", 0.01, "--eval-every", 0))
    returns = [row["charts/episodic_return"] for row in rows("run")]
    assert sum(returns[:2]) / 2 < 0.65 and sum(returns[-5:]) / 5 > 0.9


@pytest.mark.parametrize("workers", [None, 1])
def test_a_turns_info_reaches_its_episode(tiny, workers):
    settings = {"env": ["toy_tasks:Counting"], "env_workers": workers}
    _, envs, policy = load_language(ppo_llm, tiny("qwen2"), **settings)
    with envs:
        ((played,),) = sample(policy, envs, 1, 1)
    assert [(turn.reward, turn.info) for turn in played.turns] == [
        (1, {"success": True}),
        (2, {"success": True}),
    ]
    assert sum(len(turn.tokens) for turn in played.turns) == len(played.sampled)
