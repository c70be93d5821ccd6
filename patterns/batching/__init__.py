"""Repeated work that could run as one op."""

from .batch_chunk_ops import BatchChunkOps
from .batch_linears import BatchLinears
from .for_loop_indexing import ForLoopIndexing
from .per_chunk_ops import PerChunkOps
from .scalar_reads import ScalarReads
from .sibling_linears import SiblingLinears
from .vectorize_loop import VectorizeLoop

__all__ = [
    "BatchChunkOps",
    "BatchLinears",
    "ForLoopIndexing",
    "PerChunkOps",
    "ScalarReads",
    "SiblingLinears",
    "VectorizeLoop",
]
