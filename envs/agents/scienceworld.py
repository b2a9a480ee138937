"""`--env scienceworld`: school science experiments in a simulated house, by text commands.

Each turn pays the change in the simulator's score, over 100, so an episode earns what it has
gained, however it ends. Focusing on the wrong object ends it at a score of -100.
"""

import difflib
import os
import shutil
from typing import Any
from unittest.mock import patch

from envs.agents.data import cell, names_of, pick, take_split
from envs.agents.tools import Reset, Step, Tools, cut, finish, prompt
from shared.errors import UserError, import_extra, require
from shared.text_envs.tables import Row, read_rows

# The simulator orders objects by their hashes, which Java draws at random unless told otherwise.
# The last two options make it start sooner, and keep each copy to about one core.
JAVA = "-XX:+UnlockExperimentalVMOptions -XX:hashCode=2 -XX:+UseSerialGC -XX:TieredStopAtLevel=1"


def variation_of(row: Row) -> tuple[str, int]:
    number = str(cell(row, "variation_idx")).removesuffix(".0")
    require(number.isdecimal(), f"{row.where}: variation_idx must be a whole number.")
    return str(cell(row, "task_name")).strip(), int(number)


class ScienceWorld:
    heavy = True  # one Java process each
    max_new_tokens, max_turns = 256, 20

    def __init__(
        self,
        data: str | None = None,
        split: str = "train",
        holdout: float = 0.1,
        tasks: Any = "",
        simplifications: str = "easy",
        native: bool = False,
    ) -> None:
        """Without `data`, the simulator's own training and development variations of `tasks`."""
        package = import_extra("scienceworld", "scienceworld")
        require(shutil.which("java"), "ScienceWorld needs Java: apt-get install default-jre.")
        require(not (data and tasks), "Name ScienceWorld's tasks in --data or tasks=, not both.")
        rows = [variation_of(row) for row in read_rows(data, ("task_name",))] if data else []
        known = list(package.constants.ID2TASK.values())
        self.tasks = sorted({task for task, _ in rows}) or names_of(tasks) or known
        for task in set(self.tasks) - set(known):
            nearest = difflib.get_close_matches(task, known, n=1, cutoff=0)[0]
            raise UserError(f"ScienceWorld has no task {task!r}. Did you mean {nearest}?")
        self.listed = take_split(rows, str, split, holdout) if data else []
        self.split, self.simplifications = split, ",".join(names_of(simplifications))
        self.variations: dict[str, list[int]] = {}
        self.tools = Tools(self.act, native=native)
        options = f"{JAVA} {os.environ.get('JAVA_TOOL_OPTIONS', '')}"
        with patch.dict(os.environ, JAVA_TOOL_OPTIONS=options):
            self.world = package.ScienceWorldEnv(envStepLimit=10**9)  # --max-turns is the limit

    def load(self, task: str, variation: int) -> None:
        count = self.world.get_max_variations(task)
        require(variation < count, f"{task} has {count} variations: there is no {variation}.")
        try:
            self.world.load(task, variation, self.simplifications)
        except ValueError as error:
            raise UserError(f"ScienceWorld: {error}") from error

    def problem(self, seed: int) -> tuple[str, int]:
        if self.listed:
            return pick(self.listed, seed)
        if (task := pick(self.tasks, seed)) not in self.variations:
            self.load(task, 0)
            world, train = self.world, self.split == "train"
            listed = world.get_variations_train() if train else world.get_variations_dev()
            self.variations[task] = take_split(listed, str, self.split, holdout=0)  # shuffled
        return task, pick(self.variations[task], seed // len(self.tasks))

    def reset(self, *, seed: int) -> Reset:
        self.load(*self.problem(seed))
        room, info = self.world.reset()
        self.score = self.paid = info["score"]  # some tasks start above 0, which is not earned
        self.over = False
        commands = ", ".join(self.world.get_possible_actions())
        system = f"Carry out the task. Commands: {commands}.\n{self.tools.instructions}"
        return prompt(system, f"{cut(room)}\n{info['taskDesc']}")

    def act(self, command: str) -> str:
        """Give the simulator one command."""
        text, _, self.over, info = self.world.step(" ".join(command.split())[:200])
        self.score = info["score"]
        return text

    def step(self, reply: str) -> Step:
        text = self.tools.react(reply)
        reward, self.paid = (self.score - self.paid) / 100, self.score
        if self.over:
            return finish(reward, success=self.score == 100)
        return self.tools.observe(text, reward)

    def healthy(self) -> bool:
        try:
            return bool(self.world.get_task_names())
        except Exception:  # py4j's errors, when Java has gone
            return False

    def close(self) -> None:
        self.world.close()
        self.world._gateway.java_process.wait(10)  # or its finaliser writes to a closing pipe
