"""`--env retrieve`: `search`, with passages found by their E5 embeddings instead of their words."""

from dataclasses import dataclass, field
from typing import Any

from envs.agents.corpus import Dense
from envs.agents.data import once
from envs.agents.search import Search, read_corpus


@once
def load_index(data: Any, corpus: Any, encoding: Any, encoder: str, device: str) -> Dense:
    return Dense(read_corpus(data, corpus, encoding), encoder, device)


@dataclass(eq=False, kw_only=True)
class Retrieve(Search):
    endpoint: None = field(default=None, init=False)  # not one of its options
    encoder: str = "intfloat/e5-small-v2"
    encoder_device: str = "cpu"

    def load_index(self, data: str | None) -> Dense:
        return load_index(data, self.corpus, self.data_encoding, self.encoder, self.encoder_device)
