"""What the agents' tests share: skipping, scripted replies, and a tiny stand-in for E5."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest

BROWSER = (["miniwob"], ["chromium", "chromedriver"])
NEEDS = {  # packages, programs
    "code": (["math_verify"], ["bwrap"]),
    "search": (["bm25s"], []),
    "retrieve": ([], []),
    "vlm_qa": ([], []),
    "gui": BROWSER,
    "webshop": (["bm25s", "rapidfuzz"], []),
    "scienceworld": (["scienceworld"], ["java"]),
    "alfworld": (["alfworld"], []),
    "miniwob": BROWSER,
}


def need(agent):
    packages, programs = NEEDS[agent]
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    if missing := missing + [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"{agent} needs {', '.join(missing)}")
    if agent == "code":
        from envs.agents.sandbox import sandbox_works

        if not sandbox_works(optional=True):
            pytest.skip("this system does not let bubblewrap make its namespaces")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path / "cache"))


def call(tool, **arguments):
    return f"Thought: next.\nAction: {tool}\nInput: {json.dumps(arguments)}"


def text(result):
    """Of the last message that a reset or step returned."""
    content = result[0][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def outcome(result):
    """The reward and success of a step that must have ended the episode."""
    messages, reward, terminated, truncated, info = result
    assert (messages, terminated, truncated) == ([], True, False)
    return round(reward, 6), info["success"]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def tiny_encoder(folder, texts):
    """A random BERT that knows the words of `texts`. Its mean state is close to a bag of words."""
    import torch
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    splitter = pre_tokenizers.Whitespace()
    words = ["[PAD]", "[UNK]", *sorted({w for t in texts for w, _ in splitter.pre_tokenize_str(t)})]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = splitter
    hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]").save_pretrained(folder)
    sizes = {"hidden_size": 512, "intermediate_size": 8, "num_attention_heads": 1}
    model = hf.BertModel(hf.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes))
    with torch.no_grad():
        model.embeddings.word_embeddings.weight.normal_()
    model.save_pretrained(folder)
    return str(Path(folder).absolute())
