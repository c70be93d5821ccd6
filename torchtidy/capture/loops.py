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

    def is_looping(self, innermost: FrameType, *, at_any_depth: bool) -> bool:
        """Whether a loop that began inside the block is running, in its own frame or in what it called."""
        in_callee = False
        for frame in frames_from(innermost):
            if id(frame) == self._frame_id and frame.f_code is self._code:
                return in_callee or _in_loop(frame, after=self._entry)
            if at_any_depth and not is_framework(frame.f_code.co_filename):
                in_callee = in_callee or _in_loop(frame, after=-1)
        return True  # entered from a helper that has since returned, so nothing can be told


def running_loops(innermost: FrameType) -> set[tuple[int, CodeType, int]]:
    """Each loop that the program is in: its frame, its code and where it starts."""
    own = (frame for frame in frames_from(innermost) if not is_framework(frame.f_code.co_filename))
    return {
        (id(frame), frame.f_code, start)
        for frame in own
        for start, end in _loops(frame.f_code)
        if start <= frame.f_lasti <= end
    }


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
