"""Arithmetic written out in small ops that one native op does."""

from .fx_pass import FuseNative
from .rule import HandWrittenKernel

__all__ = ["FuseNative", "HandWrittenKernel"]
