"""What text environments give: chat messages and rewards, checked. Workers use this too."""

import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from shared.errors import UserError, import_extra, require

Message = dict[str, Any]


class ReplyText(str):
    """What `step` and a reward get: the reply's text with its prefill, and how it came about."""

    token_ids: Sequence[int] = ()  # that were sampled
    cut = False  # by --max-new-tokens or the context, before the model had ended it
    lead = ""  # the last few characters that the template wrote before it
    calls: Sequence[dict[str, Any]] | None = ()  # None if the model's format for them is unknown

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each has `name` and `arguments`. One that cannot be read has an empty name."""
        require(
            self.calls is not None,
            "This model's format for tool calls is unknown. Give its tokenizer_config.json a "
            "response_template, as transformers' guide to response parsing shows.",
        )
        return list(self.calls or ())


def tidy(messages: Any) -> list[Message]:
    """Check an environment's messages. Gives each a content list, with its images loaded."""
    shape = 'Messages must be a list like [{"role": "user", "content": "..."}], not '
    require(isinstance(messages, list | tuple), f"{shape}{messages!r:.80}.")
    tidied = []
    for message in messages:
        content = message.get("content") if isinstance(message, dict) else None
        if content is None and isinstance(message, dict) and message.get("tool_calls"):
            content = ""
        if not isinstance(content, str | list) or not isinstance(message.get("role"), str):
            raise UserError(f"{shape}[{message!r:.80}].")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        tidied.append({**message, "content": [tidy_part(part) for part in parts]})
    return tidied


def tidy_part(part: Any) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    require(kind == "image", f"A message part must be text or an image, not {part!r:.80}.")
    source: Any = next((part[k] for k in ("image", "path", "url") if part.get(k) is not None), None)
    try:
        image = open_image(source)
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"Cannot load the image {source!r:.120}.") from error
    return {"type": "image", "image": image}


def open_image(source: Any) -> Image.Image:
    if isinstance(source, np.ndarray):
        source = Image.fromarray(source)
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        source = Image.open(source)
    if isinstance(source, Image.Image):
        return ImageOps.exif_transpose(source).convert("RGB")
    return import_extra("transformers.image_utils", "dev").load_image(source)  # a URL, or base64


def text_of(message: Message) -> str:
    return "".join(part.get("text", "[image]") for part in message["content"])


def images_of(messages: list[Message]) -> list[Image.Image]:
    return [part["image"] for message in messages for part in message["content"] if "image" in part]


def check_reward(reward: Any, source: str) -> float:
    if getattr(reward, "shape", None) == ():  # a NumPy or PyTorch scalar
        reward = reward.item()
    require(
        isinstance(reward, numbers.Real) and math.isfinite(reward),
        f"{source} gave the reward {reward!r:.60}. A reward must be a finite number.",
    )
    return float(reward)
