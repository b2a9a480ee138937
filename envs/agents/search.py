"""`--env search`: answer a question by searching a corpus with BM25, or at a search endpoint.

The answer earns its F1 against the right one, but only after at least one search.
"""

import random
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from envs.agents.corpus import TEXT_COLUMNS, Bm25, Endpoint, passages_of
from envs.agents.data import Agent, cell, once, pick, question_of, take_split
from envs.agents.stored import Stored, corpus_rows, is_large
from envs.agents.tools import OBSERVATION_CHARS, Reset, Step, Tools, cut, finish, prompt
from shared.errors import require
from shared.text_envs.tables import Row, as_list, map_rows, read_rows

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


def problem_of(row: Row) -> tuple[str, list[str]]:
    return question_of(row), list(map(str, as_list(cell(row, "answer", "golden_answers"))))


@once
def load(data: str | None, encoding: str | None, split: str, holdout: float) -> list[Any]:
    rows = read_rows(data, ("question", "prompt"), encoding) if data else generated_rows()
    return take_split(list(map_rows(problem_of, rows)), lambda p: p[0], split, holdout)


def distinct_passages(data: str | None, corpus: str | None, encoding: str | None) -> Iterator[str]:
    file, seen = corpus or data, set()
    expected = (*TEXT_COLUMNS, "context") if corpus else ("question", "prompt")
    rows = corpus_rows(file, expected, encoding) if file else generated_rows()
    for passages in map_rows(passages_of, (row for row in rows if corpus or row.get("context"))):
        for passage in passages:
            if hash(passage) not in seen:
                seen.add(hash(passage))
                yield passage
    require(seen, f"{file} has no context column to search. Pass --env-kwargs corpus=FILE.")


def read_corpus(data: str | None, corpus: str | None, encoding: str | None = None) -> Sequence[str]:
    """The corpus file's passages, or else those that come with the questions."""
    passages, file = distinct_passages(data, corpus, encoding), corpus or data
    return Stored([file, encoding], passages) if is_large(file) else list(passages)


@once
def load_index(data: Any, corpus: Any, encoding: Any, endpoint: str | None) -> Bm25 | Endpoint:
    require(not (corpus and endpoint), "Pass a corpus or an endpoint, not both.")
    return Endpoint(endpoint) if endpoint else Bm25(read_corpus(data, corpus, encoding))


@dataclass(eq=False, kw_only=True)
class Search(Agent):
    corpus: str | None = None
    endpoint: str | None = None
    guided: bool = False
    max_new_tokens, max_turns = 256, 4

    def __post_init__(self) -> None:
        self.problems = self.load_problems()
        # A corpus stands in for the questions' own passages, so both splits share one index.
        self.index = self.load_index(None if self.corpus else self.data)

    def load_problems(self) -> list[Any]:
        return load(self.data, self.data_encoding, self.split, self.holdout)

    def load_index(self, data: str | None) -> Any:
        """Something that has search(query, count)."""
        return load_index(data, self.corpus, self.data_encoding, self.endpoint)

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
