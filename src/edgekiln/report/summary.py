"""Lays out the table with which a build ends, for a terminal and as Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

HEADINGS = ("Release", "Checkpoint", "Version", "Verdict", "Score", "MB", "Nearest gate")


@dataclass(frozen=True)
class Row:
    release: str
    checkpoint: str
    version: str
    verdict: str
    score: str
    size: str
    nearest: str
    details: list[str] = field(default_factory=list)  # What a reader needs to act on the verdict.

    @property
    def cells(self) -> list[str]:
        return [self.release, self.checkpoint, self.version, self.verdict, self.score, self.size, self.nearest]

    @property
    def is_good(self) -> bool:
        return self.verdict.startswith("PASS") and "NOT" not in self.verdict


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_text(rows: Sequence[Row]) -> str:
    return aligned([HEADINGS, *(row.cells for row in rows)])


def as_markdown(rows: Sequence[Row]) -> str:
    table = [HEADINGS, ["---"] * len(HEADINGS), *(list(map(_escaped, row.cells)) for row in rows)]
    lines = [f"| {' | '.join(cells)} |" for cells in table]
    for row in (row for row in rows if row.details):
        lines += ["", f"**{_escaped(row.release)}: {row.verdict}**", ""]
        lines += [f"{'  ' * line.startswith(' ')}- {_escaped(line)}" for line in row.details]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    """A sample's text must not become a link, a mention or a column."""
    plain = re.sub(r"([\\`*_|<>\[\]~&$])", r"\\\1", " ".join(text.split()))
    return re.sub(r"([@#]|:(?=//))", "\\1\u200b", plain)
