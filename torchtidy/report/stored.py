"""The JSON form of a report, which every later release must be able to load."""

import json
import os
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from torchtidy import __version__
from torchtidy.errors import TorchtidyError
from torchtidy.model.summary import Summary
from torchtidy.report.validation import validated

SCHEMA_VERSION = 1
_MAX_BYTES = 256 * 2**20


def to_dict(summary: Summary) -> dict[str, Any]:
    # The round trip turns tuples into lists, so that the dict equals what the file holds.
    body = json.loads(json.dumps(msgspec.to_builtins(summary, enc_hook=_plain_number)))
    return {"schema_version": SCHEMA_VERSION, "torchtidy_version": __version__, **body}


def render(summary: Summary) -> str:
    return json.dumps(to_dict(summary), indent=1) + "\n"


def load(path: str | os.PathLike[str]) -> Summary:
    data = _read_json(Path(path))
    _check_version(path, data)
    try:
        return validated(msgspec.convert(data, Summary, strict=False))
    except (msgspec.ValidationError, ValueError) as error:
        raise TorchtidyError(f"{path} is a damaged report: {error}") from None


def _plain_number(value: Any) -> Any:
    """Patterns work on numpy columns, so a figure may arrive as a numpy scalar."""
    return value.item()


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")


def _read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise TorchtidyError(f"cannot read {path}: {error.strerror}") from None
    hint = "write one with -o report.json"
    if not raw.strip():
        raise TorchtidyError(f"{path} is empty, not a report: {hint}")
    if len(raw) > _MAX_BYTES:
        raise TorchtidyError(f"{path} is over {_MAX_BYTES // 2**20} MiB, too large to be a report: {hint}")
    if raw.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):
        raise TorchtidyError(f"{path} is compressed, as traces are, and not a report: {hint}")
    try:
        return json.loads(raw, parse_constant=_refuse)  # from bytes, it copes with a BOM and with UTF-16
    except (ValueError, RecursionError) as error:
        if b"schema_version" in raw[:200]:
            raise TorchtidyError(f"{path} is a damaged report: {error}") from None
        raise TorchtidyError(f"{path} is not a report in JSON: {hint}") from None


def _check_version(path: str | os.PathLike[str], data: Any) -> None:
    keys = data.keys() if isinstance(data, dict) else ()
    if "traceEvents" in keys:
        raise TorchtidyError(f"{path} is a trace, not a report: run torchtidy analyze -o report.json on it")
    if "runs" in keys:
        raise TorchtidyError(f"{path} is SARIF, which cannot be loaded: save the report as .json")
    version = data.get("schema_version") if keys else None
    if not isinstance(version, (int, float)) or isinstance(version, bool) or version < 1:
        raise TorchtidyError(f"{path} is not a torchtidy report: it has no valid schema_version")
    if version > SCHEMA_VERSION:
        raise TorchtidyError(
            f"{path} has schema version {version}, newer than the {SCHEMA_VERSION} that "
            f"torchtidy {__version__} reads: upgrade torchtidy"
        )
