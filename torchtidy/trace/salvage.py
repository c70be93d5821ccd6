"""Recovers what it can from one event or header that is not valid JSON, or has values of the wrong type.

Kineto formats its output by hand, so damage stays inside one value. Instead of mending the text, each key
that matters is looked for on its own, and whatever lies between them is passed over.
"""

import json
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any

import msgspec

from torchtidy.trace.header import HEADER_KEYS
from torchtidy.trace.records import Arguments, Record, decode_record

EVENT_KEYS = "ph|cat|name|pid|tid|ts|dur|args|id|bp|s"

_RECORD_KEYS = frozenset(Record.__struct_fields__) - {"args"}
_ARGUMENT_KEYS = frozenset(Arguments.__struct_encode_fields__)
_KEY = re.compile(r'"([^"\\\n]{1,40})"\s*:\s*')
_PHASE = re.compile(r'"ph"\s*:\s*"\w"')
_VALUE_END = re.compile(r"\s*(?:[,}]|\Z)")
# Free text runs to the quote before the next key, whatever it holds.
_TEXT_ENDS = {
    "name": re.compile(rf'"(?=\s*,[\s,]*"(?:{EVENT_KEYS})"\s*:|\s*\}}\s*\Z)'),
    "Call stack": re.compile(r'"(?=\s*,[\s,]*"[\w ]+"\s*:|[\s,]*\}\s*[,}])'),
}
_decoder = json.JSONDecoder(strict=False, parse_float=Decimal, parse_constant=lambda _: None)
_UNREADABLE = (ValueError, ArithmeticError)


def salvage_record(piece: bytes) -> Record | None:
    if b"\0" * 16 in piece:  # a block that never reached the disk, with parts of two events around it
        return None
    text = piece.decode(errors="replace")
    try:
        fields = _decoder.decode(text)
    except _UNREADABLE:
        # With two phases, the damage has run two events together.
        if not text.endswith("}") or len(_PHASE.findall(text)) != 1:
            return None
        fields = _loose_fields(text, _RECORD_KEYS | _ARGUMENT_KEYS)
        fields["args"] = dict(fields)
        if fields.get("ph") == "X" and not fields.keys() >= _RECORD_KEYS - {"cat"}:
            return None
    return _record(fields) if isinstance(fields, dict) else None


def salvage_header(text: str) -> dict[str, Any]:
    fields = _loose_fields(text, HEADER_KEYS)
    if "distributedInfo" not in fields:
        job = text.partition('"distributedInfo"')[2]
        fields["distributedInfo"] = _loose_fields(job, ("backend", "rank", "world_size"))
    return fields


def _loose_fields(text: str, keys: Collection[str]) -> dict[str, Any]:
    """The first value of each of these keys, where it can be read."""
    fields: dict[str, Any] = {}
    wanted = set(keys)
    position = 0
    while wanted and (found := _KEY.search(text, position)):
        key, position = found[1], found.end()
        if key not in wanted:
            continue
        wanted.remove(key)
        if key in _TEXT_ENDS and text.startswith('"', position):
            if end := _TEXT_ENDS[key].search(text, position + 1):
                fields[key], position = _unescape(text[position + 1 : end.start()]), end.end()
            continue
        try:
            value, end_of_value = _decoder.raw_decode(text, position)
        except _UNREADABLE:
            continue
        if _VALUE_END.match(text, end_of_value):
            fields[key], position = value, end_of_value
    return fields


def _unescape(text: str) -> str:
    """Text that is no valid JSON string was never escaped, and is taken as it stands."""
    try:
        return str(_decoder.decode(f'"{text}"'))
    except ValueError:
        return text


def _record(fields: dict[str, Any]) -> Record | None:
    """The record, without the values that have the wrong type. None if one of those was needed."""
    arguments = fields.get("args")
    kept = {key: value for key, value in fields.items() if key in _RECORD_KEYS and value is not None}
    if isinstance(arguments, dict):
        kept["args"] = {key: value for key, value in arguments.items() if key in _ARGUMENT_KEYS}
    record = _convert(kept)
    if record is None and "args" in kept:
        kept["args"] = {key: value for key, value in kept["args"].items() if _convert({"args": {key: value}})}
        record = _convert(kept)
    return Record() if record is None and fields.get("ph") != "X" else record


def _convert(fields: dict[str, Any]) -> Record | None:
    # A decimal is written in quotes, which keeps every digit of a timestamp.
    text = json.dumps(fields, default=str, ensure_ascii=False)
    try:
        return decode_record(text.encode(errors="replace"))
    except msgspec.DecodeError:
        return None
