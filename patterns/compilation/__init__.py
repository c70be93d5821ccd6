"""What keeps `torch.compile` from paying off."""

from .graph_breaks import GraphBreaks
from .recompilation import Recompilation

__all__ = ["GraphBreaks", "Recompilation"]
