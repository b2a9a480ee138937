"""`--sampler vllm`, against a mock of the server."""

import base64
import random
import time
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, free_port, last_json, load_language, rows, run_main
from mock_vllm import Handler, MockVllm
from test_distributed import torchrun
from torch.testing import assert_close

from algos import grpo_llm as grpo
from algos import ppo_llm, reinforce_pp_llm
from shared.errors import UserError
from shared.language import vllm
from shared.language.loading import load_network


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
