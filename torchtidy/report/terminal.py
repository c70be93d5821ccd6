"""The summary for a terminal."""

from torchtidy.analysis.summary import Summary
from torchtidy.report import wording


def render(summary: Summary, *, color: bool = False) -> str:
    lines = [wording.headline(summary)]
    for finding in summary.findings + summary.minor:
        lines.append(
            f"{wording.saving(finding)} {finding.estimate} {finding.pattern} {wording.location(finding)}"
        )
        lines.append(f"    {finding.message}")
    return wording.printable("\n".join(lines + summary.warnings))
