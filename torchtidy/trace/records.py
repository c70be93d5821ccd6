"""Kineto's events as they are in the file. Keys that are not named here are skipped unparsed."""

from typing import Any, cast

import msgspec
from msgspec import Raw, Struct, field

_NULL = cast("Raw", b"null")  # plain bytes are quicker to join
_Sizes = list[list[int | list[int]]]  # of each argument, which may be a list of tensors

# Arguments that repeat from event to event. They stay JSON text until someone asks for them.
_COLLECTIVE_KEYS = {
    "collective": "Collective name",
    "elements": "In msg nelems",
    "group_size": "Group size",
    "group": "Process Group Name",
}
HOST_KEYS = {
    "dims": "Input Dims",
    "old_dims": "Input dims",
    "types": "Input type",
    "strides": "Input Strides",
    "concrete": "Concrete Inputs",
    "call_stack": "Call stack",
    **_COLLECTIVE_KEYS,
}
DEVICE_KEYS = {
    "device": "device",
    "stream": "stream",
    "bytes": "bytes",
    "grid": "grid",
    "block": "block",
    **_COLLECTIVE_KEYS,
}


class Arguments(Struct, gc=False, frozen=True, rename=HOST_KEYS | DEVICE_KEYS):
    correlation: int = -1
    external_id: int = field(default=-1, name="External id")
    old_external_id: int = field(default=-1, name="external id")
    record_id: int = field(default=-1, name="Record function id")
    sequence: int = field(default=-1, name="Sequence number")
    forward_thread: int = field(default=0, name="Fwd thread id")

    dims: Raw = _NULL
    old_dims: Raw = _NULL
    types: Raw = _NULL
    strides: Raw = _NULL
    concrete: Raw = _NULL
    call_stack: Raw = _NULL
    device: Raw = _NULL
    stream: Raw = _NULL
    bytes: Raw = _NULL
    grid: Raw = _NULL
    block: Raw = _NULL
    collective: Raw = _NULL
    elements: Raw = _NULL
    group_size: Raw = _NULL
    group: Raw = _NULL

    allocated: Raw = field(default=_NULL, name="Bytes")
    address: Raw = field(default=_NULL, name="Addr")
    total_allocated: Raw = field(default=_NULL, name="Total Allocated")
    device_type: Raw = field(default=_NULL, name="Device Type")
    device_id: Raw = field(default=_NULL, name="Device Id")


class Record(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Raw = _NULL  # may have more digits than a float holds
    dur: float = 0.0
    args: Arguments = Arguments()


# Not strict, since some writers quote their numbers.
decode_records = msgspec.json.Decoder(list[Record], strict=False).decode
decode_record = msgspec.json.Decoder(Record, strict=False).decode

# What msgspec raises on text that it cannot take.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def host_arguments(of: list[Arguments]) -> list[bytes]:
    """Each event's values in the order of `HOST_KEYS`. Spelled out, this takes half the time of a getter."""
    join = b",".join
    return [
        join(
            (a.dims, a.old_dims, a.types, a.strides, a.concrete, a.call_stack,
             a.collective, a.elements, a.group_size, a.group)
        )
        for a in of
    ]  # fmt: skip


def device_arguments(of: list[Arguments]) -> list[bytes]:
    """In the order of `DEVICE_KEYS`."""
    join = b",".join
    return [
        join((a.device, a.stream, a.bytes, a.grid, a.block, a.collective, a.elements, a.group_size, a.group))
        for a in of
    ]


def decode_arguments(values: bytes, keys: dict[str, str]) -> dict[str, Any]:
    """The arguments under their names in the file, from their values joined by commas."""
    try:
        decoded = msgspec.json.decode(f"[{values.decode(errors='replace')}]")
    except DECODE_ERRORS:
        return {}
    arguments = {key: value for key, value in zip(keys.values(), decoded, strict=True) if value is not None}
    if "Input dims" in arguments:
        arguments["Input Dims"] = arguments.pop("Input dims")
    for key in arguments.keys() & {"Input Dims", "Input Strides"}:
        try:
            arguments[key] = msgspec.convert(arguments[key], _Sizes, strict=False)
        except msgspec.ValidationError:
            del arguments[key]
    return arguments
