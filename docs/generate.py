"""Writes patterns.md and passes.md from the classes' own text: `make docs`."""

from collections.abc import Iterator
from pathlib import Path

from torchtidy.fx.registry import passes
from torchtidy.report import catalog
from torchtidy.report.markdown import cases_table
from torchtidy.rules.discovery import patterns
from torchtidy.rules.pattern import Pattern

DOCS = Path(__file__).resolve().parent
NOTICE = (
    "<!-- Written by docs/generate.py from the classes' docstrings. Edit those, then run `make docs`. -->"
)

PATTERNS_INTRODUCTION = """\
A pattern is one kind of slow code. It becomes a finding only where its fix saves time in your run.
`torchtidy explain SLUG` prints an entry of this page. [Usage](usage.md#choosing-what-is-reported) shows how
to turn a pattern off, and [Reports](reports.md#reading-a-finding) explains the safety levels."""
PASSES_INTRODUCTION = """\
A pass rewrites an FX graph so that you get a pattern's fix without editing your code. `torchtidy.optimize`
runs them in the order of this page: see [Optimize](optimize.md). `torchtidy bench PASS` times a pass's cases,
and takes `--device cuda`. Each table gives the figures before → after the pass, as
[`make pass-results`](gpu.md#stored-results-of-the-pass-benchmarks) stored them."""


def pages() -> dict[str, str]:
    blocks = {"patterns.md": _patterns_page(), "passes.md": _passes_page()}
    return {name: "\n\n".join([NOTICE, *page]) + "\n" for name, page in blocks.items()}


def _built_in() -> dict[str, type[Pattern]]:
    return {slug: it for slug, it in patterns().items() if it.__module__.startswith("torchtidy.patterns.")}


def _patterns_page() -> Iterator[str]:
    yield "# Patterns"
    yield PATTERNS_INTRODUCTION
    rows = [
        f"| [{slug}](#{slug}) | {pattern.title} | {pattern.safety} | {_pass_link(pattern)} |"
        for slug, pattern in _built_in().items()
    ]
    yield "\n".join(["| Slug | Finds | Safety | Pass |", "|---|---|---|---|", *rows])
    for slug, pattern in _built_in().items():
        yield f"## {slug}"
        yield catalog.demote(pattern.manual(), 1)
        if pattern.fix_pass:
            yield f"The pass {_pass_link(pattern)} makes this change for you."


def _pass_link(pattern: type[Pattern]) -> str:
    return f"[{pattern.fix_pass}](passes.md#{pattern.fix_pass})" if pattern.fix_pass else ""


def _passes_page() -> Iterator[str]:
    yield "# Passes"
    yield PASSES_INTRODUCTION
    rows = [f"| [{name}](#{name}) | {it.safety} | {_pattern_links(name)} |" for name, it in passes().items()]
    yield "\n".join(["| Pass | Safety | Fixes |", "|---|---|---|", *rows])
    for entry in map(catalog.describe_pass, passes().values()):
        yield f"## {entry.name}"
        yield catalog.demote(entry.manual, 1)
        yield "### Benchmark"
        yield cases_table(entry)


def _pattern_links(name: str) -> str:
    return ", ".join(
        f"[{slug}](patterns.md#{slug})" for slug, it in _built_in().items() if it.fix_pass == name
    )


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text, encoding="utf-8")
