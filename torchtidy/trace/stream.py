"""A file's text as blocks of UTF-8, however it was compressed or encoded."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

from torchtidy.errors import TorchtidyError
from torchtidy.trace.progress import progress_bar

BLOCK_BYTES = 1 << 19
MAX_TEXT_BYTES = 32 << 30
MAX_EXPANSION = 800  # real traces expand 10 to 50 times
EXPANSION_GRACE_BYTES = 32 << 20
MAX_LAYERS = 3

_GZIP = b"\x1f\x8b"
_ZSTD = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE = b"\x2a\x4d\x18"  # after one byte; parallel compressors begin with such a frame
_SIZE_ADVICE = "record fewer steps, or without stacks"


class TextStream:
    """Iterates over a file once. Where its compression breaks off, so does the text, and `fault` says why."""

    def __init__(self, path: str, *, progress: bool = False) -> None:
        self.path = path
        self.fault: str | None = None
        self._progress = progress
        self._errors: tuple[type[Exception], ...] = (EOFError, zlib.error, gzip.BadGzipFile)

    def __iter__(self) -> Iterator[bytes]:
        try:
            with ExitStack() as stack:
                yield from _as_utf8(self._blocks(stack))
        except OSError as error:
            raise TorchtidyError(
                f"cannot read {self.path}: {(error.strerror or str(error)).lower()}"
            ) from None

    def _blocks(self, stack: ExitStack) -> Iterator[bytes]:
        file = stack.enter_context(open(self.path, "rb"))  # noqa: SIM115
        size = os.fstat(file.fileno()).st_size if file.seekable() else 0
        if size > MAX_TEXT_BYTES:
            raise self._too_large()
        label = f"Reading {os.path.basename(self.path)}"
        advance_to = stack.enter_context(progress_bar(label, size, "B", wanted=self._progress))
        total = 0
        for block in self._decompressed(file, stack):
            total += len(block)
            consumed = file.tell() if size else total
            if total > MAX_TEXT_BYTES:
                raise self._too_large()
            if total > max(EXPANSION_GRACE_BYTES, MAX_EXPANSION * consumed):
                raise TorchtidyError(
                    f"{self.path} expands to over {MAX_EXPANSION} times its size, which is past the limit"
                )
            advance_to(consumed)
            yield block

    def _decompressed(self, source: Any, stack: ExitStack) -> Iterator[bytes]:
        pieces: list[bytes] = []
        held = 0
        try:
            for _ in range(MAX_LAYERS):
                source = self._unwrap(source, stack)
            # `read` would throw away what it had gathered on meeting damage.
            while piece := source.read1(BLOCK_BYTES):
                pieces.append(piece)
                held += len(piece)
                if held >= BLOCK_BYTES:
                    yield b"".join(pieces)
                    pieces, held = [], 0
        except self._errors as error:
            self.fault = "ends early" if isinstance(error, EOFError) else "is corrupt"
        if pieces:
            yield b"".join(pieces)

    def _unwrap(self, source: Any, stack: ExitStack) -> Any:
        magic = source.peek(4)[:4]
        if magic.startswith(_GZIP):
            return stack.enter_context(gzip.GzipFile(fileobj=source, mode="rb"))
        if magic == _ZSTD or magic[1:] == _ZSTD_SKIPPABLE:
            import zstandard

            self._errors += (zstandard.ZstdError,)
            reader: Any = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
            return stack.enter_context(io.BufferedReader(reader))
        return source

    def _too_large(self) -> TorchtidyError:
        return TorchtidyError(f"{self.path} is over the limit of {MAX_TEXT_BYTES >> 30} GiB: {_SIZE_ADVICE}")


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    encoding = json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from blocks
    else:
        yield from map(str.encode, codecs.iterdecode(chain([first], blocks), encoding, "replace"))
