"""Rows from JSON Lines, JSON, CSV, TSV, Parquet and data sets, as people really save them.

A checkpoint holds a digest of its rows. To parse a cell differently is to stop runs resuming.
"""

import ast
import csv
import glob
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from shared.errors import UserError, describe, import_extra, require, say
from shared.storage.files import read_log

T = TypeVar("T")
Records = Iterable[tuple[str, Any]]  # where in the file, and what stands there
Columns = Mapping[str, tuple[str, ...]]

# Each field of a problem, and the columns that may hold it. The first that a row fills counts.
COLUMNS: Columns = {
    "prompt": ("messages", "prompt", "question", "problem", "conversations"),
    "answer": ("answer", "final_answer", "ground_truth", "reward_model.ground_truth", "solution"),
    "images": ("images", "image"),
    "system_prompt": ("system", "system_prompt"),
    "tools": ("tools",),
    "template_kwargs": ("chat_template_kwargs", "template_kwargs"),
    "stop": ("stop",),
}
DATASET = re.compile(r"(?s)(?P<place>.*?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.:%\[\]+-]+))?")
FILE_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".gz", ".gzip")
SAVED_EPISODES = re.compile(rb'\{"step": \d+, "split": "\w+", "env": ')  # how a run's log begins
SPLITS = {"train": ["train"], "validation": ["validation", "valid", "val", "test", "dev"]}
NAME_THE_ENCODING = (
    "Save it as UTF-8, or name its encoding: --data-encoding utf-16 for Excel's Unicode text, "
    "--data-encoding cp1252 for its plain CSV."
)


class Row(dict[str, Any]):
    """A row whose column names ignore letter case and the spaces around them."""

    separator = decimal_mark = ""  # of its file, if that is CSV

    def __init__(self, values: Any = (), where: str = "", folder: str = "") -> None:
        """`where` is its file and line, and `folder` is where the paths of its images start."""
        super().__init__({str(name).strip(): value for name, value in dict(values).items()})
        self.where, self.folder = where, folder

    def spelled(self, name: Any) -> Any:
        if super().__contains__(name):
            return name
        return next((key for key in self if key.lower() == str(name).strip().lower()), name)

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self.spelled(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self.spelled(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self.spelled(name), default)


# ---- From files to rows ----


def read_rows(
    name: str, expected: tuple[str, ...], encoding: str | None = None, split: str = "train"
) -> list[Row]:
    """From a file, a pattern of files, or a data set, of which `split` may choose a part.

    `expected` names the columns, in lower case, of which a CSV file has at least one.
    """
    if is_dataset(name):
        rows = list(rows_of(name, dataset_records(name, split)))
    else:
        rows = []
        for file in [name] if os.path.exists(name) else sorted(glob.glob(name)) or [name]:
            rows += rows_of(file, file_records(Path(file), expected, encoding))
    require(rows, f"{name} has no rows.")
    return rows


def stream_rows(file: str) -> Iterator[Row]:
    """From JSON or JSON Lines in UTF-8, gzipped or not, that is too large to hold whole."""
    ijson = import_extra("ijson", "search")
    try:
        with open_bytes(Path(file)) as source:
            start = source.read(4096)
            first = start.lstrip(b"\xef\xbb\xbf \r\n\t")  # ijson takes no BOM
            source.seek(len(start) - len(first))
            prefix = "item" if first.startswith(b"[") else ""
            records = ijson.items(source, prefix, multiple_values=True, use_float=True)
            yield from rows_of(file, numbered(records))
    except (OSError, EOFError, zlib.error, ValueError, ijson.JSONError) as error:
        why = f"Cannot read {file} as JSON in UTF-8 ({describe(error)[:200]})."
        raise UserError(f"{why}\nIs it in another encoding? {NAME_THE_ENCODING}") from error


def rows_of(name: str, records: Records) -> Iterator[Row]:
    """Blank records are left out."""
    folder = os.path.dirname(name.rstrip("/"))
    for where, record in records:
        match record:  # Open-Reasoner-Zero's rows are pairs of messages
            case [{"value": question}, {"ground_truth": {"value": answer}}]:
                record = {"question": question, "answer": answer}
        if not isinstance(record, dict):
            raise UserError(f"{name}, {where}: a row must be a JSON object.")
        if any(value not in (None, "") for value in record.values()):
            row = record if isinstance(record, Row) else Row(record)
            row.where, row.folder = f"{name}, {where}", folder
            yield row


def numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def file_records(path: Path, expected: tuple[str, ...], encoding: str | None) -> Records:
    try:
        with open_bytes(path) as file:
            raw = file.read()
        if SAVED_EPISODES.match(raw) and path.suffix == ".jsonl":  # a crash may have torn a line
            return ((f"line {number}", row) for number, row in read_log(path))
        if raw.startswith(b"PAR1"):
            parquet = import_extra("pyarrow.parquet", "parquet")
            return numbered(parquet.read_table(io.BytesIO(raw)).to_pylist())
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from error
    text = decode(raw, path, encoding or "UTF-8")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    require(text.strip(), f"{path} is empty.")
    looks_like_json = suffix not in (".csv", ".tsv") and text.lstrip()[0] in "[{"
    if suffix in (".json", ".jsonl") or looks_like_json:
        return json_records(text, path)
    return csv_records(text, path, expected)


def decode(raw: bytes, path: Path, encoding: str) -> str:
    def refusal(text_before: str, why: str) -> UserError:
        line = len(re.split(r"\r\n?|\n", text_before))
        cause = f"{path}, line {line}: this is not {encoding} text ({why})."
        return UserError(f"{cause}\n{NAME_THE_ENCODING}")

    try:
        text = raw.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise UserError(f"--data-encoding {encoding} is no encoding that Python knows.") from None
    except UnicodeDecodeError as error:
        raise refusal(raw[: error.start].decode(encoding, "replace"), error.reason) from error
    if "\0" in text:  # as UTF-16 does, when it is read a byte at a time
        raise refusal(text.partition("\0")[0], "it holds a NUL")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")  # DOS's end of file
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)  # pasted from a chat
    return fenced[1] if fenced else text


def json_records(text: str, path: Path) -> Records:
    """One array of objects, or objects one after another."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    while at < len(text):
        if text[at].isspace():
            line, at = line + (text[at] == "\n"), at + 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            broken = error.lineno if text[at] == "[" else line
            raise UserError(f"{path}, line {broken}: broken JSON ({error.msg}).") from error
        yield from numbered(value) if isinstance(value, list) else [(f"line {line}", value)]
        line, at = line + text.count("\n", at, end), end


def csv_records(text: str, path: Path, expected: tuple[str, ...]) -> Records:
    """The header is the first line that names an expected column. It shows the separator too."""
    csv.field_size_limit(2**31 - 1)
    lines = text.split("\n")
    headers = (
        (skipped, separator)
        for skipped, line in enumerate(lines[:30])
        for separator in ",\t;|"
        if {cell.strip(' "').lower() for cell in line.split(separator)} & set(expected)
    )
    skipped, separator = next(headers, (0, ""))
    require(
        separator,
        f"{path} has no column named {' or '.join(expected)}. It begins: {text.strip()[:60]!r}",
    )
    body = io.StringIO("\n".join(lines[skipped:]))
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        names = [name.strip() for name in next(reader)]
        named = [name.lower() for name in names if name]
        require(len(set(named)) == len(named), f"{path}, line {line}: a column is named twice.")
        line += 1
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and cells != names:
                require(
                    not any(cells[len(names) :]),
                    f"{path}, line {line}: {len(cells)} values for {len(names)} columns. "
                    f"Put quotes around text that contains {separator!r}.",
                )
                padded = zip(names, cells + [""] * len(names), strict=False)
                row = Row({name: cell for name, cell in padded if name})
                row.separator = separator
                yield f"line {line}", row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: broken quotes ({error}).") from error


def is_dataset(name: str) -> bool:
    """Whether it names a folder, or a data set on the Hugging Face Hub."""
    place = DATASET.fullmatch(name)["place"]  # type: ignore[index]
    on_hub = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", place) and not place.endswith(FILE_SUFFIXES)
    if on_hub and not Path(place).parent.exists():
        return True
    return os.path.isdir(place) and not os.path.isfile(name)


def dataset_records(name: str, purpose: str) -> Records:
    """`name` is PLACE[:CONFIG][@SPLIT]. Without a split, `purpose` chooses among SPLITS."""
    datasets = import_extra("datasets", "datasets")
    place, config, split = DATASET.fullmatch(name).groups()  # type: ignore[union-attr]
    saved = any(Path(place, mark).exists() for mark in ("state.json", "dataset_dict.json"))
    require(not (saved and config), f"{place} was written by save_to_disk, and has no configs.")
    try:
        if saved:
            data = datasets.load_from_disk(place)
        else:
            data = datasets.load_dataset(place, config, split=split)
    except Exception as error:  # the Hub's, the network's and each format's own
        raise UserError(f"Cannot load {name} ({describe(error)[:300]}).") from error
    if not isinstance(data, dict):
        require(not (saved and split), f"{place} holds one split only. Leave out @{split}.")
        return numbered(data.to_list())
    usual = list(data) if len(data) == 1 else SPLITS[purpose]
    chosen = next((x for x in ([split] if split else usual) if x in data), None)
    require(chosen, f"{place} has the splits {', '.join(data)}. Name one, as {place}@SPLIT.")
    say(f"{name}: reading the split {chosen}")
    return numbered(data[chosen].to_list())


# ---- What a row holds ----


def map_rows(read: Callable[[Row], T], rows: Iterable[Row], what: str = "row") -> Iterator[T]:
    """`read(row)` for each, with a progress bar. An error names the row's file and line."""
    for row in tqdm(rows, f"Checking each {what}", unit=" rows", delay=1, mininterval=1):
        try:
            yield read(row)
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from error
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            raise UserError(f"{row.where}: unreadable {what} ({describe(error)}).") from error


def columns_with(moved: Mapping[str, Any], usual: Columns = COLUMNS) -> Columns:
    """The columns after --columns, which may call a field by any of its usual names."""
    fields = {name: field for field, names in COLUMNS.items() for name in names}
    for name in moved:
        require(name in fields, f"--columns has no {name}. It takes {', '.join(COLUMNS)}.")
    return {**usual} | {fields[name]: (str(column).lower(),) for name, column in moved.items()}


def fields_of(row: Mapping[str, Any], columns: Columns = COLUMNS) -> dict[str, Any]:
    """The fields that a row fills. A dot in a column's name reaches into an object."""
    cells, found = {name.lower(): value for name, value in row.items()}, {}
    for field, names in columns.items():
        for name in names:
            value = cells.get(name)
            if value is None and "." in name:
                outer, _, inner = name.partition(".")
                value = without_nulls(nested(cells.get(outer)))
                value = Row(value).get(inner) if isinstance(value, dict) else None
            if value is not None and value != "" and value != []:
                found[field] = value
                break
    return found


def nested(value: Any) -> Any:
    """A list or an object, which CSV holds as JSON or as Python prints it. Other values stay."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                if isinstance(parsed := parse(value.strip()), list | dict):
                    return parsed
    return value


def as_list(value: Any) -> list[Any]:
    value = nested(value)
    return value if isinstance(value, list) else [value]


def without_nulls(value: Any) -> Any:
    """Parquet pads each object with nulls, for the keys that only other rows have."""
    if isinstance(value, dict):
        return {key: without_nulls(x) for key, x in value.items() if x is not None}
    return [without_nulls(x) for x in value] if isinstance(value, list) else value
