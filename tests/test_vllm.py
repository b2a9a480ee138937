"""`--sampler vllm`, against a mock of the server."""

import base64
import itertools
import random
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, free_port, last_json, load_language, rows, run_main
from mock_vllm import Handler, MockVllm, Refusal
from test_distributed import torchrun
from torch.testing import assert_close

from algos import grpo_llm as grpo
from algos import ppo_llm, reinforce_pp_llm
from shared.errors import UserError
from shared.language import vllm
from shared.language.episodes import Episode, Segment
from shared.language.loading import load_network

GENERATE, PAUSE = "/inference/v1/generate", "/pause?mode=wait"
LORA = pytest.mark.parametrize("lora_rank", [None, 2])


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


def policy_on(server, **settings):
    settings = {"sampler": "vllm", "sampler_urls": [server.url], "sampler_timeout": 20} | settings
    return load_language(grpo, settings.pop("model", server.model), **settings)[2]


def replies(sampler, count=4):
    episodes = [Episode() for _ in range(count)]
    for episode in episodes:
        episode.add_segment(Segment([1, 2, 3]))
    return [reply for _, reply in sampler.replies(episodes, 4)]


def refuse(server, where, status, times=10**9):
    left = iter(range(times))

    def before_call(path):
        if path == where and next(left, None) is not None:
            raise Refusal(status, "its own words")

    server.before_call = before_call


def move(policy):
    for weight in policy.parameters():
        weight.data += 0.01


@LORA
def test_a_paused_server_is_waited_for_within_the_timeout(serve, lora_rank):
    server = serve()
    sampler = policy_on(server, lora_rank=lora_rank).sampler(0)
    server.paused, server.calls = True, []
    threading.Timer(0.5, setattr, (server, "paused", False)).start()
    assert len(replies(sampler)) == 4 < len(server.calls)
    server.paused, sampler.timeout = True, 0.5
    with pytest.raises(UserError, match=r"within --sampler-timeout.*503.*is paused"):
        replies(sampler)
    assert set(server.calls) == {GENERATE}
    assert sampler.end_iteration() == {"generate/sampler_errors": 0}


@pytest.mark.parametrize("path", ["/v1/models", PAUSE, GENERATE])
def test_a_server_that_is_busy_at_the_start_is_waited_for(serve, path):
    refuse(server := serve(), path, 503, times=3)
    assert len(replies(policy_on(server).sampler(0))) == 4
    assert server.calls.count("/collective_rpc") == 1


@LORA
@pytest.mark.parametrize("status", [408, 500])
def test_a_server_that_fails_but_keeps_our_weights_is_not_reloaded(serve, status, lora_rank):
    server = serve()
    sampler = policy_on(server, lora_rank=lora_rank).sampler(0)
    refuse(server, GENERATE, status, times=2)
    assert len(replies(sampler)) == 4 and sampler.failures == 2 and server.calls.count(PAUSE) == 1


def test_a_server_that_another_rank_is_reloading_is_left_to_it(serve):
    server = serve()
    sampler = policy_on(server).sampler(0)
    threading.Timer(0.5, setattr, (server, "version", server.version)).start()
    server.version = vllm.LOADING
    assert len(replies(sampler)) == 4 and server.calls.count(PAUSE) == 1


def test_a_request_that_waits_does_not_load_what_another_rank_is_sending(serve):
    server = serve()
    policy, episode = policy_on(server), Episode()
    sampler, leader = policy.sampler(0), vllm.VllmServer(server.url, 20, server.model)
    episode.add_segment(Segment([1, 2, 3]))
    server.paused = True
    assert not list(sampler.next_replies([episode], 4))

    def send_from_rank_0(_):
        time.sleep(0.5)
        leader.load_latest(sampler.history)

    sampler.send = send_from_rank_0
    move(policy)
    ((_, reply),) = policy.sampler(0).replies([episode], 4)
    assert not reply.stale and server.calls.count(PAUSE) == 2


def test_a_server_that_restarts_during_an_update_gets_the_new_adapter(serve):
    server = serve()
    policy = policy_on(server, lora_rank=2)
    policy.sampler(0), server.restart(), move(policy)
    assert {reply.weights for reply in replies(policy.sampler(0))} == set(server.adapters)
    assert server.calls.count(PAUSE) == 2


@LORA
@pytest.mark.parametrize("status", [400, 401, 404, 422])
def test_a_permanent_refusal_stops_at_once_with_the_servers_words(serve, status, lora_rank):
    server = serve()
    policy = policy_on(server, lora_rank=lora_rank)
    sampler, server.calls = policy.sampler(0), []
    refuse(server, GENERATE, status)
    with pytest.raises(UserError, match=f"answered {status}.*its own words"):
        replies(sampler, 1)
    assert server.calls == [GENERATE]
    refuse(server, "/v1/load_lora_adapter" if lora_rank else "/collective_rpc", status)
    move(policy)
    with pytest.raises(UserError, match=f"cannot load.*answered {status}.*its own words"):
        policy.sampler(0)
    assert not server.paused


def test_a_refused_run_is_saved(serve, monkeypatch):
    server, update = serve(), grpo.update
    monkeypatch.setattr(grpo, "update", lambda *a: refuse(server, GENERATE, 400) or update(*a))
    with pytest.raises(UserError, match="its own words"):
        run_main(grpo, *flags_for(server))
    assert checkpoint("run")["iteration"] == 1


def test_a_reply_that_cannot_be_right_is_refused(serve):
    server = serve("qwen2_5_vl")
    sampler = policy_on(server).sampler(0)
    size, stop = sampler.model.config.vocab_size, min(sampler.chat.stop_ids)

    def answer(tokens, log_probs):
        content = log_probs and {"content": [{"logprob": x} for x in log_probs]}
        server.alter = lambda choice: choice.update(token_ids=tokens, logprobs=content)
        return replies(sampler, 1)[0]

    assert answer([0, stop], [-80.0, 0]).stop == "stop"
    cases = [
        ([5] * 5, [-1.0] * 5, "5 tokens, where at most 4"),
        ([5, 5], [-1.0] * 2, "only 2 of 4 tokens"),
        ([5, stop], [-1.0], "2 tokens but 1 log-probabilities"),
        ([5, stop], None, "2 tokens but 0 log-probabilities"),
        ([stop, 5, stop], [-1.0] * 3, "after a stop token"),
        ([sampler.model.placeholders[0], stop], [-1.0] * 2, "placeholder"),
    ]
    for token in (size, 2**70, -1, 1.5, "5", None, True, [5]):
        cases.append(([token, stop], [-1.0] * 2, f"outside the model's vocabulary of {size}"))
    for log_prob in (-9999.0, None, torch.nan, -torch.inf, torch.inf, 0.5, "-1", False):
        cases.append(([5, stop], [-1.0, log_prob], f"the log-probability {log_prob!r},"))
    for tokens, log_probs, message in cases:
        with pytest.raises(UserError, match=f"{server.url} gave a reply with .*{message}"):
            answer(tokens, log_probs)
    with pytest.raises(UserError, match="the log-probability False"):  # the trial's reply too
        policy_on(server).sampler(0)


def test_an_adapter_is_not_put_on_another_folder_of_the_same_name(serve, tiny):
    ours, other = (Path(shutil.copytree(tiny("qwen2"), f"{x}/model")).resolve() for x in "ab")
    tuned = load_network([str(other)], False, torch.float32)
    tuned.model.norm.weight.data *= 1.02  # too little for the trial reply to show
    tuned.save_pretrained(other)
    for options in ({}, {"name": "model"}, {"name": "a/model"}):
        server = serve(model=str(other), **options)
        with pytest.raises(UserError, match=f"not --model {ours}.\n.*--served-model-name {ours}"):
            policy_on(server, model="a/model", lora_rank=2).sampler(0)
    policy_on(server, model="a/model").sampler(0)  # whole weights replace the other's
    assert_close(server.network.model.norm.weight * 1.02, tuned.model.norm.weight)
    Path("link").symlink_to(ours)
    for options in ({"model": str(Path("link").absolute())}, {"name": str(ours)}):
        policy_on(serve(**options), model="a/model", lora_rank=2).sampler(0)


def test_ranks_wait_while_one_of_them_sends_the_weights(serve):
    server = serve()
    load = server.load
    server.load = lambda folder: time.sleep(1.5) or load(folder)
    numbers = itertools.count(1)

    def arrive_in_a_pause():
        deadline = time.monotonic() + 5 * (next(numbers) % 9 == 0)
        while not server.paused and time.monotonic() < deadline:
            time.sleep(0.02)

    server.before_reply = arrive_in_a_pause
    flags = ["--device", "cpu", "--max-lag", 2, "--eval-every", 0, "--prompts", 4]
    torchrun("algos/grpo_llm.py", *flags_for(server), *flags)
    assert [row["generate/sampler_errors"] for row in rows("run")] == [0] * 3
    assert server.calls.count("/collective_rpc") == 3 and server.while_paused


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
