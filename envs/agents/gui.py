"""`--env gui`: from a screenshot and an instruction to one action, as in GUI-R1.

The action is written out as pyautogui code, in info["code"], and never run. It earns 0.2 for
being readable, 0.4 for being of the right type, and 0.4 more for the right argument.
"""

import json
import math
import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from envs.agents.browser import Browser
from envs.agents.data import (
    Agent,
    cache_folder,
    cell,
    check_image,
    image_of,
    once,
    pick,
    take_split,
)
from envs.agents.search import f1
from envs.agents.stored import built_once
from envs.agents.tools import Reset, Step, Tools, finish, prompt
from shared.errors import require
from shared.text_envs.tables import Row, map_rows, nested, read_rows

RADIUS = 0.05 * math.sqrt(2)  # around a target that is a point, with the screen as a unit square
PATCH = 28  # Qwen-VL's processor would resize any side that is no multiple of this
ACTIONS, DIRECTIONS = ("click", "type", "scroll"), ("up", "down", "left", "right")


def miniwob_row(browser: Browser, number: int, folder: Path) -> dict[str, Any] | None:
    task = ("click-button", "click-link", "enter-text")[number % 3]
    browser.start(task, f"gui {number}")
    page = browser.read()
    browser.screenshot().save(folder / f"{number}.png")
    named = page["goal"].split('"')[1]
    row = {"image": f"{number}.png", "instruction": page["goal"], "gt_action": "click"}
    if task == "enter-text":
        return row | {"gt_action": "type", "gt_input_text": named, "history": "clicked the field"}
    found = [e for e in page["elements"] if e.get("text") == named and e["tag"] != "t"]
    if len(found) != 1:
        return None
    left, top, width, height = (found[0][key] for key in ("left", "top", "width", "height"))
    return row | {"gt_bbox": [left, top, left + width, top + height]} if top < 200 else None


def miniwob_rows(count: int) -> str:
    """The default data, made once from MiniWoB screenshots. Returns the file."""

    def write(draft: Path) -> None:
        with closing(Browser()) as browser:
            rows = [miniwob_row(browser, number, draft.parent) for number in range(count)]
        draft.write_text(json.dumps([row for row in rows if row]))

    (folder := cache_folder() / f"gui-{count}").mkdir(exist_ok=True)
    return str(built_once(folder / "rows.json", write))


def target_of(row: Row, action: str) -> Any:
    """A point or box for a click, and otherwise the text or direction."""
    if action == "click":
        box = nested(cell(row, "gt_bbox"))
        numbers = isinstance(box, list) and all(type(x) in (int, float) for x in box)
        require(numbers and len(box) in (2, 4), "gt_bbox must be 2 or 4 numbers.")
        return box
    text = str(cell(row, "gt_input_text"))
    if text.strip().lower() == "no input text":  # GUI-R1's mark for none: any will do
        return None
    if action == "type":
        return text
    named = re.findall("|".join(DIRECTIONS), text.lower())
    require(named, f"a scroll's gt_input_text must be {', '.join(DIRECTIONS)}.")
    return named[0]


def shrunk(image: Image.Image, max_pixels: int) -> Image.Image:
    scale = math.sqrt(max_pixels / (image.width * image.height))
    width, height = (max(int(side * scale) // PATCH, 1) * PATCH for side in image.size)
    return image.resize((width, height)) if scale < 1 else image


def problem_of(row: Row) -> tuple[Any, ...] | None:
    if (action := str(cell(row, "gt_action")).strip().lower()) not in ACTIONS:
        return None
    check_image(row, cell(row, "image"))
    return row, str(cell(row, "instruction", "question")), action, target_of(row, action)


@once
def load(data: Any, encoding: Any, screenshots: int, split: str, holdout: float) -> list[Any]:
    require(type(screenshots) is int and screenshots > 0, "screenshots must be at least 1.")
    data = data or miniwob_rows(screenshots)
    rows = read_rows(data, ("instruction",), encoding)
    problems = list(filter(None, map_rows(problem_of, rows)))
    require(problems, f"{data} has no row whose gt_action is {', '.join(ACTIONS)}.")
    if len(problems) < len(rows) and split == "train":
        print(f"{data}: left out {len(rows) - len(problems)} rows with other actions.")
    return take_split(problems, lambda problem: problem[1], split, holdout)


@dataclass(eq=False, kw_only=True)
class Gui(Agent):
    screenshots: int = 120
    max_pixels: int = 1_258_291  # a larger screenshot is shrunk, and clicks count in the shrunk one
    max_new_tokens, max_turns = 256, 4

    def __post_init__(self) -> None:
        is_enough = isinstance(self.max_pixels, int) and self.max_pixels >= PATCH**2
        require(is_enough, "max_pixels is too small.")
        self.problems = load(
            self.data, self.data_encoding, self.screenshots, self.split, self.holdout
        )
        self.tools = Tools(self.click, self.type, self.scroll, native=self.native)

    def click(self, x: float, y: float) -> str:
        """Click at a pixel, counted from the top left."""
        self.chosen: tuple[str, Any] | None = ("click", (x, y))
        scale = [full / shown for full, shown in zip(self.full_size, self.size, strict=True)]
        return f"pyautogui.click({x * scale[0]:g}, {y * scale[1]:g})"

    def type(self, text: str) -> str:
        """Type text."""
        self.chosen = ("type", text)
        return f"pyautogui.write({text!r})"

    def scroll(self, direction: Literal["up", "down", "left", "right"]) -> str:
        """Scroll the screen."""
        self.chosen = ("scroll", direction)
        function = "scroll" if direction in ("up", "down") else "hscroll"
        return f"pyautogui.{function}({5 if direction in ('up', 'right') else -5})"

    def reset(self, *, seed: int) -> Reset:
        row, goal, self.action, self.target = pick(self.problems, seed)
        image = image_of(row)
        self.full_size, image = image.size, shrunk(image, self.max_pixels)
        self.size, self.chosen = image.size, None
        text = f"The screen is {image.width} x {image.height} pixels.\nTask: {goal}"
        if (history := str(cell(row, "history", default="None"))) != "None":
            text += f"\nDone so far: {history}"
        content = [{"type": "image", "image": image}, {"type": "text", "text": text}]
        return prompt(f"Choose the next action.\n{self.tools.instructions}", content, row.where)

    def hits(self, x: float, y: float) -> bool:
        width, height = self.size
        x, y, target = x / width, y / height, self.target
        if max(target) > 1:  # given in pixels
            target = [value / self.full_size[i % 2] for i, value in enumerate(target)]
        if len(target) == 2:
            return math.dist((x, y), target) <= RADIUS
        return target[0] <= x <= target[2] and target[1] <= y <= target[3]

    def step(self, reply: str) -> Step:
        output = self.tools.react(reply)
        if self.chosen is None:
            return self.tools.observe(output)
        action, argument = self.chosen
        if action != self.action:
            return finish(0.2, success=False, code=output)
        if action == "click":
            right = self.hits(*argument)
        else:
            right = self.target in (None, argument) or f1(argument, self.target) >= 0.5
        return finish(1.0 if right else 0.6, success=right, code=output)
