"""MkDocs hooks, so that pages written for a git host also build as a site.

The README becomes the front page, linked source files become pages, and formulas become MathML.
"""

import html
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)\)")


def front_page() -> str:
    """The README, with its links as a page in docs/ would have them."""
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.sub(r"\]\((?!\w+:|#)", "](../", text).replace("](../docs/", "](")


def listing(name: str) -> str:
    path = ROOT / name
    if path.is_dir():
        files = sorted(x.name for x in path.iterdir() if x.is_file())
        return f"# {name}\n\n" + "".join(f"- `{file}`\n" for file in files)
    language = "python" if path.suffix == ".py" else "text"
    return f"# {name}\n\n`````{language}\n{path.read_text(encoding='utf-8')}`````\n"


def on_files(files: Any, config: Any) -> None:
    files.append(File.generated(config, "index.md", content=front_page()))
    pages = [file.content_string for file in files.documentation_pages()]
    for name in sorted({name for page in pages for name in OUTSIDE.findall(page)}):
        if (ROOT / name).exists():  # or else the link is reported as broken
            files.append(File.generated(config, f"source/{name}.md", content=listing(name)))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    is_source = page.file.src_uri.startswith("source/")
    return markdown if is_source else OUTSIDE.sub(r"](source/\1.md)", markdown)


def on_page_content(content: str, **_: Any) -> str:
    def mathml(formula: re.Match) -> str:
        display = "block" if formula[1] == "div" else "inline"
        return convert(html.unescape(formula[2]), display=display)

    return re.sub(r'(?s)<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', mathml, content)
