"""What tracers note on an FX node."""

import re
from functools import lru_cache
from typing import Any

from torch import fx

from torchtidy.source.places import Frame

_FRAME = re.compile(r'File "(.+)", line (\d+)')


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def frames_of(node: fx.Node) -> tuple[Frame, ...]:
    """Where the tracer saw the call, innermost first."""
    return _frames_in(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=1024)
def _frames_in(stack: str) -> tuple[Frame, ...]:
    return tuple(Frame(file, int(line)) for file, line in reversed(_FRAME.findall(stack)))
