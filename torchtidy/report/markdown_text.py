"""Text from anywhere, made safe to stand in GitHub's Markdown."""

import html
import re
from collections.abc import Sequence

from tabulate import tabulate

from torchtidy.report import wording

# An underscore inside a word is no markup, and names read better without backslashes.
_MARKUP = re.compile(r"[\\`*\[\]~$]|(?<![^\W_])_|_(?![^\W_])|^[-+#=]|(?<=^\d)[.)](?= )")
# GitHub would notify a user, or make a link, for each of these.
_LIVE = re.compile(r"(\b(?:[a-z]+://|www\.)\S+|[\w.+-]*@[\w./-]+|(?<!\w)#\d+)", re.IGNORECASE)
_FENCED = re.compile(r"(^```\w*\n(?:(?! *```).*\n)*```$)", re.MULTILINE)
_BLOCK_MARK = re.compile(r"#+ | *(?:[-*]|\d+\.) | *")


def text(plain: str) -> str:
    """One line, in which only what stood in backticks is formatted."""
    return "".join(code(piece) if is_code else _prose(piece) for piece, is_code in wording.code_spans(plain))


def code(plain: str) -> str:
    line = wording.one_line(plain)
    if re.search(r"[`|<]", line):  # these would end the span or the table cell, or look like a tag
        return f"<code>{_escape(line)}</code>"
    return f"`{line}`" if line else ""


def block(plain: str, language: str = "text") -> str:
    longest = max(map(len, re.findall(r"`+", plain)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{wording.printable(plain)}\n{fence}"


def manual(markdown: str) -> str:
    """Keeps headings, lists and code. A manual may come from a third party's pattern or a stored report."""
    pieces = _FENCED.split(wording.printable(markdown))
    return "".join(
        piece if index % 2 else "\n".join(map(_manual_line, piece.split("\n")))
        for index, piece in enumerate(pieces)
    )


def table(rows: Sequence[Sequence[str]], headers: Sequence[str], *, right: Sequence[int] = ()) -> str:
    """The cells must be Markdown already. `right` lists the columns to align that way."""
    aligned = ["right" if column in right else "left" for column in range(len(headers))] if rows else None
    return tabulate(rows, headers, tablefmt="pipe", colalign=aligned, disable_numparse=True)


def folded(title: str, *blocks: str, is_open: bool = False) -> str:
    """`title` is plain text."""
    summary = html.escape(wording.one_line(title), quote=False)
    opening = f"<details{' open' * is_open}><summary>{summary}</summary>"
    return "\n\n".join([opening, *filter(None, blocks), "</details>"])


def _manual_line(line: str) -> str:
    mark = _BLOCK_MARK.match(line)
    assert mark is not None  # its last choice matches the empty string
    return mark[0] + text(line[mark.end() :])


def _prose(plain: str) -> str:
    pieces = _LIVE.split(plain)
    return "".join(code(piece) if index % 2 else _escape(piece) for index, piece in enumerate(pieces))


def _escape(plain: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", plain), quote=False).replace("|", "&#124;")
