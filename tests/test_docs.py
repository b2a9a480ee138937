"""The manual's links, commands and examples."""

import importlib
import re
import shlex
from pathlib import Path

import pytest
import tyro
from helpers import ROOT, rows, run_main

from algos import grpo_llm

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
        headings = re.findall(r"^#+ (.+)", (page.parent / (name or page)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_command_parses():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    commands = re.findall(r"(?:python|torchrun \S+ \d) algos/(\w+)\.py([^`\n]*)", text)
    assert len(commands) > 10
    for script, flags in commands:
        tyro.cli(importlib.import_module(f"algos.{script}").Args, args=shlex.split(flags))


def test_every_client_and_server_command_parses():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    commands = re.findall(r"python -m (envs\.(?:client|serve)) ([^`\n;&]*)", text)
    assert len(commands) > 3
    for module, flags in commands:
        tyro.cli(importlib.import_module(module).Args, args=shlex.split(flags))


@pytest.mark.parametrize(
    "task", ["--env my_task:Guess --env-kwargs high=5", "--data a.jsonl --reward my_task:brief"]
)
def test_the_own_task_examples_train(tiny, task):
    page = (ROOT / "docs/language_tasks.md").read_text()
    Path("my_task.py").write_text("".join(re.findall(r"# my_task.py\n(.*?)```", page, re.DOTALL)))
    Path("a.jsonl").write_text(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    sizes = ["--iterations", 1, "--prompts", 2, "--eval-episodes", 2, "--run-dir", "run"]
    run_main(grpo_llm, "--model", tiny("qwen2"), *task.split(), *sizes)
    assert rows("run")[0]["charts/episodes"] == 16
