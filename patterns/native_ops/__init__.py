"""Arithmetic written out in small ops that one native op does."""

from .rule import HandWrittenKernel

__all__ = ["HandWrittenKernel"]
