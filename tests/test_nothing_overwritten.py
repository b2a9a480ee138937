"""What a run wrote, and what a user put beside it, outlives later commands and damage."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny_models
import torch
from helpers import checkpoint, last_json, load_language, rows, run_main, sample
from safetensors.torch import load_file, save_file
from test_distributed import torchrun
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from algos import clone_llm
from algos import grpo_llm as grpo
from algos import ppo_mujoco as ppo
from shared import plot
from shared.config import RunFlags
from shared.errors import UserError
from shared.hardware import fingerprint
from shared.language import report
from shared.language.episodes import stack_episodes
from shared.language.loading import find_weights, load_network
from shared.run import Run

SMALL = ["--env", "toy_tasks:Chatter", "--prompts", 2, "--group-size", 3, "--eval-episodes", 2]
SMALL += ["--lr", 0.01, "--iterations", 2, "--threads", 1]
CONTROL = ["--env", "Pendulum", "--num-envs", 2, "--num-steps", 4, "--minibatch-size", 4]
CONTROL += ["--total-steps", 16, "--env-workers", 1, "--eval-episodes", 1]


@pytest.fixture
def peft():
    return pytest.importorskip("peft", reason="needs the lora extra")


def train(model, folder, *flags):
    run_main(grpo, "--model", model, *SMALL, *flags, "--run-dir", folder)


def extend(folder, iterations=4):
    run_main(grpo, "--resume", "--run-dir", folder, "--iterations", iterations)


def logits(network):
    return network(torch.tensor([[5, 6, 7, 8]])).logits.detach()


def assert_adapter_equals_model(peft, run):
    expected = logits(AutoModelForCausalLM.from_pretrained(f"{run}/model"))
    adapter = os.path.abspath(f"{run}/adapter")
    alone = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    assert_close(logits(alone), expected, atol=1e-4, rtol=0)
    ours = load_language(grpo, f"{run}/adapter")[2].model.network
    assert_close(logits(ours), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("part", "rank"), [("model", 2), ("adapter", 2), ("adapter", 3)])
def test_a_run_built_on_another_outlives_its_extension(tiny, peft, part, rank):
    train(tiny("qwen2"), "a", "--lora-rank", 2)
    train(f"a/{part}", "whole", "--lora-rank", rank, "--iterations", 4)
    train(f"a/{part}", "b", "--lora-rank", rank)
    first = Path("a/model/model.safetensors").read_bytes()
    extend("a")
    assert Path("a/model-step-2/model.safetensors").read_bytes() == first
    assert Path("a/model/model.safetensors").read_bytes() != first
    assert_adapter_equals_model(peft, "b")
    extend("b")
    assert_close(*(load_file(f"{x}/model/model.safetensors") for x in ("b", "whole")))
    assert_adapter_equals_model(peft, "b")


def test_training_goes_on_with_an_adapter_of_the_same_rank(tiny, peft):
    train(tiny("qwen2"), "a", "--lora-rank", 2)
    _, envs, policy = load_language(grpo, "a/adapter", reference=True, lora_rank=2)
    saved = checkpoint("a")["state"]["policy"]["weights"]
    assert_close(policy.state_dict()["weights"], saved, atol=0, rtol=0)
    with envs:  # the KL term ties it to the adapter that it started as, not to the base
        episodes = sample(policy, envs, 1, 2)[0]
    sampled = stack_episodes(episodes, policy.device)["old_log_prob"]
    assert_close(policy.reference_log_probs(episodes), sampled, atol=1e-4, rtol=0)
    train("a/adapter", "b", "--lora-rank", 2)
    config = json.loads(Path("b/adapter/adapter_config.json").read_text())
    assert (config["r"], config["base_model_name_or_path"]) == (2, tiny("qwen2"))


def their_adapter(peft, base, **settings):
    """One that peft alone made, on a base that is published in bf16."""
    AutoModelForCausalLM.from_pretrained(base).bfloat16().save_pretrained(base)
    network = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = peft.get_peft_model(network, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **settings))
    for weight in adapted.parameters():  # by less than bf16 would keep of a merge
        weight.data += 0.01 * torch.randn_like(weight)
    adapted.save_pretrained("theirs")
    return "theirs"


def test_an_adapter_that_holds_whole_layers_keeps_them(peft):
    base = tiny_models.save("mistral", "base")
    adapter = their_adapter(peft, base, target_modules=["q_proj", "embed_tokens"])
    train(adapter, "b", "--lora-rank", 2)
    assert_adapter_equals_model(peft, "b")


def test_in_bf16_the_reference_keeps_the_adapter_unrounded(peft):
    adapter = their_adapter(peft, tiny_models.save("qwen2", "base"), target_modules="all-linear")
    _, _, policy = load_language(grpo, adapter, reference=True, lora_rank=2, precision="bf16")
    reference = dict(policy.reference.network.named_parameters())
    assert_close({name: reference[name] for name in policy.backbone}, policy.backbone)


@pytest.mark.parametrize("rank", [2, 3])
def test_two_ranks_lose_nothing_of_an_adapter_on_a_bf16_base(peft, rank):
    adapter = their_adapter(peft, tiny_models.save("qwen2", "base"), target_modules="all-linear")
    flags = ["--model", adapter, *SMALL, "--lora-rank", rank, "--kl-coef", 0.1, "--lr", 1e-12]
    torchrun("algos/grpo_llm.py", *flags, "--device", "cpu", "--run-dir", "b")
    expected = logits(load_language(grpo, adapter)[2].model.network)
    assert_close(logits(AutoModelForCausalLM.from_pretrained("b/model")), expected)
    assert all(row["losses/reference_kl"] < 1e-9 for row in rows("b"))
    extend("b")
    assert_adapter_equals_model(peft, "b")


@pytest.mark.parametrize("dtype", [torch.float32, "auto"], ids=["one rank", "two ranks"])
def test_the_releases_fingerprint_of_a_merged_adapter_is_recognised(peft, dtype):
    adapter = their_adapter(peft, tiny_models.save("qwen2", "base"), target_modules="all-linear")
    released = fingerprint(load_network(["base", adapter], False, dtype))[:64]
    assert find_weights(adapter, released, False)[0] == ["base", adapter]


def test_a_model_that_a_script_saves_leaves_the_runs_adapter_alone(tiny, peft):
    train(tiny("qwen2"), "a", "--lora-rank", 2)
    trained = Path("a/adapter/adapter_model.safetensors").read_bytes()
    load_language(grpo, tiny("qwen2"), lora_rank=2)[2].save_pretrained(Path("a/best"))
    assert Path("a/best/model.safetensors").exists()
    assert Path("a/adapter/adapter_model.safetensors").read_bytes() == trained


def change_one_weight(folder):
    """The last of a matrix, which a sample of the first few would miss."""
    weights = {name: x.clone() for name, x in load_file(f"{folder}/model.safetensors").items()}
    weights["model.embed_tokens.weight"][-1, -1] += 1
    os.unlink(f"{folder}/model.safetensors")
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("with_note", [True, False])
def test_an_adapter_refuses_another_base(peft, with_note):
    train(tiny_models.save("qwen2", "base"), "a", "--lora-rank", 2)
    change_one_weight("base")
    if not with_note:
        os.unlink("a/adapter/plainrl.json")
    with pytest.raises(UserError, match="no longer holds"):
        load_language(grpo, "a/adapter")


def test_a_base_that_changes_in_training_gives_an_error_and_no_model(peft, monkeypatch):
    update = grpo.update
    monkeypatch.setattr(grpo, "update", lambda *x: change_one_weight("base") or update(*x))
    with pytest.raises(UserError, match="no longer holds"):
        train(tiny_models.save("qwen2", "base"), "a", "--lora-rank", 2)
    assert checkpoint("a")["step"] == 2 and not Path("a/model").exists()
    run_main(grpo, "--resume", "--run-dir", "a", "--model", tiny_models.save("qwen2", "copy"))
    assert_adapter_equals_model(peft, "a")


def test_a_users_files_stay_and_the_model_says_its_step(tiny):
    train(tiny("qwen2"), "run")
    mine = [Path("run/model/README.md"), Path("run/events.out.tfevents.1.mine")]
    for path in mine:
        path.write_text("mine")
    extend("run", 2)
    assert [path.name for path in Path("run").glob("model-*")] == ["model-step-2"]
    extend("run", 3)
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    for folder, step in {"model": 3, "model-step-3": 3, "model-step-2": 2}.items():
        assert json.loads(Path("run", folder, "plainrl.json").read_text())["step"] == step


def assert_replaces_only_its_own(write, name):
    write(name), write(name)
    Path(name).write_text("mine")
    with pytest.raises(UserError, match="exists already"):
        write(name)
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize("name", ["a.pt2", "a.onnx"])
def test_an_export_replaces_only_that_of_its_run(name):
    if name.endswith("onnx"):
        pytest.importorskip("onnxscript", reason="needs the onnx extra")

    def export(path, run="run"):
        run_main(ppo, "--eval", "--run-dir", run, "--export", path)

    run_main(ppo, *CONTROL, "--run-dir", "run")
    run_main(ppo, *CONTROL, "--run-dir", "other")
    export(name, "other")
    with pytest.raises(UserError, match="exists already"):
        export(name)
    os.unlink(name)
    assert_replaces_only_its_own(export, name)


@pytest.mark.parametrize("name", ["a.png", "a.svg", "a.pdf"])
def test_a_plot_replaces_only_a_plot(name):
    pytest.importorskip("matplotlib", reason="needs the plot extra")
    run_main(ppo, *CONTROL, "--run-dir", "run")
    runs, metric = [Path("run")], "losses/entropy"
    assert_replaces_only_its_own(lambda x: plot.main(plot.Args(runs, metric, Path(x))), name)


def test_a_report_replaces_only_a_report(tiny):
    train(tiny("qwen2"), "run", "--save-episodes")
    assert_replaces_only_its_own(lambda name: report.main(Path("run"), Path(name)), "a.html")
    with pytest.raises(UserError, match="exists already"):
        report.main(Path("run"), Path("run/episodes.jsonl"))


def test_a_video_sets_the_users_aside():
    pytest.importorskip("imageio_ffmpeg", reason="needs the video extra")
    run_main(ppo, *CONTROL, "--env", "CartPole", "--run-dir", "run")
    Path("run/video.mp4").write_text("mine")
    for _ in range(2):
        run_main(ppo, "--eval", "--run-dir", "run", "--video")
    assert Path("run/video.earlier.mp4").read_text() == "mine"
    assert len(list(Path("run").glob("video*"))) == 2


def test_a_run_saves_by_time_too(monkeypatch):
    clock, saved = [0.0], []
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    with Run(RunFlags(run_dir="run", checkpoint_every=100), 8) as run:
        for _ in run:
            saved.append(checkpoint("run")["iteration"])
            clock[0] += 50
    assert saved == [0, 0, 0, 3, 3, 3, 6, 6]


@pytest.mark.parametrize("is_torn", [True, False], ids=["torn", "a copy of the checkpoint"])
def test_a_damaged_best_policy_does_not_stop_the_run(is_torn, capsys):
    run_main(ppo, *CONTROL, "--eval-every", 1, "--run-dir", "run")
    content = b"torn" if is_torn else Path("run/checkpoint.pt").read_bytes()
    Path("run/best.pt").write_bytes(content)
    run_main(ppo, "--resume", "--run-dir", "run", "--total-steps", 32)
    run_main(ppo, "--eval", "--best", "--run-dir", "run")
    assert last_json(capsys.readouterr().out)["step"] > 16
    assert Path("run/best.damaged.pt").read_bytes() == content


def test_a_torn_line_of_the_episodes_is_all_that_is_lost(tiny, capsys):
    train(tiny("qwen2"), "run", "--save-episodes", "--eval-every", 0)
    log = Path("run/episodes.jsonl")
    log.write_bytes(log.read_bytes()[:-50])
    shutil.copy(log, "torn.jsonl")
    for _ in range(2):
        run_main(grpo, "--eval", "--run-dir", "run")
    for data, count in (("torn.jsonl", 11), (log, 13)):
        run_main(clone_llm, "--model", tiny("qwen2"), "--data", data, "--iterations", 1)
        said = capsys.readouterr()
        assert f"11 of {count} examples" in said.out and "line 12 is damaged" in said.err
    extend("run", 3)
    splits = [row["split"] for row in rows("run", "episodes.jsonl")]
    assert splits == ["train"] * 11 + ["eval"] * 2 + ["train"] * 6
