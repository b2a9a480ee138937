"""The commands in the agents' manual: each recipe for one update, and the demo."""

import importlib
import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import tyro
from agent_helpers import call, need, own_cache, tiny_encoder, write  # noqa: F401
from helpers import ROOT, rows, run_main
from language_memory import CARD, MODELS, RESERVE, Setup, gigabytes
from PIL import Image

from algos import grpo_llm
from envs import LANGUAGE_TASKS
from envs.agents import alfworld
from shared.errors import UserError
from shared.language import demo

MANUAL = (ROOT / "docs/agents.md").read_text().partition("## Recipes")[2]


def recipes():
    """By agent: the GPUs, script and flags that the manual's shell lines give to torchrun."""
    blocks = re.findall(r"```bash\n(.*?)```", MANUAL, re.DOTALL)
    script = "".join(['torchrun() { echo "$@"; }\n', *blocks])
    for line in subprocess.check_output(["bash", "-c", script], text=True).splitlines():
        gpus, name, flags = re.search(r"--nproc-per-node (\d+) algos/(\w+)\.py(.*)", line).groups()
        yield re.search(r"--env (\w+)", flags)[1], (int(gpus), name, shlex.split(flags))


RECIPES = dict(recipes())
CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
)
AGENTS = [name for name, where in LANGUAGE_TASKS.items() if where.startswith("envs.agents.")]


def write_stand_ins(agent):
    """Two invented problems, under the names and in the formats of the real data set."""
    two = ["oven_1", "oven_2"]
    if agent == "code":
        pairs = [[{"from": "human", "value": x}, {"ground_truth": {"value": "1"}}] for x in two]
        write("orz_math_57k_collected.json", [pairs])
    elif agent in ("search", "retrieve"):
        found = [{"question": x, "answer": "a", "context": [[x, ["Hot."]]]} for x in two]
        write("hotpot_train_v1.1.json", [found])
    elif agent == "vlm_qa":
        Path("oven_images").mkdir()
        for name in two:
            Image.new("RGB", (40, 30)).save(f"oven_images/{name}.jpg")
        write(
            "infoseek_train.jsonl", [{"image_id": x, "question": x, "answer": ["a"]} for x in two]
        )
        write("wikipedia.jsonl", [{"wikipedia_title": "Oven", "wikipedia_content": "Hot."}])
    elif agent == "gui":
        Image.new("RGB", (40, 30)).save(png := io.BytesIO(), "png")
        row = {"image": {"bytes": png.getvalue()}, "gt_action": "click", "gt_bbox": [0.5, 0.5]}
        table = pytest.importorskip("pyarrow").Table.from_pylist(
            [row | {"instruction": x} for x in two]
        )
        importlib.import_module("pyarrow.parquet").write_table(table, "train.parquet")
    elif agent == "webshop":
        write("items_shuffle.json", [[{"asin": x, "name": "oven", "pricing": "$9"} for x in two]])
        write("items_ins_v2.json", [{x: {"attributes": ["hot"]} for x in two}])
        goal = {"instruction": "an oven", "instruction_attributes": ["hot"]}
        write("items_human_ins.json", [{x: [goal] for x in two}])
    elif agent == "alfworld":
        for split, thing in (("train", "Mug"), ("valid_unseen", "Pen")):
            (folder := Path("json_2.1.1", split, "task/trial_1")).mkdir(parents=True)
            write(folder / "game.tw-pddl", [alfworld.generated_game(thing, "Desk", "Sofa")])


def with_long_context(model):
    """The tiny models read a byte a token, and an agent's prompt has more than 512."""
    config = Path(shutil.copytree(model, "model"), "config.json")
    config.write_text(config.read_text().replace('embeddings": 512', 'embeddings": 8192'))
    template = Path("model/chat_template.jinja")
    template.write_text(
        "{{ tools | tojson if tools }}"
        + template.read_text().replace("{% if m.content is", CALLS + "{% if m.content is")
    )
    return "model"


@pytest.mark.parametrize("agent", AGENTS)
def test_a_recipe_fits_its_gpus(agent):
    gpus, script, flags = RECIPES[agent]
    args = tyro.cli(importlib.import_module(f"algos.{script}").Args, args=flags)
    sizes = args.max_context, args.sample_batch_size, args.micro_batch_tokens
    shape = MODELS[args.model.partition("/")[2].removesuffix("-Instruct")]
    assert args.activation_checkpointing
    assert sum(gigabytes(shape, Setup(gpus, *sizes, args.kl_coef > 0))) < CARD - RESERVE
    assert sum(gigabytes(shape, Setup(1, *sizes))) > 70  # the calculation can refuse


@pytest.mark.parametrize("agent", AGENTS)
def test_a_recipe_makes_an_update(agent, tiny):
    need(agent if agent != "gui" else "retrieve")  # with --data, gui needs no browser
    write_stand_ins(agent)
    _, script, flags = RECIPES[agent]
    if agent in ("retrieve", "vlm_qa"):
        flags = [*flags, "--env-kwargs"] if "--env-kwargs" not in flags else list(flags)
        flags.insert(flags.index("--env-kwargs") + 1, f"encoder={tiny_encoder('e5', ['Hot'])}")
    model = with_long_context(tiny("qwen2_5_vl" if "-VL-" in " ".join(flags) else "qwen2"))
    small = ["--model", model, "--iterations", 1, "--prompts", 1, "--group-size", 2]
    small += ["--num-minibatches", 1]
    small += ["--max-turns", 2, "--max-new-tokens", 4, "--eval-episodes", 1, "--run-dir", "run"]
    if agent in ("code", "scienceworld", "alfworld", "miniwob"):
        small += ["--env-workers", 1, "--eval-every", 0]  # these are slow to start again
    run_main(importlib.import_module(f"algos.{script}"), *flags, *small)
    (row,) = rows("run")
    assert row["charts/episodes"] == 2
    assert row["checks/ratio_error"] < 1e-3 and "charts/success_rate" in row
    assert row["losses/grad_norm"] > 0 or agent == "miniwob"  # no reward, and it has no bonus


@pytest.fixture
def my_agent():
    page = (ROOT / "docs/agent_environments.md").read_text()
    Path("my_agent.py").write_text(re.search(r"# my_agent.py\n(.*?)```", page, re.DOTALL)[1])
    return "my_agent:Safe"


def test_a_person_plays_the_manuals_own_agent(my_agent, monkeypatch, capsys):
    turns = [call("turn_dial", number=n) for n in (21, 1, 13)]  # seed 0 draws 13
    for count, ending in [(3, "1, success: True, turns: 3, ended by: terminated"), (2, "input")]:
        monkeypatch.setattr("sys.stdin", io.StringIO("\n.\n".join(turns[:count])))
        demo.main(["--env", my_agent, "--human", "--model", "never loaded"])
        out = capsys.readouterr().out
        assert "The dial goes from" in out and "Too low." in out and out.endswith(f"{ending}\n")


def test_the_demo_shows_images_and_info_and_keeps_text_text(tmp_path, monkeypatch, capsys):
    Image.new("RGB", (9, 7)).save("a.png")
    row = {"image": "a.png", "instruction": "\x1b[2J", "gt_action": "click", "gt_bbox": [4, 4]}
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("sys.stdin", io.StringIO(call("click", x=4, y=4)))
    demo.main(["--env", "gui", "--data", write("rows.jsonl", [row]), "--human"])
    out = capsys.readouterr().out
    assert "code: pyautogui.click(4, 4)" in out and "Task: \\x1b[2J" in out
    assert Image.open(re.search(r"image is in (.*)\)", out)[1]).size == (9, 7)


def test_the_demo_streams_what_a_trained_run_would_say(my_agent, tiny, monkeypatch, capsys):
    model = with_long_context(tiny("qwen2"))
    task = ["--env", my_agent, "--model", model, "--max-turns", "2", "--prefill", "So"]
    task += ["--max-new-tokens", "6"]
    sizes = ["--iterations", 1, "--prompts", 1, "--eval-every", 0, "--run-dir", "run"]
    run_main(grpo_llm, *task, *sizes, "--entropy-coef", 1, "--lr", 0.05)
    capsys.readouterr()

    def played(*flags):
        demo.main(list(flags))
        return capsys.readouterr().out.partition("--- system ---")[2]

    trained = played("--run-dir", "run")
    assert trained == played(*task, "--model", "run/model") != played(*task)
    assert trained.count("--- assistant ---\nSo") == 2 and trained.endswith("by: max_turns\n")
    assert played(*task, "--temperature", "1") == played(*task, "--temperature", "1")

    pieces = []
    monkeypatch.setattr(demo, "say", lambda text, end="\n": pieces.append(text) if not end else 0)
    played(*task)
    assert len([piece for piece in pieces if piece and "assistant" not in piece]) > 2


@pytest.mark.parametrize("how", [[], ["--human"]])
def test_the_demo_shows_an_environments_exception_in_full(tiny, how):
    with pytest.raises(Exception, match="booking site is down") as raised:
        demo.main(["--env", "failing_tasks:Booking", "--model", tiny("qwen2"), *how])
    last = raised.traceback[-1]
    assert (last.path.name, last.name) == ("failing_tasks.py", "reset")
    assert not isinstance(raised.value, UserError)  # which would be shown without its frames


def test_the_demo_keeps_a_heavy_environment_in_its_own_process(tiny, capsys):
    demo.main(["--env", "failing_tasks:Browser", "--model", tiny("qwen2"), "--split", "train"])
    pid, child, _ = map(int, Path("pids").read_text().split())
    os.kill(child, signal.SIGKILL)
    assert pid == os.getpid() and Path(f"closed-{pid}").exists()
    assert "turns: 2" in capsys.readouterr().out


def test_the_demo_names_a_mistake():
    Path("control").mkdir()
    Path("control/config.json").write_text(json.dumps({"run_id": "a"}))
    cases = {"": "with --env", "--env serch": "Did you mean search", "--run-dir x": "holds no run"}
    for flags, said in (cases | {"--run-dir control": "no language run"}).items():
        with pytest.raises(UserError, match=said):
            demo.main(flags.split())
