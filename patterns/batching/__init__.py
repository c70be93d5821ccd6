"""Repeated work that could run as one op."""

from .for_loop_indexing import ForLoopIndexing
from .per_chunk_ops import PerChunkOps
from .scalar_reads import ScalarReads
from .sibling_linears import SiblingLinears

__all__ = ["ForLoopIndexing", "PerChunkOps", "ScalarReads", "SiblingLinears"]
