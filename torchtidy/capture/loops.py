"""Tells from bytecode whether running code is in a loop."""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType

from torchtidy.capture.tracing import frames_from
from torchtidy.source.places import is_framework


class Block:
    """The code that a `with` statement encloses. It holds no reference to the frame."""

    def __init__(self, frame: FrameType) -> None:
        self._frame_id = id(frame)
        self._code = frame.f_code
        self._entry = frame.f_lasti

    def entry_in(self, frame: FrameType) -> int | None:
        """Where the block begins, if this is its frame."""
        return self._entry if id(frame) == self._frame_id and frame.f_code is self._code else None

    def is_looping(self, innermost: FrameType, *, at_any_depth: bool) -> bool:
        """Whether a loop that began inside the block is running, in its own frame or in what it called."""
        in_callee = False
        for frame in frames_from(innermost):
            if self.entry_in(frame) is not None:
                return in_callee or _in_loop(frame, after=self._entry)
            if at_any_depth and not is_framework(frame.f_code.co_filename):
                in_callee = in_callee or _in_loop(frame, after=-1)
        return True  # entered from a helper that has since returned, so nothing can be told


def running_loops(innermost: FrameType, block: Block | None) -> set[tuple[int, CodeType, int]]:
    """Each loop that is running within the block, or else the script: its frame, code and start."""
    found = set()
    for frame in frames_from(innermost):
        code, entry = frame.f_code, block.entry_in(frame) if block else None
        if not is_framework(code.co_filename):
            starts = (start for start, end in _loops(code) if (entry or -1) < start <= frame.f_lasti <= end)
            found |= {(id(frame), code, start) for start in starts}
        if entry is not None or (code.co_name, frame.f_globals.get("__name__")) == ("<module>", "__main__"):
            break
    return found


def _in_loop(frame: FrameType, *, after: int) -> bool:
    return any(after < start <= frame.f_lasti <= end for start, end in _loops(frame.f_code))


@lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[tuple[int, int]]:
    # From 3.12 on, exception handlers stand at the end and jump back too.
    loops = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break
        if "JUMP" in instruction.opname and instruction.argval < instruction.offset:
            loops.append((instruction.argval, instruction.offset))
    return loops
