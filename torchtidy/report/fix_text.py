"""What `torchtidy fix` proved, and a finding's fix, in the words that all formats share."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from torchtidy.model.finding import Finding
from torchtidy.model.fix import Fix, TriedChange
from torchtidy.report import wording

HEADERS = ("", "Change", "Where", "Why")


class ShownFix(NamedTuple):
    remark: str  # to follow its heading
    text: str
    language: str


class Hunk(NamedTuple):
    file: str
    line: int
    removed: list[str]
    added: list[str]


def headline(fix: Fix) -> str:
    kept = sum(change.kept for change in fix.changes)
    if not kept:
        return "No change was kept." if fix.changes else "Nothing was found to change."
    low, high = map(wording.times, fix.speedup_range)
    return (
        f"{wording.times(fix.speedup)} faster ({low} to {high}) with {wording.counted(kept, 'change')}, "
        f"proven by a rerun. The numbers are {fix.numbers}."
    )


def rows(fix: Fix) -> list[tuple[str, str, str, str]]:
    return [_row(change) for change in sorted(fix.changes, key=lambda change: not change.kept)]


def shown_fix(finding: Finding) -> ShownFix:
    return (
        ShownFix("", finding.patch, "diff")
        if finding.patch
        else ShownFix(", a sketch", finding.fix, "python")
    )


def changed_lines(patch: str) -> str:
    """A diff without its headers and context."""
    return "\n".join(
        f"{mark}{line}"
        for hunk in hunks(patch)
        for mark, lines in zip("-+", hunk[2:], strict=True)
        for line in lines
    )


def hunks(patch: str) -> Iterator[Hunk]:
    """Each run of changed lines in the diff of one file."""
    header, *parts = re.split(r"^@@ -(\d+).* @@.*\n", patch, flags=re.MULTILINE)
    file = header.partition("\n")[0].removeprefix("--- a/").rstrip("\t")
    for start, body in zip(parts[::2], parts[1::2], strict=True):
        number = int(start)
        lines = (line.removesuffix("\r") for line in body.split("\n") if line[:1] in (" ", "-", "+"))
        for is_context, run in groupby(lines, key=lambda line: line[0] == " "):
            marked = list(run)
            old, new = ([line[1:] for line in marked if line[0] != other] for other in "+-")
            if not is_context:
                yield Hunk(file, number, old, new)
            number += len(old)


def _row(change: TriedChange) -> tuple[str, str, str, str]:
    where = wording.place(change.file, change.line)
    return ("kept" if change.kept else "dropped", change.title, where, change.reason)
