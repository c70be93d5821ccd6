"""Tensors that are taken apart and put together for nothing."""

from .fx_pass import SplitCatPass
from .rule import SplitCat

__all__ = ["SplitCat", "SplitCatPass"]
