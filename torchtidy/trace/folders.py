"""Finds the files in a folder that may be traces."""

import os
import re
from collections.abc import Iterator

from torchtidy.errors import TorchtidyError

_TRACE_SUFFIX = re.compile(r"\.(?:json|trace)(?:\.(?:gz|gzip|zst|zstd|tmp))*\Z", re.IGNORECASE)
_TRACE_START = re.compile(
    rb'\x1f\x8b|\x28\xb5\x2f\xfd|\W*[{\[].*"(?:traceEvents|schemaVersion|ph)"', re.DOTALL
)
_NOT_OURS = {"__pycache__", "node_modules", "site-packages"}


def candidates_in(folder: str) -> list[str]:
    """In name order, at any depth: a TensorBoard log folder keeps traces in one folder per run."""
    found = [path for path in _files(folder) if _TRACE_SUFFIX.search(path) or _starts_like_a_trace(path)]
    return sorted(found, key=natural_order)


def natural_order(path: str) -> list[tuple[int, str]]:
    """A key that puts rank2 before rank10."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", path)]


def _files(top: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        if error.filename == top:
            raise TorchtidyError(f"cannot read {top}: {str(error.strerror).lower()}")

    for folder, subfolders, names in os.walk(top, onerror=refuse):
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and name not in _NOT_OURS]
        for path in (os.path.join(folder, name) for name in names if not name.startswith(".")):
            # A pipe would block for ever. A dangling link is kept, so that it gets named.
            if os.path.isfile(path) or not os.path.exists(path):
                yield path


def _starts_like_a_trace(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return bool(_TRACE_START.match(file.read(1024).replace(b"\0", b"")))
    except OSError:
        return False
