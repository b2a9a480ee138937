"""Between chat messages and tokens, without ever rendering or encoding the history again."""

import re
from collections.abc import Callable
from typing import Any

import jinja2
import numpy as np
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING
from transformers.utils import logging

from shared.errors import UserError, describe, require
from shared.language.episodes import Segment
from shared.text_envs.messages import Message, images_of, text_of, tidy

REPLY = "REPLY7f3a9c"  # stands in for a reply, to find out what a template writes after one
PLAIN_TEMPLATE = (  # for base models, which ship none
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
TEXT_OUTPUTS = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}


def load_processor(model: str, config: Any, vision: bool, kwargs: dict[str, Any]) -> Any:
    if not vision:
        return AutoTokenizer.from_pretrained(model, **kwargs)
    try:
        return AutoProcessor.from_pretrained(model, **kwargs)
    except ImportError:  # its video half needs torchvision, and episodes have no video
        full: Any = PROCESSOR_MAPPING[type(config)]
        parts = [name for name in full.get_attributes() if name != "video_processor"]
        still: Any = type(full.__name__, (full,), {"get_attributes": classmethod(lambda _: parts)})
        return still.from_pretrained(model, **kwargs)


class Chat:
    """A model's tokenizer, template and limits. Takes messages that `tidy` has been over."""

    def __init__(self, model: str, processor_kwargs: dict[str, Any], max_context: int | None):
        logging.disable_progress_bar()
        try:
            self.config = AutoConfig.from_pretrained(model)
            self.vision = self.config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
            self.processor = load_processor(model, self.config, self.vision, processor_kwargs)
        except (OSError, ValueError, ImportError) as error:
            raise UserError(
                f"Cannot load --model {model} ({describe(error)[:300]}).\n"
                "Give a Hugging Face model's name, or a folder written by save_pretrained."
            ) from error
        # A Policy replaces this, since only its model knows the positions of an image's tokens.
        self.place: Callable[[Segment], Segment] = lambda segment: segment
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        if not self.processor.chat_template:
            print(f"{model} has no chat template: using plain 'User:' and 'Assistant:' lines.")
            self.processor.chat_template = PLAIN_TEMPLATE

        text_config = self.config.get_text_config()
        limit = getattr(text_config, "max_position_embeddings", None)
        self.max_context: int = max_context or limit or 4096
        require(not limit or self.max_context <= limit, f"--max-context exceeds {model}'s {limit}.")
        added = self.tokenizer.added_tokens_decoder
        special = {i: token.content for i, token in added.items() if token.special}
        self.special = re.compile("|".join(map(re.escape, special.values())) or "(?!)")

        # Only the stop ids are taken from the model's generation settings: never its top-k,
        # top-p or penalties, which would make sampling differ from scoring.
        try:
            listed = GenerationConfig.from_pretrained(model).eos_token_id
        except OSError:
            listed = getattr(text_config, "eos_token_id", None)
        closer = self.encode(self.after_reply([], add_generation_prompt=False).lstrip())[:1]
        stops = [*np.ravel(listed), self.tokenizer.eos_token_id, *special.keys() & closer]
        self.stop_ids = {int(i) for i in stops if i is not None}

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def as_text(self, text: str) -> str:
        """Break special-token strings with a zero-width space, so that they stay text."""
        return self.special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def render(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        require(self.vision or not images_of(messages), "Images need a vision-language --model.")
        shown = []
        for message in messages:
            parts = [
                {"type": "text", "text": self.as_text(p["text"])} if "text" in p else p
                for p in message["content"]
            ]
            content = parts if self.vision else self.as_text(text_of(message))
            shown.append({**message, "content": content})
        try:
            return self.processor.apply_chat_template(
                shown, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except jinja2.TemplateError as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(f"The chat template refuses the roles {roles}: {error}") from error

    def after_reply(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        """What the template writes from the end of a reply on.

        Cutting at a stand-in also works where a template rewrites earlier turns, as Qwen3's does.
        """
        earlier = tidy([{"role": "user", "content": "?"}, {"role": "assistant", "content": REPLY}])
        _, found, after = self.render(earlier + messages, add_generation_prompt).partition(REPLY)
        require(found, "The chat template drops the assistant's replies. Use another model.")
        return after

    def segment(self, text: str, messages: list[Message]) -> Segment:
        if not (images := images_of(messages)):
            return Segment(self.encode(text))
        inputs = self.processor(
            text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
        )
        pixels = {name: x for name, x in inputs.items() if name not in TEXT_OUTPUTS}
        return self.place(Segment(inputs["input_ids"][0].tolist(), pixels))

    def prompt(self, messages: list[Message], prefill: str) -> Segment:
        require(messages, "An environment's reset returned no messages.")
        return self.segment(self.render(messages) + prefill, messages)

    def observation(self, messages: list[Message], prefill: str, last_token: int) -> Segment:
        """From the end of one reply to the start of the next."""
        text = self.after_reply(messages)
        if last_token in self.stop_ids:  # the model may have closed its turn itself
            text = re.sub(r"^\s*" + re.escape(self.decode([last_token])), "", text)
        return self.segment(text + prefill, messages)

    def reply(self, tokens: list[int], start: int) -> str:
        """The text of `tokens[start:]`, without a final stop token."""
        end = len(tokens) - (tokens[-1] in self.stop_ids)
        # Some tokenizers drop the leading space of a text, so decode from one token earlier.
        before, whole = self.decode(tokens[start - 1 : start]), self.decode(tokens[start - 1 : end])
        return whole[len(before) :] if whole.startswith(before) else self.decode(tokens[start:end])
