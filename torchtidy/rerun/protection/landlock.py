"""Has Linux refuse the writes that are not diverted, as those of native code and of other programs."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, the same on all architectures
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE_FILE, _REMOVE_FOLDER, _REMOVE_FILE, _MAKE_FILE, _MAKE_LINK = 1 << 1, 1 << 4, 1 << 5, 1 << 8, 1 << 12
_MOVE, _TRUNCATE = 1 << 13, 1 << 14
_FIRST_VERSION_WITH_MOVE = 2  # the one before forbids every move between folders


def allow_writes_only_in(folders: Iterable[str]) -> bool:
    """For this thread and all that it starts, for good. False where the kernel has no Landlock."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)
    if version < _FIRST_VERSION_WITH_MOVE:
        return False
    access = _WRITE_FILE | _REMOVE_FOLDER | _REMOVE_FILE | _MAKE_FILE | _MAKE_LINK | _MOVE
    access |= _TRUNCATE if version > _FIRST_VERSION_WITH_MOVE else 0
    rules = libc.syscall(_CREATE_RULESET, struct.pack("=Q", access), ctypes.c_size_t(8), 0)
    for folder in folders:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_PATH)
            libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
            os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_restricted: bool = libc.syscall(_RESTRICT_SELF, rules, 0) == 0
    os.close(rules)
    return is_restricted
