"""What the recorder notes beside the observer's file, which knows nothing of Python or of autograd."""

from typing import NamedTuple

from torchtidy.dataflow.graph import Phase
from torchtidy.source import Site

Number = int | float | bool


class Line(NamedTuple):
    """Python is about to run a line, or to go on with it after a call."""

    site: Site
    phase: Phase
    grad_enabled: bool
    autocast: dict[str, str] | None  # the dtype for each type of device
    sequence: int  # autograd's next sequence number


class Known(NamedTuple):
    """What is known of the tensor that the mark carries."""

    requires_grad: bool = False
    is_plain: bool = True
    is_parameter: bool = False
    is_buffer: bool = False
    object_id: int | None = None
    gradient_of: int | None = None
    name: str = ""


Note = Line | Known
