"""Splits a trace's JSON into its header and its events, a block at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from torchtidy.errors import TorchtidyError
from torchtidy.trace import foreign
from torchtidy.trace.records import Record, decode_record, decode_records
from torchtidy.trace.salvage import EVENT_KEYS, salvage_header, salvage_record

MAX_VALUE_BYTES = 64 << 20  # for one event, and for the header
# So many lost values, each too short to have been an event, are not worth going through.
_MOST_SCRAPS, _SCRAP_BYTES = 5000, 40
_HEADER_REACH = 1 << 18  # how far past a nested list of events the trace's own is looked for

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BARE_LIST = re.compile(rb"\s*\[(?=\s*[{\]])")
# Most likely the gap between two events. It may also lie in a string or a nested list, which decoding shows.
_GAP = re.compile(rb'\}[\s,]*(?=\{\s*"(?:%s)"\s*:)' % EVENT_KEYS.encode())
_ANY_GAP = re.compile(rb'\}\s*,\s*(?=\{\s*")')
_SEPARATORS = re.compile(rb"[\s,]*")
_LIST_END = re.compile(rb'\]\s*(?:,\s*(?:"[^"]*"\s*:|"[^"]*"?\s*\Z|\Z)|\}|\[\s*(?:\{|\Z)|\Z)')
_LAST_EVENT_END = re.compile(rb"\}(?=[\s,]*%s)" % _LIST_END.pattern)
_INVALID = (msgspec.DecodeError, UnicodeDecodeError)
# Only the extent of a value is wanted from this decoder, so it builds no numbers.
_scan = json.JSONDecoder(strict=False, parse_int=len, parse_float=len).raw_decode


@dataclass
class Damage:
    repaired: int = 0  # events
    lost: int = 0
    lost_bytes: int = 0
    cut_off: bool = False  # the list of events never closes
    header: bool = False
    second_trace: bool = False


class _Unfinished(Exception):
    """The text ends inside the value."""


class Document:
    """Iterates once over blocks of events. After that, `header` and `damage` are complete."""

    def __init__(self, path: str, blocks: Iterable[bytes]) -> None:
        self.header: dict[str, Any] = {}
        self.damage = Damage()
        self._path = path
        self._blocks = iter(blocks)
        self._text = b""  # read, but not yet decoded
        self._at_end = False
        self._list_closed = False

    def __iter__(self) -> Iterator[list[Record]]:
        try:
            head = self._read_head()
            while True:
                yield self._take_events()
                if self._list_closed or self._at_end:
                    break
                self._read_more("an event")
            while not (self._at_end or _EVENTS_KEY.search(self._text)):
                self._read_more("a header")
            self._decode_header(head, self._text)
        except RecursionError:
            raise TorchtidyError(
                f"{self._path} has JSON nested past the limit of about 1,000 levels"
            ) from None

    def _read_more(self, what: str) -> None:
        """At least double what is held, so that a long value is not scanned again for each block."""
        if len(self._text) > MAX_VALUE_BYTES:
            raise TorchtidyError(f"{self._path} has {what} over the limit of {MAX_VALUE_BYTES >> 20} MiB")
        parts, added = [self._text], 0
        for block in self._blocks:
            parts.append(block)
            added += len(block)
            if added > len(self._text) or added + len(self._text) > MAX_VALUE_BYTES:
                break
        else:
            self._at_end = True
        self._text = b"".join(parts)

    def _read_head(self) -> bytes | None:
        """Move past the bracket that opens the events. Gives the text up to it, or None for a bare list."""
        while True:
            self._read_more('no "traceEvents" list, or a header')
            text = self._text
            opening = text.lstrip()[:1]
            if found := _BARE_LIST.match(text):
                self._text = text[found.end() :]
                return None
            if opening == b"{" and (first := _EVENTS_KEY.search(text)):
                found = _outermost_events_key(text, first)
                if found is None and not self._at_end and len(text) < first.end() + _HEADER_REACH:
                    continue
                end = (found or first).end()
                self._text = text[end:]
                return text[:end]
            if self._at_end and not opening:
                raise TorchtidyError(f"{self._path} is empty")
            if self._at_end and b'"schemaVersion"' in text and not text.rstrip().endswith(b"}"):
                raise TorchtidyError(f"{self._path} is cut off before its first event")
            may_follow = opening == b"{" or text.strip() in (b"", b"[")
            if self._at_end or not may_follow or foreign.recognize(self._path, text):
                raise foreign.describe(self._path, text)

    def _take_events(self) -> list[Record]:
        """Decode the whole events that are held: all at once if possible, or else one by one."""
        gap = None if self._at_end else _last_gap(self._text)
        if gap:
            try:
                records = decode_records(b"".join((b"[", memoryview(self._text)[: gap.start() + 1], b"]")))
            except _INVALID:
                pass
            else:
                self._text = self._text[gap.end() :]
                return records
        return self._take_one_by_one()

    def _take_one_by_one(self) -> list[Record]:
        text = self._text
        records: list[Record] = []
        start = 0
        gap_at = -1
        while (start := _skip_separators(text, start)) < len(text):
            if _LIST_END.match(text, start):
                self._list_closed = True
                break
            if gap_at < start:
                gap_at = gap.start() if (gap := _GAP.search(text, start)) else len(text)
            try:
                if gap_at < len(text):
                    records.append(decode_record(text[start : gap_at + 1]))
                    start = gap_at + 1
                    continue
            except _INVALID:
                pass
            end = self._end_of_event(start, gap_at)
            if end is None:
                break
            records += self._decode_or_salvage(text[start:end])
            start = end
        self._text = text[start:]
        if self._at_end and not self._list_closed:
            self.damage.cut_off = True
            self.damage.lost += bool(self._text)
            self.damage.lost_bytes += len(self._text)
            self._text = b""
        return records

    def _end_of_event(self, start: int, gap_at: int) -> int | None:
        """None where the text that is held does not reach it."""
        text = self._text
        try:
            if (end := _end_of_value(text, start)) is not None:
                return end
        except _Unfinished:
            if not self._at_end:
                return None
        if gap_at < len(text):
            # Keys after the events may hold objects too, but never with a phase.
            last = _LAST_EVENT_END.search(text, start, gap_at)
            return last.end() if last and text.find(b'"ph"', gap_at) < 0 else gap_at + 1
        last = _LAST_EVENT_END.search(text, start) if self._at_end else None
        return last.end() if last else None

    def _decode_or_salvage(self, piece: bytes) -> list[Record]:
        try:
            return [decode_record(piece)]
        except _INVALID:
            record = salvage_record(piece)
        if record is None:
            self.damage.lost += 1
            self.damage.lost_bytes += len(piece)
            if self.damage.lost > max(_MOST_SCRAPS, self.damage.lost_bytes / _SCRAP_BYTES):
                raise TorchtidyError(f'{self._path} has something other than events in its "traceEvents"')
            return []
        self.damage.repaired += not _is_json(piece)
        return [record]

    def _decode_header(self, head: bytes | None, tail: bytes) -> None:
        if second := _EVENTS_KEY.search(tail):
            self.damage.second_trace = True
            tail = tail[: second.start()]
        if head is None:
            self.damage.second_trace |= b'"ph"' in tail
            return
        text = (head + (b"]}" if self.damage.cut_off else tail)).decode(errors="replace")
        try:
            self.header = json.loads(text, strict=False)
        except ValueError:
            self.header = salvage_header(text)
            self.damage.header = not self.damage.second_trace
            # Damage that looks like the end of the list leaves the later events here.
            if stranded := tail.count(b'"ph"'):
                self.damage.lost += stranded
                self.damage.lost_bytes += len(tail)


def _outermost_events_key(text: bytes, first: re.Match[bytes]) -> re.Match[bytes] | None:
    """A user's metadata may hold the key too. None if the header is damaged, or wraps the whole trace."""
    keys = islice(_EVENTS_KEY.finditer(text, first.start(), first.end() + _HEADER_REACH), 8)
    return next((key for key in keys if _is_json(text[: key.end()] + b"]}")), None)


def _skip_separators(text: bytes, start: int) -> int:
    found = _SEPARATORS.match(text, start)
    return found.end() if found else start


def _last_gap(text: bytes) -> re.Match[bytes] | None:
    reach = 2048
    while True:
        gaps = list(_ANY_GAP.finditer(text, max(len(text) - reach, 0)))
        if gaps or reach >= len(text):
            return gaps[-1] if gaps else None
        reach *= 8


def _end_of_value(text: bytes, start: int) -> int | None:
    """Where the JSON value at `start` ends, or None if it is damaged."""
    size = 2048
    while True:
        window = text[start : start + size].decode("latin-1")  # one character per byte
        try:
            return start + _scan(window)[1]
        except json.JSONDecodeError as error:
            if not (error.msg.startswith("Unterminated") or error.pos > len(window) - len("-Infinity")):
                return None
        if start + size >= len(text):
            raise _Unfinished
        size *= 8


def _is_json(piece: bytes) -> bool:
    try:
        msgspec.json.decode(piece.decode(), type=msgspec.Raw)
    except _INVALID:
        return False
    return True
