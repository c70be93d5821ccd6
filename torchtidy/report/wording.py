"""The words and numbers that every format shares."""

import os
import re

from torchtidy.analysis.finding import Finding
from torchtidy.analysis.summary import Summary

SAFETY = {
    "exact": "The numbers stay the same, bit for bit.",
    "close": "The numbers stay the same up to rounding.",
    "changes-training": "The numbers change: check your metrics afterwards.",
}
ESTIMATE = {
    "measured": "Timed before and after the fix, at this run's shapes.",
    "modelled": "Worked out from the timeline, not timed.",
    "upper-bound": "What the matched work costs: the fix saves at most this.",
}
EVIDENCE = {
    "proven": "Shown by the recorded step.",
    "likely": "Inferred from profiler events, which hold no dataflow.",
}

# Control characters start terminal escapes, bidirectional marks reorder text, and surrogates cannot be encoded.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LIBRARY_PREFIX = re.compile(r"^.*[/\\](?:site|dist)-packages[/\\]")


def printable(text: str) -> str:
    """The text with its line breaks and tabs, and every other control character spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def duration(seconds: float) -> str:
    """Three significant digits, in the unit that suits."""
    if seconds == 0:
        return "0 ms"
    unit, scale = next(
        (pair for pair in (("s", 1.0), ("ms", 1e3)) if abs(seconds) * pair[1] >= 0.9995), ("µs", 1e6)
    )
    value = seconds * scale
    decimals = 0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:,.{decimals}f} {unit}"


def fraction(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0


def percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if 0 < abs(share) < 0.0995 else f"{share:.0%}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 9.995 else f"{ratio:,.1f}x"


def byte_change(change: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(change) >= size:
            return f"{change / size:+.1f} {unit}"
    return f"{change:+d} B"


def counted(number: float, noun: str) -> str:
    shown = f"{round(number, 1):,.10g}"
    return f"{shown} {noun}" if shown == "1" else f"{shown} {noun}s"


def relative(file: str) -> str:
    """The path from the working directory, where the file is beneath it."""
    return file.removeprefix(os.path.join(os.getcwd(), ""))


def short_path(file: str) -> str:
    """As `relative`, with an installed file named from its package down."""
    return _LIBRARY_PREFIX.sub("", relative(file))


def place(file: str | None, line: int | None) -> str:
    if file is None:
        return ""
    return short_path(file) if line is None else f"{short_path(file)}:{line}"


def location(finding: Finding) -> str:
    return place(finding.file, finding.line) or finding.module or ""


def location_notes(finding: Finding) -> list[str]:
    """What helps to find the code, beyond its file and line."""
    notes = []
    if finding.function and finding.file:
        notes.append(f"{'in' if finding.line_is_exact else 'somewhere in'} {finding.function}")
    if finding.module and finding.file:
        notes.append(f"module {finding.module}")
    if finding.user_file and (finding.user_file, finding.user_line) != (finding.file, finding.line):
        notes.append(f"called from {place(finding.user_file, finding.user_line)}")
    if finding.ranks:
        notes.append(f"{'rank' if len(finding.ranks) == 1 else 'ranks'} {ranges(finding.ranks)}")
    return notes


def ranges(numbers: list[int]) -> str:
    """Such as `0-3, 7`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def statement(finding: Finding) -> str:
    """The text of the finding's own line, or nothing where the source is unknown."""
    return next((line.text.strip() for line in finding.source if line.number == finding.line), "")


def bounded(finding: Finding, figure: str) -> str:
    return f"up to {figure}" if finding.estimate == "upper-bound" else figure


def saving(finding: Finding) -> str:
    return bounded(finding, duration(finding.saving_s))


def pass_outcome(finding: Finding) -> str:
    """What `optimize` does about a finding that has a pass."""
    if finding.pass_saving_s is not None:
        outcome = f"torchtidy.optimize saves {duration(finding.pass_saving_s)} with no edit."
        return f"{outcome} {sentence(finding.pass_note)}" if finding.pass_note else outcome
    if finding.pass_note:
        return f"No saving from torchtidy.optimize is claimed: {finding.pass_note.rstrip('.')}."
    return "The pass was not run on this match."


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?", "!")) else ".")


def period(summary: Summary) -> str:
    """What the times are per."""
    return "step" if summary.steps else "trace"


def subtitle(summary: Summary) -> list[str]:
    parts = [
        summary.device,
        counted(len(summary.ranks), "rank") if len(summary.ranks) > 1 else "",
        f"{counted(summary.steps, 'step')} profiled" if summary.steps else "no steps marked",
        counted(summary.kernels, "kernel") if summary.kernels else "",
    ]
    return [part for part in parts if part]


def best_step_s(summary: Summary) -> float:
    return summary.step_time_s - summary.total_saving_s


def total_is_bound(summary: Summary) -> bool:
    return any(finding.estimate == "upper-bound" for finding in summary.findings)


def headline(summary: Summary) -> str:
    takes = f"{'A step' if summary.steps else 'The trace'} takes {duration(summary.step_time_s)}"
    if not summary.findings:
        return f"{takes}, and nothing worth fixing was found."
    best = best_step_s(summary)
    if not 0 < best < summary.step_time_s:
        return f"{takes}."
    speedup = times(summary.step_time_s / best)
    if total_is_bound(summary):
        return f"{takes} and could take as little as {duration(best)} (up to {speedup} faster)."
    return f"{takes} and could take {duration(best)} ({speedup} faster)."


def skipped_by_reason(summary: Summary) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for skipped in summary.skipped:
        grouped.setdefault(skipped.reason, []).append(skipped.pattern)
    return grouped
