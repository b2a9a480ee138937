"""`--env compare`: which of two numbers is larger? Generated, and small enough for a CPU."""

import random
import re
from typing import Any


class Compare:
    prefill = "The answer is"
    max_new_tokens, max_turns = 4, 1

    def __init__(self, split: str = "train") -> None:
        self.held_out = split != "train"

    def reset(self, *, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        rng = random.Random(seed)
        a, b = rng.sample(range(10, 100), 2)
        while ((a + b) % 7 == 0) != self.held_out:  # a pair is in one split, in either order
            a, b = rng.sample(range(10, 100), 2)
        self.answer = str(max(a, b))
        return [
            {"role": "system", "content": "Answer briefly."},
            {"role": "user", "content": f"Which is larger, {a} or {b}?"},
        ], {}

    def step(self, reply: str) -> tuple[list[dict[str, str]], float, bool, bool, dict[str, Any]]:
        right = re.findall(r"\d+", reply)[:1] == [self.answer]
        return [], float(right), True, False, {"success": right}
