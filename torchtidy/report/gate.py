"""Which findings fail a CI run."""

from torchtidy.model.finding import Finding
from torchtidy.model.summary import Summary
from torchtidy.report.pairing import counterparts


def failures(summary: Summary, *, above: float | None, baseline: Summary | None) -> list[Finding]:
    """Those that save more than the share `above` of a step, and that the baseline lacks."""
    if above is None and baseline is None:
        return []
    failing = summary.findings
    if above is not None:
        matched = summary.findings + summary.minor
        failing = [finding for finding in matched if finding.saving_s > above * summary.step_time_s]
    if baseline is None:
        return failing
    known = {id(new) for _, new in counterparts(baseline, summary)}
    return [finding for finding in failing if id(finding) not in known]
