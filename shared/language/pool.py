"""The environment pool: text environments that step while the sampler goes on with the others."""

import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from shared.errors import UserError, describe, require
from shared.language.chat import tidy
from shared.language.data_task import check_reward
from shared.language.episodes import Message
from shared.language.tasks import Task


class Outcome(NamedTuple):
    messages: list[Message]
    prefill: str  # the task's own start for the next reply
    reward: float = 0.0
    ending: str = ""
    success: bool | None = None


class Slot:
    """One environment. It lives on one thread, as browsers and database connections require."""

    def __init__(self, task: Task, concurrent: bool) -> None:
        self.task = task
        self.thread = ThreadPoolExecutor(1) if concurrent else None
        self.env: Any = None

    def submit(self, call: Callable, *arguments: Any) -> Future:
        if self.thread:
            return self.thread.submit(call, *arguments)
        future: Future = Future()
        future.set_result(call(*arguments))
        return future

    def observed(self, messages: Any) -> tuple[list[Message], str]:
        try:
            return tidy(messages), getattr(self.env, "prefill", None) or ""
        except UserError as error:
            raise UserError(f"{self.task.name}: {error}") from error

    def reset(self, seed: int) -> Outcome:
        if self.env is None:
            self.env = self.task.make()
        result = self.env.reset(seed=seed)
        require(
            isinstance(result, tuple) and len(result) == 2,
            f"{self.task.name}: reset must return (messages, info).",
        )
        return Outcome(*self.observed(result[0]))

    def step(self, reply: str) -> Outcome:
        result = self.env.step(reply)
        require(
            isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict),
            f"{self.task.name}: step must return (messages, reward, terminated, truncated, info).",
        )
        messages, reward, terminated, truncated, info = result
        ending = "terminated" if terminated else "truncated" if truncated else ""
        success = None if info.get("success") is None else bool(info["success"])
        reward = check_reward(reward, self.task.name)
        return Outcome(*self.observed(messages or []), reward, ending, success)

    def close(self) -> None:
        try:
            getattr(self.env, "close", lambda: None)()
        except Exception as error:  # the other environments must still be closed
            print(f"warning: closing {self.task.name} raised {describe(error)}", file=sys.stderr)


class Pool:
    """Environments are made when first needed and used again for later episodes."""

    def __init__(self, concurrent: bool) -> None:
        self.concurrent = concurrent
        self.slots: dict[Task, list[Slot]] = {}

    def take(self, tasks: list[Task]) -> list[Slot]:
        """A different slot for each entry. All slots count as free again at the next call."""
        for task in set(tasks):
            slots = self.slots.setdefault(task, [])
            slots += [Slot(task, self.concurrent) for _ in range(tasks.count(task) - len(slots))]
        free = {task: iter(slots) for task, slots in self.slots.items()}
        return [next(free[task]) for task in tasks]

    def close(self) -> None:
        slots = [slot for slots in self.slots.values() for slot in slots]
        self.slots.clear()
        for slot in slots:
            slot.submit(slot.close)
        for slot in slots:
            if slot.thread:
                slot.thread.shutdown()
