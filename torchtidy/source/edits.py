"""A change to one source file, as plain data."""

from __future__ import annotations

import ast
import difflib
import io
import os
import tokenize
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

from torchtidy.safety import Safety

Position = tuple[int, int]  # the line from 1, and the character from 0


class NoEdit(Exception):
    """The fix cannot be made in this source, or might not hold beyond the recorded step. Say why."""


@dataclass(frozen=True, order=True)
class Splice:
    start: Position
    end: Position
    text: str


@dataclass(frozen=True)
class Edit:
    file: str
    original: str  # the text that the positions are in, with "\n" for every line end
    splices: tuple[Splice, ...]
    title: str  # in the imperative
    safety: Safety | None = None  # default: the finding's
    # These have a rerun compare what the changed statements compute, with or without the others.
    probes: tuple[Splice, ...] = ()

    def merged(self, other: Edit) -> Edit:
        splices = tuple(dict.fromkeys(self.splices + other.splices))
        if (self.file, self.original) != (other.file, other.original) or _overlap(splices):
            raise NoEdit("it overlaps another edit")
        return replace(self, splices=splices, probes=tuple(dict.fromkeys(self.probes + other.probes)))

    @cached_property
    def patch(self) -> str:
        """Raises `NoEdit` if the file has changed, or would no longer parse."""
        data = Path(self.file).read_bytes()
        return unified_diff(self.file, data, spliced(data, self.original, self.splices)).decode(
            errors="replace"
        )


def spliced(data: bytes, original: str, splices: Iterable[Splice]) -> bytes:
    """The file with the changes made, in its own encoding and line ends."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    lines = io.StringIO(data.decode(encoding), newline="").readlines()
    if [line.rstrip("\r\n") for line in lines] != original.removesuffix("\n").split("\n"):
        raise NoEdit("the file has changed since it ran")
    newline = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
    missing = "" if lines[-1].endswith(("\n", "\r")) else newline
    text, starts = "".join(lines) + missing, [0, *accumulate(map(len, [*lines[:-1], lines[-1] + missing]))]
    parts, done = [], 0
    for splice in sorted(dict.fromkeys(splices), key=lambda it: (it.start, it.end)):
        start, end = (starts[line - 1] + column for line, column in (splice.start, splice.end))
        parts += [text[done:start], splice.text.replace("\n", newline)]
        done = max(done, end)
    changed = ("".join(parts) + text[done:]).removesuffix(missing).encode(encoding)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(changed)
    except SyntaxError as error:
        raise NoEdit(f"the edited file would not parse: {error.msg}") from None
    return changed


def unified_diff(file: str | os.PathLike[str], before: bytes, after: bytes) -> bytes:
    """For `git apply` in the working directory."""
    name = os.fsencode(Path(os.path.relpath(os.path.realpath(file))).as_posix())
    name += b"\t" if b" " in name else b""
    old, new = (io.BytesIO(data).readlines() for data in (before, after))
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
    return b"".join(it if it.endswith(b"\n") else it + b"\n\\ No newline at end of file\n" for it in lines)


def _overlap(splices: Iterable[Splice]) -> bool:
    return any(first.end > second.start for first, second in pairwise(sorted(splices)))
