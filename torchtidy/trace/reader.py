"""Reads a Kineto trace."""

import gzip
import os

import msgspec

from torchtidy.trace.assemble import assemble
from torchtidy.trace.collect import Collector
from torchtidy.trace.header import parse_header
from torchtidy.trace.records import decode_records
from torchtidy.trace.trace import Trace


def read_trace(path: str | os.PathLike[str], *, progress: bool = False) -> Trace:
    with open(path, "rb") as file:
        data = file.read()
    if data[:2] == b"\x1f\x8b":
        data = gzip.decompress(data)
    top = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    collected = Collector()
    collected.add(decode_records(top.pop("traceEvents")))
    header = parse_header({key: msgspec.json.decode(value) for key, value in top.items()})
    return assemble(collected, header, os.fspath(path), [])
