"""Scripted episodes of an agent, as conversations for algos/clone_llm.py.

    python benchmarks/agent_demos.py --env search --out search.jsonl

They teach the format and not the task: wherever the task has a choice to make, the script makes it
at random among the sensible ones. Choosing well is left for RL to learn.
"""

import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tyro

from envs.agents.search import CITIES, JOBS
from shared.errors import reported, require
from shared.flags import Kwargs
from shared.text_envs.tasks import find_class

Messages = list[dict[str, Any]]


def react(tool: str, **arguments: Any) -> str:
    return f"Action: {tool}\nInput: {json.dumps(arguments)}"


def search(env: Any, messages: Messages, rng: random.Random) -> str:
    """Search for the name in the question, then answer with any fact in the hits."""
    text = messages[-1]["content"]
    if not env.searched:
        return react("search", query=re.findall(r"[A-Z]\w+", text)[-1])
    facts = re.findall("|".join([*JOBS, *CITIES, r"\d{4}"]), text)
    return react("answer", text=rng.choice(facts or CITIES))


SCRIPTS: dict[str, Callable[[Any, Messages, random.Random], str]] = {
    "search": search,
    "retrieve": search,
}


def play(env: Any, script: Callable, seed: int, max_turns: int) -> dict[str, Any]:
    messages, _ = env.reset(seed=seed)
    rng, reward, info = random.Random(seed), 0.0, {}
    for _ in range(max_turns):
        reply = script(env, messages, rng)
        messages.append(
            {"role": "assistant", "content": reply, "prefill": getattr(env, "prefill", "")}
        )
        observation, earned, terminated, truncated, info = env.step(reply)
        messages, reward = messages + observation, reward + earned
        if terminated or truncated:
            break
    return {"messages": messages, "reward": reward, "success": bool(info.get("success"))}


def main(
    env: str,
    out: Path,
    env_kwargs: Kwargs = {},  # noqa: B006
    episodes: int = 32,
    max_turns: int = 8,
    seed: int = 1,
) -> None:
    """Prints the script's own score, which is the baseline for what RL then adds."""
    require(env in SCRIPTS, f"There is no script for {env}. There are: {', '.join(SCRIPTS)}.")
    task, first = find_class(env)(**env_kwargs), random.Random(seed).randrange(2**30)
    rows = [play(task, SCRIPTS[env], first + i, max_turns) for i in range(episodes)]
    getattr(task, "close", lambda: None)()
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("".join(json.dumps(row) + "\n" for row in rows))
    means = {name: sum(row[name] for row in rows) / episodes for name in ("reward", "success")}
    print(json.dumps({"episodic_return": means["reward"], "success_rate": means["success"]}))


if __name__ == "__main__":
    with reported():
        tyro.cli(main)
