"""Scripted episodes of an agent, as conversations for algos/clone_llm.py.

    python benchmarks/agent_demos.py --env search --out search.jsonl

They teach the format and not the task: wherever the task has a choice to make, the script makes it
at random among the sensible ones. Choosing well is left for RL to learn. The scripts know the
agents' default problems, and no others.
"""

import itertools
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


def vlm_qa(env: Any, messages: Messages, rng: random.Random) -> str:
    """Search for a true description of the flag, then answer with any name in the hits."""
    if not env.searched:
        row = next(row for row, _, answers, _ in env.problems if answers == env.answers)
        return react("search", query=re.findall(r"flag is (.*?)\.", row["context"])[0])
    names = re.findall(r"(?!Observation)\b[A-Z]\w+(?=[:.])", messages[-1]["content"])
    return react("answer", text=rng.choice(names))


def gui(env: Any, messages: Messages, rng: random.Random) -> str:
    """Type the word that the task quotes, click anywhere, or scroll."""
    quoted = messages[-1]["content"][-1]["text"].split('"')[1]
    click = react("click", x=rng.randrange(env.size[0]), y=rng.randrange(env.size[1]))
    return rng.choice([react("type", text=quoted), click, react("scroll", direction="down")])


def webshop(env: Any, messages: Messages, rng: random.Random) -> str:
    """Search for the request, open any hit on the first page, choose any option, and buy."""
    if not env.hits:
        return react("search", query=env.goal.text.removeprefix("find me ").split(", color")[0])
    if not env.product:
        return react("click", link=rng.choice(env.listed()).asin)
    options = [value for values in env.product.options.values() for value in values]
    return react("click", link=rng.choice(options) if options and not env.chosen else "buy now")


def alfworld(env: Any, messages: Messages, rng: random.Random) -> str:
    """Go to any place. Open it, take whatever is there, or put down what was carried there."""
    commands = sorted(env.state["admissible_commands"])
    has_arrived = not re.search("You (pick up|move)", messages[-1]["content"])
    for verb in ("open", "take", "move") if has_arrived else ():
        if here := [command for command in commands if command.startswith(verb)]:
            return react("act", command=rng.choice(here))
    return react("act", command=rng.choice([x for x in commands if x.startswith("go to")]))


def scienceworld(env: Any, messages: Messages, rng: random.Random) -> str:
    """For find-animal: go outside, focus on anything there, and carry that to the task's box."""
    if (turn := len(messages) // 2 - 1) < 2:
        return react("act", command=("teleport to outside", "look around")[turn])
    if turn == 2:
        seen = re.findall(r"(?m)^\tan? (?:substance called )?([\w ]*\w)", messages[-1]["content"])
        return react("act", command=f"focus on {rng.choice(seen)}")
    thing = re.findall(r'focus on (.*)"', messages[6]["content"])[0]
    box, room = re.findall(r"move it to the (.*) in the (.*)\.", messages[1]["content"])[0]
    commands = f"pick up {thing}", f"teleport to {room}", f"move {thing} to {box}"
    return react("act", command=commands[(turn - 3) % 3])


def miniwob(env: Any, messages: Messages, rng: random.Random) -> str:
    """Click any control, choose any option or type the quoted word. Then press Submit."""
    controls = [x for x in env.elements.values() if x["tag"] not in ("t", "DIV", "LABEL")]
    task = messages[1]["content"].rpartition("Task: ")[2]
    if task.endswith("Submit."):
        controls = controls[-1:] if len(messages) > 2 else controls[:-1]
    control = rng.choice(controls)
    step = {"action": "click", "id": control["ref"]}
    if "options" in control:
        step |= {"action": "select", "option": rng.choice(control["options"])}
    elif task.startswith("Enter") and len(messages) == 2:
        step |= {"action": "type", "text": task.split('"')[1]}
    return json.dumps(step)


def code(env: Any, messages: Messages, rng: random.Random) -> str:
    """Combine two of the question's numbers in any way, and answer with what that prints."""
    numbers = re.findall(r"-?[\d.]*\d", messages[-1]["content"])
    if len(messages) > 2:
        return f"The answer is \\boxed{{{numbers[0]}}}"
    return f"```python\nprint({numbers[0]} {rng.choice('+-*/')} {numbers[1]})\n```"


SCRIPTS = {x.__name__: x for x in (search, vlm_qa, gui, webshop, alfworld, scienceworld)}
SCRIPTS |= {"retrieve": search, "miniwob": miniwob, "code": code}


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


def write_rows(rows: list[dict[str, Any]], out: Path) -> None:
    """Images go to files beside it."""
    out.parent.mkdir(parents=True, exist_ok=True)
    names = (f"{out.stem}-{number}.png" for number in itertools.count())

    def saved(image: Any) -> str:
        image.save(out.with_name(name := next(names)))
        return name

    out.write_text("".join(json.dumps(row, default=saved) + "\n" for row in rows))


def main(
    env: str,
    out: Path | None = None,
    env_kwargs: Kwargs = {},  # noqa: B006
    episodes: int = 32,
    max_turns: int = 8,
) -> None:
    """Without `out`, it plays the held-out problems. Its score there is a random policy's."""
    require(env in SCRIPTS, f"There is no script for {env}. There are: {', '.join(SCRIPTS)}.")
    split, first = ("train", 2**30) if out else ("validation", 0)
    task = find_class(env)(**env_kwargs, split=split)
    rows = [play(task, SCRIPTS[env], first + i, max_turns) for i in range(episodes)]
    getattr(task, "close", lambda: None)()
    if out:
        write_rows(rows, out)
    means = {name: sum(row[name] for row in rows) / episodes for name in ("reward", "success")}
    print(json.dumps({"episodic_return": means["reward"], "success_rate": means["success"]}))


if __name__ == "__main__":
    with reported():
        tyro.cli(main)
