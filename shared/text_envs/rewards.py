"""The default reward: find a reply's final answer and compare it with the row's."""

import json
import re
import unicodedata
from contextlib import suppress
from fractions import Fraction
from typing import Any

from shared.text_envs.tables import Row

DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3})?"
NUMBER = rf"(?:(?<![\w)])-)?\$?{DECIMAL}(?:/\d+)?"
BOXED = r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
TYPOGRAPHY = {  # pattern: what it stands for
    r"[\u00b2\u00b3]": "",  # as in square metres
    r"\u2212": "-",
    r"\\[dt]?frac\{(\d+)\}\{(\d+)\}": r"\1/\2",
    r"\\(?:text|textbf|mathrm)\{([^{}]*)\}": r"\1",
    r"\\([$%])": r"\1",
    r"\{,\}": ",",
    r"\\[!,]": "",
}


def ordinary(value: Any) -> str:
    text = str(value)
    for pattern, meaning in TYPOGRAPHY.items():
        text = re.sub(pattern, meaning, text)
    return unicodedata.normalize("NFKC", text).replace("\u2044", "/")


def as_number(text: str, units: bool = False) -> Fraction | None:
    """The number that `text` is. With `units`, words may follow it."""
    tail = r"(?: +[^\W\d][^\d]*)?" if units else ""
    with suppress(ValueError, ZeroDivisionError):
        if found := re.fullmatch(f"({NUMBER})%?{tail}", text.strip().rstrip(".")):
            return Fraction(re.sub("[,$]", "", found[1]))
    return None


def plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" .!:*$\"'")


def final_answer(reply: str) -> tuple[str, Fraction | None]:
    """As words, and as a number if it has one."""
    if boxed := re.findall(BOXED, reply):
        return plain(boxed[-1]), as_number(boxed[-1], units=True)
    # GSM8K's marker is followed by a number or ends the reply. Any other #### is a heading.
    if marked := re.findall(rf"#### *((?>{NUMBER}))(?!\. *\w)|#### *([^\n]*)\s*\Z", reply):
        final = "".join(marked[-1])
        numbers = re.findall(NUMBER, final)[:1]
    else:
        final, numbers = reply, re.findall(NUMBER, reply)[-1:]
    words = plain(re.split("(?i)answer is|answer:", final)[-1])
    return words, as_number(numbers[0]) if numbers else None


def right_answers(answer: Any) -> list[Any]:
    with suppress(ValueError, TypeError):  # CSV holds a list of answers as JSON
        listed = json.loads(answer)
        if isinstance(listed, list) and all(isinstance(item, str) for item in listed):
            return listed
    return answer if isinstance(answer, list) else [answer]


def matches_answer(reply: str, row: Row) -> float:
    """1 if the reply's final answer is the row's `answer`, else 0."""
    words, number = final_answer(ordinary(reply))
    for answer in right_answers(row["answer"]):
        expected = ordinary(answer).rpartition("####")[2]
        value = as_number(expected)
        if value is None:  # a comma that cannot be separating thousands is a decimal comma
            value = as_number(expected.replace(",", ".", 1))
        if words == plain(expected) or (value is not None and value == number):
            return 1.0
    return 0.0
