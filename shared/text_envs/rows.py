"""What a row of --data says, in each of the usual layouts: its prompt, options and answers."""

import io
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from shared.errors import require
from shared.text_envs.messages import Message, tidy
from shared.text_envs.tables import Row

PROMPT_COLUMNS = ("messages", "prompt", "question", "problem")
# By what they hold, which --columns can move. Of several, the first that a row fills counts.
COLUMNS = {
    "prompt": (*PROMPT_COLUMNS, "conversations"),
    "answer": ("answer", "final_answer", "ground_truth", "reward_model.ground_truth", "solution"),
    "images": ("images", "image"),
    "system_prompt": ("system", "system_prompt"),
    "tools": ("tools",),
    "template_kwargs": ("chat_template_kwargs", "template_kwargs"),
    "stop": ("stop",),
}
OPTIONS = ("system_prompt", "tools", "template_kwargs", "stop")
ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
NO_VALUE = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!)|NaN|nan|<NA>")

Columns = Mapping[str, tuple[str, ...]]


def columns_with(moved: Mapping[str, Any]) -> Columns:
    """COLUMNS after --columns, which may use any of a kind's usual names."""
    kinds = {name: kind for kind, names in COLUMNS.items() for name in names}
    for name in moved:
        require(name in kinds, f"--columns has no {name}. It takes {', '.join(COLUMNS)}.")
    return COLUMNS | {kinds[name]: (str(column).lower(),) for name, column in moved.items()}


def fields_of(row: Mapping[str, Any], columns: Columns = COLUMNS) -> dict[str, Any]:
    """The kinds that a row fills. A dot in a name reaches into an object."""
    cells, found = {name.lower(): value for name, value in row.items()}, {}
    for kind, names in columns.items():
        for name in names:
            value = cells.get(name)
            if value is None and "." in name:
                outer, _, inner = name.partition(".")
                value = decoded(cells.get(outer))
                value = Row(value).get(inner) if isinstance(value, dict) else None
            if value is not None and value != "" and value != []:
                found[kind] = value
                break
    return found


def decoded(value: Any) -> Any:
    """A list or an object, which CSV holds as JSON, without the nulls that Parquet pads it with."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError):
            value = json.loads(value)
    return without_nulls(value)


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(x) for key, x in value.items() if x is not None}
    return [without_nulls(x) for x in value] if isinstance(value, list) else value


def options_of(fields: dict[str, Any]) -> dict[str, Any]:
    options = {name: decoded(fields[name]) for name in OPTIONS if name in fields}
    return options | {name: str(fields[name]) for name in {"system_prompt"} & fields.keys()}


def chat_of(prompt: Any) -> list[Message]:
    """Messages with `role` and `content`, not yet checked."""
    if isinstance(prompt, str) and re.match(r'\[\s*\{\s*"', prompt):
        prompt = json.loads(prompt)
    if isinstance(prompt, str | int | float):
        return [{"role": "user", "content": str(prompt)}]
    require(isinstance(prompt, list), "the prompt must be text or a list of messages.")
    messages = [{k.lower(): v for k, v in m.items() if v is not None} for m in prompt]
    for message in messages:
        if "from" in message and "role" not in message:
            speaker = message.pop("from")
            message |= {"role": ROLES.get(speaker, speaker), "content": message.pop("value", None)}
    return messages


def attach(images: list[Any], messages: list[Message]) -> None:
    """Images fill the empty image parts and <image> marks. The rest open the first user message."""
    left = list(images)
    for message in messages if left else ():
        content = message.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        message["content"] = []
        for part in parts:
            text = part.get("text") or ""
            while left and "<image>" in text:
                before, _, text = text.partition("<image>")
                message["content"] += [{"type": "text", "text": before}] * bool(before)
                message["content"] += [{"type": "image", "image": left.pop(0)}]
                part = {"type": "text", "text": text}
            if left and [value for value in part.values() if value] == ["image"]:
                part = {"type": "image", "image": left.pop(0)}
            message["content"].append(part)
    if left:
        first = next((m for m in messages if m.get("role") == "user"), messages[-1])
        first["content"] = [{"type": "image", "image": image} for image in left] + first["content"]


def conversation_of(row: Row, folder: Path, columns: Columns = COLUMNS) -> list[Message]:
    """Images are found relative to `folder`, the data file's."""

    def find(image: Any) -> Any:
        if isinstance(image, dict):  # as the datasets library stores them
            return Image.open(io.BytesIO(image["bytes"])) if image.get("bytes") else image["path"]
        return str(folder / image) if isinstance(image, str) and "://" not in image else image

    fields = fields_of(row, columns)
    require(
        "prompt" in fields,
        f"no question, prompt, problem or messages. Its columns: {', '.join(row)}.\n"
        "Name the right one with --columns prompt=NAME.",
    )
    messages, images = chat_of(fields["prompt"]), decoded(fields.get("images", []))
    attach(images if isinstance(images, list) else [images], messages)
    for message in messages:
        if isinstance(message.get("content"), list):
            message["content"] = [
                {k: find(v) if k in ("image", "path") else v for k, v in part.items()}
                for part in message["content"]
            ]
    return tidy(messages)


def messages_of(row: Row, folder: Path, columns: Columns = COLUMNS) -> list[Message]:
    """A row's prompt."""
    messages = conversation_of(row, folder, columns)
    require(messages[-1]["role"] != "assistant", "the messages end with the assistant's answer.")
    return messages


def right_answers(answer: Any) -> list[Any]:
    if isinstance(answer, str) and answer.startswith('["'):  # CSV holds a list as JSON
        answer = decoded(answer)
    return answer if isinstance(answer, list) else [answer]


def answers_of(row: Mapping[str, Any]) -> list[str]:
    """Each accepted answer as text. A spreadsheet's numbers get their plain spelling too."""
    answers = [str(x).strip() for x in right_answers(fields_of(row).get("answer", []))]
    decimal_mark = getattr(row, "decimal_mark", "")
    for i, answer in enumerate(list(answers)):
        if decimal_mark == "," and re.fullmatch(r"-?\d{1,3}([. \xa0]?\d{3})*(,\d+)?", answer):
            answers[i] = re.sub(r"[. \xa0]", "", answer).replace(",", ".")
            answers += [answer] * bool(re.fullmatch(r"-?\d+,\d{1,2}", answer))  # or a list
            continue
        # In JSON, 2,5 is a list of two. With no file to tell by, 0,5 is more likely a half.
        may_be_decimal = decimal_mark or (answer[:2] == "0," and not getattr(row, "where", ""))
        if may_be_decimal and re.fullmatch(r"-?\d+,(?!\d{3}$)\d+", answer):
            answers.append(answer.replace(",", "."))
    return answers


def check_answer(answer: Any) -> None:
    listed = [str(x).strip() for x in right_answers(answer) if x is not None]
    require(any(listed), "no answer for the default reward to check. Add one, or pass --reward.")
    for text in listed:
        require(not NO_VALUE.fullmatch(text), f"the answer is {text}, which marks a missing value.")


def settle_decimal_mark(rows: list[Row], answers: list[str], separator: str, strict: bool) -> None:
    """A spreadsheet's 1.200 is read by how its other answers write their decimals."""
    plain = r"-?(0([.,])\d+|\d+([.,])(\d{1,2}|\d{4,}))"
    marks = {x[2] or x[3] for x in (re.fullmatch(plain, answer) for answer in answers) if x}
    mark = "," if marks == {","} and separator != "," else "."
    unsettled = strict and separator == ";" and len(marks) != 1
    for row, answer in zip(rows, answers, strict=True):
        require(
            not (unsettled and re.fullmatch(r"-?[1-9]\d?\d?\.\d{3}", answer)),
            f"{row.where}: in a file with semicolons, {answer} may be {answer.replace('.', '')} or "
            f"a decimal. Write {answer.replace('.', '')} or {answer}0.",
        )
        row.decimal_mark = mark
