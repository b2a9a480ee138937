"""`--env vlm_qa`: a question about a picture, whose answer has to be looked up, as in InfoSeek.

The tools are `retrieve`'s. The answer earns 0.8 times its best F1, plus 0.2 after a search.
"""

import itertools
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from envs.agents.corpus import Dense
from envs.agents.data import cell, check_image, image_of, once, pick, question_of, take_split
from envs.agents.retrieve import Retrieve
from envs.agents.search import f1, invented_names
from envs.agents.tools import Reset, Step, finish
from shared.errors import require
from shared.text_envs.tables import Row, as_list, map_rows, read_rows

COLOURS = ["red", "green", "blue", "yellow", "black", "white"]
CORNERS = {"triangle": 3, "square": 4, "circle": 60}


def generated_rows() -> list[Row]:
    """The default data: the flags of invented countries, each with a passage that describes it."""
    flags = list(itertools.product(itertools.permutations(COLOURS, 2), CORNERS))
    names, rows = iter(invented_names(random.Random(0), 2 * len(flags))), []
    for (ink, ground), shape in flags:
        country, capital, image = next(names), next(names), Image.new("RGB", (112, 84), ground)
        ImageDraw.Draw(image).regular_polygon((56, 42, 30), CORNERS[shape], fill=ink)
        text = f"{country}: its flag is a {ink} {shape} on {ground}. Its capital is {capital}."
        row = {"question": "What is the capital of the country with this flag?", "answer": capital}
        rows.append(Row(row | {"image_id": country, "image": image, "context": text}))
    return rows


def accepted(row: Row) -> tuple[list[str], list[tuple[float, float]]]:
    """The right answers as text, and the ranges that InfoSeek allows for a number."""
    listed = as_list(cell(row, "answer")) + as_list(cell(row, "answer_eval", default=[]))
    ranges = [x["range"] for x in listed if isinstance(x, dict) and "range" in x]
    require(
        all(type(r) is list and [type(x) in (int, float) for x in r] == [True] * 2 for r in ranges),
        "a range in answer_eval must be two numbers.",
    )
    return [str(x) for x in listed if not isinstance(x, dict)], ranges


@once
def load(data: Any, encoding: Any, images: str | None, split: str, holdout: float) -> list[Any]:
    """An image is a path from the file's folder, or is found by `image_id` in `images`."""
    rows = read_rows(data, ("question",), encoding) if data else generated_rows()
    require(not images or Path(images).is_dir(), f"images={images} is not a folder.")
    by_id = {p.stem: p for p in sorted(Path(images).rglob("*.*"))} if images else {}

    def problem_of(row: Row) -> tuple[Any, ...]:
        image = cell(row, "image", default="") or by_id.get(str(cell(row, "image_id")))
        require(image, f"no image {row.get('image_id')}. Check images=FOLDER.")
        check_image(row, image)
        return row, question_of(row), *accepted(row)

    problems = list(map_rows(problem_of, rows))
    return take_split(problems, lambda p: str(cell(p[0], "image_id", "image")), split, holdout)


@once
def generated_index(encoder: str, device: str) -> Dense:
    return Dense([row["context"] for row in generated_rows()], encoder, device)


@dataclass(eq=False, kw_only=True)
class VlmQa(Retrieve):
    images: str | None = None
    max_turns = 5

    def load_problems(self) -> list[Any]:
        return load(self.data, self.data_encoding, self.images, self.split, self.holdout)

    def load_index(self, data: str | None) -> Dense:
        if data or self.corpus:
            return super().load_index(data)
        return generated_index(self.encoder, self.encoder_device)

    def reset(self, *, seed: int) -> Reset:
        row, question, self.answers, self.ranges = pick(self.problems, seed)
        image = image_of(row)
        content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
        return self.begin(content, row.where)

    def score(self, given: str) -> Step:
        overlap = max((f1(given, answer) for answer in self.answers), default=0.0)
        numbers = [float(x) for x in re.findall(r"-?\d+(?:\.\d+)?", given.replace(",", ""))]
        if self.ranges and numbers:  # F1 drops signs and points, and would take 30.0 for 300
            overlap = float(len(numbers) == 1 and any(a <= numbers[0] <= b for a, b in self.ranges))
        return finish(0.2 * self.searched + 0.8 * overlap, success=overlap == 1)
