"""Version 1's way into the default reward."""

from fractions import Fraction

from shared.text_envs.rewards import as_number, formulas, plain, stated_answer

BOXED = r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"


def final_answer(reply: str) -> tuple[str, Fraction | None]:
    stated, mark = stated_answer(reply)
    found = [stated] if mark == "whole" else formulas(stated) or [""]
    return plain(stated), as_number(found[0 if mark == "start" else -1], units=True)
