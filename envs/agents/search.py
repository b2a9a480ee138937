"""`--env search`: answer a question by searching a corpus with BM25, or at a search endpoint.

The answer earns its F1 against the right one, but only after at least one search.
"""

import functools
import random
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from envs.agents.corpus import TEXT_COLUMNS, Bm25, Endpoint, passages_of
from envs.agents.data import as_list, cell, once, pick, question_of, take_split
from envs.agents.stored import Stored, is_large, stream_rows
from envs.agents.tools import OBSERVATION_CHARS, Reset, Step, Tools, cut, finish, prompt
from shared.errors import require
from shared.text_envs.tables import Row, read_rows

HITS = 3
CURLY_QUOTES = "\u2018\u2019\u201c\u201d"
CITIES = "Oslo Lima Cairo Rome Tokyo Delhi Paris Seoul Berlin Dublin Sydney Madrid".split()  # noqa: SIM905
JOBS = "baker pilot nurse judge farmer painter singer dentist tailor chemist".split()  # noqa: SIM905


def invented_names(rng: random.Random, count: int) -> list[str]:
    starts, ends = [c + v for c in "BDFGKLMNPRSTV" for v in "aeio"], ["l", "n", "r", "s"]
    names = [a + c + v + e for a in starts for c in "dlmnrv" for v in "aio" for e in ends]
    return rng.sample(names, count)


def generated_rows() -> list[Row]:
    """The default data: facts about invented people. One question in four needs two searches."""
    rng, rows = random.Random(0), []
    names = invented_names(rng, 600)
    for i, (name, firm) in enumerate(zip(names[:300], names[300:], strict=True)):
        job, city, year = rng.choice(JOBS), rng.choice(CITIES), rng.randrange(1900, 2000)
        context = [[name, [f"a {job}, born in {city} in {year}."]], [firm, [f"{name}'s firm."]]]
        question, answer = [
            (f"In which city was {name} born?", city),
            (f"In which year was {name} born?", year),
            (f"What is the job of {name}?", job),
            (f"In which city was the owner of {firm} born?", city),
        ][i % 4]
        rows.append(Row({"question": question, "answer": answer, "context": context}))
    return rows


def words_of(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation + CURLY_QUOTES))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def f1(given: str, right: str) -> float:
    """HotpotQA's: over words, except that yes and no get no partial credit."""
    a, b = words_of(given), words_of(right)
    if a != b and any(side in (["yes"], ["no"], ["noanswer"]) for side in (a, b)):
        return 0.0
    return 2 * (Counter(a) & Counter(b)).total() / max(1, len(a) + len(b))


def questions_in(data: str | None) -> list[Row]:
    return read_rows(data, ("question", "prompt")) if data else generated_rows()


@once
def load(data: str | None, split: str, holdout: float) -> list[tuple[str, list[str]]]:
    problems = [
        (question_of(row), list(map(str, as_list(cell(row, "answer", "golden_answers")))))
        for row in questions_in(data)
    ]
    return take_split(problems, lambda problem: problem[0], split, holdout)


def distinct_passages(data: str | None, corpus: str | None) -> Iterator[str]:
    file, seen = corpus or data, set()
    expected = (*TEXT_COLUMNS, "context") if corpus else ("question", "prompt")
    for row in stream_rows(file, expected) if file else generated_rows():
        for passage in passages_of(row) if corpus or row.get("context") else ():
            if hash(passage) not in seen:
                seen.add(hash(passage))
                yield passage
    require(seen, f"{data} has no context column to search. Pass --env-kwargs corpus=FILE.")


def read_corpus(data: str | None, corpus: str | None) -> Sequence[str]:
    """The corpus file's passages, or else those that come with the questions."""
    passages = functools.partial(distinct_passages, data, corpus)
    return Stored([str(corpus or data)], passages) if is_large(corpus or data) else list(passages())


@once
def load_index(data: str | None, corpus: str | None, endpoint: str | None) -> Bm25 | Endpoint:
    require(not (corpus and endpoint), "Pass a corpus or an endpoint, not both.")
    return Endpoint(endpoint) if endpoint else Bm25(read_corpus(data, corpus))


class Search:
    max_new_tokens, max_turns = 256, 4
    guided = native = False
    index: Any  # has search(query, count)

    def __init__(
        self,
        data: str | None = None,
        split: str = "train",
        holdout: float = 0.1,
        corpus: str | None = None,
        endpoint: str | None = None,
        guided: bool = False,
        native: bool = False,
    ) -> None:
        self.problems, self.guided, self.native = load(data, split, holdout), guided, native
        self.index = load_index(None if corpus else data, corpus, endpoint)

    @classmethod
    def build_caches(cls, **options: Any) -> None:
        """A large corpus is indexed now, once for all processes, and under no time limit."""
        if is_large(options.get("corpus") or options.get("data")):
            cls(**options)

    def search(self, query: str) -> str:
        """Find passages."""
        self.searched = True
        hits = [cut(hit, OBSERVATION_CHARS // HITS - 10) for hit in self.index.search(query, HITS)]
        return "\n".join(hits) or "Nothing found."

    def answer(self, text: str) -> str:
        """Give the final answer, in a few words."""
        self.given: str | None = text
        return ""

    def begin(self, question: Any, source: str = "") -> Reset:
        require(not (self.guided and self.native), "guided starts ReAct replies, not native calls.")
        self.tools = Tools(self.search, self.answer, native=self.native)
        self.searched, self.given = False, None
        return prompt(f"Search, then answer.\n{self.tools.instructions}", question, source)

    def reset(self, *, seed: int) -> Reset:
        question, self.answers = pick(self.problems, seed)
        return self.begin(question)

    @property
    def prefill(self) -> str:
        """`guided` starts each reply, for models too small to find the format."""
        tool, argument = ("answer", "text") if self.searched else ("search", "query")
        return f'Action: {tool}\nInput: {{"{argument}": "' if self.guided else ""

    def score(self, given: str) -> Step:
        overlap = max(f1(given, answer) for answer in self.answers)
        return finish(overlap if self.searched else 0.0, success=overlap == 1)

    def step(self, reply: str) -> Step:
        observation = self.tools.react(reply)
        return self.tools.observe(observation) if self.given is None else self.score(self.given)
