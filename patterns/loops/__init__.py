"""Loops of the source, whatever is in them."""

from .cell_loop import CellLoop
from .loop_overhead import LoopOverhead
from .recomputed_prefix import RecomputedPrefix

__all__ = ["CellLoop", "LoopOverhead", "RecomputedPrefix"]
