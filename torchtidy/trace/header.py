"""The few facts that are taken from a trace's header. The rest may be private and is never kept."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

HEADER_KEYS = (
    "schemaVersion",
    "deviceProperties",
    "computeProperties",
    "distributedInfo",
    "baseTimeNanoseconds",
)


class Device(NamedTuple):
    id: int
    name: str = ""
    compute: tuple[int, int] | None = None  # AMD devices report one too, with another meaning
    warp_size: int | None = None


class Header(NamedTuple):
    devices: tuple[Device, ...] = ()  # every visible one, used or not
    rank: int | None = None
    world_size: int | None = None
    backend: str = ""
    base_ns: int = 0  # add this to a time before comparing it with another file's


def parse_header(values: Mapping[str, Any]) -> Header:
    devices = values.get("deviceProperties") or values.get("computeProperties")
    job = values.get("distributedInfo")
    job = job if isinstance(job, dict) else {}
    return Header(
        devices=tuple(
            _device(index, entry)
            for index, entry in enumerate(devices if isinstance(devices, list) else ())
            if isinstance(entry, dict)
        ),
        rank=whole_number(job.get("rank")),
        world_size=whole_number(job.get("world_size")),
        backend=_text(job.get("backend")),
        base_ns=whole_number(values.get("baseTimeNanoseconds")) or 0,
    )


def whole_number(value: object) -> int | None:
    """A count or an id, even if it was written in quotes or with a decimal point."""
    if type(value) is not int:
        try:
            value = msgspec.convert(value, int | None, strict=False)
        except (ValueError, msgspec.ValidationError):
            return None
    return value if isinstance(value, int) and 0 <= value < 2**63 else None


def _device(index: int, entry: Mapping[str, Any]) -> Device:
    number = whole_number(entry.get("id"))
    major = whole_number(entry.get("computeMajor", entry.get("major")))
    minor = whole_number(entry.get("computeMinor", entry.get("minor")))
    return Device(
        id=index if number is None else number,
        name=_text(entry.get("name")),
        compute=None if major is None else (major, minor or 0),
        warp_size=whole_number(entry.get("warpSize")),
    )


def _text(value: object) -> str:
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""
