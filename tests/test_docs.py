"""The manual's links, commands and examples."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tyro
from helpers import ENVIRON, ROOT, rows, run_main

from algos import grpo_llm, ppo_mujoco
from shared import buffers, make_envs
from shared.formats import demo_files
from shared.language import examples, loading
from shared.remote import wire
from shared.storage import files
from shared.text_envs import final_answer, messages, rewards, tables, tasks, tools

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_links_lead_somewhere():
    links = [(p, link) for p in PAGES for link in re.findall(r"\]\(([^):#]+)[)#]", p.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_links_to_sections_find_their_heading():
    links = [
        (p, *link) for p in PAGES for link in re.findall(r"\]\(([\w/.]*)#(.+?)\)", p.read_text())
    ]
    assert links
    for page, name, anchor in links:
        if name.endswith(".html"):
            assert f'id="{anchor}"' in (page.parent / name).read_text()
            continue
        headings = re.findall(r"^#+ (.+)", (page.parent / (name or page)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_manual_is_within_its_limit_and_the_readme_reaches_every_page():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 28_000
    assert [x.name for x in PAGES[1:] if f"](docs/{x.name})" not in PAGES[0].read_text()] == []


def test_the_first_page_leads_to_a_plot_of_two_scripts():
    pytest.importorskip("matplotlib", reason="needs the plot extra")
    page = (ROOT / "docs/start.md").read_text()
    for folder in ("algos", "shared", "envs"):
        shutil.copytree(ROOT / folder, folder)
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if kind == "diff":
            old, new = (line[1:] for line in block.splitlines())
            script = Path("no_clip.py").read_text()
            assert script.count(old) == 1
            Path("no_clip.py").write_text(script.replace(old, new))
            continue
        for line in re.findall(r"(?m)^(?:python|cp) .*", block):
            line = line.replace("python", sys.executable, 1)
            line += " --total-steps 4096" * ("--env Hopper" in line)
            done = subprocess.run(shlex.split(line), capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
    assert Path("first.png").exists() and "no_clip" in done.stdout and "ppo_mujoco" in done.stdout
    plain, changed = (rows(f"runs/first/{name}")[0] for name in ("ppo", "no_clip"))
    assert changed["losses/approx_kl"] > plain["losses/approx_kl"]


def test_every_command_parses():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    commands = re.findall(r"(?:python|torchrun(?: +--\S+ \S+)+) algos/(\w+)\.py([^`\n]*)", text)
    assert len(commands) > 10
    for script, flags in commands:
        tyro.cli(
            importlib.import_module(f"algos.{script}").Args, args=shlex.split(flags, comments=True)
        )


def test_torchrun_is_given_only_flags_that_the_oldest_torch_has():
    assert '"torch>=2.11,' in (ROOT / "pyproject.toml").read_text()
    in_2_11 = {"--rdzv-backend", "--rdzv-conf", "--nproc-per-node"}  # read in its run.py
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    blocks = [x for x in re.findall(r"```bash\n(.*?)```", text, re.DOTALL) if "torchrun" in x]
    assert blocks and "--shutdown-timeout" not in text
    for block in blocks:
        assert block.startswith("export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=3600")
        for flags in re.findall(r'torchrun (.*?) "?algos/', block):
            assert set(flags.split()[::2]) <= in_2_11


def test_every_client_and_server_command_parses():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    commands = re.findall(r"python -m (envs\.(?:client|serve)) ([^`\n;&]*)", text)
    assert len(commands) > 3
    for module, flags in commands:
        tyro.cli(importlib.import_module(module).Args, args=shlex.split(flags))


@pytest.mark.parametrize(
    "task",
    [
        "--env my_task:Guess --env-kwargs high=5",
        "--data a.jsonl --reward answer my_task:brief my_task:overlong",
    ],
)
def test_the_own_task_examples_train(tiny, task):
    page = "".join((ROOT / f"docs/{x}.md").read_text() for x in ("language_tasks", "rewards"))
    Path("my_task.py").write_text("".join(re.findall(r"# my_task.py\n(.*?)```", page, re.DOTALL)))
    Path("a.jsonl").write_text(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    sizes = ["--iterations", 1, "--prompts", 2, "--eval-episodes", 2, "--run-dir", "run"]
    run_main(grpo_llm, "--model", tiny("qwen2"), *task.split(), *sizes)
    assert rows("run")[0]["charts/episodes"] == 16


def test_the_own_environment_example_learns():
    page = (ROOT / "docs/environments.md").read_text()
    Path("my_envs.py").write_text(re.search(r"# my_envs.py\n(.*?)```", page, re.DOTALL)[1])
    flags = re.search(r"ppo_mujoco.py (--env my_envs.*)", page)[1].split()
    run_main(ppo_mujoco, *flags, "--run-dir", "run")
    assert (
        rows("run")[0]["charts/success_rate"] < 0.3 < 0.7 < rows("run")[-1]["charts/success_rate"]
    )


def apply_example(heading, original, name):
    """Make the copy that a section of modify.md describes, and its check.py."""
    sections = (ROOT / "docs/modify.md").read_text().split("\n## ")
    (page,) = [section for section in sections if section.startswith(heading)]
    script = Path(original.__file__).read_text()
    for diff in re.findall(r"```diff\n(.*?)```", page, re.DOTALL):
        lines = diff.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        assert script.count(old) == 1
        script = script.replace(old, new)
    shutil.copytree(ROOT / "shared", "shared")
    Path(name).write_text(script)
    Path("check.py").write_text(re.search(rf"# test_{name}\n(.*?)```", page, re.DOTALL)[1])
    return page


@pytest.mark.parametrize(("heading", "name"), [("Language", "gspo.py"), ("CISPO", "cispo.py")])
def test_a_language_modification_applies_checks_out_and_learns(tiny, heading, name):
    page = apply_example(heading, grpo_llm, name)
    flags = re.search(rf"python {name} (.*)", page)[1].split()
    flags += ["--model", tiny("qwen2"), "--env", "toy_tasks:FirstTurnCounts", "--lr", "0.01"]
    flags += ["--iterations", "30", "--eval-every", "0", "--threads", "1", "--run-dir", "run"]
    for command in (["check.py"], [name, *flags]):
        done = subprocess.run([sys.executable, *command], capture_output=True, env=ENVIRON)
        assert done.returncode == 0, done.stderr
    first, *_, last = rows("run")
    assert first["charts/episodic_return"] < 0.65 and last["charts/episodic_return"] > 0.9
    assert first["losses/clipfrac"] > 0 and first["checks/ratio_error"] < 1e-4


def test_the_cost_constraint_applies_checks_out_and_binds():
    apply_example("A cost", ppo_mujoco, "ppo_cost.py")
    flags = "--env user_envs:Throttle --info-keys cost --cost-limit 0.25 --price-lr 0.2"
    flags += " --num-steps 4 --minibatch-size 64 --total-steps 25600 --run-dir run"
    for command in (["check.py"], ["ppo_cost.py", *flags.split()]):
        done = subprocess.run([sys.executable, *command], capture_output=True, env=ENVIRON)
        assert done.returncode == 0, done.stderr
    costs = [row["info/cost"] for row in rows("run")[-50:]]
    assert sum(costs) / 50 == pytest.approx(0.25, abs=0.05)  # unconstrained, it would be 1


def test_the_control_modification_applies_checks_out_and_learns():
    apply_example("Control", ppo_mujoco, "ppo_kl.py")
    flags = ["--env", "CartPole", "--total-steps", "30000", "--kl-coef", "1", "--run-dir", "run"]
    for command in (["check.py"], ["ppo_kl.py", *flags], ["-m", "shared.plot", "run"]):
        if command[0] == "-m":
            pytest.importorskip("matplotlib", reason="needs the plot extra")
        done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    first, *_, last = rows("run")
    assert last["charts/episodic_return"] > 3 * first["charts/episodic_return"]
    assert first["losses/max_ratio"] > 1 and "| ppo_kl --env CartPole | 1 |" in done.stdout


def test_the_manual_builds_strictly(tmp_path):
    pytest.importorskip("mkdocs", reason="needs the docs extra")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path / "site"]
    done = subprocess.run(command, cwd=ROOT, env=ENVIRON, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    page = Path("site/ppo.html").read_text()
    assert "<math" in page and "$$" not in page and Path("site/coverage.html").exists()


def test_the_table_of_limits_has_the_codes_own():
    table = (ROOT / "docs/limits.md").read_text()
    stated = [
        f"{tables.MAX_BYTES >> 30} GiB, and {tables.MAX_ROWS:,} lines",
        f"{tables.MAX_UNPACKED >> 20} MiB, or {tables.MAX_RATIO} times",
        f"| {tables.MAX_DEPTH} deep",
        f"| {tables.MAX_TEXT:,} characters",
        f"{final_answer.LONGEST:,} characters and {rewards.MOST_WORDS} words",
        f"{messages.MAX_PIXELS:,} pixels",
        f"{examples.MAX_MESSAGES:,} messages",
        f"from {tasks.MAX_HASHED >> 30} GiB",
        f"a reply | {tools.MAX_CALLS}.",
        f"{rewards.CPU_SECONDS} s of CPU time and {rewards.MEMORY >> 20} MiB",
        f"`--num-envs` | {buffers.MOST_ENVS:,} ",
        f"at {demo_files.BYTES_PER_NUMBER} bytes",
        f"{make_envs.MOST_FLAT_PIXELS:,} values |",
        f"{wire.MAX_BYTES >> 20} MiB, and {wire.MAX_ITEMS:,} values",
        f"{files.MAX_JSON_BYTES >> 20} MiB, nested {files.MAX_JSON_DEPTH} deep",
        f"a log | {files.MAX_LINE_BYTES >> 20} MiB",
        f"model | {loading.MAX_TOKENIZER_BYTES >> 20} MiB",
        f"{loading.MAX_LAYERS:,} layers, {loading.MAX_EXPERTS:,} experts",
        f"the next | {loading.MAX_ADAPTERS} ",
    ]
    assert [words for words in stated if words not in table] == []
