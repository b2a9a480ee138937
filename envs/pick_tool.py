"""`--env pick_tool`: two turns, where the first alone earns the reward that follows the second.

The model calls one of two scripted tools, reads its output and replies. Whatever it says then,
it is paid if it called the tool that suits the request. So it can learn only if the credit
travels back across the observation.
"""

import random
import re
from typing import Any

CITIES = ["Oslo", "Lima", "Cairo", "Rome", "Tokyo", "Delhi", "Paris", "Seoul", "Quito", "Accra"]
HELD_OUT_CITIES = ["Berlin", "Hanoi", "Dublin", "Nairobi", "Sydney", "Madrid", "Boston", "Vienna"]
REQUESTS = {
    "weather": ["Is it raining in {}?", "How warm is it in {}?", "Will it snow in {}?"],
    "clock": ["What time is it in {}?", "How late is it in {}?", "Is it noon in {}?"],
}
OUTPUTS = {"weather": "12 degrees, dry", "clock": "09:30"}


class PickTool:
    max_new_tokens, max_turns = 2, 2

    def __init__(self, split: str = "train") -> None:
        self.cities = CITIES if split == "train" else HELD_OUT_CITIES

    def reset(self, *, seed: int) -> tuple[list[dict[str, str]], dict[str, Any]]:
        rng = random.Random(seed)
        self.needed = rng.choice(list(REQUESTS))
        self.called: str | None = None
        self.prefill = 'I call the tool "'
        request = rng.choice(REQUESTS[self.needed]).format(rng.choice(self.cities))
        return [
            {"role": "system", "content": 'Your tools are "clock" and "weather".'},
            {"role": "user", "content": request},
        ], {}

    def step(self, reply: str) -> tuple[list[dict[str, str]], float, bool, bool, dict[str, Any]]:
        if self.called is None:
            self.called = next(iter(re.findall("|".join(OUTPUTS), reply.lower())), "")
            self.prefill = ""
            output = OUTPUTS.get(self.called, "no such tool")
            return [{"role": "user", "content": f"Output: {output}"}], 0.0, False, False, {}
        right = self.called == self.needed
        return [], float(right), True, False, {"success": right}
