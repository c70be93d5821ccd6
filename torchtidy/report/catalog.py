"""What reports say about the patterns and passes that their findings link to."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torchtidy.fx.base import Case, Pass
from torchtidy.fx.registry import passes
from torchtidy.model.finding import Finding
from torchtidy.model.summary import Summary
from torchtidy.report import pass_results

_HEADING_OR_FENCE = re.compile(r"^```.*?^```|^(#+) ", re.MULTILINE | re.DOTALL)
_MOST_SHAPES = 3


@dataclass(frozen=True)
class PatternEntry:
    slug: str
    title: str
    manual: str


@dataclass(frozen=True)
class PassEntry:
    name: str
    safety: str
    manual: str
    headers: list[str]
    cases: list[list[str]]  # a row for each, with its stored results
    sources: str  # where those come from

    @property
    def command(self) -> str:
        return f"torchtidy bench {self.name} --device cuda"


def describe_pass(fix_pass: Pass[Any]) -> PassEntry:
    cases = fix_pass.cases()
    results = list(pass_results.columns(fix_pass.name, cases))
    headers = ["Case", "Inputs", "Timed", *(column.header for column in results)]
    rows = [
        [
            case.name,
            _inputs(case),
            "forward and backward" if case.backward else "forward",
            *(column.cells[position] for column in results),
        ]
        for position, case in enumerate(cases)
    ]
    sources = (
        " ".join(column.source for column in results) or "No results of these cases ship with torchtidy."
    )
    return PassEntry(fix_pass.name, fix_pass.safety, fix_pass.manual(), headers, rows, sources)


def _inputs(case: Case) -> str:
    shapes = ["×".join(map(str, shape)) or "scalar" for shape in case.shapes]
    more = len(shapes) - _MOST_SHAPES
    return ", ".join(shapes[:_MOST_SHAPES]) + f" and {more} more" * (more > 0) or "none"


def linked_passes(findings: Iterable[Finding]) -> dict[str, PassEntry]:
    """A stored report may name a pass that this release lacks, which then gets no link."""
    names = sorted({finding.fix_pass for finding in findings if finding.fix_pass})
    known = passes() if names else {}
    return {name: describe_pass(known[name]) for name in names if name in known}


def linked_patterns(summary: Summary, findings: Iterable[Finding]) -> dict[str, PatternEntry]:
    titles = {finding.pattern: finding.title for finding in findings}
    return {slug: PatternEntry(slug, titles[slug], summary.manuals.get(slug, "")) for slug in sorted(titles)}


def cuda_note(name: str, findings: Iterable[Finding]) -> str:
    """Whether this report holds a GPU timing of the pass."""
    for finding in findings:
        replay = finding.benchmark
        if finding.fix_pass == name and replay and replay.on_cuda and replay.checked:
            return f"The pass was measured on CUDA ({replay.device}) at the run's shapes. For these cases:"
    return "In this report the pass was not measured on CUDA. To time these cases on a GPU:"


def first_line(manual: str) -> str:
    return " ".join(manual.split("\n\n")[0].split())


def demote(manual: str, levels: int) -> str:
    """The manual with its headings lowered, to stand under a heading of the page."""
    return _HEADING_OR_FENCE.sub(lambda match: "#" * levels + match[0] if match[1] else match[0], manual)


def anchor(kind: str, name: object) -> str:
    return f"{kind}-{re.sub(r'[^A-Za-z0-9_-]', '-', str(name))}"
