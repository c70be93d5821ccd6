"""The manuals of patterns and passes, for a terminal."""

from collections.abc import Iterator

from torchtidy.errors import unknown_name
from torchtidy.fx.registry import passes
from torchtidy.report import catalog, wording
from torchtidy.report.terminal import Style
from torchtidy.rules.discovery import patterns
from torchtidy.rules.pattern import Pattern


def index(style: Style) -> str:
    pattern_rows = [
        (style.paint(slug, "bold"), style.paint(pattern.title), style.paint(pattern.fix_pass or ""))
        for slug, pattern in patterns().items()
    ]
    pass_rows = [
        (style.paint(name, "bold"), catalog.first_line(fix_pass.manual()))
        for name, fix_pass in passes().items()
    ]
    return "\n".join(
        [
            *style.table(pattern_rows, ("pattern", "what it finds", "pass"), right=()),
            "",
            *style.table(pass_rows, ("pass", "what it rewrites"), right=()),
            "",
            style.paint("For the manual of one: torchtidy explain NAME", "dim"),
        ]
    )


def entry(name: str, style: Style) -> str:
    """A name can be both a pattern and its pass."""
    sections = []
    if name in patterns():
        sections.append(_pattern(patterns()[name], style))
    if name in passes():
        sections.append(_pass(catalog.describe_pass(passes()[name]), style))
    if not sections:
        raise unknown_name("pattern", name, {*patterns(), *passes()})
    return "\n\n".join("\n".join(section) for section in sections)


def _pattern(pattern: type[Pattern], style: Style) -> Iterator[str]:
    yield style.paint(f"{pattern.slug}: {pattern.title}", "bold")
    yield ""
    yield from _manual(pattern.manual(), style)
    yield ""
    yield f"Safety: {pattern.safety}. {wording.SAFETY[pattern.safety]}"
    if name := pattern.fix_pass:
        yield f"Pass: {name}, which torchtidy.optimize applies. Time it with: torchtidy bench {name}"
    yield f"To silence it on a line: # torchtidy: ignore[{pattern.slug}]"


def _pass(entry: catalog.PassEntry, style: Style) -> Iterator[str]:
    yield style.paint(f"The pass {entry.name} ({entry.safety})", "bold")
    yield ""
    yield from _manual(entry.manual, style)
    yield ""
    yield style.paint(f"Benchmark: torchtidy bench {entry.name}", "bold")
    yield from style.table(entry.cases, entry.headers, right=())
    yield from style.wrap(entry.sources, "dim", most=10)


def _manual(markdown: str, style: Style) -> Iterator[str]:
    in_code = False
    for line in markdown.split("\n"):
        if line.lstrip().startswith("```"):
            in_code = not in_code
        elif in_code:
            yield style.paint(f"    {line}".rstrip(), "cyan")
        elif line.startswith("#"):
            yield style.paint(line.lstrip("# "), "bold")
        else:
            yield style.paint(line)
