"""Which findings fail a CI run."""

from torchtidy.analysis.finding import Finding
from torchtidy.analysis.summary import Summary
from torchtidy.report.pairing import pair_up


def failures(summary: Summary, *, above: float | None, baseline: Summary | None) -> list[Finding]:
    """Those that save more than the share `above` of a step, and that the baseline lacks."""
    if above is None and baseline is None:
        return []
    matched = summary.findings + summary.minor
    failing = summary.findings
    if above is not None:
        failing = [finding for finding in matched if finding.saving_s > above * summary.step_time_s]
    if baseline is None:
        return failing
    # A minor finding counts as known, or noise around the threshold would fail the run.
    known = {id(new) for _, new in pair_up(baseline.findings + baseline.minor, matched)}
    return [finding for finding in failing if id(finding) not in known]
