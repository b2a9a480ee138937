"""Continuous batching, the KV cache, long episodes, importance weights and vLLM servers."""

import base64
import random
import time
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, free_port, last_json, load_language, rows, run_main, sample
from mock_vllm import Handler, MockVllm
from test_distributed import torchrun
from test_language_model import chosen, count_tokens, gradient, load, own_log_probs, play
from torch.testing import assert_close

from algos import grpo_llm as grpo
from algos import ppo_llm, reinforce_pp_llm
from shared.errors import UserError
from shared.language import attention, vllm
from shared.language.episodes import Episode, Segment
from shared.language.loading import load_network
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


# ---- vLLM ----


@pytest.fixture
def serve(tiny, monkeypatch):
    monkeypatch.setattr(vllm, "REST", 0.05)
    servers = []

    def start(kind="qwen2", **options):
        servers.append(MockVllm(options.pop("model", None) or tiny(kind), **options))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown(), server.server_close()


def flags_for(*servers, model=None):
    flags = ["--model", model or servers[0].model, "--env", "toy_tasks:Chatter", "--lr", 0.02]
    flags += ["--iterations", 3, "--prompts", 2, "--group-size", 2, "--eval-episodes", 2]
    flags += ["--temperature", 0.7, "--entropy-coef", 0.01, "--save-episodes", "--run-dir", "run"]
    return [*flags, "--sampler", "vllm", "--sampler-urls", *(x.url for x in servers)]


def assert_on_policy(iterations=3):
    assert [row["checks/sampler_kl"] < 1e-6 for row in rows("run")] == [True] * iterations


@pytest.mark.parametrize(
    ("script", "kind", "more"),
    [
        (grpo, "qwen2", []),
        (reinforce_pp_llm, "qwen2", ["--lora-rank", 2]),
        (ppo_llm, "qwen2_5_vl", ["--env-kwargs", "images=true"]),
    ],
)
def test_servers_sample_with_each_updates_weights(serve, script, kind, more, capsys):
    servers = serve(kind), serve(kind)
    run_main(script, *flags_for(*servers), *more)
    run_main(script, "--resume", "--run-dir", "run", "--iterations", 4)
    assert_on_policy(4)
    assert all(server.replies > 5 and len(server.adapters) <= 2 for server in servers)
    trained = [row for row in rows("run", "episodes.jsonl") if row["split"] == "train"]
    assert len({(row["step"], x) for row in trained for x in row["weights"]}) == 4
    assert len({x for row in trained for x in row["weights"]}) == 4
    assert len(list(Path("run/sampler_weights").iterdir())) <= 2
    run_main(script, "--eval", "--run-dir", "run", "--sampler", "builtin", "--sampler-urls")
    assert (
        last_json(capsys.readouterr().out)["episodic_return"]
        == rows("run")[-1]["eval/episodic_return"]
    )


def test_an_adapter_that_goes_on_is_sampled_by_a_server_of_its_base(serve):
    server = serve()
    run_main(grpo, *flags_for(server), "--lora-rank", 2, "--iterations", 1, "--run-dir", "first")
    run_main(grpo, *flags_for(server, model="first/adapter"), "--lora-rank", 2)
    assert_on_policy()


def test_sending_the_weights_counts_as_acting(serve):
    server = serve()
    load = server.load
    server.load = lambda folder: time.sleep(2) or load(folder)
    run_main(grpo, *flags_for(server), "--iterations", 1, "--eval-every", 0)
    assert rows("run")[0]["time/acting"] > 2


def test_a_login_in_the_address_is_sent_and_a_proxy_is_not_used(serve, monkeypatch):
    server, logins, answer = serve(), [], Handler.do_GET

    def noting(handler):
        logins.append(handler.headers["Authorization"])
        answer(handler)

    monkeypatch.setattr(Handler, "do_GET", noting)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    client = vllm.VllmServer(server.url.replace("http://", "me:p%40ss@") + "/v1/", 60, server.model)
    assert client.url == server.url
    assert set(logins) == {f"Basic {base64.b64encode(b'me:p@ss').decode()}"}


def test_a_server_that_ignores_new_weights_stops_the_run(serve):
    server = serve()
    server.load = lambda _: server.network
    with pytest.raises(UserError, match="do not sample from our weights"):
        run_main(grpo, *flags_for(server), "--iterations", 8)
    assert [row["checks/sampler_kl"] > 0.05 for row in rows("run")] == [False, True, True]


@pytest.mark.parametrize("lora", [[], ["--lora-rank", 2]])
@pytest.mark.parametrize("fault", ["restart", "hang"])
def test_a_restarted_or_slow_servers_replies_are_sampled_again(serve, fault, lora):
    server, faults = serve(), [fault]

    def strike():
        if Path("run/metrics.jsonl").exists() and rows("run") and faults and faults.pop():
            with server.lock:
                server.restart()
            time.sleep(8 * (fault == "hang"))

    server.before_reply = strike
    run_main(grpo, *flags_for(server), *lora, "--sampler-timeout", 5)
    assert_on_policy()
    assert [row["charts/episodes"] for row in rows("run")] == [4] * 3
    assert rows("run")[1]["generate/sampler_errors"] >= 1


def test_with_every_server_gone_the_run_is_saved(serve, monkeypatch):
    server, update = serve(), grpo.update

    def last_update(*arguments):
        server.shutdown(), server.server_close()
        return update(*arguments)

    monkeypatch.setattr(grpo, "update", last_update)
    with pytest.raises(UserError, match="No server gave a reply"):
        run_main(grpo, *flags_for(server), "--sampler-timeout", 3)
    assert checkpoint("run")["iteration"] == 1


def test_under_max_lag_sampling_goes_on_and_late_replies_are_not_fresh(serve, monkeypatch):
    server, update, during, batches = serve(), grpo.update, [], []
    server.before_reply = lambda: time.sleep(random.random() * 0.2)

    def slow_update(policy, optimizer, episodes, batch, args):
        before = server.replies
        time.sleep(0.5)
        during.append(server.replies - before), batches.append(batch)
        return update(policy, optimizer, episodes, batch, args)

    monkeypatch.setattr(grpo, "update", slow_update)
    run_main(grpo, *flags_for(server), "--max-lag", 2, "--iterations", 5, "--eval-every", 0)
    assert_on_policy(5)
    gaps = [(x["old_log_prob"] - x["sampler_log_prob"])[~x["fresh"]].abs().sum() for x in batches]
    assert sum(during) > 0 and sum(gaps) > 0.1


def test_a_wrong_server_is_refused_at_the_start(serve, tiny):
    import tiny_models

    ours, other = tiny("qwen2"), tiny_models.save("qwen2", "other", seed=5)
    sharper = load_network([other], False, torch.float32)  # random models are all nearly uniform
    sharper.model.norm.weight.data *= 30
    sharper.save_pretrained(other)
    for options, more, message in [
        ({"model": other}, [], "serves other, not --model"),
        ({"model": other, "name": ours}, ["--lora-rank", 2], "has another model"),
        ({"processed": False}, [], "--logprobs-mode processed_logprobs"),
        ({"dev_mode": False}, [], "VLLM_SERVER_DEV_MODE=1"),
        ({}, ["--sampler", "builtin"], "goes with --sampler vllm"),
        ({}, ["--sampler-urls"], "needs --sampler-urls"),
        ({}, ["--sampler-urls", "127.0.0.1:no-port"], "is no vLLM server"),
    ]:
        with pytest.raises(UserError, match=message):
            run_main(grpo, *flags_for(serve(**options), model=ours), *more)


def test_ranks_with_servers_and_sharded_checkpoints(serve):
    from transformers import AutoModelForCausalLM

    flags = [
        *flags_for(serve()),
        "--device",
        "cpu",
        "--shard-checkpoints",
        "True",
        "--kl-coef",
        0.1,
    ]
    torchrun("algos/grpo_llm.py", *flags, "--iterations", 2, "--checkpoint-every", 1)
    (shards,) = Path("run").glob("shards-*")
    saved = checkpoint("run")["state"]["policy"]["weights"]
    assert len(list(shards.glob("*.distcp"))) == 2 and not any(map(torch.is_tensor, saved.values()))
    torchrun(
        "algos/grpo_llm.py", "--resume", "--run-dir", "run", "--iterations", 3, "--device", "cpu"
    )
    assert_on_policy()

    written = AutoModelForCausalLM.from_pretrained("run/model")
    _, _, policy = load_language(grpo, flags[1])
    grpo.load_trained(grpo.Args(run_dir="run"), policy=policy)
    assert_close(policy.backbone, dict(written.named_parameters()), atol=0, rtol=0)

    def assert_refused():
        with pytest.raises(UserError, match="missing or damaged"):
            run_main(grpo, "--resume", "--run-dir", "run", "--iterations", 4)
        assert Path("run/model/model.safetensors").read_bytes() == model

    (shards,) = Path("run").glob("shards-*")
    model, shard = Path("run/model/model.safetensors").read_bytes(), shards / "__0_0.distcp"
    whole = shard.read_bytes()
    at = whole.index(policy.backbone["model.embed_tokens.weight"][0].detach().numpy().tobytes())
    shard.write_bytes(whole[:at] + bytes(8) + whole[at + 8 :])
    assert_refused()
    shard.unlink()
    assert_refused()
    shard.write_bytes(whole)
    (shards / ".metadata").write_bytes(b"cos\nmkdir\n(Vran\ntR.")  # calls os.mkdir("ran")
    assert_refused()
    assert not Path("ran").exists()
