"""A comparison of two reports, for a terminal."""

from collections import Counter
from collections.abc import Iterator

from torchtidy.report import wording
from torchtidy.report.comparison import Comparison, FindingChange
from torchtidy.report.terminal import Style
from torchtidy.report.wording import duration

_LOOKS = {"gone": "green", "new": "red", "changed": "yellow"}
_NOISE = 1.25  # how far apart two runs of the same code can be, one after the other


def render(comparison: Comparison, style: Style) -> str:
    lines = style.wrap(_step_time(comparison), "bold") + style.wrap(_saving(comparison))
    for caveat in _caveats(comparison):
        lines += style.wrap(f"warning: {caveat}", "yellow")
    if not comparison.changes:
        return "\n".join([*lines, "", "Neither report has a finding."])
    counts = Counter(change.status for change in comparison.changes)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    rows = [_row(change, style) for change in comparison.changes]
    table = style.table(rows, ("status", "saving before", "after", "pattern", "where"), right=(1, 2))
    return "\n".join([*lines, "", *table, "", f"Findings: {tally}."])


def _step_time(comparison: Comparison) -> str:
    before, after = comparison.before.step_time_s, comparison.after.step_time_s
    text = f"Step time: {duration(before)} → {duration(after)}"
    if min(before, after) <= 0 or before == after:
        return text
    ratio = wording.times(max(before, after) / min(before, after))
    if max(before, after) / min(before, after) <= _NOISE:
        return f"{text} (within the noise of separate runs: `torchtidy compare` can tell)"
    return f"{text} ({ratio} {'faster' if after < before else 'slower'})"


def _saving(comparison: Comparison) -> str:
    achieved = f"achieved {duration(comparison.achieved_s)}"
    if not comparison.predicted_s:
        return f"Saving: none predicted, since no finding was fixed; {achieved}"
    predicted = duration(comparison.predicted_s)
    fixed = (change.before for change in comparison.changes if change.before and change.predicted_s)
    if any(finding.estimate == "upper-bound" for finding in fixed):
        predicted = f"up to {predicted}"
    share = comparison.achieved_s / comparison.predicted_s
    return f"Saving: predicted {predicted}, {achieved}" + (f" ({share:.0%} of it)" if share > 0 else "")


def _caveats(comparison: Comparison) -> Iterator[str]:
    before, after = comparison.before, comparison.after
    if before.device != after.device:
        yield f"the devices differ: {before.device or 'unknown'} and {after.device or 'unknown'}"
    if not (before.steps and after.steps):
        yield "a trace without steps is timed as a whole, so the times compare only if both did the same work"


def _row(change: FindingChange, style: Style) -> tuple[str, ...]:
    before, after = change.before, change.after
    notes = []
    if before and after and wording.location(before) != wording.location(after):
        moved_file = wording.file_name(before.file) != wording.file_name(after.file)
        if moved_file or before.line != after.line:
            notes.append(f"was {wording.location(before) if moved_file else f'line {before.line}'}")
    if before and after and change.status == "changed" and before.count != after.count:
        notes.append(f"{before.count:,.10g} → {wording.counted(after.count, 'time')}")
    note = style.paint(f" ({wording.one_line(', '.join(notes))})", "dim") if notes else ""
    return (
        style.paint(change.status, _LOOKS.get(change.status, "dim")),
        wording.saving(before) if before else "-",
        wording.saving(after) if after else "-",
        style.paint(wording.one_line(change.finding.pattern), "bold"),
        style.place(change.finding) + note,
    )
