"""`--env retrieve`: `search`, with passages found by their E5 embeddings instead of their words."""

from envs.agents.corpus import Dense
from envs.agents.data import once
from envs.agents.search import Search, load, read_corpus

ENCODER = "intfloat/e5-small-v2"


@once
def load_index(data: str | None, corpus: str | None, encoder: str, device: str) -> Dense:
    return Dense(read_corpus(data, corpus), encoder, device)


class Retrieve(Search):
    def __init__(
        self,
        data: str | None = None,
        split: str = "train",
        holdout: float = 0.1,
        corpus: str | None = None,
        encoder: str = ENCODER,
        encoder_device: str = "cpu",
        guided: bool = False,
        native: bool = False,
    ) -> None:
        self.problems, self.guided, self.native = load(data, split, holdout), guided, native
        self.index = load_index(None if corpus else data, corpus, encoder, encoder_device)
