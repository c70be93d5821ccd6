"""How much one session of the profiler may hold."""

import os

from torchtidy.errors import TorchtidyError

VARIABLE = "TORCHTIDY_CAPTURE_MIB"
_DEFAULT_MIB = 512
# The profiler takes most of this as it stops, when it is too late to look, so events are counted instead.
_BYTES_PER_EVENT = 4800
MARK_WEIGHT = 0.6  # a line's mark has no shapes
EVENTS_PER_AUTOGRAD_NODE = 7
DEVICE_FACTOR = 1.5  # for the launches and kernels that come with an op


def capture_mib() -> int:
    text = os.environ.get(VARIABLE) or str(_DEFAULT_MIB)
    if not text.strip().isdecimal() or int(text) < 1:
        raise TorchtidyError(f"{VARIABLE} must be a whole number of MiB, 1 or more, not {text!r}")
    return int(text)


def most_events() -> int:
    return (capture_mib() << 20) // _BYTES_PER_EVENT
