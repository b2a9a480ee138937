"""Sample episodes for people to read: in transcripts.jsonl, in TensorBoard and in the terminal."""

import textwrap
from pathlib import Path
from typing import Any

from shared.errors import printable
from shared.language.episodes import Episode
from shared.storage.files import append_rows, cut_log, read_log


def as_lines(row: dict[str, Any], limit: int) -> str:
    """Indented, so that Markdown shows it as it is, and with control characters spelled out."""
    lines = [f"{row['env']}: reward {row['reward']:g}, {row['ending']}"]
    for message in row["messages"]:
        text = message["content"]
        text = text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
        lines.append(f"{message['role']}: {text}")
    return textwrap.indent(printable("\n".join(lines)), "    ", lambda _: True)


class Transcripts:
    def __init__(self, folder: Path, board: Any, step: int) -> None:
        self.path, self.board = folder / "transcripts.jsonl", board
        cut_log(self.path, step)
        for _, row in read_log(self.path):
            self.plot(row)

    def plot(self, row: dict[str, Any]) -> None:
        self.board.add_text(f"transcripts/{row['pick']}", as_lines(row, 10_000), row["step"])

    def write(self, step: int, episodes: list[Episode]) -> str:
        """Keep the best and the worst episode. Returns the best, cut to fit a terminal."""
        ranked, rows = sorted(episodes, key=lambda episode: episode.reward), []
        for pick, episode in (("best", ranked[-1]), ("worst", ranked[0])):
            messages = [{"role": role, "content": text} for role, text in episode.transcript]
            outcome = {"env": episode.env, "reward": episode.reward, "ending": episode.ending}
            rows.append({"step": step, "pick": pick, **outcome, "messages": messages})
            self.plot(rows[-1])
        append_rows(self.path, rows)
        return as_lines(rows[0], 200)
