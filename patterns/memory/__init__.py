"""What holds memory for longer than it is needed."""

from .lingering_tensor import LingeringTensor
from .retained_graph import RetainedGraph

__all__ = ["LingeringTensor", "RetainedGraph"]
