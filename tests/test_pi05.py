"""pi0.5's plumbing and both scripts, on a tiny random model of the real architecture."""

import inspect
import json
import shutil
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import plugrl_client
import pytest
import torch
import transformers as hf
from helpers import background, checkpoint, free_port, last_json, rows, run_main
from pi05_clone import WORDS, tiny_network, tiny_processor
from safetensors.torch import save_file
from torch import tensor
from torch.distributions import Normal
from torch.testing import assert_close

from algos import dppo, dppo_pi05, fpo_pi05, ppo_mujoco
from envs import client
from shared.buffers import minibatches
from shared.errors import UserError
from shared.pi05 import model as files
from shared.pi05.model import Backbone, Expert, Processor, model_inputs, pixel_values
from shared.pi05.robots import Pi05, Robots

CPU = torch.device("cpu")
both = pytest.mark.parametrize("script", [fpo_pi05, dppo_pi05])
SIZES = {"num_envs": 3, "num_steps": 4, "minibatch_size": 6, "replan": 3, "denoise_steps": 5}
SIZES |= {"micro_batch_size": 4, "hidden_size": 8, "epochs": 2, "threads": 1}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("pi05") / "model"
    files.save_model(tiny_network(16), tiny_processor(), folder)
    return str(folder)


def observations():
    """Two cameras, and prompts of unequal length."""
    texts = ["touch the red dot", "dot", "the blue dot"]
    tokens = tiny_processor().tokens(texts, np.random.default_rng(0).uniform(-1, 1, (3, 2)))
    a, b = torch.randint(256, (2, 3, 32, 32, 3), dtype=torch.uint8)
    return {"tokens": tokens, "images/a": a, "images/b": b}


def dots(env="Dots", **settings):
    port = free_port()
    background(client.main, client.Args(env, port=port, num_envs=3, wait=1, **settings))
    return port


def collect(script, model, port=None, **settings):
    args = script.Args(
        model=model, port=port or dots(env_kwargs={"time_limit": 5}), **SIZES | settings
    )
    loaded = Pi05(args, CPU)
    with Robots(args, loaded) as envs:
        agent = script.Agent(loaded, envs.action_size, args)
        return (
            args,
            agent,
            script.add_advantages(agent, script.rollout(agent, envs, args, CPU), args),
        )


def train(script, model, *more, env="Dots"):
    sizes = [x for name, value in SIZES.items() for x in (f"--{name.replace('_', '-')}", value)]
    flags = ["--model", model, "--total-steps", 36 * 2, "--run-dir", "run", "--port"]
    flags.append(dots(env) if env else 0)
    run_main(script, *sizes, *flags, *more)


def test_cached_velocities_and_gradients_are_the_models_own(model):
    network, obs = files.load_network(model), observations()
    prefix, expert = Backbone(network, torch.float32, 8)(obs), Expert(network)
    x, t = torch.randn(3, 5, 4, 4), torch.rand(3, 5)
    inputs = model_inputs(network.config, obs, trim=False)
    plain = torch.stack(
        [network(**inputs, noise=x[:, m], timestep=t[:, m]).logits for m in range(5)], 1
    )
    expected = torch.autograd.grad(plain.square().sum(), list(expert.parameters()))
    for _ in range(2):  # a cache that was appended to would fail the second time
        velocity = expert(prefix, x, t)
        assert_close(velocity, plain, atol=1e-4, rtol=1e-4)
        ours = torch.autograd.grad(velocity.square().sum(), list(expert.parameters()))
        assert_close(ours, expected, atol=1e-3, rtol=1e-3)
    assert all(gradient.any() for gradient in expected)
    trained = {id(p) for p in network.parameters() if p.requires_grad}
    assert trained == {id(p) for p in expert.parameters()}


@both
def test_acting_is_the_models_own_sampling(model, script):
    args = script.Args(model=model, **SIZES)
    loaded, obs, network = Pi05(args, CPU), observations(), files.load_network(model)
    agent, inputs = script.Agent(loaded, 2, args), model_inputs(network.config, obs)
    expected = network.sample_actions(**inputs, noise=torch.zeros(3, 4, 4), num_steps=5)
    assert_close(agent.act(loaded.backbone(obs), greedy=True), expected, atol=1e-4, rtol=0)
    for name in obs:  # or a model that ignores its observation would pass all of this
        other = agent.act(loaded.backbone(obs | {name: obs[name].roll(1, 0)}), greedy=True)
        assert not other.allclose(expected, atol=1e-3)


def test_prompts_are_those_of_transformers_processor():
    ours, texts = tiny_processor(), [" touch_the red\ndot", "dot"]
    states = np.array([[-1.5, 0.0], [0.999, 7.0]], np.float32)
    assert ours.prompt(texts[0], states[0]) == "Task: touch the red dot, State: -1 128;\nAction: "
    pictures = hf.SiglipImageProcessorPil(size={"height": 32, "width": 32}, image_seq_length=16)
    ours.state_width = 4
    assert "State: -1 128 128 128;" in ours.prompt(texts[0], states[0])
    ours.state_width = 0
    theirs = hf.PI05Processor(pictures, tiny_processor().tokenizer, **ours.state.statistics)
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    expected = theirs([[image] for image in images], texts, state=states)
    obs = {"tokens": ours.tokens(texts, states), "images/a": tensor(images)}
    for name, values in model_inputs(tiny_network(16).config, obs).items():
        assert_close(values, expected[name][:, : values.shape[1]])


def test_an_instruction_stays_text_and_has_a_limit():
    processor, state = tiny_processor(), np.zeros((1, 2))
    assert (processor.tokens(["a<bos>b"], state) == WORDS.index("<bos>")).sum() == 1
    with pytest.raises(UserError, match="over 200 tokens"):
        processor.tokens(["dot " * 200], state)


def test_a_wide_picture_is_centred_on_black():
    pixels = pixel_values(torch.full((1, 4, 8, 3), 255, dtype=torch.uint8), 4)
    assert pixels[0, 0].tolist() == [[-1] * 4, [1] * 4, [1] * 4, [-1] * 4]


def test_both_kinds_of_statistics():
    statistics = {"state_q01": [0, 2], "state_q99": [4, 2], "actions_mean": [1], "actions_std": [3]}
    processor = Processor(None, statistics)
    assert processor.state.apply(np.array([3, 2])).tolist() == [0.5, 0]
    assert processor.actions.undo(np.array([2])).tolist() == [7]
    for wrong in (
        {"state_q99": None},
        {"state_q99": [1]},
        {"actions_std": [-1]},
        {"state_q01": "a"},
        {"state_q01": [[0], [2]], "state_q99": [[4], [2]]},
        {"actions_std": [None]},
    ):
        with pytest.raises(UserError):
            Processor(None, statistics | wrong)


def as_lerobot(model, monkeypatch, edit=lambda weights: None):
    """The tiny model under the file and weight names of lerobot 0.6.1's source."""
    network, weights = files.load_network(model), {}
    both_halves = "model.paligemma_with_expert."
    names = {"model.vlm.language_model.embed_tokens.": f"{both_halves}paligemma.lm_head."}
    names |= {"model.vlm.vision_tower.": f"{both_halves}paligemma.model.vision_tower.vision_model."}
    names |= {"model.vlm.": f"{both_halves}paligemma.model."}
    names |= {"model.dit.": f"{both_halves}gemma_expert.model.", "embed_action_time.": "model."}
    names |= {"": "model."}
    for name, values in network.state_dict().items():
        ours = next(start for start in names if name.startswith(start))
        weights[names[ours] + name.removeprefix(ours)] = values.bfloat16()
    weights[f"{both_halves}gemma_expert.lm_head.weight"] = torch.zeros(len(WORDS), 16)
    edit(weights)
    Path("theirs").mkdir()
    save_file(weights, "theirs/model.safetensors")
    Path("theirs/config.json").write_text(json.dumps({"type": "pi05", "chunk_size": 4}))
    assert files.read_config("theirs").chunk_size == 4
    monkeypatch.setattr(files, "read_config", lambda _: network.config)  # lerobot has no tiny size

    stats = {"mean": 1, "std": 2, "q01": 3, "q99": 4}
    keys = ("observation.state", "action")
    tensors = {
        f"{key}.{name}": torch.full((2,), x * 1.0) for key in keys for name, x in stats.items()
    }
    save_file(tensors, "theirs/stats.safetensors")
    step = {"registry_name": "normalizer_processor", "state_file": "stats.safetensors"}
    step["config"] = {"norm_map": {"STATE": "MEAN_STD", "ACTION": "QUANTILES"}}
    steps = [{"registry_name": "device_processor"}, step]
    Path("theirs/policy_preprocessor.json").write_text(json.dumps({"steps": steps}))
    return network


def test_a_lerobot_checkpoint_loads_and_is_saved_for_from_pretrained(model, monkeypatch):
    expected = {
        k: x.bfloat16().float() for k, x in as_lerobot(model, monkeypatch).state_dict().items()
    }
    loaded = Pi05(fpo_pi05.Args(model="theirs", tokenizer=model, replan=3), CPU)
    loaded.save_pretrained(Path("ours"))
    assert_close(hf.PI05ForConditionalGeneration.from_pretrained("ours").state_dict(), expected)
    assert json.loads(Path("ours/processor_config.json").read_text()) == {
        "state_mean": [1, 1],
        "state_std": [2, 2],
        "actions_q01": [3, 3],
        "actions_q99": [4, 4],
    }


@pytest.mark.parametrize(
    ("fault", "edit"),
    [
        ("missing", lambda weights: weights.pop("model.time_mlp_in.bias")),
        ("unexpected", lambda weights: weights.update({"model.state_proj.bias": torch.zeros(1)})),
        ("mismatched", lambda weights: weights.update({"model.time_mlp_in.bias": torch.zeros(1)})),
    ],
)
def test_loading_is_strict(model, monkeypatch, fault, edit):
    as_lerobot(model, monkeypatch, edit)
    with pytest.raises(UserError, match=f"1 {fault} weights"):
        files.load_network("theirs")


def test_a_trained_embedding_wins_over_the_stale_lm_head(model, monkeypatch):
    name = "model.paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
    trained = torch.randn(len(WORDS), 16).bfloat16()
    as_lerobot(model, monkeypatch, lambda weights: weights.update({name: trained}))
    Pi05(fpo_pi05.Args(model="theirs", tokenizer=model, replan=3), CPU).save_pretrained(
        Path("ours")
    )
    for network in (
        files.load_network("theirs"),
        hf.PI05ForConditionalGeneration.from_pretrained("ours"),
    ):
        assert network.get_input_embeddings().weight.equal(trained.float())


def lerobot_config(steps=(), **settings):
    """What lerobot 0.7.1 writes, less some more settings of its optimiser."""
    usual = {"type": "pi05", "n_obs_steps": 1, "device": "cuda", "dtype": "bfloat16"}
    usual |= {"use_amp": False, "use_peft": False, "push_to_hub": True, "repo_id": "a/b"}
    usual |= {"paligemma_variant": "gemma_2b", "chunk_size": 50, "n_action_steps": 10}
    usual |= {"use_visual_memory": False, "memory_frames": 6, "max_state_dim": 32}
    usual |= {"relative_exclude_joints": ["gripper"], "rtc_config": None, "empty_cameras": 1}
    usual |= {"image_resolution": [224, 224], "tokenizer_max_length": 200, "optimizer_lr": 1e-5}
    Path("config.json").write_text(json.dumps(usual | settings))
    off = {"registry_name": "relative_actions_processor", "config": {"enabled": False}}
    prompt = {"registry_name": "pi05_prepare_state_tokenizer_processor_step", "config": {}}
    Path("policy_preprocessor.json").write_text(json.dumps({"steps": [off, prompt, *steps]}))
    return files.read_config(".")


@pytest.mark.parametrize(
    "setting",
    [
        {"use_visual_memory": True},
        {"use_proprioceptive_memory": True},
        {"use_relative_actions": True},
        {"use_peft": True},
        {"n_obs_steps": 2},
        {"image_resolution": [448, 448]},
        {"tokenizer_max_length": 48},
        {"a_later_option": 3},
    ],
)
def test_a_lerobot_setting_that_would_change_the_policy_is_refused(setting):
    assert lerobot_config(a_later_option=False).chunk_size == 50
    with pytest.raises(UserError, match=next(iter(setting))):
        lerobot_config(**setting)


def test_a_lerobot_step_that_would_change_the_policy_is_refused():
    with pytest.raises(UserError, match="joint_affine_processor"):
        lerobot_config([{"registry_name": "joint_affine_processor"}])
    scaled = {"norm_map": {"VISUAL": "MEAN_STD"}}
    with pytest.raises(UserError, match="pictures by MEAN_STD"):
        lerobot_config([{"registry_name": "normalizer_processor", "config": scaled}])


def test_cameras_go_in_the_models_order_which_is_saved_with_it(model):
    features = dict.fromkeys(["observation.images.wrist", "observation.images.base"])
    renaming = {"rename_map": {"observation.images.top": "observation.images.base"}}
    steps = [{"registry_name": "rename_observations_processor", "config": renaming}]
    names = lerobot_config(steps, input_features=features).cameras
    config = Path(shutil.copytree(model, "named"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"cameras": names}))
    Pi05(fpo_pi05.Args(model="named", replan=3), CPU).save_pretrained(Path("saved"))
    seen = dict.fromkeys(["images/top", "images/wrist"], np.zeros((1, 4, 4, 3)))
    robots = SimpleNamespace(model=Pi05(fpo_pi05.Args(model="saved", replan=3), CPU))
    robots.remote = SimpleNamespace(discrete=False, obs_size=2, action_size=2, seen=seen, name="")
    assert Robots.check(robots, []) == ["images/wrist", "images/top"]


def test_in_bf16_the_vision_tower_and_the_norms_stay_float32(model):
    backbone = Backbone(files.load_network(model), torch.bfloat16, 2)
    narrow = {n for n, x in backbone.model.named_parameters() if x.dtype != torch.float32}
    assert narrow and all(".language_model." in name and "norm" not in name for name in narrow)
    obs = observations()
    exact = Backbone(files.load_network(model), torch.float32, 2)(obs)
    assert_close(backbone(obs).features, exact.features, atol=0.05, rtol=0)


def test_damaged_weights_are_found(model):
    with Path(shutil.copytree(model, "damaged"), "model.safetensors").open("r+b") as file:
        file.seek(-4096, 2), file.write(bytes(4096))
    with pytest.raises(UserError, match="missing or damaged"):
        Pi05(fpo_pi05.Args(model="damaged", replan=3), CPU)


def test_a_damaged_normaliser_is_named(model, monkeypatch):
    as_lerobot(model, monkeypatch)
    Path("theirs/stats.safetensors").write_text("a pointer to a large file")
    with pytest.raises(UserError, match="Cannot read the normaliser"):
        files.load_processor("theirs", model, None)


def test_the_defaults_are_the_recipe_and_the_siblings_agree():
    args = fpo_pi05.Args()
    assert args.num_envs * args.num_steps // args.minibatch_size == 8 and args.epochs == 10
    for name in ("gae", "clipped_policy_loss"):
        sources = {inspect.getsource(getattr(x, name)) for x in (ppo_mujoco, fpo_pi05, dppo_pi05)}
        assert len(sources) == 1
    for name in ("add_advantages", "make_optimizer", "set_rates", "update", "main"):
        assert len({inspect.getsource(getattr(x, name)) for x in (fpo_pi05, dppo_pi05)}) == 1
    ours, theirs = ([field.name for field in fields(x.Args)] for x in (fpo_pi05, dppo_pi05))
    assert [name.replace("noise_draws", "noise_level") for name in ours] == theirs


def test_the_flow_loss_by_hand():
    agent = type("Still", (), {"action_size": 2, "actor": staticmethod(lambda _, x, t: 0 * x)})
    action = tensor([[[0.5, 3, 99], [1, 0, 99], [99, 99, 99], [99, 99, 99]]])
    batch = {"action": action, "noise": torch.zeros(1, 1, 4, 3), "time": torch.rand(1, 1)}
    loss = fpo_pi05.flow_loss(agent, None, batch | {"executed": tensor([[True, True, False]])})
    assert loss.tolist() == [[(0.25 + 5) / 2 + 1 / 2]]


def test_the_denoising_steps_are_those_of_dppo(model):
    args = dppo_pi05.Args(model=model, **SIZES)
    loaded = Pi05(args, CPU)
    agent, prefix = dppo_pi05.Agent(loaded, 2, args), loaded.backbone(observations())
    x = torch.randn(3, 5, 4, 4)
    _, t, clean_share, x_share, std = dppo.flow_schedule(5, 0.5).float()[:, None, None].unbind(-1)
    clean = x - t * agent.actor(prefix, x, t.flatten().expand(3, 5))
    steps = agent.transition(prefix, x, torch.arange(5))
    assert_close(steps.mean, clean_share * clean + x_share * x, atol=1e-4, rtol=1e-4)
    assert_close(steps.stddev, std.expand_as(x))

    errors = tensor([[1.0, 3, 99], [0, 2, 99], [99, 99, 99]])[None, None]
    log_prob = dppo_pi05.step_log_prob(Normal(0 * errors, 1), errors, tensor([[True, True]]), 2)
    assert log_prob.item() == pytest.approx(-14 / 8 - 0.5 * np.log(2 * np.pi))


@both
def test_padding_and_unexecuted_steps_get_no_gradient(model, script):
    args, agent, batch = collect(script, model)
    assert batch["images/image"].dtype == torch.uint8
    flat, outputs = {name: x.flatten(0, 1) for name, x in batch.items()}, []
    agent.actor.register_forward_hook(lambda _, __, output: outputs.append(output))
    loss = getattr(script, script.__name__[6:].replace("pi05", "loss"))(agent, flat, args)[0]
    touched = torch.autograd.grad(loss, outputs)[0].ne(0).any(1)  # [B, H, D]
    expected = torch.zeros_like(touched)
    expected[:, :3, :2] = flat["executed"][..., None]
    assert touched.equal(expected) and not flat["executed"].all()


@both
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_pieces_change_no_gradient_and_read_each_observation_once(model, script, precision):
    args, agent, batch = collect(script, model, precision=precision)
    (minibatch,), gradients, read = minibatches(batch, 12), [], []
    embedding = agent.backbone.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: read.append(len(inputs[0])))
    for args.micro_batch_size in (12, 5):
        agent.zero_grad()
        record = script.backward(agent, minibatch, args)
        gradients.append([p.grad.clone() for p in agent.parameters()])
        assert max(part["log_ratio"].abs().max() for part in record) < 1e-4
    assert_close(*gradients, atol=1e-5, rtol=1e-3)
    assert read == [12, 5, 5, 2] if precision == "fp32" else set(read) == {4}
    assert {p.dtype for p in agent.parameters()} == {torch.float32}


@pytest.mark.parametrize("fails", [True, False])
def test_the_bootstrap_at_a_time_limit_and_where_a_client_was_lost(model, fails):
    port = free_port()

    def tamper(message, number):  # every episode is cut off at its end, and one link breaks
        if number == 7:
            raise ConnectionAbortedError
        if "terminated" in (data := message["data"]):
            data["terminated"], data["truncated"] = data["truncated"], data["terminated"]

    background(plugrl_client.run, port, image=True, tamper=tamper, first_index=1)
    settings = {"env_kwargs": {"action_size": 2, "state_keys": "a"}, "num_envs": 1, "gamma": 0.5}
    _, agent, batch = collect(
        fpo_pi05, model, port, time_limit_fails=fails, gae_lambda=0, **settings
    )
    assert batch["reward"].flatten().tolist() == [3, 2, 3, 3]
    assert batch["truncated"].flatten().tolist() == [False, True, True, False]
    future = 0.5 * agent.value(batch["next_features"]) * tensor([1, not fails, 1, 1])[:, None]
    assert_close(batch["target"], batch["reward"] + future)
    goes_on = [batch["next_features"][t].equal(batch["features"][t + 1]) for t in range(3)]
    assert goes_on == [True, False, False]
    assert batch["next_features"][1].ne(batch["features"][1]).any()


@both
def test_a_run_trains_the_expert_alone_resumes_and_is_saved(model, script, capsys):
    train(script, model, "--total-steps", 36, "--precision", "bf16")
    original = files.load_network(model).state_dict()
    assert_close(files.load_network("run/model").state_dict(), original, atol=0, rtol=0)  # warm-up
    run_main(script, "--resume", "--run-dir", "run", "--total-steps", 108, "--port", dots())
    assert [row["charts/learning_rate"] for row in rows("run")] == [0, 1e-5, 1e-5]
    assert all(r["checks/ratio_error"] < 1e-4 and r["losses/flow_loss"] > 0 for r in rows("run"))
    saved = hf.PI05ForConditionalGeneration.from_pretrained("run/model").state_dict()
    assert {name for name in saved if saved[name].equal(original[name])} == {
        name for name in saved if ".vlm." in name
    }
    assert not [name for name in checkpoint("run")["state"]["agent"] if "vlm" in name]

    scores = []
    for source in (
        ["--run-dir", "run"],
        ["--model", "run/model", "--replan", 3, "--denoise-steps", 5],
    ):
        port = dots(env_kwargs={"time_limit": 60})
        run_main(
            script, "--eval", *source, "--eval-episodes", 4, "--port", port, "--precision", "fp32"
        )
        out = capsys.readouterr().out
        scores.append(last_json(out[: out.rindex("}") + 1]) | {"step": 0})
    assert scores[0] == scores[1] and scores[0]["episodes"] == 4
    with pytest.raises(UserError, match="its wrappers are"):
        port = dots(env_wrappers=["handover_envs:Mirror"])
        run_main(script, "--eval", "--run-dir", "run", "--port", port)


def test_signs_of_collapse_are_announced(model, capsys):
    train(fpo_pi05, model, "--lr", 0.03, "--total-steps", 108)
    assert "about to collapse" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ("--replan 5 --total-steps 999", None, "more than the model's chunk"),
        ("--env Dots", None, "run it in a client"),
        ("--cameras wrist", "Dots", "Check --cameras"),
        ("--model .", None, "no config.json of a pi0.5"),
        ("--model bare", None, "--normalization"),
        ("--normalization none.json", None, "Cannot read"),
        ("", "Pendulum", "3 state values"),
    ],
)
def test_mistakes_are_named(model, flags, env, message):
    shutil.copytree(model, "bare", ignore=shutil.ignore_patterns("processor_config.json"))
    with pytest.raises(UserError, match=message):
        train(fpo_pi05, model, *flags.split(), env=env)


@both
def test_the_critics_warm_up_takes_no_gradient_through_the_expert(model, script):
    args, agent, batch = collect(script, model)
    optimizer, before = script.make_optimizer(agent), agent.value(batch["features"])
    script.set_rates(optimizer, 0, 10, args)
    scalars = script.warm_up_critic(agent, optimizer, batch, args)
    assert set(optimizer.state) == set(agent.critic.parameters())
    assert not agent.value(batch["features"]).equal(before) and scalars["checks/ratio_error"] < 1e-4
