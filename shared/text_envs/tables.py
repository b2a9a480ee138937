"""Reading rows from JSON Lines, JSON, CSV, TSV and Parquet, as people really save them."""

import codecs
import csv
import glob
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shared.errors import UserError, describe, import_extra, require
from shared.storage.files import read_log

SAVED_EPISODES = re.compile(rb'\{"step": \d+, "split": "\w+", "env": ')  # how a run's log begins
Records = Iterator[tuple[str, Any]]  # where in the file, and what stands there


class Row(dict[str, Any]):
    """A row whose column names ignore letter case and the spaces around them."""

    separator = ""  # of its file, if that is CSV

    def __init__(self, values: Any = (), where: str = "", decimal_mark: str = "") -> None:
        super().__init__({str(name).strip(): value for name, value in dict(values).items()})
        self.where, self.decimal_mark = where, decimal_mark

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


def decode(raw: bytes, path: Path) -> str:
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        try:
            text = raw.decode("cp1252")
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        print(f"{path} is not UTF-8: reading it as Windows-1252.")
    require("\0" not in text, f"{path} is not text. Use JSON Lines, JSON, CSV, TSV or Parquet.")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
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
        if isinstance(value, list):
            yield from ((f"row {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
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


def parquet_records(path: Path, raw: bytes | None = None) -> Records:
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        rows = parquet.read_table(io.BytesIO(raw) if raw else path).to_pylist()
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({describe(error)}).") from error
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def from_exchange(record: Any) -> Any:
    """Open-Reasoner-Zero's rows are pairs of messages: the question, then its ground truth."""
    match record:
        case [{"value": question}, {"ground_truth": {"value": answer}}]:
            return {"question": question, "answer": answer}
    return record


def file_records(path: Path, expected: tuple[str, ...]) -> Records:
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if path.suffix.lower() == ".gz" else raw
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from error
    if SAVED_EPISODES.match(raw) and path.suffix == ".jsonl":  # a crash may have torn a line
        return ((f"line {number}", row) for number, row in read_log(path))
    if raw.startswith(b"PAR1"):
        return parquet_records(path, raw)
    text, suffix = decode(raw, path), Path(path.name.lower().removesuffix(".gz")).suffix
    require(text.strip(), f"{path} is empty.")
    table = suffix in (".csv", ".tsv") or text.lstrip()[0] not in "[{"
    is_json = suffix in (".json", ".jsonl") or not table
    return json_records(text, path) if is_json else csv_records(text, path, expected)


def read_rows(file: str, expected: tuple[str, ...], split: str = "train") -> list[Row]:
    """From a file, a pattern of files, or a data set, of which `split` may choose a part.

    `expected` names the columns, in lower case, of which a table has at least one.
    """
    from shared.text_envs.datasets import dataset_records, is_dataset

    sources: dict[str, Records]
    if not Path(file).is_file() and is_dataset(file):
        numbered = enumerate(dataset_records(file, split), 1)
        sources = {file: ((f"row {number}", record) for number, record in numbered)}
    else:
        names = [file] if Path(file).exists() else sorted(glob.glob(file)) or [file]
        sources = {name: file_records(Path(name), expected) for name in names}
    rows = []
    for name, records in sources.items():
        for where, record in records:
            record = from_exchange(record)
            require(isinstance(record, dict), f"{name}, {where}: a row must be a JSON object.")
            if any(value not in (None, "") for value in record.values()):
                rows.append(record if isinstance(record, Row) else Row(record))
                rows[-1].where = f"{name}, {where}"
    require(rows, f"{file} has no rows.")
    return rows
