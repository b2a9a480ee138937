"""`--env reasoning_gym`: any of Reasoning Gym's generated tasks, scored by its own checker.

python algos/grpo_llm.py --env reasoning_gym --env-kwargs task=chain_sum max_digits=2
"""

import dataclasses
import difflib
from typing import Any

from shared.errors import UserError, import_extra, require
from shared.text_envs.rewards import after_thinking

SEEDS = 2**31  # a task makes its problem i from the seed plus i


class ReasoningGym:
    """Pays the task's score for the text in <answer> tags, and `format_reward` for having them."""

    heavy = True  # some tasks draw from Python's global generator
    max_new_tokens, max_turns = 512, 1
    stop = "</answer>"

    def __init__(
        self,
        task: str = "chain_sum",
        style: str = "default",
        format_reward: float = 0.1,
        **config: Any,
    ) -> None:
        """`style` names one of the package's system prompts. `config` goes to the task."""
        gym = import_extra("reasoning_gym", "reasoning-gym")
        known, styles = gym.factory.DATASETS, gym.utils.SYSTEM_PROMPTS
        nearest = difflib.get_close_matches(str(task), known, n=1, cutoff=0)[0]
        require(task in known, f"Reasoning Gym has no task {task!r}. Did you mean {nearest}?")
        require(style in styles, f"style must be one of {', '.join(styles)}.")
        config.pop("split", None)  # the seeds of the two splits lie far apart
        options = {field.name for field in dataclasses.fields(known[task][1])} - {"seed", "size"}
        for name in config.keys() - options:
            raise UserError(f"{task} has no option {name}. It has: {', '.join(sorted(options))}.")
        try:
            self.problems = gym.create_dataset(task, seed=0, size=SEEDS, **config)
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"{task} refuses its options: {error}") from error
        self.system_prompt, self.format_reward = styles[style], format_reward

    def reset(self, *, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        self.problem = self.problems[seed % SEEDS]
        asked = [{"role": "user", "content": self.problem["question"]}]
        return asked, {"answer": self.problem["answer"]}

    def step(self, reply: str) -> tuple[list, float, bool, bool, dict[str, Any]]:
        _, tagged, answer = after_thinking(reply).rpartition("</answer>")[0].rpartition("<answer>")
        score = self.problems.score_answer(answer.strip(), self.problem) if tagged else 0.0
        parts = {"score": float(score), "format": self.format_reward * bool(tagged)}
        return [], sum(parts.values()), True, False, {"success": score == 1, "rewards": parts}
