"""The summary for a terminal: the verdict, a line per finding, and the largest in full, within one screen."""

import os
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from tabulate import tabulate

from torchtidy.model.finding import Finding
from torchtidy.model.summary import Summary
from torchtidy.report import wording
from torchtidy.report.wording import one_line

_SCREEN_LINES = 40
_WIDTH = 100
_TABLE_ROWS = 8
_WARNINGS = 4
_FIX_LINES = 7
_ASCII = str.maketrans({"µ": "u", "→": "->", "·": "|", "…": "...", "×": "x", "±": "+/-"})
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


@dataclass(frozen=True)
class Style:
    """Turns text from anywhere into terminal text. The only escapes that come out are its own."""

    color: bool = False
    width: int = _WIDTH

    @classmethod
    def of(cls, stream: TextIO) -> "Style":
        if not stream.isatty():
            return cls()
        color = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        return cls(color, max(60, min(shutil.get_terminal_size().columns, 120)))

    def paint(self, text: str, look: str = "") -> str:
        text = wording.printable(text)
        return f"\x1b[{_CODES[look]}m{text}\x1b[0m" if self.color and look else text

    def wrap(self, text: str, look: str = "", *, indent: str = "", most: int = 3) -> list[str]:
        lines = textwrap.wrap(
            one_line(text),
            self.width,
            initial_indent=indent,
            subsequent_indent=indent or "  ",
            max_lines=most,
            placeholder=" …",
            break_on_hyphens=False,
        )
        return [self.paint(line, look) for line in lines]

    def place(self, finding: Finding) -> str:
        """`file:line` as editors' terminals know it, and a hyperlink for the others."""
        if finding.file is None:
            return self.paint(wording.clipped(one_line(finding.module or wording.on_ranks(finding)), 40))
        file = one_line(wording.relative(finding.file))
        shown = self.paint(file if finding.line is None else f"{file}:{finding.line}", "cyan")
        if self.color and os.path.isfile(finding.file):
            return f"\x1b]8;;{Path(finding.file).resolve().as_uri()}\x1b\\{shown}\x1b]8;;\x1b\\"
        return shown

    def table(
        self, rows: Sequence[Sequence[str]], headers: Sequence[str], *, right: Sequence[int]
    ) -> list[str]:
        """The cells must be painted already. `right` lists the columns to align that way."""
        aligned = ["right" if column in right else "left" for column in range(len(headers))]
        text = tabulate(rows, headers, tablefmt="plain", colalign=aligned, disable_numparse=True)
        header, *lines = (line.rstrip() for line in text.split("\n"))
        return [self.paint(header, "dim"), *lines]


def show(summary: Summary, stream: TextIO, *, saved: bool = False) -> None:
    write(render(summary, Style.of(stream), saved=saved), stream)


def write(text: str, stream: TextIO) -> None:
    print(encodable(text, stream), file=stream, flush=True)


def encodable(text: str, stream: TextIO) -> str:
    """The text in signs that the stream's encoding can hold."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text


def render(summary: Summary, style: Style | None = None, *, saved: bool = False) -> str:
    """`saved` leaves out the advice to save the report."""
    style = style or Style()
    blocks = [_opening(summary, style), _table(summary, style), _ranks(summary, style)]
    closing = _closing(summary, style, saved)
    room = _SCREEN_LINES - sum(len(block) + 1 for block in (*blocks, closing) if block)
    for number, finding in enumerate(summary.findings, 1):
        details = _details(number, finding, summary, style)
        room -= len(details) + 1
        if room < 0 and number > 1:
            break
        blocks.append(details)
    return "\n\n".join("\n".join(block) for block in (*blocks, closing) if block)


def _opening(summary: Summary, style: Style) -> list[str]:
    about = " · ".join(filter(None, [wording.file_name(summary.source), *wording.subtitle(summary)]))
    lines = style.wrap(f"torchtidy: {about}", "dim", most=2)
    if breakdown := summary.breakdown:
        lines += style.wrap(wording.verdict(breakdown), most=4)
        lines += style.wrap(" · ".join(wording.shares(breakdown)), "dim")
    return lines + style.wrap(wording.headline(summary), "bold")


def _table(summary: Summary, style: Style) -> list[str]:
    if not summary.findings:
        return []
    rows = [
        (
            str(number),
            style.paint(wording.saving(finding), "green"),
            wording.times(finding.speedup),
            finding.estimate,
            style.paint(one_line(finding.pattern), "bold"),
            style.place(finding) or "-",
        )
        for number, finding in enumerate(summary.findings[:_TABLE_ROWS], 1)
    ]
    lines = style.table(rows, ("#", "saves", "speedup", "estimate", "pattern", "where"), right=(0, 1, 2))
    return lines + _more(len(summary.findings) - len(rows), style)


def _ranks(summary: Summary, style: Style) -> list[str]:
    rows = [*map(wording.rank_cells, wording.notable_ranks(summary, _TABLE_ROWS))]
    if not rows:
        return []
    lines = style.table(rows, wording.RANK_HEADERS, right=(0, 1, 2, 3))
    lines += _more(len(summary.ranks) - len(rows), style)
    # The evidence for a straggler belongs here, unless it is the first finding and so shown in full.
    straggler = next((it for it in (summary.findings + summary.minor) if it.pattern == "straggler"), None)
    if straggler is not None and [straggler] != summary.findings[:1]:
        lines += style.wrap(straggler.message, indent="  ", most=5)
    return lines


def _more(count: int, style: Style) -> list[str]:
    return [style.paint(f"     and {count} more", "dim")] if count else []


def _details(number: int, finding: Finding, summary: Summary, style: Style) -> list[str]:
    indent = "   "
    notes = [wording.frequency(finding, summary), *wording.location_notes(finding)]
    place = style.place(finding) if wording.location(finding) else ""  # the notes give the ranks
    lines = [f"{style.paint(f'{number}. {one_line(finding.title)}', 'bold')}  {place}".rstrip()]
    lines += style.wrap(", ".join(notes), "dim", indent=indent, most=2)
    if statement := one_line(wording.statement(finding)):
        lines.append(
            style.paint(wording.clipped(f"{indent}{finding.line} | {statement}", style.width), "yellow")
        )
    lines += style.wrap(finding.message, indent=indent, most=5)
    lines.append(style.paint(f"{indent}Fix ({finding.safety}):", "dim"))
    fix = wording.abridged(finding.fix, _FIX_LINES)
    lines += [style.paint(f"{indent}  {line}".rstrip(), "green") for line in fix.split("\n")]
    if finding.fix_pass:
        lines += style.wrap(f"Pass {finding.fix_pass}: {wording.pass_outcome(finding)}", indent=indent)
        lines += style.wrap(f"Benchmark: torchtidy bench {finding.fix_pass}", "dim", indent=indent)
    return lines


def _closing(summary: Summary, style: Style, saved: bool) -> list[str]:
    lines = []
    for warning in summary.warnings[:_WARNINGS]:
        lines += style.wrap(f"warning: {warning}", "yellow")
    folded = []
    if more := len(summary.warnings[_WARNINGS:]):
        folded.append(wording.counted(more, "more warning"))
    if summary.minor:
        folded.append(wording.counted(len(summary.minor), "minor finding"))
    if unchecked := {skipped.pattern for skipped in summary.skipped}:
        folded.append(f"{wording.counted(len(unchecked), 'pattern')} not checked")
    sentences = [f"{', '.join(folded)}."] if folded else []
    if (folded or summary.findings) and not saved:
        sentences.append("Save the report as .html or .md to see everything.")
    return lines + style.wrap(" ".join(sentences), "dim")
