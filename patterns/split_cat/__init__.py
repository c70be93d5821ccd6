"""Tensors that are taken apart and put together for nothing."""

from .rule import SplitCat

__all__ = ["SplitCat"]
