"""Reads a Kineto trace, and says what had to be repaired or was lost."""

import os

from torchtidy.errors import TorchtidyError
from torchtidy.trace.assemble import assemble
from torchtidy.trace.collect import Collector
from torchtidy.trace.document import Damage, Document
from torchtidy.trace.foreign import NotATrace
from torchtidy.trace.header import parse_header
from torchtidy.trace.stream import TextStream
from torchtidy.trace.trace import Trace


def read_trace(path: str | os.PathLike[str], *, progress: bool = False) -> Trace:
    """With `progress`, a read that takes a while shows a bar on a terminal or in a notebook."""
    source = os.fspath(path)
    stream = TextStream(source, progress=progress)
    document = Document(source, stream)
    collected = Collector()
    try:
        for records in document:
            collected.add(records)
    except TorchtidyError:
        if stream.fault:
            raise TorchtidyError(f"{source} cannot be unpacked: its compressed data {stream.fault}") from None
        raise

    damage = document.damage
    warnings = _warnings(damage, collected, stream.fault)
    trace = assemble(collected, parse_header(document.header), source, warnings)
    if len(trace.host) or len(trace.device) or len(trace.frames):
        return trace
    if damage.cut_off or damage.lost:
        raise TorchtidyError(
            f"{source} is {'cut off' if damage.cut_off else 'damaged'}, and no op in it is whole"
        )
    if collected.untimed:
        raise TorchtidyError(f"{source} has no event with a usable timestamp")
    if not collected.seen:
        raise TorchtidyError(f"{source} holds no events: was the profiler active while the model ran?")
    if "schemaVersion" not in document.header:
        raise NotATrace(source, "a list with no PyTorch op or kernel in it")
    trace.warnings.append("The trace holds no op and no kernel: nothing ran while the profiler was active.")
    return trace


def _warnings(damage: Damage, collected: Collector, fault: str | None) -> list[str]:
    warnings = []
    lost = f"{_events(damage.lost)} lost"
    if damage.lost:
        lost += f" ({damage.lost_bytes:,} bytes)"
    if damage.cut_off:
        cause = "is cut off" if fault != "is corrupt" else "is truncated by corrupt compressed data"
        warnings.append(
            f"The file {cause}: {_events(collected.seen)} read, {lost}, and whatever came later is missing. "
            "Device work is written last, so the device may look idler than it was."
        )
    elif fault:
        warnings.append(f"The file's compressed data {fault}, though its list of events is complete.")
    if damage.repaired or (damage.lost and not damage.cut_off):
        total = collected.seen + damage.lost
        warnings.append(f"The file is damaged: {damage.repaired:,} of {_events(total)} repaired, {lost}.")
    if damage.header:
        warnings.append(f"The file's header is damaged and was repaired: {_events(damage.lost)} lost.")
    if damage.second_trace:
        warnings.append("The file holds more than one trace, and only the first was read.")
    if collected.untimed:
        warnings.append(
            f"{_events(collected.untimed)} had no usable timestamp, so the analysis leaves that work out."
        )
    return warnings


def _events(count: int) -> str:
    return f"{count:,} event{'' if count == 1 else 's'}"
