"""Text from anywhere, made safe to stand in HTML. The only tags that come out are made here."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from markdown_it import MarkdownIt
from markupsafe import Markup, escape
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from torchtidy.report import catalog, wording

_CLASSES: dict[Any, str] = {
    Comment: "c",
    Keyword: "k",
    Operator.Word: "k",
    String: "s",
    Number: "n",
    Name.Builtin: "f",
    Name.Function: "f",
    Name.Class: "f",
    Name.Decorator: "f",
}


def prose(plain: str) -> Markup:
    """One line, in which only what stood in backticks is formatted."""
    pieces = wording.code_spans(plain)
    return Markup().join(
        Markup("<code>{}</code>").format(text) if is_code else text for text, is_code in pieces
    )


def python_lines(code: str) -> list[Markup]:
    """Each line highlighted, with no tag left open across lines."""
    lines: list[list[str]] = [[]]
    for token, text in PythonLexer(stripnl=False, ensurenl=False).get_tokens(wording.printable(code)):
        look = next((name for kind, name in _CLASSES.items() if token in kind), None)
        for index, piece in enumerate(text.split("\n")):
            if index:
                lines.append([])
            lines[-1].append(f'<i class="{look}">{escape(piece)}</i>' if look and piece else escape(piece))
    return [Markup("".join(pieces)) for pieces in lines]


def python(code: str) -> Markup:
    return Markup("\n").join(python_lines(code))


def diff(patch: str) -> Markup:
    looks = {"+": "added", "-": "removed", "@": "c"}
    return Markup("\n").join(
        Markup('<i class="{}">{}</i>').format(looks[line[0]], line) if line[:1] in looks else escape(line)
        for line in wording.printable(patch).split("\n")
    )


def manual(markdown: str) -> Markup:
    return Markup(_markdown().render(catalog.demote(wording.printable(markdown), 2)))


@cache
def _markdown() -> MarkdownIt:
    """Without raw HTML, links or images, since a manual may come from anyone's pattern."""

    def highlight(code: str, language: str, _attributes: str) -> str:
        body = python(code.rstrip()) if language == "python" else escape(code.rstrip())
        return f'<pre tabindex="0"><code>{body}</code></pre>'

    parser = MarkdownIt("commonmark", {"html": False, "highlight": highlight})
    return parser.enable("table").disable(["link", "image", "autolink", "reference"])


def css_percent(part: float, whole: float) -> str:
    return f"{round(100 * min(max(wording.fraction(part, whole), 0), 1), 3):g}%"


def longest_spans(spans: Sequence[tuple[Any, ...]], most: int) -> list[tuple[Any, ...]]:
    """Those that matter most to the picture, in their order. A span begins with its start and its length."""
    return sorted(sorted(spans, key=lambda span: -span[1])[:most])
